//! The keys of the rows that a sink has written to one target, kept in the state folder.

use std::collections::BTreeMap;
use std::ops::Bound;

use anyhow::{Context, Result};
use cdc_core::event::TableShapes;
use cdc_store::{Store, WRITTEN_PREFIX};
use plugin_sdk::names::same_but_for_case;
use plugin_sdk::{Column, Kind, Row, Shape, Value};
use redb::{ReadOnlyTable, ReadableTable, ReadableTableMetadata, TableDefinition};
use serde::{Deserialize, Serialize};

/// As many as one statement or request should name.
pub const PAGE_KEYS: usize = 512;

type KeyTable<'t> = TableDefinition<'t, &'static [u8], &'static [u8]>;

#[derive(Clone)]
pub struct WrittenKeys {
    store: Store,
    entry: String,
    pub record: Record,
}

/// Stored as JSON.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub current: KeyList,
    /// Rows that were written under another key, until a resync has removed them.
    pub former: Vec<KeyList>,
    /// Every other row of the target is known to be another writer's.
    pub is_complete: bool,
    /// The first batch whose new keys are looked up in the target, as other pipelines write there.
    pub guarded_from: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct KeyList {
    /// Names its table in the store, in which each key is a JSON array.
    name: String,
    /// Has only the key's columns.
    pub shape: Shape,
}

/// Answers for the keys as they were when it was made.
pub struct Lookup(Option<ReadOnlyTable<&'static [u8], &'static [u8]>>);

impl WrittenKeys {
    pub fn find(store: &Store, sink: &str, target: &str) -> Result<Option<Self>> {
        let entry = entry_name(sink, target)?;
        Ok(store.get(&entry)?.flatten().map(|record| Self { store: store.clone(), entry, record }))
    }

    /// An empty list, which is not yet saved.
    pub fn new(store: &Store, sink: &str, target: &str, shape: &Shape) -> Result<Self> {
        let record = Record {
            current: KeyList::new(shape),
            former: Vec::new(),
            is_complete: true,
            guarded_from: None,
        };
        Ok(Self { store: store.clone(), entry: entry_name(sink, target)?, record })
    }

    /// Makes it durable, with all its keys.
    pub fn save(&self) -> Result<()> {
        self.store.put(&self.entry, &self.record)
    }

    pub fn delete(mut self) -> Result<()> {
        self.clear()?;
        self.store.put(&self.entry, &None::<Record>)
    }

    pub fn move_to(&mut self, sink: &str, target: &str) -> Result<()> {
        let old_entry = std::mem::replace(&mut self.entry, entry_name(sink, target)?);
        self.save()?;
        self.store.put(&old_entry, &None::<Record>)
    }

    /// Follows a renamed, retyped or new key, and says whether there was one.
    pub fn follow(&mut self, shape: &Shape) -> Result<bool> {
        let current = &mut self.record.current;
        let present_name = |old: &String| {
            let is_it = |column: &&Column| {
                let mut names = column.renamed_from.iter().chain([&column.name]);
                shape.key.contains(&column.name) && names.any(|name| same_but_for_case(name, old))
            };
            shape.columns.iter().find(is_it).map(|column| column.name.clone())
        };
        let key: Option<Vec<String>> = current.shape.key.iter().map(present_name).collect();
        let mut key_shape = key_shape(shape);
        if let Some(key) = key.filter(|key| key.len() == shape.key.len()) {
            key_shape.key = key;
            return Ok(std::mem::replace(&mut current.shape, key_shape) != current.shape);
        }
        let old = std::mem::replace(current, KeyList::new(shape));
        if let Some(table) = self.store.table(old.table())?
            && !table.is_empty()?
        {
            self.record.former.push(old);
            self.record.is_complete = false;
        }
        Ok(true)
    }

    /// Appends the stored form of the row's key.
    pub fn encode(&self, row: &Row, out: &mut String) -> Result<()> {
        for (index, name) in self.record.current.shape.key.iter().enumerate() {
            out.push(if index == 0 { '[' } else { ',' });
            let value = row.require(name)?;
            match value.kind() {
                Kind::String => Value::write_text(&value.text(), out),
                Kind::Number => out.push_str(&value.canonical()),
                _ => out.push_str(value.json()),
            }
        }
        out.push(']');
        Ok(())
    }

    pub fn lookup(&self) -> Result<Lookup> {
        self.store.table(self.record.current.table()).map(Lookup)
    }

