//! Tests the rebuild of an index after DDL that it cannot follow in place.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::mpsc;
use std::thread;

use serde_json::{Value, json};

use super::{inserted, mapped, range, table, term};
use crate::support::events::{change, wrapped};
use crate::support::{Capture, Job, MysqlSource, OpenSearch, OracleTable, Release, proxy};

/// Each type with a value, and the search term that finds the value.
const TYPES: [(&str, &str, &str); 10] = [
    ("NUMBER(9)", "7", "7"),
    ("NUMBER(20)", "18446744073709551615", "18446744073709551615"),
    ("NUMBER(9,2)", "29.71", "29.71"),
    ("NUMBER(30,2)", "100.25", "100.25"),
    ("BINARY_FLOAT", "1.5", "1.5"),
    ("BINARY_DOUBLE", "0.1234567891", "0.1234567891"),
    ("VARCHAR2(9)", "007", "007"),
    ("RAW(4)", "00ff", ""),
    ("DATE", "2031-04-05 06:07:08", "2031-04-05T06:07:08"),
    ("INTERVAL YEAR(2) TO MONTH", "+01-02", "P1Y2M"),
];

#[test]
fn a_field_follows_its_column_over_every_pair_of_types() {
    // Each column moves on by one type, then by two, and so on, which covers all pairs of types.
    let step = |shift: usize| {
        let types = Vec::from_iter(TYPES.iter().cycle().skip(shift).take(TYPES.len()));
        let columns =
            types.iter().enumerate().map(|(number, (kind, ..))| format!("C{number} {kind}"));
        let row: String = types.iter().map(|(_, value, _)| format!("|{value}")).collect();
        (table(&Vec::from_iter(columns).join("; ")), format!("1{row}"), types)
    };
    let (search, (mut old, mut old_row, _)) = (OpenSearch::new(), step(0));
    let nulls = format!("0{}", "|NULL".repeat(TYPES.len()));
    let (job, mut capture) = (search.job(), inserted(&old, &[&nulls, &old_row]));
    job.run(&capture).succeeds();
    let fresh =
        Vec::from_iter((0..TYPES.len()).map(|number| search.mapping("t", &format!("C{number}"))));
    for shift in (1..TYPES.len()).map(|count| count * (count + 1) / 2) {
        let (new, row, types) = step(shift);
        job.run(capture.commit([old.delete(&old_row)]).define(&new).commit([new.insert(&row)]))
            .succeeds();
        let fields = search.definition("t")["mappings"]["properties"].take();
        for (number, (kind, _, search_term)) in types.into_iter().enumerate() {
            let name = format!("C{number}");
            assert_eq!(fields[&name], fresh[(number + shift) % TYPES.len()], "{kind}");
            assert!(search_term.is_empty() || term(&search, &name, *search_term) == "1", "{kind}");
        }
        (old, old_row) = (new, row);
    }
    assert_eq!(search.count_indices(), 1);
    job.call_on("verify", &capture).succeeds();
}

#[test]
fn a_name_that_is_used_again_gets_its_new_type_in_a_users_index() {
    let search = mapped(
        json!({ "ROUTE": { "type": "integer" }, "AT": { "type": "date", "format": "yyyy-MM-dd HH:mm:ss" } }),
    );
    let (first, without) = (table("AT TIMESTAMP(0); ROUTE NUMBER(9)"), table("AT TIMESTAMP(3)"));
    let (job, mut capture) = (search.job(), inserted(&first, &["1|2031-04-05 06:07:08|7"]));
    job.run(capture.define(&without).commit([without.insert("2|2031-04-05 06:07:08.5")]))
        .succeeds();
    assert_eq!(range(&search, "AT", json!({ "gte": "2031-04-05 06:07:08" })), "1 2");
    job.call_on("verify", &capture).succeeds();

    let again = table("AT TIMESTAMP(3); ROUTE VARCHAR2(9)");
    capture.commit([without.truncate()]).define(&again);
    job.run(capture.commit([again.insert("1|NULL|007"), again.insert("2|NULL|7")])).succeeds();
    assert_eq!(term(&search, "ROUTE.keyword", "007"), "1");
}

