//! Tests that targets follow DDL, which logs no row events even when it changes rows.

use crate::support::{Job, Mysql, MysqlSource, PRINT, Release, on_releases, transform};

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY, size ENUM('s','m','l'), price DECIMAL(6,2)); \
    INSERT t VALUES (1, 's', 1.25), (2, 'm', 2.55), (3, 'l', NULL)";

fn mirrored(release: Release) -> (MysqlSource, Job, Mysql) {
    let source = MysqlSource::new(release);
    source.run(TABLE);
    let (job, target) = source.mirror("");
    (source, job, target)
}

/// Alters the table as gh-ost does, with changes to its rows meanwhile.
fn alter_online(source: &MysqlSource, clauses: &str) {
    source.run(&format!(
        "CREATE /* gh-ost */ TABLE `shop`.`_t_ghc` (id SERIAL); CREATE TABLE _t_gho LIKE t; \
         ALTER TABLE _t_gho {clauses}; INSERT _t_ghc VALUES (); \
         INSERT IGNORE _t_gho (id, size, price) SELECT id, size, price FROM t; \
         UPDATE t SET price = 9 WHERE id = 1; UPDATE _t_gho SET price = 9 WHERE id = 1; \
         RENAME TABLE t TO _t_del, _t_gho TO t; DROP TABLE _t_ghc, _t_del"
    ));
}

fn each_row_has_the_columns_and_labels_of_its_own_time(release: Release) {
    let source = MysqlSource::new(release);
    source.run(TABLE);
    let job = source.watch();
    source.run("DELETE FROM t WHERE id = 2");
    alter_online(&source, "ADD note TEXT AFTER id");
    source.run(
        "INSERT t VALUES (4, 'n', 'm', 4); ALTER TABLE t DROP price, CHANGE note text TEXT, \
         MODIFY size ENUM('s','m','l','xl') FIRST; INSERT t VALUES ('xl', 5, 'o'); DROP TABLE t",
    );
    job.once().prints(&[
        r#"-D t  id=2  size="m"  price=2.55"#,
        r#"-U t  id=1  size="s"  price=1.25"#,
        r#"+U t  id=1  size="s"  price=9.00"#,
        r#"+I t  id=4  note="n"  size="m"  price=4.00"#,
        r#"+I t  size="xl"  id=5  text="o""#,
    ]);
}
on_releases!(each_row_has_the_columns_and_labels_of_its_own_time);

