//! Tests TLS, logins, client properties, topic settings, and a cluster that goes away.

use std::sync::atomic::Ordering::SeqCst;

use serde_json::json;

use crate::kafka::debezium::{ORDER_JOIN, send};
use crate::support::events::{append, capture, insert};
use crate::support::status::{address, status_when};
use crate::support::{
    Kafka, KafkaGateway, Mysql, MysqlSource, OpenSearch, PRINT, Release, request, tls,
};

#[test]
fn both_ends_log_in_through_tls_and_topics_are_made_compacted() {
    let (mut kafka, (tls, authority)) = (Kafka::mocked(), tls::server());
    let gateway = KafkaGateway::in_front_of(&mut kafka, Some(tls));
    let login = "user = 'cdc'\npassword = 's3cret'\nca_file = 'ca.pem'\n";
    let jobs = [
        capture(&kafka.sink(login), &[insert(json!({"id": 1}))]),
        kafka.worker(&format!("{login}{PRINT}")),
    ];
    let outcomes = jobs.map(|job| {
        job.write("ca.pem", tls::server().1);
        job.once().stops(&["cannot log in to Kafka", "certificate verify failed"]);
        job.write("ca.pem", format!("\u{feff}{}", authority.replace('\n', "\r\n")));
        job.edit("s3cret", "n0t-it");
        assert!(
            !job.once().stops(&["cannot log in to Kafka", "password"]).stderr.contains("n0t-it")
        );
        job.edit("n0t-it", "s3cret");
        job.command(&["job.toml", "--once", "--verbose"]).wait().succeeds()
    });
    assert_eq!(outcomes[1].stdout, "+I t  id=1\n");
    assert!(outcomes.iter().all(|outcome| !outcome.stderr.contains("s3cret")));
    let settings = gateway.settings.lock().unwrap();
    assert_eq!(
        settings.values().map(|topic| &topic["cleanup.policy"]).collect::<Vec<_>>(),
        ["compact"; 2]
    );
}

#[test]
fn both_ends_outlast_an_outage_and_a_link_that_breaks_during_the_login() {
    let (mut kafka, (tls, authority)) = (Kafka::mocked(), tls::server());
    let (gateway, source) =
        (KafkaGateway::in_front_of(&mut kafka, Some(tls)), MysqlSource::new(Release::Mysql84));
    source.run("CREATE TABLE t (id INT PRIMARY KEY); INSERT t VALUES (1)");
    let login = "user = 'cdc'\npassword = 's3cret'\nca_file = 'ca.pem'\n";
    let jobs = [source.job(&kafka.sink(login)), kafka.worker(&format!("{login}{PRINT}"))];
    jobs.iter().for_each(|job| job.write("ca.pem", &authority));
    gateway.broken_logins.store(4, SeqCst);
    let [mut capture, mut worker] = jobs.each_ref().map(|job| job.spawn(&[]));
    worker.until_printed("+I t  id=1");

    gateway.is_down.store(true, SeqCst);
    source.run("INSERT t VALUES (2)");
    capture.until_logged("the pipeline waits for it");
    worker.until_logged("the pipeline waits for it");
    gateway.broken_logins.store(6, SeqCst);
    gateway.is_down.store(false, SeqCst);
    worker.until_printed("+I t  id=2");
    assert_eq!(gateway.broken_logins.load(SeqCst), 0);
    capture.stop().succeeds();
}

#[test]
fn a_new_leader_that_lags_hides_no_message() {
    let mut kafka = Kafka::mocked();
    let gateway = KafkaGateway::in_front_of(&mut kafka, None);
    capture(&kafka.sink(""), &[insert(json!({"id": 1}))]).once().succeeds();
    gateway.lag(&kafka.topic("t"));
    kafka.worker(PRINT).once().prints(&["+I t  id=1"]);
}

