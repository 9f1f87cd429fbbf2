//! Stores, in the state folder, the keys of the rows that a sink has written to one target.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use anyhow::{Context, Result};
use cdc_core::event::TableShapes;
use cdc_store::{MapView, Store, WRITTEN_PREFIX};
use plugin_sdk::names::same_but_for_case;
use plugin_sdk::{Column, Kind, Row, Shape, Value};
use serde::{Deserialize, Serialize};

/// The maximum number of keys in one statement or request.
pub const KEYS_PER_PAGE: usize = 512;

/// The keys that one sink has written to one target.
#[derive(Clone)]
pub struct WrittenKeys {
    store: Store,
    /// The name under which the store keeps `record`.
    entry: String,
    pub record: WrittenKeysRecord,
}

/// Describes a target's key lists. It is stored as JSON.
#[derive(Clone, Serialize, Deserialize)]
pub struct WrittenKeysRecord {
    pub current: KeyList,
    /// The lists from before the table's key changed. They stay until a backfill has removed their
    /// rows.
    pub former: Vec<KeyList>,
    /// Whether every row that is not listed is known to belong to another writer.
    pub is_complete: bool,
    /// Set if other pipelines write to the target: the first batch whose new keys are checked for
    /// collisions with their rows.
    pub guarded_from: Option<u64>,
}

/// A stored set of keys that all have the same columns.
#[derive(Clone, Serialize, Deserialize)]
pub struct KeyList {
    /// The name of the map, in which each key is a JSON array.
    name: String,
    /// The table's shape, with only the key columns.
    pub shape: Shape,
}

/// A read snapshot of the current key list. It does not see later changes.
pub struct KeyLookup(MapView);

impl WrittenKeys {
    pub fn find(store: &Store, sink: &str, target: &str) -> Result<Option<Self>> {
        let (store, entry) = (store.targets()?, entry_name(sink, target)?);
        Ok(store.get(&entry)?.flatten().map(|record| Self { store: store.clone(), entry, record }))
    }

    /// Creates an empty list, without saving it.
    pub fn new(store: &Store, sink: &str, target: &str, shape: &Shape) -> Result<Self> {
        let record = WrittenKeysRecord {
            current: KeyList::new(shape),
            former: Vec::new(),
            is_complete: true,
            guarded_from: None,
        };
        Ok(Self { store: store.targets()?, entry: entry_name(sink, target)?, record })
    }

    /// Makes the record and all keys durable.
    pub fn save(&self) -> Result<()> {
        self.store.put(&self.entry, &self.record)
    }

    pub fn delete(mut self) -> Result<()> {
        self.clear()?;
        self.store.put(&self.entry, &None::<WrittenKeysRecord>)
    }

    pub fn move_to(&mut self, sink: &str, target: &str) -> Result<()> {
        let old_entry = std::mem::replace(&mut self.entry, entry_name(sink, target)?);
        self.save()?;
        self.store.put(&old_entry, &None::<WrittenKeysRecord>)
    }

