//! Tests `schema_changes`, `on_truncate`, `on_delete` and `on_error` in the MySQL and Elasticsearch
//! sinks at once.

use serde_json::Value;

use crate::support::{
    Capture, Job, Mysql, MysqlSource, OpenSearch, OracleTable, Release, on_releases, transform,
};

struct TwoSinkPipeline {
    source: MysqlSource,
    mysql: Mysql,
    search: OpenSearch,
    job: Job,
}

impl TwoSinkPipeline {
    /// A pipeline that has copied `t`, with the rows 1, 2 and 3.
    fn with(keys: &str, release: Release) -> Self {
        let (source, mysql, search) =
            (MysqlSource::new(Release::Mysql84), Mysql::on(release), OpenSearch::new());
        source.run("CREATE TABLE t (id INT PRIMARY KEY, v VARCHAR(3)); INSERT t VALUES (1, 'a'), (2, 'b'), (3, 'c')");
        let job = source.job(&(mysql.sink(keys) + &search.sink(keys)));
        job.once().succeeds();
        Self { source, mysql, search, job }
    }

    fn new(keys: &str) -> Self {
        Self::with(keys, Release::Mysql84)
    }

    fn deliver(&self, statements: &str) {
        self.source.run(statements);
        self.job.once().succeeds();
    }

    /// Asserts that both targets have these rows.
    #[track_caller]
    fn assert_rows(&self, columns: &[&str], rows: &str) {
        assert_eq!(
            self.mysql.rows(&format!("SELECT {} FROM t", columns.join(", "))).join(" "),
            rows
        );
        let row = |text: &String| {
            let document: Value = serde_json::from_str(text).unwrap();
            let value = |name: &&str| match &document[*name] {
                Value::Bool(flag) => u8::from(*flag).to_string(),
                Value::Null => "NULL".into(),
                other => other.to_string().replace('"', ""),
            };
            columns.iter().map(value).collect::<Vec<_>>().join("|")
        };
        assert_eq!(self.search.sources("t").iter().map(row).collect::<Vec<_>>().join(" "), rows);
    }

