//! Measures how time and memory grow with ten times the events, the tables, and the width of a row.

use std::path::Path;

use anyhow::Result;

use super::flink::{FILTER, JOIN, RENAME_AND_ID, write_input};
use crate::orders::{DISCARD, EventFile, Mix, SOURCE, changes};
use crate::process::{folder, fresh_command, measure, median_of};

pub fn run(count: u64) -> Result<()> {
    let stateless = [SOURCE, FILTER, RENAME_AND_ID, DISCARD].concat();
    let joining = [SOURCE, FILTER, JOIN, RENAME_AND_ID, DISCARD].concat();
    compare("events, with the join", (count, &joining), write_input)?;
    compare("events, with no join", (count, &stateless), write_input)?;
    let tables = (count / 2000).max(10);
    compare("tables", (tables, &stateless), |folder, tables| write(folder, count / 4, tables, 6))?;
    compare("columns", (200, &stateless), |folder, width| write(folder, count / 20, 1, width))
}

fn compare(
    what: &str,
    (size, pipeline): (u64, &str),
    write: impl Fn(&Path, u64) -> Result<()>,
) -> Result<()> {
    let usage = |size| {
        let folder = folder()?;
        write(folder.path(), size)?;
        median_of(3, || measure(&mut fresh_command(folder.path(), pipeline)?))
    };
    let (small, large) = (usage(size / 10)?, usage(size)?);
    println!(
        "{size} {what}, beside a tenth: {:.2} s, {:.1} times {:.2} s; {:.0} MB, {:.2} times {:.0} MB",
        large.seconds,
        large.seconds / small.seconds,
        small.seconds,
        large.megabytes,
        large.megabytes / small.megabytes,
        small.megabytes
    );
    Ok(())
}

fn write(folder: &Path, count: u64, tables: u64, width: u64) -> Result<()> {
    let mut event_file = EventFile::create(&folder.join("events.jsonl"))?;
    let more: String =
        (6..width).map(|index| format!(r#","MORE_{index}":"value {index:06}""#)).collect();
    for change in changes(count, Mix::Random) {
        let table = format!("ORDERS_{}", change.order().map_or(0, |order| order.id % tables));
        let widen = |row: String| format!("{}{more}}}", row.trim_end_matches('}'));
        event_file.add(&table, change.images().map(|image| image.map(widen)))?;
    }
    event_file.end_with([])
}
