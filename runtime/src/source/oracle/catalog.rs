//! The captured tables as they are at the present point of the log.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Result, ensure};
use plugin_sdk::{Shape, TableMap, TableName};

use super::redo::ddl::Alteration;
use super::row::{MinedRow, text};
use super::table::{Table, TableDefinition};
use crate::START_OVER;
use crate::config::Selector;

pub struct Catalog {
    selector: Selector,
    tables: TableMap<Option<Arc<Table>>>,
    by_object_id: HashMap<u64, TableName>,
    /// The DDL that each table has had since its latest definition.
    pending: BTreeMap<TableName, Vec<Alteration>>,
}

/// What a definition changes.
pub enum Defined {
    Nothing,
    New(Shape),
    Altered(Shape),
    /// It was dropped and created again, so it is empty.
    Recreated(Arc<Table>),
}

impl Catalog {
    pub fn new(selector: Selector) -> Self {
        Self {
            selector,
            tables: TableMap::default(),
            by_object_id: HashMap::new(),
            pending: BTreeMap::new(),
        }
    }

    pub fn get(&self, owner: &str, name: &str) -> Option<&Arc<Table>> {
        self.tables.get(owner, name)?.as_ref()
    }

    pub fn shapes(&self) -> Vec<Shape> {
        self.tables.values().flatten().map(|table| table.shape.clone()).collect()
    }

    /// The captured table that a row belongs to. One that was dropped or renamed since the redo
    /// was written has lost its name, and is known by its object id.
    pub fn table_of(&self, row: &MinedRow) -> Option<&Arc<Table>> {
        let name = text(&row.table_name);
        self.get(text(&row.seg_owner), name).or_else(|| {
            let id = row.object_id.filter(|id| *id != 0);
            let id = id.or_else(|| name.strip_prefix("OBJ#")?.trim().parse().ok());
            let TableName { schema, table } = self.by_object_id.get(&id?)?;
            // Object ids are unique only within a container.
            let nameless = matches!(text(&row.seg_owner), "" | "UNKNOWN");
            self.get(schema, table).filter(|_| nameless || text(&row.seg_owner) == schema)
        })
    }

    pub fn note(&mut self, table: &TableName, alteration: Alteration) {
        self.pending.entry(table.clone()).or_default().push(alteration);
    }

    /// Whether DDL has moved the table's columns, and no definition has said where to.
    pub fn positions_are_stale(&self, table: &TableName) -> bool {
        self.pending.get(table).is_some_and(|pending| pending.contains(&Alteration::DropColumn))
    }

    pub fn define(&mut self, definition: TableDefinition) -> Result<Defined> {
        let name = TableName::new(&definition.owner, &definition.table_name);
        let renamed = Alteration::RenameTable(name.table.clone());
        let was_renamed = |(old, pending): &(&TableName, &Vec<_>)| {
            old.schema == name.schema && pending.contains(&renamed)
        };
        let old_name = self.pending.iter().find(was_renamed).map(|(old, _)| old.clone());
        if !self.selector.takes(&name.schema, &name.table) {
            // It has left the pipeline, and must not be found by its id.
            self.by_object_id.retain(|_, table| Some(&*table) != old_name.as_ref());
            return Ok(Defined::Nothing);
        }
        let mut pending = self.pending.remove(&name).unwrap_or_default();
        let table = Arc::new(Table::new(definition)?);
        let mut earlier = self.tables.insert(&name, Some(table.clone())).flatten();
        let mut shape = table.shape.clone();
        if let Some(old_name) = &old_name {
            ensure!(
                earlier.is_none(),
                "{old_name} was renamed to {name}, the name of another table; {START_OVER}"
            );
            earlier = self.tables.insert(old_name, None).flatten();
            pending = self.pending.remove(old_name).unwrap_or_default();
            shape.renamed_from = Some(old_name.table.clone());
        }
        let ids = table.definition.object_id.iter().chain(&table.definition.partition_ids);
        self.by_object_id.extend(ids.map(|id| (*id, name.clone())));

        let Some(earlier) = earlier else { return Ok(Defined::New(shape)) };
        let restored = earlier.definition.object_id.is_some()
            && earlier.definition.object_id == table.definition.object_id;
        if pending.contains(&Alteration::DropTable) && !restored {
            return Ok(Defined::Recreated(table));
        }
        let left =
            pending.iter().any(|alteration| matches!(alteration, Alteration::RenameTable(_)));
        ensure!(
            !left || old_name.is_some() || restored,
            "{name} was renamed, and another table took its name; {START_OVER}"
        );
        mark_columns(&mut shape, &earlier.shape, &pending);
        Ok(if shape == earlier.shape { Defined::Nothing } else { Defined::Altered(shape) })
    }
}

/// Says which of the new columns are old ones renamed, and which came with values.
fn mark_columns(shape: &mut Shape, earlier: &Shape, ddl: &[Alteration]) {
    for column in shape.columns.iter_mut().filter(|column| earlier.exact(&column.name).is_none()) {
        let mut name = &column.name;
        for alteration in ddl.iter().rev() {
            match alteration {
                Alteration::RenameColumn { from, to } if to == name => name = from,
                Alteration::AddWithValues(added) if added == name => column.backfilled = true,
                _ => {}
            }
        }
        column.renamed_from = earlier.exact(name).map(|old| old.name.clone());
    }
}
