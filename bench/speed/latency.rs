//! Measures the time from a commit in one MySQL to the commit in another, against a MySQL replica.
//! Both times are read from the binlogs afterwards, so that nothing polls during the load.

use std::collections::BTreeMap;
use std::fs::File;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Opts, OptsBuilder};
use tokio::time::{Instant, sleep_until};

use crate::mysql::Mysql;
use crate::orders::{COLUMNS, Mix, RENAME, changes};
use crate::process::{
    Background, command, folder, fresh_command, measure, percentile, required_env,
};
use crate::report::Report;

const INTERVAL: Duration = Duration::from_millis(2);
const WRITERS: usize = 4;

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
            (their_p99 / p99, 0.5),
            &figures,
        );
    }
    Ok(())
}

/// The median and the 99th percentile in milliseconds, after a tenth as many to warm up.
fn delays(database: &str, count: u64, source: &Mysql, target: &Mysql) -> Result<[f64; 2]> {
    let (all, counting) = (count + count / 10, format!("SELECT COUNT(*) FROM {database}.orders"));
    target.wait_for(&counting, "0")?;
    load(database, all, source)?;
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

/// One insert in each transaction, at a steady rate.
fn load(database: &str, count: u64, source: &Mysql) -> Result<()> {
    let options = OptsBuilder::from_opts(Opts::from_url(&source.url())?).prefer_socket(false);
    let write = async |writer: usize, began: Instant| {
        let mut connection = Conn::new(options.clone()).await?;
        let orders = changes(count, Mix::Inserts).flat_map(|change| change.after);
        for (number, order) in (0..).zip(orders).skip(writer).step_by(WRITERS) {
            sleep_until(began + INTERVAL * number).await;
            connection
                .query_drop(format!("INSERT INTO {database}.orders VALUES {}", order.sql()))
                .await?;
        }
        anyhow::Ok(())
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let began = Instant::now() + Duration::from_millis(200);
        let (a, b, c, d) =
            tokio::join!(write(0, began), write(1, began), write(2, began), write(3, began));
        let lateness = began.elapsed().saturating_sub(INTERVAL * u32::try_from(count)?);
        if lateness > Duration::from_secs(1) {
            println!("The source has taken the load {lateness:.1?} late");
        }
        a.and(b).and(c).and(d)
    })
}

/// When each order was committed, in milliseconds.
fn commits(database: &str, server: &Mysql) -> Result<BTreeMap<u64, f64>> {
    let mut reader = Command::new(format!("{}/mysqlbinlog", required_env("CDC_TEST_PROGRAMS")?));
    reader.args(["--no-defaults", "--verbose", "--base64-output=DECODE-ROWS"]);
    let first = server.query("SELECT @@log_bin_basename")? + ".000001";
    let text = String::from_utf8(reader.arg(first).output()?.stdout)?;
    let (mut commits, mut millis, mut is_order) = (BTreeMap::new(), 0.0, false);
    for line in text.lines() {
        if let Some(rest) = line.strip_prefix("# immediate_commit_timestamp=") {
            millis = rest.split(' ').next().unwrap_or_default().parse::<f64>()? / 1e3;
        } else if let Some(id) = line.strip_prefix("###   @1=").filter(|_| is_order) {
            commits.insert(id.parse()?, millis);
        } else if line.starts_with("### INSERT") || line.starts_with("### UPDATE") {
            is_order = line.ends_with(&format!("`{database}`.`orders`"));
        }
    }
    Ok(commits)
}