/// Each statement, with whether the table must be copied again.
const CHANGES: [(&str, bool); 23] = [
    ("ALTER TABLE t ADD a INT AFTER id; INSERT t VALUES (4, 4, 's', 4)", false),
    ("ALTER TABLE t ADD a INT DEFAULT 7", true),
    ("ALTER TABLE t ADD a VARCHAR(9) NOT NULL; UPDATE t SET a = 'x' WHERE id = 1", true),
    ("ALTER TABLE t ADD a INT AS (id * 2)", true),
    ("ALTER TABLE t CHANGE price cost DECIMAL(6,2); UPDATE t SET cost = 5 WHERE id = 1", false),
    ("ALTER TABLE t RENAME COLUMN price TO a; ALTER TABLE t RENAME COLUMN a TO b", false),
    ("ALTER TABLE t DROP price; INSERT t VALUES (4, 's')", false),
    ("ALTER TABLE t DROP price; ALTER TABLE t ADD price DECIMAL(6,2)", true),
    ("ALTER TABLE t DROP price, ADD price DECIMAL(6,2)", true),
    ("ALTER TABLE t MODIFY id BIGINT, MODIFY price DECIMAL(8,2), ADD INDEX (size)", false),
    ("ALTER TABLE t MODIFY price DECIMAL(6,1); ALTER TABLE t MODIFY price DECIMAL(6,2)", true),
    ("SET sql_mode = ''; ALTER TABLE t MODIFY size ENUM('s','l'); SET sql_mode = DEFAULT", true),
    (
        "SET sql_mode = ''; ALTER TABLE t MODIFY price DECIMAL(6,2) NOT NULL; SET sql_mode = DEFAULT",
        true,
    ),
    (
        "UPDATE t SET price = -1; SET sql_mode = ''; ALTER TABLE t MODIFY price DECIMAL(6,2) UNSIGNED; SET sql_mode = DEFAULT",
        true,
    ),
    (
        "ALTER TABLE t ADD a TEXT AS (CONCAT(price)) STORED; ALTER TABLE t MODIFY price DECIMAL(8,2)",
        true,
    ),
    (
        "SET binlog_format = STATEMENT; CREATE TEMPORARY TABLE t (n INT); TRUNCATE t; DROP TEMPORARY TABLE t; SET binlog_format = ROW",
        true,
    ),
    (
        "SET /*M! binlog_alter_two_phase = ON, */ @n = 1; ALTER TABLE t RENAME COLUMN price TO a, ALGORITHM = COPY",
        false,
    ),
    ("TRUNCATE t; INSERT t VALUES (4, 's', 4)", false),
    (
        "ALTER TABLE t PARTITION BY RANGE (id) (PARTITION a VALUES LESS THAN (2), PARTITION b VALUES LESS THAN (9))",
        false,
    ),
    (
        "ALTER TABLE t PARTITION BY RANGE (id) (PARTITION a VALUES LESS THAN (2), PARTITION b VALUES LESS THAN (9)); ALTER TABLE t DROP PARTITION a",
        true,
    ),
    (
        "ALTER TABLE t PARTITION BY HASH (id) PARTITIONS 2; ALTER TABLE t TRUNCATE PARTITION p1",
        true,
    ),
    (
        "CREATE TABLE other.t LIKE t; INSERT other.t VALUES (9, 's', 9); RENAME TABLE t TO other.old, other.t TO t",
        true,
    ),
    ("DROP TABLE t; CREATE TABLE t (id INT PRIMARY KEY, b INT); INSERT t VALUES (2, 2)", true),
];

fn a_target_follows_each_kind_of_change(release: Release) {
    let source = MysqlSource::new(release);
    for (change, is_copied) in CHANGES {
        if release.is_57() && change.contains("RENAME COLUMN") {
            continue;
        }
        source.run("DROP DATABASE IF EXISTS other; CREATE DATABASE other; DROP TABLE IF EXISTS t");
        source.run(TABLE);
        let (job, target) = source.mirror("");
        source.run(change);
        let log = job.once().succeeds().stderr;
        println!("{change}");
        source.assert_equals(&target, &["t"]);
        assert_eq!(log.contains("shop.t is read in full"), is_copied, "{log}");
    }
}
on_releases!(a_target_follows_each_kind_of_change: Mysql84, Mariadb, Default57; Default84, DefaultMariadb);

#[test]
fn ddl_between_a_start_in_the_past_and_a_tables_first_row_is_followed() {
    let source = MysqlSource::new(Release::Mysql84);
    for (change, _) in CHANGES {
        source.run("DROP DATABASE IF EXISTS other; CREATE DATABASE other; DROP TABLE IF EXISTS t");
        let target = Mysql::new();
        source.run(TABLE);
        target.run(&TABLE.replace("ENUM('s','m','l')", "TEXT"));
        let job = source.job(&format!(
            "start = \"{}\"\n{}",
            source.gtids(),
            target.sink("exclusive = true")
        ));
        source.run(change);
        job.once().succeeds();
        println!("{change}");
        source.assert_equals(&target, &["t"]);
    }
}

fn a_running_pipeline_follows_ddl_with_no_row_behind_it(release: Release) {
    let (source, job, target) = mirrored(release);
    let mut run = job.spawn(&[]);
    source.run("ALTER TABLE t ADD a INT NOT NULL DEFAULT 7; CREATE TABLE u (id INT PRIMARY KEY)");
    run.until("the column is filled", |_| target.number("SELECT SUM(a) FROM t") == Some(21));
    run.until("the table is there", |_| target.number("SELECT COUNT(*) FROM u") == Some(0));
    run.stop().succeeds();
}
on_releases!(a_running_pipeline_follows_ddl_with_no_row_behind_it: Mysql84, Default57);