#[test]
fn a_dropped_columns_values_do_not_pass_to_a_new_one_of_its_name() {
    let message = |route: Option<&str>, row: Value| {
        let mut fields = vec![json!({ "field": "id", "type": "int32" })];
        fields
            .extend(route.map(|kind| json!({ "field": "route", "type": kind, "optional": true })));
        format!("{}\n", wrapped(&fields.into(), change("t", Value::Null, row)))
    };
    let search = OpenSearch::new();
    let source = "[source]\ntype = 'file'\npath = 'events.jsonl'\nkeys = { t = ['id'] }\n";
    let job = Job::from_file(format!("{source}{}", search.sink("")));
    // These rows fill more than one page of the copy.
    let mut events: String =
        (1..=1200).map(|id| message(Some("int32"), json!({ "id": id, "route": 7 }))).collect();
    events += &message(None, json!({ "id": 2000 }));
    events += &message(Some("string"), json!({ "id": 3000, "route": "007" }));
    job.write("events.jsonl", events);
    job.once().succeeds();
    assert_eq!(search.find("t", json!({ "exists": { "field": "route" } })), ["3000"]);
    assert_eq!(
        (term(&search, "route.keyword", "007"), search.sources("t").len()),
        ("3000".into(), 1202)
    );
}

#[test]
fn a_users_integer_field_follows_a_column_that_becomes_unsigned() {
    let (source, search) =
        (MysqlSource::new(Release::Mysql84), mapped(json!({ "n": { "type": "integer" } })));
    source.run("CREATE TABLE t (id INT PRIMARY KEY, n INT); INSERT t VALUES (1, 1)");
    let job = source.job(&search.sink(""));
    job.once().succeeds();
    source.run("ALTER TABLE t MODIFY n INT UNSIGNED; INSERT t VALUES (2, 4000000000)");
    job.once().succeeds();
    assert_eq!(search.sum("t", "n"), 4_000_000_001.0);
}

/// Two rows, and then `N` gets fractions, `W` becomes `WIDE`, and a third row comes.
fn altered() -> [Capture; 2] {
    let (old, new) =
        (table("N NUMBER(9); W NUMBER(38,2)"), table("N NUMBER(11,2); WIDE NUMBER(38,2)"));
    let before = inserted(&old, &["1|1|123456789012345678901234.56", "2|2|NULL"]);
    let mut after = before.clone();
    after.commit([old.redo(5, "alter table t rename column w to wide")]).define(&new);
    after.commit([new.insert("3|1.5|NULL")]);
    [before, after]
}

const ALTERED: [&str; 3] = [
    r#"{"ID":1,"N":1,"WIDE":123456789012345678901234.56}"#,
    r#"{"ID":2,"N":2,"WIDE":null}"#,
    r#"{"ID":3,"N":1.5,"WIDE":null}"#,
];

