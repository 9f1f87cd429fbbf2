//! The peak memory of `resync` as it fills an empty MySQL table, and of `verify` on that table.

use std::fs::{self, File};
use std::io::{BufWriter, Write};

use anyhow::{Context, Result, ensure};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Opts, OptsBuilder};

use crate::process::{REPLAYED_SOURCE, call, compare_with_a_tenth, peak_megabytes, row, table};

const DATABASE: &str = "resync_benchmark";

pub fn fill(rows: u64) -> Result<()> {
    compare_with_a_tenth("A resync", rows, |rows| peak(rows, &["resync"]))
}

pub fn verify(rows: u64) -> Result<()> {
    compare_with_a_tenth("A verify", rows, |rows| peak(rows, &["resync", "verify"]))
}

/// That of the last command.
fn peak(rows: u64, commands: &[&str]) -> Result<f64> {
    let server = std::env::var("CDC_TEST_MYSQL").context("run this with ./dev bench")?;
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let sink = format!("[[sink]]\ntype = 'mysql'\nurl = '{server}/{DATABASE}'\n");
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
        (megabytes, _) = peak_megabytes(call(folder.path(), &arguments).spawn()?)?;
    }
    tokio::runtime::Runtime::new()?.block_on(async {
        let options = OptsBuilder::from_opts(Opts::from_url(&server)?).prefer_socket(false);
        let mut connection = Conn::new(options).await?;
        let count = connection.query_first(format!("SELECT COUNT(*) FROM {DATABASE}.T")).await?;
        connection.query_drop(format!("DROP DATABASE {DATABASE}")).await?;
        ensure!(count == Some(rows), "not all rows were written");
        Ok(megabytes)
    })
}
