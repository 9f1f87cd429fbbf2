//! The resync of workers. It is one of them, so that the targets keep out any earlier one.

use anyhow::Context;
use tracing::info;

use super::Job;
use crate::checkpoint::{DeadLetters, Store};
use crate::pipeline::{Assembly, Failure, Options, Role};

impl Job {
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
