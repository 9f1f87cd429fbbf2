//! Measures the time from a commit in one MySQL to the commit in another, against a MySQL replica.

use std::fs::File;

use anyhow::{Context, Result, ensure};

use super::steady_load::{commits, load};
use crate::mysql::Mysql;
use crate::orders::{COLUMNS, RENAME};
use crate::process::{Background, command, folder, fresh_command, measure, median, percentile};
use crate::report::Report;

/// The two sides take turns, because a shared machine's speed drifts.
const ROUNDS: usize = 7;

pub fn run(count: u64, report: &mut Report) -> Result<()> {
    let (source, target) = (Mysql::start()?, Mysql::start()?);
    if !report.has_peers {
        return our_delays("captured", count, &source, &target).map(drop);
    }
    target.query(&format!(
        "CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {}, SOURCE_USER = 'root', \
         SOURCE_AUTO_POSITION = 1; CHANGE REPLICATION FILTER REPLICATE_WILD_DO_TABLE = ('replicated%.%')",
        source.port
    ))?;
    let (mut theirs, mut ours) = (Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        let database = format!("replicated{round}");
        create(&database, &source).and_then(|()| target.query("START REPLICA"))?;
        theirs.push(delays(&database, count, &source, &target)?);
        target.query("STOP REPLICA")?;
        ours.push(our_delays(&format!("captured{round}"), count, &source, &target)?);
    }
    for (index, name, goal) in
        [(1, "Commit to commit, p99, beside a MySQL replica", 0.67), (0, "The same, p50", 0.5)]
    {
        let [ours, theirs] = [&ours, &theirs]
            .map(|rounds| Vec::from_iter(rounds.iter().map(|delays| delays[index])));
        let rounds = format!("the rounds have {ours:.1?} and {theirs:.1?}");
        let (ours, theirs) = (median(ours), median(theirs));
        report.add(
            name,
            (theirs / ours, goal),
            &format!("{ours:.1} ms, and the replica {theirs:.1} ms; {rounds}"),
        );
    }
    Ok(())
}

fn create(database: &str, source: &Mysql) -> Result<()> {
    source
        .query(&format!("CREATE DATABASE {database}; CREATE TABLE {database}.orders {COLUMNS}"))
        .map(drop)
}

fn our_delays(database: &str, count: u64, source: &Mysql, target: &Mysql) -> Result<[f64; 2]> {
    let folder = folder()?;
    create(database, source)?;
    let pipeline = format!(
        "[source]\ntype = 'mysql'\nurl = '{}?require_ssl=false'\ntables = ['{database}.orders']\n{RENAME}\
         [[sink]]\ntype = 'mysql'\nurl = '{}/{database}?require_ssl=false'\n",
        source.url(),
        target.url()
    );
    measure(&mut fresh_command(folder.path(), &pipeline)?)?;
    let log = File::create(folder.path().join("log"))?;
    let _running = Background(command(folder.path(), &[]).stderr(log).spawn()?);
    delays(database, count, source, target)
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
