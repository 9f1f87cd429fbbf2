//! Tests where a run starts and resumes, and what happens when the server no longer has that
//! position.

use crate::support::{
    Job, Mysql, MysqlServer, MysqlSource, PRINT, Release, USER, on_releases, wait_until,
};

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY)";
const NO_GTIDS: [&str; 1] = ["--gtid-mode=OFF"];
const A: &str = "aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa";

fn with_table(release: Release, options: &[&str]) -> MysqlSource {
    let source = MysqlSource::with(release, options);
    source.run(TABLE);
    source
}

#[track_caller]
fn assert_prints_ids(job: &Job, ids: &[u32]) {
    let rows: Vec<_> = ids.iter().map(|id| format!("+I t  id={id}")).collect();
    job.once().prints(&rows.iter().map(String::as_str).collect::<Vec<_>>());
}

/// Makes a new server follow `primary`, and waits until it has caught up.
fn replica_of(primary: &MysqlSource) -> (MysqlServer, Mysql) {
    let server = MysqlServer::start(primary.server.release, &["--log-slave-updates"]);
    let (session, port) = (Mysql::connect(&server.url("root")).unwrap(), primary.server.port);
    session.run(&match primary.is_mariadb() {
        true => format!(
            "CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {port}, MASTER_USER = 'root', \
             MASTER_USE_GTID = slave_pos; START SLAVE"
        ),
        false if primary.server.release.is_57() => format!(
            "CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {port}, MASTER_USER = 'root', \
             MASTER_AUTO_POSITION = 1; START SLAVE"
        ),
        false => format!(
            "CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {port}, \
             SOURCE_USER = 'root', SOURCE_AUTO_POSITION = 1; START REPLICA"
        ),
    });
    catch_up(&session, primary);
    (server, session)
}

fn catch_up(replica: &Mysql, primary: &MysqlSource) {
    let wait = if primary.is_mariadb() { "MASTER_GTID_WAIT" } else { "WAIT_FOR_EXECUTED_GTID_SET" };
    assert_eq!(replica.rows(&format!("SELECT {wait}('{}', 200)", primary.gtids())), ["0"]);
}

fn a_run_starts_where_it_is_told_to(release: Release) {
    let source = with_table(release, &[]);
    source.run("INSERT t VALUES (1)");
    let ((file, position), gtids) = (source.end_of_log(), source.gtids());
    source.run("INSERT t VALUES (2); FLUSH BINARY LOGS; INSERT t VALUES (3)");
    let job = |start: &str| source.job(&format!("start = {start}\n{PRINT}"));
    let jobs = [
        (job("\"snapshot\""), &[1, 2, 3][..]),
        (job("\"latest\""), &[]),
        (job(&format!("\"{gtids}\"")), &[2, 3]),
        (job(&format!("{{ gtid = \"{gtids}\" }}")), &[2, 3]),
        (job(&format!("{{ file = \"{file}\", position = {position} }}")), &[2, 3]),
    ];
    jobs.iter().for_each(|(job, ids)| assert_prints_ids(job, ids));
    source.run("INSERT t VALUES (4)");
    jobs.iter().for_each(|(job, _)| assert_prints_ids(job, &[4]));

    let events = source.rows(&format!("SHOW BINLOG EVENTS IN '{file}' FROM {position}"));
    let inside = events.iter().find(|event| event.contains("Table_map")).unwrap().split('|').nth(1);
    for (position, cause) in [
        (inside.unwrap().to_owned(), "inside a transaction"),
        ((position + 1).to_string(), "`start`"),
        ("99999999".into(), "lies beyond what the server has logged"),
    ] {
        let outcome = job(&format!("{{ file = \"{file}\", position = {position} }}")).once();
        assert_eq!(outcome.stops(&[cause]).stdout, "");
    }
}
on_releases!(a_run_starts_where_it_is_told_to: Mysql57, Mysql80, Mysql84, Mysql9, Mariadb);

