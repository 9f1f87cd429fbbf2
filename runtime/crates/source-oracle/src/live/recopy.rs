//! Copies a table again where its rows have changed with no redo.

use anyhow::Result;
use cdc_source_kit::snapshot::SnapshotProgress;
use plugin_sdk::{Column, Shape, TableName, Type};
use tracing::info;

use super::Parts;
use super::note::is_after_cut;
use super::staged::Fetched;
use super::stream::Stream;
use crate::redo::ddl;
use crate::redo::ddl::Ddl;
use crate::table::Table;

/// What DDL has done to the rows that the targets hold.
#[derive(PartialEq)]
pub enum Effect {
    None,
    /// They lack a new column's values, which a copy can write over them.
    AddsValues,
    /// They must go, for this reason.
    Outdates(&'static str),
}

/// `shape` is that of `new`, with what the DDL says of its columns.
pub fn effect(old: &Table, new: &Table, shape: &Shape) -> Effect {
    let earlier =
        |column: &Column| old.shape.exact(column.renamed_from.as_ref().unwrap_or(&column.name));
    let key = shape.key.iter().map(|name| Some(&earlier(shape.exact(name)?)?.name));
    let is_retyped =
        |column: &Column| earlier(column).is_some_and(|old| changes_values(old, column));
    let has_values = shape.columns.iter().zip(&new.fields).any(|(column, field)| {
        column.backfilled || (field.hides_default && earlier(column).is_none())
    });
    if shape.columns.iter().any(|column| column.stale) {
        Effect::Outdates("a column has another's name")
    } else if !key.eq(old.shape.key.iter().map(Some)) {
        Effect::Outdates("its primary key has changed")
    } else if shape.columns.iter().any(is_retyped) {
        Effect::Outdates("a column's type has changed")
    } else if has_values && shape.key.is_empty() {
        Effect::Outdates("it has a new column with values, and no key")
    } else if has_values {
        Effect::AddsValues
    } else {
        Effect::None
    }
}

/// Oracle narrows a number or a text only where the values fit, but it pads a CHAR anew.
fn changes_values(old: &Column, new: &Column) -> bool {
    match (old.kind, new.kind) {
        (Type::Integer, Type::Decimal) => false,
        (old, new) if old != new => true,
        (Type::Datetime | Type::Timestamp, _) => new.precision < old.precision,
        _ => new.padded && (!old.padded || old.length != new.length),
    }
}

impl Stream<'_> {
    /// Empties the table's targets under its present shape. Its changes count again from its copy on.
    pub(super) fn copy_again(&mut self, table: &Table, cause: &str) -> Result<()> {
        let name = &table.shape.name;
        let has_rows = self.out.tables.awaits_truncate(name);
        let note = self.out.tables.edit(name)?;
        let has_rows = has_rows || note.cut.is_some();
        (note.cut, note.copy) = (None, Some(SnapshotProgress::default()));
        self.review.look_soon_at(name);
        if !has_rows {
            return Ok(());
        }
        info!("{name} will be copied again, as {cause}");
        self.out.batcher.change(self.parts.player.writer.emptied(table)?)?;
        self.recorder.cut(name, None, true)
    }

    /// Before the first shape of a table that has the name of a dropped one.
    pub(super) fn truncate_former_table(&mut self, name: &TableName) -> Result<()> {
        let table = self.parts.player.decoder.catalog.get(&name.schema, &name.table).cloned();
        if let Some((table, former)) = table.zip(self.out.tables.former_shape(name).cloned())
            && table.shape != former
        {
            self.out
                .batcher
                .truncate_former_table(&former, self.parts.player.writer.emptied(&table)?)?;
            self.out.drain()?;
        }
        self.out.tables.clear_former_shape(name);
        Ok(())
    }

    /// Passes over a table that is not captured, or whose copy has seen the commit at `scn`.
    pub(super) fn copy_again_after(
        &mut self,
        name: &TableName,
        scn: u64,
        cause: &str,
    ) -> Result<()> {
        let table = self.parts.player.decoder.catalog.get(&name.schema, &name.table).cloned();
        let table = table.filter(|_| is_after_cut(&self.out.tables, name, scn));
        table.map_or(Ok(()), |table| self.copy_again(&table, cause))
    }

    /// Takes DDL on any table, which may remove rows of others than the one that it names.
    pub(super) fn follow_side_effects(&mut self, row: &Fetched, sql: &str, scn: u64) -> Result<()> {
        if let Some((schema, table)) = ddl::exchanged_table(sql) {
            let name = TableName::new(schema.as_deref().unwrap_or(row.seg_owner), &table);
            self.copy_again_after(&name, scn, "it was exchanged with a partition")?;
        }
        let truncates = ddl::truncates_others(sql);
        if !truncates && ddl::classify(sql) != Ddl::MovesRows {
            return Ok(());
        }
        let Parts { session, dictionary, player, .. } = &mut self.parts;
        let named = player.decoder.catalog.table_of(&row.heading()).map(|table| &table.shape.name);
        let notes = self.out.tables.captured();
        let (children, segments) = session.persist(|link| {
            let ids: Vec<u64> =
                notes.values().filter_map(|note| note.definition.object_id).collect();
            Ok((dictionary.children(link, &ids, truncates)?, dictionary.segments(link, &ids)?))
        })?;
        let changed = notes.iter().filter(|(name, note)| {
            let id = note.definition.object_id.unwrap_or(0);
            let is_child = children.contains(&id);
            Some(*name) != named
                && match note.segments.zip(segments.get(&id)) {
                    // The foreign key may have been dropped since.
                    Some((known, present)) => known != *present && (truncates || is_child),
                    None => is_child,
                }
        });
        for name in changed.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.copy_again_after(&name, scn, "DDL on a parent table may have removed its rows")?;
        }
        Ok(())
    }

    /// Takes a commit, whose transaction may have changed tables before they were added.
    pub(super) fn follow_unmined(&mut self, commit: &Fetched) -> Result<()> {
        if !self.unmined.remove(commit.xid) {
            return Ok(());
        }
        let is_it = |xid: &String| xid == commit.xid;
        let notes =
            self.out.tables.captured().iter().filter(|(_, note)| note.unmined.iter().any(is_it));
        for name in notes.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            let cause = "a transaction from before the mined redo has committed";
            self.copy_again_after(&name, commit.scn, cause)?;
            self.out.tables.edit(&name)?.unmined.retain(|xid| !is_it(xid));
        }
        Ok(())
    }
}
