//! The note that is kept of each table beside the position.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use cdc_core::RESYNC;
use cdc_core::config::TableSelector;
use cdc_core::event::SourceNotes;
use cdc_core::observer::Observer;
use plugin_sdk::{Shape, TableName};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Copy;
use crate::Batcher;

/// Begins the key of a table's former shape.
const FORMER: &str = "former/";

/// It is stored as JSON, so a later release may add fields that have a default, and nothing else.
pub trait TableNote: Serialize + DeserializeOwned {
    /// Until the table is copied.
    fn copy(&self) -> Option<&Copy>;
}

pub struct Ledger<N> {
    notes: BTreeMap<TableName, N>,
    /// The tables that were once captured, whose rows the targets still have.
    departed: BTreeSet<TableName>,
    /// What the targets of a dropped or renamed table were last made to fit, until its name comes
    /// back. None once that is no longer needed.
    former_shapes: BTreeMap<TableName, Option<Shape>>,
    /// Those that the next batch must store.
    changed: BTreeSet<TableName>,
}

impl<N: TableNote> Ledger<N> {
    /// A note's key is its table's name as JSON, and the note of one that has departed is `null`.
    pub fn load(stored: &SourceNotes) -> Result<Self> {
        let (notes, departed, former_shapes, changed) = Default::default();
        let mut ledger = Self { notes, departed, former_shapes, changed };
        let damaged = || format!("the state folder is damaged, or is another source's; {RESYNC}");
        for (key, value) in stored {
            if key.starts_with(FORMER) {
                let shape: Option<Shape> = serde_json::from_str(value).with_context(damaged)?;
                ledger.former_shapes.extend(shape.map(|shape| (shape.name.clone(), Some(shape))));
                continue;
            }
            let read =
                serde_json::from_str(key).and_then(|name| Ok((name, serde_json::from_str(value)?)));
            match read.with_context(damaged)? {
                (name, Some(note)) => _ = ledger.notes.insert(name, note),
                (name, None) => _ = ledger.departed.insert(name),
            }
        }
        Ok(ledger)
    }

    pub fn notes(&self) -> &BTreeMap<TableName, N> {
        &self.notes
    }

    pub fn departed(&self) -> &BTreeSet<TableName> {
        &self.departed
    }

    pub fn edit(&mut self, name: &TableName) -> Result<&mut N> {
        self.changed.insert(name.clone());
        self.notes.get_mut(name).with_context(|| format!("{name} is not captured"))
    }

    /// Adds a table, whose note is made from a copy that is yet to begin.
    pub fn admit(&mut self, name: &TableName, note: impl FnOnce(Copy) -> N) {
        let copy = Copy { empties: self.departed.remove(name), ..Copy::default() };
        self.notes.insert(name.clone(), note(copy));
        self.changed.insert(name.clone());
    }

    pub fn depart(&mut self, name: &TableName) -> Option<N> {
        self.departed.insert(name.clone());
        self.changed.insert(name.clone());
        self.notes.remove(name)
    }

    pub fn former_shape(&self, name: &TableName) -> Option<&Shape> {
        self.former_shapes.get(name)?.as_ref()
    }

    pub fn note_former_shape(&mut self, shape: Shape) {
        self.changed.insert(shape.name.clone());
        self.former_shapes.insert(shape.name.clone(), Some(shape));
    }

    pub fn forget_former_shape(&mut self, name: &TableName) {
        if self.former_shapes.get_mut(name).and_then(Option::take).is_some() {
            self.changed.insert(name.clone());
        }
    }

    pub fn keep_only(&mut self, tables: &TableSelector) {
        for name in self.notes.keys().filter(|name| !tables.has(name)).cloned().collect::<Vec<_>>()
        {
            self.depart(&name);
        }
    }

    /// Refuses a table that the plugins need, if the first run neither copied nor loaded it.
    pub fn check_were_read(
        &self,
        needed: &BTreeSet<TableName>,
        is_unread: fn(&N) -> bool,
    ) -> Result<()> {
        match needed.iter().find(|name| self.notes.get(name).is_some_and(is_unread)) {
            Some(name) => {
                bail!("a transform needs all of {name}, which the first run did not read; {RESYNC}")
            }
            None => Ok(()),
        }
    }

    pub fn rename(&mut self, from: &TableName, to: &TableName) {
        let note = self.depart(from);
        self.departed.remove(to);
        self.notes.extend(note.map(|note| (to.clone(), note)));
        self.changed.insert(to.clone());
    }

    pub fn is_copying(&self) -> bool {
        self.notes.values().any(|note| note.copy().is_some())
    }

    /// Until that is done, a plugin would join changes with rows that it lacks.
    pub fn is_priming(&self) -> bool {
        self.notes.values().filter_map(N::copy).any(|copy| copy.silent)
    }

    /// The tables that a round may read. Silent copies all come first.
    pub fn due(&self) -> impl Iterator<Item = (&TableName, &N)> {
        let silent = self.is_priming();
        self.notes.iter().filter(move |(_, own)| own.copy().is_some_and(|own| own.silent == silent))
    }

    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    /// Tells the observer which tables are yet to be copied. `estimate` asks the server for one's rows.
    pub fn show_copies(
        &self,
        observer: &dyn Observer,
        mut estimate: impl FnMut(&TableName) -> Option<u64>,
    ) {
        observer.snapshot_pending(&self.uncopied().collect::<Vec<_>>());
        for name in self.uncopied() {
            if observer.wants_snapshot_estimate(name) {
                let rows = estimate(name);
                observer.snapshot_estimate(name, rows);
            }
        }
    }

    fn uncopied(&self) -> impl Iterator<Item = &TableName> {
        self.notes.iter().filter(|(_, note)| note.copy().is_some()).map(|(name, _)| name)
    }

    pub fn store(&mut self, batcher: &mut Batcher) -> Result<()> {
        for name in std::mem::take(&mut self.changed) {
            if let Some(shape) = self.former_shapes.get(&name) {
                let key = format!("{FORMER}{}", serde_json::to_string(&name)?);
                batcher.note(key, serde_json::to_string(shape)?);
            }
            batcher.note(
                serde_json::to_string(&name)?,
                serde_json::to_string(&self.notes.get(&name))?,
            );
        }
        Ok(())
    }
}

/// The notes that make a source read these tables as if they were new, behind a truncate.
pub fn notes_to_copy_again(tables: &BTreeSet<TableName>) -> Result<SourceNotes> {
    tables.iter().map(|name| Ok((serde_json::to_string(name)?, "null".into()))).collect()
}
