//! Replays each capture in `tests/oracle-cases`, and compares the result with the expected one.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::support::{Job, in_repository};

type Image = BTreeMap<String, Box<RawValue>>;
/// Values in canonical form, with all the digits of numbers kept.
type Row = BTreeMap<String, String>;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Expected {
    Events(Vec<Event>),
    Final(BTreeMap<String, Vec<Image>>),
    Error(Vec<String>),
}

#[derive(Deserialize)]
struct Event {
    op: String,
    table: String,
    #[serde(default)]
    key: Vec<String>,
    before: Option<Image>,
    after: Option<Image>,
}

#[test]
fn every_case_gives_its_result() {
    let entries = fs::read_dir(in_repository("tests/oracle-cases")).unwrap();
    let cases: Vec<_> =
        entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect();
    assert!(cases.len() >= 56);
    for case in cases {
        println!("{}", case.display());
        check(&case);
    }
}

fn check(case: &Path) {
    let capture = case.join("capture.jsonl");
    let outcome = Job::new("").spawn(&["--print", "--replay", capture.to_str().unwrap()]).wait();
    let events = outcome.stdout.lines().map(|line| serde_json::from_str::<Event>(line).unwrap());
    let events: Vec<Event> = events.filter(|event| event.op != "s").collect();
    match serde_json::from_slice(&fs::read(case.join("expected.json")).unwrap()).unwrap() {
        Expected::Error(words) => {
            outcome.stops(&words.iter().map(String::as_str).collect::<Vec<_>>());
        }
        Expected::Events(expected) => {
            outcome.succeeds();
            let summary = |Event { op, table, before, after, .. }: Event| {
                (op, table, before.as_ref().map(row), after.as_ref().map(row))
            };
            let summaries =
                |events: Vec<Event>| events.into_iter().map(summary).collect::<Vec<_>>();
            assert_eq!(summaries(events), summaries(expected));
        }
        Expected::Final(tables) => {
            outcome.succeeds();
            let rows = tables
                .iter()
                .flat_map(|(name, rows)| rows.iter().map(|image| (name.clone(), row(image))));
            let (mut left, mut expected) = (rows_left(&events), rows.collect::<Vec<_>>());
            left.sort();
            expected.sort();
            assert_eq!(left, expected);
        }
    }
}

fn row(image: &Image) -> Row {
    let canonical = |json: &str| match json.parse::<plugin_sdk::Decimal>() {
        Ok(number) => number.to_string(),
        Err(_) => serde_json::from_str::<serde_json::Value>(json).unwrap().to_string(),
    };
    image.iter().map(|(name, value)| (name.clone(), canonical(value.get()))).collect()
}

fn rows_left(events: &[Event]) -> Vec<(String, Row)> {
    let mut rows = BTreeMap::<(String, Vec<String>), Row>::new();
    for Event { op, table, key, before, after } in events {
        let key = |row: &Row| (table.clone(), key.iter().map(|name| row[name].clone()).collect());
        if op == "t" {
            rows.retain(|(name, _), _| name != table);
        }
        let mut kept =
            before.as_ref().and_then(|old| rows.remove(&key(&row(old)))).unwrap_or_default();
        if let Some(after) = after {
            kept.extend(row(after));
            rows.insert(key(&kept), kept);
        }
    }
    rows.into_iter().map(|((table, _), row)| (table, row)).collect()
}
