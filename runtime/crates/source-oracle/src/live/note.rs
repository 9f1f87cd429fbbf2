//! What is kept of each table beside the position: its layout, and how far its copy has got.

use std::collections::BTreeMap;

use anyhow::Result;
use cdc_source_kit::snapshot;
use cdc_source_kit::snapshot::{Copy, TableNote};
use plugin_sdk::TableName;
use serde::{Deserialize, Serialize};

use crate::catalog::Past;
use crate::table::TableDefinition;

pub struct Ledger(snapshot::Ledger<Note>);

impl std::ops::Deref for Ledger {
    type Target = snapshot::Ledger<Note>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl std::ops::DerefMut for Ledger {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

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
    /// Its key is kept as JSON.
    pub copy: Option<Copy>,
    /// Up to this SCN an update may find no row in the targets, so it must carry its LOBs.
    pub whole_until: u64,
    /// The first run neither copied it nor loaded it into the plugins.
    pub is_unread: bool,
    /// The sum of its segments' data object ids, at an SCN that the stream or its copy has passed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub segments: Option<u64>,
    /// The XIDs that were open when it was added, and whose earlier redo is not mined.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unmined: Vec<String>,
    /// The names from which it was renamed, and its targets with it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_names: Vec<TableName>,
}

impl TableNote for Note {
    fn copy(&self) -> Option<&Copy> {
        self.copy.as_ref()
    }
}

impl Ledger {
    pub fn load(stored: &cdc_core::event::SourceNotes) -> Result<Self> {
        snapshot::Ledger::load(stored).map(Self)
    }

    /// Whether a commit at `scn` lies behind the table's cut.
    pub fn counts(&self, name: &TableName, scn: u64) -> bool {
        self.notes().get(name).and_then(|note| note.cut).is_some_and(|cut| scn > cut)
    }

    /// Whether its targets are to be emptied, which makes its changes until then pointless.
    pub fn awaits_truncate(&self, name: &TableName) -> bool {
        self.notes().get(name).and_then(|note| note.copy.as_ref()).is_some_and(|copy| copy.empties)
    }

    /// Whether targets under that name still have the last rows of a table that is not captured.
    pub fn is_frozen(&self, name: &TableName) -> bool {
        let has_moved = || self.notes().values().any(|note| note.former_names.contains(name));
        self.departed().contains(name) && !has_moved()
    }

    /// `segments` is by object id, and may leave tables out.
    pub fn note_segments(&mut self, segments: &BTreeMap<u64, u64>) -> Result<()> {
        let changed = self.notes().iter().filter_map(|(name, note)| {
            let present = segments.get(&note.definition.object_id?).copied();
            (present.is_some() && present != note.segments).then(|| (name.clone(), present))
        });
        for (name, present) in changed.collect::<Vec<_>>() {
            self.edit(&name)?.segments = present;
        }
        Ok(())
    }

    /// Adds a table whose rows are yet to be copied.
    pub fn admit_defined(&mut self, definition: TableDefinition, known_at: u64) {
        self.admit(&definition.name(), |copy| Note {
            definition,
            past: Past::default(),
            known_at,
            partitions_at: known_at,
            cut: None,
            copy: Some(copy),
            whole_until: 0,
            is_unread: false,
            segments: None,
            unmined: Vec::new(),
            former_names: Vec::new(),
        });
    }
}
