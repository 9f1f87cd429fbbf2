//! Adds the columns that need no other table: constants, and fields of the event's source.

use std::collections::BTreeMap;

use plugin_sdk::names::suggest;
use plugin_sdk::{
    Column, Context, Event, Kind, Moment, Op, RESYNC, Result, Row, Shape, Type, Value, ensure,
};
use serde_json::value::RawValue;
use stored_rows::add_column;

const SOURCE_FIELDS: [&str; 14] = [
    "commit_scn",
    "commit_time",
    "connector",
    "db",
    "file",
    "gtid",
    "name",
    "pos",
    "schema",
    "scn",
    "snapshot",
    "table",
    "ts_ms",
    "txId",
];

/// The fields that have the same value in all of a row's events.
const STABLE_FIELDS: [&str; 5] = ["connector", "db", "name", "schema", "table"];

/// The columns of the config's `set` and `from_source`.
#[derive(Clone)]
pub struct Extras {
    constants: Vec<(String, Value<'static>)>,
    source_fields: Vec<(String, String)>,
}

impl Extras {
    pub fn new(
        set: &BTreeMap<String, Box<RawValue>>,
        from_source: &BTreeMap<String, String>,
    ) -> Result<Self> {
        for field in from_source.values() {
            let known = SOURCE_FIELDS.contains(&field.as_str());
            ensure!(known, "`from_source` has no field `{field}`{}", suggest(field, SOURCE_FIELDS));
        }
        let constants = set
            .iter()
            .map(|(name, json)| Ok((name.clone(), Value::parse(json.get())?.into_owned())));
        Ok(Self {
            constants: constants.collect::<Result<_>>()?,
            source_fields: from_source.clone().into_iter().collect(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.constants.is_empty() && self.source_fields.is_empty()
    }

    pub fn add_source_fields(&self, event: &mut Event) -> Result<()> {
        for (name, field) in &self.source_fields {
            if event.op == Op::Shape {
                let mut column = Column::new(name, source_field_type(field));
                column.volatile = !STABLE_FIELDS.contains(&field.as_str());
                let mut shape = event.shape()?;
                ensure!(
                    field != "table" || shape.renamed_from.is_none(),
                    "a table was renamed to {}, and its earlier rows have the old name in {name}; \
                     {RESYNC}",
                    shape.name
                );
                add_column(&mut shape, column)?;
                event.set_shape(&shape)?;
                continue;
            }
            let source = event.source()?;
            let value = match field.as_str() {
                "commit_time" => {
                    let millis = source.exact("ts_ms").map_or(Ok(None), Value::get)?;
                    millis.map(Moment::from_unix_millis).transpose().context("ts_ms")?.into()
                }
                _ => source.exact(field).map_or(Value::NULL, |value| value.clone().into_owned()),
            };
            for image in [&mut event.before, &mut event.after].into_iter().flatten() {
                image.set_exact(name, value.clone());
            }
        }
        Ok(())
    }

    pub fn declare_constants(&self, shape: &mut Shape) -> Result<()> {
        for (name, value) in &self.constants {
            let whole = value.kind() == Kind::Number && value.json().parse::<i64>().is_ok();
            let kind = if whole { Type::Integer } else { Type::of(value).unwrap_or(Type::Text) };
            add_column(shape, Column::new(name, kind))?;
        }
        Ok(())
    }

    pub fn add_constants(&self, event: &mut Event) {
        for image in [&mut event.before, &mut event.after].into_iter().flatten() {
            self.add_constants_to(image);
        }
    }

    pub fn add_constants_to(&self, row: &mut Row) {
        for (name, value) in &self.constants {
            row.set_exact(name, value.clone());
        }
    }
}

fn source_field_type(field: &str) -> Type {
    match field {
        "ts_ms" | "pos" => Type::Integer,
        "commit_time" => Type::Timestamp,
        _ => Type::Text,
    }
}
