//! A bar on a terminal, and elsewhere a line in the log now and then.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use jiff::Timestamp;
use tracing::info;

use super::status::{Phase, Status};
use super::{leave_status, tell};

const TICK: Duration = Duration::from_secs(1);
/// Between two lines while anything happens, and between two copies of the status on disk.
const BUSY_TICKS: u64 = 10;
const IDLE_TICKS: u64 = 300;
const STEPS: u64 = 1000;

static BAR: OnceLock<ProgressBar> = OnceLock::new();

/// Writes to stderr, above the bar.
pub struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let write = || io::stderr().write_all(line).map(|()| line.len());
        BAR.get().map_or_else(write, |bar| bar.suspend(write))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn start_reporting(may_draw: bool) -> Result<()> {
    let bar = Some(ProgressBar::new(STEPS)).filter(|bar| may_draw && !bar.is_hidden());
    let bar = bar.map(|bar| BAR.get_or_init(|| bar));
    let styles = [
        ProgressStyle::with_template("{wide_msg}")?,
        ProgressStyle::with_template("{bar:20} {wide_msg}")?,
    ];
    thread::Builder::new().name("progress".into()).spawn(move || {
        let mut reported = 0;
        for tick in 1.. {
            thread::sleep(TICK);
            let Some(status) = tell(|tracker| tracker.sample(Timestamp::now())) else { return };
            bar.iter().for_each(|bar| draw(bar, &styles, &status));
            // A run that is starting has no socket yet.
            if tick % BUSY_TICKS == 0 || status.phase == Phase::Starting {
                leave_status();
            }
            if tick % BUSY_TICKS == 0 {
                let is_busy = status.changes_read != reported || status.progress.is_some();
                if bar.is_none() && (is_busy || tick % IDLE_TICKS == 0) {
                    info!("{}", status.summary());
                }
                reported = status.changes_read;
            }
        }
    })?;
    Ok(())
}

fn draw(bar: &ProgressBar, [plain, measured]: &[ProgressStyle; 2], status: &Status) {
    bar.set_style(if status.progress.is_some() { measured } else { plain }.clone());
    bar.set_position(status.progress.map_or(0, |own| (own.done * STEPS as f64) as u64));
    bar.set_message(status.summary());
}

pub fn clear() {
    BAR.get().into_iter().for_each(ProgressBar::finish_and_clear);
}
