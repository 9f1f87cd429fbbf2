//! Finds where a target differs from the expected rows. All that grows with the table is on disk.

use anyhow::Result;
use cdc_sink_kit::reader::key_text;
use cdc_sink_kit::{ComparableRow, Policy, TargetReader};
use cdc_store::Store;
use plugin_sdk::{Event, Row};
use redb::{ReadableTable, ReadableTableMetadata, TableDefinition};
use tempfile::TempDir;
use xxhash_rust::xxh3::xxh3_128;

use super::expected::TableSnapshot;
use super::owned::Owned;
use crate::executor::Executor;

/// By its sort key and its name in the expected rows, the digest of each row that is yet to be found in the target.
const EXPECTED: TableDefinition<(&[u8], &str), u128> = TableDefinition::new("awaited");
/// The sort keys of the keys that the pipeline has written, and no longer gives.
const WRITTEN: TableDefinition<&[u8], ()> = TableDefinition::new("written");
/// By its sort key and a number, each `Difference` as JSON.
const FOUND: TableDefinition<(&[u8], u64), &str> = TableDefinition::new("found");
/// How much of a key orders it. That of a keyless table is its whole row.
const ORDERED_BYTES: usize = 64;

#[derive(serde::Serialize, serde::Deserialize)]
pub enum Difference {
    /// With the row's name in the expected rows.
    Missing(String),
    Different(String, ComparableRow),
    Extra(ComparableRow),
    /// An extra row that the pipeline has no record of writing.
    Foreign(ComparableRow),
}

pub struct Differences {
    store: Store,
    pub count: u64,
    /// How many of them are [`Difference::Extra`].
    pub extra: u64,
    /// How many rows the target should have.
    pub rows: u64,
    /// How many it has beside them that are taken for other pipelines', and so are no difference.
    pub others: u64,
    _folder: TempDir,
}

/// One table of one sink.
pub struct Comparison<'s> {
    pub table: &'s TableSnapshot,
    pub policy: &'s Policy,
    /// None where the target is missing.
    pub reader: Option<Box<dyn TargetReader>>,
    pub owned: Owned,
    /// The other pipelines that write to the target.
    pub others: Vec<String>,
}

impl Comparison<'_> {
    pub fn comparable_row(&self, json: &str) -> Result<ComparableRow> {
        let mut row = Row::parse(json)?;
        self.policy.add_policy_columns(&mut row);
        Ok(match &self.reader {
            Some(reader) => reader.comparable_row(&row),
            None => {
                ComparableRow { key: key_text(&self.table.shape.key, &row), row: String::new() }
            }
        })
    }

    /// Gives the key of each of the event's rows.
    pub fn keys(&self, event: &Event, visit: &mut dyn FnMut(&str) -> Result<()>) -> Result<()> {
        [&event.before, &event.after]
            .into_iter()
            .flatten()
            .try_for_each(|row| visit(&self.comparable_row(&row.to_json())?.key))
    }

    /// `on_row` is called for each expected row, and then for each of the target's.
    pub fn compare(&mut self, executor: &Executor, on_row: &dyn Fn()) -> Result<Differences> {
        let folder = tempfile::tempdir_in(&self.table.folder)?;
        let next_row = || executor.run.shutdown.check().map(|()| on_row());
        let (store, (mut count, mut extra, mut rows, mut others)) =
            (Store::open(folder.path())?, (0, 0, 0, 0));
        let marks = self.as_stored(&self.policy.soft_delete_values)?;
        let scope =
            self.policy.owned_scope.as_ref().map(|scope| self.as_stored(scope)).transpose()?;
        store.write_unsynced(|transaction| {
            let (mut unmatched, mut found) =
                (transaction.open_table(EXPECTED)?, transaction.open_table(FOUND)?);
            self.table.each(|name, json| {
                next_row()?;
                let ComparableRow { key, row } = self.comparable_row(json)?;
                rows += 1;
                Ok(unmatched.insert((&*sort_key(&key), name), digest(&row)).map(drop)?)
            })?;
            let mut written = transaction.open_table(WRITTEN)?;
            self.owned.each_key(|key| {
                executor.run.shutdown.check()?;
                let key = &*sort_key(key);
                if first_unmatched(&unmatched, key)?.is_none() {
                    written.insert(key, ())?;
                }
                Ok(())
            })?;
            let mut record = |key: &[u8], difference: Difference| {
                count += 1;
                extra += u64::from(matches!(difference, Difference::Extra(_)));
                anyhow::Ok(
                    found.insert((key, count), &*serde_json::to_string(&difference)?).map(drop)?,
                )
            };
            let keeps_deleted_rows = self.policy.keeps_unflagged_rows();
            let mut match_row = |actual: ComparableRow| {
                next_row()?;
                let key = &*sort_key(&actual.key);
                let Some((name, row)) = first_unmatched(&unmatched, key)? else {
                    let is_in_scope = scope.as_ref().is_none_or(|scope| has_values(&actual, scope));
                    let is_own = matches!(self.owned, Owned::All) || written.get(key)?.is_some();
                    if !is_in_scope || (!is_own && !self.others.is_empty()) {
                        others += 1;
                        return Ok(());
                    }
                    return match keeps_deleted_rows
                        || (!marks.is_empty() && has_values(&actual, &marks))
                    {
                        true => Ok(()),
                        false if is_own => record(key, Difference::Extra(actual)),
                        false => record(key, Difference::Foreign(actual)),
                    };
                };
                unmatched.remove((key, &*name))?;
                if row == digest(&actual.row) {
                    Ok(())
                } else {
                    record(key, Difference::Different(name, actual))
                }
            };
            if let Some(reader) = &mut self.reader {
                executor.block_on(reader.scan(folder.path(), &mut match_row))?;
            }
            unmatched.iter()?.try_for_each(|entry| {
                let (stored, _) = entry?;
                record(stored.value().0, Difference::Missing(stored.value().1.into()))
            })
        })?;
        Ok(Differences { store, count, extra, rows, others, _folder: folder })
    }

    /// Some columns' values as the target holds them.
    fn as_stored(&self, values: &Row) -> Result<Row<'static>> {
        let Some(reader) = &self.reader else { return Ok(Row::new()) };
        let (shape, mut row) = (self.policy.target_shape(&self.table.shape)?, Row::new());
        for (name, value) in values.iter() {
            row.set_exact(&shape.column(name)?.name, value.borrowed());
        }
        let mut actual = Row::parse(&reader.comparable_row(&row).row)?.into_owned();
        actual.retain(|name| row.exact(name).is_some());
        Ok(actual)
    }
}

