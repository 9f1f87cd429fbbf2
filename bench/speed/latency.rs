//! Measures the time from a commit in one MySQL to the commit in another, against a MySQL replica.

use std::fs::File;

use anyhow::{Context, Result, ensure};

use super::steady_load::{commits, load};
use crate::mysql::Mysql;
use crate::orders::{COLUMNS, RENAME};
use crate::process::{Background, command, folder, fresh_command, measure, percentile};
use crate::report::Report;

pub fn run(count: u64, report: &mut Report) -> Result<()> {
    let (folder, source, target) = (folder()?, Mysql::start()?, Mysql::start()?);
    let create = |name| {
        source.query(&format!("CREATE DATABASE {name}; CREATE TABLE {name}.orders {COLUMNS}"))
    };
    let mut theirs = None;
    if report.has_peers {
        create("replicated")?;
        target.query(&format!(
            "CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {}, \
             SOURCE_USER = 'root', SOURCE_AUTO_POSITION = 1; START REPLICA",
            source.port
        ))?;
        theirs = Some(delays("replicated", count, &source, &target)?);
        target.query("STOP REPLICA")?;
    }

    create("captured")?;
    let pipeline = format!(
        "[source]\ntype = 'mysql'\nurl = '{}?require_ssl=false'\ntables = ['captured.orders']\n{RENAME}\
         [[sink]]\ntype = 'mysql'\nurl = '{}/captured?require_ssl=false'\n",
        source.url(),
        target.url()
    );
    measure(&mut fresh_command(folder.path(), &pipeline)?)?;
    let log = File::create(folder.path().join("log"))?;
    let _running = Background(command(folder.path(), &[]).stderr(log).spawn()?);
    let [p50, p99] = delays("captured", count, &source, &target)?;
    if let Some([their_p50, their_p99]) = theirs {
        let figures = format!(
            "p50 {p50:.1} ms and p99 {p99:.1} ms; the replica's {their_p50:.1} and {their_p99:.1}"
        );
        report.add(
            "Commit to commit, p99, beside a MySQL replica",
            (their_p99 / p99, 0.67),
            &figures,
        );
        report.add("The same, p50", (their_p50 / p50, 0.5), &figures);
    }
    Ok(())
}

/// The median and the 99th percentile in milliseconds, after a tenth as many to warm up.
fn delays(database: &str, count: u64, source: &Mysql, target: &Mysql) -> Result<[f64; 2]> {
    let (all, counting) = (count + count / 10, format!("SELECT COUNT(*) FROM {database}.orders"));
    target.wait_for(&counting, "0")?;
    load(database, source, |number| u64::from(number) < all)?;
    target.wait_for(&counting, &all.to_string())?;
    let rows = format!("SELECT * FROM {database}.orders ORDER BY 1");
    ensure!(source.query(&rows)? == target.query(&rows)?, "the two tables differ");
    let (sent, arrived) = (commits(database, source)?, commits(database, target)?);
    let delay = |(id, sent): (&u64, &f64)| Some(arrived.get(id)? - sent);
    let delays = sent.iter().skip((all - count).try_into()?).map(delay).collect::<Option<Vec<_>>>();
    let mut delays =
        delays.filter(|delays| delays.len() as u64 == count).context("a row is in no binlog")?;
    Ok([50, 99].map(|rank| percentile(&mut delays, rank)))
}