fn a_tools_swap_is_trusted_unless_rows_may_have_gone(release: Release) {
    let (source, job, target) = mirrored(release);
    job.edit("tables = ", "trust_online_changes = ['shop.t']\ntables = ");
    alter_online(&source, "ADD a INT AFTER id");
    assert!(!job.once().succeeds().stderr.contains("copied"));
    source.assert_equals(&target, &["t"]);

    source.run(
        "CREATE TABLE _t_new LIKE t; ALTER TABLE _t_new ADD b INT; \
         CREATE TRIGGER pt_osc_shop_t_del AFTER DELETE ON t FOR EACH ROW DELETE FROM _t_new WHERE id = OLD.id; \
         INSERT _t_new SELECT *, NULL FROM t; DELETE FROM t WHERE id = 3",
    );
    job.once().succeeds();
    source.run("RENAME TABLE t TO _t_old, _t_new TO t; DROP TABLE _t_old; UPDATE t SET size = 's'");
    assert!(!job.once().succeeds().stderr.contains("copied"));
    source.assert_equals(&target, &["t"]);

    alter_online(&source, "ADD UNIQUE (size)");
    job.once().succeeds();
    assert_eq!(target.rows("SELECT id FROM t"), ["1"]);

    source.run("CREATE TABLE _t_new LIKE t; RENAME TABLE t TO _t_old, _t_new TO t");
    job.once().succeeds();
    assert!(target.rows("SELECT id FROM t").is_empty());
    assert_eq!(target.rows("SHOW TABLES"), ["_cdc_run_position", "t"]);
}
on_releases!(a_tools_swap_is_trusted_unless_rows_may_have_gone: Mysql84, Default57, Default84);

#[test]
fn a_tools_swap_that_may_have_lost_or_filled_values_is_copied_again() {
    let source = MysqlSource::new(Release::Mysql84);
    for (before, after, is_copied) in [
        ("ALTER TABLE _t_gho DROP n, MODIFY id BIGINT, ADD INDEX (k)", "DO 0", false),
        (
            "ALTER TABLE _t_gho CONVERT TO CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_ai_ci",
            "DO 0",
            true,
        ),
        ("ALTER TABLE _t_gho ADD CHECK (id > 1)", "DO 0", true),
        ("ALTER TABLE _t_gho ADD c INT; ALTER TABLE _t_gho ALTER c SET DEFAULT 7", "DO 0", true),
        ("ALTER TABLE _t_gho RENAME COLUMN n TO m", "UPDATE _t_gho SET m = NULL", true),
        ("DO 0", "TRUNCATE t", true),
    ] {
        source.run(
            "DROP TABLE IF EXISTS t; CREATE TABLE t (id INT PRIMARY KEY, n INT, k VARCHAR(9) UNIQUE) \
             COLLATE utf8mb4_general_ci; INSERT t (id, k) VALUES (1, 'strasse'), (2, 'straße')",
        );
        let (job, target) = source.mirror("");
        source.run(&format!(
            "CREATE TABLE _t_ghc (n INT); CREATE TABLE _t_gho LIKE t; {before}; \
             INSERT IGNORE _t_gho (id, k) SELECT id, k FROM t; {after}; \
             RENAME TABLE t TO _t_del, _t_gho TO t; DROP TABLE _t_ghc, _t_del"
        ));
        assert_eq!(job.once().succeeds().stderr.contains("is read in full"), is_copied, "{before}");
        source.assert_equals(&target, &["t"]);
    }
}