#[test]
fn a_topic_whose_settings_are_hidden_is_refused() {
    let mut kafka = Kafka::mocked();
    let gateway = KafkaGateway::in_front_of(&mut kafka, None);
    send(&kafka, "t", None, Some(json!({"id": 1})));
    gateway.settings.lock().unwrap().insert(kafka.topic("t"), [].into());
    let job = kafka.worker(&format!("timeout = '3s'\n{PRINT}"));
    job.once().stops(&[&kafka.topic("t"), "the right DescribeConfigs"]);
}

#[test]
fn a_topic_that_is_deleted_under_the_sink_does_not_come_back_with_only_the_later_rows() {
    let (source, kafka) = (MysqlSource::new(Release::Mysql84), Kafka::mocked());
    source.run("CREATE TABLE t (id INT PRIMARY KEY); INSERT t VALUES (1)");
    let job = source.job(&kafka.sink("properties = { topic.metadata.propagation.max.ms = 3000 }"));
    let mut run = job.spawn(&[]);
    status_when(&job, &mut run, |status| {
        status["sinks"][0]["changes"] == 1 && status["position"].is_string()
    });
    kafka.mock().delete_topic(&kafka.topic("t"));
    source.run("INSERT t VALUES (2)");
    run.exit().stops(&["did not take the message"]);
    job.once().stops(&["is gone", "resync"]);
}

#[test]
fn mistakes_in_the_keys_are_named_and_show_no_secret() {
    let kafka = Kafka::mocked();
    for (keys, words) in [
        ("properties = { acks = 0 }", ["job.toml:11", "sets the property `acks`"]),
        ("properties = { 'sasl.pasword' = 's3cret' }", ["job.toml:11", "sasl.pasword"]),
        ("properties = { linger.ms = 'soon' }", ["job.toml:11", "linger.ms"]),
        ("password = 's3cret'", ["job.toml:11", "both `user` and `password`"]),
        ("pasword = 's3cret'", ["job.toml:11", "did you mean `password`"]),
    ] {
        assert!(!capture(&kafka.sink(keys), &[]).once().refuses(&words).stderr.contains("s3cret"));
    }
    let job = kafka.worker(PRINT);
    job.edit("brokers = '", "brokers = 'cdc:s3cret@");
    assert!(!job.once().refuses(&["`brokers` is host:port"]).stderr.contains("s3cret"));

    kafka.create("orders");
    let job = kafka.worker(PRINT);
    job.edit(".*'", ".ordrs'");
    job.once().refuses(&[
        "job.toml:5",
        "no topic matches",
        &format!("did you mean `{}`", kafka.topic("orders")),
    ]);
}

