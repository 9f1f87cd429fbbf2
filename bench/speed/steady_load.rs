//! Inserts 500 orders a second, and reads from a binlog afterwards when each was committed, so that
//! nothing polls during the load.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Opts, OptsBuilder};
use tokio::time::{Instant, sleep_until};

use crate::mysql::Mysql;
use crate::orders::{Mix, changes};
use crate::process::required_env;

const INTERVAL: Duration = Duration::from_millis(2);
const WRITERS: usize = 4;
/// The load's orders have lower ids.
pub const FIRST_FREE_ID: u64 = 100_000_000;

/// One insert in each transaction, for as long as `goes_on` takes the order's number.
pub fn load(database: &str, source: &Mysql, goes_on: impl Fn(u32) -> bool) -> Result<()> {
    let options = OptsBuilder::from_opts(Opts::from_url(&source.url())?).prefer_socket(false);
    let write = async |writer: usize, began: Instant| {
        let (mut connection, mut lateness) = (Conn::new(options.clone()).await?, Duration::ZERO);
        let orders = changes(FIRST_FREE_ID / 2, Mix::Inserts).flat_map(|change| change.after);
        let orders = (0..).zip(orders).skip(writer).step_by(WRITERS);
        for (number, order) in orders.take_while(|(number, _)| goes_on(*number)) {
            let due = began + INTERVAL * number;
            sleep_until(due).await;
            lateness = lateness.max(due.elapsed());
            connection
                .query_drop(format!("INSERT INTO {database}.orders VALUES {}", order.sql()))
                .await?;
        }
        if writer == 0 && lateness > Duration::from_secs(1) {
            println!("The source has taken the load up to {lateness:.1?} late");
        }
        anyhow::Ok(())
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let began = Instant::now() + Duration::from_millis(200);
        let (a, b, c, d) =
            tokio::join!(write(0, began), write(1, began), write(2, began), write(3, began));
        a.and(b).and(c).and(d)
    })
}

/// When each of the load's orders was first committed, in milliseconds of Unix time.
pub fn commits(database: &str, server: &Mysql) -> Result<BTreeMap<u64, f64>> {
    let mut reader = Command::new(format!("{}/mysqlbinlog", required_env("CDC_TEST_PROGRAMS")?));
    reader.args(["--no-defaults", "--verbose", "--base64-output=DECODE-ROWS"]);
    let (basename, logs) =
        (server.query("SELECT @@log_bin_basename")?, server.query("SHOW BINARY LOGS")?);
    reader.args((1..=logs.lines().count()).map(|number| format!("{basename}.{number:06}")));
    let mut reader = reader.stdout(Stdio::piped()).spawn()?;
    let (mut commits, mut millis, mut is_order) = (BTreeMap::new(), 0.0, false);
    let table = format!("`{database}`.`orders`");
    for line in BufReader::new(reader.stdout.take().context("no output")?).lines() {
        let line = line?;
        if let Some(rest) = line.strip_prefix("# immediate_commit_timestamp=") {
            millis = rest.split(' ').next().unwrap_or_default().parse::<f64>()? / 1e3;
        } else if let Some(id) = line.strip_prefix("###   @1=").filter(|_| is_order) {
            let id = id.parse()?;
            if id < FIRST_FREE_ID {
                commits.entry(id).or_insert(millis);
            }
        } else if ["### INSERT", "### UPDATE", "### DELETE"].iter().any(|op| line.starts_with(op)) {
            is_order = line.ends_with(&table);
        }
    }
    ensure!(reader.wait()?.success(), "mysqlbinlog has failed");
    Ok(commits)
}