#[test]
fn a_rebuild_keeps_all_that_is_the_users() {
    let (search, [before, after]) = (OpenSearch::new(), altered());
    let alias = |name: &str| format!("{}{name}", search.prefix);
    let filter = json!({ "filter": { "exists": { "field": "ID" } } });
    let users_field = json!({ "type": "text", "analyzer": "folded" });
    let index = json!({
        "aliases": { alias("t"): filter, alias("readers"): { "is_write_index": false } },
        "settings": { "number_of_shards": 2, "analysis": { "analyzer": { "folded": { "tokenizer": "keyword", "filter": ["lowercase"] } } } },
        "mappings": { "dynamic": "strict", "_meta": { "owner": "sales" }, "properties": { "note": users_field, "N": { "type": "integer" } } },
    });
    search.call("PUT", "v1", &index.to_string());
    search.call("PUT", "v1/_doc/own?routing=elsewhere", "{ \"note\":\n\"Kept\" }");
    let job = search.job();
    job.run(&before).succeeds();
    let (mut old, version) =
        (search.definition("t"), search.call("GET", "t/_doc/1", "")["_version"].take());
    job.run(&after).succeeds();

    assert_eq!(search.sources("t"), ALTERED);
    assert_eq!(term(&search, "N", 1), "1");
    assert_eq!(search.find("v1", json!({ "match": { "note": "KEPT" } })), ["own"]);
    assert_eq!(search.call("GET", "v1/_doc/own?routing=elsewhere", "")["_routing"], "elsewhere");
    assert_eq!(search.call("GET", "t/_doc/1", "")["_version"], version);
    let new = search.definition("t");
    old["aliases"][alias("v1")] = json!({});
    for part in [
        "/aliases",
        "/mappings/dynamic",
        "/mappings/_meta/owner",
        "/settings/index/analysis",
        "/settings/index/number_of_shards",
    ] {
        assert_eq!(new.pointer(part).unwrap(), old.pointer(part).unwrap());
    }
}

const CRASH_POINTS: [&str; 5] =
    ["rebuild-marked", "rebuild-created", "bulk-sent", "rebuild-copied", "rebuild-swapped"];

fn crash(job: &Job, point: &str, capture: &Capture) {
    job.write("capture.jsonl", &capture.text);
    let outcome = job.crash_at(point, &["job.toml", "--replay", "capture.jsonl"]).wait();
    assert_eq!(outcome.status, None, "{point}: {}", outcome.stderr);
}

#[test]
fn a_kill_at_any_step_of_a_rebuild_loses_nothing() {
    let (search, [before, after]) = (OpenSearch::new(), altered());
    let job = search.job();
    job.run(&before).succeeds();
    for point in CRASH_POINTS {
        crash(&job, point, &after);
        assert_eq!(search.sources("t").len(), 2, "{point}");
    }
    job.run(&after).succeeds();
    assert_eq!(search.sources("t"), ALTERED);
    assert_eq!(search.count_indices(), 1);
    assert_eq!(search.definition("t")["aliases"].as_object().unwrap().len(), 1);
}

fn second_pipeline(search: &OpenSearch) -> Job {
    let job = search.job();
    job.set_name("other");
    job
}

#[test]
fn another_pipeline_waits_for_a_rebuild_and_loses_no_write() {
    let (search, [before, after], table) = (OpenSearch::new(), altered(), table("N NUMBER(9)"));
    let (job, other, mut others) =
        (search.job(), second_pipeline(&search), inserted(&table, &["8|8"]));
    job.run(&before).succeeds();
    other.run(&others).succeeds();
    crash(&job, "rebuild-copied", &after);
    let mut waiting = other.start(others.commit([table.insert("9|9")]));
    waiting.until_logged("replay/job is rebuilding it");
    job.run(&after).succeeds();
    waiting.wait().succeeds();
    assert_eq!(search.sorted("t", "N"), ["1", "3", "2", "8", "9"]);
    other.run(others.commit([table.delete("8|8")])).succeeds();
    assert_eq!(search.sources("t").len(), 4);
}

#[test]
fn another_pipeline_undoes_a_rebuild_that_was_abandoned() {
    let (search, [before, after]) = (OpenSearch::new(), altered());
    let job = search.job();
    job.run(&before).succeeds();
    crash(&job, "rebuild-copied", &after);
    let mut meta = search.definition("t")["mappings"]["_meta"].take();
    meta["cdc_run"]["rebuild"]["heartbeat"] = 0.into();
    search.call("PUT", "t/_mapping", &json!({ "_meta": meta }).to_string());
    second_pipeline(&search).run(&inserted(&table("N NUMBER(9)"), &["9|9"])).succeeds();
    assert_eq!(search.count_indices(), 1);
    job.run(&after).succeeds();
    assert_eq!(search.sum("t", "N"), 13.5);
}