    /// Adds the keys that have `true`, and removes the others. It is durable with the next checkpoint.
    pub fn apply(&self, changes: &BTreeMap<String, bool>) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        self.store.write_lazily(|transaction| {
            let mut table = transaction.open_table(self.record.current.table())?;
            for (key, is_written) in changes {
                match is_written {
                    true => drop(table.insert(key.as_bytes(), &[][..])?),
                    false => drop(table.remove(key.as_bytes())?),
                }
            }
            Ok(())
        })
    }

    /// Removes the keys that a truncate with this scope is sure to have removed.
    pub fn truncate(&self, scope: &Row) -> Result<()> {
        let KeyList { shape, .. } = &self.record.current;
        self.store.write_lazily(|transaction| {
            if scope.is_empty() {
                transaction.delete_table(self.record.current.table())?;
            } else if scope.iter().all(|(name, _)| shape.exact(name).is_some()) {
                let is_kept = |key: &[u8]| !decode(shape, key).is_ok_and(|key| fits(&key, scope));
                transaction
                    .open_table(self.record.current.table())?
                    .retain(|key, _| is_kept(key))?;
            }
            Ok(())
        })
    }

    /// Makes the keys that `list` gives the only ones, or with `keeps_others` adds them.
    pub fn replace(
        &mut self,
        (shape, keeps_others): (&Shape, bool),
        list: impl FnOnce(&mut dyn FnMut(&Row) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let mut unused = Vec::new();
        if !keeps_others {
            unused = std::mem::take(&mut self.record.former);
            unused.push(std::mem::replace(&mut self.record.current, KeyList::new(shape)));
        }
        self.store.write_lazily(|transaction| {
            let (mut table, mut key) =
                (transaction.open_table(self.record.current.table())?, String::new());
            list(&mut |row| {
                key.clear();
                self.encode(row, &mut key)?;
                Ok(table.insert(key.as_bytes(), &[][..]).map(drop)?)
            })
        })?;
        self.record.is_complete = true;
        self.save()?;
        self.delete_lists(&unused)
    }

    /// The keys of one of its lists, in pages.
    pub fn pages(&self, list: &KeyList) -> impl Iterator<Item = Result<Vec<Row<'static>>>> + use<> {
        let (store, list, mut last) = (self.store.clone(), list.clone(), Vec::new());
        let mut next_page = move || {
            let Some(table) = store.table(list.table())? else { return Ok(Vec::new()) };
            let (start, mut page) = (last.clone(), Vec::new());
            let range = (Bound::Excluded(&start[..]), Bound::Unbounded);
            for entry in table.range(range)?.take(PAGE_KEYS) {
                last = entry?.0.value().to_vec();
                page.push(decode(&list.shape, &last)?.into_owned());
            }
            anyhow::Ok(page)
        };
        std::iter::from_fn(move || {
            Some(next_page()).filter(|page| !matches!(page.as_deref(), Ok([])))
        })
    }

    fn clear(&mut self) -> Result<()> {
        let mut lists = std::mem::take(&mut self.record.former);
        lists.push(self.record.current.clone());
        self.delete_lists(&lists)
    }

    fn delete_lists(&self, lists: &[KeyList]) -> Result<()> {
        self.store.write_lazily(|transaction| {
            lists
                .iter()
                .try_for_each(|list| Ok(transaction.delete_table(list.table()).map(drop)?))
        })
    }
}

impl KeyList {
    fn new(shape: &Shape) -> Self {
        Self { name: format!("{WRITTEN_PREFIX}{}", uuid::Uuid::new_v4()), shape: key_shape(shape) }
    }

    fn table(&self) -> KeyTable<'_> {
        TableDefinition::new(&self.name)
    }
}

impl Lookup {
    pub fn has(&self, key: &str) -> Result<bool> {
        let Some(table) = &self.0 else { return Ok(false) };
        Ok(ReadableTable::get(table, key.as_bytes())?.is_some())
    }
}

/// Whether a key has the scope's value in each column that both have.
pub fn fits(key: &Row, scope: &Row) -> bool {
    let agrees = |(name, value): (&str, &Value)| {
        key.exact(name).is_none_or(|held| held.canonical() == value.canonical())
    };
    scope.iter().all(agrees)
}

fn decode<'k>(shape: &'k Shape, key: &'k [u8]) -> Result<Row<'k>> {
    Row::of_values(&shape.key, str::from_utf8(key)?).context("a stored key is damaged")
}

fn key_shape(shape: &Shape) -> Shape {
    let mut shape = TableShapes::without_ddl_marks(shape);
    let key = shape.key.clone();
    shape.columns.retain(|column| key.contains(&column.name));
    shape
}

fn entry_name(sink: &str, target: &str) -> Result<String> {
    Ok(format!("{WRITTEN_PREFIX}{}", serde_json::to_string(&(sink, target))?))
}
