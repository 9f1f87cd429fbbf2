//! Runs `cdc-run`, feeds it a capture, and reads its peak memory.

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;

pub const REPLAYED_SOURCE: &str = "[source]\ntype = 'oracle'\ntables = ['*.*']\n";

/// Runs `job.toml` in `folder`.
pub fn command(folder: &Path, arguments: &[&str]) -> Command {
    call(folder, &[&["job.toml"], arguments].concat())
}

pub fn call(folder: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cdc-run"));
    command.args(arguments).current_dir(folder);
    command.stdin(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Waits for its end. Returns the kernel's high-water mark of its resident memory, and its log.
pub fn peak_megabytes(mut child: Child) -> Result<(f64, String)> {
    let mut kilobytes = None;
    while child.try_wait()?.is_none() {
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let peak =
            status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
        kilobytes = peak.and_then(|peak| peak.parse::<f64>().ok()).or(kilobytes);
        thread::sleep(Duration::from_millis(5));
    }
    let output = child.wait_with_output()?;
    let log = String::from_utf8(output.stderr)?;
    ensure!(output.status.success(), "{log}");
    Ok((kilobytes.context("it ended at once")? * 1024.0 / 1e6, log))
}

pub fn compare_with_a_tenth(
    name: &str,
    rows: u64,
    peak: impl Fn(u64) -> Result<f64>,
) -> Result<()> {
    // Leaves the compiled plugins in the cache.
    peak(rows / 100)?;
    let (small, large) = (peak(rows / 10)?, peak(rows)?);
    let ratio = large / small;
    println!(
        "{name}: {large:.0} MB for {rows} rows, {ratio:.2} times the {small:.0} MB for a tenth"
    );
    Ok(())
}

/// A capture's line for a table with the key `ID`. Columns whose names end in ID are numbers.
pub fn table(name: &str, columns: &[&str]) -> String {
    let kind = |name: &str| if name.ends_with("ID") { "NUMBER" } else { "VARCHAR2" };
    let columns: Vec<_> =
        columns.iter().map(|name| json!({"COLUMN_NAME": name, "DATA_TYPE": kind(name)})).collect();
    json!({"TABLE": {"OWNER": "S", "TABLE_NAME": name, "PRIMARY_KEY": ["ID"], "COLUMNS": columns}})
        .to_string()
}

/// A capture's line for a row; `members` are JSON.
pub fn row(table: &str, members: std::fmt::Arguments) -> String {
    format!(r#"{{"ROW":{{"OWNER":"S","TABLE_NAME":"{table}","SCN":1,"VALUES":{{{members}}}}}}}"#)
}
