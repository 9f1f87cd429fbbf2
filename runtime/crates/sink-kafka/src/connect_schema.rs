//! Builds the Kafka Connect schemas that describe keys and values as events encode them.

use plugin_sdk::{Column, Kind, Row, Shape, Type};
use serde_json::{Value as Json, json};

/// The digits that always fit in 64 bits.
const LONG_DIGITS: u32 = 18;

/// The output must never change, because a key's bytes decide its partition. `names` are the column
/// names in message keys.
pub fn for_key(topic: &str, shape: &Shape, names: &[String]) -> String {
    let columns = shape.key.iter().filter_map(|name| shape.exact(name)).zip(names);
    let fields: Vec<Json> =
        columns.map(|(column, name)| field(&column.copy_as(name), false)).collect();
    json!({"type": "struct", "fields": fields, "optional": false, "name": format!("{topic}.Key")})
        .to_string()
}

/// `source` is a sample that gives the members of the envelope's `source`.
pub fn for_envelope(topic: &str, shape: &Shape, source: &Row) -> String {
    let columns =
        shape.columns.iter().map(|column| field(column, !shape.key.contains(&column.name)));
    let (columns, name): (Vec<Json>, _) = (columns.collect(), format!("{topic}.Value"));
    let image = |field| json!({"type": "struct", "fields": columns, "optional": true, "name": name, "field": field});
    let member =
        |(name, kind)| json!({"type": connect_type(kind), "optional": true, "field": name});
    let members: Vec<Json> =
        source.iter().map(|(name, value)| (name, value.kind())).map(member).collect();
    let fields = [
        image("before"),
        image("after"),
        json!({"type": "struct", "fields": members, "optional": true, "name": "cdc_run.Source", "field": "source"}),
        json!({"type": "string", "optional": false, "field": "op"}),
        member(("ts_ms", Kind::Number)),
    ];
    json!({"type": "struct", "fields": fields, "optional": false, "name": format!("{topic}.Envelope")}).to_string()
}

fn connect_type(kind: Kind) -> &'static str {
    match kind {
        Kind::Number => "int64",
        Kind::Boolean => "boolean",
        _ => "string",
    }
}

fn field(column: &Column, optional: bool) -> Json {
    let decimal = |scale: u32| {
        let parameters = json!({"scale": scale.to_string()});
        json!({"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "version": 1, "parameters": parameters})
    };
    let named = |name| json!({"type": "string", "name": name, "version": 1});
    let mut field = match column.kind {
        Type::Boolean => json!({"type": "boolean"}),
        Type::Integer if column.precision.is_none_or(|digits| digits <= LONG_DIGITS) => {
            json!({"type": "int64"})
        }
        Type::Integer | Type::Decimal => decimal(column.scale.unwrap_or(0)),
        Type::Float => json!({"type": "float"}),
        Type::Double => json!({"type": "double"}),
        Type::Bytes => json!({"type": "bytes"}),
        Type::Timestamp => named("io.debezium.time.ZonedTimestamp"),
        Type::Interval => named("io.debezium.time.Interval"),
        Type::Json => named("io.debezium.data.Json"),
        _ => json!({"type": "string"}),
    };
    (field["optional"], field["field"]) = (optional.into(), column.name.as_str().into());
    field
}
