//! A join to a CSV file, which needs no state.

use std::collections::{BTreeMap, HashMap};

use plugin_sdk::{
    Column, Context, Decimal, Moment, Result, Row, RowContext, RowTransform, Setup, Shape,
    TableMap, TableName, Type, Value, bail, ensure,
};
use stored_rows::{JoinColumns, declare, move_into};

use crate::extras::Extras;
use crate::{Config, JoinKind};

/// A line's number, and its fields in the order of the lookup's `file`.
type Record = (u64, Vec<String>);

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

fn read(bytes: &[u8], config: &Config) -> Result<(Shape, Vec<Record>)> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.context("it is not UTF-8; save it as \"CSV UTF-8\"")?;
    let delimiter = config.delimiter.unwrap_or(',');
    ensure!(delimiter.is_ascii(), "`delimiter` must be an ASCII character");
    // The reader would take all that follows for one field.
    let has_open_quote = text.matches('"').count() % 2 == 1;
    ensure!(
        !has_open_quote,
        "a \" has no partner; within a field write \"\", and put the field in quotes"
    );
    let mut options = csv::ReaderBuilder::new();
    options.delimiter(delimiter as u8).trim(csv::Trim::All).flexible(true);
    let mut reader = options.from_reader(text.as_bytes());

    let header = reader.headers()?.clone();
    ensure!(!header.is_empty(), "it is empty; its first line must name the columns");
    let name = TableName::new("", config.with.as_deref().unwrap_or_default());
    let all = header.iter().map(|name| Column::new(name, Type::Text)).collect();
    let (all, mut file) =
        (Shape::new(name.clone(), Vec::new(), all), Shape::new(name, Vec::new(), Vec::new()));
    let mut places = Vec::new();
    for name in config.on.values().chain(config.columns.values()).chain(config.types.keys()) {
        let column = all.column(name).map_err(|error| match header.len() {
            1 => plugin_sdk::anyhow!(
                "{error:#} (if {delimiter:?} does not part its fields, set `delimiter`)"
            ),
            _ => plugin_sdk::anyhow!("{error:#}"),
        })?;
        let found: Vec<usize> = (0..header.len()).filter(|at| header[*at] == column.name).collect();
        ensure!(found.len() == 1, "it has two columns named {}", column.name);
        if file.exact(&column.name).is_none() {
            file.columns.push(column.clone());
            places.extend(found);
        }
    }
    for (name, kind) in &config.types {
        file.set_column(Column::new(name, *kind))?;
    }

    let mut records = Vec::new();
    for record in reader.records() {
        let record = record?;
        let line = line_of(&record, text);
        if record.iter().all(str::is_empty) {
            continue;
        }
        let (own, wanted) = (record.len(), header.len());
        ensure!(own == wanted, "line {line} has {own} fields, and the first has {wanted}");
        records.push((line, places.iter().map(|at| record[*at].to_owned()).collect()));
    }
    Ok((file, records))
}

/// The reader's own count stops where the record before it does, short of any further line ends.
fn line_of(record: &csv::StringRecord, text: &str) -> u64 {
    let Some(position) = record.position() else { return 0 };
    let ends = text.as_bytes().get(position.byte() as usize..).unwrap_or_default().iter();
    let ends = ends.take_while(|own| b"\r\n".contains(own));
    position.line() + ends.filter(|own| **own == b'\n').count() as u64
}

fn value(field: &str, kind: Type) -> Result<Value<'static>> {
    Ok(match kind {
        _ if field.is_empty() => Value::NULL,
        Type::Text => field.into(),
        Type::Integer => Value::from(field.parse::<Decimal>()?).get::<i128>()?.into(),
        _ if kind.is_numeric() => field.parse::<Decimal>()?.into(),
        Type::Boolean => Value::parse(&field.to_lowercase())
            .and_then(|own| own.get::<bool>())
            .ok()
            .with_context(|| format!("{field:?} is not true, false, 1 or 0"))?
            .into(),
        Type::Date | Type::Datetime | Type::Timestamp => {
            let moment: Moment = field.parse()?;
            ensure!(moment.is_real_day(), "{field:?} is no day of the calendar");
            moment.to_value(kind)?
        }
        _ => bail!("a file's field cannot be read as {kind:?}"),
    })
}
