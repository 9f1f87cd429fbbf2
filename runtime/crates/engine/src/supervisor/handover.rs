//! Takes a backfill through its stages, and hands the delivery over to its state.

use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use cdc_core::RESYNC;
use cdc_core::event::Position;
use cdc_sink_kit::MustReopen;
use cdc_store::BackfillRecord;
use cdc_wasm_host::{PossibleLeak, StateOutdated};
use tracing::{debug, info, warn};

use super::{Backfill, Delivery, Next, Requester, ResyncOutcome, Supervisor};
use crate::Failure;
use crate::backfill::repair::TargetOutcome;
use crate::backfill::switch::{self, LiveRun};
use crate::backfill::{Builder, CaughtUp, Generation, OutdatedTables, Scope, Work};
use crate::resume::StoredState;
use crate::task::Task;

/// The live run waits this long for the generation's last round, beside twice the one before.
const ROUND_MARGIN: Duration = Duration::from_secs(1);

impl Supervisor {
    /// Starts the builder when it is due, and begins the handover when it is done.
    pub(super) fn advance_backfill(&mut self) -> Result<Option<Next>, Failure> {
        let (store, waker) = (self.store(), self.controls.commands.waker.clone());
        let Some(Backfill { work, builder, waiting, .. }) = &mut self.backfill else {
            return Ok(None);
        };
        // The live run has not ended at its position, and has gone on since.
        if let Some(generation) = waiting.take() {
            *builder = Some(Builder::catch_up(generation, &self.assembler, waker.clone())?);
        }
        if builder.is_none() && !(self.is_replayable && self.delivery == Delivery::Running) {
            let first_batch = self.live.as_mut().and_then(|live| live.first_batch());
            *builder = Some(Builder::start(work, &self.assembler, (&store, first_batch), waker)?);
        }
        match builder.as_ref().and_then(|builder| builder.task.outcome()) {
            None => Ok(None),
            Some(Err(failure)) => self.fail_backfill(failure).map(Some),
            Some(Ok(CaughtUp { generation, .. })) if self.delivery == Delivery::Halted => {
                self.switch(generation, LiveRun::Failed).map(Some)
            }
            Some(Ok(CaughtUp { generation, .. })) if self.is_replayable => {
                self.switch(generation, LiveRun::InStep).map(Some)
            }
            Some(Ok(caught_up)) => self.overtake_live_run(caught_up).map(Some),
        }
    }

    /// Ends the live run, and takes the generation past it. The next live run then delivers up to
    /// exactly the generation's position.
    fn overtake_live_run(
        &mut self,
        CaughtUp { generation, round }: CaughtUp,
    ) -> Result<Next, Failure> {
        match self.end_live_run(true) {
            // The next launch meets it again.
            Err(error) if self.can_go_on_after(&error)? => {}
            ended => ended?,
        }
        if self.controls.handle.is_stopping() {
            return Ok(Next::Finish);
        }
        let builder =
            Builder::catch_up(generation, &self.assembler, self.controls.commands.waker.clone())?;
        let outcome = builder.task.outcome_within(round * 2 + ROUND_MARGIN);
        let Some(backfill) = &mut self.backfill else { return Ok(Next::Launch(None)) };
        match outcome {
            None => backfill.builder = Some(builder),
            Some(Err(failure)) => return self.fail_backfill(failure),
            Some(Ok(CaughtUp { generation, .. })) => {
                let position =
                    generation.store.checkpoint()?.and_then(|saved| saved.position().cloned());
                (backfill.builder, backfill.waiting) = (None, Some(generation));
                return Ok(Next::Launch(position));
            }
        }
        Ok(Next::Launch(None))
    }

    /// Gives None if the pipeline only has to wait for its backfill now.
    pub(super) fn after_source_ended(
        &mut self,
        until: Option<&Position>,
    ) -> Result<Option<Next>, Failure> {
        let store = self.store();
        let mut checkpoint = store.checkpoint()?.unwrap_or_default();
        if let Some((_, expected)) =
            self.expected.as_ref().filter(|_| checkpoint.backfill.is_state_incomplete)
        {
            switch::begin_repair(expected, &mut checkpoint);
            self.live = None;
            store.save(&checkpoint, &[])?;
            return Ok(Some(Next::Launch(None)));
        }
        let Some(until) = until else { return Ok(None) };
        self.live = None;
        let is_in_step = checkpoint.position() == Some(until) && self.controls.commands.is_empty();
        match self.backfill.as_mut().and_then(|backfill| backfill.waiting.take_if(|_| is_in_step)) {
            Some(generation) => self.switch(generation, LiveRun::InStep).map(Some),
            None => Ok(Some(Next::Launch(None))),
        }
    }

