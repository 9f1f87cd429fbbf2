//! What the Kafka sink writes, and what it refuses.

use std::fs;

use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
use serde_json::{Value, json};

use crate::file_source::change;
use crate::support::{Job, Kafka, Mysql, PARTITIONS, Release, Source};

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
    job.write("events.jsonl", events.iter().fold(text, |all, own| format!("{all}{own}\n")));
}

pub fn insert(row: Value) -> Value {
    change("t", Value::Null, row)
}

/// Of the messages with this key.
fn values(kafka: &Kafka, key: &str) -> Vec<String> {
    let own = kafka.messages("t").into_iter().filter(|own| own.key == key);
    own.map(|own| own.value.unwrap_or("tombstone".into())).collect()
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
    let (kafka, ids) =
        (Kafka::new(), (0..40).map(|own| json!({"id": "ü".repeat(own % 5) + &own.to_string()})));
    capture(&kafka.sink(""), &ids.clone().map(insert).collect::<Vec<_>>()).once().succeeds();
    kafka.create("peer");
    ids.for_each(|own| kafka.send("peer", Some(&own.to_string()), None));
    let [own, peer] = ["t", "peer"].map(|topic| {
        kafka.messages(topic).into_iter().map(|own| (own.partition, own.key)).collect::<Vec<_>>()
    });
    assert_eq!(own, peer);
    assert_eq!((own[0].0, own[39].0), (0, PARTITIONS - 1));
}

#[test]
fn with_schemas_a_reader_of_debezium_gets_the_types_and_a_worker_the_exact_table() {
    let (source, kafka) = (Source::new(Release::Mysql84), Kafka::new());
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
    job.call("resync", &[]).succeeds();
    job.call("verify", &[]).succeeds();
    job.once().succeeds();
    let counts = [1, 2, 3, 4].map(|id| values(&kafka, &format!(r#"{{"id":{id}}}"#)).len());
    assert_eq!(counts, [1, 2, 3, 1]);
}

#[test]
fn a_topic_that_would_end_with_wrong_rows_is_refused() {
    let (kafka, row) = (Kafka::new(), [insert(json!({"id": 1}))]);
    let keyless = capture(&kafka.sink(""), &row);
    keyless.edit("keys = { '*' = ['id'] }", "");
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
    other.edit("[source]", "name = 'other'\n[source]");
    other.once().stops(&["the topic of the pipeline job"]);
}
