//! Finds where a target differs from the expected rows. All that grows with the table is on disk.

use std::collections::VecDeque;
use std::path::Path;

use anyhow::{Context, Result};
use cdc_core::spill::{SpillLog, SpillMap, SpillSorter};
use cdc_sink_kit::reader::key_text;
use cdc_sink_kit::{ComparableRow, Policy, TargetReader};
use plugin_sdk::{Event, Row};
use tempfile::TempDir;
use xxhash_rust::xxh3::xxh3_128;

use super::expected::TableSnapshot;
use super::owned::Owned;
use crate::executor::Executor;

// The three kinds of records are sorted together, and under one sort key they come in this order.
/// The digest of an expected row, and its name in the expected rows.
const EXPECTED: u8 = 0;
/// A key that the pipeline has written.
const WRITTEN: u8 = 1;
/// The length of a target row's key in eight bytes, that key, and the row.
const ACTUAL: u8 = 2;
const SORT_BYTES: usize = 16 << 20;
const FOUND_BYTES: usize = 1 << 20;
const MAX_MISRECORDED: usize = 1 << 18;
const DAMAGED: &str = "a temporary file is damaged";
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
    /// The digest of each one's key, and the `Difference` in postcard's format.
    found: SpillLog,
    /// Digests.
    excluded: Option<SpillMap>,
    pub count: u64,
    /// How many of them are [`Difference::Missing`], and how many [`Difference::Extra`].
    pub missing: u64,
    pub extra: u64,
    /// How many rows the target should have.
    pub rows: u64,
    /// How many it has beside them that are taken for other pipelines', and so are no difference.
    pub others: u64,
    /// The digests of the keys that are expected or recorded as written, and not both. None if there
    /// are many.
    misrecorded: Option<Vec<u128>>,
    folder: TempDir,
}

/// What has come so far under one sort key.
#[derive(Default)]
struct KeyGroup {
    key: Vec<u8>,
    /// The names and digests of the expected rows that are yet to be found in the target.
    unmatched: VecDeque<(String, u128)>,
    is_expected: bool,
    is_written: bool,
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
        let found = SpillLog::new(folder.path(), FOUND_BYTES);
        let (excluded, count, missing, extra, rows, others) = Default::default();
        let misrecorded = Some(Vec::new());
        let mut differences = Differences {
            found,
            excluded,
            count,
            missing,
            extra,
            rows,
            others,
            misrecorded,
            folder,
        };
        let sorter = self.sort_rows(differences.folder.path(), executor, on_row)?;

