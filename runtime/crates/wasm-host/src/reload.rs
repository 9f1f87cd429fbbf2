//! Checks that an edited chain can replace the running one, and finds the tables that the edit affects.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use cdc_core::RESYNC;
use plugin_sdk::TableName;

use crate::Chain;
use crate::stage::Stage;

impl Chain {
    /// Refuses a change that the running chain's state or tables would not survive.
    pub fn check_can_replace(&self, running: &Self) -> Result<()> {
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
            // A typo must not delete state that only a new snapshot can rebuild.
            ensure!(
                self.stateful().any(|new| new.name() == name),
                "the state of the transform {name} would be lost for good. If that is meant, \
                 restart the pipeline"
            );
        }
        // A table also disappears when a transform waits for a column that an earlier plugin might add.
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
        let same_prefix = new.iter().zip(old).take_while(is_same).count();
        let backwards = new[same_prefix..].iter().rev().zip(old[same_prefix..].iter().rev());
        let same_suffix = backwards.take_while(is_same).count();
        let affected = |stages: &[Stage]| {
            let mut tables = BTreeSet::new();
            for (index, stage) in stages.iter().enumerate().skip(same_prefix) {
                if index < stages.len() - same_suffix || !stage.input_tables.is_disjoint(&tables) {
                    tables = &(&tables - &stage.input_tables) | &stage.output_tables;
                }
            }
            tables
        };
        &affected(new) | &affected(old)
    }

    /// Before the first batch, takes over the running chain's inferred shapes and notes.
    pub fn inherit(&mut self, running: &Self) -> Result<()> {
        let records = running.records();
        self.stages.iter_mut().try_for_each(|stage| stage.inherit(&records))
    }

    pub(super) fn stateful(&self) -> impl Iterator<Item = &Stage> {
        self.stages.iter().filter(|stage| stage.fingerprint().is_some())
    }
}
