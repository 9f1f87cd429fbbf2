//! What is kept of each table beside the position: its layout, and how far its copy has got.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use plugin_sdk::TableName;
use serde::{Deserialize, Serialize};

use crate::START_OVER;
use crate::checkpoint::Notes;
use crate::source::Outlet;
use crate::source::oracle::catalog::Past;
use crate::source::oracle::table::TableDefinition;

/// The stored form. A later release may add fields that have a default, and nothing else.
#[derive(Clone, Serialize, Deserialize)]
pub struct Note {
    /// As of the position.
    pub definition: TableDefinition,
    pub past: Past,
    /// The first definition was read after this SCN, so it holds all earlier DDL.
    pub known_at: u64,
    /// Its partitions were known up to this SCN.
    pub partitions_at: u64,
    /// Only later commits count; with none, no commit does yet.
    pub cut: Option<u64>,
    /// Until it is done.
    pub copy: Option<Copy>,
    /// Up to this SCN an update may find no row in the targets, so it must carry its LOBs.
    pub whole_until: u64,
    /// The first run neither copied it nor loaded it into the plugins.
    pub is_unread: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Copy {
    /// The JSON of the last key that was sent.
    pub after: Option<Vec<String>>,
    /// The targets have rows that must go before the first one is sent.
    pub empties: bool,
    /// It only fills the plugins' state.
    pub silent: bool,
}

#[derive(Default)]
pub struct Ledger {
    notes: BTreeMap<TableName, Note>,
    /// The tables that were once captured, whose rows the targets still have.
    departed: BTreeSet<TableName>,
    /// Those that the next batch must store.
    changed: BTreeSet<TableName>,
}

impl Ledger {
    /// A note's key is its table's name as JSON, and the note of one that has departed is `null`.
    pub fn load(notes: &Notes) -> Result<Self> {
        let mut ledger = Self::default();
        for (key, value) in notes {
            let read =
                serde_json::from_str(key).and_then(|name| Ok((name, serde_json::from_str(value)?)));
            match read.with_context(|| format!("the state folder is damaged; {START_OVER}"))? {
                (name, Some(note)) => _ = ledger.notes.insert(name, note),
                (name, None) => _ = ledger.departed.insert(name),
            }
        }
        Ok(ledger)
    }

    pub fn notes(&self) -> &BTreeMap<TableName, Note> {
        &self.notes
    }

    /// Whether a commit at `scn` lies behind the table's cut.
    pub fn counts(&self, name: &TableName, scn: u64) -> bool {
        self.notes.get(name).and_then(|note| note.cut).is_some_and(|cut| scn > cut)
    }

    pub fn departed(&self) -> &BTreeSet<TableName> {
        &self.departed
    }

    pub fn edit(&mut self, name: &TableName) -> Result<&mut Note> {
        self.changed.insert(name.clone());
        self.notes.get_mut(name).with_context(|| format!("{name} is not captured"))
    }

    /// Adds a table whose rows are yet to be copied.
    pub fn admit(&mut self, definition: TableDefinition, known_at: u64) {
        let name = definition.name();
        let copy = Some(Copy { empties: self.departed.remove(&name), ..Copy::default() });
        let (past, partitions_at) = (Past::default(), known_at);
        let note = Note {
            definition,
            past,
            known_at,
            partitions_at,
            cut: None,
            copy,
            whole_until: 0,
            is_unread: false,
        };
        self.notes.insert(name.clone(), note);
        self.changed.insert(name);
    }

    pub fn depart(&mut self, name: &TableName) {
        self.notes.remove(name);
        self.departed.insert(name.clone());
        self.changed.insert(name.clone());
    }

    pub fn rename(&mut self, from: &TableName, to: &TableName) {
        let note = self.notes.get(from).cloned();
        self.depart(from);
        self.departed.remove(to);
        self.notes.extend(note.map(|note| (to.clone(), note)));
        self.changed.insert(to.clone());
    }

    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn store(&mut self, outlet: &mut Outlet) -> Result<()> {
        for name in std::mem::take(&mut self.changed) {
            outlet.note(
                serde_json::to_string(&name)?,
                serde_json::to_string(&self.notes.get(&name))?,
            );
        }
        Ok(())
    }
}
