//! Applies changes to one table of the expected rows.

use std::fmt::Write;

use anyhow::{Result, bail};
use cdc_sink_kit::compaction::{Action, Step, describe_row, first_missing_column};
use plugin_sdk::{Row, Shape, Value};
use redb::ReadableTable;
use xxhash_rust::xxh3::xxh3_128;

pub struct RowWriter<'w> {
    pub shape: &'w Shape,
    pub rows: redb::Table<'w, &'static str, &'static str>,
    /// Tells equal rows of a keyless table apart.
    pub serial: &'w mut u64,
}

impl RowWriter<'_> {
    pub fn apply(&mut self, step: Step) -> Result<()> {
        let shape = self.shape;
        match step {
            Step::Keyed(actions) => {
                actions.into_iter().try_for_each(|(key, action)| match action {
                    Action::Upsert(row) => self.put(&row),
                    Action::Patch(row) => self.change(&row, row.clone()),
                    Action::Delete(_) => Ok(self.rows.remove(&*key).map(drop)?),
                })
            }
            Step::ChangeKey { before, after } | Step::Replace { before, after: Some(after) } => {
                self.change(&before, after)
            }
            Step::Replace { before, after: None } => self.remove(&before).map(drop),
            Step::Append(rows) => rows.iter().try_for_each(|row| self.put(row)),
            Step::Truncate(scope) => Ok(self
                .rows
                .retain(|_, row| !Row::parse(row).is_ok_and(|row| has_all(&row, &scope, shape)))?),
        }
    }

    pub fn put(&mut self, row: &Row) -> Result<()> {
        let mut name = name_of(self.shape, row)?;
        if self.shape.key.is_empty() {
            *self.serial += 1;
            write!(name, "{}", self.serial)?;
        }
        Ok(self.rows.insert(&*name, &*row.to_json()).map(drop)?)
    }

    /// A column that `after` does not carry keeps its value.
    fn change(&mut self, before: &Row, after: Row) -> Result<()> {
        let (shape, mut after) = (self.shape, after.into_owned());
        let old = match self.remove(before)? {
            // The snapshot may have had it under its new key already.
            None if !shape.key.is_empty() => self.remove(&after)?,
            old => old,
        };
        if let Some(old) = old {
            let mut old = Row::parse(&old)?.into_owned();
            old.retain(|name| shape.exact(name).is_some_and(|column| !column.inferred));
            after.fill_from(&old);
        } else if let Some(absent) = shape.first_absent(&after) {
            bail!("the source has not given {} of {}", absent.name, describe_row(shape, &after));
        }
        self.put(&after)
    }

    fn remove(&mut self, row: &Row) -> Result<Option<String>> {
        let (shape, mut name) = (self.shape, name_of(self.shape, row)?);
        if shape.key.is_empty() {
            // One that lacks a column has another name, and must be sought among all.
            let prefix = if first_missing_column(shape, row).is_some() { "" } else { &name };
            let is_match =
                |json: &str| Row::parse(json).is_ok_and(|stored| has_all(&stored, row, shape));
            let mut found = None;
            for entry in self.rows.range(prefix..)? {
                let (stored, json) = entry?;
                if !stored.value().starts_with(prefix) || is_match(json.value()) {
                    found = stored.value().starts_with(prefix).then(|| stored.value().to_owned());
                    break;
                }
            }
            let Some(found) = found else { return Ok(None) };
            name = found;
        }
        Ok(self.rows.remove(&*name)?.map(|json| json.value().into()))
    }
}

/// The row's name in the store. For a keyless table, what the names of all equal rows begin with.
pub fn name_of(shape: &Shape, row: &Row) -> Result<String> {
    if !shape.key.is_empty() {
        return shape.key_of(row);
    }
    let identifying = shape.columns.iter().filter(|column| !column.volatile);
    let values =
        identifying.filter_map(|column| row.exact(&column.name)).filter(|value| !value.is_null());
    let text = values.map(|value| value.canonical()).collect::<Vec<_>>().join("\n");
    Ok(format!("{:032x}", xxh3_128(text.as_bytes())))
}

fn has_all(row: &Row, values: &Row, shape: &Shape) -> bool {
    let mut identifying =
        values.iter().filter(|(name, _)| shape.exact(name).is_some_and(|column| !column.volatile));
    identifying.all(|(name, value)| {
        let stored = row.exact(name).unwrap_or(&Value::NULL);
        stored.is_null() == value.is_null() && stored.canonical() == value.canonical()
    })
}
