//! Measures the peak memory of `resync` as it fills an empty MySQL table, and of `verify` on that
//! table.

use std::fs::{self, File};
use std::io::{BufWriter, Write};

use anyhow::{Result, ensure};

use super::compare_with_a_tenth;
use crate::capture::{REPLAYED_SOURCE, row, table};
use crate::mysql::Mysql;
use crate::process::{call, folder, measure};

const DATABASE: &str = "resync_benchmark";

pub fn fill(rows: u64) -> Result<()> {
    compare_with_a_tenth("A resync", rows, |rows| peak(rows, &["resync"]))
}

pub fn verify(rows: u64) -> Result<()> {
    compare_with_a_tenth("A verify", rows, |rows| peak(rows, &["resync", "verify"]))
}

/// Runs the commands in order, and returns the peak memory of the last one.
fn peak(rows: u64, commands: &[&str]) -> Result<f64> {
    let (server, folder) = (Mysql::shared()?, folder()?);
    let sink = format!("[[sink]]\ntype = 'mysql'\nurl = '{}/{DATABASE}'\n", server.url());
    fs::write(folder.path().join("job.toml"), format!("{REPLAYED_SOURCE}{sink}"))?;
    let mut capture = BufWriter::new(File::create(folder.path().join("capture.jsonl"))?);
    writeln!(capture, "{}", table("T", &["ID", "NAME"]))?;
    for id in 0..rows {
        writeln!(capture, "{}", row("T", format_args!(r#""ID":{id},"NAME":"name {id:080}""#)))?;
    }
    capture.flush()?;

    let mut megabytes = 0.0;
    for command in commands {
        let arguments = [command, "job.toml", "--replay", "capture.jsonl"];
        megabytes = measure(&mut call(folder.path(), &arguments))?.megabytes;
    }
    let count =
        server.query(&format!("SELECT COUNT(*) FROM {DATABASE}.T; DROP DATABASE {DATABASE}"))?;
    ensure!(count == rows.to_string(), "not all rows were written");
    Ok(megabytes)
}
