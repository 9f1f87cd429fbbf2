//! Tests that created tables get their sources' types, NOT NULL and indexes, and that none of those
//! ever keeps a row out.

use oracle_double::Flavor;

use crate::support::{
    Mysql, MysqlSource, Oracle, PRINT, Postgres, PostgresServer, Release, on_releases, transform,
};

fn indexes(mysql: &Mysql, table: &str) -> Vec<String> {
    mysql.rows(&format!(
        "SELECT INDEX_NAME, NON_UNIQUE, INDEX_TYPE, \
             GROUP_CONCAT(COLUMN_NAME, IFNULL(CONCAT('(', IF(INDEX_TYPE = 'BTREE', SUB_PART, NULL), ')'), '') ORDER BY SEQ_IN_INDEX) \
         FROM information_schema.STATISTICS WHERE TABLE_SCHEMA = DATABASE() AND TABLE_NAME = '{table}' \
         AND INDEX_NAME <> 'PRIMARY' GROUP BY 1, 2, 3 ORDER BY 1"
    ))
}

fn not_null(mysql: &Mysql, table: &str) -> Vec<String> {
    mysql.rows(&format!(
        "SELECT COLUMN_NAME FROM information_schema.COLUMNS WHERE TABLE_SCHEMA = DATABASE() \
         AND TABLE_NAME = '{table}' AND IS_NULLABLE = 'NO' ORDER BY ORDINAL_POSITION"
    ))
}

fn postgres_indexes(database: &Postgres, table: &str) -> Vec<String> {
    database.rows(&format!(
        "SELECT regexp_replace(pg_get_indexdef(indexrelid), 'CREATE | ON .* USING', '', 'g') FROM pg_index \
         WHERE indrelid = '{table}'::regclass AND NOT indisprimary ORDER BY 1"
    ))
}

fn postgres_not_null(database: &Postgres, table: &str) -> Vec<String> {
    database.rows(&format!(
        "SELECT attname FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attnum > 0 AND attnotnull ORDER BY attnum"
    ))
}

fn a_mysql_copy_has_its_sources_types_and_indexes(release: Release) {
    let (source, target) = (MysqlSource::new(release), Mysql::on(release));
    source.run(
        "CREATE TABLE t (id BIGINT UNSIGNED PRIMARY KEY, small SMALLINT NOT NULL, flags BIT(5), born YEAR, \
             code CHAR(3) NOT NULL, hash BINARY(2), kind ENUM('a', 'it''s'), tags SET('x', 'y'), \
             body MEDIUMTEXT, name VARCHAR(40), place POINT NOT NULL, area GEOMETRY, at TIMESTAMP(3) NULL, \
             UNIQUE by_code (code, small), INDEX by_body (body(20)), FULLTEXT words (name), SPATIAL near (place)) \
             CHARSET utf8mb4; \
         INSERT t VALUES (18446744073709551615, -3, 17, 1999, 'ab', x'0100', 'it''s', 'x,y', 'long', 'n', \
             POINT(1, 2), ST_GeomFromText('LINESTRING(0 0, 1 1)'), '2020-01-01 01:02:03.5')",
    );
    let job = source.job(&target.sink(""));
    let log = job.once().succeeds().stderr;
    assert_eq!(target.columns("t"), source.columns("t"));
    assert_eq!(not_null(&target, "t"), ["id", "small", "code", "place"]);
    let expected = [
        "by_body|1|BTREE|body(20)",
        "by_code|1|BTREE|code,small",
        "near|1|SPATIAL|place",
        "words|1|FULLTEXT|name",
    ];
    assert_eq!(indexes(&target, "t"), expected, "{log}");

    source.run("UPDATE t SET tags = '', kind = 'a', place = POINT(3, 4), area = NULL");
    assert!(!job.once().succeeds().stderr.contains("index"));
    let query = "SELECT tags, kind, ST_AsText(place), flags + 0, HEX(hash), at FROM t";
    assert_eq!(target.rows(query), source.rows(query));
    assert_eq!(target.columns("t"), source.columns("t"));
    job.call("verify", &[]).succeeds();
}
on_releases!(a_mysql_copy_has_its_sources_types_and_indexes: Default57, Mysql84, Mariadb);

