//! The options of `cdc-run record` that every source has.

use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use cdc_core::Shutdown;
use jiff::SignedDuration;
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

#[derive(clap::Args)]
pub struct Recording {
    /// The capture to write
    #[arg(long, short, value_name = "FILE")]
    pub output: PathBuf,
    /// End after this long, such as 90s or 5m
    #[arg(long = "for", value_name = "TIME", value_parser = duration)]
    time: Option<Duration>,
    /// End after this many snapshot rows and changes, at the end of a transaction
    #[arg(long, value_name = "N")]
    pub rows: Option<u64>,
    /// End once all that was committed at start is written
    #[arg(long)]
    pub once: bool,
    /// Begin with the tables' rows, whatever the pipeline's `start`
    #[arg(long, conflicts_with = "no_snapshot")]
    pub snapshot: bool,
    /// Begin with the next commit, whatever the pipeline's `start`
    #[arg(long)]
    pub no_snapshot: bool,
}

fn duration(text: &str) -> Result<Duration, jiff::Error> {
    text.parse::<SignedDuration>()?.try_into()
}

impl Recording {
    /// Runs `record`, and requests the shutdown once the time is up or a signal comes.
    pub fn run(
        &self,
        shutdown: &Shutdown,
        record: impl FnOnce() -> Result<()> + Send,
    ) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (mut interrupt, mut terminate) = {
            let _entered = runtime.enter();
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)
        };
        info!("recording to {}", self.output.display());
        thread::scope(|scope| {
            let (running, ended) = tokio::sync::oneshot::channel::<()>();
            let source = thread::Builder::new().spawn_scoped(scope, || {
                let _running = running;
                record()
            })?;
            let is_stopped = runtime.block_on(async {
                tokio::select! {
                    _ = ended => false,
                    () = tokio::time::sleep(self.time.unwrap_or(Duration::MAX)) => true,
                    _ = interrupt.recv() => true,
                    _ = terminate.recv() => true,
                }
            });
            shutdown.request();
            let outcome =
                source.join().ok().context("the source crashed, which is a bug in cdc-run")?;
            // A call that the shutdown has broken may fail in any way.
            if is_stopped { Ok(()) } else { outcome }
        })
    }
}
