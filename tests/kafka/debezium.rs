//! Tests workers on topics in the format that Debezium writes.

use serde_json::{Value, json};

use crate::support::events::{change, wrapped};
use crate::support::{Kafka, KafkaGateway, Mysql, OpenSearch, PRINT, transform};

pub const ORDER_JOIN: &str = "[[transform]]\nplugin = 'enrich'\n\
    config = { table = 'orders', with = 'products', on = { product = 'id' }, columns = { name = 'name' }, join = 'inner' }\n";

/// Sends a change with no schemas, and no tombstone.
pub fn send(kafka: &Kafka, table: &str, before: Option<Value>, after: Option<Value>) {
    let key = json!({"id": after.as_ref().or(before.as_ref()).unwrap()["id"]});
    let value = change(table, before.into(), after.into());
    kafka.send(table, Some(&key.to_string()), Some(&value.to_string()));
}

fn with_topics(tables: &[&str]) -> Kafka {
    let kafka = Kafka::new();
    tables.iter().for_each(|table| kafka.create(table));
    kafka
}

#[test]
fn dates_and_decimals_are_decoded_in_rows_and_in_keys_while_partitions_are_at_other_ddl() {
    let (kafka, mysql) = (with_topics(&["t"]), Mysql::new());
    let day = json!({"field": "day", "type": "int32", "name": "io.debezium.time.Date", "optional": false});
    let price = json!({"field": "price", "type": "bytes", "name": "org.apache.kafka.connect.data.Decimal",
        "parameters": {"scale": "2", "connect.decimal.precision": "10"}});
    let (old, new) =
        (json!([day, price]), json!([day, price, {"field": "note", "type": "string"}]));
    let key = |days: i32| {
        json!({"schema": {"type": "struct", "fields": [day]}, "payload": {"day": days}}).to_string()
    };
    let write = |fields, row: Value| {
        let value = wrapped(fields, change("t", Value::Null, row.clone()));
        kafka.send(
            "t",
            Some(&key(row["day"].as_i64().unwrap() as i32)),
            Some(&format!("{value:#}")),
        );
    };
    (0..8).for_each(|days| write(&old, json!({"day": days, "price": "C5s="})));
    write(&new, json!({"day": 1, "price": "zg==", "note": "new"}));
    let job = kafka.worker(&mysql.sink(""));
    job.once().succeeds();
    // Compaction has left only the tombstone.
    kafka.send("t", Some(&key(0)), None);
    job.once().succeeds();
    assert_eq!(
        mysql.rows("SELECT * FROM t LIMIT 2"),
        ["1970-01-02|-0.50|new", "1970-01-03|29.71|NULL"]
    );
    assert_eq!(mysql.number("SELECT COUNT(*) FROM t"), Some(7));
}

