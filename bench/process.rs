//! Runs a program, and measures its time and memory.

use std::fs;
use std::io::{Read, Seek};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

pub struct ResourceUsage {
    pub seconds: f64,
    /// The processor time on all cores together.
    pub cpu_seconds: f64,
    /// The kernel's high-water mark of its resident memory.
    pub megabytes: f64,
    pub log: String,
}

/// A child that does not outlive a benchmark that fails.
pub struct Background(pub Child);

impl Drop for Background {
    fn drop(&mut self) {
        drop((self.0.kill(), self.0.wait()));
    }
}

pub fn folder() -> Result<TempDir> {
    Ok(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?)
}

pub fn required_env(name: &str) -> Result<String> {
    std::env::var(name).with_context(|| format!("{name} is not set; run this with ./dev bench"))
}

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

/// Builds a command that runs this pipeline once, with no state from an earlier run.
pub fn fresh_command(folder: &Path, pipeline: &str) -> Result<Command> {
    drop(fs::remove_dir_all(folder.join(".cdc")));
    fs::write(folder.join("job.toml"), pipeline)?;
    Ok(command(folder, &["--once"]))
}

pub fn measure(command: &mut Command) -> Result<ResourceUsage> {
    measure_with(command, |_| Ok(()))
}

/// `on_start` gets the child once it has started, and must not wait for it.
pub fn measure_with(
    command: &mut Command,
    on_start: impl FnOnce(&mut Child) -> Result<()>,
) -> Result<ResourceUsage> {
    let (mut errors, mut megabytes) = (tempfile::tempfile()?, None);
    let (cpu_before, began) = (childrens_cpu_seconds()?, Instant::now());
    let mut child = Background(command.stderr(errors.try_clone()?).spawn()?);
    on_start(&mut child.0)?;
    let status = loop {
        megabytes = peak_megabytes(&child.0).or(megabytes);
        match child.0.try_wait()? {
            Some(status) => break status,
            None => thread::sleep(Duration::from_millis(5)),
        }
    };
    let (seconds, mut log) = (began.elapsed().as_secs_f64(), String::new());
    errors.rewind().and_then(|()| errors.read_to_string(&mut log))?;
    ensure!(status.success(), "{:?}: {log}", command.get_program());
    let megabytes = megabytes.context("it ended at once")?;
    Ok(ResourceUsage {
        seconds,
        cpu_seconds: childrens_cpu_seconds()? - cpu_before,
        megabytes,
        log,
    })
}

/// The child's peak resident memory so far. None once it has exited.
pub fn peak_megabytes(child: &Child) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{}/status", child.id())).ok()?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))?;
    Some(peak.trim().parse::<f64>().ok()? * 1024.0 / 1e6)
}

/// The processor time of the children that have exited. The kernel counts it in hundredths of a
/// second.
fn childrens_cpu_seconds() -> Result<f64> {
    let stat = fs::read_to_string("/proc/self/stat")?;
    let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    fields.skip(13).take(2).map(|ticks| Ok(ticks.parse::<f64>()? / 100.0)).sum()
}

/// The run of median time among `count`.
pub fn median_of(
    count: usize,
    mut run: impl FnMut() -> Result<ResourceUsage>,
) -> Result<ResourceUsage> {
    let mut usages = (0..count).map(|_| run()).collect::<Result<Vec<_>>>()?;
    usages.sort_by(|one, other| one.seconds.total_cmp(&other.seconds));
    Ok(usages.swap_remove(count / 2))
}

pub fn median(mut figures: Vec<f64>) -> f64 {
    percentile(&mut figures, 50)
}

pub fn percentile(figures: &mut [f64], rank: usize) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[(figures.len() * rank / 100).min(figures.len() - 1)]
}
