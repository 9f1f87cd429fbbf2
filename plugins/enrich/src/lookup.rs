//! Joins rows to the records of a CSV file, which needs no state.

use std::collections::{BTreeMap, HashMap};

use plugin_sdk::{
    Context, Result, Row, RowContext, RowTransform, Setup, Shape, TableMap, Value, bail,
};
use stored_rows::{JoinColumns, add_column, move_into};

use crate::extras::Extras;
use crate::file::CsvFile;
use crate::{Config, JoinKind};

pub struct FileLookup {
    config: Config,
    extras: Extras,
    file: CsvFile,
    tables: TableMap<FileIndex>,
}

/// The file's records, indexed for the join columns of one table.
struct FileIndex {
    on: JoinColumns,
    /// By join key, a record's line and the values of `columns`.
    rows: HashMap<Vec<u8>, (u64, Vec<Value<'static>>)>,
}

impl RowTransform for FileLookup {
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self> {
        let with = config.with.as_deref().unwrap_or_default();
        let file = CsvFile::read(setup.file(with)?, &config)
            .with_context(|| format!("the file `{with}`"))?;
        let extras = Extras::new(&config.set, &BTreeMap::new())?;
        Ok(Self { config, extras, file, tables: TableMap::default() })
    }

    fn shape(&mut self, shape: &mut Shape) -> Result<()> {
        let on = JoinColumns::of(shape, self.config.on.keys())?;
        let index =
            self.index(on).with_context(|| format!("the file `{}`", self.file.shape.name))?;
        self.tables.insert(&shape.name, index);
        for (name, from) in &self.config.columns {
            add_column(shape, self.file.shape.column(from)?.copy_as(name))?;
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
        for (position, name) in self.config.columns.keys().enumerate() {
            row.set_exact(name, found.map_or(Value::NULL, |(_, values)| values[position].clone()));
        }
        self.extras.add_constants_to(&mut row);
        Ok(Some(row))
    }
}

impl FileLookup {
    /// A field of `on` is read as the type of the column that it is compared with, so `007` finds the number 7.
    fn index(&self, on: JoinColumns) -> Result<FileIndex> {
        let (Self { file, config, .. }, columns) = (self, &self.file.shape.columns);
        let position = |name: &String| {
            let column = file.shape.column(name)?;
            Result::<_>::Ok(columns.iter().take_while(|other| *other != column).count())
        };
        let (mut keys, mut copied) = (Vec::new(), Vec::new());
        for (name, column) in config.on.values().zip(&on.columns) {
            file.check_keys(position(name)?)?;
            keys.push(file.values(position(name)?, column.kind, config)?);
        }
        for name in config.columns.values() {
            copied.push(
                file.values(position(name)?, columns[position(name)?].kind, config)?.into_iter(),
            );
        }
        let mut rows = HashMap::new();
        for (index, (line, _)) in file.records.iter().enumerate() {
            let mut key = Row::new();
            for (values, column) in keys.iter().zip(&on.columns) {
                key.set_exact(&column.name, values[index].borrowed());
            }
            let values = copied.iter_mut().filter_map(Iterator::next).collect();
            let Some(key) = on.key(0, &key)? else { continue };
            if let Some((earlier, _)) = rows.insert(key, (*line, values)) {
                bail!("lines {earlier} and {line} have the same key, and a row may join only one");
            }
        }
        Ok(FileIndex { on, rows })
    }
}