fn rows_from_before_the_sources_present_definition_loosen_only_their_columns(release: Release) {
    let (source, target) = (MysqlSource::new(Release::Mysql84), Mysql::on(release));
    source.run(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT NOT NULL, kept SMALLINT NOT NULL, tiny TINYINT, \
             kind ENUM('e', 'f'), place POINT NOT NULL, note TINYTEXT CHARSET latin1, SPATIAL near (place)); \
         INSERT t VALUES (1, 1, 1, 1, 'e', POINT(0, 0), '')",
    );
    let job = source.job(&target.sink("on_error = 'dead-letter'"));
    job.once().succeeds();
    source.run(
        "ALTER TABLE t DROP INDEX near, MODIFY n INT NULL, MODIFY tiny TINYINT UNSIGNED, MODIFY place GEOMETRY NULL, \
             MODIFY kind ENUM('f', 'e', 'é') COLLATE utf8mb4_bin; \
         INSERT t VALUES (2, NULL, 2, 255, 'é', ST_GeomFromText('LINESTRING(0 0, 1 1)'), CONCAT(REPEAT('é', 127), '   ')), \
             (3, 3, 3, 3, 'f', NULL, REPEAT('é', 255))",
    );
    job.once().succeeds();
    let query = "SELECT id, n, tiny, kind, HEX(place), note FROM t ORDER BY id";
    assert_eq!(target.rows(query), source.rows(query));
    assert_eq!(not_null(&target, "t"), ["id", "kept"]);
    assert!(target.columns("t")[2].starts_with("kept smallint"));
    job.call("verify", &[]).succeeds();
}
on_releases!(rows_from_before_the_sources_present_definition_loosen_only_their_columns: Mysql84, Mariadb);

#[test]
fn added_labels_renames_and_new_types_are_followed() {
    let source = MysqlSource::new(Release::Mysql84);
    source.run(
        "CREATE TABLE t (id INT PRIMARY KEY, kind ENUM('a') NOT NULL, v VARCHAR(9), INDEX by_v (v)); \
         INSERT t VALUES (1, 'a', 'v')",
    );
    let (job, target) = source.mirror("");
    source
        .run("ALTER TABLE t RENAME COLUMN kind TO sort; RENAME TABLE t TO u; UPDATE u SET v = 'w'");
    job.once().succeeds();
    source.run("ALTER TABLE u MODIFY sort ENUM('a', 'b') NOT NULL; INSERT u VALUES (2, 'b', 'x')");
    job.once().succeeds();
    assert_eq!(target.columns("u")[1], "sort enum('a','b')");
    assert_eq!(not_null(&target, "u"), ["id", "sort"]);

    source
        .run("ALTER TABLE u DROP INDEX by_v, MODIFY v TEXT; UPDATE u SET v = REPEAT('long', 5000)");
    job.once().succeeds();
    source.assert_equals(&target, &["u"]);
    assert_eq!(indexes(&target, "u"), ["by_v|1|BTREE|v(768)"]);
}

#[test]
fn what_a_plugin_makes_and_what_shards_share_gets_general_types() {
    let (source, target, shared) = (MysqlSource::new(Release::Mysql84), Mysql::new(), Mysql::new());
    source.run(
        "CREATE TABLE t (id INT PRIMARY KEY, kind ENUM('secret') NOT NULL, n TINYINT NOT NULL); \
         INSERT t VALUES (1, 'secret', 1)",
    );
    let sinks = target.sink("") + &shared.sink("shard = { region = 'eu' }");
    source.job(&(transform("mask", "hash = ['kind'], key = 'k'") + &sinks)).once().succeeds();
    assert!(!target.rows("SHOW CREATE TABLE t")[0].contains("secret"));
    assert_eq!(not_null(&target, "t"), ["id", "n"]);
    assert!(shared.columns("t").contains(&"n int".into()));
    assert!(!not_null(&shared, "t").contains(&"n".into()));
}

