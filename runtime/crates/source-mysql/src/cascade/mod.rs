//! Keeps what is needed to tell which rows a foreign key's CASCADE or SET NULL changes, as MySQL
//! before 9.6 and MariaDB log only the parent's change.

mod cached_table;
mod matching;
mod plan;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use cdc_core::event::SourceNotes;
use cdc_source_kit::Batcher;
use plugin_sdk::TableName;

pub use self::cached_table::{CachedRows, CachedTable, LoadStage, Refresh, estimate_row_bytes};
pub use self::matching::{Matcher, Weights, can_match, cascaded_value};
pub use self::plan::{CascadePlan, Effect, KnownUpdates, Reference, TablePlan, overlap};
use crate::history::{load_notes, note_key};
use crate::schema::evolve::Alteration;

const NOTES: &str = "cached/";

#[derive(Default)]
pub struct Cascades {
    pub plan: Arc<CascadePlan>,
    /// One for each table that the plan caches.
    tables: BTreeMap<TableName, CachedTable>,
    weights: Weights,
}

impl Cascades {
    pub fn load(notes: &SourceNotes) -> Result<Self> {
        Ok(Self { tables: load_notes(notes, NOTES)?, ..Self::default() })
    }

    pub fn table(&self, name: &TableName) -> Option<&CachedTable> {
        self.tables.get(name)
    }

    pub fn parts(&mut self, name: &TableName) -> Option<(&CachedTable, &TablePlan, &mut Weights)> {
        Some((self.tables.get(name)?, self.plan.table(name)?, &mut self.weights))
    }

    pub fn tables(&self) -> impl Iterator<Item = (&TableName, &CachedTable)> {
        self.tables.iter()
    }

    /// True also for a table that needs no cache.
    pub fn is_complete(&self, name: &TableName) -> bool {
        self.table(name).is_none_or(|table| table.stage == LoadStage::Complete)
    }

    /// The next batch stores the result. It does nothing for a table that is not cached.
    pub fn edit(
        &mut self,
        name: &TableName,
        batcher: &mut Batcher,
        edit: impl FnOnce(&mut CachedTable),
    ) -> Result<()> {
        let Some(table) = self.tables.get_mut(name) else { return Ok(()) };
        edit(table);
        batcher.set_note(note_key(NOTES, name)?, serde_json::to_string(table)?);
        Ok(())
    }

    /// Removes the table's rows, and leaves it at this stage.
    pub fn clear(
        &mut self,
        name: &TableName,
        stage: LoadStage,
        batcher: &mut Batcher,
    ) -> Result<()> {
        match self.tables.get(name) {
            None => return Ok(()),
            Some(table) if table.stage != LoadStage::Waiting => {
                table.remove_all(&mut batcher.row_cache)?
            }
            Some(_) if stage == LoadStage::Waiting => return Ok(()),
            Some(_) => {}
        }
        self.edit(name, batcher, |table| table.start_again(stage))
    }

    /// Keeps the cached rows that fit the new plan. `altered` is a statement that has just changed
    /// a table's columns, and none of its values.
    pub fn set_plan(
        &mut self,
        plan: CascadePlan,
        altered: Option<(&TableName, &Alteration)>,
        batcher: &mut Batcher,
    ) -> Result<()> {
        for (name, mut table) in std::mem::take(&mut self.tables) {
            let alteration =
                altered.filter(|(altered, _)| **altered == name).map(|(_, alteration)| alteration);
            if plan.table(&name).is_some_and(|new| table.adapt(new, alteration)) {
                self.tables.insert(name.clone(), table);
                alteration.map(|_| self.edit(&name, batcher, |_| ())).transpose()?;
            } else {
                table.remove_all(&mut batcher.row_cache)?;
                batcher.set_note(note_key(NOTES, &name)?, "null".into());
            }
        }
        let mut last_id = self.tables.values().map(CachedTable::id).max().unwrap_or(0);
        for (name, table) in plan.tables() {
            if !self.tables.contains_key(name) {
                last_id += 1;
                self.tables.insert(name.clone(), CachedTable::new(last_id, table));
                self.edit(name, batcher, |_| ())?;
            }
        }
        self.plan = Arc::new(plan);
        Ok(())
    }
}
