//! Stores one table's rows in the row cache, with an index for each of its cascading foreign keys.
//!
//! An entry's key begins with the table's id in four bytes, and a section in one. Section 0 has each
//! row by its identity: `VERSION COPIES`, and then a line for each value's JSON. Section 1 + N is
//! index N, whose keys go on with the [matcher's key](Matcher::key) and the row's identity.

use anyhow::{Context, Result};
use cdc_core::RESYNC;
use cdc_source_kit::RowCache;
use plugin_sdk::names::same_but_for_case;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::{Matcher, TablePlan};
use crate::schema::evolve::Alteration;
use crate::schema::split_values;

/// A key of the cache with its new value, or with none if it is removed.
type Write = (Vec<u8>, Option<Vec<u8>>);

const ID_BYTES: usize = 4;
const PREFIX_BYTES: usize = ID_BYTES + 1;
/// A longer identity is stored as its digest.
const MAX_IDENTITY_BYTES: usize = 40;
const PAGE_ENTRIES: usize = 256;
/// What the store adds to each entry, and the share of its files that is still current.
const ENTRY_BYTES: usize = 8;
const LIVE_SHARE: f64 = 0.8;

/// It is stored, so a later release may only add fields that have a default.
#[derive(Serialize, Deserialize)]
pub struct CachedTable {
    id: u32,
    layout: Layout,
    /// Rows are written with it. It rises with each new layout, and with each refresh.
    version: u32,
    /// For the rows up to each version, where they have each of the present columns.
    older_layouts: Vec<(u32, Vec<Option<usize>>)>,
    pub stage: LoadStage,
    pub refresh: Option<Refresh>,
    /// This run has loaded it, and no snapshot has followed. So the next has nothing to correct.
    #[serde(skip)]
    pub is_fresh: bool,
    /// How often a load has been given up part of the way, since the last that was complete.
    #[serde(skip)]
    pub abandoned_loads: u32,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Layout {
    columns: Vec<String>,
    /// In the order of the columns.
    key: Vec<String>,
    /// Each column with its collation.
    indexes: Vec<Vec<(String, Option<String>)>>,
}

/// The rows that the cache has are right at every stage, but only at the last does it have all.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LoadStage {
    /// It has no rows, and takes none.
    Waiting,
    /// With the last key that was read, as a snapshot keeps it.
    Loading(Option<Vec<String>>),
    Complete,
}

/// A snapshot rewrites the cached rows too, so that a resync cures what the binlog has not shown.
/// The rows that are then older than this version are no longer in the table.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Refresh {
    Reading(u32),
    Pruning(u32),
}

pub struct CachedRows<'c> {
    pub table: &'c CachedTable,
    pub plan: &'c TablePlan,
    pub cache: &'c mut RowCache,
    pub matcher: Matcher<'c>,
}

pub struct StoredRow {
    version: u32,
    /// More than one only in a table with no key.
    copies: u64,
    /// As [`split_values`] reads them.
    pub values: String,
}

impl Layout {
    fn of(TablePlan { definition, indexes, .. }: &TablePlan) -> Self {
        let columns: Vec<String> =
            definition.columns.iter().map(|column| column.name.clone()).collect();
        let part = |position: &usize| {
            (columns[*position].clone(), definition.columns[*position].collation_name())
        };
        Self {
            key: columns.iter().filter(|name| definition.key.contains(name)).cloned().collect(),
            indexes: indexes.iter().map(|index| index.iter().map(part).collect()).collect(),
            columns,
        }
    }
}

impl CachedTable {
    pub(super) fn new(id: u32, plan: &TablePlan) -> Self {
        let (layout, older_layouts) = (Layout::of(plan), Vec::new());
        Self {
            id,
            layout,
            version: 0,
            older_layouts,
            stage: LoadStage::Waiting,
            refresh: None,
            is_fresh: false,
            abandoned_loads: 0,
        }
    }

    pub(super) fn id(&self) -> u32 {
        self.id
    }

    pub(super) fn remove_all(&self, cache: &mut RowCache) -> Result<()> {
        cache.clear(self.id.to_be_bytes().into(), (self.id + 1).to_be_bytes().into())
    }

    pub(super) fn start_again(&mut self, stage: LoadStage) {
        self.abandoned_loads = match self.stage {
            LoadStage::Complete => 0,
            LoadStage::Loading(Some(_)) => self.abandoned_loads + 1,
            _ => self.abandoned_loads,
        };
        self.is_fresh = matches!(stage, LoadStage::Loading(_));
        (self.stage, self.refresh, self.older_layouts) = (stage, None, Vec::new());
    }

    pub fn begin_refresh(&mut self) {
        self.version += 1;
        self.refresh = (!self.is_fresh).then_some(Refresh::Reading(self.version));
    }

    pub fn end_refresh(&mut self) {
        if let Some(Refresh::Reading(version)) = self.refresh {
            self.refresh = Some(Refresh::Pruning(version));
        }
        self.is_fresh = false;
    }