#[test]
fn indexes_come_after_the_rows_also_across_a_crash_and_for_a_table_that_is_added_later() {
    let (source, target) = (MysqlSource::new(Release::Mysql84), Mysql::new());
    source.run(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT, INDEX by_n (n)); INSERT t VALUES (1, 1), (2, 2), (3, 3); \
         CREATE TABLE later LIKE t; INSERT later SELECT * FROM t",
    );
    let job = source.job(&format!("chunk_rows = 1\ncopy_rows_per_second = 4\n{}", target.sink("")));
    job.edit("shop.*", "shop.t");
    let mut run = job.spawn(&[]);
    run.until("some rows are copied", |_| target.number("SELECT COUNT(*) FROM t") > Some(0));
    let (early, rows) = (indexes(&target, "t"), target.number("SELECT COUNT(*) FROM t"));
    assert!(early.is_empty() || rows == Some(3));
    drop(run);

    let mut run = job.spawn(&[]);
    run.until("it has the index", |_| indexes(&target, "t") == ["by_n|1|BTREE|n"]);
    assert_eq!(target.number("SELECT COUNT(*) FROM t"), Some(3));
    job.edit("shop.t", "shop.*");
    run.until("the new table has it", |_| indexes(&target, "later") == ["by_n|1|BTREE|n"]);
    run.stop().succeeds();

    target.run("ALTER TABLE t DROP INDEX by_n");
    source.run("UPDATE t SET n = 0");
    job.once().succeeds();
    assert_eq!(indexes(&target, "t"), [""; 0], "an index that the user drops stays away");
}

#[test]
fn a_postgres_copy_has_its_sources_indexes_until_a_row_does_not_fit() {
    let server = PostgresServer::start(18);
    let (source, target) = (server.database("shop"), server.database("copy"));
    source.run(
        "CREATE TABLE t (id int PRIMARY KEY, code text NOT NULL UNIQUE, n int NOT NULL, doc jsonb); \
         CREATE INDEX recent ON t (n DESC, id); CREATE INDEX ON t USING gin (doc); CREATE INDEX ON t (lower(code)); \
         INSERT INTO t VALUES (1, 'a', 1, '{}')",
    );
    let job = source.job(&target.sink(""));
    let log = job.once().succeeds().stderr;
    assert!(log.contains("does not get the source's index t_lower_idx"), "{log}");
    let copied = [
        "INDEX t_code_key btree (code)",
        "INDEX t_doc_idx gin (doc)",
        "INDEX t_recent btree (n DESC, id)",
    ];
    assert_eq!(postgres_indexes(&target, "t"), copied);
    assert_eq!(postgres_not_null(&target, "t"), ["id", "code", "n"]);

    source.run(
        "ALTER TABLE t DROP CONSTRAINT t_code_key, ALTER n DROP NOT NULL; DROP INDEX t_lower_idx; \
         INSERT INTO t SELECT 2, string_agg(md5(n::text), ''), NULL FROM generate_series(1, 150) n",
    );
    job.once().succeeds();
    source.assert_equals(&target, &["t"]);
    assert_eq!(postgres_indexes(&target, "t"), copied[1..]);
    assert_eq!(postgres_not_null(&target, "t"), ["id", "code"]);
}

