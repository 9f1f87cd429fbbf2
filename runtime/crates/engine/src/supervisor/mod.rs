//! Keeps a pipeline delivering through edits and backfills.
//!
//! A [`LiveRun`] has one source, one set of sinks and one state. Where any of them is to change, the
//! supervisor ends the run at a checkpoint and launches the next, which takes a fraction of a second.

mod commands;
mod faults;
mod handover;
mod live;
mod requests;

use std::sync::Arc;
use std::sync::mpsc::Receiver;

use anyhow::{Error, Result};
use cdc_core::event::Position;
use cdc_core::{ShutdownHook, Stopped};
use cdc_source_kit::BackfillReader;
use cdc_store::Store;
use parking_lot::Mutex;
use tracing::{info, warn};

pub use self::commands::{Command, Commands, Reply, ResyncOutcome};
pub use self::live::Controls;
use self::live::LiveRun;
use crate::assembler::Assembler;
use crate::assembly::EditEffect;
use crate::backfill::{Builder, Generation, RepairOutdated, SharedRows, Work, switch};
use crate::control::{ControlSocket, PauseRequested};
use crate::definition::Start;
use crate::options::Role;
use crate::reload::EditWatch;
use crate::task::{Task, Waker};
use crate::{Definition, Failure, Handle};

/// Dropping it ends whatever runs, as a crash would, and joins the threads.
pub struct Supervisor {
    live: Option<LiveRun>,
    /// The backfill that is reading, or is yet to.
    backfill: Option<Backfill>,
    socket: Option<ControlSocket>,
    /// Frees the files that the last backfill no longer needs.
    retired: Option<Task<Result<()>>>,
    delivery: Delivery,
    assembler: Assembler,
    /// A backfill replaces it, so the socket shares the slot.
    store: Arc<Mutex<Store>>,
    /// The rows that the live run repairs its targets from, and their folder.
    expected: Option<(String, SharedRows)>,
    controls: Controls,
    wakes: Receiver<()>,
    requester: Option<Requester>,
    /// The source gives the same events again, so a backfill need not run beside the live run.
    is_replayable: bool,
    has_launched: bool,
    _wake_at_shutdown: ShutdownHook,
}

struct Backfill {
    work: Work,
    builder: Option<Builder>,
    /// Its generation, while the live run delivers up to that one's position.
    waiting: Option<Generation>,
    _reader: BackfillReader,
}

impl Backfill {
    fn new(work: Work, assembler: &Assembler) -> Self {
        Self { work, builder: None, waiting: None, _reader: assembler.other_readers.add_backfill() }
    }
}

/// A command that waits for its resync.
struct Requester {
    reply: Reply,
    /// What ran before the command had the file read again.
    earlier: Definition,
}

/// How the live run stands.
#[derive(Clone, Copy, PartialEq)]
enum Delivery {
    Running,
    /// Its source has ended.
    Finished,
    /// It cannot go on, and a backfill is to take its place.
    Halted,
}

enum Next {
    /// With a position, the run is to end exactly there, for a backfill to take over.
    Launch(Option<Position>),
    Finish,
}

impl Supervisor {
    /// With no `edits`, it runs for a command: it takes up no edit, and answers nobody.
    pub fn new(
        assembler: Assembler,
        store: Store,
        handle: Handle,
        edits: Option<EditWatch>,
    ) -> Self {
        let (waker, wakes) = Waker::new();
        let commands = Commands::new(waker.clone());
        let edits = edits.map(|edits| Arc::new(Mutex::new(edits)));
        Self {
            live: None,
            backfill: None,
            socket: None,
            retired: None,
            delivery: Delivery::Finished,
            _wake_at_shutdown: assembler.executor.run.shutdown.on_request(move || waker.wake()),
            assembler,
            store: Arc::new(Mutex::new(store)),
            expected: None,
            controls: Controls { handle, commands, edits, changes: Arc::default() },
            wakes,
            requester: None,
            is_replayable: false,
            has_launched: false,
        }
    }

    pub fn commands(&self) -> &Commands {
        &self.controls.commands
    }