        let marks = self.as_stored(&self.policy.soft_delete_values)?;
        let scope =
            self.policy.owned_scope.as_ref().map(|scope| self.as_stored(scope)).transpose()?;
        let (keeps_deleted_rows, mut group) =
            (self.policy.keeps_unflagged_rows(), KeyGroup::default());
        sorter.for_each(|key, record| {
            executor.run.shutdown.check()?;
            if key != group.key {
                differences.end_group(&mut group)?;
                key.clone_into(&mut group.key);
            }
            let (actual_key, row) = match record.split_first() {
                Some((&EXPECTED, rest)) => {
                    let (row, name) = rest.split_first_chunk().context(DAMAGED)?;
                    group.is_expected = true;
                    differences.rows += 1;
                    group
                        .unmatched
                        .push_back((str::from_utf8(name)?.into(), u128::from_be_bytes(*row)));
                    return Ok(());
                }
                Some((&WRITTEN, _)) => {
                    group.is_written = true;
                    return Ok(());
                }
                _ => {
                    let (length, rest) =
                        record.get(1..).and_then(<[u8]>::split_first_chunk).context(DAMAGED)?;
                    let length = usize::try_from(u64::from_be_bytes(*length))?;
                    str::from_utf8(rest)?.split_at_checked(length).context(DAMAGED)?
                }
            };
            let actual = || ComparableRow { key: actual_key.into(), row: row.into() };
            match group.unmatched.pop_front() {
                Some((_, expected)) if expected == digest(row) => return Ok(()),
                Some((name, _)) => {
                    return differences.record(key, &Difference::Different(name, actual()));
                }
                None => {}
            }
            let actual = actual();
            let is_in_scope = scope.as_ref().is_none_or(|scope| has_values(&actual, scope));
            let is_own =
                matches!(self.owned, Owned::All) || (group.is_written && !group.is_expected);
            if !is_in_scope || (!is_own && !self.others.is_empty()) {
                differences.others += 1;
                return Ok(());
            }
            match keeps_deleted_rows || (!marks.is_empty() && has_values(&actual, &marks)) {
                true => Ok(()),
                false if is_own => differences.record(key, &Difference::Extra(actual)),
                false => differences.record(key, &Difference::Foreign(actual)),
            }
        })?;
        differences.end_group(&mut group).map(|()| differences)
    }

    fn sort_rows(
        &mut self,
        folder: &Path,
        executor: &Executor,
        on_row: &dyn Fn(),
    ) -> Result<SpillSorter> {
        let next_row = || executor.run.shutdown.check().map(|()| on_row());
        let mut sorter = SpillSorter::new(folder, SORT_BYTES);
        self.table.each(|name, json| {
            next_row()?;
            let ComparableRow { key, row } = self.comparable_row(json)?;
            sorter
                .push(&sort_key(&key), &[&[EXPECTED], &digest(&row).to_be_bytes(), name.as_bytes()])
        })?;
        self.owned.each_key(|key| {
            executor.run.shutdown.check()?;
            sorter.push(&sort_key(key), &[&[WRITTEN]])
        })?;
        let mut add_row = |ComparableRow { key, row }| {
            next_row()?;
            let length = (key.len() as u64).to_be_bytes();
            sorter.push(&sort_key(&key), &[&[ACTUAL], &length, key.as_bytes(), row.as_bytes()])
        };
        if let Some(reader) = &mut self.reader {
            executor.block_on(reader.scan(folder, &mut add_row))?;
        }
        Ok(sorter)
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
        self.each_encoded(|digest, encoded| visit(digest, postcard::from_bytes(encoded)?))
    }

    /// Whether the keys that are recorded as written are the expected ones, but for those that have
    /// changed since.
    pub fn are_keys_right(&self, has_changed: impl Fn(u128) -> Result<bool>) -> Result<bool> {
        let Some(misrecorded) = &self.misrecorded else { return Ok(false) };
        misrecorded.iter().try_fold(true, |so_far, digest| Ok(so_far && has_changed(*digest)?))
    }

    /// Takes out those under the keys that `list` gives.
    pub fn exclude(
        &mut self,
        list: impl FnOnce(&mut dyn FnMut(&str) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let excluded = self.excluded.get_or_insert_with(|| SpillMap::new(self.folder.path()));
        list(&mut |key| excluded.put(format!("{:x}", digest(key)), []))?;
        let mut count = 0;
        self.each_encoded(|_, _| {
            count += 1;
            Ok(())
        })?;
        self.count = count;
        Ok(())
    }

    fn each_encoded(&self, mut visit: impl FnMut(u128, &[u8]) -> Result<()>) -> Result<()> {
        self.found.for_each(|record| {
            let (digest, encoded) = record.split_first_chunk().context(DAMAGED)?;
            let digest = u128::from_be_bytes(*digest);
            let exclusion = self.excluded.as_ref().map(|all| all.get(&format!("{digest:x}")));
            if exclusion.transpose()?.flatten().is_none() { visit(digest, encoded) } else { Ok(()) }
        })
    }

    fn record(&mut self, sort_key: &[u8], difference: &Difference) -> Result<()> {
        self.count += 1;
        self.missing += u64::from(matches!(difference, Difference::Missing(_)));
        self.extra += u64::from(matches!(difference, Difference::Extra(_)));
        let digest: &[u8; 16] = sort_key.last_chunk().context(DAMAGED)?;
        self.found.push(&[digest, &postcard::to_extend(difference, Vec::with_capacity(256))?])
    }

    fn end_group(&mut self, group: &mut KeyGroup) -> Result<()> {
        let KeyGroup { key, unmatched, is_expected, is_written } = group;
        if std::mem::take(is_expected) != std::mem::take(is_written) {
            let digest = u128::from_be_bytes(*key.last_chunk().context(DAMAGED)?);
            self.misrecorded.take_if(|all| all.len() >= MAX_MISRECORDED);
            self.misrecorded.iter_mut().for_each(|all| all.push(digest));
        }
        unmatched.drain(..).try_for_each(|(name, _)| self.record(key, &Difference::Missing(name)))
    }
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
