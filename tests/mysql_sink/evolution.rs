//! Tests that a MySQL target keeps the source's values through DDL, and never changes them
//! silently.

use crate::support::{
    Capture, Job, Mysql, MysqlServer, MysqlSource, OracleTable, Release, on_releases,
};

/// Creates `t` in the source, and in the target too if asked, and returns a job that has copied it.
fn mirrored(source: &MysqlSource, target: &Mysql, table: &str, is_made_beforehand: bool) -> Job {
    source.run("DROP TABLE IF EXISTS t");
    target.run("DROP TABLE IF EXISTS t, _cdc_run_position");
    source.run(&format!("CREATE TABLE t {table}"));
    if is_made_beforehand {
        target.run(&format!("CREATE TABLE t {table}"));
    }
    let job = source.job(&target.sink(""));
    job.once().succeeds();
    job
}

/// Each is a table, and statements with a run after each.
const MIGRATIONS: &[(&str, &[&str])] = &[
    (
        "(id INT PRIMARY KEY, v VARCHAR(9) NOT NULL DEFAULT '' COMMENT 'a note')",
        &[
            "INSERT t VALUES (1, 'a')",
            "ALTER TABLE t MODIFY v TEXT NOT NULL; INSERT t VALUES (2, REPEAT('b', 99))",
        ],
    ),
    (
        "(id INT PRIMARY KEY, v DATETIME DEFAULT NOW() ON UPDATE NOW())",
        &[
            "INSERT t VALUES (1, '2031-04-05')",
            "ALTER TABLE t MODIFY v DATETIME(3) DEFAULT NOW(3) ON UPDATE NOW(3); INSERT t VALUES (2, '2031-04-05 01:02:03.456')",
        ],
    ),
    (
        "(id INT PRIMARY KEY, v INT)",
        &[
            "INSERT t VALUES (1, 5)",
            "DROP TABLE t; CREATE TABLE t (id INT, v DATE, w CHAR(1) PRIMARY KEY); INSERT t VALUES (1, '2031-04-05', 'a'), (1, NULL, 'b')",
        ],
    ),
    (
        "(id INT PRIMARY KEY, v INT)",
        &[
            "INSERT t VALUES (1, 5); ALTER TABLE t DROP v",
            "ALTER TABLE t ADD v VARCHAR(10); INSERT t VALUES (2, '007')",
        ],
    ),
    (
        "(id INT PRIMARY KEY, v INT)",
        &[
            "INSERT t VALUES (1, 5); ALTER TABLE t ADD w VARCHAR(10)",
            "UPDATE t SET w = '007'",
            "ALTER TABLE t DROP v",
            "ALTER TABLE t RENAME COLUMN w TO v",
        ],
    ),
    (
        "(id INT PRIMARY KEY, v INT DEFAULT 5)",
        &["ALTER TABLE t DROP v", "TRUNCATE t; INSERT t VALUES (1)", "ALTER TABLE t ADD v INT"],
    ),
    (
        "(id INT PRIMARY KEY, v DOUBLE)",
        &["INSERT t VALUES (1, 2); ALTER TABLE t MODIFY v VARCHAR(9); UPDATE t SET v = '1.50'"],
    ),
    (
        "(id INT PRIMARY KEY, v TEXT)",
        &["INSERT t VALUES (1, 'hello')", "ALTER TABLE t MODIFY v BLOB"],
    ),
    (
        "(id INT PRIMARY KEY, v VARCHAR(9) NOT NULL DEFAULT 'x')",
        &[
            "INSERT t VALUES (1, '12')",
            "ALTER TABLE t MODIFY v INT",
            "ALTER TABLE t MODIFY v DECIMAL(6,2)",
        ],
    ),
    (
        "(id INT, v INT)",
        &[
            "INSERT t VALUES (1, 1), (2, 1)",
            "ALTER TABLE t ADD PRIMARY KEY (id)",
            "UPDATE t SET v = 2",
        ],
    ),
    (
        "(v TEXT)",
        &[
            "INSERT t VALUES ('a'), ('a')",
            "ALTER TABLE t ADD id INT AUTO_INCREMENT PRIMARY KEY FIRST",
            "DELETE FROM t WHERE id = 1",
        ],
    ),
    (
        "(id INT AUTO_INCREMENT PRIMARY KEY, v VARCHAR(9))",
        &[
            "INSERT t VALUES (1, 'a')",
            "ALTER TABLE t MODIFY id INT, DROP PRIMARY KEY, ADD PRIMARY KEY (v); INSERT t VALUES (1, 'b'), (NULL, 'c')",
        ],
    ),
    (
        "(id INT PRIMARY KEY, v INT)",
        &[
            "INSERT t VALUES (1, 1)",
            "ALTER TABLE t DROP PRIMARY KEY; INSERT t VALUES (1, 2)",
            "ALTER TABLE t DROP id; INSERT t VALUES (3)",
        ],
    ),
    (
        "(id INT PRIMARY KEY, v INT NOT NULL, w INT NOT NULL)",
        &[
            "INSERT t VALUES (1, 1, 1)",
            "ALTER TABLE t DROP w, MODIFY v INT; INSERT t VALUES (2, NULL)",
        ],
    ),
    (
        "(id INT UNSIGNED AUTO_INCREMENT PRIMARY KEY, v INT)",
        &[
            "INSERT t VALUES (1, 1)",
            "ALTER TABLE t MODIFY id BIGINT UNSIGNED AUTO_INCREMENT; INSERT t VALUES (18000000000000000000, 2)",
        ],
    ),
    (
        "(id INT PRIMARY KEY, v INT)",
        &[
            "INSERT t VALUES (1, 1)",
            "ALTER TABLE t MODIFY v INT UNSIGNED; INSERT t VALUES (2, 4000000000)",
        ],
    ),
    (
        "(id INT PRIMARY KEY, v ENUM('s'), w SET('r'))",
        &[
            "INSERT t VALUES (1, 's', 'r')",
            "ALTER TABLE t MODIFY v ENUM('s', 'm'), MODIFY w SET('r', 'w'); INSERT t VALUES (2, 'm', 'r,w')",
        ],
    ),
    (
        "(id INT PRIMARY KEY, v VARCHAR(9), c CHAR(4)) CHARSET latin1",
        &[
            "INSERT t VALUES (1, 'é', 'a')",
            "ALTER TABLE t CONVERT TO CHARACTER SET utf8mb4; ALTER TABLE t ADD w TEXT, MODIFY c VARCHAR(4); INSERT t VALUES (2, '京', 'b ', '😀')",
        ],
    ),
    (
        "(id INT PRIMARY KEY, a VARCHAR(8000), b VARCHAR(6000)) CHARSET utf8mb4",
        &[
            "ALTER TABLE t DROP a",
            "ALTER TABLE t ADD c VARCHAR(8000); INSERT t VALUES (1, 'b', 'c')",
        ],
    ),
];

