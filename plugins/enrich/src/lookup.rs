//! A join to a CSV file, which needs no state.

use std::collections::{BTreeMap, HashMap};

use plugin_sdk::{
    Column, Context, Result, Row, RowContext, RowTransform, Setup, Shape, TableMap, Value, bail,
};
use stored_rows::{JoinColumns, declare, move_into};

use crate::extras::Extras;
use crate::file::{Record, read, value};
use crate::{Config, JoinKind};

pub struct Lookup {
    config: Config,
    extras: Extras,
    /// The file as a table, of the columns that the config names.
    file: Shape,
    records: Vec<Record>,
    tables: TableMap<Index>,
}

/// The file, as one table's values find it.
struct Index {
    on: JoinColumns,
    /// By join key, a record's line and the values of `columns`.
    rows: HashMap<Vec<u8>, (u64, Vec<Value<'static>>)>,
}

impl RowTransform for Lookup {
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self> {
        let with = config.with.as_deref().unwrap_or_default();
        let (file, records) =
            read(setup.file(with)?, &config).with_context(|| format!("the file `{with}`"))?;
        let extras = Extras::new(&config.set, &BTreeMap::new())?;
        Ok(Self { config, extras, file, records, tables: TableMap::default() })
    }

    fn shape(&mut self, shape: &mut Shape) -> Result<()> {
        let on = JoinColumns::of(Some(shape), self.config.on.keys())?;
        let index = self.index(on).with_context(|| format!("the file `{}`", self.file.name))?;
        self.tables.insert(&shape.name, index);
        for (name, from) in &self.config.columns {
            declare(shape, self.file.column(from)?.copy_as(name))?;
        }
        move_into(shape, self.config.into.as_deref());
        self.extras.declare_constants(shape)
    }

    fn row<'a>(&mut self, mut row: Row<'a>, context: &RowContext) -> Result<Option<Row<'a>>> {
        let name = &context.table().name;
        let index = self.tables.get(&name.schema, &name.table).context("unknown table")?;
        let found = index.on.key(0, &row)?.and_then(|key| index.rows.get(&key));
        if found.is_none() && self.config.join == Some(JoinKind::Inner) {
            return Ok(None);
        }
        for (place, name) in self.config.columns.keys().enumerate() {
            row.set_exact(name, found.map_or(Value::NULL, |(_, values)| values[place].clone()));
        }
        self.extras.add_constants_to(&mut row);
        Ok(Some(row))
    }
}

impl Lookup {
    /// A field of `on` is read as the type of the column that it meets, so `007` finds the number 7.
    fn index(&self, on: JoinColumns) -> Result<Index> {
        let place = |name: &String| {
            let column = self.file.column(name)?;
            Ok((self.file.columns.iter().take_while(|own| *own != column).count(), column))
        };
        let sought: Vec<(usize, &Column)> =
            self.config.on.values().map(place).collect::<Result<_>>()?;
        let copied: Vec<(usize, &Column)> =
            self.config.columns.values().map(place).collect::<Result<_>>()?;
        let mut rows = HashMap::new();
        for (line, fields) in &self.records {
            let read = |(place, column): &(usize, &Column), kind| {
                value(&fields[*place], kind)
                    .with_context(|| format!("line {line}, column {}", column.name))
            };
            let mut key = Row::new();
            for (field, column) in sought.iter().zip(&on.0) {
                key.set_exact(&column.name, read(field, column.kind)?);
            }
            let Some(key) = on.key(0, &key)? else { continue };
            let values =
                copied.iter().map(|field| read(field, field.1.kind)).collect::<Result<_>>()?;
            if let Some((earlier, _)) = rows.insert(key, (*line, values)) {
                bail!("lines {earlier} and {line} have the same key, and a row may join only one");
            }
        }
        Ok(Index { on, rows })
    }
}
