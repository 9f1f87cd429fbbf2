//! Several tables that end up under one name.

use std::collections::BTreeMap;

use plugin_sdk::{Column, Event, Result, Row, Shape, TableName, Type, Value, bail, ensure};

use crate::Config;

/// Room for a schema, a dot and a table.
const ORIGIN_LENGTH: u32 = 257;

pub struct Merger {
    origin: Option<String>,
    keys_disjoint: bool,
    /// The schema of merged tables, where the config names none.
    schema: Option<String>,
    /// Each input's shape, once renamed.
    shards: BTreeMap<TableName, Shape>,
    /// Each output's united shape.
    united: BTreeMap<TableName, Shape>,
}

impl Merger {
    pub fn new(config: &Config, tables: &[Shape]) -> Result<Self> {
        let Config { origin, keys_disjoint, .. } = config;
        ensure!(origin.is_none() || !keys_disjoint, "give `origin` or `keys_disjoint`, not both");
        let first = tables.first().map(|shape| &shape.name.schema);
        let common = first.filter(|first| tables.iter().all(|shape| shape.name.schema == **first));
        let schema = (config.schema.is_none() && (origin.is_some() || *keys_disjoint))
            .then(|| common.map_or("merged", String::as_str).to_owned());
        let (shards, united) = Default::default();
        Ok(Self { origin: origin.clone(), keys_disjoint: *keys_disjoint, schema, shards, united })
    }

    pub fn shape(&mut self, input: &TableName, shape: &mut Shape) -> Result<()> {
        if let Some(schema) = &self.schema {
            shape.name.schema.clone_from(schema);
        }
        shape.rekeyed = self.keys_disjoint;
        if let Some(origin) = &self.origin {
            ensure!(
                shape.renamed_from.is_none(),
                "a table was renamed to {input}, and its earlier rows have the old name in \
                 {origin}; start the pipeline over, from a snapshot"
            );
            ensure!(shape.find(origin)?.is_none(), "{input} already has a column {origin}");
            let mut column = Column::new(origin, Type::Text);
            (column.length, column.nullable) = (Some(ORIGIN_LENGTH), false);
            shape.columns.push(column);
            if !shape.key.is_empty() {
                shape.key.insert(0, origin.clone());
            }
        }
        self.shards.insert(input.clone(), shape.clone());
        let others =
            self.shards.iter().filter(|(name, other)| *name != input && other.name == shape.name);
        let others: Vec<_> = others.collect();
        let Some((other, _)) = others.first() else { return Ok(()) };
        ensure!(
            self.origin.is_some() || self.keys_disjoint,
            "{other} and {input} would both become {}. To merge them, add `origin = \"SHARD\"`, or \
             `keys_disjoint = true` if no key is in both",
            shape.name
        );
        let refilled = |column: &&Column| column.backfilled || column.renamed_from.is_some();
        if let Some(Column { name, .. }) = shape.columns.iter().find(refilled) {
            bail!(
                "DDL has renamed or filled {name} in {input}, whose earlier rows are merged with \
                 others' in {}; start the pipeline over, from a snapshot",
                shape.name
            );
        }
        for (other, other_shape) in others {
            ensure!(other_shape.key == shape.key, "{other} and {input} have different keys");
            unite(shape, other_shape)?;
        }
        // Keep the order that the columns first had, whichever shard speaks.
        if let Some(earlier) = self.united.get(&shape.name) {
            let place = |name: &str| earlier.column_names().position(|own| own == name);
            shape.columns.sort_by_key(|column| place(&column.name).unwrap_or(usize::MAX));
        }
        self.united.insert(shape.name.clone(), shape.clone());
        Ok(())
    }

    pub fn row(&self, input: &TableName, row: &mut Row) {
        if let Some(origin) = &self.origin {
            row.set_exact(origin, input.to_string());
        }
        if !self.united.is_empty()
            && let Some(own) = self.shards.get(input)
            && let Some(united) = self.united.get(&own.name)
            && united.columns.len() > own.columns.len()
        {
            for foreign in united.column_names().filter(|name| own.exact(name).is_none()) {
                row.set_exact(foreign, Value::NULL);
            }
        }
    }

    pub fn truncate(&self, input: &TableName, event: &mut Event) -> Result<()> {
        ensure!(
            !self.keys_disjoint,
            "{input} was truncated, and under `keys_disjoint` its rows cannot be told from the \
             other tables'. Merge with `origin` instead, and load the target anew"
        );
        if let Some(origin) = &self.origin {
            let mut scope = event.scope()?.unwrap_or_default().into_owned();
            scope.set_exact(origin, input.to_string());
            event.set_scope(&scope);
        }
        Ok(())
    }
}

/// Makes `shape` wide enough for the rows of `other` too.
fn unite(shape: &mut Shape, other: &Shape) -> Result<()> {
    for column in &mut shape.columns {
        match other.exact(&column.name) {
            Some(theirs) => widen(column, theirs)?,
            None => column.nullable = true,
        }
    }
    for theirs in &other.columns {
        if shape.exact(&theirs.name).is_none() {
            shape.columns.push(theirs.copy_as(&theirs.name));
        }
    }
    Ok(())
}

fn widen(column: &mut Column, other: &Column) -> Result<()> {
    let wider = |a: Option<u32>, b: Option<u32>| Some(a?.max(b?));
    let whole_digits = |c: &Column| Some(c.precision?.saturating_sub(c.scale.unwrap_or(0)));
    match (column.kind, other.kind) {
        (Type::Decimal, Type::Decimal | Type::Integer) | (Type::Integer, Type::Decimal) => {
            let scale = column.scale.unwrap_or(0).max(other.scale.unwrap_or(0));
            let whole = wider(whole_digits(column), whole_digits(other));
            column.kind = Type::Decimal;
            (column.precision, column.scale) = whole.map(|whole| (whole + scale, scale)).unzip();
        }
        (a, b) if a == b => column.precision = wider(column.precision, other.precision),
        (a, b) => bail!("column {} is {a:?} in one table and {b:?} in another", column.name),
    }
    column.length = wider(column.length, other.length);
    column.nullable |= other.nullable;
    Ok(())
}