    /// Says whether the stored rows can serve the new plan, with no rewrite.
    pub(super) fn adapt(&mut self, plan: &TablePlan, alteration: Option<&Alteration>) -> bool {
        let new = Layout::of(plan);
        let Some(alteration) = alteration else { return new == self.layout };
        // None for a column that was added, and so is NULL in every row.
        let old_name = |name: &String| {
            let change =
                alteration.changed.iter().find(|change| same_but_for_case(&change.to, name));
            let is_added =
                alteration.added.iter().any(|added| same_but_for_case(&added.name, name));
            (!is_added).then(|| change.map_or(name, |change| &change.from).to_lowercase())
        };
        let names = |layout: &Layout, name_of: &dyn Fn(&String) -> Option<String>| {
            let identity = if layout.key.is_empty() { &layout.columns } else { &layout.key };
            let index = |parts: &Vec<(String, Option<String>)>| {
                Vec::from_iter(
                    parts.iter().map(|(name, collation)| (name_of(name), collation.clone())),
                )
            };
            (
                Vec::from_iter(identity.iter().map(name_of)),
                Vec::from_iter(layout.indexes.iter().map(index)),
            )
        };
        let origin = |name: &String| match old_name(name) {
            Some(old) => self
                .layout
                .columns
                .iter()
                .position(|column| same_but_for_case(column, &old))
                .map(Some),
            None => Some(None),
        };
        let origins: Option<Vec<Option<usize>>> = new.columns.iter().map(origin).collect();
        let is_alike =
            names(&new, &old_name) == names(&self.layout, &|name| Some(name.to_lowercase()));
        let Some(origins) = origins.filter(|_| is_alike) else { return false };
        if !origins.iter().copied().eq((0..self.layout.columns.len()).map(Some)) {
            for (_, older) in &mut self.older_layouts {
                *older = origins.iter().map(|origin| *older.get((*origin)?)?).collect();
            }
            self.older_layouts.push((self.version, origins));
            self.version += 1;
        }
        self.layout = new;
        true
    }

    fn prefix(&self, section: usize) -> Result<Vec<u8>> {
        let section = u8::try_from(section).context("it has too many foreign keys")?;
        Ok([&self.id.to_be_bytes()[..], &[section]].concat())
    }

    fn decode(&self, stored: &[u8]) -> Result<StoredRow> {
        let parse = || {
            let (head, values) = str::from_utf8(stored).ok()?.split_once('\n')?;
            let (version, copies) = head.split_once(' ')?;
            let (version, copies) = (version.parse().ok()?, copies.parse().ok()?);
            let values = match self.older_layouts.iter().find(|(last, _)| version <= *last) {
                None => values.into(),
                Some((_, origins)) => {
                    let old: Vec<&str> = split_values(values).collect();
                    let value =
                        |origin: &Option<usize>| origin.and_then(|index| old.get(index).copied());
                    origins
                        .iter()
                        .flat_map(|origin| [value(origin).unwrap_or("null"), "\n"])
                        .collect()
                }
            };
            let row = StoredRow { version, copies, values };
            (split_values(&row.values).count() == self.layout.columns.len()).then_some(row)
        };
        parse().with_context(|| format!("the row cache is damaged; {RESYNC}"))
    }
}

impl TablePlan {
    /// As [`RowEncoder::identity`](crate::schema::RowEncoder::identity).
    pub fn identity(&self, row: &[&str]) -> String {
        let key = &self.definition.key;
        let parts = row
            .iter()
            .zip(&self.definition.columns)
            .filter(|(_, column)| key.is_empty() || key.contains(&column.name));
        parts.flat_map(|(value, _)| [value, ","]).collect()
    }

    pub fn stored_identity(&self, row: &[&str]) -> Vec<u8> {
        match self.identity(row).into_bytes() {
            long if long.len() > MAX_IDENTITY_BYTES => xxh3_128(&long).to_be_bytes().into(),
            short => short,
        }
    }
}

