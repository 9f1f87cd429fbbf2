//! Tests the sinks with TLS, logins, several nodes, and servers that go away.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::support::proxy::{self, PacketAction};
use crate::support::status::status_when;
use crate::support::tls::{self, certificates};
use crate::support::{
    Capture, Job, Mysql, MysqlServer, MysqlSource, OpenSearch, OracleTable, Release, on_releases,
};

fn one_row() -> Capture {
    let table = OracleTable::new("S.T", "ID", "ID NUMBER(9)");
    Capture::of(&[&table]).commit([table.insert("1")]).clone()
}

fn mysql_is_reached_through_tls_with_a_private_authority(release: Release) {
    let (folder, [authority, certificate, key]) = (tempfile::tempdir().unwrap(), certificates());
    let options = [("cert", certificate), ("key", key)].map(|(name, pem)| {
        fs::write(folder.path().join(name), pem).unwrap();
        format!("--ssl-{name}={}", folder.path().join(name).display())
    });
    let source = MysqlSource::with(release, &options.each_ref().map(String::as_str));
    source.run(
        "ALTER USER cdc@'127.0.0.1' REQUIRE SSL; CREATE DATABASE copy; GRANT ALL ON copy.* TO cdc@'127.0.0.1'; \
         CREATE TABLE t (id INT PRIMARY KEY); INSERT t VALUES (1)",
    );
    let url = source.server.url(crate::support::USER);
    let job = source.job(&format!("ca_file = \"ca.pem\"\n[[sink]]\ntype = \"mysql\"\nurl = \"{url}/copy\"\nca_file = \"ca.pem\""));
    job.once().refuses(&["job.toml:9", "ca.pem"]);
    job.write("ca.pem", &certificates()[0]);
    job.once().stops(&["invalid peer certificate"]);
    job.write("ca.pem", format!("\u{feff}{}", authority.replace('\n', "\r\n")));
    job.once().succeeds();
    assert_eq!(source.rows("SELECT * FROM copy.t"), ["1"]);
}
on_releases!(mysql_is_reached_through_tls_with_a_private_authority: Mysql84, Mariadb);

