//! Tests what the Elasticsearch sink creates and writes.

use serde_json::{Value, json};

use crate::support::proxy::{self, HttpResponse};
use crate::support::{Capture, Job, OpenSearch, OracleTable, transform};

fn notes() -> OracleTable {
    OracleTable::new("APP.NOTES", "ID", "ID NUMBER(9); N NUMBER(9); BODY CLOB")
}

/// A job whose bulk requests go through `handle`.
fn through(
    search: &OpenSearch,
    handle: impl FnMut(&str, &dyn Fn(&str) -> HttpResponse) -> HttpResponse + Send + 'static,
) -> Job {
    let job = search.job();
    job.edit(&search.url, &proxy::bulks(&search.url, handle));
    job
}

#[test]
fn every_type_keeps_its_value_and_can_be_searched() {
    let table = OracleTable::new(
        "APP.KINDS",
        "K",
        "K NUMBER(9); PRICE NUMBER; W NUMBER(38); F BINARY_DOUBLE; T CLOB; R RAW(4); DAY DATE; \
         TZ TIMESTAMP(9) WITH TIME ZONE",
    );
    let (search, nines, long) = (OpenSearch::new(), "9".repeat(38), "x".repeat(40_000));
    let rows = [
        format!(
            "1|3|{nines}|Nan|two words|00ff|2031-04-05 06:07:08|2031-01-01 01:00:00.123456789 +02:00"
        ),
        format!("2|3.75|{}8|1.5|{long}|NULL|NULL|NULL", &nines[1..]),
    ];
    search.job().run(Capture::of(&[&table]).commit(rows.map(|row| table.insert(&row)))).succeeds();
    assert_eq!(
        search.documents("kinds")["1"],
        format!(
            r#"{{"K":1,"PRICE":3,"W":{nines},"F":"NaN","T":"two words","R":"AP8=","DAY":"2031-04-05T06:07:08","TZ":"2031-01-01T01:00:00.123456789+02:00"}}"#
        )
    );
    for (query, id) in [
        (json!({ "term": { "PRICE": 3.75 } }), "2"),
        (json!({ "term": { "W": nines } }), "1"),
        (json!({ "match": { "T": "words" } }), "1"),
        (json!({ "term": { "T.keyword": "two words" } }), "1"),
        (json!({ "range": { "DAY": { "gt": "2031-04-05" , "lt": "2031-04-07" } } }), ""),
        (json!({ "term": { "DAY": "2031-04-05T06:07:08Z" } }), "1"),
        (json!({ "range": { "TZ": { "lt": "2031-01-01T00:00:00Z" } } }), "1"),
    ] {
        assert_eq!(search.find("kinds", query.clone()).join(" "), id, "{query}");
    }
}

