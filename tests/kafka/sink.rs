//! Tests what the Kafka sink writes, and what it refuses.

use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
use serde_json::{Value, json};

use crate::support::events::{append, capture, change, insert, truncate};
use crate::support::status::status_when;
use crate::support::{Kafka, KafkaGateway, Mysql, MysqlSource, PARTITIONS, Release, transform};

/// The values of the messages with this key.
fn values(kafka: &Kafka, key: &str) -> Vec<String> {
    let messages = kafka.messages("t").into_iter().filter(|message| message.key == key);
    messages.map(|message| message.value.unwrap_or("tombstone".into())).collect()
}

#[test]
fn a_new_key_is_a_delete_a_tombstone_and_a_create_and_equal_keys_have_the_same_bytes() {
    let (kafka, row) = (Kafka::new(), |id: Value| json!({"id": id, "v": "é"}));
    let job = capture(
        &kafka.sink(""),
        &[insert(row(json!(7.0))), change("t", row(json!(7)), row(json!(8)))],
    );
    job.check().succeeds();
    job.once().succeeds();
    job.once().succeeds();
    let source = r#""source":{"db":"s","table":"t"}"#;
    assert_eq!(
        values(&kafka, r#"{"id":7}"#),
        [
            format!(r#"{{"before":null,"after":{{"id":7.0,"v":"é"}},"op":"c",{source}}}"#),
            format!(r#"{{"before":{{"id":7,"v":"é"}},"after":null,"op":"d",{source}}}"#),
            "tombstone".into(),
        ]
    );
    assert_eq!(
        values(&kafka, r#"{"id":8}"#),
        [format!(r#"{{"before":null,"after":{{"id":8,"v":"é"}},"op":"c",{source}}}"#)]
    );
}

#[test]
fn each_key_is_where_the_java_partitioner_puts_it() {
    let (kafka, ids) = (
        Kafka::new(),
        (0..40).map(|number| json!({"id": "ü".repeat(number % 5) + &number.to_string()})),
    );
    capture(&kafka.sink(""), &ids.clone().map(insert).collect::<Vec<_>>()).once().succeeds();
    kafka.create("peer");
    ids.for_each(|id| kafka.send("peer", Some(&id.to_string()), None));
    let [ours, peer] = ["t", "peer"].map(|topic| {
        kafka
            .messages(topic)
            .into_iter()
            .map(|message| (message.partition, message.key))
            .collect::<Vec<_>>()
    });
    assert_eq!(ours, peer);
    assert_eq!((ours[0].0, ours[39].0), (0, PARTITIONS - 1));
}

#[test]
fn with_schemas_a_reader_of_debezium_gets_the_types_and_a_worker_the_exact_table() {
    let (source, kafka) = (MysqlSource::new(Release::Mysql84), Kafka::new());
    source.run(
        "CREATE TABLE t (id BIGINT UNSIGNED PRIMARY KEY, price DECIMAL(30,2), raw BLOB, at DATETIME(3), doc JSON, f DOUBLE); \
         INSERT t VALUES (18446744073709551615, 12345678901234567890.12, 'ab', '2020-07-30 15:22:00.5', '{\"a\": 1}', 0.1)",
    );
    source.job(&kafka.sink("schemas = true")).once().succeeds();
    let message = kafka.messages("t").remove(0);
    let key: Value = serde_json::from_str(&message.key).unwrap();
    assert_eq!(
        (&key["payload"], &key["schema"]["fields"][0]["field"]),
        (&json!({"id": u64::MAX}), &json!("id"))
    );

    let (read, worked) = (Mysql::new(), Mysql::new());
    let reader = capture(&read.sink("types = { id = 'decimal(20,0)' }"), &[]);
    reader.write("events.jsonl", message.value.unwrap());
    reader.once().succeeds();
    let query = "SELECT id, CAST(price AS DECIMAL(30,2)), raw, doc, f FROM t";
    assert_eq!(read.rows(query), source.rows(query));
    kafka.worker(&worked.sink("")).once().succeeds();
    source.assert_equals(&worked, &["t"]);
    assert!(worked.columns("t").contains(&"price decimal(30,2)".into()));
}

#[test]
fn a_value_that_the_log_lacks_is_debeziums_placeholder_and_a_worker_keeps_the_old_one() {
    let (kafka, mysql) = (Kafka::new(), Mysql::new());
    let update = change("t", json!({"id": 1, "n": 1}), json!({"id": 1, "n": 2}));
    let job = capture(&kafka.sink(""), &[insert(json!({"id": 1, "n": 1, "lob": "long"})), update]);
    job.once().succeeds();
    assert!(
        values(&kafka, r#"{"id":1}"#)[1].contains(r#""n":2,"lob":"__debezium_unavailable_value""#)
    );
    let worker = kafka.worker(&mysql.sink(""));
    worker.once().succeeds();
    assert_eq!(mysql.rows("SELECT lob, n = 2 FROM t"), ["long|1"]);
    mysql.run("DELETE FROM t");
    worker.call("resync", &[]).succeeds();
    assert_eq!(mysql.rows("SELECT lob, n = 2 FROM t"), ["long|1"]);
    job.call("verify", &[]).succeeds();

    append(&job, &[change("t", json!({"id": 1}), json!({"id": 1, "lob": "new"}))]);
    job.once().stops(&["s.t (id=1) does not carry n", "log all columns"]);
}

#[test]
fn nothing_is_checkpointed_that_the_broker_has_not_taken() {
    let kafka = Kafka::mocked();
    let job = capture(&kafka.sink("timeout = '1s'"), &[insert(json!({"id": 1}))]);
    job.once().succeeds();
    append(&job, &[insert(json!({"id": 2}))]);
    let refuse = |error, times| {
        kafka.mock().cluster().request_errors(RDKafkaApiKey::Produce, &vec![error; times])
    };
    refuse(RDKafkaRespErr::RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE, 1);
    job.once().stops(&[r#"{"id":2}"#, "max.message.bytes"]);

    refuse(RDKafkaRespErr::RD_KAFKA_RESP_ERR_NOT_ENOUGH_REPLICAS, 10_000);
    job.spawn(&[]).until_logged("the pipeline waits for it");
    let mut run = job.spawn(&[]);
    run.until_logged("the pipeline waits for it");
    kafka.mock().cluster().clear_request_errors(RDKafkaApiKey::Produce);
    assert!(run.wait().succeeds().stderr.contains("sink kafka is back"));
    assert_eq!(kafka.messages("t").len(), 2);
}

#[test]
fn a_lost_state_folder_is_refused_and_a_resync_mends_the_topic() {
    let kafka = Kafka::new();
    let job = capture(&kafka.sink(""), &[1, 2, 3].map(|id| insert(json!({"id": id, "v": "old"}))));
    job.once().succeeds();
    let job = capture(
        &kafka.sink(""),
        &[(1, "old"), (2, "new"), (4, "new")].map(|(id, v)| insert(json!({"id": id, "v": v}))),
    );
    job.once().stops(&["another state folder", "resync"]);
    assert!(job.call("verify", &[]).stops(&["differ"]).stdout.contains("1 extra"));
    // The topic could belong to another shard, whose pipeline file has the same name.
    job.call("resync", &[]).stops(&["another state folder", "another shard's", "--take-over"]);
    assert_eq!(kafka.messages("t").len(), 3);
    job.call("resync", &["--take-over"]).succeeds();
    job.call("verify", &[]).succeeds();
    job.once().succeeds();
    let counts = [1, 2, 3, 4].map(|id| values(&kafka, &format!(r#"{{"id":{id}}}"#)).len());
    assert_eq!(counts, [1, 2, 3, 1]);
}

#[test]
fn a_topic_that_would_end_with_wrong_rows_is_refused() {
    let (kafka, row) = (Kafka::new(), [insert(json!({"id": 1}))]);
    let keyless = capture(&kafka.sink(""), &row);
    keyless.edit("['id']", "[]");
    keyless.once().refuses(&["s.t has no key", "extract-id"]);

    kafka.create("used");
    kafka.send("used", Some("k"), Some("another program's"));
    capture(&kafka.sink("").replace("{table}", "used"), &row)
        .once()
        .stops(&["it has messages", "another `topic`"]);

    let job = capture(&kafka.sink(""), &row);
    job.once().succeeds();
    job.edit("partitions", "schemas = true\npartitions");
    job.once().stops(&["`schemas` has changed"]);
    let other = capture(&kafka.sink(""), &row);
    other.set_name("other");
    other.once().stops(&["the topic of the pipeline job"]);
}

#[test]
fn a_truncate_deletes_each_row_and_a_crash_after_it_loses_none() {
    let (kafka, row) = (Kafka::new(), |id, v| json!({"id": id, "v": v}));
    let before = [insert(row(1, "a")), insert(row(2, "a")), change("t", row(2, "a"), Value::Null)];
    let job = capture(&kafka.sink(""), &before);
    job.once().succeeds();
    append(&job, &[insert(row(3, "a")), truncate(), insert(row(3, "b"))]);
    assert_eq!(job.crash_at("acknowledged", &["job.toml"]).wait().status, None);
    job.once().succeeds();
    let first = values(&kafka, r#"{"id":1}"#);
    assert!(first[1].starts_with(r#"{"before":{"id":1,"v":"a"},"after":null,"op":"d","source":"#));
    assert_eq!(first[2..], ["tombstone"]);
    assert_eq!(values(&kafka, r#"{"id":2}"#).len(), 3);
    assert!(values(&kafka, r#"{"id":3}"#).last().unwrap().contains(r#""after":{"id":3,"v":"b"}"#));
}

#[test]
fn a_topic_whose_table_has_no_rows_yet_is_refused_to_a_second_pipeline() {
    let kafka = Kafka::new();
    let shape = json!({"op": "s", "schema": "s", "table": "t", "key": ["id"], "columns": [{"name": "id", "type": "integer"}]});
    capture(&kafka.sink(""), &[shape]).once().succeeds();
    let other = capture(&kafka.sink(""), &[insert(json!({"id": 1}))]);
    other.set_name("shard-2");
    other.once().stops(&["the topic of the pipeline job", "another `topic`"]);
    assert_eq!(kafka.messages("t"), []);
}

#[test]
fn a_truncate_and_a_resync_leave_the_keys_of_another_pipeline_alone() {
    let kafka = Kafka::new();
    let job = capture(&kafka.sink(""), &[insert(json!({"id": 1}))]);
    job.once().succeeds();
    // This simulates a pipeline that has found the topic free at the same moment.
    let value = r#"{"before":null,"after":{"id":2},"op":"c"}"#;
    kafka.send_with_header("t", (r#"{"id":2}"#, value), c"cdc-run.pipeline");
    append(&job, &[truncate()]);
    job.once().succeeds();
    job.call("resync", &[]).succeeds();
    assert_eq!(values(&kafka, r#"{"id":1}"#).last().unwrap(), "tombstone");
    assert_eq!(values(&kafka, r#"{"id":2}"#), [value]);
}

#[test]
fn a_row_that_a_topic_has_taken_can_be_updated_and_leaves_a_workers_filter() {
    let (mut kafka, mysql) = (Kafka::mocked(), Mysql::new());
    let (gateway, topic) = (KafkaGateway::in_front_of(&mut kafka, None), kafka.topic("t"));
    kafka.create("t");
    gateway.set(&topic, "cleanup.policy", "compact");
    gateway.set(&topic, "max.message.bytes", "10000");
    let row = |id, n| json!({"id": id, "n": n, "text": "x".repeat(7000)});
    let job = capture(&kafka.sink(""), &[insert(row(1, 50)), insert(row(2, 50))]);
    let worker = kafka.worker(&(transform("filter", "where = 'n > 10'") + &mysql.sink("")));
    job.once().succeeds();
    worker.once().succeeds();
    append(&job, &[change("t", row(1, 50), row(1, 5)), change("t", row(2, 50), row(2, 60))]);
    job.once().succeeds();
    assert!(kafka.messages("t").into_iter().all(|message| message.value.unwrap().len() < 10_000));
    worker.once().succeeds();
    assert_eq!(mysql.rows("SELECT id = 2, n = 60, LENGTH(text) FROM t"), ["1|1|7000"]);
}

#[test]
fn a_topic_that_lets_rows_expire_is_refused_unless_that_is_meant() {
    let mut kafka = Kafka::mocked();
    let _gateway = KafkaGateway::in_front_of(&mut kafka, None);
    kafka.create("t");
    let job = capture(&kafka.sink("#"), &[insert(json!({"id": 1}))]);
    assert!(job.check().stops(&["fault"]).stdout.contains("its cleanup.policy is delete"));
    job.once().stops(&["its cleanup.policy is delete", "allow_expiry = true"]);
    job.edit("#", "allow_expiry = true");
    job.once().succeeds();

    kafka.mock().delete_before(&kafka.topic("t"), kafka.messages("t")[0].partition, 1);
    append(&job, &[truncate()]);
    job.once().stops(&["truncated after some of its messages had expired"]);
    job.call("resync", &[]).succeeds();

    // Nothing has expired since that truncate.
    append(&job, &[insert(json!({"id": 2})), truncate()]);
    job.once().succeeds();
    assert_eq!(values(&kafka, r#"{"id":2}"#).last().unwrap(), "tombstone");
}

#[test]
fn a_topic_that_someone_has_made_again_stops_the_run_until_a_resync() {
    let kafka = Kafka::mocked();
    let job = capture(&kafka.sink(""), &[1, 2, 3].map(|id| insert(json!({"id": id}))));
    job.once().succeeds();
    kafka.mock().delete_topic(&kafka.topic("t"));
    kafka.create("t");
    append(&job, &[insert(json!({"id": 4}))]);
    job.once().stops(&["made anew", "resync"]);
    job.call("resync", &[]).succeeds();
    job.once().succeeds();
    assert_eq!(kafka.messages("t").len(), 4);
}

#[test]
fn a_topic_that_is_made_again_between_two_changes_stops_the_run() {
    let kafka = Kafka::mocked();
    let job = capture(&kafka.sink(""), &[]);
    job.edit("events.jsonl", "-");
    let mut run = job.spawn(&[]);
    run.feed(&format!("{}\n", insert(json!({"id": 1}))));
    status_when(&job, &mut run, |status| status["sinks"][0]["changes"] == 1);
    kafka.mock().delete_topic(&kafka.topic("t"));
    kafka.create("t");
    run.feed(&format!("{}\n", change("t", json!({"id": 1}), json!({"id": 1}))));
    run.wait().stops(&["made anew", "resync"]);
}