#[test]
fn a_cluster_is_reached_through_tls_with_each_kind_of_login() {
    let (tls, authority) = tls::server();
    for (keys, header, is_cloud) in [
        ("user = \"u\"\npassword = \"p@ss:w\"", "Basic dTpwQHNzOnc=", false),
        ("api_key = \"aWQ6a2V5\"", "ApiKey aWQ6a2V5", false),
        ("api_key = \"id:key\"", "ApiKey aWQ6a2V5", true),
    ] {
        let search = OpenSearch::new();
        let (url, job) =
            (proxy::https(&search.url, tls.clone(), header), Job::new(&search.sink("#")));
        // The id names the host's first label apart from the rest.
        let cloud_id = BASE64_STANDARD.encode(url.replace("https://127.", "") + "$127$kibana");
        let place = if is_cloud {
            format!("cloud_id = \"name:{cloud_id}\"")
        } else {
            format!("url = \"{url}\"")
        };
        job.edit(&format!("url = \"{}\"", search.url), &place);
        job.run(&one_row()).stops(&["UnknownIssuer"]);
        job.write("ca.pem", &authority);
        job.edit("#", "ca_file = \"ca.pem\"\n#");
        job.run(&one_row()).stops(&["refused the login"]);
        job.edit("#", keys);
        job.run(&one_row()).succeeds();
        assert_eq!(search.sources("t"), [r#"{"ID":1}"#]);
    }
}

#[test]
fn the_next_node_takes_over_from_one_that_fails() {
    let search = OpenSearch::new();
    let hangs_up = proxy::bulks(&search.url, |body, send| (0, send(body).1));
    let is_busy = proxy::bulks(&search.url, |_, _| (503, String::new()));
    let job = search.job();
    job.edit(
        &format!("\"{}\"", search.url),
        &format!("[\"{hangs_up}\", \"{is_busy}\", \"{}\"]", search.url),
    );
    let log = job.run(&one_row()).succeeds().stderr;
    assert!(
        log.matches("asking the next node").count() == 2 && !log.contains("trying again"),
        "{log}"
    );
    assert_eq!(search.sources("t"), [r#"{"ID":1}"#]);
}

#[test]
fn a_request_that_timed_out_cannot_land_on_a_later_one() {
    let (search, table) =
        (OpenSearch::new(), OracleTable::new("S.T", "ID", "ID NUMBER(9); V NUMBER(9)"));
    let mut first = None;
    let url = proxy::bulks(&search.url, move |body, send| match &first {
        None => (504, first.insert(body.to_owned()).clone()),
        Some(late) => (send(body), send(late)).0,
    });
    let (job, mut capture) = (search.job(), Capture::of(&[&table]));
    job.edit(&search.url, &url);
    job.run(capture.commit([table.insert("1|1"), table.insert("2|1")])).succeeds();
    job.run(capture.commit([table.update("1|1", "1|2"), table.delete("2|1")])).succeeds();
    assert_eq!(search.sources("t"), [r#"{"ID":1,"V":2}"#]);
}

#[test]
fn a_first_run_outlasts_a_deadlock_with_another_that_creates_the_position_table() {
    let (mysql, mut deadlocks) = (Mysql::new(), 0..2);
    let url = proxy::mysql(&mysql.url, move |packet| {
        let creates =
            String::from_utf8_lossy(packet).contains("`_cdc_run_position` (`pipeline` VAR");
        if creates && deadlocks.next().is_some() {
            PacketAction::Deadlock
        } else {
            PacketAction::Pass
        }
    });
    let job = Job::new(&mysql.sink(""));
    job.edit(&mysql.url, &url);
    job.run(&one_row()).succeeds();
    assert_eq!(mysql.rows("SELECT * FROM T"), ["1"]);
}

#[test]
fn a_link_that_dies_silently_is_given_up_with_its_locks() {
    let (mysql, is_first) = (Mysql::new(), AtomicBool::new(true));
    let url = proxy::mysql(&mysql.url, move |packet| {
        let hangs = packet.ends_with(b"COMMIT") && is_first.swap(false, Ordering::SeqCst);
        if hangs { PacketAction::Hang } else { PacketAction::Pass }
    });
    let job = Job::new(&mysql.sink("timeout = \"1s\""));
    job.edit(&mysql.url, &url);
    let log = job.run(&one_row()).succeeds().stderr;
    assert!(log.contains("has not answered for 1s") && !log.contains("Lock wait"), "{log}");
    assert_eq!(mysql.rows("SELECT * FROM T"), ["1"]);
}

fn a_run_waits_for_a_target_that_is_locked_read_only_frozen_or_down(release: Release) {
    let (source, mut mysql) = (
        MysqlSource::new(Release::Mysql84),
        Mysql::of(MysqlServer::start(release, &["--innodb-lock-wait-timeout=3"])),
    );
    mysql.run("CREATE USER app; GRANT SELECT, INSERT, UPDATE, DELETE, CREATE, ALTER ON *.* TO app");
    source.run("CREATE TABLE t (n INT)");
    let job = source.job(&mysql.sink("timeout = \"1s\"\nuser = \"app\""));
    job.once().succeeds();
    let mut run = job.spawn(&[]);
    for (count, (begin, cause, end)) in (1..).zip([
        ("BEGIN; SELECT * FROM t FOR UPDATE", "Lock wait timeout", "COMMIT"),
        ("SET GLOBAL read_only = ON", "--read-only", "SET GLOBAL read_only = OFF"),
    ]) {
        mysql.run(begin);
        source.run("INSERT t VALUES (1)");
        run.until_logged(cause);
        mysql.run(end);
        run.until("the row arrives", |_| mysql.number("SELECT COUNT(*) FROM t") == Some(count));
    }
    mysql.run("LOCK TABLES t WRITE");
    source.run("INSERT t VALUES (1)");
    run.until_logged("is at \"Waiting for table metadata lock\"");
    status_when(&job, &mut run, |status| status["waits_for"] == json!(["sink mysql"]));
    mysql.run("UNLOCK TABLES");
    status_when(&job, &mut run, |status| status["waits_for"] == json!([]));
    assert_eq!(mysql.number("SELECT COUNT(*) FROM t"), Some(3));
    assert!(
        !run.log().contains("has not answered"),
        "a server that waits for a lock is not silent"
    );

    mysql.server.as_ref().unwrap().signal("STOP");
    source.run("INSERT t VALUES (1)");
    run.until_logged("has not answered");
    let mut again = None;
    mysql.restart("KILL", || {
        drop(run);
        again.insert(job.spawn(&[])).until_logged("the pipeline waits for it");
    });
    let mut run = again.unwrap();
    run.until("the row arrives", |_| mysql.number("SELECT COUNT(*) FROM t") == Some(4));
    assert!(run.stop().succeeds().stderr.contains("sink mysql is back"));
}
on_releases!(a_run_waits_for_a_target_that_is_locked_read_only_frozen_or_down: Mysql84, Mariadb);

#[test]
fn tidbs_conflicts_redo_the_batch_and_its_limit_on_rows_stops() {
    for code in [8002, 8005, 8022, 8027, 8028, 8120, 9007, 9008, 8025] {
        let mysql = Mysql::new();
        mysql.run(&format!(
            "CREATE TABLE T (ID INT PRIMARY KEY); CREATE TABLE tries (n INT); INSERT tries VALUES (0); \
             CREATE TRIGGER refuse BEFORE INSERT ON T FOR EACH ROW IF (SELECT n FROM tries) = 0 THEN \
             SIGNAL SQLSTATE '45000' SET MYSQL_ERRNO = {code}; END IF"
        ));
        let job = Job::new(&mysql.sink("allow_triggers = true"));
        let mut run = job.start(&one_row());
        if code == 8025 {
            run.wait().stops(&["S.T (ID=1)", "txn-entry-size-limit"]);
            continue;
        }
        run.until_logged("trying again");
        mysql.run("UPDATE tries SET n = 1");
        run.wait().succeeds();
        assert_eq!(mysql.rows("SELECT * FROM T"), ["1"]);
    }
}
