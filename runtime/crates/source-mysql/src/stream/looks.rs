//! Learns from the catalog what DDL has made of a table, where no row has told it yet.
//!
//! The catalog is ahead of the stream. What it said holds once the stream has passed the point at
//! which it was asked, and has met no DDL on the table.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use cdc_core::findings::Findings;
use plugin_sdk::TableName;
use tracing::warn;

use super::Stream;
use crate::link::Link;
use crate::note::Note;
use crate::place::Location;
use crate::server::catalog::Description;
use crate::server::{catalog, checks};

pub struct Looks {
    due: BTreeSet<TableName>,
    /// None for a table that was not there.
    taken: BTreeMap<TableName, Option<Description>>,
    /// Where the binlog ended after that.
    taken_at: Location,
}

impl Looks {
    pub fn new(taken: BTreeMap<TableName, Option<Description>>, taken_at: Location) -> Self {
        Self { due: BTreeSet::new(), taken, taken_at }
    }

    pub fn want(&mut self, name: &TableName) {
        self.taken.remove(name);
        self.due.insert(name.clone());
    }

    /// For another server.
    pub fn again(&mut self) {
        self.due.extend(std::mem::take(&mut self.taken).into_keys());
    }

    pub fn has(&self, name: &TableName) -> bool {
        self.due.contains(name) || self.taken.contains_key(name)
    }

    pub fn is_empty(&self) -> bool {
        self.due.is_empty() && self.taken.is_empty()
    }
}

impl Stream<'_> {
    pub(super) fn look(&mut self) -> Result<()> {
        self.confirm_looks()?;
        self.looks.due.retain(|name| self.out.tables.contains(name));
        if !self.looks.taken.is_empty() || self.looks.due.is_empty() {
            return Ok(());
        }
        let mut taken = BTreeMap::new();
        for name in &self.looks.due {
            taken.insert(name.clone(), look_up(&mut self.link, name)?);
        }
        self.looks = Looks::new(taken, self.link.end_of_log()?);
        self.confirm_looks()
    }

    /// None for a table that was there before, hidden from the user. The binlog shows all tables.
    pub(super) fn look_up_new(&mut self, name: &TableName) -> Result<Option<Option<Description>>> {
        if self.out.tables.contains(name) {
            return look_up(&mut self.link, name).map(Some);
        }
        match catalog::look_up(&mut self.link.session, name) {
            Err(error) if checks::is_denied(&error) => {
                warn!("{name} is left out, as the user may not read it. Grant that, and restart");
                self.out.batcher.run().observer.table_unreadable(name);
                self.denied.insert(name.clone());
                Ok(None)
            }
            outcome => outcome.map(Some).with_context(|| format!("cannot read {name}")),
        }
    }

    fn confirm_looks(&mut self) -> Result<()> {
        while self.has_reached(&self.looks.taken_at)
            && let Some((name, description)) = self.looks.taken.pop_first()
        {
            let Some(description) = description else {
                warn!("{name} is gone, with no DDL in the binlog; its targets keep their rows");
                self.out.drain()?;
                self.depart(&name);
                continue;
            };
            let (mut findings, Link { server, settings, .. }) = (Findings::default(), &self.link);
            checks::check_table((&name, &description), (server, settings), &mut findings);
            if findings.faults().next().is_some() {
                findings.enforce()?;
            }
            self.set_snapshot_cause()?;
            let Description { definition, unique, has_generated, .. } = description;
            self.define(&name, definition)?;
            let is_news =
                |note: &Note| (&note.unique, note.has_generated) != (&unique, has_generated);
            if self.out.tables.get(&name).is_some_and(is_news) {
                let note = self.out.tables.edit(&name)?;
                (note.unique, note.has_generated) = (unique, has_generated);
            }
        }
        Ok(())
    }
}

pub fn look_up(link: &mut Link, name: &TableName) -> Result<Option<Description>> {
    let description = catalog::look_up(&mut link.session, name);
    if description.as_ref().is_err_and(checks::is_denied) {
        let mut findings = Findings::default();
        checks::deny_table(name, &mut link.session, &mut findings)?;
        findings.enforce()?;
    }
    description.with_context(|| format!("cannot read {name}"))
}
