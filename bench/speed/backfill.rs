//! Measures backfills of one MySQL table into another under a steady load: their time beside a first
//! snapshot's with and without that load, and the delay of the load's changes beside that just before each.

use std::fs::{self, File};
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};

use super::steady_load::{FIRST_FREE_ID, commits, load};
use crate::mysql::Mysql;
use crate::orders::COLUMNS;
use crate::process::{
    Background, command, folder, fresh_command, measure, peak_megabytes, percentile,
};

const DATABASE: &str = "backfilled";
/// The expression for `PRICE` in the last edit.
const EVERY_ROW: &str = "PRICE + 1";
/// The rows for each second that the load runs with no backfill.
const ROWS_PER_IDLE_SECOND: f64 = 200_000.0;

/// In milliseconds of Unix time.
type Period = Range<f64>;

/// `repeats` edits each change another row in 100, and a last one changes every row.
pub fn run(rows: u64, repeats: usize) -> Result<()> {
    let few_rows = |count| {
        ("one row in 100", format!("CASE WHEN PRODUCT_ID < {count}0 THEN 0 ELSE PRICE END"))
    };
    let edits =
        Vec::from_iter((1..=repeats).map(few_rows).chain([("every row", EVERY_ROW.into())]));
    let (folder, source, target) = (folder()?, Mysql::start()?, Mysql::start()?);
    fill(&source, rows)?;
    let pipeline = |price: &str| {
        format!(
            "[source]\ntype = 'mysql'\nurl = '{}?require_ssl=false'\ntables = ['{DATABASE}.orders']\n\
             [[transform]]\nplugin = 'compute'\nconfig.columns.PRICE = 'CAST({price} AS DECIMAL(10,2))'\n\
             [[sink]]\ntype = 'mysql'\nurl = '{}/{DATABASE}?require_ssl=false'\n",
            source.url(),
            target.url()
        )
    };
    let take_snapshot = || measure(&mut fresh_command(folder.path(), &pipeline("PRICE"))?);
    let loaded_snapshot = under_load(&source, take_snapshot)?;
    source.query(&format!(
        "DELETE FROM {DATABASE}.orders WHERE ORDER_ID < {FIRST_FREE_ID}; RESET BINARY LOGS AND GTIDS"
    ))?;
    target.query(&format!("DROP DATABASE {DATABASE}"))?;
    let snapshot = take_snapshot()?;
    target.query("RESET BINARY LOGS AND GTIDS")?;
    let log = File::create(folder.path().join("log"))?;
    let mut running = Background(command(folder.path(), &[]).stderr(log).spawn()?);
    wait_for_log(folder.path(), &mut running, "starts from", 1)?;

    let periods = under_load(&source, || -> Result<Vec<[Period; 2]>> {
        let mut periods = Vec::new();
        for (count, (_, price)) in (1..).zip(&edits) {
            // What the start or the last backfill has left behind must not count as idle.
            let idle_time = Duration::from_secs_f64(0.5 + rows as f64 / ROWS_PER_IDLE_SECOND);
            thread::sleep(idle_time / 2);
            let idle_from = now()?;
            thread::sleep(idle_time);
            let began = now()?;
            fs::write(folder.path().join("job.toml"), pipeline(price))?;
            wait_for_log(folder.path(), &mut running, "the backfill is done", count)?;
            periods.push([idle_from..began, began..now()?]);
        }
        Ok(periods)
    })?;
    let digest = |price| {
        format!(
            "SELECT COUNT(*), SUM(CRC32(CONCAT(ORDER_ID, ' ', {price}))) FROM {DATABASE}.orders"
        )
    };
    target.wait_for(&digest("PRICE"), &source.query(&digest(EVERY_ROW))?)?;
    println!(
        "A first snapshot of {rows} rows: {:.1} s and {:.0} MB, and {:.1} s under the load. \
         The run with the backfills: {:.0} MB",
        snapshot.seconds,
        snapshot.megabytes,
        loaded_snapshot.seconds,
        peak_megabytes(&running.0).context("the run has ended")?
    );

    let (sent, arrived) = (commits(DATABASE, &source)?, commits(DATABASE, &target)?);
    let delays = |period: &Period| -> Result<[f64; 3]> {
        let within = sent.iter().filter(|(_, sent)| period.contains(sent));
        let delays: Option<Vec<f64>> =
            within.map(|(id, sent)| Some(arrived.get(id)? - sent)).collect();
        let mut delays = delays.filter(|all| !all.is_empty()).context("a row is in no binlog")?;
        Ok([50, 99, 100].map(|rank| percentile(&mut delays, rank)))
    };
    for ((changed, _), [idle, period]) in edits.iter().zip(&periods) {
        let [p50, idle_p99, longest] = delays(idle)?;
        println!(
            "With no backfill: p50 {p50:.1} ms, p99 {idle_p99:.1} ms, longest {longest:.0} ms"
        );
        let ([p50, p99, longest], seconds) = (delays(period)?, (period.end - period.start) / 1e3);
        println!(
            "A backfill that changes {changed}: {seconds:.1} s, {:.2} times the snapshot's, and {:.2} times that \
             under the load; p50 {p50:.1} ms, p99 {p99:.1} ms, {:.1} times the idle one; longest {longest:.0} ms",
            seconds / snapshot.seconds,
            seconds / loaded_snapshot.seconds,
            p99 / idle_p99
        );
    }
    Ok(())
}

fn under_load<T>(source: &Mysql, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let writer = scope.spawn(|| load(DATABASE, source, |_| !is_over.load(Relaxed)));
        let outcome = work();
        is_over.store(true, Relaxed);
        writer.join().ok().context("the load has panicked")?.and(outcome)
    })
}

fn fill(source: &Mysql, rows: u64) -> Result<()> {
    let filled = source.query(&format!(
        "CREATE DATABASE {DATABASE}; CREATE TABLE {DATABASE}.orders {COLUMNS}; \
         SET sql_log_bin = 0, cte_max_recursion_depth = {rows}; \
         INSERT {DATABASE}.orders WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {rows}) \
         SELECT {FIRST_FREE_ID} + i, '2026-07-01' + INTERVAL i SECOND, CONCAT('customer ', i % 100000), \
         1 + i % 19900 / 100, i * 7 % 1000, 'PAID' FROM n"
    ));
    filled.map(drop)
}

fn wait_for_log(folder: &Path, running: &mut Background, text: &str, count: usize) -> Result<()> {
    loop {
        let log = fs::read_to_string(folder.join("log"))?;
        if log.matches(text).count() >= count {
            return Ok(());
        }
        ensure!(running.0.try_wait()?.is_none() && !log.contains("refused"), "{log}");
        thread::sleep(Duration::from_millis(50));
    }
}

fn now() -> Result<f64> {
    Ok(UNIX_EPOCH.elapsed()?.as_secs_f64() * 1e3)
}
