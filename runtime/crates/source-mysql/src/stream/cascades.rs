//! Sends the changes that foreign keys make to child rows, and keeps the row cache up to date.
//!
//! A row's descendants are changed before the row itself, and each step takes its row out of what is
//! left to do. So a transaction that was cut off anywhere goes on from the stored cache.

use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use cdc_core::RESYNC;
use plugin_sdk::TableName;

use super::MysqlStream;
use super::transactions::DeliveryState;
use crate::cascade::{
    CachedRows, Effect, KnownUpdates, LoadStage, Matcher, Reference, TablePlan, can_match,
    cascaded_value, overlap,
};
use crate::schema::{
    ColumnDefinition, ReferentialAction, RowEncoder, TableDefinition, split_values,
};

/// InnoDB stops at 15.
const MAX_DEPTH: usize = 64;

/// A change to one row. Its images have each value's JSON.
#[derive(Clone, Copy)]
pub struct RowChange<'c> {
    pub table: &'c TableName,
    pub definition: &'c TableDefinition,
    pub before: Option<&'c [&'c str]>,
    pub after: Option<&'c [&'c str]>,
}

/// The rows whose changes are under way, by table and stored identity. A cycle leaves them alone.
type Ancestors = Vec<(TableName, Vec<u8>)>;
/// For each column of a foreign key, the value that the child gets, unless it keeps its own.
type NewValues = Vec<Option<String>>;

