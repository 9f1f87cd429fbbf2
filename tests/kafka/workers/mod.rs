//! Tests workers that read the topics of a capturing pipeline.

mod backfill;
mod ddl;

use serde_json::{Value, json};

use crate::kafka::debezium::ORDER_JOIN;
use crate::support::events::{append, capture, change, insert};
use crate::support::plugins::UNRULY;
use crate::support::{Kafka, Mysql, MysqlSource, OpenSearch, PRINT, Release, transform};

#[test]
fn what_cannot_be_right_across_partitions_is_refused_at_start() {
    let kafka = Kafka::new();
    let rows =
        [("orders", json!({"id": 1, "product": 1})), ("lines", json!({"id": 1, "product": 1}))];
    capture(&kafka.sink(""), &rows.map(|(table, row)| change(table, Value::Null, row)))
        .once()
        .succeeds();
    for (sections, words) in [
        (transform("extract-id", "columns = ['product']"), "another key"),
        (transform("extract-id", "columns = ['id', 'product']"), "another key"),
        (transform("compute", "columns = { id = 'id % 10' }"), "another key"),
        (transform("mask", "hash = ['id'], key = 'k'"), "another key"),
        (transform("rename", "table = 'all', keys_disjoint = true"), "transform rename"),
        (
            transform(
                "nest",
                "table = 'orders', with = 'lines', on = { id = 'product' }, as = 'lines'",
            ),
            "keeps state",
        ),
        (transform("p.wasm", "stateful = true"), "keeps state"),
        (kafka.sink("").replace("{table}", "out.{table}"), "cannot write to Kafka"),
    ] {
        let job = kafka.worker(&format!("{sections}{PRINT}"));
        job.write("p.wasm", &*UNRULY);
        job.once().refuses(&[words, "before Kafka"]);
    }
    let kept = transform("rename", "columns = { id = 'number' }")
        + &transform("extract-id", "columns = ['number']");
    assert!(
        kafka
            .worker(&format!("{kept}{PRINT}"))
            .once()
            .succeeds()
            .stdout
            .contains("+I orders  number=1")
    );
}

#[test]
fn offsets_move_only_once_the_sinks_have_the_rows() {
    let (kafka, mysql) = (Kafka::new(), Mysql::new());
    capture(&kafka.sink(""), &[1, 2, 3].map(|id| insert(json!({"id": id})))).once().succeeds();
    let job = kafka.worker(&mysql.sink(""));
    assert_eq!(job.crash_at("mysql-written", &["job.toml"]).wait().status, None);
    assert_eq!((kafka.lag(&["t"]), mysql.number("SELECT COUNT(*) FROM t")), (3, Some(0)));
    kafka.worker(&mysql.sink("")).once().succeeds();
    assert_eq!((kafka.lag(&["t"]), mysql.number("SELECT COUNT(*) FROM t")), (0, Some(3)));
}

#[test]
fn a_target_must_tell_keys_apart_that_the_source_takes_for_one() {
    let (source, kafka, mysql) = (MysqlSource::new(Release::Mysql84), Kafka::new(), Mysql::new());
    let table = "CREATE TABLE t (code VARCHAR(9) COLLATE utf8mb4_0900_ai_ci PRIMARY KEY)";
    source.run(&format!("{table}; INSERT t VALUES ('abc'), ('de'), ('f')"));
    mysql.run(table);
    let (capture, job) = (source.job(&kafka.sink("")), kafka.worker(&mysql.sink("")));
    capture.once().succeeds();
    source.run("UPDATE t SET code = UPPER(code)");
    capture.once().succeeds();
    job.once().stops(&["has the collation utf8mb4_0900_ai_ci", "COLLATE utf8mb4_0900_bin"]);
    mysql.run("ALTER TABLE t MODIFY code VARCHAR(9) COLLATE utf8mb4_0900_bin NOT NULL");
    job.once().succeeds();
    assert_eq!(mysql.rows("SELECT code FROM t ORDER BY code"), ["ABC", "DE", "F"]);
}

#[test]
fn workers_that_start_first_follow_new_tables_new_columns_and_a_swap() {
    let (source, kafka, mysql) = (MysqlSource::new(Release::Mysql84), Kafka::new(), Mysql::new());
    let sections = transform("compute", "columns = { tag = \"'one'\" }") + &mysql.sink("");
    let jobs = [(); 2].map(|()| kafka.worker(&sections));
    let mut runs = jobs.each_ref().map(|job| job.spawn(&[]));
    source.run("CREATE TABLE t (id INT PRIMARY KEY, v VARCHAR(3), old INT); CREATE TABLE bare (id INT PRIMARY KEY)");
    source.run("INSERT t WITH RECURSIVE n (id) AS (SELECT 1 UNION SELECT id + 1 FROM n WHERE id < 40) SELECT id, 'a', id FROM n");
    let capture = source.job(&kafka.sink(""));
    capture.once().succeeds();
    let has = |count, condition: &str| {
        mysql.number(&format!("SELECT COUNT(*) FROM t WHERE {condition}")) == Some(count)
    };
    runs[0].until("the rows come", |_| {
        has(40, "TRUE") && mysql.number("SELECT COUNT(*) FROM bare") == Some(0)
    });
    runs.iter_mut().for_each(|run| run.until_logged("this worker has 4 partitions"));

    for (job, run) in jobs.iter().zip(&mut runs) {
        job.edit("'one'", "'two'");
        run.until_logged("the edited pipeline takes over");
    }
    source.run("ALTER TABLE t ADD w INT, DROP old, MODIFY v VARCHAR(20); UPDATE t SET w = id, v = 'much longer' WHERE id > 10");
    capture.once().succeeds();
    runs[0].until("the updates come", |_| has(30, "w = id AND tag = 'two'"));
    runs.into_iter().for_each(|run| drop(run.stop().succeeds()));
    source.assert_equals(&mysql, &["t"]);

    let late = Mysql::new();
    let job = kafka.worker(&late.sink(""));
    job.edit("group = '", "group = 'late");
    job.once().succeeds();
    source.assert_equals(&late, &["t"]);
    assert_eq!(
        late.columns("t"),
        ["id int", "v varchar(20)", "w int"].map(|column| column.replace(" int", " bigint"))
    );
}

