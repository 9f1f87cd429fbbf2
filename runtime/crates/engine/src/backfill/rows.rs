//! Applies changes to one table of the expected rows.

use std::fmt::Write;
use std::ops::ControlFlow;

use anyhow::{Result, bail};
use cdc_sink_kit::compaction::{Action, Step, describe_row, first_missing_column};
use cdc_store::MapWriter;
use plugin_sdk::{Row, Shape, Value};
use xxhash_rust::xxh3::xxh3_128;

pub struct RowWriter<'w, 'm> {
    pub shape: &'w Shape,
    pub rows: &'w mut MapWriter<'m>,
    /// Tells equal rows of a keyless table apart.
    pub serial: &'w mut u64,
}

impl RowWriter<'_, '_> {
    pub fn apply(&mut self, step: Step) -> Result<()> {
        let shape = self.shape;
        match step {
            Step::Keyed(actions) => {
                actions.into_iter().try_for_each(|(key, action)| match action {
                    Action::Upsert(row) => self.put(&row),
                    Action::Patch(row) => self.change(&row, row.clone()),
                    Action::Delete(_) => self.rows.set(key.as_bytes(), None),
                })
            }
            Step::ChangeKey { before, after } | Step::Replace { before, after: Some(after) } => {
                self.change(&before, after)
            }
            Step::Replace { before, after: None } => self.remove(&before).map(drop),
            Step::Append(rows) => rows.iter().try_for_each(|row| self.put(row)),
            Step::Truncate(scope) => self.rows.retain(|_, row| !has_all(row, &scope, shape)),
        }
    }

    pub fn put(&mut self, row: &Row) -> Result<()> {
        let mut name = name_of(self.shape, row)?;
        if self.shape.key.is_empty() {
            *self.serial += 1;
            write!(name, "{}", self.serial)?;
        }
        self.rows.set(name.as_bytes(), Some(row.to_json().as_bytes()))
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
        let (shape, mut name) = (self.shape, name_of(self.shape, row)?.into_bytes());
        if shape.key.is_empty() {
            // One that lacks a column has another name, and must be sought among all.
            let prefix = if first_missing_column(shape, row).is_some() { &[] } else { &name[..] };
            let mut found = None;
            self.rows.scan(prefix, |stored, json| {
                let is_candidate = stored.starts_with(prefix);
                if is_candidate && !has_all(json, row, shape) {
                    return Ok(ControlFlow::Continue(()));
                }
                found = is_candidate.then(|| stored.to_vec());
                Ok(ControlFlow::Break(()))
            })?;
            let Some(found) = found else { return Ok(None) };
            name = found;
        }
        let Some(old) = self.rows.get(&name)? else { return Ok(None) };
        self.rows.set(&name, None)?;
        Ok(Some(String::from_utf8(old)?))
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

fn has_all(json: &[u8], values: &Row, shape: &Shape) -> bool {
    let Ok(Ok(row)) = str::from_utf8(json).map(Row::parse) else { return false };
    let mut identifying =
        values.iter().filter(|(name, _)| shape.exact(name).is_some_and(|column| !column.volatile));
    identifying.all(|(name, value)| {
        let stored = row.exact(name).unwrap_or(&Value::NULL);
        stored.is_null() == value.is_null() && stored.canonical() == value.canonical()
    })
}
