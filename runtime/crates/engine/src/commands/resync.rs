//! `cdc-run resync` and the retry of dead letters, which ask for a backfill. A running pipeline does
//! it; otherwise the command runs the pipeline until it is done.

use std::path::PathBuf;
use std::sync::mpsc;

use anyhow::{Context, Result, anyhow};
use cdc_core::RunContext;
use cdc_core::config::{ConfigLocation, TableSelector};
use cdc_store::{ResyncRequest, Store};
use tracing::{info, warn};

use super::session::{Session, TakeOver};
use crate::control::{self, ExclusiveFolder, ResyncTaker};
use crate::supervisor::{Command, Supervisor};
use crate::watch::Watch;
use crate::{Definition, Failure, Handle};

pub fn resync(
    definition: &Definition,
    replay: Option<PathBuf>,
    tables: &[String],
    take_over: Option<TakeOver>,
    run: RunContext,
) -> Result<(), Failure> {
    let patterns: Vec<&str> = tables.iter().map(String::as_str).collect();
    TableSelector::new(&patterns, &ConfigLocation::of_arguments()).map_err(Failure::Config)?;
    let request = ResyncRequest {
        is_for_all_tables: tables.is_empty(),
        patterns: tables.into(),
        ..ResyncRequest::default()
    };
    Session::start(definition, replay, take_over, run)?.resync(request)
}

/// Writes what the source has now, in place of each event that was set aside.
pub fn retry_dead_letters(
    definition: &Definition,
    replay: Option<PathBuf>,
    run: RunContext,
) -> Result<(), Failure> {
    let session = Session::start(definition, replay, None, run)?;
    let letter_tables = session.tables_with_dead_letters()?;
    if letter_tables.is_empty() {
        info!("there are no dead letters");
        return Ok(());
    }
    session.resync(ResyncRequest { letter_tables, ..ResyncRequest::default() })?;
    match session.tables_with_dead_letters()?.is_empty() {
        true => Ok(()),
        false => {
            Err(anyhow!("some rows are set aside again; `cdc-run dead-letters` lists them").into())
        }
    }
}

impl Session {
    pub(super) fn resync(&self, request: ResyncRequest) -> Result<(), Failure> {
        if self.is_shared {
            return match request.patterns.is_empty() {
                true => self.resend_all(),
                false => Err(Failure::Config(anyhow!(
                    "a resync of workers is of all their tables; name none"
                ))),
            };
        }
        // Before the long part.
        for (route, mut sink) in self.assembler.sinks()? {
            let checked = self.assembler.executor.block_on(sink.check(None, &[]));
            checked.with_context(|| format!("sink {}", route.name))?;
        }
        let request = ResyncRequest {
            id: uuid::Uuid::new_v4().to_string(),
            take_over: self.take_over.clone(),
            ..request
        };
        match control::request_resync(&self.folder, &request)? {
            ResyncTaker::Run(outcome) => {
                outcome.summaries.iter().for_each(|summary| info!("{summary}"));
                outcome.into_result()?
            }
            ResyncTaker::Caller(folder) => self.run_pipeline(folder, request)?,
        }
        info!("the targets are in line with the source");
        Ok(())
    }

    fn run_pipeline(
        &self,
        ExclusiveFolder { store, lock }: ExclusiveFolder,
        request: ResyncRequest,
    ) -> Result<(), Failure> {
        let store = match store.and_then(|store| store.check_is_readable().map(|()| store)) {
            Err(error) if Store::is_unreadable(&error) => {
                warn!("the state in {} cannot be read, so it is built anew", self.folder.display());
                Store::remove(&self.folder).and_then(|()| Store::open(&self.folder))?
            }
            store => store?,
        };
        let handle =
            Handle::new(self.assembler.executor.run.shutdown.clone(), Watch::new().trigger());
        let (mut supervisor, (sender, outcomes)) =
            (Supervisor::new(self.assembler.clone(), store, handle, None), mpsc::channel());
        supervisor
            .commands()
            .send(Command::Resync(request, Box::new(move |outcome| drop(sender.send(outcome)))));
        let ended = supervisor.run();
        drop((supervisor, lock));
        ended.and_then(|()| {
            outcomes.try_recv().context("the resync has ended with no outcome")?.into_result()
        })
    }
}