    /// Adapts to a renamed, retyped or different key. Returns whether the record changed.
    pub fn update_key_columns(&mut self, shape: &Shape) -> Result<bool> {
        let current = &mut self.record.current;
        let current_name = |old: &String| {
            let is_same_column = |column: &&Column| {
                let mut names = column.renamed_from.iter().chain([&column.name]);
                shape.key.contains(&column.name) && names.any(|name| same_but_for_case(name, old))
            };
            shape.columns.iter().find(is_same_column).map(|column| column.name.clone())
        };
        let key: Option<Vec<String>> = current.shape.key.iter().map(current_name).collect();
        let mut key_shape = key_shape(shape);
        if let Some(key) = key.filter(|key| key.len() == shape.key.len()) {
            key_shape.key = key;
            return Ok(std::mem::replace(&mut current.shape, key_shape) != current.shape);
        }
        let old = std::mem::replace(current, KeyList::new(shape));
        if !self.store.map(&old.name)?.is_empty()? {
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

    pub fn lookup(&self) -> Result<KeyLookup> {
        self.store.map(&self.record.current.name).map(KeyLookup)
    }

    /// Adds the keys that map to `true`, and removes the others. The next checkpoint makes this
    /// durable.
    pub fn apply(&self, changes: &BTreeMap<String, bool>) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        self.store.write_unsynced(|transaction| {
            transaction.update_map(&self.record.current.name, |keys| {
                changes.iter().try_for_each(|(key, is_written)| {
                    keys.set(key.as_bytes(), is_written.then_some(&[]))
                })
            })
        })
    }

    /// Removes the keys that a truncate with this scope is sure to have removed.
    pub fn truncate(&self, scope: &Row) -> Result<()> {
        let KeyList { shape, name } = &self.record.current;
        self.store.write_unsynced(|transaction| {
            if scope.is_empty() {
                transaction.delete_map(name)?;
            } else if scope.iter().all(|(name, _)| shape.exact(name).is_some()) {
                let is_kept =
                    |key: &[u8]| !decode(shape, key).is_ok_and(|key| matches_scope(&key, scope));
                transaction.update_map(name, |keys| keys.retain(|key, _| is_kept(key)))?;
            }
            Ok(())
        })
    }

    /// An empty list beside the current one, which can [take its place](Self::replace_with). Its
    /// name is fixed, so one that a crash has left is reused.
    pub fn successor(&self, shape: &Shape) -> Result<Self> {
        let list = KeyList { name: format!("{}/next", self.entry), shape: key_shape(shape) };
        self.delete_lists(std::slice::from_ref(&list))?;
        let mut successor = self.clone();
        successor.record.current = list;
        Ok(successor)
    }

    pub fn replace_with(&mut self, successor: &Self) -> Result<()> {
        let (next, mut record) = (&successor.record.current, self.record.clone());
        let mut obsolete = std::mem::take(&mut record.former);
        obsolete.push(std::mem::replace(&mut record.current, KeyList::new(&next.shape)));
        record.is_complete = true;
        self.store.write_unsynced(|transaction| {
            transaction.rename_map(&next.name, &record.current.name)?;
            Store::put_in(transaction, &self.entry, &record)
        })?;
        self.record = record;
        self.delete_lists(&obsolete)?;
        self.store.sync()
    }

    /// How many keys all its lists have.
    pub fn count(&self) -> Result<u64> {
        let lists = self.record.former.iter().chain([&self.record.current]);
        lists.map(|list| self.store.map(&list.name)?.count()).sum()
    }

    /// Reads the keys of the current list or a former one, in pages.
    pub fn pages(&self, list: &KeyList) -> impl Iterator<Item = Result<Vec<Row<'static>>>> + use<> {
        let (store, list, mut start) = (self.store.clone(), list.clone(), Vec::new());
        let mut next_page = move || {
            let mut page = Vec::new();
            store.map(&list.name)?.scan(&start.clone(), |key, _| {
                page.push(decode(&list.shape, key)?.into_owned());
                start.clear();
                start.extend(key.iter().chain(&[0]));
                Ok(if page.len() < KEYS_PER_PAGE {
                    ControlFlow::Continue(())
                } else {
                    ControlFlow::Break(())
                })
            })?;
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
        self.store.write_unsynced(|transaction| {
            lists.iter().try_for_each(|list| transaction.delete_map(&list.name))
        })
    }
}

impl KeyList {
    fn new(shape: &Shape) -> Self {
        Self { name: format!("{WRITTEN_PREFIX}{}", uuid::Uuid::new_v4()), shape: key_shape(shape) }
    }
}

impl KeyLookup {
    pub fn has(&self, key: &str) -> Result<bool> {
        Ok(self.0.get(key.as_bytes())?.is_some())
    }
}

/// Whether a key has the scope's value in each column that both have.
pub fn matches_scope(key: &Row, scope: &Row) -> bool {
    let matches = |(name, value): (&str, &Value)| {
        key.exact(name).is_none_or(|key_value| key_value.canonical() == value.canonical())
    };
    scope.iter().all(matches)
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
