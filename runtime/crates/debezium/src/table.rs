//! Tracks a table's shape as its messages reveal it, and decodes its rows.

use anyhow::{Context, Result, bail, ensure};
use plugin_sdk::compact::same;
use plugin_sdk::{Column, Event, Kind, Row, Shape, Type, Value};

use crate::encoding::Encoding;

/// What Debezium writes for a value that the log lacks: as text, as bytes in base64 and in hex, and
/// for PostgreSQL's arrays and hstore. The first is the shortest.
const UNAVAILABLE: [&str; 9] = [
    r#""__debezium_unavailable_value""#,
    r#""X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==""#,
    r#""5f5f646562657a69756d5f756e617661696c61626c655f76616c7565""#,
    r#"["__debezium_unavailable_value"]"#,
    r#"["X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ=="]"#,
    r#"["b68a35a7-17ad-35b3-af2a-ae46edb4545a"]"#,
    "[95,95,100,101,98,101,122,105,117,109,95,117,110,97,118,97,105,108,97,98,108,101,95,118,97,108,117,101]",
    r#"{"__debezium_unavailable_value":"__debezium_unavailable_value"}"#,
    r#""{\"__debezium_unavailable_value\":\"__debezium_unavailable_value\"}""#,
];

pub struct TableState {
    pub shape: Shape,
    pub type_source: TypeSource,
    /// `,"schema":…,"table":…,"key":[…]`
    pub routing_json: String,
    pub key_json: String,
    /// The JSON of its first change's `source.db`.
    pub database: Option<String>,
}

/// Where the columns' types come from.
pub enum TypeSource {
    /// Each column's first value that is not NULL.
    Values,
    ShapeEvent,
    /// A Kafka Connect schema's text, and each column's encoding.
    ConnectSchema(String, Vec<Encoding>),
}

impl TableState {
    pub fn new(shape: Shape, type_source: TypeSource) -> Result<Self> {
        Event::of_shape(&shape)?;
        let key_json = serde_json::to_string(&shape.key)?;
        let [schema, table] =
            [&shape.name.schema, &shape.name.table].map(|part| Value::from(&**part));
        let routing_json =
            format!(r#","schema":{},"table":{},"key":{key_json}"#, schema.json(), table.json());
        Ok(Self { shape, type_source, routing_json, key_json, database: None })
    }

    /// Converts the row's values to the form that events have. Returns whether the table's shape
    /// changed. `preview_shape` may give the types of columns that have been NULL so far.
    pub fn decode_row(&mut self, row: &mut Row, preview_shape: Option<&Shape>) -> Result<bool> {
        self.shape.check_width(row.len())?;
        let (mut replaced, mut is_altered) = (Vec::new(), false);
        for (position, (name, value)) in row.iter().enumerate() {
            let columns = &mut self.shape.columns;
            let index = Some(position)
                .filter(|index| columns.get(*index).is_some_and(|column| same(&column.name, name)))
                .or_else(|| columns.iter().position(|column| column.name == name));
            let is_unavailable =
                value.json().len() >= UNAVAILABLE[0].len() && UNAVAILABLE.contains(&value.json());
            if is_unavailable {
                replaced.push((name.to_owned(), None));
            }
            let value = if is_unavailable { &Value::NULL } else { value };
            match (index, &self.type_source) {
                (Some(index), TypeSource::ConnectSchema(_, encodings)) => {
                    let decoded = encodings[index].decode(value);
                    let decoded = decoded.with_context(|| {
                        format!(
                            "column {name} is {value}, which events cannot hold; fix it in the file"
                        )
                    })?;
                    replaced.extend(decoded.map(|decoded| (name.to_owned(), Some(decoded))));
                }
                (None, TypeSource::ConnectSchema(..)) => bail!("its schema has no column {name}"),
                (None, _) => {
                    columns.push(infer_column(name, value, preview_shape));
                    is_altered = true;
                }
                (Some(_), _) if value.is_null() => {}
                (Some(index), _) if columns[index].untyped => {
                    (columns[index], is_altered) = (infer_column(name, value, None), true);
                }
                (Some(index), TypeSource::Values) => check_kind(&columns[index], value)?,
                (Some(_), TypeSource::ShapeEvent) => {}
            }
        }
        for (name, value) in replaced {
            match value {
                Some(value) => row.set_exact(&name, value),
                None => row.retain(|column| *column != name),
            }
        }
        self.shape.check_width(self.shape.columns.len())?;
        for name in &self.shape.key {
            let is_given = row.exact(name).is_some_and(|value| !value.is_null());
            ensure!(is_given, "the row has no value for the key column {name}");
        }
        Ok(is_altered)
    }

    /// Two databases may each have a schema and a table of the same names.
    pub fn check_database(&mut self, database: &str) -> Result<()> {
        let first = self.database.get_or_insert_with(|| database.into());
        ensure!(
            first == database,
            "it is in both the databases {first} and {database}; give each a file of its own"
        );
        Ok(())
    }

    /// Cuts an old image down to its key, which is the only reliable part of it.
    pub fn keep_key(&self, row: &mut Row) -> Result<()> {
        let key = &self.shape.key;
        ensure!(
            !key.is_empty(),
            "the event does not say all that its row was, so the source needs `keys` for the table. \
             Or, if that has REPLICA IDENTITY FULL, set replica_identity = \"full\""
        );
        row.retain(|name| key.iter().any(|column| column == name));
        Ok(())
    }
}

/// Infers a column's type from its value, or from `preview_shape` if the value is NULL.
pub fn infer_column(name: &str, value: &Value, preview_shape: Option<&Shape>) -> Column {
    let known = preview_shape.and_then(|shape| shape.exact(name)).filter(|column| !column.untyped);
    let kind = Type::of(value).or(known.map(|column| column.kind));
    let mut column = Column::new(name, kind.unwrap_or(Type::Text));
    column.untyped = kind.is_none();
    column
}

fn check_kind(column: &Column, value: &Value) -> Result<()> {
    let is_float = || value.kind() == Kind::String && value.get::<f64>().is_ok();
    ensure!(
        Type::of(value) == Some(column.kind) || (column.kind == Type::Decimal && is_float()),
        "column {} is {value}, and its earlier values are of another kind. Dump the events with \
         their schemas, or cut the file where the column's type changes",
        column.name
    );
    Ok(())
}
