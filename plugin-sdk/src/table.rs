//! Defines table names, and a map that looks them up without allocating.

use std::fmt;
use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use serde::{Deserialize, Serialize};

use crate::bytes::same;

/// A table's schema and name, spelt as events spell them.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    /// The schema; in MySQL, the database.
    pub schema: String,
    /// The name within the schema.
    pub table: String,
}

impl TableName {
    /// The table `table` in `schema`.
    pub fn new(schema: &str, table: &str) -> Self {
        Self { schema: schema.to_owned(), table: table.to_owned() }
    }

    /// Puts this name into the `{schema}` and `{table}` of `template`.
    pub fn fill(&self, template: &str) -> String {
        let parts = template.split("{schema}").map(|part| part.replace("{table}", &self.table));
        parts.collect::<Vec<_>>().join(&self.schema)
    }

    /// Checks that `template` has no other placeholder than those of [`fill`](Self::fill).
    pub fn check_template(template: &str) -> anyhow::Result<()> {
        let valid = !template.is_empty() && !Self::default().fill(template).contains(['{', '}']);
        anyhow::ensure!(
            valid,
            "{template:?} is no name; it may hold only {{table}} and {{schema}}"
        );
        Ok(())
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.schema.as_str() {
            "" => f.write_str(&self.table),
            schema => write!(f, "{schema}.{}", self.table),
        }
    }
}

/// Something kept per table.
#[derive(Clone, Debug)]
pub struct TableMap<T>(
    /// In the order of the names' hashes.
    Vec<(u64, TableName, T)>,
);

impl<T> Default for TableMap<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> TableMap<T> {
    /// What is kept for this table.
    #[inline]
    pub fn get(&self, schema: &str, table: &str) -> Option<&T> {
        self.find(schema, table).map(|index| &self.0[index].2)
    }

    /// What is kept for this table, to change.
    pub fn get_mut(&mut self, schema: &str, table: &str) -> Option<&mut T> {
        self.find(schema, table).map(|index| &mut self.0[index].2)
    }

    /// What is kept for this table, which `make` gives the first time.
    #[inline]
    pub fn get_or_insert(&mut self, schema: &str, table: &str, make: impl FnOnce() -> T) -> &mut T {
        let index = self.find(schema, table);
        let index = index.unwrap_or_else(|| self.add(TableName::new(schema, table), make()));
        &mut self.0[index].2
    }

    /// Keeps `value` for this table, and returns what it replaces.
    pub fn insert(&mut self, name: &TableName, value: T) -> Option<T> {
        if let Some(kept) = self.get_mut(&name.schema, &name.table) {
            return Some(std::mem::replace(kept, value));
        }
        self.add(name.clone(), value);
        None
    }

    /// Whether nothing is kept.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// All that is kept, in the order of the names.
    pub fn values(&self) -> impl Iterator<Item = &T> + Clone {
        let mut entries: Vec<_> = self.0.iter().collect();
        entries.sort_by_key(|(_, name, _)| name);
        entries.into_iter().map(|(.., value)| value)
    }

    fn add(&mut self, name: TableName, value: T) -> usize {
        let hash = hash_of(&name.schema, &name.table);
        let index = self.0.partition_point(|(other, ..)| *other < hash);
        self.0.insert(index, (hash, name, value));
        index
    }

    #[inline]
    fn find(&self, schema: &str, table: &str) -> Option<usize> {
        let has_name = |(_, name, _): &(_, TableName, _)| {
            same(&name.table, table) && same(&name.schema, schema)
        };
        if self.0.len() <= 4 {
            return self.0.iter().position(has_name);
        }
        let hash = hash_of(schema, table);
        let first = self.0.partition_point(|(other, ..)| *other < hash);
        Some(
            first
                + self.0[first..].iter().take_while(|entry| entry.0 == hash).position(has_name)?,
        )
    }
}

fn hash_of(schema: &str, table: &str) -> u64 {
    FixedState::with_seed(0).hash_one((schema, table))
}
