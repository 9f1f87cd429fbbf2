//! The pipeline file's JSON Schema, for editors. It is made from the types that read the file.

use anyhow::Result;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema};
use serde_json::{Map, Value, json};

use super::Top;
use crate::monitor::Http;
use crate::{plugin, sink, source};

/// The keys of a table in the file, which several types may read between them.
#[derive(Default)]
pub struct Outline {
    properties: Map<String, Value>,
    required: Vec<Value>,
}

impl Outline {
    /// One of several kinds of section.
    pub fn of_type(name: &str) -> Self {
        Self { required: vec!["type".into()], ..Self::default() }
            .key("type", json!({"const": name}))
            .tables()
    }

    pub fn with<T: JsonSchema>(mut self) -> Self {
        let settings = SchemaSettings::draft07().with(|own| own.inline_subschemas = true);
        let schema: Schema = settings.into_generator().into_root_schema_for::<T>();
        self.properties.extend(
            schema.get("properties").and_then(Value::as_object).cloned().unwrap_or_default(),
        );
        self.required
            .extend(schema.get("required").and_then(Value::as_array).cloned().unwrap_or_default());
        self
    }

    pub fn key(mut self, name: &str, schema: Value) -> Self {
        self.properties.insert(name.into(), schema);
        self
    }

    pub fn tables(self) -> Self {
        let description = "Patterns such as `orders`, `erp.*` or `!erp.tmp_*`.";
        self.key("tables", json!({"description": description, "type": "array", "items": {"type": "string"}, "minItems": 1}))
    }

    fn into_json(self) -> Value {
        json!({"type": "object", "properties": self.properties, "required": self.required, "additionalProperties": false})
    }
}

pub fn schema() -> Result<String> {
    let one_of = |kinds: Vec<Outline>| json!({"oneOf": kinds.into_iter().map(Outline::into_json).collect::<Vec<_>>()});
    let file = Outline { required: vec!["source".into()], ..Outline::default() }
        .with::<Top>()
        .key("source", one_of(source::outlines()))
        .key("transform", json!({"type": "array", "items": plugin::outline().into_json()}))
        .key("sink", json!({"type": "array", "items": one_of(sink::outlines())}))
        .key("http", Outline::default().with::<Http>().into_json());
    let mut schema = file.into_json();
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = "A cdc-run pipeline".into();
    Ok(serde_json::to_string_pretty(&schema)? + "\n")
}
