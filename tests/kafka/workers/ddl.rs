//! Tests how truncates and DDL pass through a topic to its workers.

use serde_json::{Value, json};

use crate::support::events::{append, capture, change, insert, truncate};
use crate::support::{Kafka, Mysql, MysqlSource, OpenSearch, PRINT, Release, transform};

/// A shape event for `t`. A column is `name type`, or `name type old-name`.
fn shape(key: &str, columns: &[&str]) -> Value {
    let column = |text: &&str| {
        let words: Vec<_> = text.split(' ').collect();
        json!({"name": words[0], "type": words[1], "length": (words[1] == "text").then_some(20), "renamed_from": words.get(2)})
    };
    let columns: Vec<_> = columns.iter().map(column).collect();
    json!({"op": "s", "schema": "s", "table": "t", "key": [key], "columns": columns})
}

/// Applies a worker's printed changes, and returns the rows at each change of shape and at the end.
fn rows_by_shape(printed: &str) -> Vec<Vec<String>> {
    let (mut stages, mut rows, mut latest) = (Vec::new(), Vec::<Value>::new(), Value::Null);
    for event in printed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        if event["op"] == "s" {
            if !latest.is_null() && latest != event["columns"] {
                stages.push(rows.clone());
            }
            latest = event["columns"].clone();
            continue;
        }
        let key = event["key"][0].as_str().unwrap();
        rows.retain(|row| {
            [&event["before"], &event["after"]].iter().all(|image| image[key] != row[key])
        });
        rows.extend(event["after"].is_object().then(|| event["after"].clone()));
    }
    stages.push(rows);
    stages.iter().map(|rows| rows.iter().map(Value::to_string).collect()).collect()
}

#[test]
fn workers_follow_a_truncate_and_renamed_columns_into_both_sinks() {
    let (source, kafka) = (MysqlSource::new(Release::Mysql84), Kafka::new());
    let (mysql, search) = (Mysql::new(), OpenSearch::new());
    source
        .run("CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT t VALUES (1, 1), (2, 2), (3, 3)");
    let capture = source.job(&kafka.sink("schemas = true"));
    let job = kafka.worker(&(mysql.sink("") + &search.sink("")));
    for statements in [
        "DO 0",
        "TRUNCATE t; INSERT t VALUES (2, 20), (4, 4), (5, 5)",
        "UPDATE t SET v = 21 WHERE id = 2; ALTER TABLE t RENAME COLUMN v TO w; UPDATE t SET w = 40 WHERE id = 4; \
         ALTER TABLE t RENAME COLUMN w TO x, ADD y INT; DELETE FROM t WHERE id = 4",
    ] {
        source.run(statements);
        capture.once().succeeds();
        job.once().succeeds();
        source.assert_equals(&mysql, &["t"]);
    }
    assert_eq!(mysql.columns("t"), ["id bigint", "x bigint", "y bigint"]);
    job.call("verify", &[]).succeeds();
    capture.call("verify", &[]).succeeds();

    let late = kafka.worker(PRINT);
    late.edit("group = '", "group = 'late");
    let mut rows = Vec::from_iter(late.once().succeeds().stdout.lines().map(String::from));
    rows.retain(|row| row.contains("id=5"));
    assert_eq!(rows, ["+I t  id=5  x=5  y=null"]);
}

