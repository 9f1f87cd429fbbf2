//! Tests the rows that a repair and a snapshot write on connections of their own.

use super::{People, add, on};
use crate::support::{Job, Mysql, MysqlSource, PRINT, Release, USER};

const WAITING: &str = "SELECT COUNT(*) FROM performance_schema.data_locks \
    WHERE OBJECT_SCHEMA = DATABASE() AND LOCK_STATUS = 'WAITING'";

#[test]
fn a_change_waits_for_a_repair_only_if_that_has_its_row() {
    let mut people = People::start("");
    people.add_many(5000);
    let People { source, target, job, mut run } = people;
    let locker = Mysql::connect(&target.url).unwrap();
    locker.run("BEGIN; SELECT id FROM people WHERE id = 3000 FOR UPDATE");
    add(&job, &on("people", "compute", r#"columns.name = "CAST(UPPER(name) AS VARCHAR(20))""#));
    run.until("the repair waits for the lock", |_| target.number(WAITING) == Some(1));

    let age_of = |id: u32| target.number(&format!("SELECT age FROM people WHERE id = {id}"));
    source.run("UPDATE people SET age = 1 WHERE id = 1");
    run.until("another row's change arrives", |_| age_of(1) == Some(1));
    source.run("UPDATE people SET age = 2 WHERE id = 3001");
    std::thread::sleep(std::time::Duration::from_millis(500));
    run.until_backfilled(|| locker.run("COMMIT"));
    run.until("the newer row wins", |_| age_of(3001) == Some(2));
    job.call("verify", &[]).succeeds();
}

#[test]
fn a_crash_between_the_halves_of_a_snapshots_batch_loses_and_doubles_nothing() {
    let (source, target) = (MysqlSource::new(Release::Mysql84), Mysql::new());
    source.run(
        "CREATE TABLE t (id INT PRIMARY KEY); SET cte_max_recursion_depth = 50000; \
         INSERT t WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 50000) SELECT i FROM n",
    );
    let job = source.job(&target.sink(""));
    assert_eq!(job.crash_at("mysql-written:2", &["job.toml", "--once"]).wait().status, None);
    // Only the later half was committed.
    assert_eq!(target.number("SELECT COUNT(*) < MAX(id) FROM t"), Some(1));
    source.run("DELETE FROM t WHERE id % 10 = 0");
    job.once().succeeds();
    source.assert_equals(&target, &["t"]);
}

#[test]
fn a_snapshot_of_many_chunks_logs_in_as_often_as_one_of_few() {
    let logins = [2, 10].map(|chunks| {
        let (source, _) = copy_as_writer(chunks * 5000, "");
        let query = "SELECT TOTAL_CONNECTIONS FROM performance_schema.users WHERE USER = 'writer'";
        source.number(query).unwrap()
    });
    // A slow start costs one more.
    assert!(logins[1] <= logins[0] + 1, "{logins:?}");
}

#[test]
fn a_user_who_is_allowed_one_connection_gets_a_snapshot() {
    copy_as_writer(10_000, "WITH MAX_USER_CONNECTIONS 1");
}

#[test]
fn a_backfill_with_too_few_connections_names_the_remedy_and_ends_with_three() {
    let (source, job) = copy_as_writer(10_000, "WITH MAX_USER_CONNECTIONS 1");
    add(&job, &on("t", "compute", r#"columns.twice = "id * 2""#));
    job.once().stops(&["the sink's user is allowed no further connection", "ALTER USER"]);
    source.run("ALTER USER writer WITH MAX_USER_CONNECTIONS 3");
    job.once().succeeds();
    assert_eq!(source.number("SELECT COUNT(*) FROM copy.t WHERE twice = id * 2"), Some(10_000));
}

#[test]
fn a_user_with_no_connection_left_is_told_the_remedy() {
    let source = MysqlSource::new(Release::Mysql84);
    source.run("CREATE TABLE t (id INT PRIMARY KEY); ALTER USER cdc@'127.0.0.1' WITH MAX_USER_CONNECTIONS 1");
    let _taken = Mysql::connect(&source.server.url(USER)).unwrap();
    source
        .job(PRINT)
        .once()
        .stops(&["the source's user is allowed no further connection", "ALTER USER"]);
}

/// Copies a table into another database of its server, as a user with these limits.
fn copy_as_writer(rows: u32, limits: &str) -> (MysqlSource, Job) {
    let source = MysqlSource::with(Release::Mysql84, &["--performance-schema=ON"]);
    source.run(&format!(
        "CREATE DATABASE copy; CREATE USER writer {limits}; GRANT ALL ON copy.* TO writer; \
         CREATE TABLE t (id INT PRIMARY KEY); SET cte_max_recursion_depth = {rows}; \
         INSERT t WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {rows}) SELECT i FROM n"
    ));
    let url = source.server.url("writer");
    let sink = format!("chunk_rows = 5000\n[[sink]]\ntype = 'mysql'\nurl = '{url}/copy'");
    let job = source.job(&sink);
    job.once().succeeds();
    assert_eq!(source.number("SELECT COUNT(*) FROM copy.t"), Some(rows.into()));
    (source, job)
}
