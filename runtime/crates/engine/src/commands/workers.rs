//! Resyncs a pipeline of Kafka workers. It runs as a worker, so that the targets fence off earlier ones.

use anyhow::{Context, anyhow};
use cdc_store::{DeadLetters, Store};
use tracing::info;

use super::session::Session;
use super::verify;
use crate::Failure;
use crate::definition::Start;
use crate::options::Role;

impl Session {
    pub(super) fn repair_shared(&self) -> Result<(), Failure> {
        self.resend_all()?;
        match verify::report(self)?.differing {
            0 => Ok(()),
            _ => Err(anyhow!(
                "those still differ. Unless the topics have changed meanwhile, no topic has their \
                 keys any more: empty those targets, and run `cdc-run resync`"
            )
            .into()),
        }
    }

    /// Writes or deletes the row of every key that the topics have.
    pub(super) fn resend_all(&self) -> Result<(), Failure> {
        let store = match Store::open(&self.folder) {
            Err(error) if Store::is_in_use(&error) => Err(error).context("stop every worker first"),
            opened => opened,
        }?;
        let old_letters = DeadLetters::rewrite(&self.folder, None, |_, _| true)?;
        self.assembler.assemble(store, Start::AsConfigured, Role::Resend)?.run()?;
        DeadLetters::rewrite(&self.folder, None, |index, _| index >= old_letters)?;
        info!("the targets have the last message of every key in the topics");
        Ok(())
    }
}