#[test]
fn a_renamed_key_column_keeps_its_messages_keys() {
    let (kafka, mysql) = (Kafka::new(), Mysql::new());
    let rows = [1, 2].map(|id| insert(json!({"id": id})));
    let source = capture(
        &kafka.sink("schemas = true"),
        &[&[shape("id", &["id integer"])], &rows[..]].concat(),
    );
    let job = kafka.worker(&mysql.sink(""));
    source.once().succeeds();
    job.once().succeeds();
    append(&source, &[shape("no", &["no integer id"]), change("t", json!({"no": 1}), Value::Null)]);
    source.once().succeeds();
    job.once().succeeds();
    assert_eq!(mysql.rows("SELECT no FROM t"), ["2"]);
    assert!(kafka.messages("t").iter().all(|message| message.key.contains(r#""payload":{"id":"#)));
    source.call("verify", &[]).succeeds();
    job.call("resync", &[]).succeeds();
}

#[test]
fn a_worker_deletes_every_row_under_the_old_shape_before_it_gives_a_new_type_or_key() {
    let kafka = Kafka::new();
    let source = capture(
        &kafka.sink(""),
        &[
            shape("id", &["id integer", "v text"]),
            insert(json!({"id": 1, "v": "a"})),
            insert(json!({"id": 2, "v": "b"})),
        ],
    );
    let job = kafka.worker("[[sink]]\ntype = 'print'\nformat = 'json'\n");
    source.once().succeeds();
    let mut printed = job.once().succeeds().stdout;
    append(
        &source,
        &[
            insert(json!({"id": 3, "v": "c"})),
            truncate(),
            shape("id", &["id integer", "v integer"]),
            insert(json!({"id": 1, "v": 7})),
            truncate(),
            shape("v", &["id integer", "v text"]),
            insert(json!({"id": 1, "v": "007"})),
        ],
    );
    source.once().succeeds();
    printed += &job.once().succeeds().stdout;
    let last = r#"{"id":1,"v":"007"}"#;
    assert_eq!(rows_by_shape(&printed), [vec![], vec![], vec![last]], "{printed}");
    source.call("verify", &[]).succeeds();
    job.spawn(&["--once", "--print=table"]).wait().prints(&[r#"+I t  id=1  v="007""#]);
}

#[test]
fn two_running_workers_with_a_join_pass_a_renaming_together() {
    let (kafka, mysql) = (Kafka::new(), Mysql::new());
    let row = |table, row| change(table, Value::Null, row);
    let mut events =
        vec![shape("id", &["id integer", "v integer"]), row("p", json!({"id": 1, "name": "pot"}))];
    events.extend((1..=40).map(|id| insert(json!({"id": id, "v": id}))));
    let source = capture(&kafka.sink(""), &events);
    source.once().succeeds();
    let join = transform("compute", "columns = { p = '1e0' }")
        + "tables = ['t']\n"
        + &transform(
            "enrich",
            "table = 't', with = 'p', on = { p = 'id' }, columns = { name = 'name' }",
        );
    let jobs = [(); 2].map(|()| kafka.worker(&(join.clone() + &mysql.sink(""))));
    let mut runs = jobs.each_ref().map(|job| job.spawn(&[]));
    runs[0].until("the rows come", |_| kafka.lag(&["t"]) == 0);
    runs.iter_mut().for_each(|run| run.until_logged("this worker has"));

    let mut events = Vec::from_iter(
        (1..=40).map(|id| change("t", json!({"id": id, "v": id}), json!({"id": id, "v": -id}))),
    );
    events.push(shape("id", &["id integer", "w integer v"]));
    events.extend(
        (21..=40).map(|id| change("t", json!({"id": id, "w": -id}), json!({"id": id, "w": 0}))),
    );
    append(&source, &events);
    source.once().succeeds();
    runs[0].until("both have gone on", |_| {
        mysql.number("SELECT -SUM(w) FROM t WHERE name = 'pot'") == Some(210)
    });
    runs.into_iter().for_each(|run| drop(run.stop().succeeds()));
    assert!(mysql.columns("t").iter().all(|column| !column.starts_with("v ")));
}

#[test]
fn workers_follow_a_new_type_a_new_key_and_a_name_that_comes_back() {
    let (source, kafka, mysql) = (MysqlSource::new(Release::Mysql84), Kafka::new(), Mysql::new());
    source
        .run("CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT t VALUES (1, 1), (2, 2), (3, 3)");
    let search = OpenSearch::new();
    let capture = source.job(&kafka.sink(""));
    let job = kafka.worker(&(mysql.sink("") + &search.sink("")));
    for statements in [
        "DO 0",
        "ALTER TABLE t ADD x INT DEFAULT 7",
        "ALTER TABLE t DROP x",
        "ALTER TABLE t ADD x VARCHAR(9); UPDATE t SET x = '007'",
        "ALTER TABLE t MODIFY v VARCHAR(9); UPDATE t SET v = CONCAT('0', v)",
        "ALTER TABLE t MODIFY x VARBINARY(9)",
        "ALTER TABLE t DROP PRIMARY KEY, ADD PRIMARY KEY (id, v); INSERT t VALUES (1, 'b', NULL)",
    ] {
        source.run(statements);
        capture.once().succeeds();
        job.once().succeeds();
        source.assert_equals(&mysql, &["t"]);
        job.call("verify", &[]).succeeds();
    }
}

#[test]
fn workers_that_have_passed_a_barrier_can_be_resynced_after_the_topic_has_lost_it() {
    let (kafka, mysql) = (Kafka::mocked(), Mysql::new());
    let events = [shape("id", &["id integer", "v integer"]), insert(json!({"id": 1, "v": 1}))];
    let (source, job) = (capture(&kafka.sink(""), &events), kafka.worker(&mysql.sink("")));
    source.once().succeeds();
    append(&source, &[shape("id", &["id integer", "w integer v"])]);
    source.once().succeeds();
    job.once().succeeds();

    kafka.lose_messages("t");
    source.call("resync", &[]).succeeds();
    mysql.run("DELETE FROM t");
    job.call("resync", &[]).succeeds();
    assert_eq!(mysql.rows("SELECT id, w FROM t"), ["1|1"]);
}

#[test]
fn a_resync_of_the_workers_goes_up_to_a_barrier_and_the_next_one_passes_it() {
    let (kafka, mysql) = (Kafka::new(), Mysql::new());
    let events = [shape("id", &["id integer", "v integer"]), insert(json!({"id": 1, "v": 1}))];
    let (source, job) = (capture(&kafka.sink(""), &events), kafka.worker(&mysql.sink("")));
    source.once().succeeds();
    job.once().succeeds();
    let later = [
        insert(json!({"id": 2, "v": 2})),
        shape("id", &["id integer", "w integer v"]),
        insert(json!({"id": 3, "w": 3})),
    ];
    append(&source, &later);
    source.once().succeeds();
    mysql.run("UPDATE t SET v = 0");
    job.call("resync", &[]).stops(&["run again"]);
    job.call("resync", &[]).succeeds();
    assert_eq!(mysql.rows("SELECT * FROM t ORDER BY id"), ["1|1", "2|2", "3|3"]);
}

#[test]
fn a_workers_sink_is_refused_where_a_truncates_deletes_would_get_past_on_truncate() {
    let (kafka, mysql) = (Kafka::new(), Mysql::new());
    let source = capture(&kafka.sink(""), &[insert(json!({"id": 1}))]);
    source.once().succeeds();
    for keys in ["on_truncate = 'stop'", "on_truncate = 'ignore'"] {
        kafka.worker(&mysql.sink(keys)).once().refuses(&["`on_truncate` cannot keep any rows"]);
    }
    let job = kafka.worker(&mysql.sink("on_truncate = 'ignore'\non_delete = 'ignore'"));
    job.once().succeeds();
    append(&source, &[truncate()]);
    source.once().succeeds();
    job.once().succeeds();
    assert_eq!(mysql.number("SELECT COUNT(*) FROM t"), Some(1));
}