fn a_table_follows_each_migration_whoever_has_made_it(release: Release) {
    let (source, target) = (MysqlSource::new(Release::Mysql84), Mysql::on(release));
    for (table, steps) in MIGRATIONS.iter().copied() {
        for is_made_beforehand in [false, true] {
            println!("{steps:?}, made beforehand: {is_made_beforehand}");
            let job = mirrored(&source, &target, table, is_made_beforehand);
            for step in steps {
                source.run(step);
                job.once().succeeds();
                source.assert_equals(&target, &["t"]);
            }
        }
    }
}
on_releases!(a_table_follows_each_migration_whoever_has_made_it: Mysql84, Mariadb; Mysql57);

#[test]
fn a_column_with_kept_rows_gets_a_type_that_holds_the_old_values_and_the_new() {
    let (source, target) = (MysqlSource::new(Release::Mysql84), Mysql::new());
    source.run(
        "CREATE TABLE t (id INT PRIMARY KEY, v DATE); INSERT t VALUES (1, '2031-04-05'), (2, NULL)",
    );
    let job = source.job(&target.sink("on_delete = \"ignore\""));
    job.once().succeeds();
    source.run("DELETE FROM t WHERE id = 1; ALTER TABLE t MODIFY v BIGINT; UPDATE t SET v = 7");
    job.once().succeeds();
    assert_eq!(target.rows("SELECT v FROM t"), ["2031-04-05", "7"]);
}

#[test]
fn a_conversion_that_alters_a_value_stops_the_run_and_is_a_difference() {
    let source = MysqlSource::new(Release::Mysql84);
    for (kind, value, column, held, cause) in [
        ("VARCHAR(9)", "'007'", "BIGINT", "7", "it would be stored as 7"),
        ("BLOB", "'hello'", "TEXT", "'aGVsbG8='", "only a binary column"),
        ("VARBINARY(4)", "x'D76DF8'", "INT", "1234", "only a binary column"),
        ("VARBINARY(4)", "'a'", "BINARY(4)", "'a'", "zero bytes"),
        ("VARCHAR(9)", "'a '", "CHAR(9)", "'a'", "trailing blanks"),
        ("VARCHAR(9)", "'12'", "TIME", "'12'", "no time"),
        ("VARCHAR(9)", "'w,r'", "SET('r', 'w')", "'r,w'", "another value"),
    ] {
        let target = Mysql::new();
        source.run(&format!("DROP TABLE IF EXISTS t; CREATE TABLE t (id INT PRIMARY KEY, v {kind}); INSERT t VALUES (1, {value})"));
        target.run(&format!(
            "CREATE TABLE t (id INT PRIMARY KEY, v {column}); INSERT t VALUES (1, {held})"
        ));
        let job = source.job(&target.sink(""));
        assert!(
            job.call("verify", &[])
                .stops(&["1 row differs"])
                .stdout
                .contains("different  id=1 in v (expected"),
            "{column}"
        );
        job.once().stops(&["(id=1)", cause, "ALTER TABLE"]);
    }
}