#[test]
fn a_join_is_refused_on_a_topic_that_is_not_compacted() {
    let mut kafka = Kafka::mocked();
    let gateway = KafkaGateway::in_front_of(&mut kafka, None);
    send(&kafka, "products", None, Some(json!({"id": 1, "name": "kettle"})));
    send(&kafka, "orders", None, Some(json!({"id": 1, "product": 1})));
    gateway.set(&kafka.topic("products"), "cleanup.policy", "compact");
    let job = kafka.worker(&format!("{ORDER_JOIN}{PRINT}"));
    for policy in ["delete", "compact,delete"] {
        gateway.set(&kafka.topic("orders"), "cleanup.policy", policy);
        job.check().refuses(&["orders, which is not compacted", policy, "before Kafka"]);
    }
    kafka.worker(PRINT).check().succeeds();
    gateway.set(&kafka.topic("orders"), "cleanup.policy", "compact");
    assert!(job.once().succeeds().stdout.contains(r#"+I orders  id=1  product=1  name="kettle""#));

    send(&kafka, "products", None, Some(json!({"id": 1, "name": "pot"})));
    let partition = kafka.messages("products")[0].partition;
    kafka.mock().delete_before(&kafka.topic("products"), partition, 1);
    job.once().stops(&["has lost its first 1 messages", "on_expired = \"ignore\""]);
    job.edit("group", "on_expired = 'ignore'\ngroup");
    assert!(job.once().succeeds().stdout.contains(r#"+I orders  id=1  product=1  name="pot""#));
}

#[test]
fn a_first_load_that_outlasts_the_tombstones_stops() {
    let mut kafka = Kafka::mocked();
    let (gateway, topic) = (KafkaGateway::in_front_of(&mut kafka, None), kafka.topic("t"));
    send(&kafka, "t", None, Some(json!({"id": 1})));
    kafka.leave_gap("t");
    send(&kafka, "t", Some(json!({"id": 1})), Some(json!({"id": 1})));
    gateway.set(&topic, "cleanup.policy", "compact");
    gateway.set(&topic, "delete.retention.ms", "0");
    kafka.worker(PRINT).once().stops(&["further behind than the topic's delete.retention.ms"]);
}

#[test]
fn messages_that_were_deleted_unread_stop_the_workers() {
    let (mut kafka, mysql) = (Kafka::mocked(), Mysql::new());
    let (gateway, topic) = (KafkaGateway::in_front_of(&mut kafka, None), kafka.topic("t"));
    let write = |n| send(&kafka, "t", None, Some(json!({"id": 1, "n": n})));
    write(1);
    let (job, partition) = (kafka.worker(&mysql.sink("")), kafka.messages("t")[0].partition);
    job.once().succeeds();
    (2..=3).for_each(write);
    kafka.mock().delete_before(&topic, partition, 2);
    job.once().stops(&["offsets 1 to 1", "deleted before they were read"]);

    gateway.set(&topic, "cleanup.policy", "compact");
    job.once().stops(&["offsets 1 to 1", "deleted before they were read"]);
    job.edit("group", "on_expired = 'ignore'\ngroup");
    gateway.set(&topic, "delete.retention.ms", "1");
    job.once().stops(&["further behind than the topic's delete.retention.ms"]);
    gateway.set(&topic, "delete.retention.ms", "86400000");
    job.once().succeeds();
    assert_eq!(mysql.rows("SELECT n = 3 FROM t"), ["1"]);

    let late = kafka.worker(PRINT);
    late.edit("group = '", "group = 'late");
    late.once().stops(&["has lost its first 2 messages", "start = \"earliest\""]);
    late.edit("group", "start = 'earliest'\ngroup");
    late.once().prints(&["+I t  id=1  n=3"]);
}

#[test]
fn a_worker_shows_its_partitions_and_waits_for_a_cluster_that_is_away() {
    let kafka = Kafka::mocked();
    let source = capture(&kafka.sink(""), &[insert(json!({"id": 1}))]);
    source.once().succeeds();
    let job = kafka.worker(&format!("timeout = '2s'\n{PRINT}\n[http]\nlisten = '127.0.0.1:0'\n"));
    assert!(job.check().succeeds().stdout.contains("has s.t in 4 partitions"));
    let mut run = job.spawn(&[]);
    let status = status_when(&job, &mut run, |status| {
        status["changes_read"] == 1
            && status["unread_messages"] == 0
            && status["lag_seconds"] == 0.0
    });
    assert_eq!(status["partitions"][3], format!("{}/3", kafka.topic("t")));
    assert!(status["position"].as_str().unwrap().starts_with(&format!("{} 0:", kafka.topic("t"))));
    let metrics = request("GET", &format!("{}/metrics", address(&mut run)), "").unwrap().1;
    assert!(metrics.contains("cdc_run_source_partitions{pipeline=\"job\"} 4"));
    assert!(metrics.contains("cdc_run_source_unread_messages{pipeline=\"job\"} 0"));

    kafka.mock().cluster().broker_down(1).unwrap();
    status_when(&job, &mut run, |status| status["waits_for"] == json!(["the source"]));
    job.check().stops(&["fault"]);
    kafka.mock().cluster().broker_up(1).unwrap();
    append(&source, &[insert(json!({"id": 2}))]);
    source.once().succeeds();
    run.until_printed("+I t  id=2");
    run.stop().succeeds();
}

#[test]
fn a_topic_that_was_made_anew_stops_the_workers_until_the_target_is_emptied_and_resynced() {
    let (kafka, mysql) = (Kafka::mocked(), Mysql::new());
    let write = |id| send(&kafka, "t", None, Some(json!({"id": id})));
    write(1);
    let job = kafka.worker(&mysql.sink(""));
    job.once().succeeds();
    kafka.mock().delete_topic(&kafka.topic("t"));
    job.once().succeeds();
    kafka.create("t");
    write(2);
    job.check().stops(&["fault"]);
    job.once().stops(&["no longer has the group's offsets", "Empty the table's targets"]);
    job.call("verify", &["--repair"]).stops(&["no topic has their keys"]);
    mysql.run("DELETE FROM t");
    job.call("resync", &[]).succeeds();
    job.once().succeeds();
    assert_eq!(mysql.rows("SELECT id = 2 FROM t"), ["1"]);
}

#[test]
fn a_running_worker_goes_on_with_its_other_topics_when_one_is_deleted() {
    let kafka = Kafka::mocked();
    ["t", "u"].iter().for_each(|table| send(&kafka, table, None, Some(json!({"id": 1}))));
    let job = kafka.worker(&format!("timeout = '2s'\n{PRINT}"));
    let mut run = job.spawn(&[]);
    run.until_printed("+I u  id=1");
    kafka.mock().delete_topic(&kafka.topic("u"));
    run.until_logged("starts anew");
    send(&kafka, "t", None, Some(json!({"id": 2})));
    run.until_printed("+I t  id=2");
}

#[test]
fn a_resync_over_expired_messages_is_refused_and_holds_up_no_worker() {
    let (kafka, mysql) = (Kafka::mocked(), Mysql::new());
    (1..=2).for_each(|n| send(&kafka, "t", None, Some(json!({"id": 1, "n": n}))));
    let job = kafka.worker(&mysql.sink(""));
    job.once().succeeds();
    kafka.mock().delete_before(&kafka.topic("t"), kafka.messages("t")[0].partition, 1);
    job.call("resync", &[]).refuses(&["has lost its first 1 messages", "on_expired"]);
    job.once().succeeds();
    job.edit("group", "on_expired = 'ignore'\ngroup");
    job.call("resync", &[]).succeeds();
}

#[test]
fn a_topic_of_debeziums_that_gains_partitions_stops_the_workers_and_their_resync() {
    let (mut kafka, mysql) = (Kafka::mocked(), Mysql::new());
    let gateway = KafkaGateway::in_front_of(&mut kafka, None);
    send(&kafka, "t", None, Some(json!({"id": 1})));
    let job = kafka.worker(&mysql.sink(""));
    job.once().succeeds();
    // The mock cannot add partitions.
    gateway.metadata_edit.set([r#""partitions":4"#, r#""partitions":2"#]).unwrap();
    job.once().stops(&["has got more partitions", "on_new_partitions"]);
    job.call("resync", &[]).stops(&["has got more partitions"]);
    job.edit("group", "on_new_partitions = 'ignore'\ngroup");
    job.once().succeeds();
}

#[test]
fn a_broker_that_keeps_no_metadata_with_offsets_gets_no_worker() {
    let mut kafka = Kafka::mocked();
    KafkaGateway::in_front_of(&mut kafka, None)
        .metadata_edit
        .set([r#"{"format"#, "        "])
        .unwrap();
    send(&kafka, "t", None, Some(json!({"id": 1})));
    assert_eq!(kafka.worker(PRINT).once().stops(&["keeps no metadata with offsets"]).stdout, "");
}

#[test]
fn a_worker_with_no_state_folder_learns_from_its_target_that_the_offsets_are_gone() {
    let (kafka, mysql, search) = (Kafka::mocked(), Mysql::new(), OpenSearch::new());
    for (id, sink) in [(1, search.sink("")), (2, mysql.sink(""))] {
        send(&kafka, "t", None, Some(json!({"id": id})));
        kafka.worker(&sink).call("resync", &[]).succeeds();
        kafka.worker(&sink).once().succeeds();
        // This deletes the group's offsets too.
        kafka.mock().delete_topic(&kafka.topic("t"));
        kafka.create("t");
        send(&kafka, "t", None, Some(json!({"id": 3})));
        kafka.worker(&sink).once().stops(&["Kafka has no offsets of the group", "resync"]);
    }
}
