//! What it means for one chain to take over from another.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use cdc_core::RESYNC;
use plugin_sdk::TableName;

use crate::Chain;
use crate::stage::Stage;

impl Chain {
    /// Refuses a change that the running chain's state or tables would not survive.
    pub fn check_follows(&self, running: &Self) -> Result<()> {
        for new in self.stateful() {
            let name = new.name();
            let Some(old) = running.stateful().find(|old| old.name() == name) else {
                bail!(
                    "the transform {name} is new, and its state would lack all earlier rows. To add it, {RESYNC}"
                );
            };
            ensure!(
                old.fingerprint() == new.fingerprint()
                    && new.needs_full.iter().all(|table| old.needs_full.contains(table)),
                "the stored state of the transform {name} would be wrong for its new version. To \
                 make that change, {RESYNC}"
            );
        }
        for name in running.stateful().map(Stage::name) {
            // One slip of the editor must not cost what only a new snapshot brings back.
            ensure!(
                self.stateful().any(|new| new.name() == name),
                "the state of the transform {name} would be lost for good. If that is meant, \
                 restart the pipeline"
            );
        }
        // So it looks where a transform waits for a column that an earlier plugin might add.
        if let Some(table) = running.outputs.difference(&self.outputs).next() {
            ensure!(
                !self.outputs.is_subset(&running.outputs),
                "{table} would no longer come out; a warning above may say why. If that is meant, \
                 restart the pipeline"
            );
        }
        Ok(())
    }

    /// The output tables whose rows so far this chain might have written differently.
    pub fn stale_after(&self, running: &Self) -> BTreeSet<TableName> {
        let (new, old) = (&self.stages, &running.stages);
        let is_same = |(a, b): &(&Stage, &Stage)| a.same_as(b);
        let front = new.iter().zip(old).take_while(is_same).count();
        let backwards = new[front..].iter().rev().zip(old[front..].iter().rev());
        let back = backwards.take_while(is_same).count();
        let touched = |stages: &[Stage]| {
            let mut tables = BTreeSet::new();
            for (index, stage) in stages.iter().enumerate().skip(front) {
                if index < stages.len() - back || !stage.takes.is_disjoint(&tables) {
                    tables = &(&tables - &stage.takes) | &stage.gives;
                }
            }
            tables
        };
        &touched(new) | &touched(old)
    }

    /// Before its first batch, learns what the running chain has inferred.
    pub fn inherit(&mut self, running: &Self) -> Result<()> {
        let records = running.records();
        self.stages.iter_mut().try_for_each(|stage| stage.inherit(&records))
    }

    pub(super) fn stateful(&self) -> impl Iterator<Item = &Stage> {
        self.stages.iter().filter(|stage| stage.fingerprint().is_some())
    }
}