fn tables_come_and_go(release: Release) {
    let (source, job, target) = mirrored(release);
    source.run(
        "CREATE TABLE made (id INT PRIMARY KEY) SELECT id FROM t; CREATE TABLE bare SELECT size FROM t; \
         CREATE DATABASE other; CREATE TABLE other.moved LIKE t; INSERT other.moved SELECT * FROM t; \
         RENAME TABLE other.moved TO moved; INSERT bare VALUES ('s'); \
         CREATE TABLE parts LIKE t; ALTER TABLE parts PARTITION BY HASH (id) PARTITIONS 1; \
         ALTER TABLE parts EXCHANGE PARTITION p0 WITH TABLE t; CREATE TABLE IF NOT EXISTS made (n INT)",
    );
    job.once().succeeds();
    source.assert_equals(&target, &["t", "made", "bare", "moved", "parts"]);

    source
        .run("ALTER TABLE moved RENAME renamed; DELETE FROM renamed WHERE id = 1; DROP TABLE made");
    let log = job.once().succeeds().stderr;
    assert!(
        log.contains("shop.moved was renamed") && log.contains("shop.made was dropped"),
        "{log}"
    );
    source.assert_equals(&target, &["renamed"]);
    assert_eq!(target.number("SELECT COUNT(*) FROM made, moved"), Some(9));

    source.run("DROP DATABASE shop; CREATE DATABASE shop; USE shop; CREATE TABLE made (id INT PRIMARY KEY); INSERT made VALUES (8)");
    job.once().succeeds();
    assert_eq!(target.rows("SELECT * FROM made"), ["8"]);
}
on_releases!(tables_come_and_go);

fn a_join_follows_ddl_on_either_side(release: Release) {
    let (source, target) = (MysqlSource::new(release), Mysql::new());
    source.run(TABLE);
    source
        .run("CREATE TABLE o (id INT PRIMARY KEY, t INT); INSERT o VALUES (1, 1), (2, 2), (3, 9)");
    let join = r#"table = "o", with = "t", on = { t = "id" }, columns = { price = "price" }"#;
    let job = source.job(&(transform("enrich", join) + &target.sink("tables = [\"o\"]")));
    for change in [
        "DO 0",
        "ALTER TABLE t MODIFY price DECIMAL(6,1); ALTER TABLE t MODIFY price DECIMAL(6,2)",
        "ALTER TABLE o ADD n INT DEFAULT 5; UPDATE t SET price = 8 WHERE id = 1",
        "TRUNCATE t; INSERT t VALUES (9, 's', 9)",
    ] {
        source.run(change);
        job.once().succeeds();
        let right = source.rows("SELECT o.id, price FROM o LEFT JOIN t ON o.t = t.id ORDER BY 1");
        assert_eq!(target.rows("SELECT id, price FROM o"), right, "{change}");
    }
    assert_eq!(target.number("SELECT SUM(n) FROM o"), Some(15));
}
on_releases!(a_join_follows_ddl_on_either_side: Mysql84, Default84);

fn ddl_that_was_kept_out_of_the_binlog_is_noticed_by_its_rows(release: Release) {
    let (source, job, target) = mirrored(release);
    source.run("SET sql_log_bin = 0; ALTER TABLE t ADD a INT DEFAULT 7; SET sql_log_bin = 1");
    source.run("DELETE FROM t WHERE id = 1");
    job.once().succeeds();
    source.assert_equals(&target, &["t"]);
}
on_releases!(ddl_that_was_kept_out_of_the_binlog_is_noticed_by_its_rows: Mysql84, Default57, Default84);

#[test]
fn names_are_read_as_their_session_wrote_them() {
    let source = MysqlSource::with(Release::Mariadb, &["--lower-case-table-names=1"]);
    source
        .run("CREATE TABLE `Tëst ``1` (`a\"b` INT PRIMARY KEY); INSERT `tëst ``1` VALUES (1), (2)");
    let job = source.job(&format!("chunk_rows = 1\n{PRINT}"));
    job.once().prints(&[r#"+I tëst `1  a\"b=1"#, r#"+I tëst `1  a\"b=2"#]);
    source.run(
        "SET sql_mode = ANSI_QUOTES, @cut = CONVERT('TRUNCATE SHOP.\"TëST `1\"' USING latin1); \
         SET NAMES latin1; EXECUTE IMMEDIATE @cut",
    );
    job.once().prints(&["-T tëst `1"]);
}