impl MysqlStream<'_> {
    /// Whether the table's logged rows must be given to [`Self::follow_change`].
    pub(super) fn has_cascades(&self, name: &TableName, may_cascade: bool) -> bool {
        self.cascades.table(name).is_some_and(|table| table.stage != LoadStage::Waiting)
            || (may_cascade && !self.cascades.plan.references_to(name).is_empty())
    }

    /// Follows a logged change, before that is sent.
    pub(super) fn follow_change(
        &mut self,
        change: RowChange,
        may_cascade: bool,
        delivery: &DeliveryState,
    ) -> Result<()> {
        let plan = self.cascades.plan.clone();
        let cached = plan.table(change.table);
        let [before, after] =
            [change.before, change.after].map(|row| project(row?, change.definition, cached?));
        if may_cascade {
            let own = cached
                .zip(before.as_ref())
                .map(|(table, row)| (change.table.clone(), table.stored_identity(row)));
            self.cascade(change, &mut Vec::from_iter(own), delivery)?;
        }
        match self.cached_rows(change.table) {
            Some(mut rows) => rows.change(before.as_deref(), after.as_deref()),
            None => Ok(()),
        }
    }

    /// Gives None for a table whose cache takes no rows.
    pub(super) fn cached_rows(&mut self, name: &TableName) -> Option<CachedRows<'_>> {
        let (table, plan, weights) = self.cascades.parts(name)?;
        let matcher =
            Matcher { weights, server: &self.client.server, session: &mut self.client.session };
        let cache = &mut self.emitter.batcher.row_cache;
        (table.stage != LoadStage::Waiting).then_some(CachedRows { table, plan, cache, matcher })
    }

    fn cascade(
        &mut self,
        parent: RowChange,
        ancestors: &mut Ancestors,
        delivery: &DeliveryState,
    ) -> Result<()> {
        ensure!(
            ancestors.len() < MAX_DEPTH,
            "the row cache has rows that the source has not; {RESYNC}"
        );
        let (plan, Some(before)) = (self.cascades.plan.clone(), parent.before) else {
            return Ok(());
        };
        for reference @ Reference { child, key, index, .. } in plan.references_to(parent.table) {
            let Some(action) = (if parent.after.is_some() { key.on_update } else { key.on_delete })
            else {
                continue;
            };
            let table = plan.table(child).context("a child is not cached")?;
            let positions: Option<Vec<usize>> =
                key.parent_columns.iter().map(|name| parent.definition.position(name)).collect();
            let Some(positions) = positions else {
                self.miss_cascades_to(child)?;
                continue;
            };
            let is_changed =
                |at: &usize| parent.after.is_none_or(|after| after[*at] != before[*at]);
            if !positions.iter().any(is_changed) || positions.iter().any(|at| before[*at] == "null")
            {
                continue;
            }
            let child_columns =
                table.indexes[*index].iter().map(|at| &table.definition.columns[*at]);
            let columns = || positions.iter().zip(child_columns.clone());
            if !columns().all(|(at, column)| can_match(&parent.definition.columns[*at], column)) {
                self.miss_cascades_to(child)?;
                continue;
            }
            let new_value = |(at, column): (&usize, &ColumnDefinition)| match (action, parent.after)
            {
                (ReferentialAction::Cascade, Some(after)) if is_changed(at) => {
                    cascaded_value(after[*at], &parent.definition.columns[*at], column).map(Some)
                }
                (ReferentialAction::Cascade, _) => Some(None),
                (ReferentialAction::SetNull, _) => Some(Some("null".into())),
            };
            let outcome = match (action, parent.after) {
                (ReferentialAction::Cascade, None) => Outcome::Delete,
                _ => (columns()
                    .map(new_value)
                    .collect::<Option<_>>()
                    .filter(|_| reference.updates != KnownUpdates::Nothing))
                .map_or(Outcome::Unknown, Outcome::Update),
            };
            if !self.cascades.is_complete(child) {
                self.miss_changes(child)?;
                let effect = if matches!(outcome, Outcome::Delete) {
                    Effect::Delete
                } else {
                    Effect::Update(&key.columns)
                };
                self.miss_cascades_from(child, effect)?;
                // Rows that are yet to be read may move to where the load has been.
                if matches!(effect, Effect::Update(columns) if overlap(columns, &table.definition.key))
                {
                    self.drop_cached_rows(child)?;
                }
            }
            let Some(mut rows) = self.cached_rows(child) else { continue };
            let Some(matched) =
                rows.matcher.key(columns().map(|(at, column)| (column, before[*at])))?
            else {
                continue;
            };
            self.note_cascade_during_load(reference, &matched, &outcome, parent.after.is_none());
            self.change_children((reference, table), &matched, &outcome, ancestors, delivery)?;
        }
        Ok(())
    }

    fn change_children(
        &mut self,
        (Reference { child, index, updates, .. }, table): (&Reference, &TablePlan),
        matched: &[u8],
        outcome: &Outcome,
        ancestors: &mut Ancestors,
        delivery: &DeliveryState,
    ) -> Result<()> {
        let mut last = None;
        loop {
            let Some(mut rows) = self.cached_rows(child) else { return Ok(()) };
            let page = rows.matches(*index, matched, last.as_deref())?;
            for identity in &page {
                let row = (child.clone(), identity.clone());
                // A keyless table has the same row more than once.
                while !ancestors.contains(&row)
                    && let Some(mut rows) = self.cached_rows(child)
                    && let Some(stored) = rows.get_match(*index, matched, identity)?
                {
                    let before: Vec<&str> = split_values(&stored.values).collect();
                    let after = match outcome {
                        Outcome::Unknown => return self.miss_cascades_to(child),
                        known => known.apply(&before, &table.indexes[*index]),
                    };
                    if after.as_ref() == Some(&before) {
                        break;
                    }
                    let change = RowChange {
                        table: child,
                        definition: &table.definition,
                        before: Some(&before),
                        after: after.as_deref(),
                    };
                    ancestors.push(row.clone());
                    self.cascade(change, ancestors, delivery)?;
                    ancestors.pop();
                    let is_whole = after.is_none() || *updates == KnownUpdates::Whole;
                    self.apply_cascaded(change, table, is_whole, delivery)?;
                }
            }
            last = page.into_iter().next_back();
            if last.is_none() {
                return Ok(());
            }
        }
    }

    fn apply_cascaded(
        &mut self,
        change: RowChange,
        table: &TablePlan,
        is_whole: bool,
        delivery: &DeliveryState,
    ) -> Result<()> {
        let RowChange { table: name, before, after, .. } = change;
        // The transaction may be sent in parts from here on.
        delivery.partial(&mut self.emitter.position.partial);
        if !is_whole {
            self.miss_changes(name)?;
            self.cascades.edit(name, self.emitter.batcher, |table| table.is_fresh = false)?;
        }
        let may_send = is_whole && self.cascades.is_complete(name) && self.sends_changes_of(name);
        let encoder = may_send.then(|| self.encoder(name, &table.definition)).transpose()?;
        self.cached_rows(name).map(|mut rows| rows.change(before, after)).transpose()?;
        if let Some(changes) =
            self.round_changes.as_mut().and_then(|changes| changes.record_change(name))
        {
            changes.add_keys(before.into_iter().chain(after).map(|row| table.identity(row)));
        }
        if let Some(encoder) = encoder.filter(|_| !self.is_held_back(name)) {
            let line = self.writer.change(
                if after.is_some() { "u" } else { "d" },
                &encoder.names,
                |line| {
                    for (member, row) in [(",\"before\":", before), (",\"after\":", after)] {
                        line.push_str(member);
                        match row {
                            Some(row) => encoder.write_values(row, line)?,
                            None => line.push_str("null"),
                        }
                    }
                    Ok(())
                },
            )?;
            self.emitter.batcher.push_change(line)?;
            self.note_rows_sent(name)?;
        }
        self.emitter.flush_if_full(false)
    }

    /// Sends the table's shape first, if DDL has changed that and no row has shown it yet.
    fn encoder(
        &mut self,
        name: &TableName,
        definition: &TableDefinition,
    ) -> Result<Rc<RowEncoder>> {
        if let Some(encoder) = self.encoders.get(name) {
            return Ok(encoder.clone());
        }
        let encoder = Rc::new(RowEncoder::new(
            name.clone(),
            definition.clone(),
            &mut self.client.charsets(),
        )?);
        self.apply_definition(name, definition.clone())?;
        self.encoders.insert(name.clone(), encoder.clone());
        Ok(encoder)
    }
}

/// What a foreign key does to each row that matches.
#[derive(Clone)]
pub enum Outcome {
    Delete,
    Update(NewValues),
    /// An update whose result cannot be worked out.
    Unknown,
}

impl Outcome {
    /// The row afterwards, unless it is deleted. `positions` are those of the key's columns.
    pub fn apply<'r>(&'r self, before: &[&'r str], positions: &[usize]) -> Option<Vec<&'r str>> {
        let Self::Update(values) = self else { return None };
        let mut after = before.to_vec();
        for (at, value) in positions.iter().zip(values) {
            after[*at] = value.as_deref().unwrap_or(after[*at]);
        }
        Some(after)
    }
}

/// The values that the cache keeps of a row.
fn project<'r>(
    row: &[&'r str],
    definition: &TableDefinition,
    cached: &TablePlan,
) -> Option<Vec<&'r str>> {
    if row.len() == cached.definition.columns.len() {
        return Some(row.into());
    }
    cached
        .definition
        .columns
        .iter()
        .map(|column| Some(row[definition.position(&column.name)?]))
        .collect()
}
