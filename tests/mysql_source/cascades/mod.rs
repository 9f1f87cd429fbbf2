//! Tests that the changes which foreign keys make to child rows come out, though most servers do
//! not log them.

mod random_graphs;

use serde_json::Value;

use crate::support::{Job, Mysql, MysqlSource, PRINT, Release, on_releases};

const FAMILY: &str = "CREATE TABLE p (id INT PRIMARY KEY); CREATE TABLE c (id INT PRIMARY KEY, p INT, note VARCHAR(9)); \
    INSERT p VALUES (1), (2), (3); INSERT c VALUES (1, 1, 'a'), (2, 2, 'b'), (3, 3, 'c')";
const CASCADE: &str =
    "ALTER TABLE c ADD FOREIGN KEY (p) REFERENCES p (id) ON DELETE CASCADE ON UPDATE CASCADE";

/// Runs the statements, and asserts the changes that they give, in any order.
#[track_caller]
fn assert_gives(source: &MysqlSource, job: &Job, statements: &str, right: &[&str]) {
    source.run(statements);
    let (printed, mut right) = (job.once().succeeds().stdout, right.to_vec());
    let mut found: Vec<_> = printed.lines().collect();
    found.sort();
    right.sort();
    assert_eq!(found, right, "{statements}");
}

fn each_action_gives_its_rows_changes(release: Release) {
    let source = MysqlSource::new(release);
    source.run(
        "CREATE DATABASE other; GRANT SELECT ON other.* TO cdc@'127.0.0.1'; \
         CREATE TABLE other.lands (code VARCHAR(9) PRIMARY KEY) CHARSET utf8mb4 COLLATE utf8mb4_unicode_ci; \
         CREATE TABLE other.towns (land VARCHAR(9), n INT, secret INT, PRIMARY KEY (land, n), \
             FOREIGN KEY (land) REFERENCES other.lands (code) ON DELETE CASCADE ON UPDATE CASCADE) \
             CHARSET utf8mb4 COLLATE utf8mb4_unicode_ci; \
         CREATE TABLE staff (id INT PRIMARY KEY, land VARCHAR(9), town INT, boss INT, \
             FOREIGN KEY (land, town) REFERENCES other.towns (land, n) ON DELETE CASCADE ON UPDATE CASCADE, \
             FOREIGN KEY (boss) REFERENCES staff (id) ON DELETE SET NULL) CHARSET utf8mb4 COLLATE utf8mb4_unicode_ci; \
         CREATE TABLE visits (staff INT, FOREIGN KEY (staff) REFERENCES staff (id) ON DELETE CASCADE); \
         INSERT other.lands VALUES ('ss'), ('us'); INSERT other.towns VALUES ('SS ', 1, 0), ('us', 1, 0), ('us', 2, 0); \
         INSERT staff VALUES (1, 'ß', 1, NULL), (2, 'US', 1, 1), (3, 'us', 2, 2), (4, NULL, 2, 4); \
         INSERT visits VALUES (1), (1), (2)",
    );
    let job = source.job(PRINT);
    job.once().succeeds();
    let gives = |statements: &str, right: &[&str]| assert_gives(&source, &job, statements, right);
    gives(
        "UPDATE other.towns SET n = 7 WHERE land = 'us' AND n = 1",
        &[
            r#"-U staff  id=2  land="US"  town=1  boss=1"#,
            r#"+U staff  id=2  land="US"  town=7  boss=1"#,
        ],
    );
    gives(
        "DELETE FROM other.lands WHERE code = 'ss'",
        &[
            r#"-D staff  id=1  land="ß"  town=1  boss=null"#,
            r#"-U staff  id=2  land="US"  town=7  boss=1"#,
            r#"+U staff  id=2  land="US"  town=7  boss=null"#,
            "-D visits  staff=1",
            "-D visits  staff=1",
        ],
    );
    gives(
        "UPDATE other.lands SET code = 'US'",
        &[
            r#"-U staff  id=3  land="us"  town=2  boss=2"#,
            r#"+U staff  id=3  land="US"  town=2  boss=2"#,
        ],
    );
    gives("SET foreign_key_checks = 0; DELETE FROM other.towns; SET foreign_key_checks = 1", &[]);
    gives(
        "BEGIN; DELETE FROM staff; ROLLBACK; DELETE FROM staff WHERE id = 4",
        &["-D staff  id=4  land=null  town=2  boss=4"],
    );
}
on_releases!(each_action_gives_its_rows_changes: Default57, Mysql80, Default84, Mariadb, DefaultMariadb);