impl Differences {
    /// Gives each with the [`digest`] of its key, in about the order of the keys.
    pub fn each(&self, mut visit: impl FnMut(u128, Difference) -> Result<()>) -> Result<()> {
        let Some(found) = self.store.table(FOUND)? else { return Ok(()) };
        found.iter()?.try_for_each(|entry| {
            let (key, difference) = entry?;
            let digest = key.value().0.last_chunk().map_or(0, |bytes| u128::from_be_bytes(*bytes));
            visit(digest, serde_json::from_str(difference.value())?)
        })
    }

    /// Takes out those under the keys that `list` gives.
    pub fn exclude(
        &mut self,
        list: impl FnOnce(&mut dyn FnMut(&str) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        self.store.write_unsynced(|transaction| {
            let mut found = transaction.open_table(FOUND)?;
            list(&mut |key| {
                let key = &*sort_key(key);
                Ok(found.retain_in((key, 0)..=(key, u64::MAX), |_, _| false)?)
            })?;
            self.count = found.len()?;
            Ok(())
        })
    }
}

/// The name in the expected rows, and the digest, of a row that is yet to be found in the target under this key.
fn first_unmatched(
    unmatched: &redb::Table<(&'static [u8], &'static str), u128>,
    key: &[u8],
) -> Result<Option<(String, u128)>> {
    let first = unmatched.range((key, "")..)?.next().transpose()?;
    let first = first.filter(|(slot_and_name, _)| slot_and_name.value().0 == key);
    Ok(first.map(|(slot_and_name, row)| (slot_and_name.value().1.to_owned(), row.value())))
}

fn has_values(actual: &ComparableRow, values: &Row) -> bool {
    let has_all = |row: Row| values.iter().all(|(name, value)| row.exact(name) == Some(value));
    values.is_empty() || Row::parse(&actual.row).is_ok_and(has_all)
}

/// Stands for a key, and keeps near keys together: in random order, a table that outgrows the
/// target's cache, or ours, costs a page read for each row.
fn sort_key(key: &str) -> Vec<u8> {
    [&key.as_bytes()[..key.len().min(ORDERED_BYTES)], &digest(key).to_be_bytes()].concat()
}

pub fn digest(text: &str) -> u128 {
    xxh3_128(text.as_bytes())
}