#[test]
fn different_keys_are_different_documents() {
    let table = OracleTable::new("APP.T", "A; B", "A VARCHAR2(900); B VARCHAR2(9)");
    let long = "京".repeat(200);
    let rows = ["x_y|z", "x|y_z", "\"}}\n|/?#", &format!("{long}|1"), &format!("{long}|2")];
    let (search, mut capture) = (OpenSearch::new(), Capture::of(&[&table]));
    let job = search.job();
    job.run(capture.commit(rows.map(|row| table.insert(row)))).succeeds();
    assert_eq!(search.documents("t").len(), 5);
    job.run(
        capture.commit([rows[0], rows[2], rows[3], "never|there"].map(|row| table.delete(row))),
    )
    .succeeds();
    assert_eq!(
        search.sources("t"),
        [format!(r#"{{"A":"{long}","B":"2"}}"#), r#"{"A":"x","B":"y_z"}"#.into()]
    );
}

#[test]
fn an_absent_lob_is_kept_and_a_replay_over_its_delete_converges() {
    let (search, notes) = (OpenSearch::new(), notes());
    let (job, mut capture) = (search.job(), Capture::of(&[&notes]));
    job.run(capture.commit([notes.insert("1|1|one"), notes.insert("2|1|two")])).succeeds();
    let earlier = job.state();
    job.run(capture.commit([notes.update("1|1|_", "1|2|_"), notes.update("2|1|_", "2|2|_")]))
        .succeeds();
    job.run(capture.commit([notes.delete("2|2|_")])).succeeds();
    job.restore(&earlier);
    job.run(&capture).succeeds();
    assert_eq!(search.sources("notes"), [r#"{"ID":1,"N":2,"BODY":"one"}"#]);
    job.run(capture.commit([notes.update("9|1|_", "9|2|_")]))
        .stops(&["ID=9", "does not carry BODY"]);
}

#[test]
fn a_truncate_empties_only_its_own_shard() {
    let shard = |name| OracleTable::new(name, "ID", "ID NUMBER(9)");
    let (search, one, two) = (OpenSearch::new(), shard("EU.T"), shard("US.T"));
    let merge = transform("rename", r#"table = "all", origin = "SHARD""#);
    let (job, mut capture) =
        (Job::new(&format!("{merge}{}", search.sink(""))), Capture::of(&[&one, &two]));
    job.run(capture.commit([one.insert("1"), one.insert("2"), two.insert("1")])).succeeds();
    job.run(capture.commit([one.truncate()]).commit([one.insert("2")])).succeeds();
    assert_eq!(search.sources("all"), [r#"{"ID":2,"SHARD":"EU.T"}"#, r#"{"ID":1,"SHARD":"US.T"}"#]);
}

#[test]
fn a_users_mapping_is_kept_and_a_refused_document_stops_the_run_until_mended() {
    let (search, notes) = (OpenSearch::new(), notes());
    search.call("PUT", "notes", r#"{"mappings":{"properties":{"n":{"type":"byte"}}}}"#);
    let (job, mut capture) = (search.job(), Capture::of(&[&notes]));
    capture.commit([notes.insert("1|1|a"), notes.insert("2|300|b")]);
    job.run(&capture).stops(&["ID=2", "out of range", "mapping"]);
    search.call(
        "PUT",
        "notes/_mapping",
        r#"{"properties":{"n":{"type":"byte","ignore_malformed":true}}}"#,
    );
    job.run(&capture).succeeds();
    assert_eq!(
        search.sources("notes"),
        [r#"{"ID":1,"n":1,"BODY":"a"}"#, r#"{"ID":2,"n":300,"BODY":"b"}"#]
    );
}

#[test]
fn a_document_that_the_server_refuses_stops_the_run_with_its_key() {
    let (search, notes) = (OpenSearch::new(), notes());
    search.call("PUT", "notes", r#"{"mappings":{"properties":{"BODY":{"type":"ip"}}}}"#);
    let rows = [notes.insert("1|1|192.0.2.1"), notes.insert("2|1|nowhere")];
    search.job().run(Capture::of(&[&notes]).commit(rows)).stops(&["ID=2", "400", "mapping"]);
}

#[test]
fn an_item_that_is_put_off_is_sent_again() {
    let (search, notes, mut requests) = (OpenSearch::new(), notes(), 0);
    let job = through(&search, move |body, send| {
        requests += 1;
        match requests {
            1 => (503, "away".into()),
            2 => {
                let (_, rest) = body.split_once("\"a\"}\n").unwrap();
                let mut answer: Value = send(rest).1.parse().unwrap();
                let busy = json!({ "index": { "status": 429, "error": { "type": "busy", "reason": "full" } } });
                answer["items"].as_array_mut().unwrap().insert(0, busy);
                (200, answer.to_string())
            }
            _ => send(body),
        }
    });
    let log = job
        .run(Capture::of(&[&notes]).commit([notes.insert("1|1|a"), notes.insert("2|2|b")]))
        .succeeds()
        .stderr;
    assert!(log.contains("answered 503") && log.contains("put off 1 documents"), "{log}");
    assert_eq!(search.documents("notes").len(), 2);
}

#[test]
fn a_request_that_is_too_large_is_halved_down_to_one_document() {
    let (search, notes) = (OpenSearch::new(), notes());
    let job = through(
        &search,
        |body, send| if body.len() > 5000 { (413, String::new()) } else { send(body) },
    );
    let row = |id: u32, bytes: usize| notes.insert(&format!("{id}|1|{}", "x".repeat(bytes)));
    let mut capture = Capture::of(&[&notes]);
    job.run(capture.commit((0..20).map(|id| row(id, 1000)))).succeeds();
    assert_eq!(search.documents("notes").len(), 20);
    job.run(capture.commit([row(77, 6000)])).stops(&["ID=77", "more than the server takes"]);
}

#[test]
fn a_document_with_a_version_from_the_future_is_still_replaced() {
    let (search, notes) = (OpenSearch::new(), notes());
    search.call(
        "PUT",
        "notes/_doc/1?version=9000000000000000&version_type=external",
        r#"{"ID":1}"#,
    );
    search.job().run(Capture::of(&[&notes]).commit([notes.insert("1|2|new")])).succeeds();
    assert_eq!(search.sources("notes"), [r#"{"ID":1,"N":2,"BODY":"new"}"#]);
}

#[test]
fn a_deleted_index_is_not_quietly_begun_again() {
    let (search, notes) = (OpenSearch::new(), notes());
    let (job, mut capture) = (search.job(), Capture::of(&[&notes]));
    job.run(capture.commit([notes.insert("1|1|a")])).succeeds();
    search.call("DELETE", "notes", "");
    job.run(capture.commit([notes.insert("2|1|b")])).stops(&["notes", "is gone", "cdc-run resync"]);
}

#[test]
fn tables_that_cannot_have_an_index_of_their_own_are_refused_at_start() {
    let (search, keyed) = (OpenSearch::new(), |name| OracleTable::new(name, "ID", "ID NUMBER(9)"));
    let refuses = |tables: &[&OracleTable], cause| {
        search.job().run(&Capture::of(tables)).refuses(&["job.toml:4", cause])
    };
    refuses(&[&keyed("S.ORDERS"), &keyed("S.Orders")], "would both land in");
    refuses(&[&keyed("S.A/B")], "no index can be called");
    refuses(&[&OracleTable::new("S.LOG", "", "N NUMBER(9)")], "extract-id");
}
