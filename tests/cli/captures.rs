//! Tests captures of events: `cdc-run record` and `--replay` on files and topics.

use std::fs;

use serde_json::{Value, json};

use crate::support::events::{append, capture, change, insert};
use crate::support::examples::sample;
use crate::support::{Job, Kafka, Mysql, Outcome, PRINT, transform};

const ROWS: [&str; 3] = ["+I t  id=1", "+I t  id=2", "+I u  id=3"];

fn file_job() -> Job {
    let other = change("u", Value::Null, json!({"id": 3}));
    capture(PRINT, &[insert(json!({"id": 1})), insert(json!({"id": 2})), other])
}

fn record(job: &Job, options: &[&str]) -> String {
    job.call("record", &[&["-o", "out.jsonl"], options].concat()).succeeds();
    fs::read_to_string(job.path("out.jsonl")).unwrap()
}

fn print(job: &Job, text: impl AsRef<[u8]>) -> Outcome {
    job.write("copy.jsonl", text);
    job.spawn(&["--replay", "copy.jsonl", "--print=table"]).wait()
}

#[test]
fn a_replay_gives_the_same_events_as_the_source() {
    let job = file_job();
    let (text, live) = (record(&job, &[]), job.spawn(&["--print"]).wait().succeeds().stdout);
    assert_eq!(record(&job, &["--rows", "2"]).matches(r#""op":"c""#).count(), 2);
    fs::remove_file(job.path("events.jsonl")).unwrap();
    let mut piped = job.spawn(&["--replay", "/dev/stdin", "--print"]);
    piped.feed(&text);
    assert_eq!(piped.wait().succeeds().stdout, live);
    print(&job, format!("\u{feff}{}", text.replace('\n', "\r\n\r\n"))).prints(&ROWS);
    job.edit("keys", "tables = ['u']\nkeys");
    print(&job, &text).prints(&ROWS[2..]);
}

#[test]
fn a_second_replay_goes_on_only_in_a_capture_with_the_same_beginning() {
    let job = file_job();
    let replay = || job.spawn(&["--replay", "out.jsonl"]).wait();
    record(&job, &[]);
    replay().prints(&ROWS);
    append(&job, &[insert(json!({"id": 4}))]);
    let text = record(&job, &[]);
    replay().prints(&["+I t  id=4"]);
    job.write("out.jsonl", text.replace(r#""id":2"#, r#""id":9"#));
    replay().stops(&["out.jsonl does not begin with the events"]);
}

#[test]
fn a_bad_capture_stops_with_its_cause_after_the_rows_before_it() {
    let job = file_job();
    let text = record(&job, &[]);
    let second = text.find(r#"{"id":2}"#).unwrap();
    let line_start = text[..second].rfind('\n').unwrap() + 1;
    let no_shapes = text.lines().filter(|line| !line.contains(r#""op":"s""#));
    for (bad, cause, rows) in [
        (text[..second].to_owned(), "copy.jsonl:4: the capture is cut short", 1),
        (text[..line_start].into(), "cut short after line 3", 1),
        (text[..30].into(), "copy.jsonl:1: the capture is cut short", 0),
        (String::new(), "the capture is empty", 0),
        (r#"{"capture":{"version":2,"shapes":7}}"#.into(), "version 2, from a newer", 0),
        (text.repeat(2), "more after the capture's last line", 3),
        (text.replace(r#"{"id":2}"#, "{}"), "copy.jsonl:4", 1),
        (no_shapes.collect::<Vec<_>>().join("\n"), "before its shape", 0),
        (sample().text, "only an Oracle source", 0),
    ] {
        let printed = print(&job, bad).stops(&[cause]).stdout;
        assert_eq!(printed.lines().collect::<Vec<_>>(), ROWS[..rows], "{cause}");
    }
    print(&Job::new(""), &text).stops(&["another kind of source"]);
}

#[test]
fn record_refuses_options_of_other_sources_and_keeps_its_input() {
    let job = file_job();
    job.call("record", &["-o", "out.jsonl", "--to-scn", "5"]).refuses(&["only for an Oracle"]);
    job.call("record", &["-o", "out.jsonl", "--no-snapshot"]).refuses(&["no --no-snapshot"]);
    job.call("record", &["-o", "events.jsonl"]).stops(&["events.jsonl is already there"]);
    job.once().prints(&ROWS);
}

#[test]
fn topics_with_a_gap_are_recorded_and_compared_outside_the_group() {
    let kafka = Kafka::new();
    kafka.create("t");
    let send = |op: &str, id: u32, n: u32| {
        let mut event = insert(json!({"id": id, "n": n}));
        event["op"] = op.into();
        kafka.send("t", Some(&json!({"id": id}).to_string()), Some(&event.to_string()));
    };
    (1..=3).for_each(|id| send("c", id, 50));
    // Compaction has left only a tombstone, and Debezium has copied a row again.
    kafka.send("t", Some(r#"{"id":1}"#), None);
    send("r", 2, 5);
    let job = kafka.worker("");
    job.write("new.toml", job.pipeline() + &transform("filter", "where = 'n > 10'"));
    let diff = |options: &[&str]| {
        let arguments = [&["plugin", "diff", "job.toml", "new.toml"], options].concat();
        let shown = job.command(&arguments).wait().stops(&["1 of 1 tables"]).stdout;
        assert_eq!(shown, "s.t: 0 changed, 0 added, 1 removed, 1 the same\n  - s.t (id=2)\n");
    };
    diff(&[]);
    let text = record(&job, &["--once"]);
    assert_eq!(kafka.lag(&["t"]), 5);
    job.edit(&kafka.address, "${UNSET}");
    diff(&["--replay", "out.jsonl"]);
    let printed = print(&job, text).succeeds().stdout;
    assert!(printed.contains("-D t  id=1  n=50\n"), "{printed}");
    assert!(printed.contains("-U t  id=2  n=50\n+U t  id=2  n=5\n"), "{printed}");
}

#[test]
fn a_workers_join_is_replayed_into_a_target_and_verified_with_no_broker() {
    let (kafka, mysql) = (Kafka::new(), Mysql::new());
    let rows =
        [("orders", json!({"id": 1, "product": 7})), ("products", json!({"id": 7, "name": "pot"}))];
    capture(&kafka.sink(""), &rows.map(|(table, row)| change(table, Value::Null, row)))
        .once()
        .succeeds();
    let join =
        "table = 'orders', with = 'products', on = { product = 'id' }, columns = { name = 'name' }";
    let job = kafka.worker(&(transform("enrich", join) + &mysql.sink("")));
    let live = job.spawn(&["--print", "--once"]).wait().succeeds().stdout;
    record(&job, &["--once"]);
    job.edit(&kafka.address, "${UNSET}");
    assert_eq!(job.spawn(&["--print", "--replay", "out.jsonl"]).wait().succeeds().stdout, live);
    job.spawn(&["--replay", "out.jsonl"]).wait().succeeds();
    assert_eq!(mysql.rows("SELECT id, name FROM orders"), ["1|pot"]);
    job.call("verify", &["--replay", "out.jsonl"]).succeeds();
    mysql.run("UPDATE orders SET name = 'cup'");
    job.call("verify", &["--replay", "out.jsonl"]).stops(&["1 row differs"]);
}