fn a_purged_binlog_stops_the_run(release: Release, options: &[&str]) {
    let source = with_table(release, options);
    source.run("CREATE DATABASE other; CREATE TABLE other.u (n INT); INSERT t VALUES (1), (2)");
    let (job, target) = source.mirror("");
    source.run("FLUSH BINARY LOGS; INSERT other.u VALUES (1)");
    job.once().succeeds();
    // The position has moved, though the captured table was idle.
    source.purge_before(&source.end_of_log().0);
    job.once().succeeds();

    source.run("DELETE FROM t WHERE id = 1");
    source.purge();
    source.run("INSERT t VALUES (3)");
    let setting = if release.is_57() { "expire_logs_days" } else { "binlog_expire_logs_seconds" };
    let remedy = ["purged", setting, "cdc-run resync"];
    job.once().stops(&remedy);
    assert!(remedy.iter().all(|words| job.check().stdout.contains(words)));
    assert_eq!(target.rows("SELECT * FROM t"), ["1", "2"]);

    job.call("resync", &[]).succeeds();
    job.once().succeeds();
    assert_eq!(target.rows("SELECT * FROM t"), ["2", "3"]);
}

fn purged_gtids_stop_the_run(release: Release) {
    a_purged_binlog_stops_the_run(release, &[]);
}
on_releases!(purged_gtids_stop_the_run: Mysql57, Mysql80, Mysql84, Mysql9, Mariadb);

#[test]
fn a_purged_file_stops_the_run() {
    a_purged_binlog_stops_the_run(Release::Mysql84, &NO_GTIDS);
}

#[test]
fn a_gap_in_the_gtids_is_filled_after_a_failover() {
    let primary = with_table(Release::Mysql84, &[]);
    let insert = |session: &Mysql, id: u32| {
        session.run(&format!(
            "SET gtid_next = '{A}:{id}'; INSERT shop.t VALUES ({id}); SET gtid_next = AUTOMATIC"
        ));
    };
    (1..=39).for_each(|id| insert(&primary, id));
    let job = primary.watch();
    [40, 42, 43, 44, 45].into_iter().for_each(|id| insert(&primary, id));
    assert_prints_ids(&job, &[40, 42, 43, 44, 45]);

    let (server, replica) = replica_of(&primary);
    replica.run("STOP REPLICA; INSERT shop.t VALUES (100)");
    insert(&replica, 41);
    replica
        .run("SET gtid_next = 'AUTOMATIC:tagged'; INSERT shop.t VALUES (101); FLUSH BINARY LOGS");
    job.edit(&primary.server.url(USER), &server.url(USER));
    assert_prints_ids(&job, &[100, 41, 101]);

    job.edit(&server.url(USER), &primary.server.url(USER));
    job.once().stops(&["the server lacks the transactions", &format!("{A}:41"), ":tagged:1"]);
}

fn a_failover_loses_and_repeats_nothing(release: Release) {
    let primary = with_table(release, &[]);
    let (file, position) = primary.end_of_log();
    let from_file =
        primary.job(&format!("start = {{ file = \"{file}\", position = {position} }}\n{PRINT}"));
    let jobs = [primary.watch(), from_file];
    let (server, replica) = replica_of(&primary);
    primary.run("INSERT t VALUES (1); FLUSH BINARY LOGS");
    jobs.iter().for_each(|job| assert_prints_ids(job, &[1]));
    primary.run("INSERT t VALUES (2)");
    catch_up(&replica, &primary);
    replica.run(if release.is_57() { "STOP SLAVE" } else { "STOP REPLICA" });
    replica.run("INSERT shop.t VALUES (3)");
    for job in &jobs {
        job.edit(&primary.server.url(USER), &server.url(USER));
        assert_prints_ids(job, &[2, 3]);
        assert_prints_ids(job, &[]);
    }
}
on_releases!(a_failover_loses_and_repeats_nothing: Mysql57, Mysql80, Mysql84, Mysql9, Mariadb);

