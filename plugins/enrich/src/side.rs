//! The stored rows of one side of a join, which outlive changes to their table's columns.

use plugin_sdk::{Context, Result, Row, Shape, State, Value, bail, ensure};
use serde::{Deserialize, Serialize};

pub struct Side {
    /// The first byte of this side's keys in the state.
    tag: u8,
    pub shape: Shape,
    history: History,
}

/// A row is stored with the number of migrations that it has had, and gets the rest when it is
/// read, so that DDL rewrites nothing.
#[derive(Default, Serialize, Deserialize)]
struct History {
    key: Vec<String>,
    columns: Vec<String>,
    migrations: Vec<Migration>,
}

#[derive(Default, Serialize, Deserialize)]
struct Migration {
    dropped: Vec<String>,
    renamed: Vec<(String, String)>,
    /// New columns that are NULL in older rows. Those with a default stay absent: it is not known.
    added: Vec<String>,
}

impl Side {
    pub fn open(tag: u8, shape: Shape, state: &mut State) -> Result<Self> {
        let columns: Vec<String> = shape.column_names().map(str::to_owned).collect();
        let stored = state.get(&[b'H', tag]).map(|json| serde_json::from_slice(&json));
        let mut history: History = stored.transpose()?.unwrap_or_default();
        let mut reused = shape.columns.iter().filter(|column| column.stale);
        if let Some(column) = reused.find(|column| history.columns.contains(&column.name)) {
            bail!(
                "{} of {} is now another column, so the join's stored rows no longer fit; start \
                 the pipeline over, from a snapshot",
                column.name,
                shape.name
            );
        }
        if !history.columns.is_empty() && history.columns != columns {
            let migration = Migration::between(&history.columns, &shape);
            for name in &mut history.key {
                migration.rename(name);
            }
            history.migrations.push(migration);
        }
        ensure!(
            history.key.is_empty() || history.key == shape.key,
            "the key of {} has changed, so the join's stored rows no longer fit; start the \
             pipeline over, from a snapshot",
            shape.name
        );
        (history.key, history.columns) = (shape.key.clone(), columns);
        state.put([b'H', tag], serde_json::to_vec(&history)?);
        Ok(Self { tag, shape, history })
    }

    pub fn prefix(&self) -> [u8; 1] {
        [self.tag]
    }

    /// Where `row` is stored.
    pub fn state_key(&self, row: &Row) -> Result<Vec<u8>> {
        let mut key = vec![self.tag];
        for name in &self.shape.key {
            push_part(&mut key, &row.require(name)?.canonical());
        }
        Ok(key)
    }

    pub fn encode(&self, row: &Row) -> String {
        let mut stored = self.history.migrations.len().to_string();
        row.write(&mut stored);
        stored
    }

    pub fn decode<'a>(&self, stored: &'a [u8]) -> Result<Row<'a>> {
        let stored = str::from_utf8(stored)?;
        let (had, json) = stored.split_at(stored.find('{').context("a stored row is damaged")?);
        let mut row = Row::parse(json)?;
        for migration in self.history.migrations.iter().skip(had.parse()?) {
            migration.apply(&mut row);
        }
        Ok(row)
    }

    pub fn decode_any<'a>(&self, stored: &'a Option<Vec<u8>>) -> Result<Option<Row<'a>>> {
        stored.as_deref().map(|stored| self.decode(stored)).transpose()
    }
}

/// Appends one part of a key. No UTF-8 holds the byte that ends it.
pub fn push_part(key: &mut Vec<u8>, part: &str) {
    key.extend_from_slice(part.as_bytes());
    key.push(0xFF);
}

impl Migration {
    fn between(old: &[String], shape: &Shape) -> Self {
        let mut migration = Self::default();
        for column in shape.columns.iter().filter(|column| !old.contains(&column.name)) {
            match column.renamed_from.as_ref().filter(|name| old.contains(name)) {
                Some(name) => migration.renamed.push((name.clone(), column.name.clone())),
                None if column.backfilled => {}
                None => migration.added.push(column.name.clone()),
            }
        }
        let renamed = |name: &String| migration.renamed.iter().any(|(from, _)| from == name);
        let gone = old.iter().filter(|name| shape.exact(name).is_none() && !renamed(name));
        migration.dropped = gone.cloned().collect();
        migration
    }

    fn rename(&self, name: &mut String) {
        if let Some((_, to)) = self.renamed.iter().find(|(from, _)| from == name) {
            name.clone_from(to);
        }
    }

    fn apply(&self, row: &mut Row) {
        row.retain(|name| {
            let keep = !self.dropped.iter().any(|dropped| dropped == name);
            self.rename(name.to_mut());
            keep
        });
        for name in &self.added {
            if row.exact(name).is_none() {
                row.set_exact(name, Value::NULL);
            }
        }
    }
}