#[test]
fn each_change_comes_as_it_is_and_a_dry_run_leaves_the_group_alone() {
    let (kafka, row) = (with_topics(&["t"]), |n| Some(json!({"id": 1, "n": n})));
    send(&kafka, "t", None, row(1));
    send(&kafka, "t", row(1), row(2));
    send(&kafka, "t", row(2), None);
    kafka.send("t", Some(r#"{"id":1}"#), None);
    let (job, rows) = (
        kafka.worker(PRINT),
        ["+I t  id=1  n=1", "-U t  id=1  n=1", "+U t  id=1  n=2", "-D t  id=1  n=2"],
    );
    job.spawn(&["--print=table", "--once"]).wait().prints(&rows);
    assert_eq!(kafka.lag(&["t"]), 4);
    job.once().prints(&rows);
    assert_eq!(kafka.lag(&["t"]), 0);
    kafka.worker(PRINT).once().prints(&[]);

    let late = kafka.worker(&format!("start = 'latest'\n{PRINT}"));
    late.edit("group = '", "group = 'late");
    late.once().prints(&[]);
    send(&kafka, "t", None, row(3));
    late.once().prints(&["+I t  id=1  n=3"]);
}

#[test]
fn a_row_leaves_a_filter_though_compaction_has_taken_the_change_that_says_so() {
    let (kafka, mysql, row) =
        (with_topics(&["t"]), Mysql::new(), |id, n| Some(json!({"id": id, "n": n})));
    (1..=3).for_each(|id| send(&kafka, "t", None, row(id, 50)));
    let job =
        kafka.worker(&format!("{}{}", transform("filter", "where = 'n > 10'"), mysql.sink("")));
    job.once().succeeds();
    kafka.leave_gap("t");
    send(&kafka, "t", row(1, 5), row(1, 4));
    send(&kafka, "t", row(2, 5), row(2, 60));
    job.once().succeeds();
    assert_eq!(mysql.rows("SELECT id + 0e0, n + 0e0 FROM t ORDER BY id"), ["2|60", "3|50"]);
}

#[test]
fn a_row_leaves_a_filter_though_only_a_second_snapshot_says_so() {
    let (kafka, mysql) = (with_topics(&["t"]), Mysql::new());
    let copy = |id: u32, n: u32| {
        let mut value = change("t", Value::Null, json!({"id": id, "n": n}));
        value["op"] = "r".into();
        kafka.send("t", Some(&json!({"id": id}).to_string()), Some(&value.to_string()));
    };
    [(1, 50), (2, 50)].into_iter().for_each(|(id, n)| copy(id, n));
    let job =
        kafka.worker(&format!("{}{}", transform("filter", "where = 'n > 10'"), mysql.sink("")));
    job.once().succeeds();
    copy(1, 5);
    job.once().succeeds();
    assert_eq!(mysql.rows("SELECT id = 2 FROM t"), ["1"]);
    job.spawn(&["--print=table", "--once"]).wait().prints(&["+I t  id=2  n=50"]);
}

#[test]
fn a_header_whose_name_is_no_text_is_passed_over() {
    let kafka = with_topics(&["t"]);
    let value = change("t", Value::Null, json!({"id": 1})).to_string();
    kafka.send_with_header("t", (r#"{"id":1}"#, &value), c"\xfftrace");
    kafka.worker(PRINT).once().prints(&["+I t  id=1"]);
}

#[test]
fn a_rebuilt_inner_join_deletes_the_rows_that_have_lost_their_partners() {
    let (kafka, search) = (with_topics(&["orders", "products"]), OpenSearch::new());
    let (order, product) = (
        |id, product| Some(json!({"id": id, "product": product})),
        |id, name| Some(json!({"id": id, "name": name})),
    );
    for id in 1..=4 {
        send(&kafka, "products", None, product(id, "old"));
        send(&kafka, "orders", None, order(id, id));
    }
    let worker = || kafka.worker(&format!("{ORDER_JOIN}{}", search.sink("")));
    worker().once().succeeds();
    assert_eq!(search.documents("orders").len(), 4);
    send(&kafka, "products", product(1, "old"), None);
    send(&kafka, "products", product(2, "old"), product(2, "new"));
    send(&kafka, "orders", order(3, 3), order(3, 9));
    send(&kafka, "orders", order(4, 4), None);
    worker().once().succeeds();
    assert_eq!(search.sources("orders"), [r#"{"id":2,"product":2,"name":"new"}"#]);
    assert_eq!(search.documents("products").len(), 3);
}

#[test]
fn a_truncate_stops_the_workers_unless_it_is_to_be_ignored() {
    let kafka = with_topics(&["t"]);
    send(&kafka, "t", None, Some(json!({"id": 1})));
    let truncate = json!({"op": "t", "source": {"db": "s", "table": "t"}});
    kafka.send("t", Some("{}"), Some(&truncate.to_string()));
    let job = kafka.worker(PRINT);
    job.once().stops(&["it is a truncate", "copy the table again"]);
    job.edit("group", "on_truncate = 'ignore'\ngroup");
    job.once().succeeds();
    assert_eq!(kafka.lag(&["t"]), 0);
}

#[test]
fn a_message_that_could_give_a_wrong_row_is_named() {
    let (good, other) = (
        change("t", Value::Null, json!({"id": 1})).to_string(),
        change("u", Value::Null, json!({"id": 1})).to_string(),
    );
    for (key, value, words) in [
        (r#"{"id":1}"#, "\0\0\0\0\x07avro", "Avro"),
        (r#"{"id":1}"#, r#"{"id":1,"flat":true}"#, "ExtractNewRecordState"),
        (r#"{"id":1}"#, &other, "a topic of its own"),
        (r#"{"id":2}"#, &good, "its key is not its row's"),
    ] {
        let kafka = with_topics(&["t"]);
        send(&kafka, "t", None, Some(json!({"id": 1})));
        let job = kafka.worker(PRINT);
        let mut run = job.spawn(&[]);
        run.until_printed("+I t  id=1");
        kafka.send("t", Some(key), Some(value));
        run.exit().stops(&["the message at offset", words]);
        assert_eq!(kafka.lag(&["t"]), 1);
    }
    let kafka = Kafka::mocked();
    kafka.send("t", None, Some(&good));
    kafka.worker(PRINT).once().refuses(&["it has no key", "before Kafka"]);
}

#[test]
fn a_group_that_starts_at_the_latest_misses_nothing_of_a_topic_that_comes_later() {
    let kafka = with_topics(&["t", "u"]);
    let job = kafka.worker(&format!("start = 'latest'\n{PRINT}"));
    job.once().prints(&[]);
    send(&kafka, "t", None, Some(json!({"id": 1})));
    job.once().prints(&["+I t  id=1"]);
    send(&kafka, "u", None, Some(json!({"id": 2})));
    kafka.worker(&format!("start = 'latest'\n{PRINT}")).once().prints(&["+I u  id=2"]);
}

#[test]
fn a_lob_whose_last_change_compaction_may_have_taken_stops_the_workers() {
    let (kafka, mysql, row) =
        (with_topics(&["t"]), Mysql::new(), |lob| Some(json!({"id": 1, "lob": lob})));
    send(&kafka, "t", None, row("old"));
    let job = kafka.worker(&mysql.sink(""));
    job.once().succeeds();
    kafka.leave_gap("t");
    send(&kafka, "t", row("__debezium_unavailable_value"), row("__debezium_unavailable_value"));
    job.once().stops(&["s.t (id=1) lacks a column", "copy the table again"]);
    send(&kafka, "t", None, row("new"));
    job.once().succeeds();
    assert_eq!(mysql.rows("SELECT lob FROM t"), ["new"]);
}

#[test]
fn a_running_join_forgets_a_row_that_has_only_a_tombstone_and_takes_markers_for_no_gap() {
    let (mut kafka, mysql) = (Kafka::mocked(), Mysql::new());
    let gateway = KafkaGateway::in_front_of(&mut kafka, None);
    let product = |name| Some(json!({"id": 1, "name": name}));
    send(&kafka, "products", None, product("old"));
    (1..=2).for_each(|id| send(&kafka, "orders", None, Some(json!({"id": id, "product": 1}))));
    for topic in ["orders", "products"].map(|table| kafka.topic(table)) {
        gateway.set(&topic, "cleanup.policy", "compact");
        gateway.set(&topic, "min.compaction.lag.ms", "3600000");
    }
    let job = kafka.worker(&format!("{ORDER_JOIN}{}", mysql.sink("")));
    let mut run = job.spawn(&[]);
    let count = |name| mysql.number(&format!("SELECT COUNT(*) FROM orders WHERE name = '{name}'"));
    run.until("the orders are joined", |_| count("old") == Some(2));
    kafka.leave_gap("products");
    send(&kafka, "products", product("old"), product("new"));
    run.until("the product is renamed", |_| count("new") == Some(2));
    assert!(!run.log().contains("the joins are rebuilt"));

    kafka.send("orders", Some(r#"{"id":1}"#), None);
    run.until("the order is deleted", |_| count("new") == Some(1));
    send(&kafka, "products", product("new"), product("last"));
    run.until("the product is renamed again", |_| count("new") == Some(0));
    assert_eq!(mysql.rows("SELECT id = 2, name FROM orders"), ["1|last"]);
}