fn a_childs_change_is_in_its_parents_transaction_and_comes_once(release: Release) {
    let source = MysqlSource::new(release);
    source.run(&format!("{FAMILY}; {CASCADE}"));
    let job = source.job("allow_cascades = ['shop.c']\n[[sink]]\ntype = 'print'");
    assert!(!job.once().succeeds().stderr.contains("allow_cascades"));
    source.run("DELETE FROM p WHERE id = 1");
    let printed = job.once().succeeds().stdout;
    let events = printed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let deletes: Vec<_> = events.filter(|event| event["op"] == "d").collect();
    let [one, other] = &deletes[..] else { panic!("{printed}") };
    assert_ne!(one["table"], other["table"]);
    assert_eq!(one["source"]["txId"], other["source"]["txId"]);
}
on_releases!(a_childs_change_is_in_its_parents_transaction_and_comes_once: Default84, Mysql9);

fn a_key_that_comes_or_goes_while_the_run_lags_leaves_no_wrong_row(release: Release) {
    let source = MysqlSource::new(release);
    let name =
        "ALTER TABLE c ADD CONSTRAINT fk FOREIGN KEY (p) REFERENCES p (id) ON DELETE CASCADE";
    for changes in [
        format!("{CASCADE}; DELETE FROM p WHERE id = 1"),
        format!("{name}; DELETE FROM p WHERE id = 1; ALTER TABLE c DROP FOREIGN KEY fk"),
        format!("{CASCADE}; DELETE FROM p WHERE id = 1; ALTER TABLE c DROP FOREIGN KEY c_ibfk_1"),
        format!(
            "{CASCADE}; RENAME TABLE p TO q; ALTER TABLE q CHANGE id n INT; UPDATE q SET n = 9 WHERE n = 1; ALTER TABLE q CHANGE n id INT, RENAME p"
        ),
    ] {
        source.run(&format!("DROP TABLE IF EXISTS c, p; {FAMILY}"));
        let target = Mysql::new();
        let job = source.job(&target.sink(""));
        job.edit("shop.*", "shop.c");
        job.once().succeeds();
        for changes in [&*changes, "DELETE FROM p WHERE id = 2"] {
            source.run(changes);
            job.once().succeeds();
            println!("{changes}");
            source.assert_equals(&target, &["c"]);
        }
    }
}
on_releases!(a_key_that_comes_or_goes_while_the_run_lags_leaves_no_wrong_row: Default57, Mysql84);

