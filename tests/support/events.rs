//! Builds change events in Debezium's format, and pipelines that read them from a file.

use std::fs;

use serde_json::{Value, json};

use super::Job;

pub fn change(table: &str, before: Value, after: Value) -> Value {
    let op = match (&before, &after) {
        (Value::Null, _) => "c",
        (_, Value::Null) => "d",
        _ => "u",
    };
    json!({"before": before, "after": after, "source": {"db": "s", "table": table}, "op": op})
}

pub fn insert(row: Value) -> Value {
    change("t", Value::Null, row)
}

pub fn truncate() -> Value {
    json!({"op": "t", "source": {"db": "s", "table": "t"}})
}

/// Wraps a payload in a Kafka Connect schema; `fields` describes the columns of a row.
pub fn wrapped(fields: &Value, payload: Value) -> Value {
    let image = |name| json!({"type": "struct", "fields": fields, "field": name});
    json!({"schema": {"type": "struct", "fields": [image("before"), image("after")]}, "payload": payload})
}

/// A pipeline from a file of these events, whose tables have the key `id`.
pub fn capture(sections: &str, events: &[Value]) -> Job {
    let job = Job::from_file(format!(
        "[source]\ntype = 'file'\npath = 'events.jsonl'\nkeys = {{ '*' = ['id'] }}\n{sections}"
    ));
    job.write("events.jsonl", "");
    append(&job, events);
    job
}

pub fn append(job: &Job, events: &[Value]) {
    let text = fs::read_to_string(job.path("events.jsonl")).unwrap();
    job.write(
        "events.jsonl",
        events.iter().fold(text, |all, event| all + &event.to_string() + "\n"),
    );
}
