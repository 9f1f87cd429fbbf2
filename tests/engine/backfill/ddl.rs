//! Tests the backfills that follow DDL which has added or removed rows with no events.

use super::keys::watching_count;
use crate::support::{Job, Mysql, MysqlSource, Release};

const PARTITIONS: &str = "PARTITION BY RANGE (id) (PARTITION old VALUES LESS THAN (10), PARTITION new VALUES LESS THAN (99))";
const COLUMNS: &str = "(id INT PRIMARY KEY, code CHAR(1))";

fn partitioned(target: &Mysql) -> (MysqlSource, Job) {
    let source = MysqlSource::new(Release::Mysql84);
    source.run(&format!(
        "CREATE TABLE t {COLUMNS} {PARTITIONS}; INSERT t VALUES (1, 'a'), (11, 'b'), (12, 'c')"
    ));
    let job = source.job(&target.sink(""));
    job.once().succeeds();
    (source, job)
}

#[test]
fn a_dropped_or_exchanged_partition_leaves_the_other_rows_untouched() {
    let target = Mysql::new();
    let (source, job) = partitioned(&target);
    source.run(&format!("CREATE TABLE spare {COLUMNS}; INSERT spare VALUES (2, 'd')"));
    target.run("ALTER TABLE t ADD remark TEXT; UPDATE t SET remark = 'kept'");
    let mut run = job.spawn(&[]);
    run.until("it has copied", |_| target.number("SELECT id FROM spare") == Some(2));
    watching_count(&target, "t", 2..=4, || {
        run.until_backfilled(|| {
            source.run("ALTER TABLE t EXCHANGE PARTITION old WITH TABLE spare")
        });
        assert_eq!(
            target.rows("SELECT id FROM t, (SELECT id AS s FROM spare) s WHERE s = 1"),
            ["2", "11", "12"]
        );
        run.until_backfilled(|| source.run("ALTER TABLE t DROP PARTITION old"));
    });
    assert_eq!(target.rows("SELECT id, remark FROM t"), ["11|kept", "12|kept"]);
}

#[test]
fn it_is_not_forgotten_in_a_crash() {
    for point in
        ["backlogged", "mysql-committed", "checkpointed", "backfill-ready", "backfill-switched"]
    {
        let target = Mysql::new();
        let (source, job) = partitioned(&target);
        source.run("ALTER TABLE t DROP PARTITION old; INSERT t VALUES (13, 'e')");
        assert_eq!(job.crash_at(point, &["job.toml", "--once"]).wait().status, None, "{point}");
        job.once().succeeds();
        source.assert_equals(&target, &["t"]);
    }
}

#[test]
fn a_row_may_take_the_unique_value_of_one_that_was_dropped() {
    let target = Mysql::new();
    let (source, job) = partitioned(&target);
    target.run("CREATE UNIQUE INDEX by_code ON t (code)");
    source.run("ALTER TABLE t DROP PARTITION old; INSERT t VALUES (13, 'a')");
    job.once().succeeds();
    source.assert_equals(&target, &["t"]);
}