#[test]
fn ddl_on_a_child_that_keeps_its_values_keeps_its_cached_rows() {
    let source = MysqlSource::new(Release::Default84);
    source.run(&format!("{FAMILY}; {CASCADE}"));
    let job = source.watch();
    let gives = |statements: &str, right: &[&str]| assert_gives(&source, &job, statements, right);
    gives(
        "ALTER TABLE c ADD n INT FIRST, RENAME COLUMN note TO text; DELETE FROM p WHERE id = 1",
        &[r#"-D c  n=null  id=1  p=1  text="a""#, "-D p  id=1"],
    );
    gives(
        "ALTER TABLE c DROP text; ALTER TABLE c RENAME COLUMN p TO parent; DELETE FROM p WHERE id = 2",
        &["-D c  n=null  id=2  parent=2", "-D p  id=2"],
    );
    gives("CREATE TABLE d (c INT, FOREIGN KEY (c) REFERENCES c (id) ON DELETE CASCADE)", &[]);
    gives(
        "INSERT d VALUES (3); DELETE FROM p",
        &["+I d  c=3", "-D d  c=3", "-D c  n=null  id=3  parent=3", "-D p  id=3"],
    );
}

#[test]
fn an_update_that_cannot_be_worked_out_is_made_up_for() {
    let source = MysqlSource::new(Release::Default84);
    source.run(&format!("{FAMILY}; ALTER TABLE c ADD twice INT AS (p * 2); {CASCADE}"));
    let (job, target) = source.mirror("");
    source.run("DELETE FROM p WHERE id = 2");
    assert!(!job.once().succeeds().stderr.contains("backfill"));
    source.run("UPDATE p SET id = 7 WHERE id = 1");
    job.once().succeeds();
    assert_eq!(target.rows("SELECT id, twice FROM c"), ["1|14", "3|6"]);
}

#[test]
fn a_cascade_before_the_first_run_and_after_its_start_is_made_up_for() {
    let (source, target) = (MysqlSource::new(Release::Default84), Mysql::new());
    source.run(&format!("{FAMILY}; {CASCADE}"));
    target.run(FAMILY);
    let (file, offset) = source.end_of_log();
    source.run("DELETE FROM p WHERE id = 1");
    let start = format!("start = {{ file = '{file}', position = {offset} }}\n");
    source.job(&(start + &target.sink("exclusive = true"))).once().succeeds();
    source.assert_equals(&target, &["p", "c"]);
}

#[test]
fn a_resync_cures_the_cached_rows_too() {
    let source = MysqlSource::new(Release::Default84);
    source.run(&format!("{FAMILY}; {CASCADE}"));
    let (job, target) = source.mirror("");
    source.run(
        "SET sql_log_bin = 0; DELETE FROM c WHERE id = 1; UPDATE c SET note = 'x' WHERE id = 2; \
         INSERT c VALUES (4, 3, 'd'); SET sql_log_bin = 1",
    );
    job.call("resync", &["shop.c"]).succeeds();
    source.run("UPDATE p SET id = id + 10");
    job.once().succeeds();
    assert_eq!(target.rows("SELECT * FROM c"), ["2|12|x", "3|13|c", "4|13|d"]);
}

#[test]
fn a_cascade_of_many_batches_gives_each_row_once_across_kills() {
    let source = MysqlSource::new(Release::Default84);
    source.run(
        "CREATE TABLE p (id INT PRIMARY KEY); INSERT p VALUES (1), (2); \
         CREATE TABLE c (id INT PRIMARY KEY, p INT, body TEXT, FOREIGN KEY (p) REFERENCES p (id) ON DELETE CASCADE); \
         CREATE TABLE bare (c INT, FOREIGN KEY (c) REFERENCES c (id) ON DELETE SET NULL); \
         SET cte_max_recursion_depth = 9000; INSERT c WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n \
         WHERE i < 5000) SELECT i, 1 + (i % 50 = 0), REPEAT('x', 10000) FROM n; INSERT bare SELECT c.id FROM c, p WHERE c.id % 9 = 0",
    );
    let (job, target) = source.mirror("");
    let printed = job.check().succeeds().stdout;
    assert!(
        printed.contains("foreign keys cascade to 2 of the tables") && printed.contains(" MB"),
        "{printed}"
    );
    source.run("DELETE FROM p WHERE id = 1");
    for point in ["backlogged:2", "read:3"] {
        assert_eq!(job.crash_at(point, &["job.toml", "--once"]).exit().status, None);
    }
    assert!(!job.once().succeeds().stderr.contains("copied"));
    source.assert_equals(&target, &["p", "c", "bare"]);
}

#[test]
fn a_row_that_a_cascade_moves_to_where_the_load_has_been_is_cached() {
    let (source, target) = (MysqlSource::new(Release::Default84), Mysql::new());
    source.run(
        "CREATE TABLE p (id INT PRIMARY KEY); INSERT p WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 \
         FROM n WHERE i < 300) SELECT i FROM n; CREATE TABLE c (p INT, line INT, PRIMARY KEY (p, line), \
         FOREIGN KEY (p) REFERENCES p (id) ON DELETE CASCADE ON UPDATE CASCADE); INSERT c SELECT id, 1 FROM p",
    );
    let job =
        source.job(&format!("chunk_rows = 10\ncopy_rows_per_second = 100\n{}", target.sink("")));
    job.edit("shop.*", "shop.c");
    let mut run = job.spawn(&[]);
    run.until_logged("starts from");
    // These go on until the load has given up its chunks.
    let mut moved = 0;
    run.until("the table is cached", |run| {
        moved += 1;
        source.run(&format!("DO SLEEP(0.3); UPDATE p SET id = -id WHERE id = {}", 301 - moved));
        run.log().contains("is cached")
    });
    run.until("the table is copied", |_| target.number("SELECT COUNT(*) FROM c") == Some(300));
    run.stop().succeeds();
    source.run("DELETE FROM p WHERE id < 0");
    job.once().succeeds();
    source.assert_equals(&target, &["c"]);
}

#[test]
fn a_parents_minimal_row_image_does_not_stop_the_run_for_good() {
    let source = MysqlSource::new(Release::Mysql84);
    source.run(&format!("{FAMILY}; {CASCADE}; ALTER TABLE p ADD n INT"));
    let (job, target) = source.mirror("");
    let minimal =
        |id| source.run(&format!("SET binlog_row_image = MINIMAL; DELETE FROM p WHERE id = {id}"));
    minimal(1);
    job.once().stops(&["shop.p", "resync"]);
    job.call("resync", &["shop.p"]).succeeds();
    job.once().succeeds();
    source.assert_equals(&target, &["p", "c"]);

    job.edit("shop.*", "shop.c");
    job.once().succeeds();
    minimal(2);
    job.once().succeeds();
    source.assert_equals(&target, &["c"]);
}

#[test]
fn a_delete_is_sent_while_a_table_that_was_never_copied_is_cached_again() {
    let (source, target) = (MysqlSource::new(Release::Default84), Mysql::new());
    source.run(&format!("{FAMILY}; {CASCADE}"));
    target.run(FAMILY);
    let job = source.job(&format!("start = 'latest'\n{}", target.sink("")));
    job.once().succeeds();
    source.run("ALTER TABLE c ADD n INT DEFAULT 1; DELETE FROM c WHERE id = 1");
    job.once().succeeds();
    source.assert_equals(&target, &["c"]);
}

#[test]
fn a_cascade_through_a_table_of_unknown_columns_is_made_up_for() {
    let source = MysqlSource::new(Release::Default84);
    for ending in
        ["ALTER TABLE c DROP FOREIGN KEY c_ibfk_1", "SET foreign_key_checks = 0; DROP TABLE p"]
    {
        source.run(&format!(
            "SET foreign_key_checks = 1; DROP TABLE IF EXISTS c, p, g; {FAMILY}; {CASCADE}; CREATE TABLE g LIKE p; \
             INSERT g TABLE p; ALTER TABLE p ADD FOREIGN KEY (id) REFERENCES g (id) ON DELETE CASCADE"
        ));
        let target = Mysql::new();
        let job = source.job(&target.sink(""));
        job.edit("shop.*", "shop.c");
        job.once().succeeds();
        source
            .run(&format!("ALTER TABLE p ADD e ENUM(x'41'); DELETE FROM g WHERE id = 1; {ending}"));
        job.once().succeeds();
        source.assert_equals(&target, &["c"]);
    }
}

#[test]
fn a_unique_value_that_a_missed_cascade_has_freed_can_be_used_again() {
    let (source, target) = (MysqlSource::new(Release::Default84), Mysql::new());
    let unique = "ALTER TABLE c ADD UNIQUE (note)";
    source.run(&format!("{FAMILY}; {unique}"));
    target.run(&format!("{FAMILY}; {unique}"));
    let job = source.job(&target.sink(""));
    job.once().succeeds();
    source.run(&format!("{CASCADE}; DELETE FROM p WHERE id = 1; INSERT c VALUES (4, 2, 'a')"));
    job.once().succeeds();
    source.assert_equals(&target, &["c"]);
}

#[test]
fn a_parent_whose_deletes_are_logged_as_updates_is_refused() {
    let source = MysqlSource::new(Release::DefaultMariadb);
    source.run(&format!("{FAMILY}; ALTER TABLE p ADD SYSTEM VERSIONING; {CASCADE}"));
    let job = source.job(PRINT);
    job.edit("shop.*", "shop.c");
    job.once().stops(&["changes to shop.p cascade", "DROP SYSTEM VERSIONING"]);
}
