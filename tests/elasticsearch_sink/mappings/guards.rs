//! Tests the checks for indices that would lose documents and connections that would leak
//! passwords.

use std::io::{BufRead, BufReader, Write};

use serde_json::json;

use super::{inserted, table};
use crate::support::{Capture, Job, OpenSearch, proxy, request, tls};

fn one_row() -> Capture {
    inserted(&table("V NUMBER(9)"), &["1|1"])
}

/// Asserts that `check` fails, and that its report has these words.
#[track_caller]
fn assert_check_fails(job: &Job, words: &str) {
    let report = job.call_on("check", &one_row()).stops(&["a fault"]).stdout;
    assert!(report.contains(words), "{report}");
}

#[test]
fn what_would_alter_documents_is_refused_by_name() {
    for (index, cause) in [
        (json!({ "settings": { "default_pipeline": "stamp" } }), "index.default_pipeline = stamp"),
        (json!({ "settings": { "final_pipeline": "stamp" } }), "index.final_pipeline = stamp"),
        (json!({ "mappings": { "_source": { "excludes": ["V*"] } } }), "_source.excludes with V"),
        (
            json!({ "mappings": { "_source": { "includes": ["ID"] } } }),
            "_source.includes without V",
        ),
        (json!({ "mappings": { "_source": { "enabled": false } } }), "_source.enabled = false"),
    ] {
        let search = OpenSearch::new();
        search.put_template("_template", index);
        assert_check_fails(&search.job(), cause);
        search.job().run(&one_row()).stops(&[cause, "allow_pipelines = true"]);
    }
}

#[test]
fn a_pipeline_that_is_meant_sees_each_document_once() {
    let (search, old, new) = (OpenSearch::new(), table("N NUMBER(9)"), table("N NUMBER(11,2)"));
    let url = format!("{}/_ingest/pipeline/{}", search.url, search.prefix);
    let append = json!({ "processors": [{ "append": { "field": "seen", "value": ["once"] } }] });
    assert_eq!(request("PUT", &url, &append.to_string()).unwrap().0, 200);
    search.call(
        "PUT",
        "t",
        &json!({ "settings": { "final_pipeline": search.prefix } }).to_string(),
    );
    let (job, mut capture) =
        (Job::new(&search.sink("allow_pipelines = true")), inserted(&old, &["1|1"]));
    let outcome = job.run(capture.define(&new).commit([new.insert("2|1.5")]));
    request("DELETE", &url, "").unwrap();
    outcome.succeeds();
    assert_eq!(
        Vec::from_iter(search.sources("t").iter().map(|source| source.matches("once").count())),
        [1, 1]
    );
}

#[test]
fn an_index_with_a_missing_shard_does_not_pass_for_empty() {
    let (search, table) = (OpenSearch::new(), table("V NUMBER(9)"));
    let limit = "index.routing.allocation.total_shards_per_node";
    let settings = json!({ "settings": { "number_of_shards": 2, limit: 1 } });
    search.call("PUT", "t?wait_for_active_shards=0", &settings.to_string());
    let job = search.job();
    assert_check_fails(&job, "some shards");
    let mut run = job.start(Capture::of(&[&table]).commit([table.truncate()]));
    run.until_logged("some shards");
    search.call("PUT", "t/_settings", &json!({ limit: null }).to_string());
    run.wait().succeeds();
}

#[test]
fn a_delete_is_remembered_for_longer_than_a_request_may_take() {
    for (set, keys, expected) in
        [("1s", "", "600s"), ("1s", "timeout = \"10m\"", "3000s"), ("1d", "", "1d")]
    {
        let search = OpenSearch::new();
        search.call("PUT", "t", &json!({ "settings": { "gc_deletes": set } }).to_string());
        Job::new(&search.sink(keys)).run(&one_row()).succeeds();
        assert_eq!(search.definition("t")["settings"]["index"]["gc_deletes"], expected);
    }
}

/// A clone has what a snapshot has, and like a restored index it begins a new history.
fn clone_index(search: &OpenSearch, from: &str, to: &str) {
    let block = |index: &str, is_on: bool| {
        search.call(
            "PUT",
            &format!("{index}/_settings"),
            &json!({ "index.blocks.write": is_on }).to_string(),
        )
    };
    block(from, true);
    search.call("POST", &format!("{from}/_clone/{}{to}", search.prefix), "");
    block(from, false);
    block(to, false);
}

#[test]
fn a_restored_index_is_refused_until_a_resync() {
    let (search, table) = (OpenSearch::new(), table("V NUMBER(9)"));
    let (job, mut capture) = (search.job(), one_row());
    job.run(&capture).succeeds();
    clone_index(&search, "t", "backup");
    search.call("POST", "t/_close", "");
    search.call("POST", "t/_open", "");
    job.run(capture.commit([table.insert("2|2")])).succeeds();
    search.call("DELETE", "t", "");
    clone_index(&search, "backup", "t");

    let report = job.call_on("check", &capture).stops(&["a fault"]).stdout;
    assert!(report.contains("restored from a backup"), "{report}");
    job.run(capture.commit([table.insert("3|3")]))
        .stops(&["restored from a backup", "cdc-run resync"]);
    job.call_on("resync", &capture).succeeds();
    job.run(capture.commit([table.insert("4|4")])).succeeds();
    assert_eq!(search.sum("t", "V"), 10.0);

    search.call("DELETE", "t", "");
    search.call("PUT", "t", "");
    job.run(capture.commit([table.insert("5|5")])).stops(&["deleted and made again"]);
}

