//! Tests that rows are decoded by the schema of their own time where the binlog does not name columns.

mod random_ddl;

use crate::support::{MysqlSource, PRINT, Release, on_releases};

fn a_start_in_the_past_is_refused_only_where_ddl_has_hidden_the_columns(release: Release) {
    let source = MysqlSource::new(release);
    source.run("CREATE TABLE kept (id INT UNSIGNED PRIMARY KEY); CREATE TABLE altered (id INT PRIMARY KEY, a INT)");
    let (file, offset) = source.end_of_log();
    source.run(
        "INSERT kept VALUES (4000000000); ALTER TABLE kept ADD INDEX i (id); INSERT altered VALUES (1, 2); \
         ALTER TABLE altered CHANGE a b INT; CREATE TABLE made (id INT PRIMARY KEY, a ENUM('x', 'y')); \
         INSERT made VALUES (1, 'y'); ALTER TABLE made DROP a",
    );
    let job = source.job(&format!("start = {{ file = '{file}', position = {offset} }}\n{PRINT}"));
    assert!(job.check().stdout.contains("FAULT    DDL has changed shop.altered since `start`"));
    assert_eq!(
        job.once().stops(&["DDL has changed shop.altered since", "start = \"snapshot\""]).stdout,
        ""
    );
    job.edit("\"shop.*\"", "\"shop.*\", \"!shop.altered\"");
    job.once().prints(&["+I kept  id=4000000000", r#"+I made  id=1  a="y""#]);
}
on_releases!(a_start_in_the_past_is_refused_only_where_ddl_has_hidden_the_columns: Default57, Default84, DefaultMariadb);

fn labels_that_the_catalog_cannot_spell_come_out_whole(release: Release) {
    let source = MysqlSource::new(release);
    source.run(
        "CREATE TABLE t (id INT PRIMARY KEY, e ENUM('😀', 'why?', '😎x'), s SET('a', '🍎y', '🍐z')) CHARSET utf8mb4; \
         INSERT t VALUES (1, 1, 7)",
    );
    let (job, target) = source.mirror("");
    for change in
        ["INSERT t VALUES (2, 1, 4)", "INSERT t VALUES (3, 3, 2), (4, 2, 1)", "UPDATE t SET e = 3"]
    {
        source.run(change);
        job.once().succeeds();
        source.assert_equals(&target, &["t"]);
    }
}
on_releases!(labels_that_the_catalog_cannot_spell_come_out_whole: Default57, Default84);

#[test]
fn the_metadata_may_change_between_any_two_rows() {
    let source = MysqlSource::new(Release::Default84);
    source.run("CREATE TABLE t (id INT PRIMARY KEY, e ENUM('x', 'y'))");
    let job = source.watch();
    source.run(
        "SET GLOBAL binlog_row_metadata = FULL; INSERT t VALUES (1, 'x'); ALTER TABLE t CHANGE e f ENUM('x', 'y', 'z'); \
         SET GLOBAL binlog_row_metadata = MINIMAL; INSERT t VALUES (2, 'z')",
    );
    job.once().prints(&[r#"+I t  id=1  e="x""#, r#"+I t  id=2  f="z""#]);
}

#[test]
fn after_ddl_that_is_not_understood_the_table_is_read_again_and_is_never_empty() {
    let source = MysqlSource::new(Release::Default84);
    source.run("CREATE TABLE t (id INT PRIMARY KEY, n INT); INSERT t VALUES (1, 1), (2, 2)");
    let (job, target) = source.mirror("");
    source.run("ALTER TABLE t ADD e ENUM(x'41', 'b'); UPDATE t SET e = 1 WHERE id = 1; DELETE FROM t WHERE id = 2");
    let log = job.once().succeeds().stderr;
    assert!(log.contains("a backfill will read it again") && !log.contains("emptied"), "{log}");
    assert_eq!(target.rows("SELECT * FROM t"), ["1|1|A"]);
}

fn rows_come_while_their_table_is_locked(release: Release) {
    let source = MysqlSource::new(release);
    source.run("CREATE TABLE t (id INT PRIMARY KEY)");
    let job = source.watch();
    let mut run = job.spawn(&[]);
    run.until_logged("starts from");
    source.run("LOCK TABLES t WRITE; INSERT t VALUES (1)");
    run.until_printed("+I t  id=1");
}
on_releases!(rows_come_while_their_table_is_locked: Default57, Default84, DefaultMariadb);
