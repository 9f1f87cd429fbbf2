//! Resyncs a pipeline of Kafka workers. It runs as a worker, so that the targets fence off earlier ones.

use std::collections::BTreeSet;

use anyhow::{Context, anyhow};
use cdc_store::{DeadLetters, Store};
use tracing::info;

use super::reference::{ReferenceRun, Selection};
use super::{Resync, verify};
use crate::assembly::Assembly;
use crate::definition::Start;
use crate::options::Role;
use crate::{Failure, Options};

impl Resync {
    pub(super) fn repair_shared(&self) -> Result<(), Failure> {
        self.resend_all()?;
        match verify::report(self, &ReferenceRun::build(self, &Selection::All, &BTreeSet::new())?)?
            .differing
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
    pub(super) fn resend_all(&self) -> Result<(), Failure> {
        let store = match Store::open(&self.folder) {
            Err(error) if Store::is_in_use(&error) => Err(error).context("stop every worker first"),
            opened => opened,
        }?;
        let old_letters = DeadLetters::rewrite(&self.folder, None, |_, _| true)?;
        let components = self.components(Start::AsConfigured).map_err(Failure::Config)?;
        let options = Options { replay: None, ..self.options.clone() };
        Assembly::new(components, store.clone(), (options, Role::Resend), &self.executor)?.run()?;
        DeadLetters::rewrite(&self.folder, None, |index, _| index >= old_letters)?;
        info!("the targets have the last message of every key in the topics");
        Ok(())
    }
}