#[test]
fn an_index_that_a_write_has_made_again_is_refused_until_a_resync() {
    let (search, table) = (OpenSearch::new(), table("V NUMBER(9)"));
    let (job, mut capture) = (search.job(), one_row());
    job.run(&capture).succeeds();
    let mut doomed = Some(format!("{}/{}t", search.url, search.prefix));
    let url = proxy::bulks(&search.url, move |body, send| {
        if let Some(index) = doomed.take() {
            request("DELETE", &index, "").unwrap();
        }
        send(body)
    });
    job.edit(&search.url, &url);
    capture.commit([table.insert("2|2")]);
    for _ in 0..2 {
        job.run(&capture).stops(&["deleted and made again while the pipeline ran"]);
    }
    search.call("DELETE", "t", "");
    job.call_on("resync", &capture).succeeds();
    assert_eq!(search.sum("t", "V"), 3.0);
}

#[test]
fn a_claim_that_another_has_overwritten_is_made_again() {
    let (search, table) = (OpenSearch::new(), table("V NUMBER(9)"));
    let mut mapping = Some(format!("{}/{}t/_mapping", search.url, search.prefix));
    let url = proxy::bulks(&search.url, move |body, send| {
        if let Some(url) = mapping.take() {
            let meta = json!({ "_meta": { "cdc_run": { "lineages": { "live/other": "1" } } } });
            request("PUT", &url, &meta.to_string()).unwrap();
        }
        send(body)
    });
    let (job, mut capture) = (search.job(), one_row());
    job.edit(&search.url, &url);
    job.run(&capture).succeeds();
    job.run(capture.commit([table.insert("2|2")])).succeeds();
    assert_eq!(search.sum("t", "V"), 3.0);
}

#[test]
fn check_names_the_privileges_that_the_user_lacks() {
    let search = OpenSearch::new();
    let denial = json!({ "type": "security_exception", "reason": "no permissions" });
    let body = json!({ "error": denial }).to_string();
    let denies_all = proxy::listen(&search.url, move |mut client| {
        BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
        write!(
            client,
            "HTTP/1.1 403 -\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )
    });
    let items = json!({ "items": [{ "delete": { "status": 403, "error": denial } }] });
    let denies_writes = proxy::bulks(&search.url, move |_, _| (200, items.to_string()));
    search.call("PUT", "t", "");
    for url in [denies_all, denies_writes] {
        let job = search.job();
        job.edit(&search.url, &url);
        assert_check_fails(&job, "read, write and manage");
    }
    let before = search.definition("t");
    search.job().call_on("check", &one_row()).succeeds();
    assert_eq!(search.definition("t"), before);
}

#[test]
fn check_asks_whether_a_missing_index_may_be_created() {
    let search = OpenSearch::new();
    let granted =
        json!({ "index": { search.prefix.clone() + "t": { "read": true, "manage": false } } });
    let url = proxy::listen(&search.url, move |mut client| {
        let lines = BufReader::new(&client).lines().map_while(Result::ok);
        let head: String = lines.take_while(|line| !line.is_empty()).collect();
        let (status, body) = match head.split(' ').nth(1) {
            Some("/") => (200, json!({ "version": {} }).to_string()),
            Some("/_security/user/_has_privileges") => (200, granted.to_string()),
            _ => (404, String::new()),
        };
        write!(
            client,
            "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )
    });
    let job = search.job();
    job.edit(&search.url, &url);
    assert_check_fails(&job, "may not manage it");
}

#[test]
fn a_login_needs_tls_unless_that_is_waived() {
    for login in ["user = \"u\"\npassword = \"p\"\n#", "api_key = \"id:key\"\n#"] {
        let search = OpenSearch::new();
        // This address reaches the test's own proxy, and does not count as loopback.
        let url =
            proxy::bulks(&search.url, |body, send| send(body)).replace("127.0.0.1", "0.0.0.0");
        let job = Job::new(&search.sink(login));
        job.edit(&search.url, &url);
        job.run(&one_row()).refuses(&["unencrypted", "https://", "allow_cleartext_password"]);
        job.edit("#", "allow_cleartext_password = true");
        job.run(&one_row()).succeeds();
    }
}

#[test]
fn the_systems_authorities_are_trusted_unless_there_is_a_ca_file() {
    let (search, (server, authority)) = (OpenSearch::new(), tls::server());
    let job = Job::new(&search.sink("api_key = \"key\"\n#")).set("SSL_CERT_FILE", "system.pem");
    job.edit(&search.url, &proxy::https(&search.url, server, "ApiKey key"));
    job.write("system.pem", authority);
    job.call_on("check", &one_row()).succeeds();
    job.write("ca.pem", &tls::certificates()[0]);
    job.edit("#", "ca_file = \"ca.pem\"");
    assert_check_fails(&job, "invalid peer certificate");
}
