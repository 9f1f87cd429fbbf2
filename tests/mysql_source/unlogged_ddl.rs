//! Tests DDL that is not in the binlog: under `binlog-do-db` from another default database, or under
//! `sql_log_bin = 0`.

use crate::support::{Mysql, MysqlSource, PRINT, Release, on_releases, transform};

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY, a VARCHAR(9), b VARCHAR(9), size ENUM('s','m')); \
    INSERT t VALUES (1, 'a1', 'b1', 's'), (2, 'a2', 'b2', 'm')";

fn targets_follow_ddl_from_another_default_database(release: Release) {
    let filter = if release.is_57() { "--binlog-do-db=shop" } else { "--binlog-ignore-db=other" };
    let source = MysqlSource::with(release, &[filter]);
    source.run("CREATE DATABASE other");
    for (unlogged, then) in [
        ("TRUNCATE shop.t", "DO 0"),
        ("TRUNCATE shop.t", "INSERT t VALUES (1, 'x', 'y', 's')"),
        ("ALTER TABLE shop.t MODIFY a VARCHAR(9) AFTER b", "INSERT t VALUES (3, 'b3', 'a3', 's')"),
        ("ALTER TABLE shop.t MODIFY size ENUM('m','s')", "UPDATE t SET a = 'x'"),
        ("ALTER TABLE shop.t ADD n INT DEFAULT 7", "DO 0"),
        ("ALTER TABLE shop.t ADD n INT", "DELETE FROM t WHERE id = 2; ALTER TABLE t DROP n"),
        (
            "DROP TABLE shop.t; CREATE TABLE shop.t (id INT PRIMARY KEY, c INT)",
            "INSERT t VALUES (2, 2)",
        ),
        (
            "DO SLEEP(1.1); CREATE TABLE new LIKE shop.t; INSERT new SELECT * FROM shop.t WHERE id = 1; \
             RENAME TABLE shop.t TO old, new TO shop.t",
            "DO 0",
        ),
    ] {
        source.run(&format!("DROP TABLE IF EXISTS t; {TABLE}"));
        let (job, target) = source.mirror("");
        source.run(&format!("USE other; {unlogged}; USE shop; {then}"));
        job.once().succeeds();
        println!("{unlogged}; {then}");
        source.assert_equals(&target, &["t"]);
    }
}
on_releases!(targets_follow_ddl_from_another_default_database: Default57, Default84, Mariadb);

#[test]
fn ddl_on_other_tables_copies_nothing_and_a_running_pipeline_notices_its_own() {
    let source = MysqlSource::with(Release::Default57, &["--binlog-do-db=shop"]);
    source.run(&format!("{TABLE}; CREATE DATABASE other"));
    let (job, target) = source.mirror("");
    source.run(
        "USE other; CREATE TABLE u (n INT); TRUNCATE u; INSERT shop.t VALUES (3, 'a', 'b', 's'); \
         USE shop; ALTER TABLE t ADD n INT; FLUSH TABLES; UPDATE t SET n = 1",
    );
    let log = job.once().succeeds().stderr;
    assert!(!log.contains("copied") && !log.contains("backfill"), "{log}");
    source.assert_equals(&target, &["t"]);
    let mut run = job.spawn(&[]);
    run.until_logged("starts from");
    source.run("USE other; TRUNCATE shop.t");
    run.until("the target is empty", |_| target.number("SELECT COUNT(*) FROM t") == Some(0));

    job.edit("\"shop.*\"", "\"shop.*\", \"other.u\"");
    drop(run);
    source.run("GRANT SELECT ON other.u TO cdc@'127.0.0.1'");
    job.once().stops(&["keeps the changes to other.u out of its binlog", "binlog-do-db = other"]);
}

#[test]
fn a_temporary_table_copies_nothing_and_a_parents_new_key_is_noticed() {
    let source = MysqlSource::with(Release::Default84, &["--binlog-do-db=shop"]);
    source.run(
        "CREATE DATABASE other; CREATE TABLE g (id INT PRIMARY KEY); CREATE TABLE p LIKE g; \
         CREATE TABLE c (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES p (id) ON DELETE CASCADE); \
         INSERT g VALUES (1), (2), (3); INSERT p TABLE g; INSERT c TABLE g; DO SLEEP(2)",
    );
    let target = Mysql::new();
    let job = source.job(&target.sink(""));
    job.edit("shop.*", "shop.c");
    job.once().succeeds();
    source.run(
        "CREATE TEMPORARY TABLE scratch (n INT); DROP TABLE scratch; DELETE FROM c WHERE id = 1",
    );
    let log = job.once().succeeds().stderr;
    assert!(!log.contains("backfill"), "{log}");
    let mut run = job.spawn(&[]);
    run.until_logged("starts from");
    source.run(
        "USE other; ALTER TABLE shop.p ADD FOREIGN KEY (id) REFERENCES shop.g (id) ON DELETE CASCADE; \
         DELETE FROM shop.g WHERE id = 3",
    );
    run.until("the child is deleted", |_| target.rows("SELECT * FROM c") == ["2"]);
}

fn a_masked_value_never_comes_out_under_another_name(release: Release) {
    let source = MysqlSource::new(release);
    source.run(TABLE);
    let job = source.job(&(transform("rename", r#"drop = ["a"]"#) + PRINT));
    job.once().succeeds();
    source.run(
        "SET sql_log_bin = 0; ALTER TABLE t MODIFY a VARCHAR(9) AFTER b; SET sql_log_bin = 1; \
         INSERT t (id, a, b) VALUES (3, 'secret', 'open'); ALTER TABLE t ADD n INT",
    );
    let printed = job.once().succeeds().stdout;
    assert!(printed.contains(r#"id=3  b="open""#) && !printed.contains("secret"), "{printed}");
}
on_releases!(a_masked_value_never_comes_out_under_another_name: Default57, Default84);