const DATED: &str = "CREATE TABLE t (id INT PRIMARY KEY, at DATE)";
const TRIGGER: &str =
    "CREATE TRIGGER t_date BEFORE INSERT ON t FOR EACH ROW SET NEW.at = CURDATE()";

#[test]
fn a_trigger_is_refused_by_name_and_a_repair_reads_back_what_it_wrote() {
    let (source, target) = (MysqlSource::new(Release::Mysql84), Mysql::new());
    source.run(&format!("{DATED}; INSERT t VALUES (1, '2005-05-24')"));
    target.run(&format!("{DATED}; {TRIGGER}"));
    let job = source.job(&target.sink("allow_triggers = false"));
    assert!(job.check().stops(&["a fault"]).stdout.contains("DROP TRIGGER"));
    job.once().stops(&["t_date", "allow_triggers = true"]);
    job.call("resync", &[]).stops(&["t_date"]);
    assert_eq!(target.number("SELECT COUNT(*) FROM t"), Some(0));

    job.edit("false", "true");
    job.once().succeeds();
    job.call("verify", &["--repair"]).stops(&["read shop.t back", "1 of its rows still differ"]);
}

#[test]
fn what_the_catalog_hides_is_found_by_reading_the_first_rows_back() {
    let (source, target) =
        (MysqlSource::new(Release::Mysql84), Mysql::of(MysqlServer::start(Release::Mysql84, &[])));
    source.run(&format!("{DATED}; INSERT t VALUES (1, '2005-05-24')"));
    target.run(&format!(
        "{DATED}; {TRIGGER}; CREATE USER sink; GRANT SELECT, INSERT, UPDATE, DELETE, CREATE, ALTER ON {}.* TO sink",
        target.database
    ));
    source
        .job(&target.sink("user = \"sink\""))
        .once()
        .stops(&["(id=1) with another value in at", "a trigger"]);
    assert_eq!(target.number("SELECT COUNT(*) FROM t"), Some(0));

    target.run("DROP TABLE t, _cdc_run_position; CREATE TABLE t (id INT PRIMARY KEY, at DATE AS (FROM_DAYS(730000 + id)))");
    source.job(&target.sink("")).once().stops(&["(id=1) with another value in at"]);
    target.run("INSERT t (id) VALUES (1)");
    let report = source.job(&target.sink("")).call("verify", &[]).stops(&["1 row differs"]).stdout;
    assert!(report.contains("different  id=1 in at (expected"), "{report}");
}

/// A small binlog cache stands in for TiDB's limit on a transaction.
#[test]
fn a_truncate_that_is_too_large_for_one_transaction_is_done_in_parts() {
    let target = Mysql::of(MysqlServer::start(Release::Mysql84, &["--max-binlog-cache-size=1M"]));
    let source = MysqlSource::new(Release::Mysql84);
    source.run("CREATE TABLE t (id INT PRIMARY KEY, v TEXT); CREATE TABLE bare (id INT, v TEXT)");
    let job = source.job(&target.sink(""));
    job.once().succeeds();
    for part in 0..4 {
        for table in ["t", "bare"] {
            source.run(&format!(
                "SET cte_max_recursion_depth = 2000; INSERT {table} WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL \
                 SELECT i + 1 FROM n WHERE i < 1500) SELECT i + 1500 * {part}, REPEAT('x', 250) FROM n"
            ));
        }
        job.once().succeeds();
    }
    source.run(
        "TRUNCATE t; TRUNCATE bare; INSERT t VALUES (1, 'new'); INSERT bare VALUES (1, 'new')",
    );
    assert!(job.once().succeeds().stderr.contains("done in parts"));
    source.assert_equals(&target, &["t", "bare"]);
}

/// On TiDB the holder of a lock is always given as session 1.
#[test]
fn no_session_is_killed_on_a_server_that_says_it_is_tidb() {
    for (version, is_killed) in [("10.11.0", true), ("8.0.11-TiDB-v7.5.0", false)] {
        let target =
            Mysql::of(MysqlServer::start(Release::Mariadb, &[&format!("--version={version}")]));
        let table = OracleTable::new("S.T", "ID", "ID NUMBER(9)");
        let (job, mut capture) = (target.job(), Capture::of(&[&table]));
        job.run(capture.commit([table.insert("1")])).succeeds();
        let lineage =
            target.rows("SELECT lineage FROM _cdc_run_position WHERE mode = 'replay'").remove(0);
        let lock = xxhash_rust::xxh3::xxh3_128(format!("{lineage} mysql").as_bytes());
        let holder = Mysql::connect(&target.url).unwrap();
        assert_eq!(holder.number(&format!("SELECT GET_LOCK('cdc-run {lock:x}', 60)")), Some(1));
        job.run(capture.commit([table.insert("2")])).succeeds();
        assert_eq!(holder.try_run("DO 0").is_err(), is_killed, "{version}");
    }
}
