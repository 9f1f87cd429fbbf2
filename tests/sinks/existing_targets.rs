//! Tests writing to tables and indices that the user has made beforehand.

use serde_json::json;

use crate::support::{
    Capture, Job, Mysql, MysqlServer, MysqlSource, OpenSearch, OracleTable, Release, on_releases,
};

fn a_target_with_the_sources_own_definition_equals_it(release: Release) {
    let source = MysqlSource::with(release, &["--default-time-zone=+08:00"]);
    let target = Mysql::of(MysqlServer::start(release, &["--default-time-zone=-05:00"]));
    let table = "CREATE TABLE `select` (`key` VARCHAR(9) COLLATE utf8mb4_general_ci PRIMARY KEY, \
        n INT NOT NULL AUTO_INCREMENT UNIQUE, login VARCHAR(9) UNIQUE, twice INT AS (y * 2), y YEAR, b BIT(3), \
        e ENUM('1', 'it''s'), s SET('r', 'w'), at TIMESTAMP NOT NULL DEFAULT NOW() ON UPDATE NOW())";
    source.run(&format!("{table}; SET sql_mode = NO_AUTO_VALUE_ON_ZERO, timestamp = 1000"));
    target.run(table);
    source.run(
        "INSERT `select` (`key`, n, login, y, b, e, s, at) VALUES ('a', 0, 'Oslo', 0, 5, '1', 'r,w', 0), \
         ('b ', 1, NULL, 2031, 0, 2, '', DEFAULT)",
    );
    let job = source.job(&target.sink("")).set("TZ", "Europe/Berlin");
    job.once().succeeds();
    source.run("BEGIN; UPDATE `select` SET `key` = 'A', login = NULL WHERE n = 0; UPDATE `select` SET login = 'OSLO' WHERE n = 1; COMMIT");
    job.once().succeeds();
    source.assert_equals(&target, &["select"]);
    job.call("verify", &[]).succeeds();

    target.run("UPDATE `select` SET `key` = 'a' WHERE n = 0; UPDATE `select` SET login = NULL; UPDATE `select` SET login = 'oslo' WHERE n = 0");
    job.call("verify", &["--repair"]).succeeds();
    source.assert_equals(&target, &["select"]);
}
on_releases!(a_target_with_the_sources_own_definition_equals_it: Mysql84, Mariadb);

fn a_value_that_the_column_would_quietly_change_stops_with_its_key(release: Release) {
    let mysql = Mysql::on(release);
    for (number, (column, kind, value, cause)) in [
        ("INT AUTO_INCREMENT UNIQUE", "NUMBER(9)", "NULL", "V is NULL"),
        ("TIMESTAMP NOT NULL DEFAULT NOW()", "DATE", "NULL", "V is NULL"),
        ("YEAR", "NUMBER(9)", "70", "two digits"),
        ("ENUM('s', 'm')", "NUMBER(9)", "2", "another value"),
        ("ENUM('s', 'm')", "VARCHAR2(9)", "M", "another value"),
        ("SET('r', 'w')", "VARCHAR2(9)", "r,W", "another value"),
        ("VARCHAR(2)", "VARCHAR2(9)", "ab  ", "another value"),
        ("VARCHAR(2) CHARSET latin1", "VARCHAR2(9)", "京", "does not fit"),
        ("INT UNSIGNED", "NUMBER(9)", "-1", "does not fit"),
        ("INT CHECK (V > 0)", "NUMBER(9)", "0", "does not fit"),
    ]
    .into_iter()
    .enumerate()
    {
        mysql.run(&format!("CREATE TABLE T{number} (ID INT PRIMARY KEY, V {column})"));
        let table =
            OracleTable::new(&format!("S.T{number}"), "ID", &format!("ID NUMBER(9); V {kind}"));
        mysql
            .job()
            .run(Capture::of(&[&table]).commit([table.insert(&format!("7|{value}"))]))
            .stops(&["(ID=7)", cause]);
    }
}
on_releases!(a_value_that_the_column_would_quietly_change_stops_with_its_key: Mysql84, Mariadb);

fn a_targets_own_key_and_defaults_are_kept_and_a_column_with_none_stops(release: Release) {
    let (mysql, table) =
        (Mysql::on(release), OracleTable::new("S.T", "ID", "ID NUMBER(9); V NUMBER(9)"));
    mysql.run("CREATE TABLE T (own SERIAL PRIMARY KEY, ID INT NOT NULL UNIQUE, V INT, note VARCHAR(9) NOT NULL)");
    let (job, mut capture) =
        (Job::new(&mysql.sink("on_error = \"dead-letter\"")), Capture::of(&[&table]));
    job.run(capture.commit([table.insert("7|1")])).stops(&["give that column a default"]);
    mysql.run("ALTER TABLE T ALTER note SET DEFAULT 'n', AUTO_INCREMENT = 50");
    job.run(&capture).succeeds();
    job.run(capture.commit([table.update("7|1", "7|2")])).succeeds();
    assert_eq!(mysql.rows("SELECT * FROM T"), ["50|7|2|n"]);
}
on_releases!(a_targets_own_key_and_defaults_are_kept_and_a_column_with_none_stops: Mysql84, Mariadb);

#[test]
fn an_index_that_takes_no_documents_stops_and_one_with_a_full_disk_is_waited_for() {
    let (search, table) = (OpenSearch::new(), OracleTable::new("S.T", "ID", "ID NUMBER(9)"));
    search.call("PUT", "v1", &json!({ "aliases": { search.prefix.clone() + "t": {} }, "mappings": { "dynamic": "strict" } }).to_string());
    let (job, mut capture) =
        (Job::new(&search.sink("on_error = \"dead-letter\"")), Capture::of(&[&table]));
    job.run(capture.commit([table.insert("1")])).succeeds();
    let block = |kind: &str, is_on: bool| {
        search.call(
            "PUT",
            "v1/_settings",
            &json!({ format!("index.blocks.{kind}"): is_on }).to_string(),
        )
    };
    block("write", true);
    job.run(capture.commit([table.insert("2")])).stops(&["takes no documents", "403"]);
    block("write", false);
    block("read_only_allow_delete", true);
    let mut run = job.start(&capture);
    run.until_logged("trying again");
    block("read_only_allow_delete", false);
    run.wait().succeeds();
    assert_eq!(search.sources("v1").len(), 2);
}

#[test]
fn a_json_document_is_replaced_and_not_merged_and_extreme_values_are_kept() {
    let (source, search) = (MysqlSource::new(Release::Mysql84), OpenSearch::new());
    source.run(
        r#"SET sql_mode = ''; CREATE TABLE t (id BIGINT UNSIGNED PRIMARY KEY, j JSON, at DATETIME, body TEXT);
        INSERT t VALUES (18000000000000000000, '{"a":1,"b":2}', 0, REPEAT('x', 40000))"#,
    );
    let job = source.job(&search.sink(""));
    job.once().succeeds();
    source.run("UPDATE t SET j = JSON_REMOVE(j, '$.b')");
    job.once().succeeds();
    assert!(search.sources("t")[0].starts_with(
        r#"{"id":18000000000000000000,"j":{"a": 1},"at":"0000-00-00T00:00:00","body":"xxx"#
    ));
    assert_eq!(search.find("t", json!({ "term": { "id": "18000000000000000000" } })).len(), 1);
    job.call("verify", &[]).succeeds();
}
