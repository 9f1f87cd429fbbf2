//! `schema_changes`, `on_truncate`, `on_delete` and `on_error`, in both sinks at once.

use serde_json::Value;

use crate::support::{Capture, Job, Mysql, Release, Search, Source, Table, on_releases, transform};

struct Both {
    source: Source,
    mysql: Mysql,
    search: Search,
    job: Job,
}

impl Both {
    /// It has copied `t`, with the rows 1, 2 and 3.
    fn with(keys: &str, release: Release) -> Self {
        let (source, mysql, search) =
            (Source::new(Release::Mysql84), Mysql::on(release), Search::new());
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

    /// Both targets have these rows.
    #[track_caller]
    fn have(&self, columns: &[&str], rows: &str) {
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
    let both = Both::with("", release);
    both.mysql.run("ALTER TABLE t MODIFY v VARCHAR(3) NOT NULL DEFAULT 'x' COMMENT 'the user''s,'");
    both.deliver(
        "ALTER TABLE t CHANGE v w VARCHAR(9), ADD n SMALLINT; INSERT t VALUES (4, 'longer', 4)",
    );
    both.have(&["id", "w", "n"], "1|a|NULL 2|b|NULL 3|c|NULL 4|longer|4");
    let created = both.mysql.rows("SHOW CREATE TABLE t").concat();
    assert!(
        created.contains("`w` varchar(9) NOT NULL DEFAULT 'x' COMMENT 'the user''s,',"),
        "{created}"
    );

    both.deliver("ALTER TABLE t MODIFY n BIGINT; UPDATE t SET n = 1 << 40 WHERE id = 4; ALTER TABLE t DROP w");
    both.have(&["id", "w", "n"], "1|a|NULL 2|b|NULL 3|c|NULL 4|longer|1099511627776");
    both.job.call("verify", &[]).succeeds();

    both.source.run("ALTER TABLE t MODIFY n DECIMAL(20,2); UPDATE t SET n = 0.25 WHERE id = 1");
    both.job.once().succeeds();
    both.job.call("verify", &[]).succeeds();
    assert_eq!(both.mysql.rows("SELECT n FROM t WHERE id = 1"), ["0.25"]);
}
on_releases!(columns_are_added_renamed_and_widened_and_never_dropped: Mysql84, Mariadb);

#[test]
fn a_renamed_table_takes_its_targets_along() {
    let (old, new) =
        (Table::new("S.T", "ID", "ID NUMBER(9)"), Table::new("S.U", "ID", "ID NUMBER(9)"));
    let (mysql, search, mut capture) = (Mysql::new(), Search::new(), Capture::of(&[&old]));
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
    let both = Both::new("schema_changes = \"stop\"");
    both.source.run("ALTER TABLE t ADD n INT; INSERT t VALUES (4, 'd', 4)");
    for _ in 0..2 {
        let log = both.job.once().stops(&["schema_changes is \"stop\""]).stderr;
        let change = log.trim_end().rsplit_once("run again: ").unwrap().1;
        match change.split_once("/_mapping ") {
            Some((_, body)) => drop(both.search.call("PUT", "t/_mapping", body)),
            None => both.mysql.run(change),
        }
    }
    both.deliver("DELETE FROM t WHERE id < 3");
    both.have(&["id", "n"], "3|NULL 4|4");
}

#[test]
fn a_truncate_is_ignored_or_stops() {
    let both = Both::new("on_truncate = \"ignore\"");
    both.deliver("TRUNCATE t; INSERT t VALUES (3, 'x'), (4, 'd'); DELETE FROM t WHERE id = 4");
    both.job.call("verify", &[]).succeeds();
    both.job.call("resync", &[]).succeeds();
    both.have(&["id", "v"], "1|a 2|b 3|x");

    let both = Both::new("on_truncate = \"stop\"");
    both.deliver("SET sql_mode = ''; ALTER TABLE t MODIFY v ENUM('a', 'b')");
    both.source.run("TRUNCATE t; INSERT t VALUES (4, 'a')");
    both.job.once().stops(&["shop.t was truncated", "cdc-run resync"]);
    both.have(&["id", "v"], "1|a 2|b 3|");
    both.job.call("resync", &[]).succeeds();
    both.deliver("DO 0");
    both.have(&["id", "v"], "4|a");
}

#[test]
fn deleted_rows_can_be_kept_even_through_a_new_copy() {
    let both = Both::new("on_delete = \"ignore\"");
    both.deliver("DELETE FROM t WHERE id = 1; UPDATE t SET id = 4 WHERE id = 2");
    both.deliver("SET sql_mode = ''; ALTER TABLE t MODIFY v ENUM('b')");
    both.job.call("verify", &[]).succeeds();
    both.job.call("resync", &[]).succeeds();
    both.have(&["id", "v"], "1|a 3| 4|b");

    both.source.run("CREATE TABLE bare (n INT)");
    both.job.once().refuses(&["shop.bare has no key", "extract-id"]);
}

#[test]
fn deleted_rows_can_be_marked() {
    let both = Both::new("on_delete = { set = { deleted = true, why = \"it's gone\" } }");
    both.deliver("DELETE FROM t WHERE id < 3; INSERT t VALUES (2, 'x')");
    both.have(&["id", "v", "deleted", "why"], "1|a|1|it's gone 2|x|0|NULL 3|c|0|NULL");
    both.job.call("verify", &[]).succeeds();

    both.source.run("SET sql_log_bin = 0; DELETE FROM t WHERE id = 3");
    both.job.call("verify", &[]).stops(&["2 rows differ"]);
    both.job.call("resync", &[]).succeeds();
    both.have(&["id", "v", "deleted"], "1|a|1 2|x|0 3|c|1");
    both.job.call("verify", &[]).succeeds();
}

#[test]
fn a_mark_keeps_the_lob_that_a_delete_lacks_and_needs_no_row() {
    let (mysql, search, table) =
        (Mysql::new(), Search::new(), Table::new("S.T", "ID", "ID NUMBER(9); L CLOB"));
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
    let both = Both::with("on_error = \"dead-letter\"", release);
    both.mysql.run("ALTER TABLE t ADD n TINYINT");
    both.search.call("PUT", "t/_mapping", r#"{"properties":{"n":{"type":"byte"}}}"#);
    both.deliver(
        "ALTER TABLE t ADD n INT; BEGIN; INSERT t VALUES (4, 'd', 999), (5, 'e', 5), (6, 'f', 999), (7, 'g', 999); \
         UPDATE t SET n = 1 WHERE id = 1; COMMIT",
    );
    both.have(&["id", "n"], "1|1 2|NULL 3|NULL 5|5");
    let letters = both.letters();
    let is_it = |own: &&Value| {
        own["sink"] == "mysql" && own["cause"].as_str().unwrap().contains("does not fit")
    };
    assert_eq!((letters.len(), letters.iter().filter(is_it).count()), (6, 3));

    both.source.run("SET sql_log_bin = 0; DELETE FROM t WHERE id = 2; SET sql_log_bin = 1");
    both.source.run("DELETE FROM t WHERE id = 4; UPDATE t SET id = 8, n = 8 WHERE id = 6");
    both.job.call("dead-letters", &["retry"]).stops(&["set aside again"]);
    both.have(&["id", "n"], "1|1 2|NULL 3|NULL 5|5 8|8");
    assert!(
        both.letters()
            .iter()
            .map(|own| &own["event"]["after"]["id"])
            .eq([7, 7].map(Value::from).iter())
    );

    let mut run = both.job.spawn(&[]);
    run.until_logged("starts from");
    both.job.call("dead-letters", &["drop"]).succeeds();
    assert!(both.letters().is_empty());
    both.source.run("INSERT t VALUES (9, 'i', 999)");
    run.until("it sets the next aside", |_| both.letters().len() == 2);
    run.stop().succeeds();
}
on_releases!(refused_rows_are_set_aside_and_a_retry_writes_what_the_source_has_by_then: Mysql84, Mariadb);

#[test]
fn a_retry_mends_the_old_key_and_the_new_of_a_transforms_letter() {
    let (source, mysql) = (Source::new(Release::Mysql84), Mysql::new());
    source.run(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT); INSERT t VALUES (1, 1); CREATE TABLE u LIKE t",
    );
    let divide = transform("compute", "columns = { part = \"CAST(6 / n AS INT)\" }");
    let job = source.job(&format!("{divide}on_error = \"dead-letter\"\n{}", mysql.sink("")));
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