#[test]
fn oracles_indexes_and_not_null_reach_both_kinds_of_target() {
    let (oracle, server, mysql) =
        (Oracle::double(Flavor::Pdb, 1), PostgresServer::start(14), Mysql::new());
    let postgres = server.database("copy");
    oracle.create("T", "ID NUMBER(9) PRIMARY KEY, N NUMBER(9) NOT NULL, V VARCHAR2(2000)");
    oracle.run("CREATE INDEX BY_V ON T (V, N); INSERT INTO T VALUES (1, 2, 'v')");
    oracle
        .job(&["*"], &(postgres.sink("case = 'lower'") + &mysql.sink("case = 'lower'")))
        .once()
        .succeeds();
    assert_eq!(postgres_indexes(&postgres, "t"), ["INDEX t_by_v btree (v, n)"]);
    assert_eq!(indexes(&mysql, "t"), ["by_v|1|BTREE|v(760),n"]);
    assert_eq!([postgres_not_null(&postgres, "t"), not_null(&mysql, "t")], [["id", "n"]; 2]);
}

#[test]
fn a_table_that_a_backfill_creates_gets_its_indexes_too() {
    let (source, later) = (MysqlSource::new(Release::Mysql84), Mysql::new());
    source
        .run("CREATE TABLE t (id INT PRIMARY KEY, n INT, INDEX by_n (n)); INSERT t VALUES (1, 1)");
    let (job, _first) = source.mirror("");
    job.write("job.toml", job.pipeline() + &later.sink(""));
    let log = job.once().succeeds().stderr;
    assert_eq!(indexes(&later, "t"), ["by_n|1|BTREE|n"], "{log}");
}

#[test]
fn no_value_is_padded_or_folded_by_a_type_that_the_source_has_left() {
    let (source, target) = (MysqlSource::new(Release::Mysql84), Mysql::new());
    source.run(
        "CREATE TABLE t (id INT PRIMARY KEY, b BINARY(4), c CHAR(4), e ENUM('a') COLLATE utf8mb4_bin); \
         CREATE TABLE links (one CHAR(4), kind ENUM('x', 'y')); INSERT links VALUES ('a', 'x'), ('b', 'y')",
    );
    let job = source.job(&target.sink(""));
    job.once().succeeds();
    job.write("job.toml", job.pipeline() + "allow_rounding = true");
    source.run(
        "ALTER TABLE t MODIFY b VARBINARY(4), MODIFY c VARCHAR(4), MODIFY e ENUM('a', 'A') COLLATE utf8mb4_bin; \
         INSERT t VALUES (1, 'b', 'c ', 'A'); DELETE FROM links WHERE kind = 'y'",
    );
    job.once().succeeds();
    assert_eq!(target.rows("SELECT * FROM t, links"), ["1|b|c |A|a|x"]);
    assert_eq!(indexes(&target, "links"), ["_cdc_run_rows|1|BTREE|one,kind"]);
}

#[test]
fn a_column_may_go_after_a_kill_that_follows_its_tables_creation() {
    let source = MysqlSource::new(Release::Mysql84);
    source.run("CREATE TABLE t (id INT PRIMARY KEY, n INT NOT NULL); INSERT t VALUES (1, 1)");
    let (job, target) = (source.job(PRINT), Mysql::new());
    job.once().succeeds();
    job.write("job.toml", job.pipeline() + &target.sink(""));
    assert_eq!(job.crash_at("mysql-prepared:1", &["job.toml", "--once"]).wait().status, None);
    assert_eq!(not_null(&target, "t"), ["id", "n"]);
    // The new sink waits for this edit's backfill too, and so never gets the first shape again.
    let query = "query = 'SELECT id, MAX(m) AS m FROM t GROUP BY id', into = 'totals', copy = true";
    job.edit("[[sink]]", &(transform("sql", query) + "[[sink]]"));
    source.run("ALTER TABLE t DROP n, ADD m INT; INSERT t VALUES (2, 2)");
    job.once().succeeds();
    assert_eq!(target.rows("SELECT id, n, m FROM t ORDER BY id"), ["1|NULL|NULL", "2|NULL|2"]);
}
