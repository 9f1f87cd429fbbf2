//! Decides which faults of a live run a backfill can get past.

use anyhow::{Error, Result};
use cdc_core::Stopped;
use cdc_sink_kit::{RowRejected, TruncateRefused};
use cdc_wasm_host::PossibleLeak;

use super::Supervisor;
use crate::Failure;
use crate::backfill::{OutdatedTables, RepairOutdated};
use crate::resume::StoredState;
use crate::transformer::OldChainFailed;

impl Supervisor {
    /// Whether a backfill may take the place of a live run that has failed so.
    pub(super) fn can_go_on_after(&self, error: &Error) -> Result<bool> {
        self.can_backfill_after(error, true)
    }

    /// A run that could not start has met no row, so outdated rows are not the cause.
    pub(super) fn can_go_on_after_launch(&self, error: &Error) -> Result<bool> {
        self.can_backfill_after(error, false)
    }

    fn can_backfill_after(&self, error: &Error, has_started: bool) -> Result<bool> {
        if error.is::<Stopped>() || self.controls.handle.is_stopping() {
            return Ok(false);
        }
        let Ok(StoredState { checkpoint, .. }) = StoredState::read(&self.store()) else {
            return Ok(false);
        };
        let record = checkpoint.backfill;
        let is_requested =
            record.request.is_some_and(|request| !request.is_only_for_dead_letters());
        // The transforms whose backfill has failed run on, until the edit that undoes them takes over.
        let is_undone = !record.unrepaired.is_empty()
            && self.backfill.as_ref().is_some_and(|backfill| backfill.work.is_deferred);
        let has_wrong_rows =
            has_started && !record.outdated.is_empty() && self.may_be_due_to_wrong_rows(error)?;
        Ok(has_wrong_rows
            || error.is::<OutdatedTables>()
            || (record.repair.is_none()
                && (is_requested || is_undone || error.is::<OldChainFailed>())))
    }

    /// A plugin or a sink may fail on rows that the source has changed with no events. A fault with
    /// another cause comes again once the backfill has begun.
    fn may_be_due_to_wrong_rows(&self, error: &Error) -> Result<bool> {
        let sinks = self.assembler.sinks().map_err(Failure::into_error)?;
        // The backfill would miss the rows that come and go before it has read them.
        let keeps_rows = sinks.iter().any(|(route, _)| route.policy.keeps_deleted_rows());
        Ok(error.is::<RowRejected>()
            || error.is::<RepairOutdated>()
            || !(keeps_rows || error.is::<TruncateRefused>() || error.is::<PossibleLeak>()))
    }
}
