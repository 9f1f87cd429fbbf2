//! Tests that each change is applied exactly once under faults, which a keyless table shows.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::support::proxy::{self, PacketAction};
use crate::support::{Capture, Job, Mysql, OracleTable, Release, on_releases};

fn log() -> OracleTable {
    OracleTable::new("APP.LOG", "", "N NUMBER(9)")
}

fn numbers(mysql: &Mysql) -> String {
    mysql.rows("SELECT N FROM LOG ORDER BY N").join(" ")
}

fn a_link_that_drops_at_commit_neither_loses_nor_doubles(release: Release) {
    for action in [|| PacketAction::DropRequest, || PacketAction::DropReply] {
        let (mysql, log, commits) = (Mysql::on(release), log(), Arc::new(AtomicUsize::new(0)));
        let seen = commits.clone();
        let url = proxy::mysql(&mysql.url, move |packet| {
            let first = packet.ends_with(b"COMMIT") && seen.fetch_add(1, Ordering::SeqCst) == 0;
            if first { action() } else { PacketAction::Pass }
        });
        let job = mysql.job();
        job.edit(&mysql.url, &url);
        let outcome =
            job.run(Capture::of(&[&log]).commit([log.insert("1"), log.insert("2")])).succeeds();
        assert!(outcome.stderr.contains("trying again"), "{}", outcome.stderr);
        assert_eq!(numbers(&mysql), "1 2");
    }
}
on_releases!(a_link_that_drops_at_commit_neither_loses_nor_doubles: Mysql84, Mariadb);

#[test]
fn a_deadlock_redoes_the_whole_batch() {
    let (mysql, log, keyed) =
        (Mysql::new(), log(), OracleTable::new("APP.T", "ID", "ID NUMBER(9)"));
    let (job, mut capture) = (mysql.job(), Capture::of(&[&log, &keyed]));
    job.run(capture.commit([keyed.insert("1")])).succeeds();
    // The server gives up the transaction that has written less.
    mysql.run("CREATE TABLE ballast (n INT); BEGIN; SELECT * FROM T FOR UPDATE");
    mysql.run(&format!("INSERT INTO ballast VALUES {}", ["(1)"; 100].join(",")));
    let mut running = job.start(capture.commit([log.insert("1"), keyed.delete("1")]));
    let waits = "SELECT COUNT(*) FROM performance_schema.data_locks \
                 WHERE OBJECT_SCHEMA = DATABASE() AND LOCK_STATUS = 'WAITING'";
    running.until("it waits for the lock", |_| mysql.number(waits) == Some(1));
    mysql.run("SELECT * FROM _cdc_run_position FOR UPDATE; ROLLBACK");
    assert!(running.wait().succeeds().stderr.contains("Deadlock"));
    assert_eq!((numbers(&mysql), mysql.number("SELECT COUNT(*) FROM T")), ("1".into(), Some(0)));
}

fn what_the_target_has_beyond_the_checkpoint_is_not_written_again(release: Release) {
    let (mysql, log) = (Mysql::on(release), log());
    let (job, mut capture) = (mysql.job(), Capture::of(&[&log]));
    job.run(capture.commit([log.insert("1")])).succeeds();
    let earlier = job.state();
    job.run(capture.commit([log.insert("2")])).succeeds();
    job.run(capture.commit([log.insert("3")])).succeeds();
    job.restore(&earlier);
    job.run(capture.commit([log.insert("4")])).succeeds();
    assert_eq!(numbers(&mysql), "1 2 3 4");
}
on_releases!(what_the_target_has_beyond_the_checkpoint_is_not_written_again: Mysql84, Mariadb);

fn a_target_that_does_not_fit_the_state_folder_is_refused(release: Release) {
    type Damage = fn(&Mysql, &Job);
    let faults: [(Damage, &str); 3] = [
        (|_, job| std::fs::remove_dir_all(job.path(".cdc")).unwrap(), "another state folder"),
        (|mysql, _| mysql.run("DELETE FROM _cdc_run_position"), "behind the checkpoint"),
        (|mysql, _| mysql.run("UPDATE _cdc_run_position SET format = 2"), "newer cdc-run"),
    ];
    for (damage, cause) in faults {
        let (mysql, log) = (Mysql::on(release), log());
        let (job, mut capture) = (mysql.job(), Capture::of(&[&log]));
        job.run(capture.commit([log.insert("1")])).succeeds();
        damage(&mysql, &job);
        job.run(capture.commit([log.insert("2")])).stops(&[cause]);
        assert_eq!(numbers(&mysql), "1");
    }
}
on_releases!(a_target_that_does_not_fit_the_state_folder_is_refused: Mysql84, Mariadb);

fn a_dropped_table_is_not_quietly_begun_again(release: Release) {
    let (mysql, log) = (Mysql::on(release), log());
    let (job, mut capture) = (mysql.job(), Capture::of(&[&log]));
    job.run(capture.commit([log.insert("1")])).succeeds();
    mysql.run("DROP TABLE LOG");
    job.run(capture.commit([log.insert("2")])).stops(&["LOG is gone", "cdc-run resync"]);
}
on_releases!(a_dropped_table_is_not_quietly_begun_again: Mysql84, Mariadb);

fn of_two_runners_with_one_history_only_one_writes(release: Release) {
    let (mysql, log) = (Mysql::on(release), log());
    let (job, twin, mut capture) = (mysql.job(), mysql.job(), Capture::of(&[&log]));
    job.run(capture.commit([log.insert("1")])).succeeds();
    std::fs::create_dir_all(twin.path(".cdc/job/replay")).unwrap();
    twin.restore(&job.state());
    let (mut slow, common) = (twin.start_piped(), capture.text.clone());
    slow.feed(&common);
    slow.until("it has read its position", |run| run.log().contains("starts from"));
    job.run(capture.commit([log.insert("2")])).succeeds();
    job.run(capture.commit([log.insert("3")])).succeeds();
    slow.feed(&capture.text[common.len()..]);
    slow.wait().stops(&["another process runs the same pipeline"]);
    assert_eq!(numbers(&mysql), "1 2 3");
}
on_releases!(of_two_runners_with_one_history_only_one_writes: Mysql84, Mariadb);

fn a_refused_login_names_the_server_and_not_the_password(release: Release) {
    let mysql = Mysql::on(release);
    let job = Job::new(&mysql.sink("user = \"nobody\"\npassword = \"hunter2\""));
    let outcome = job.run(&Capture::of(&[&log()])).stops(&["cannot connect to MySQL at 127.0.0.1"]);
    assert!(!outcome.stderr.contains("hunter2"));
}
on_releases!(a_refused_login_names_the_server_and_not_the_password: Mysql84, Mariadb);