    /// Returns once the source has ended and no backfill is left, or the pipeline is stopped.
    pub fn run(&mut self) -> Result<(), Failure> {
        let outcome = self.run_all();
        if let Some((Requester { reply, .. }, Err(failure))) =
            self.requester.take().zip(Some(&outcome))
            && !self.controls.handle.is_stopping()
            && !matches!(failure, Failure::Run(error) if error.is::<PauseRequested>())
        {
            reply(ResyncOutcome::of_failure(failure));
        }
        for (name, changes) in
            self.controls.changes.lock().iter().filter(|_| self.assembler.has_run)
        {
            info!("sink {name} took {changes} changes");
        }
        outcome
    }

    fn run_all(&mut self) -> Result<(), Failure> {
        switch::migrate_unfinished_resync(&self.store())?;
        let mut until = None;
        loop {
            (self.live, self.delivery) = (None, Delivery::Finished);
            while let Some(command) = self.controls.commands.next() {
                until = None;
                self.obey(command)?;
            }
            if self.controls.handle.is_stopping() {
                return Ok(());
            }
            let next = match self.launch(until.clone())? {
                Some(next) => next,
                None => self.supervise(until)?,
            };
            match next {
                Next::Launch(position) => until = position,
                Next::Finish => {
                    let handle = &self.controls.handle;
                    let is_ending = || handle.is_stopping() || handle.is_cancelled();
                    self.live.iter().try_for_each(|live| live.finish_sinks(is_ending))?;
                    return Ok(self.store().finish_merges(is_ending)?);
                }
            }
        }
    }

    /// Gives None once a live run or a backfill is under way.
    fn launch(&mut self, until: Option<Position>) -> Result<Option<Next>, Failure> {
        if !self.assembler.has_reached_source {
            let sinks = self.assembler.sinks()?;
            let names: Vec<&str> = sinks.iter().map(|(route, _)| &*route.name).collect();
            let observer = &self.assembler.executor.run.observer;
            observer.starting(&self.assembler.definition.name, &names, self.store().folder());
            self.controls.changes.lock().extend(
                names.iter().filter(|_| !self.has_launched).map(|name| (name.to_string(), 0)),
            );
        }
        let next = match self.start_live_run(until) {
            Ok(true) => None,
            Ok(false) => self.halt(None)?,
            Err(Failure::Run(error)) if self.can_go_on_after_launch(&error)? => {
                self.halt(Some(error))?
            }
            Err(Failure::Run(error))
                if error.is::<Stopped>() && self.controls.handle.is_stopping() =>
            {
                Some(Next::Finish)
            }
            Err(failure) if self.requester.is_some() && matches!(failure, Failure::Config(_)) => {
                Some(self.fail_backfill(failure)?)
            }
            Err(failure) => return Err(failure),
        };
        self.has_launched = true;
        if self.socket.is_none() && self.controls.edits.is_some() {
            let (store, commands) = (self.store.clone(), self.controls.commands.clone());
            self.socket =
                Some(ControlSocket::serve(store, commands, &self.assembler.executor.run)?);
        }
        Ok(next)
    }

    /// Says whether the run can deliver.
    fn start_live_run(&mut self, until: Option<Position>) -> Result<bool, Failure> {
        let assembled = self.assembler.assemble(self.store(), Start::AsConfigured, Role::Deliver);
        let mut assembly = assembled.inspect_err(|_| self.backfill = None)?;
        let is_news = !std::mem::replace(&mut self.assembler.has_reached_source, true);
        self.assembler.has_run = true;
        self.controls.commands.set_can_relaunch(assembly.source.can_reopen());
        self.is_replayable = assembly.source.is_replayable();
        let record = &mut assembly.stored.checkpoint.backfill;
        assembly.expected =
            self.expected_rows(record.repair.as_ref().map(|repair| &*repair.folder));
        if record.repair.take_if(|_| assembly.expected.is_none()).is_some() {
            warn!("the rows of the last backfill are gone, so it begins again");
            if record.is_state_incomplete {
                assembly.edit = EditEffect::Halted(Default::default());
            }
        }
        assembly.ends_when_caught_up = until.is_some() || record.is_state_incomplete;
        assembly.until = until;
        self.set_work(assembly.pending_work()?);
        match &assembly.edit {
            EditEffect::Halted(_) => return Ok(false),
            EditEffect::Deferred(impact) if is_news => {
                impact.log(true);
                info!(
                    "the transforms from before the edit run on until the backfill is ready to take over"
                );
            }
            _ => {}
        }
        let from = match assembly.stored.checkpoint.batch_end {
            _ if assembly.source.is_shared() && assembly.options.joins_group(Role::Deliver) => {
                "its group's offsets"
            }
            Some(_) => "its checkpoint",
            None => "the beginning",
        };
        let logs = !self.has_launched && self.controls.edits.is_some();
        let log_start = || {
            if logs {
                info!("{} starts from {from}", self.assembler.definition.name);
            }
            Ok(())
        };
        self.live = Some(LiveRun::start(assembly, &self.assembler, &self.controls, log_start)?);
        self.delivery = Delivery::Running;
        Ok(true)
    }

