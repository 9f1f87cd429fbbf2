//! Measures the processor time of the join's chain from a MySQL binlog, which includes storing the
//! backlog, beside that from a file of the same changes.

use anyhow::Result;

use super::binlog::transaction;
use super::flink::{FILTER, JOIN, PRINT, RENAME_AND_ID, joined};
use crate::checksum::RowChecksum;
use crate::mysql::Mysql;
use crate::orders::{COLUMNS, Change, DISCARD, EventFile, Mix, PRODUCTS, SOURCE, changes, product};
use crate::process::{folder, fresh_command, measure, median};
use crate::report::Report;

pub fn run(count: u64, report: &mut Report) -> Result<()> {
    let (folder, server, count) = (folder()?, Mysql::start()?, count.next_multiple_of(100));
    let (folder, all): (_, Vec<Change>) = (folder.path(), changes(count, Mix::Rounds).collect());
    let mut event_file = EventFile::create(&folder.join("events.jsonl"))?;
    event_file.add_products().and_then(|()| event_file.end_with(all.clone()))?;
    let start = server.query("CREATE DATABASE shop; SELECT @@gtid_executed")?;
    let row = |id| format!("({id}, '{}')", product(id).join("', '"));
    server.query(&format!(
        "CREATE TABLE shop.products (ID INT PRIMARY KEY, NAME TEXT, DESCRIPTION TEXT); \
         CREATE TABLE shop.orders {COLUMNS}; INSERT shop.products VALUES {}",
        (0..PRODUCTS).map(row).collect::<Vec<_>>().join(",")
    ))?;
    server.run(&[all.chunks(100).map(transaction).collect::<Result<_>>()?], folder)?;

    let live = format!(
        "[source]\ntype = 'mysql'\nurl = '{}?require_ssl=false'\ntables = ['shop.*']\nstart = '{start}'\n",
        server.url()
    );
    let command =
        |source, sink| fresh_command(folder, &[source, FILTER, JOIN, RENAME_AND_ID, sink].concat());
    let expected = RowChecksum::of_changes(all.into_iter(), joined)?;
    RowChecksum::printed_by(&mut command(&live, PRINT)?)?.require(expected, "our")?;
    // The runs alternate, because a shared machine's speed drifts.
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..report.repeats() {
        for (source, times) in [SOURCE, &live].into_iter().zip(&mut times) {
            times.push(measure(&mut command(source, DISCARD)?)?.cpu_seconds * 1e6 / count as f64);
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
