//! The resync of workers. It is one of them, so that the targets keep out any earlier one.

use std::collections::BTreeSet;

use anyhow::{Context, anyhow};
use tracing::info;

use super::shadow::{Shadow, Wanted};
use super::{Job, verify};
use crate::checkpoint::{DeadLetters, Store};
use crate::pipeline::{Assembly, Failure, Options, Role};

impl Job {
    pub(super) fn repair_shared(&self) -> Result<(), Failure> {
        self.restate()?;
        match verify::report(self, &Shadow::build(self, &Wanted::All, &BTreeSet::new())?)?.differing
        {
            0 => Ok(()),
            _ => Err(anyhow!(
                "those still differ. Unless the topics have changed meanwhile, no topic has their \
                 keys any more: empty those targets, and run `cdc-run resync`"
            )
            .into()),
        }
    }

    /// Writes or deletes the row of every key that the topics have.
    pub(super) fn restate(&self) -> Result<(), Failure> {
        let options = Options { once: true, role: Role::Restate, ..Options::default() };
        let store = match Store::open(&self.folder) {
            Err(error) if Store::is_in_use(&error) => Err(error).context("stop every worker first"),
            opened => opened,
        }?;
        let old_letters = DeadLetters::rewrite(&self.folder, None, |_, _| true)?;
        let parts = self.parts(false).map_err(Failure::Config)?;
        Assembly::new(parts, store.clone(), &options, self.runtime)?.run(self.runtime, None)?;
        DeadLetters::rewrite(&self.folder, None, |index, _| index >= old_letters)?;
        info!("the targets have the last message of every key in the topics");
        Ok(())
    }
}