#[test]
fn rows_that_a_resync_rewrites_leave_the_filter_of_a_running_worker() {
    let (kafka, mysql, row) =
        (Kafka::new(), Mysql::new(), |id, n| insert(json!({"id": id, "n": n})));
    capture(&kafka.sink(""), &[row(1, 50), row(2, 50)]).once().succeeds();
    let job =
        kafka.worker(&format!("{}{}", transform("filter", "where = 'n > 10'"), mysql.sink("")));
    let (mut run, count) = (job.spawn(&[]), || mysql.number("SELECT COUNT(*) FROM t"));
    run.until("the rows come", |_| count() == Some(2));
    capture(&kafka.sink(""), &[row(1, 5), row(2, 50)]).call("resync", &["--take-over"]).succeeds();
    run.until("one row has left", |_| count() == Some(1));
    assert_eq!(mysql.rows("SELECT id = 2 FROM t"), ["1"]);
}

#[test]
fn a_new_sink_of_a_join_is_filled_and_a_dropped_target_is_refused_until_a_resync() {
    let (kafka, mysql, search) = (Kafka::new(), Mysql::new(), OpenSearch::new());
    let rows = [
        ("products", json!({"id": 1, "name": "kettle"})),
        ("orders", json!({"id": 1, "product": 1})),
    ];
    let source =
        capture(&kafka.sink(""), &rows.map(|(table, row)| change(table, Value::Null, row)));
    source.once().succeeds();
    let sections = format!("{ORDER_JOIN}{}", mysql.sink(""));
    kafka.worker(&sections).once().succeeds();
    let worker = || kafka.worker(&(sections.clone() + &search.sink("")));
    worker().once().succeeds();
    assert_eq!(search.sources("orders"), [r#"{"id":1,"product":1,"name":"kettle"}"#]);

    let job = worker();
    let mut run = job.spawn(&[]);
    run.until_logged("read 1 rows of s.orders");
    job.call("verify", &[]).succeeds();
    job.call("resync", &[]).stops(&["stop every worker first"]);
    worker().call("resync", &[]).stops(&["other workers", "stop them all"]);
    run.stop().succeeds();

    append(&source, &[change("orders", Value::Null, json!({"id": 2, "product": 1}))]);
    source.once().succeeds();
    mysql.run("DROP TABLE orders");
    worker().once().stops(&["orders is gone", "resync"]);
    job.call("verify", &[]).stops(&["rows differ"]);
    job.call("verify", &["--repair"]).succeeds();
    job.call("verify", &[]).succeeds();
    assert_eq!(mysql.rows("SELECT name FROM orders"), ["kettle"; 2]);
}

#[test]
fn a_default_that_came_with_no_event_and_a_name_that_comes_back_stop_both_ends() {
    let shape = |columns| json!({"op": "s", "schema": "s", "table": "t", "key": ["id"], "columns": columns});
    let column =
        |name, backfilled| json!({"name": name, "type": "integer", "backfilled": backfilled});
    let (id, x) = (column("id", false), column("x", false));
    for (later, cause) in [
        (vec![shape(json!([id, x, column("y", true)]))], "y was added with a default"),
        (vec![shape(json!([id])), shape(json!([id, x]))], "x is now the name of another column"),
    ] {
        let (kafka, first) =
            (Kafka::new(), vec![shape(json!([id, x])), insert(json!({"id": 1, "x": 1}))]);
        let job = capture(&kafka.sink(""), &[first, later].concat());
        job.once().stops(&[cause, "resync"]);
        kafka.worker(PRINT).once().stops(&[cause]);
    }
}

#[test]
fn a_resync_that_was_cut_off_is_finished_by_the_next_worker() {
    let (kafka, mysql) = (Kafka::new(), Mysql::new());
    capture(&kafka.sink(""), &[1, 2, 3].map(|id| insert(json!({"id": id})))).once().succeeds();
    let job = kafka.worker(&mysql.sink(""));
    job.once().succeeds();
    mysql.run("DROP TABLE t");
    assert_eq!(job.crash_at("mysql-written", &["resync", "job.toml"]).wait().status, None);
    kafka.worker(&mysql.sink("")).once().succeeds();
    assert_eq!(mysql.number("SELECT COUNT(*) FROM t"), Some(3));
}

#[test]
fn a_renamed_table_stops_the_workers_of_its_old_topic_and_of_its_new_one() {
    let shape = |table, old: Value| json!({"op": "s", "schema": "s", "table": table, "key": ["id"], "renamed_from": old, "columns": [{"name": "id", "type": "integer"}]});
    let kafka = Kafka::new();
    capture(
        &kafka.sink(""),
        &[shape("t", Value::Null), insert(json!({"id": 1})), shape("u", "t".into())],
    )
    .once()
    .stops(&["its table's older rows are in", "resync"]);
    for (topic, cause) in
        [(".t'", "its table now goes to"), (".u'", "its table's older rows are in")]
    {
        let job = kafka.worker(PRINT);
        job.edit(".*'", topic);
        job.once().stops(&[cause]);
    }
}