    fn switch(&mut self, generation: Generation, live_run: LiveRun) -> Result<Next, Failure> {
        let Some(Backfill { work, .. }) = self.backfill.take() else {
            return Ok(Next::Launch(None));
        };
        self.live = None;
        let (old, expected) = (self.store(), generation.expected.clone());
        let new = switch::replace_state(generation, &work, (&old, live_run), &self.assembler)?;
        info!("the backfill has read its tables, and takes over");
        *self.store.lock() = new;
        self.expected = Some((work.folder, expected));
        // Freeing a large file takes a while, for which no change should wait.
        self.retired =
            Some(Task::spawn("cleanup", self.controls.commands.waker.clone(), move || {
                drop(old);
                anyhow::Ok(())
            })?);
        Ok(Next::Launch(None))
    }

    /// Goes on with a backfill alone. `cause` is the error of a live run that has failed.
    pub(super) fn halt(&mut self, cause: Option<Error>) -> Result<Option<Next>, Failure> {
        (self.live, self.delivery) = (None, Delivery::Halted);
        let store = self.store();
        if cause.is_some() {
            self.abandon_repair()?;
        }
        if let Some(OutdatedTables(tables)) = cause.as_ref().and_then(Error::downcast_ref) {
            let mut checkpoint = store.checkpoint()?.unwrap_or_default();
            checkpoint.backfill.outdated.extend(tables.iter().cloned());
            store.save(&checkpoint, &[])?;
        }
        let checkpoint = StoredState::read(&store)?.checkpoint;
        let BackfillRecord { outdated, request, .. } = &checkpoint.backfill;
        let follows_log = !outdated.is_empty() && request.is_none();
        let skips_log = match cause {
            Some(cause) if follows_log => {
                debug!("the run has stopped: {cause:#}");
                info!(
                    "the earlier rows no longer fit, so the tables of the backfill get no changes \
                     until it has read them"
                );
                false
            }
            Some(cause) => {
                warn!(
                    "the pipeline cannot go on from its checkpoint, so a backfill takes its place: {cause:#}"
                );
                true
            }
            None if checkpoint.batch_end.is_some() => {
                info!("the tables of the backfill get no changes until it has read them");
                true
            }
            None => false,
        };
        if skips_log {
            let sinks = self.assembler.sinks()?;
            if sinks.iter().any(|(route, _)| route.policy.keeps_deleted_rows()) {
                warn!("rows that came and went since the checkpoint may not be kept");
            }
            if !sinks.iter().all(|(route, _)| route.has_targets()) {
                warn!("a sink with no target misses the changes that the backfill passes over");
            }
        }
        let work = self.backfill.take().map(|backfill| backfill.work);
        let work = work.map_or_else(
            || Work::pending(&checkpoint, &self.assembler.definition, None),
            |work| Ok(Some(work)),
        )?;
        let work = work.ok_or_else(|| anyhow!("the pipeline cannot go on; {RESYNC}"))?;
        let (tables, outdated) = (&work.tables | outdated, outdated.clone());
        let work = Work { tables, outdated, follows_log, ..work };
        let begin = || {
            let scope = Scope::of(&work, &self.assembler, &store)?;
            if !scope.limited.is_empty() {
                return Err(Failure::Run(anyhow!(
                    "the transforms from before the edit cannot run, so a backfill would miss changes that \
                     it cannot tell from the rows which `start` has left out. Change them back, or {RESYNC}"
                )));
            }
            (!scope.is_everything)
                .then(|| switch::reset_state(&work, scope, &store, &self.assembler))
                .transpose()
        };
        match begin() {
            Err(failure) => self.fail_backfill(failure).map(Some),
            Ok(Some(expected)) => {
                self.expected = Some((work.folder, expected));
                Ok(Some(Next::Launch(None)))
            }
            Ok(None) => {
                self.expected = None;
                self.assembler.executor.run.observer.started(!self.is_replayable);
                self.backfill = Some(Backfill::new(work, &self.assembler));
                Ok(None)
            }
        }
    }