    fn letters(&self) -> Vec<Value> {
        let listed = self.job.call("dead-letters", &["list"]).succeeds().stdout;
        listed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

fn columns_are_added_renamed_and_widened_and_never_dropped(release: Release) {
    let pipeline = TwoSinkPipeline::with("", release);
    pipeline
        .mysql
        .run("ALTER TABLE t MODIFY v VARCHAR(3) NOT NULL DEFAULT 'x' COMMENT 'the user''s,'");
    pipeline.deliver(
        "ALTER TABLE t CHANGE v w VARCHAR(9), ADD n SMALLINT; INSERT t VALUES (4, 'longer', 4)",
    );
    pipeline.assert_rows(&["id", "w", "n"], "1|a|NULL 2|b|NULL 3|c|NULL 4|longer|4");
    let created = pipeline.mysql.rows("SHOW CREATE TABLE t").concat();
    assert!(
        created.contains("`w` varchar(9) NOT NULL DEFAULT 'x' COMMENT 'the user''s,',"),
        "{created}"
    );

    pipeline.deliver("ALTER TABLE t MODIFY n BIGINT; UPDATE t SET n = 1 << 40 WHERE id = 4; ALTER TABLE t DROP w");
    pipeline.assert_rows(&["id", "w", "n"], "1|a|NULL 2|b|NULL 3|c|NULL 4|longer|1099511627776");
    pipeline.job.call("verify", &[]).succeeds();

    pipeline.source.run("ALTER TABLE t MODIFY n DECIMAL(20,2); UPDATE t SET n = 0.25 WHERE id = 1");
    pipeline.job.once().succeeds();
    pipeline.job.call("verify", &[]).succeeds();
    assert_eq!(pipeline.mysql.rows("SELECT n FROM t WHERE id = 1"), ["0.25"]);
}
on_releases!(columns_are_added_renamed_and_widened_and_never_dropped: Mysql84, Mariadb);

#[test]
fn a_renamed_table_takes_its_targets_along() {
    let (old, new) = (
        OracleTable::new("S.T", "ID", "ID NUMBER(9)"),
        OracleTable::new("S.U", "ID", "ID NUMBER(9)"),
    );
    let (mysql, search, mut capture) = (Mysql::new(), OpenSearch::new(), Capture::of(&[&old]));
    let job = Job::new(&(mysql.sink("") + &search.sink("")));
    job.run(capture.commit([old.insert("1")])).succeeds();
    capture
        .commit([old.redo(5, "alter table t rename to u")])
        .define(&new)
        .commit([new.insert("2")]);
    job.run(&capture).succeeds();
    assert_eq!(mysql.rows("SELECT * FROM U"), ["1", "2"]);
    assert_eq!(search.sources("u").len(), 2);
    job.call_on("verify", &capture).succeeds();
}

#[test]
fn schema_changes_can_be_left_to_the_user() {
    let pipeline = TwoSinkPipeline::new("schema_changes = \"stop\"");
    pipeline.source.run("ALTER TABLE t ADD n INT; INSERT t VALUES (4, 'd', 4)");
    for _ in 0..2 {
        let log = pipeline.job.once().stops(&["schema_changes is \"stop\""]).stderr;
        let change = log.trim_end().rsplit_once("run again: ").unwrap().1;
        match change.split_once("/_mapping ") {
            Some((_, body)) => drop(pipeline.search.call("PUT", "t/_mapping", body)),
            None => pipeline.mysql.run(change),
        }
    }
    pipeline.deliver("DELETE FROM t WHERE id < 3");
    pipeline.assert_rows(&["id", "n"], "3|NULL 4|4");
}

#[test]
fn a_truncate_is_ignored_or_stops() {
    let pipeline = TwoSinkPipeline::new("on_truncate = \"ignore\"");
    pipeline.deliver("TRUNCATE t; INSERT t VALUES (3, 'x'), (4, 'd'); DELETE FROM t WHERE id = 4");
    pipeline.job.call("verify", &[]).succeeds();
    pipeline.job.call("resync", &[]).succeeds();
    pipeline.assert_rows(&["id", "v"], "1|a 2|b 3|x");

    let pipeline = TwoSinkPipeline::new("on_truncate = \"stop\"");
    pipeline.deliver("SET sql_mode = ''; ALTER TABLE t MODIFY v ENUM('a', 'b')");
    pipeline.source.run("TRUNCATE t; INSERT t VALUES (4, 'a')");
    pipeline.job.once().stops(&["shop.t was truncated", "cdc-run resync"]);
    pipeline.assert_rows(&["id", "v"], "1|a 2|b 3|");
    pipeline.job.call("resync", &[]).succeeds();
    pipeline.deliver("DO 0");
    pipeline.assert_rows(&["id", "v"], "4|a");
}

#[test]
fn deleted_rows_can_be_kept_even_through_a_new_copy() {
    let pipeline = TwoSinkPipeline::new("on_delete = \"ignore\"");
    pipeline.deliver("DELETE FROM t WHERE id = 1; UPDATE t SET id = 4 WHERE id = 2");
    pipeline.deliver("SET sql_mode = ''; ALTER TABLE t MODIFY v ENUM('b')");
    pipeline.job.call("verify", &[]).succeeds();
    pipeline.job.call("resync", &[]).succeeds();
    pipeline.assert_rows(&["id", "v"], "1|a 3| 4|b");

    pipeline.source.run("CREATE TABLE bare (n INT)");
    pipeline.job.once().refuses(&["shop.bare has no key", "extract-id"]);
}

#[test]
fn deleted_rows_can_be_marked() {
    let pipeline =
        TwoSinkPipeline::new("on_delete = { set = { deleted = true, why = \"it's gone\" } }");
    pipeline.deliver("DELETE FROM t WHERE id < 3; INSERT t VALUES (2, 'x')");
    pipeline.assert_rows(&["id", "v", "deleted", "why"], "1|a|1|it's gone 2|x|0|NULL 3|c|0|NULL");
    pipeline.job.call("verify", &[]).succeeds();

    pipeline.source.run("SET sql_log_bin = 0; DELETE FROM t WHERE id = 3");
    pipeline.job.call("verify", &[]).stops(&["2 rows differ"]);
    pipeline.job.call("resync", &[]).succeeds();
    pipeline.assert_rows(&["id", "v", "deleted"], "1|a|1 2|x|0 3|c|1");
    pipeline.job.call("verify", &[]).succeeds();
}

#[test]
fn a_mark_keeps_the_lob_that_a_delete_lacks_and_needs_no_row() {
    let (mysql, search, table) =
        (Mysql::new(), OpenSearch::new(), OracleTable::new("S.T", "ID", "ID NUMBER(9); L CLOB"));
    let keys = "on_delete = { set = { gone = 1 } }";
    let (job, mut capture) =
        (Job::new(&(mysql.sink(keys) + &search.sink(keys))), Capture::of(&[&table]));
    job.run(capture.commit([table.insert("1|lob")])).succeeds();
    job.run(capture.commit([table.delete("1|_"), table.delete("2|_")])).succeeds();
    assert_eq!(mysql.rows("SELECT * FROM T"), ["1|lob|1"]);
    assert_eq!(search.sources("t"), [r#"{"ID":1,"L":"lob","gone":1}"#]);
    for keys in
        ["on_delete = { set = {} }", "on_delete = \"keep\"", "on_delete = { set = { id = 1 } }"]
    {
        Job::new(&mysql.sink(keys)).run(&capture).refuses(&["job.toml:"]);
    }
}

fn refused_rows_are_set_aside_and_a_retry_writes_what_the_source_has_by_then(release: Release) {
    let pipeline = TwoSinkPipeline::with("on_error = \"dead-letter\"", release);
    pipeline.mysql.run("ALTER TABLE t ADD n TINYINT");
    pipeline.search.call("PUT", "t/_mapping", r#"{"properties":{"n":{"type":"byte"}}}"#);
    pipeline.deliver(
        "ALTER TABLE t ADD n INT; BEGIN; INSERT t VALUES (4, 'd', 999), (5, 'e', 5), (6, 'f', 999), (7, 'g', 999); \
         UPDATE t SET n = 1 WHERE id = 1; COMMIT",
    );
    pipeline.assert_rows(&["id", "n"], "1|1 2|NULL 3|NULL 5|5");
    let letters = pipeline.letters();
    let is_mysql_refusal = |letter: &&Value| {
        letter["sink"] == "mysql" && letter["cause"].as_str().unwrap().contains("does not fit")
    };
    assert_eq!((letters.len(), letters.iter().filter(is_mysql_refusal).count()), (6, 3));

    pipeline.source.run("SET sql_log_bin = 0; DELETE FROM t WHERE id = 2; SET sql_log_bin = 1");
    pipeline.source.run("DELETE FROM t WHERE id = 4; UPDATE t SET id = 8, n = 8 WHERE id = 6");
    pipeline.job.call("dead-letters", &["retry"]).stops(&["set aside again"]);
    pipeline.assert_rows(&["id", "n"], "1|1 2|NULL 3|NULL 5|5 8|8");
    assert!(
        pipeline
            .letters()
            .iter()
            .map(|letter| &letter["event"]["after"]["id"])
            .eq([7, 7].map(Value::from).iter())
    );

    let mut run = pipeline.job.spawn(&[]);
    run.until_logged("starts from");
    pipeline.job.call("dead-letters", &["drop"]).succeeds();
    assert!(pipeline.letters().is_empty());
    pipeline.source.run("INSERT t VALUES (9, 'i', 999)");
    run.until("it sets the next aside", |_| pipeline.letters().len() == 2);
    run.stop().succeeds();
}
on_releases!(refused_rows_are_set_aside_and_a_retry_writes_what_the_source_has_by_then: Mysql84, Mariadb);

#[test]
fn a_retry_mends_the_old_key_and_the_new_of_a_transforms_letter() {
    let (source, mysql) = (MysqlSource::new(Release::Mysql84), Mysql::new());
    source.run(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT); INSERT t VALUES (1, 1); CREATE TABLE u LIKE t",
    );
    let divide = transform("compute", "columns = { part = \"CAST(6 / n AS INT)\" }");
    let job = source
        .job(&format!("{divide}tables = [\"t\"]\non_error = \"dead-letter\"\n{}", mysql.sink("")));
    job.once().succeeds();
    source.run("UPDATE t SET id = 2, n = 0");
    job.once().succeeds();
    assert_eq!(mysql.rows("SELECT * FROM t"), ["1|1|6"]);
    mysql.run("INSERT t VALUES (100, 1, 6)");
    job.edit("6 / n", "6 / NULLIF(n, 0)");
    assert!(job.call("dead-letters", &["retry"]).succeeds().stderr.contains("reading shop.t\n"));
    assert_eq!(mysql.rows("SELECT * FROM t"), ["2|0|NULL", "100|1|6"]);
    job.call("dead-letters", &["list"]).prints(&[]);
}