#[test]
fn another_server_or_a_reset_binlog_is_refused() {
    for (release, options) in [
        (Release::Mysql84, &[][..]),
        (Release::Mysql84, &NO_GTIDS),
        (Release::Mariadb, &["--server-id=1"]),
    ] {
        let source = with_table(release, options);
        let job = source.watch();
        // Binlog files with the same name are distinguished by the second in which they were
        // created.
        source.run("DO SLEEP(1)");
        let other = with_table(release, options);
        other.run("INSERT t VALUES (1); INSERT t VALUES (2)");
        job.edit(&source.server.url(USER), &other.server.url(USER));
        assert_eq!(job.once().stops(&["cdc-run resync"]).stdout, "");

        job.edit(&other.server.url(USER), &source.server.url(USER));
        source.run(if source.is_mariadb() {
            "RESET MASTER"
        } else {
            "RESET BINARY LOGS AND GTIDS"
        });
        assert_eq!(job.once().stops(&["cdc-run resync"]).stdout, "");
        (0..30).for_each(|id| source.run(&format!("INSERT t VALUES ({id})")));
        assert_eq!(job.once().stops(&["cdc-run resync"]).stdout, "");
    }
}

#[test]
fn a_server_with_other_gtid_domains_is_refused() {
    let (source, other) =
        (with_table(Release::Mariadb, &[]), with_table(Release::Mariadb, &["--gtid-domain-id=9"]));
    let job = source.watch();
    job.edit(&source.server.url(USER), &other.server.url(USER));
    job.once().stops(&["lacks a GTID domain"]);
}

fn a_run_outlasts_its_servers_restarts_and_silences(release: Release) {
    let mut source = with_table(release, &[]);
    let job = source.job(&format!("timeout = \"2s\"\n{PRINT}"));
    let mut run = job.spawn(&[]);
    source.run("INSERT t VALUES (1)");
    run.until_printed("id=1");
    for (id, signal) in [(2, "TERM"), (3, "KILL")] {
        source.restart(signal, &[]);
        source.run(&format!("INSERT t VALUES ({id})"));
        run.until_printed(&format!("id={id}"));
    }
    let faults = run.log().matches("trying again").count();
    source.run("DO SLEEP(5)");
    assert_eq!(run.log().matches("trying again").count(), faults, "heartbeats keep it waiting");

    source.server.signal("STOP");
    run.until_logged("it does not answer");
    source.server.signal("CONT");
    source.run("INSERT t VALUES (4)");
    run.until_printed("id=4");
    run.stop().prints(&["+I t  id=1", "+I t  id=2", "+I t  id=3", "+I t  id=4"]);
}
on_releases!(a_run_outlasts_its_servers_restarts_and_silences: Mariadb, Default57, Default84; Mysql84);

#[test]
fn gtids_can_be_turned_on_and_off_between_runs() {
    let mut source = with_table(Release::Mysql84, &NO_GTIDS);
    let job = source.watch();
    source.run("INSERT t VALUES (1)");
    source.restart("TERM", &["--gtid-mode=ON"]);
    source.run("INSERT t VALUES (2); FLUSH BINARY LOGS");
    job.once().stops(&["gtid_mode has changed", "ON_PERMISSIVE"]);
    source.run("SET GLOBAL gtid_mode = ON_PERMISSIVE");
    assert_prints_ids(&job, &[1, 2]);
    source.run("SET GLOBAL gtid_mode = ON");
    assert_prints_ids(&job, &[]);
    source.restart("TERM", &NO_GTIDS);
    source.run("INSERT t VALUES (3)");
    assert_prints_ids(&job, &[3]);
}

#[test]
fn a_keyless_table_gets_each_row_of_a_large_transaction_once_across_kills() {
    let source = MysqlSource::new(Release::Mysql84);
    source.run("CREATE TABLE t (n INT, v TEXT)");
    let (job, target) = source.mirror("");
    source.run(
        "SET cte_max_recursion_depth = 100000; INSERT t WITH RECURSIVE n (i) AS \
         (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 80000) SELECT i, REPEAT('x', 700) FROM n",
    );
    let count = || target.number("SELECT COUNT(*) FROM t").unwrap();
    for _ in 0..2 {
        let (earlier, _run) = (count(), job.spawn(&[]));
        wait_until("a part arrives", || count() > earlier || earlier == 80_000);
    }
    job.once().succeeds();
    assert_eq!(target.rows("SELECT COUNT(*), COUNT(DISTINCT n) FROM t"), ["80000|80000"]);
}
