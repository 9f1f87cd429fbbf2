//! Carries out the commands that reach the supervisor: edits, resyncs and pauses.

use cdc_core::config::WatchedFiles;
use cdc_store::ResyncRequest;
use tracing::info;

use super::{Command, Reply, Requester, ResyncOutcome, Supervisor};
use crate::Failure;
use crate::control::PauseRequested;

impl Supervisor {
    /// Says whether it has ended the live run.
    pub(super) fn obey(&mut self, command: Command) -> Result<bool, Failure> {
        match command {
            Command::Swapped(definition) => {
                (self.assembler.definition, self.backfill) = (definition, None);
                if self.controls.commands.can_relaunch() && self.assembler.options.print.is_none() {
                    self.take_up_pending_work()?;
                }
                return Ok(false);
            }
            // One that is under way meets the new work at its next launch.
            Command::BackfillDue if self.backfill.is_some() => return Ok(false),
            Command::BackfillDue => return Ok(self.take_up_pending_work().map(|()| false)?),
            Command::Edited(definition) => {
                self.end_live_run(false)?;
                info!("the edited pipeline takes over");
                self.assembler.executor.run.observer.pipeline_edited();
                self.set_definition(definition);
            }
            Command::Resync(request, reply) => return self.begin_resync(request, reply),
            Command::Pause => {
                self.end_live_run(true)?;
                return Err(Failure::Run(PauseRequested.into()));
            }
        }
        Ok(true)
    }

    /// A command means the pipeline file as it is now, which may have edits that a run refuses.
    fn begin_resync(&mut self, mut request: ResyncRequest, reply: Reply) -> Result<bool, Failure> {
        let earlier = self.assembler.definition.clone();
        let mut files = WatchedFiles::default();
        let definition = match self
            .controls
            .edits
            .as_ref()
            .map(|_| earlier.read_again(&mut files))
            .transpose()
        {
            Ok(definition) => definition,
            Err(error) => {
                reply(ResyncOutcome::of_failure(&Failure::Config(error)));
                return Ok(false);
            }
        };
        // A resync is the remedy for whatever has made the run fail.
        drop(self.end_live_run(false));
        if let Some((definition, edits)) = definition.zip(self.controls.edits.clone()) {
            edits.lock().files = files;
            // The reloader may have got to the same edits first.
            self.controls.commands.forget_edits();
            self.set_definition(definition);
        }
        let store = self.store();
        let mut checkpoint = store.checkpoint()?.unwrap_or_default();
        let record = &mut checkpoint.backfill;
        if record.request.as_ref().is_none_or(|stored| stored.id != request.id) {
            record.request.take().into_iter().for_each(|stored| request.include(stored));
            (record.request, record.repair) = (Some(request), None);
            store.save(&checkpoint, &[])?;
        }
        self.requester = Some(Requester { reply, earlier });
        Ok(true)
    }
}
