//! Implements `cdc-run record`, which runs the live source with no state and no sinks, and writes a
//! capture.

use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use cdc_core::config::{Section, TableSelector};
use cdc_core::event::Spool;
use cdc_core::findings::Findings;
use cdc_core::spill::scratch_folder;
use cdc_source_kit::{BadInput, Batcher, FullRowTables, Source, SourceContext, SourceOptions};
use jiff::SignedDuration;
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

use super::LiveSource;
use super::recorder::Recorder;
use super::stream::StreamEnd;
use crate::settings::{OracleSettings, StartMode};

#[derive(clap::Args)]
pub struct Recording {
    /// The capture to write
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// End after this long, such as 90s or 5m
    #[arg(long = "for", value_name = "TIME", value_parser = duration)]
    time: Option<Duration>,
    /// End after this many snapshot rows and changes, at the end of a transaction
    #[arg(long, value_name = "N")]
    rows: Option<u64>,
    /// Take no snapshot, and begin with the commits after this SCN
    #[arg(long, value_name = "SCN")]
    from_scn: Option<u64>,
    /// End with the commits at this SCN
    #[arg(long, value_name = "SCN")]
    to_scn: Option<u64>,
    /// End once all that was committed at start is written
    #[arg(long, conflicts_with = "to_scn")]
    once: bool,
    /// Begin with the tables' rows, whatever the pipeline's `start`
    #[arg(long, conflicts_with_all = ["no_snapshot", "from_scn"])]
    snapshot: bool,
    /// Begin with the next commit, whatever the pipeline's `start`
    #[arg(long)]
    no_snapshot: bool,
}

fn duration(text: &str) -> Result<Duration, jiff::Error> {
    text.parse::<SignedDuration>()?.try_into()
}

/// `section` is an Oracle source's, without its `type`.
pub fn record(section: Section, pipeline: &str, recording: &Recording) -> Result<()> {
    // Any plugin may be tried on it, so every row is to be whole.
    let full_rows = FullRowTables::default();
    full_rows.extend(vec![TableSelector::all(section.location())]);
    let mut settings = OracleSettings::read(section)?;
    settings.start = match *recording {
        Recording { from_scn: Some(scn), .. } => StartMode::Scn(scn),
        Recording { snapshot: true, .. } => StartMode::Snapshot,
        Recording { no_snapshot: true, .. } => StartMode::Latest,
        _ => settings.start,
    };
    let scratch = scratch_folder().map_err(BadInput)?;
    let (context, mut findings) = (
        SourceContext { folder: scratch.path().into(), notes: [].into(), run: Default::default() },
        Findings::default(),
    );
    let batcher = Batcher::new(
        context.run.clone(),
        Spool::new(context.folder.clone()),
        0,
        Vec::new(),
        Vec::new(),
        |_| Ok(()),
    );
    let opened = LiveSource::open(settings, pipeline, context, &mut findings);
    findings.enforce().map_err(BadInput)?;
    let mut live = opened?;
    live.check(&mut findings).and_then(|()| findings.enforce()).map_err(BadInput)?;
    let source_options =
        SourceOptions { once: recording.once, full_rows, ..SourceOptions::default() };
    Ok(write(live, batcher, source_options, recording).map_err(BadInput)?)
}

fn write(
    live: LiveSource,
    mut batcher: Batcher,
    source_options: SourceOptions,
    recording: &Recording,
) -> Result<()> {
    let Recording { output, time, rows, to_scn, .. } = recording;
    let mut recorder = Recorder::create(output, &live.header, rows.unwrap_or(u64::MAX))?;
    let end = to_scn.map_or(live.end(&source_options), StreamEnd::At);
    let shutdown = batcher.run().shutdown.clone();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (mut interrupt, mut terminate) = {
        let _entered = runtime.enter();
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)
    };
    info!("recording to {}", output.display());
    let outcome = thread::scope(|scope| {
        let (running, ended) = tokio::sync::oneshot::channel::<()>();
        let source = thread::Builder::new().spawn_scoped(scope, || {
            let _running = running;
            live.stream(&mut batcher, &source_options, end, &mut recorder)
        })?;
        let is_stopped = runtime.block_on(async {
            tokio::select! {
                _ = ended => false,
                () = tokio::time::sleep(time.unwrap_or(Duration::MAX)) => true,
                _ = interrupt.recv() => true,
                _ = terminate.recv() => true,
            }
        });
        shutdown.request();
        let outcome =
            source.join().ok().context("the source crashed, which is a bug in cdc-run")?;
        // A call that the shutdown has broken may fail in any way.
        if is_stopped { Ok(()) } else { outcome }
    });
    outcome.and(recorder.close())
}
