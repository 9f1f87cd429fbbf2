//! Follows DDL on the captured tables.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use cdc_source_kit::snapshot::{LogPosition, SnapshotProgress};
use plugin_sdk::TableName;
use tracing::{info, warn};

use super::recopy::Effect;
use super::staged::Fetched;
use super::stream::Stream;
use super::{Parts, layout, recopy, table_checks};
use crate::catalog::Defined;
use crate::redo::ddl;
use crate::redo::ddl::{Alteration, Ddl, Enforced};
use crate::stop::stop;
use crate::table::{Table, TableDefinition};

/// DDL that may change a captured table's definition.
pub struct Statement {
    table: Arc<Table>,
    sql: String,
    alterations: Vec<Alteration>,
}

impl Stream<'_> {
    /// Takes a DDL row whose transaction commits at `scn`, and is yet to be delivered.
    pub(super) fn take_ddl(&mut self, row: &Fetched, scn: u64) -> Result<Option<Statement>> {
        if row.info.starts_with("INTERNAL DDL") {
            return Ok(None);
        }
        // Only names and keywords count. For a captured table the decoder refuses other bytes.
        let sql = String::from_utf8_lossy(row.sql_redo).into_owned();
        let alterations = if let Ddl::Alters(own) = ddl::classify(&sql) { Some(own) } else { None };
        self.follow_side_effects(row, &sql, scn)?;
        let Parts { player, settings, .. } = &mut self.parts;
        let Some(table) = player.decoder.catalog.table_of(&row.heading()).cloned() else {
            let renames =
                alterations.iter().flatten().any(|own| matches!(own, Alteration::RenameTable(_)));
            if renames || settings.tables.takes(row.seg_owner, row.table_name) {
                self.review.look_soon_at(&TableName::new(row.seg_owner, row.table_name));
            }
            return Ok(None);
        };
        let Some(note) = self.out.tables.get(&table.shape.name) else { return Ok(None) };
        let is_missed =
            self.out.position.place.nameless > note.partitions_at.max(note.cut.unwrap_or(u64::MAX));
        let is_known = alterations.is_some() && scn <= note.known_at;
        if is_missed && ddl::regroups_partitions(&sql) {
            let cause =
                "partitions were split or merged, and changes to them may have lost its name";
            self.copy_again(&table, cause)?;
        }
        if ddl::classify(&sql) == Ddl::MovesRows {
            let cause = "partition DDL added or removed rows";
            return self.copy_again_after(&table.shape.name, scn, cause).map(|()| None);
        }
        if ddl::mentions_nologging(&sql) {
            self.follow_nologging(&table, scn)?;
        }
        self.follow_enforced_key(&table, &sql, scn)?;
        if is_known {
            return Ok(None);
        }
        self.recorder.mined(row)?;
        self.parts.player.decoder.feed(row.mined())?;
        Ok(alterations.map(|alterations| Statement { table, sql, alterations }))
    }

    /// The catalog does not show a key that was off for a time, in which rows may have shared it.
    fn follow_enforced_key(&mut self, table: &Table, sql: &str, scn: u64) -> Result<()> {
        let (name, Parts { session, dictionary, .. }) = (&table.shape.name, &mut self.parts);
        let is_key = match ddl::enforced_constraint(sql) {
            None => false,
            Some(Enforced::PrimaryKey) => true,
            Some(Enforced::Named(constraint)) => session
                .persist(|link| dictionary.is_primary_key(link, &name.schema, &constraint))?,
        };
        if is_key {
            self.copy_again_after(name, scn, "its primary key was put into force")
        } else {
            Ok(())
        }
    }

    /// A load that follows such DDL leaves no redo, unless the database forces it.
    fn follow_nologging(&mut self, table: &Table, scn: u64) -> Result<()> {
        let name = &table.shape.name;
        match self.parts.session.persist(|link| table_checks::unlogged(link, [&*name.schema]))? {
            None => Ok(()),
            Some(unlogged) if unlogged.contains(name) => {
                let cause = "it was made NOLOGGING, so a direct load leaves no redo. Make it LOGGING \
                    again, or run ALTER DATABASE FORCE LOGGING";
                Err(stop(table, scn, &anyhow!(cause)))
            }
            Some(_) => self.copy_again_after(name, scn, "it was NOLOGGING for a time"),
        }
    }

    pub(super) fn follow_ddl(&mut self, statement: &Statement, scn: u64) -> Result<()> {
        let Statement { table, sql, alterations } = statement;
        let (name, Parts { session, dictionary, player, .. }) =
            (&table.shape.name, &mut self.parts);
        let Some(note) = self.out.tables.get(name) else { return Ok(()) };
        if alterations.contains(&Alteration::DropTable) {
            return self.depart(name);
        }
        let old = &note.definition;
        let present = session.persist(|link| dictionary.find(link, old.object_id.unwrap_or(0)))?;
        let new = layout::after(old, sql, alterations, present.as_ref());
        if player.decoder.catalog.correction.take().is_some() {
            self.copy_again(table, "a new column has turned out to have values")?;
        }
        self.review.forget(name);
        if !present.is_some_and(|present| layout::is_same(&present, &new)) {
            self.review.look_soon_at(name);
        }
        let new_name = new.name();
        if !self.parts.settings.tables.takes(&new_name.schema, &new_name.table) {
            warn!(
                "{name} was renamed to {new_name}, which `tables` does not take; its targets keep their rows"
            );
            self.recorder.table(&new)?;
            return self.depart(name);
        }
        if new_name != *name && self.is_swap(name, &new_name)? {
            info!("{name} was renamed to {new_name}, and each name keeps its own targets");
            return self.depart(name);
        }
        self.redefine(name, new)?;
        let note = self.out.tables.edit(&new_name)?;
        note.partitions_at = note.partitions_at.max(scn);
        Ok(())
    }

    /// Whether either name is also another table's, so that the targets cannot follow the rename.
    fn is_swap(&mut self, old: &TableName, new: &TableName) -> Result<bool> {
        // A capture takes up no new table.
        if self.recorder.is_enabled() {
            return Ok(false);
        }
        let Parts { session, dictionary, .. } = &mut self.parts;
        Ok(self.out.tables.is_frozen(new)
            || session.persist(|link| dictionary.object_id(link, old))?.is_some())
    }

    /// Gives the table `name` another definition, which may rename it.
    pub(super) fn redefine(&mut self, name: &TableName, definition: TableDefinition) -> Result<()> {
        let (new_name, catalog) = (definition.name(), &mut self.parts.player.decoder.catalog);
        let old = catalog.get(&name.schema, &name.table).cloned();
        let mut defined = catalog.define(definition.clone())?;
        let past = catalog.pasts.get(&new_name).cloned().unwrap_or_default();
        let new = catalog.get(&new_name.schema, &new_name.table).cloned();
        let mut effect = Effect::None;
        if let (Defined::Altered(shape), Some(old), Some(new)) = (&mut defined, old, new) {
            effect = recopy::effect(&old, &new, shape);
            if let Effect::Outdates(cause) = effect {
                self.copy_again(&old, cause)?;
            }
            // The copy brings the values, so the targets need not stop for them.
            for column in &mut shape.columns {
                (column.backfilled, column.stale) = (false, false);
            }
        }
        self.recorder.table(&definition)?;
        self.send_shape(defined)?;
        if new_name != *name {
            self.out.tables.rename(name, &new_name);
            self.out.tables.edit(&new_name)?.former_names.push(name.clone());
        }
        let note = self.out.tables.edit(&new_name)?;
        if effect == Effect::AddsValues {
            info!("{new_name} will be copied over its targets' rows, as a new column has values");
            note.copy =
                Some(SnapshotProgress { last_key: None, ..note.copy.take().unwrap_or_default() });
        }
        (note.definition, note.past) = (definition, past);
        Ok(())
    }

    /// The backlog must not outlive the table's shape, so its rows are checkpointed first.
    pub(super) fn depart(&mut self, name: &TableName) -> Result<()> {
        self.out.drain()?;
        self.out.tables.remove(name);
        if let Some(table) = self.parts.player.decoder.catalog.get(&name.schema, &name.table) {
            self.out.tables.set_former_shape(table.shape.clone());
        }
        self.parts.player.decoder.catalog.forget(name);
        self.review.forget(name);
        // Another table may have its name by now.
        self.review.look_soon_at(name);
        Ok(())
    }

    fn send_shape(&mut self, defined: Defined) -> Result<()> {
        if !matches!(defined, Defined::Nothing) {
            self.out.drain()?;
        }
        self.parts.player.send_shape(defined, self.out.position.to_json()?, self.out.batcher)
    }
}