    /// Ends the live run and forgets its expected rows. The next backfill covers their tables too.
    pub(super) fn abandon_repair(&mut self) -> Result<()> {
        (self.live, self.expected) = (None, None);
        let store = self.store();
        let mut checkpoint = store.checkpoint()?.unwrap_or_default();
        match checkpoint.backfill.repair.take() {
            Some(_) => store.save(&checkpoint, &[]),
            None => Ok(()),
        }
    }

    /// A fault in a resync fails the command. One in any other backfill stops the pipeline.
    pub(super) fn fail_backfill(&mut self, failure: Failure) -> Result<Next, Failure> {
        self.backfill = None;
        let ended = self.end_live_run(false);
        if self.controls.handle.is_stopping() {
            return Ok(ended.map(|()| Next::Finish)?);
        }
        // The log tells the cause, such as a rename, which the backfill's snapshot does not.
        if let Some(leak) = ended.err().filter(Error::is::<PossibleLeak>) {
            return Err(leak.into());
        }
        let store = self.store();
        // DDL has come while it was reading, and the next one begins after that.
        if matches!(&failure, Failure::Run(error) if error.is::<StateOutdated>())
            && !self.is_replayable
        {
            debug!("the backfill begins again: {:#}", failure.into_error());
            Work::remove_folders(store.folder(), None);
            return Ok(Next::Launch(None));
        }
        let mut checkpoint = store.checkpoint()?.unwrap_or_default();
        let record = &mut checkpoint.backfill;
        if record.is_state_incomplete || record.request.take().is_none() {
            return Err(failure);
        }
        store.save(&checkpoint, &[])?;
        if self.controls.edits.is_none() {
            Work::remove_folders(store.folder(), None);
            return Err(failure);
        }
        let outcome = ResyncOutcome::of_failure(&failure);
        warn!("the resync has failed: {:#}", failure.into_error());
        if let Some(Requester { reply, earlier }) = self.requester.take() {
            self.set_definition(earlier);
            reply(outcome);
        }
        Ok(Next::Launch(None))
    }

    pub(super) fn after_repair(
        &mut self,
        outcome: Result<Vec<TargetOutcome>>,
    ) -> Result<Next, Failure> {
        let ended = self.end_live_run(true);
        if self.controls.handle.is_stopping() {
            return Ok(ended.map(|()| Next::Finish)?);
        }
        let (outcomes, store) = match ended.and(outcome) {
            Ok(outcomes) => (outcomes, self.store()),
            Err(error) if error.is::<MustReopen>() => {
                warn!("the repair begins again: {error:#}");
                return Ok(Next::Launch(None));
            }
            // The next launch meets the run's fault again, and a backfill then takes its place.
            Err(error) if self.can_go_on_after(&error)? => {
                return Ok(self.abandon_repair().map(|()| Next::Launch(None))?);
            }
            Err(error) => return Err(error.into()),
        };
        self.assembler.executor.run.crash_points.reach("backfill-repaired");
        switch::end_repair(&outcomes, &store)?;
        let expected = self.expected.take();
        match self.requester.take() {
            Some(Requester { reply, .. }) => {
                // A resync takes up the file as it is, with any edit that was refused.
                self.assembler.executor.run.observer.edit_reviewed(false);
                reply(ResyncOutcome::of_repair(&outcomes))
            }
            None => outcomes
                .iter()
                .flat_map(|outcome| &outcome.faults)
                .for_each(|fault| warn!("{fault}")),
        }
        info!("the backfill is done");
        let (checkpoint, observer) =
            (store.checkpoint()?.unwrap_or_default(), &self.assembler.executor.run.observer);
        observer.checkpointed(checkpoint.position(), &checkpoint.stale_tables());
        observer.backfilling(None);
        let folder = expected.as_ref().map(|(folder, _)| store.folder().join(folder));
        let remove = move || {
            drop(expected);
            folder.into_iter().for_each(|folder| drop(std::fs::remove_dir_all(folder)));
            anyhow::Ok(())
        };
        let has_more = Work::pending(&checkpoint, &self.assembler.definition, None)?.is_some();
        if self.delivery == Delivery::Finished && !has_more && self.controls.commands.is_empty() {
            return Ok(remove().map(|()| Next::Finish)?);
        }
        self.retired = Some(Task::spawn("cleanup", self.controls.commands.waker.clone(), remove)?);
        Ok(Next::Launch(None))
    }
}
