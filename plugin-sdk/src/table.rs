//! Table names, and a map that looks them up without allocating.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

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
pub struct TableMap<T>(BTreeMap<String, BTreeMap<String, T>>);

impl<T> Default for TableMap<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> TableMap<T> {
    /// What is kept for this table.
    pub fn get(&self, schema: &str, table: &str) -> Option<&T> {
        self.0.get(schema)?.get(table)
    }

    /// What is kept for this table, to change.
    pub fn get_mut(&mut self, schema: &str, table: &str) -> Option<&mut T> {
        self.0.get_mut(schema)?.get_mut(table)
    }

    /// Keeps `value` for this table, and returns what it replaces.
    pub fn insert(&mut self, name: &TableName, value: T) -> Option<T> {
        self.0.entry(name.schema.clone()).or_default().insert(name.table.clone(), value)
    }

    /// All that is kept, in the order of the names.
    pub fn values(&self) -> impl Iterator<Item = &T> + Clone {
        self.0.values().flat_map(BTreeMap::values)
    }
}
