//! The rows that targets would hold after some events, in memory, and how two such sets differ.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use cdc_core::event::Spool;
use indexmap::IndexMap;
use plugin_sdk::{Event, Kind, Op, Row, Shape, TableName, Value};
use serde_json::value::RawValue;

#[derive(Default)]
pub struct Targets(pub BTreeMap<TableName, TargetTable>);

pub struct TargetTable {
    pub shape: Shape,
    /// Each row's JSON and how often it is there, by its key; with no key, by all its values.
    pub rows: IndexMap<String, (String, u64)>,
}

impl Targets {
    pub fn apply(&mut self, events: &Spool) -> Result<()> {
        for piece in events.pieces() {
            for line in piece?.lines() {
                let event = Event::parse(line)?;
                if event.op == Op::Shape {
                    self.reshape(event.shape()?)?;
                    continue;
                }
                let table = self.0.get_mut(&event.table_name()).context("it came before its shape");
                table.and_then(|table| table.apply(&event)).with_context(|| event.describe())?;
            }
        }
        Ok(())
    }

    fn reshape(&mut self, shape: Shape) -> Result<()> {
        let old_name = shape.renamed_from.as_deref().unwrap_or(&shape.name.table);
        let earlier = self.0.remove(&TableName::new(&shape.name.schema, old_name));
        let earlier = earlier.or_else(|| self.0.remove(&shape.name));
        let mut table = TargetTable { shape, rows: IndexMap::new() };
        for (json, count) in earlier.into_iter().flat_map(|table| table.rows.into_values()) {
            let (old, mut row) = (Row::parse(&json)?, Row::new());
            for column in &table.shape.columns {
                let value =
                    old.exact(&column.name).or_else(|| old.exact(column.renamed_from.as_ref()?));
                row.set_exact(&column.name, value.cloned().unwrap_or(Value::NULL));
            }
            (0..count).try_for_each(|_| table.put(&row))?;
        }
        self.0.insert(table.shape.name.clone(), table);
        Ok(())
    }
}

impl TargetTable {
    fn apply(&mut self, event: &Event) -> Result<()> {
        if event.op == Op::Truncate {
            let scope = event.scope()?.unwrap_or_default();
            let is_within = |row: Row| {
                scope
                    .iter()
                    .all(|(name, value)| row.exact(name).is_some_and(|found| same(found, value)))
            };
            self.rows.retain(|_, (json, _)| !Row::parse(json).is_ok_and(is_within));
            return Ok(());
        }
        let unmoved = event.after.as_ref().filter(|_| event.op == Op::Update);
        let old =
            event.before.as_ref().or(unmoved).map(|row| self.take(row)).transpose()?.flatten();
        let Some(mut row) = event.after.clone() else { return Ok(()) };
        let mut old = Row::parse(old.as_deref().unwrap_or("{}"))?;
        old.retain(|name| self.shape.exact(name).is_some_and(|column| !column.inferred));
        row.fill_from(&old);
        self.put(&row)
    }

    fn take(&mut self, row: &Row) -> Result<Option<String>> {
        let key = self.key_of(row)?;
        Ok(match self.rows.get_mut(&key) {
            Some((json, count @ 2..)) => {
                *count -= 1;
                Some(json.clone())
            }
            _ => self.rows.swap_remove(&key).map(|(json, _)| json),
        })
    }

    fn put(&mut self, row: &Row) -> Result<()> {
        let is_keyless = self.shape.key.is_empty();
        let (json, count) = self.rows.entry(self.key_of(row)?).or_default();
        (*json, *count) = (row.to_json(), if is_keyless { *count + 1 } else { 1 });
        Ok(())
    }

    fn key_of(&self, row: &Row) -> Result<String> {
        if !self.shape.key.is_empty() {
            return self.shape.key_of(row);
        }
        let is_telling = |name: &str| self.shape.exact(name).is_some_and(|column| !column.volatile);
        let values = row.iter().filter(|(name, value)| is_telling(name) && !value.is_null());
        let values: BTreeMap<_, _> =
            values.map(|(name, value)| (name, value.canonical())).collect();
        Ok(format!("{values:?}"))
    }
}

/// The columns that differ, each with its two values.
pub fn changed_columns<'r>(
    old: &'r Row,
    new: &'r Row,
) -> Vec<(&'r str, [Option<&'r Value<'r>>; 2])> {
    let added = new.iter().filter(|(name, _)| old.exact(name).is_none());
    let pairs = old.iter().chain(added).map(|(name, _)| (name, [old.exact(name), new.exact(name)]));
    pairs
        .filter(|(_, [old, new])| !old.zip(*new).is_some_and(|(old, new)| same(old, new)))
        .collect()
}

/// Each as in `PRICE: 1 -> 2`.
pub fn differences(old: &Row, new: &Row) -> Vec<String> {
    let shown = |value: Option<&Value>| value.map_or("(none)".into(), Value::to_string);
    let line = |(name, [old, new]): (&str, [Option<&Value>; 2])| {
        format!("{}: {} -> {}", name.escape_debug(), shown(old), shown(new))
    };
    changed_columns(old, new).into_iter().map(line).collect()
}

/// Numbers are compared by value, and never through a float.
fn same(one: &Value, other: &Value) -> bool {
    let items = |value: &Value| value.to_serde::<Vec<Box<RawValue>>>();
    if one.kind() != Kind::Nested || other.kind() != Kind::Nested {
        return one.kind() == other.kind() && one.canonical() == other.canonical();
    }
    if let (Ok(one), Ok(other)) = (items(one), items(other)) {
        let [one, other] =
            [&one, &other].map(|all| all.iter().filter_map(|item| Value::parse(item.get()).ok()));
        return one.clone().count() == other.clone().count()
            && one.zip(other).all(|(a, b)| same(&a, &b));
    }
    let rows = Row::parse(one.json()).ok().zip(Row::parse(other.json()).ok());
    rows.is_some_and(|(one, other)| changed_columns(&one, &other).is_empty())
}
