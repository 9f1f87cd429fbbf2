//! Measures the processor time of the join's chain from a MySQL binlog, which includes storing the
//! backlog, beside that from a file of the same changes.

use std::process::Stdio;

use anyhow::Result;

use super::binlog::transaction;
use super::flink::{FILTER, JOIN, PRINT, RENAME_AND_ID, joined};
use crate::checksum::RowChecksum;
use crate::mysql::Mysql;
use crate::orders::{COLUMNS, Change, DISCARD, EventFile, Mix, PRODUCTS, SOURCE, changes, product};
use crate::process::{command, folder, fresh_command, measure, median};
use crate::report::Report;

pub fn run(count: u64, report: &mut Report) -> Result<()> {
    let (files, server, count) = (folder()?, Mysql::start()?, count.next_multiple_of(100));
    let (files, all): (_, Vec<Change>) = (files.path(), changes(count, Mix::Rounds).collect());
    let mut event_file = EventFile::create(&files.join("events.jsonl"))?;
    event_file.add_products().and_then(|()| event_file.end_with(all.clone()))?;
    let row = |id| format!("({id}, '{}')", product(id).join("', '"));
    server.query(&format!(
        "CREATE DATABASE shop; CREATE TABLE shop.orders {COLUMNS}; \
         CREATE TABLE shop.products (ID INT PRIMARY KEY, NAME TEXT, DESCRIPTION TEXT); \
         INSERT shop.products VALUES {}",
        (0..PRODUCTS).map(row).collect::<Vec<_>>().join(",")
    ))?;
    let pipeline = |source, sink| [source, FILTER, JOIN, RENAME_AND_ID, sink].concat();
    let live = format!(
        "[source]\ntype = 'mysql'\nurl = '{}?require_ssl=false'\ntables = ['shop.*']\n",
        server.url()
    );
    // Each run has a state folder that has taken its snapshot before the changes.
    let started = |sink| {
        let folder = folder()?;
        let mut first = fresh_command(folder.path(), &pipeline(&live, sink))?;
        measure(first.stdout(Stdio::null())).map(|_| folder)
    };
    let printing = started(PRINT)?;
    let timed = (0..report.repeats()).map(|_| started(DISCARD)).collect::<Result<Vec<_>>>()?;
    server.run(&[all.chunks(100).map(transaction).collect::<Result<_>>()?], files)?;

    let expected = RowChecksum::of_changes(all.into_iter(), joined)?;
    RowChecksum::printed_by(&mut command(printing.path(), &["--once"]))?
        .require(expected, "our")?;
    // The runs alternate, because a shared machine's speed drifts.
    let mut times = [Vec::new(), Vec::new()];
    for folder in timed {
        let runs = [
            fresh_command(files, &pipeline(SOURCE, DISCARD))?,
            command(folder.path(), &["--once"]),
        ];
        for (mut run, times) in runs.into_iter().zip(&mut times) {
            times.push(measure(&mut run)?.cpu_seconds * 1e6 / count as f64);
        }
    }
    let [file, live] = times.map(median);
    if report.has_peers {
        let figures = format!("{live:.1} µs an event, and from a file {file:.1} µs");
        report.add(
            "The join from a binlog, beside that from a file",
            (file / live, 0.67),
            &figures,
        );
    }
    Ok(())
}
