//! `verify`, `resync` and the retry of dead letters, which are one mechanism.
//!
//! ```text
//! source ─► a shadow of the pipeline ─► mirror ─► compare ─┬─► verify: report
//!           (fresh state, beside the live run)             └─► mend: switch the state, write
//! ```

mod compare;
mod mend;
mod mirror;
mod shadow;
mod verify;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use tokio::runtime::Runtime;
use tracing::info;

pub use self::mend::finish;
use self::shadow::{Shadow, Wanted};
use super::{Assembly, Failure, Options, Parts, control, history, new_runtime, parse};
use crate::checkpoint::{Checkpoint, DeadLetters, Pinned, Store, create_folder};
use crate::config::{self, PipelineFile, Place, Reads, Selector};
use crate::plugin::recipe;
use crate::sink::{Route, Sink};

const LOCK: &str = "resync.lock";
const SCRATCH: &str = "scratch";

struct Job {
    path: PathBuf,
    text: String,
    name: String,
    /// The transforms as they were first read.
    pinned: OnceLock<Pinned>,
    options: Options,
    /// The live state's.
    folder: PathBuf,
    /// Goes with the job.
    scratch: PathBuf,
    runtime: &'static Runtime,
    _lock: File,
}

pub fn resync(path: &Path, replay: Option<PathBuf>, tables: &[String]) -> Result<(), Failure> {
    let patterns: Vec<&str> = tables.iter().map(String::as_str).collect();
    let selector = Selector::new(&patterns, &Place::of_arguments()).map_err(Failure::Config)?;
    let wanted = if tables.is_empty() { Wanted::All } else { Wanted::Matching(selector) };
    Job::start(path, replay)?.resync(&wanted)
}

pub fn verify(path: &Path, replay: Option<PathBuf>, repairs: bool) -> Result<(), Failure> {
    let job = Job::start(path, replay)?;
    let shadow = Shadow::build(&job, &Wanted::All, &BTreeSet::new())?;
    match verify::report(&job, &shadow)? {
        0 => Ok(()),
        _ if repairs => job.take_over(shadow),
        count => {
            let letters = match job.lettered_tables()?.len() {
                0 => "",
                _ => "; dead letters may be the cause",
            };
            Err(anyhow!("{count} rows differ{letters}. To mend them, run this with --repair")
                .into())
        }
    }
}

/// Writes what the source has now, in place of each event that was set aside.
pub fn retry_dead_letters(path: &Path, replay: Option<PathBuf>) -> Result<(), Failure> {
    let job = Job::start(path, replay)?;
    let tables = job.lettered_tables()?;
    if tables.is_empty() {
        info!("there are no dead letters");
        return Ok(());
    }
    job.resync(&Wanted::Exactly(tables))?;
    match job.lettered_tables()?.len() {
        0 => Ok(()),
        _ => {
            Err(anyhow!("some rows are set aside again; `cdc-run dead-letters` lists them").into())
        }
    }
}

impl Job {
    fn start(path: &Path, replay: Option<PathBuf>) -> Result<Self, Failure> {
        let text = config::read_text(path).map_err(Failure::Config)?;
        let PipelineFile { name, state_dir, .. } =
            PipelineFile::parse(path, &text).map_err(Failure::Config)?;
        let options = Options { replay, once: true, ..Options::default() };
        let folder = state_dir.join(options.mode());
        let (lock, scratch) = (control::lock_file(&folder, LOCK)?, folder.join(SCRATCH));
        if !control::try_lock(&lock)? {
            return Err(anyhow!("another verify or resync of this pipeline is under way").into());
        }
        // One that was killed has left its files.
        drop(fs::remove_dir_all(&scratch));
        create_folder(&scratch)?;
        let runtime = new_runtime()?;
        Ok(Self {
            path: path.into(),
            text,
            name,
            pinned: OnceLock::new(),
            options,
            folder,
            scratch,
            runtime,
            _lock: lock,
        })
    }

    fn resync(&self, wanted: &Wanted) -> Result<(), Failure> {
        // Before the long part.
        let Parts { sinks, .. } = self.parts(true).map_err(Failure::Config)?;
        for (route, mut sink) in sinks {
            self.runtime
                .block_on(sink.check(None))
                .with_context(|| format!("sink {}", route.name))?;
        }
        let mut needed = BTreeSet::new();
        loop {
            match Shadow::build(self, wanted, &needed).and_then(|shadow| self.take_over(shadow)) {
                Err(failure)
                    if let Some(table) = shadow::needed_by(&failure)
                        && needed.insert(table.clone()) =>
                {
                    info!("{table} has changed so that it must be read too; starting again");
                }
                outcome => return outcome,
            }
        }
    }

    fn take_over(&self, shadow: Shadow) -> Result<(), Failure> {
        // So that the live run waits for little.
        shadow.catch_up(self)?;
        let live = control::hold(&self.folder)?;
        // No target may be ahead of the position that it is given.
        shadow.catch_up(self)?;
        let store = mend::switch(shadow, &live, &self.folder)?;
        finish(&store, (|| self.parts(false), self.options.mode()), self.runtime)?;
        info!("the targets are in line with the source");
        Ok(())
    }

    fn parts(&self, takes_snapshot: bool) -> Result<Parts> {
        let parts = parse(
            &self.path,
            self.text.clone(),
            Reads::default(),
            (&self.options, takes_snapshot),
        )?;
        let pinned = recipe::pin(&parts.reading.transforms)?;
        anyhow::ensure!(
            *self.pinned.get_or_init(|| pinned.clone()) == pinned,
            "a plugin has changed meanwhile; run again"
        );
        Ok(parts)
    }

    fn assemble(&self, store: Store, takes_snapshot: bool) -> Result<Assembly<'_>, Failure> {
        Assembly::new(
            self.parts(takes_snapshot).map_err(Failure::Config)?,
            store,
            &self.options,
            self.runtime,
        )
    }

    /// Refuses a target that does not fit the checkpoint.
    fn check_sinks(
        &self,
        routes: &[Route],
        sinks: &mut [Box<dyn Sink>],
        checkpoint: &Checkpoint,
        store: &Store,
    ) -> Result<()> {
        routes.iter().zip(sinks).try_for_each(|(route, sink)| {
            let history = history(&self.name, self.options.mode(), route, checkpoint, store);
            self.runtime
                .block_on(sink.check(Some(&history)))
                .with_context(|| format!("sink {}", route.name))
        })
    }

    fn lettered_tables(&self) -> Result<BTreeSet<plugin_sdk::TableName>> {
        let mut tables = BTreeSet::new();
        DeadLetters::read(&self.folder, |_, letter| {
            letter.table().map(|own| _ = tables.insert(own))
        })?;
        Ok(tables)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for folder in [&self.scratch, &self.folder.join(control::COPY)] {
            drop(fs::remove_dir_all(folder));
        }
    }
}
