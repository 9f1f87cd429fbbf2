//! Measures what it costs to read a binlog with minimal metadata, and to follow cascades: the rates
//! beside those with full metadata and no foreign key, and the size of the row cache.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::binlog::transaction;
use crate::mysql::Mysql;
use crate::orders::{COLUMNS, Change, DISCARD, Mix, changes};
use crate::process::{call, command, folder, fresh_command, measure, median_of};

const PRODUCTS: u32 = 2_000;
const FOREIGN_KEY: &str = ", FOREIGN KEY (PRODUCT_ID) REFERENCES products (id) ON DELETE CASCADE)";

pub fn run(count: u64, repeats: usize) -> Result<()> {
    let (folder, server, count) = (folder()?, Mysql::start()?, count.next_multiple_of(100));
    let (folder, all): (_, Vec<Change>) = (folder.path(), changes(count, Mix::Rounds).collect());
    let script: String = all.chunks(100).map(transaction).collect::<Result<_>>()?;
    let source = format!(
        "[source]\ntype = 'mysql'\nurl = '{}?require_ssl=false'\ntables = ['shop.*']\n",
        server.url()
    );
    let products = (0..PRODUCTS).map(|id| format!("({id})")).collect::<Vec<_>>().join(",");
    let mut rates = Vec::new();
    for (metadata, ending) in [("FULL", ")"), ("MINIMAL", ")"), ("MINIMAL", FOREIGN_KEY)] {
        let start = server.query(&format!(
            "DROP DATABASE IF EXISTS shop; CREATE DATABASE shop; SET GLOBAL binlog_row_metadata = {metadata}; \
             SELECT @@gtid_executed"
        ))?;
        let columns = COLUMNS.strip_suffix(')').context("no bracket")?;
        server.query(&format!(
            "USE shop; CREATE TABLE products (id INT PRIMARY KEY); INSERT products VALUES {products}; \
             CREATE TABLE orders {columns}{ending}"
        ))?;
        server.run(std::slice::from_ref(&script), folder)?;
        let pipeline = format!("{source}start = '{start}'\n{DISCARD}");
        let run = median_of(repeats, || measure(&mut fresh_command(folder, &pipeline)?))?;
        ensure!(
            run.log.contains(&format!("took {} changes", count + u64::from(PRODUCTS))),
            "{}",
            run.log
        );
        rates.push(count as f64 / run.seconds);
    }
    println!(
        "A binlog backlog with full metadata: {:.0}/s. With minimal metadata: {:.2} times that. \
         With a cascading key too: {:.2} times",
        rates[0],
        rates[1] / rates[0],
        rates[2] / rates[0]
    );

    let rows: u64 = server
        .query("ANALYZE TABLE shop.orders; SELECT COUNT(*) FROM shop.orders")?
        .lines()
        .last()
        .context("no count")?
        .parse()?;
    let copy = measure(&mut fresh_command(folder, &format!("{source}{DISCARD}"))?)?;
    let bytes = bytes_in(&folder.join(".cdc/job/live"))? as f64;
    let checked = String::from_utf8(call(folder, &["check", "job.toml"]).output()?.stdout)?;
    let estimate =
        checked.lines().find_map(|line| line.split_once(" rows in ")).context("no estimate")?.1;
    println!(
        "A first copy of {rows} child rows: {:.1} s and {:.0} MB. The state takes {:.1} MB, {:.0} bytes a row; \
         `check` says {estimate}",
        copy.seconds,
        copy.megabytes,
        bytes / 1e6,
        bytes / rows as f64
    );
    let deleting = server.run(&["DELETE FROM shop.products;".into()], folder)?;
    let run = measure(&mut command(folder, &["--once"]))?;
    ensure!(
        run.log.contains(&format!("took {} changes", rows + u64::from(PRODUCTS))),
        "{}",
        run.log
    );
    println!(
        "Deleting every parent: {:.0} child events a second in {:.0} MB, {:.1} times the server's own rate",
        rows as f64 / run.seconds,
        run.megabytes,
        deleting / run.seconds
    );
    Ok(())
}

fn bytes_in(path: &Path) -> Result<u64> {
    match path.is_dir() {
        true => fs::read_dir(path)?.map(|entry| bytes_in(&entry?.path())).sum(),
        false => Ok(path.metadata()?.len()),
    }
}