impl CachedRows<'_> {
    /// The key of the row's values in an index, or None if one is NULL.
    pub fn match_key(&mut self, index: usize, row: &[&str]) -> Result<Option<Vec<u8>>> {
        let (positions, columns) = (&self.plan.indexes[index], &self.plan.definition.columns);
        self.matcher.key(positions.iter().map(|position| (&columns[*position], row[*position])))
    }

    /// The next stored identities that an index has under this key, after `last`.
    pub fn matches(
        &mut self,
        index: usize,
        key: &[u8],
        last: Option<&[u8]>,
    ) -> Result<Vec<Vec<u8>>> {
        let prefix = [&self.table.prefix(index + 1)?, key].concat();
        let page = self.page(&prefix, last)?;
        Ok(page.into_iter().map(|(mut key, _)| key.split_off(prefix.len())).collect())
    }

    /// The row, if the index still has it under this key.
    pub fn get_match(
        &mut self,
        index: usize,
        key: &[u8],
        identity: &[u8],
    ) -> Result<Option<StoredRow>> {
        match self.cache.get(&[&self.table.prefix(index + 1)?, key, identity].concat())? {
            Some(_) => self.get(identity),
            None => Ok(None),
        }
    }

    /// Applies an insert, an update or a delete, whole or not at all.
    pub fn change(&mut self, before: Option<&[&str]>, after: Option<&[&str]>) -> Result<()> {
        let [old_identity, new_identity] =
            [before, after].map(|row| row.map(|row| self.plan.stored_identity(row)));
        let (mut writes, is_in_place) = (Vec::new(), old_identity == new_identity);
        if let Some(identity) = old_identity.filter(|_| !is_in_place)
            && let Some(old) = self.get(&identity)?
        {
            let values: Vec<&str> = split_values(&old.values).collect();
            let rest = (old.copies > 1).then_some((&values[..], old.copies - 1));
            self.replace(&identity, Some(&old), rest, &mut writes)?;
        }
        if let Some((row, identity)) = after.zip(new_identity) {
            let old = self.get(&identity)?;
            // A refresh counts a keyless table's copies anew.
            let is_counted = |old: &&StoredRow| {
                self.plan.definition.key.is_empty()
                    && !matches!(self.table.refresh, Some(Refresh::Reading(first)) if old.version < first)
            };
            let copies = old
                .as_ref()
                .filter(is_counted)
                .map_or(1, |old| old.copies + u64::from(!is_in_place));
            self.replace(&identity, old.as_ref(), Some((row, copies)), &mut writes)?;
        }
        writes.into_iter().try_for_each(|(key, value)| self.cache.set(key, value))
    }

    /// Removes the rows before `version` from the page after `last`. Gives that page's last
    /// identity, or None at the table's end.
    pub fn prune(&mut self, version: u32, last: Option<&[u8]>) -> Result<Option<Vec<u8>>> {
        let (page, mut writes) = (self.page(&self.table.prefix(0)?, last)?, Vec::new());
        for (key, stored) in &page {
            let row = self.table.decode(stored)?;
            if row.version < version {
                self.replace(&key[PREFIX_BYTES..], Some(&row), None, &mut writes)?;
            }
        }
        writes.into_iter().try_for_each(|(key, value)| self.cache.set(key, value))?;
        Ok(page.last().map(|(key, _)| key[PREFIX_BYTES..].into()))
    }

    fn get(&mut self, identity: &[u8]) -> Result<Option<StoredRow>> {
        let stored = self.cache.get(&[&self.table.prefix(0)?, identity].concat())?;
        stored.map(|stored| self.table.decode(&stored)).transpose()
    }

    fn page(&mut self, prefix: &[u8], last: Option<&[u8]>) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let start = last.map_or_else(|| prefix.into(), |last| [prefix, last, &[0]].concat());
        let end = [prefix, &[u8::MAX; MAX_IDENTITY_BYTES + 1]].concat();
        self.cache.scan(&start, &end, PAGE_ENTRIES)
    }

    fn replace(
        &mut self,
        identity: &[u8],
        old: Option<&StoredRow>,
        new: Option<(&[&str], u64)>,
        writes: &mut Vec<Write>,
    ) -> Result<()> {
        let old: Option<Vec<&str>> = old.map(|old| split_values(&old.values).collect());
        for (index, positions) in self.plan.indexes.iter().enumerate() {
            let is_kept = |(old, (new, _)): (&Vec<&str>, (&[&str], u64))| {
                positions.iter().all(|at| old[*at] == new[*at])
            };
            if old.as_ref().zip(new).is_some_and(is_kept) {
                continue;
            }
            for (row, value) in
                [(old.as_deref(), None), (new.map(|(row, _)| row), Some(Vec::new()))]
            {
                if let Some(key) = row.map(|row| self.match_key(index, row)).transpose()?.flatten()
                {
                    writes.push((
                        [&self.table.prefix(index + 1)?, &key[..], identity].concat(),
                        value,
                    ));
                }
            }
        }
        let stored = new.map(|(row, copies)| {
            let mut text = format!("{} {copies}\n", self.table.version);
            text.extend(row.iter().flat_map(|value| [value, "\n"]));
            text.into_bytes()
        });
        writes.push(([&self.table.prefix(0)?, identity].concat(), stored));
        Ok(())
    }
}

/// About how much of the disk a row like this one takes, with its index entries.
pub fn estimate_row_bytes(plan: &TablePlan, row: &[&str]) -> f64 {
    let entry = ENTRY_BYTES + PREFIX_BYTES + plan.stored_identity(row).len();
    let index = |positions: &Vec<usize>| {
        entry + positions.iter().map(|at| row[*at].len() + 3).sum::<usize>().min(17)
    };
    let values: usize = row.iter().map(|value| value.len() + 1).sum();
    (entry + "0 1\n".len() + values + plan.indexes.iter().map(index).sum::<usize>()) as f64
        / LIVE_SHARE
}