    /// Waits for whatever ends the live run.
    fn supervise(&mut self, until: Option<Position>) -> Result<Next, Failure> {
        loop {
            if let Some(outcome) = self.live.as_mut().and_then(LiveRun::outcome) {
                self.delivery = Delivery::Finished;
                let next = match outcome {
                    outcome if self.controls.handle.is_stopping() => {
                        return Ok(outcome.map(|()| Next::Finish)?);
                    }
                    Ok(()) => self.after_source_ended(until.as_ref())?,
                    Err(error) if error.is::<RepairOutdated>() => {
                        self.abandon_repair().map(|()| Some(Next::Launch(None)))?
                    }
                    Err(error) if self.can_go_on_after(&error)? => self.halt(Some(error))?,
                    Err(error) => return Err(error.into()),
                };
                if let Some(next) = next {
                    return Ok(next);
                }
            }
            if let Some(outcome) = self.live.as_mut().and_then(LiveRun::repair_outcome) {
                return self.after_repair(outcome);
            }
            if (until.is_none() || self.delivery == Delivery::Halted)
                && let Some(next) = self.advance_backfill()?
            {
                return Ok(next);
            }
            let is_busy =
                self.backfill.is_some() || self.live.as_ref().is_some_and(LiveRun::is_repairing);
            if self.delivery == Delivery::Finished && !is_busy && self.controls.commands.is_empty()
            {
                return Ok(Next::Finish);
            }
            if let Some(command) = self.controls.commands.next() {
                if self.obey(command)? {
                    return Ok(Next::Launch(None));
                }
                continue;
            }
            self.assembler.executor.run.shutdown.check().map_err(Error::from)?;
            _ = self.wakes.recv();
        }
    }

    fn set_definition(&mut self, definition: Definition) {
        (self.assembler.definition, self.assembler.has_reached_source, self.backfill) =
            (definition, false, None);
    }

    fn take_up_pending_work(&mut self) -> Result<()> {
        let checkpoint = self.store().checkpoint()?.unwrap_or_default();
        self.set_work(Work::pending(&checkpoint, &self.assembler.definition, None)?);
        Ok(())
    }

    /// Keeps a backfill that is under way for the same work.
    fn set_work(&mut self, work: Option<Work>) {
        if self.backfill.as_ref().map(|backfill| &backfill.work.folder)
            != work.as_ref().map(|work| &work.folder)
        {
            self.backfill = None;
            self.backfill = work.map(|work| Backfill::new(work, &self.assembler));
        }
        if self.backfill.is_none() && !self.has_launched {
            Work::remove_folders(
                self.store().folder(),
                self.expected.as_ref().map(|(folder, _)| &**folder),
            );
        }
        if self.backfill.is_none() && self.expected.is_none() {
            self.assembler.executor.run.observer.backfilling(None);
        }
    }

    /// None where there is no such folder, or it is lost or damaged.
    fn expected_rows(&mut self, folder: Option<&str>) -> Option<SharedRows> {
        self.expected.take_if(|(name, _)| Some(&**name) != folder);
        if self.expected.is_none() {
            let rows = SharedRows::open(&self.store().folder().join(folder?)).ok()??;
            self.expected = Some((folder?.into(), rows));
        }
        self.expected.as_ref().map(|(_, rows)| rows.clone())
    }

    /// It gives an error only if the run has failed by itself.
    fn end_live_run(&mut self, is_patient: bool) -> Result<()> {
        let outcome = self.live.as_mut().map_or(Ok(()), |live| live.drain(is_patient));
        // A process that is ending need not wait for the threads.
        if !self.controls.handle.is_stopping() {
            self.live = None;
        }
        outcome
    }

    fn store(&self) -> Store {
        self.store.lock().clone()
    }
}