#[test]
fn a_write_that_another_pipelines_rebuild_has_missed_is_made_again() {
    let (search, [before, after]) = (OpenSearch::new(), altered());
    let (job, other) = (search.job(), second_pipeline(&search));
    job.run(&before).succeeds();
    let ((arrived, arrivals), (resume, resumed)) = (mpsc::channel(), mpsc::channel::<()>());
    // The first request simulates one that reaches the original index after the copy was read.
    let mut is_first = true;
    let url = proxy::bulks(&search.url, move |body, send| {
        if !std::mem::take(&mut is_first) {
            return send(body);
        }
        arrived.send(()).unwrap();
        _ = resumed.recv();
        (200, json!({ "items": [{ "index": { "status": 201 } }] }).to_string())
    });
    other.edit(&search.url, &url);
    let mut running = other.start(&inserted(&table("N NUMBER(9)"), &["9|9"]));
    running.until("it writes", |_| arrivals.try_recv().is_ok());
    job.run(&after).succeeds();
    drop(resume);
    running.wait().succeeds();
    assert_eq!(term(&search, "N", 9), "9");
}

#[test]
fn a_stored_value_that_the_new_type_cannot_hold_stops_and_leaves_the_index_as_it_was() {
    let (search, old, new) = (OpenSearch::new(), table("V VARCHAR2(9)"), table("V NUMBER(9)"));
    let job = Job::new(&search.sink("on_truncate = \"ignore\"\non_error = \"dead-letter\"\n#"));
    let mut capture = inserted(&old, &["1|007"]);
    job.run(&capture).succeeds();
    let definition = search.definition("t");
    capture.commit([old.truncate()]).define(&new).commit([new.insert("2|7")]);
    job.run(&capture).stops(&["the document 1", "007", r#""T.V" = "keyword""#]);
    assert_eq!((search.definition("t"), search.count_indices()), (definition, 1));
    job.edit("#", "types = { V = \"keyword\" }");
    job.run(&capture).succeeds();
    assert_eq!([term(&search, "V", "007"), term(&search, "V", 7)], ["1", "2"]);
}

#[test]
fn a_resync_retypes_a_field_whose_stored_values_are_wrong() {
    let (search, old, new) = (OpenSearch::new(), table("V VARCHAR2(9)"), table("V NUMBER(9)"));
    let job = search.job();
    job.run(&inserted(&old, &["1|ten", "2|nine"])).succeeds();
    let mut capture = inserted(&new, &["1|10", "2|9"]);
    job.call_on("resync", &capture).succeeds();
    job.run(capture.commit([new.insert("3|100")])).succeeds();
    assert_eq!(search.sorted("t", "V"), ["2", "1", "3"]);
}

#[test]
fn a_resync_of_another_table_leaves_out_no_value() {
    let (source, search) = (MysqlSource::new(Release::Mysql84), OpenSearch::new());
    source.run("CREATE TABLE t (id INT PRIMARY KEY, v TEXT); INSERT t VALUES (1, 'ten'); CREATE TABLE u (id INT PRIMARY KEY)");
    let job = source.job(&search.sink("#"));
    job.once().succeeds();
    job.edit("#", "types = { v = \"long\" }");
    source.run("INSERT u VALUES (1)");
    job.call("resync", &["u"]).stops(&["would not fit", "cdc-run resync"]);
    assert_eq!(term(&search, "v", "ten"), "1");
    source.run("UPDATE t SET v = '10'");
    job.call("resync", &[]).succeeds();
    job.once().succeeds();
    assert_eq!(term(&search, "v", 10), "1");
}

#[test]
fn a_user_who_may_create_only_indices_with_the_originals_prefix_can_rebuild() {
    let (search, [before, after]) = (OpenSearch::new(), altered());
    let server = search.url.trim_start_matches("http://").to_owned();
    let url = proxy::listen(&search.url, move |mut client| {
        let mut upstream = TcpStream::connect(&server)?;
        let (mut answers, mut back) = (upstream.try_clone()?, client.try_clone()?);
        thread::spawn(move || io::copy(&mut answers, &mut back));
        let mut buffer = vec![0; 1 << 20];
        loop {
            let size = client.read(&mut buffer)?;
            if size == 0 || buffer[..size].starts_with(b"PUT /cdc%2Drun%2D") {
                return client.write_all(
                    b"HTTP/1.1 403 -\r\nconnection: close\r\ncontent-length: 0\r\n\r\n",
                );
            }
            upstream.write_all(&buffer[..size])?;
        }
    });
    let job = search.job();
    job.edit(&search.url, &url);
    job.run(&before).succeeds();
    assert!(job.run(&after).succeeds().stderr.contains("t-cdc-run-"));
    assert_eq!(search.sources("t"), ALTERED);
}

#[test]
fn a_rebuild_is_left_to_the_user_where_schema_changes_stop() {
    let (search, old, new) = (OpenSearch::new(), table("N NUMBER(9)"), table("N NUMBER(11,2)"));
    let (job, mut capture) =
        (Job::new(&search.sink("schema_changes = \"stop\"")), inserted(&old, &["1|1"]));
    job.run(capture.define(&new).commit([new.insert("2|1.5")])).stops(&[
        "schema_changes",
        "map N as",
        "double",
    ]);
    assert_eq!(search.mapping("t", "N")["type"], "long");

    search.call("DELETE", "t", "");
    job.call_on("resync", &capture).succeeds();
    assert_eq!(search.sum("t", "N"), 2.5);
}

#[test]
fn a_new_key_gives_the_documents_new_ids() {
    let keyed = |key| OracleTable::new("S.T", key, "A NUMBER(9); B NUMBER(9); C NUMBER(9)");
    let ids = |search: &OpenSearch| Value::from_iter(search.documents("t").into_keys());
    let search = OpenSearch::new();
    // The state folder's list of written keys cannot follow a new key.
    let job = Job::new(&search.sink("exclusive = true"));
    let mut capture = inserted(&keyed("A"), &["1|2|5", "2|3|5"]);
    job.run(capture.define(&keyed("B; C")).commit([keyed("B; C").update("1|2|5", "7|2|5")]))
        .succeeds();
    assert_eq!(ids(&search), json!(["2_5", "3_5"]));
    job.call_on("verify", &capture).succeeds();

    capture.commit([keyed("B; C").truncate()]).define(&keyed("A"));
    job.run(capture.commit([keyed("A").insert("1|2|5"), keyed("A").insert("2|3|5")])).succeeds();
    assert_eq!(ids(&search), json!(["1", "2"]));

    job.run(capture.define(&keyed("C")).commit([keyed("C").insert("3|3|3")]))
        .stops(&["the same new key (C)"]);
    assert_eq!(ids(&search), json!(["1", "2"]));
}

#[test]
fn a_key_column_is_renamed_beside_another_pipeline_and_a_new_key_stops() {
    let (search, old) = (OpenSearch::new(), table("V NUMBER(9)"));
    let (job, mut capture) = (search.job(), inserted(&old, &["1|5"]));
    second_pipeline(&search).run(&inserted(&old, &["2|6"])).succeeds();
    let renamed = |key| OracleTable::new("S.T", key, "NO NUMBER(9); V NUMBER(9)");
    capture.commit([old.redo(5, "alter table t rename column id to no")]).define(&renamed("NO"));
    job.run(capture.commit([renamed("NO").insert("3|7")])).succeeds();
    assert_eq!(search.sum("t", "NO"), 6.0);
    job.run(capture.define(&renamed("V")).commit([renamed("V").insert("4|8")]))
        .stops(&["Other pipelines", "cdc-run resync"]);
    assert_eq!(search.sources("t").len(), 3);
}
