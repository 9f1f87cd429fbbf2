//! Tests the live Oracle source under faults that only the double can produce.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use oracle_double::{Archive, Call, Database, Fault, Flavor, PASSWORD};

use super::double::{MINING, delete_old_logs, pass_waiter, started, switch_logs};
use crate::support::{Job, Mysql, Oracle, PRINT};

/// Runs `act` on the first call that matches.
fn on_first_call(
    oracle: &Oracle,
    is_match: impl Fn(&Call) -> bool + Send + 'static,
    act: impl FnOnce(&mut Database) -> Option<Fault> + Send + 'static,
) {
    let mut act = Some(act);
    oracle.on_call(move |database, call| act.take_if(|_| is_match(call))?(database));
}

#[test]
fn every_kind_of_database_is_mined_and_other_pdbs_are_not() {
    for flavor in [Flavor::Release11, Flavor::NonCdb, Flavor::Root, Flavor::Pdb, Flavor::Rds] {
        let (oracle, job) = started(flavor, 2, "");
        oracle.on(1, "INSERT INTO T VALUES (1)");
        if !matches!(flavor, Flavor::Release11 | Flavor::NonCdb) {
            oracle.database().commit_in_another_pdb("T");
        }
        oracle.on(2, "INSERT INTO T VALUES (2); COMMIT");
        switch_logs(&mut oracle.database(), 1, 4);
        oracle.on(1, "COMMIT");
        job.once().prints(&["+I T  ID=2", "+I T  ID=1"]);
    }
}

#[test]
fn redo_that_appears_below_what_was_read_is_not_lost() {
    let (oracle, job) = started(Flavor::NonCdb, 1, "");
    let mut run = job.spawn(&[]);
    oracle.database().holds_redo_back = true;
    oracle.on(1, "INSERT INTO T VALUES (1)");
    oracle.run("INSERT INTO T VALUES (2)");
    run.until_printed("ID=2");
    oracle.on(1, "INSERT INTO T VALUES (3); COMMIT");
    run.until_printed("ID=3");
    run.stop().prints(&["+I T  ID=2", "+I T  ID=1", "+I T  ID=3"]);
}

#[test]
fn a_purged_log_or_a_missing_one_stops_the_run_until_it_is_back() {
    let cases = [
        (Flavor::NonCdb, 1, Archive::Deleted, "log 1 of thread 2"),
        (Flavor::Pdb, 1, Archive::Unlisted, "log 1 of thread 2"),
        (Flavor::Root, 2, Archive::Unlisted, "log 2 of thread 2"),
        (Flavor::NonCdb, 2, Archive::Unlinked, "ORA-01284"),
        (Flavor::Pdb, 2, Archive::Unlinked, "LogMiner lacks a log"),
    ];
    std::thread::scope(|scope| {
        for (flavor, sequence, archive, cause) in cases {
            scope.spawn(move || {
                let (oracle, job) = started(flavor, 2, "");
                switch_logs(&mut oracle.database(), 1, sequence as usize - 1);
                oracle.on(1, "INSERT INTO T VALUES (1); COMMIT");
                switch_logs(&mut oracle.database(), 1, 5);
                oracle.run("INSERT INTO T VALUES (2)");
                oracle.database().set_archive(1, sequence, archive);
                assert_eq!(
                    job.once()
                        .stops(&[cause, "Restore that archived log", "cdc-run resync"])
                        .stdout,
                    ""
                );
                oracle.database().set_archive(1, sequence, Archive::FirstCopyLost);
                job.once().prints(&["+I T  ID=1", "+I T  ID=2"]);
            });
        }
    });
}

#[test]
fn a_log_that_is_lost_while_it_runs_stops_it_after_what_came_before() {
    let (oracle, job) = started(Flavor::NonCdb, 1, "");
    let (wait_for_passes, run) = (pass_waiter(&oracle), job.spawn(&[]));
    wait_for_passes(1);
    let mut database = oracle.database();
    for id in 1..=6 {
        database
            .run(0, &format!("INSERT INTO T VALUES ({id})"))
            .and(database.run(0, "COMMIT"))
            .unwrap();
        switch_logs(&mut database, 0, 1);
    }
    database.set_archive(0, 2, Archive::Deleted);
    drop(database);
    assert_eq!(run.exit().stops(&["log 2 of thread 1", "is gone"]).stdout, "+I T  ID=1\n");
}

#[test]
fn a_resetlogs_or_another_database_stops_the_run() {
    let (oracle, job) = started(Flavor::NonCdb, 1, "");
    let (wait_for_passes, run) = (pass_waiter(&oracle), job.spawn(&[]));
    wait_for_passes(1);
    oracle.database().open_resetlogs();
    oracle.run("INSERT INTO T VALUES (1)");
    assert_eq!(run.exit().stops(&["RESETLOGS", "cdc-run resync"]).stdout, "");
    job.once().stops(&["RESETLOGS", "cdc-run resync"]);
    oracle.database().dbid = 99;
    job.once().stops(&["DBID 4711", "DBID 99"]);

    let (oracle, job) = started(Flavor::Root, 1, "");
    oracle.database().pdb_resetlogs = 5000;
    job.once().stops(&["RESETLOGS at SCN 5000"]);
}

#[test]
fn another_tables_partition_may_not_take_a_captured_tables_rows_unseen() {
    let (oracle, job) = started(Flavor::NonCdb, 1, "");
    ["ARCHIVE", "STAGE"].into_iter().for_each(|table| oracle.create(table, "ID NUMBER(9)"));
    oracle.run("ALTER TABLE ARCHIVE EXCHANGE PARTITION P WITH TABLE STAGE");
    job.once().prints(&[]);
    oracle.run("ALTER TABLE ARCHIVE EXCHANGE PARTITION P WITH TABLE shop.t");
    job.once().prints(&["-T T"]);
}

#[test]
fn the_position_advances_while_the_tables_are_idle_and_past_a_dead_transaction() {
    let (oracle, job) = started(Flavor::NonCdb, 1, "");
    let (wait_for_passes, mut run) = (pass_waiter(&oracle), job.spawn(&[]));
    oracle.on(1, "INSERT INTO T VALUES (1)");
    wait_for_passes(1);
    oracle.database().crash_and_restart();
    for _ in 0..2 {
        switch_logs(&mut oracle.database(), 0, 3);
        wait_for_passes(2);
    }
    run.until_logged("has ended with no commit");
    run.stop().prints(&[]);
    let mut database = oracle.database();
    switch_logs(&mut database, 0, 2);
    database
        .offline_logs(0)
        .for_each(|sequence| _ = database.set_archive(0, sequence, Archive::Deleted));
    drop(database);
    oracle.run("INSERT INTO T VALUES (2)");
    job.once().prints(&["+I T  ID=2"]);
}

#[test]
fn a_first_run_starts_though_an_open_transaction_cannot_be_mined() {
    for hides_start_scns in [true, false] {
        let oracle = Oracle::with_table(Flavor::NonCdb, 1);
        oracle.on(1, "INSERT INTO T VALUES (1)");
        oracle.database().hides_start_scns = hides_start_scns;
        switch_logs(&mut oracle.database(), 0, 3);
        delete_old_logs(&mut oracle.database());
        let job = oracle.job(&["t"], PRINT);
        job.once().prints(&[]);
        oracle.on(1, "COMMIT");
        job.once().prints(&["-T T", "+I T  ID=1"]);
    }
}

#[test]
fn a_failed_name_lookup_is_waited_out() {
    let (oracle, job) = started(Flavor::NonCdb, 1, "");
    let (wait_for_passes, mut run) = (pass_waiter(&oracle), job.spawn(&[]));
    wait_for_passes(1);
    let mut faults = vec![Fault::Error(12262), Fault::Error(12154), Fault::Drop];
    oracle.on_call(move |_, _| faults.pop());
    run.until_logged("ORA-12262");
    oracle.run("INSERT INTO T VALUES (1)");
    run.until_printed("ID=1");
    run.stop().succeeds();
}

#[test]
fn a_table_with_a_long_column_is_copied_in_chunks() {
    let oracle = Oracle::double(Flavor::NonCdb, 1);
    oracle.create("T", "ID NUMBER(9) PRIMARY KEY, V LONG");
    (1..=3).for_each(|id| oracle.run(&format!("INSERT INTO T VALUES ({id}, 'v')")));
    let job = oracle.job(&["t"], &format!("chunk_rows = 2\n{PRINT}"));
    job.once().prints(&[r#"+I T  ID=1  V="v""#, r#"+I T  ID=2  V="v""#, r#"+I T  ID=3  V="v""#]);
}

#[test]
fn a_wrong_password_is_tried_once_and_never_shown() {
    let (oracle, job) = started(Flavor::NonCdb, 1, "");
    job.edit(PASSWORD, "hunter2");
    oracle.database().logins = 0;
    assert!(!job.once().stops(&["ORA-01017", "`password`"]).stderr.contains("hunter2"));
    assert_eq!(oracle.database().logins, 1);

    // The same holds if the password is changed while the pipeline runs.
    job.edit("hunter2", PASSWORD);
    let (wait_for_passes, run, refused) =
        (pass_waiter(&oracle), job.spawn(&[]), Arc::new(AtomicUsize::new(0)));
    wait_for_passes(1);
    let counted = refused.clone();
    oracle.on_call(move |_, call| {
        counted.fetch_add(call.sql.is_empty().into(), Ordering::Relaxed);
        Some(if call.sql.is_empty() { Fault::Error(1017) } else { Fault::Drop })
    });
    run.exit().stops(&["ORA-01017"]);
    assert_eq!(refused.load(Ordering::Relaxed), 1);
}

#[test]
fn a_pass_that_fails_or_reads_a_reused_log_is_done_again() {
    type Act = fn(&mut Database) -> Option<Fault>;
    let reuse: Act = |database| {
        switch_logs(database, 0, 3);
        None
    };
    let cases: [(Act, &str); 5] = [
        (|_| Some(Fault::Drop), "DPI-1080"),
        (|_| Some(Fault::Hang), "DPI-1067"),
        (|_| Some(Fault::Error(310)), "ORA-00310"),
        (|_| Some(Fault::Error(4036)), "ORA-04036"),
        (reuse, "was reused"),
    ];
    for (index, (act, warning)) in cases.into_iter().enumerate() {
        let (oracle, job) = started(Flavor::NonCdb, 1, "timeout = \"3s\"");
        let rows: Vec<String> = (1..=600).map(|id| format!("+I T  ID={id}")).collect();
        (1..=600).for_each(|id| oracle.run(&format!("INSERT INTO T VALUES ({id})")));
        let fetches = if index == 4 { 0 } else { 2 };
        on_first_call(
            &oracle,
            move |call| call.sql.contains(MINING) && call.fetches == fetches,
            act,
        );
        let outcome = job.once();
        assert!(outcome.stderr.contains(warning), "{}", outcome.stderr);
        outcome.prints(&Vec::from_iter(rows.iter().map(String::as_str)));
    }
}

#[test]
fn a_copy_goes_on_from_its_last_chunk_after_a_stop_or_when_the_undo_is_gone() {
    let oracle = Oracle::with_table(Flavor::NonCdb, 1);
    (1..=6).for_each(|id| oracle.run(&format!("INSERT INTO T VALUES ({id})")));
    let job = oracle.job(&["t"], &format!("chunk_rows = 2\n{PRINT}"));
    let is_later_chunk = |call: &Call| call.sql.contains("T.\"ID\" >");
    on_first_call(&oracle, is_later_chunk, |_| Some(Fault::Error(600)));
    assert_eq!(
        job.once().stops(&["cannot copy SHOP.T", "ORA-00600"]).stdout,
        "+I T  ID=1\n+I T  ID=2\n"
    );
    on_first_call(&oracle, is_later_chunk, |database| {
        database.scn += 1;
        database.undo_from = database.scn;
        None
    });
    let outcome = job.once();
    assert!(outcome.stderr.contains("ORA-01555"), "{}", outcome.stderr);
    outcome.prints(&["+I T  ID=3", "+I T  ID=4", "+I T  ID=5", "+I T  ID=6"]);
}

#[test]
fn a_keyless_copy_that_breaks_off_is_emptied_and_begun_again() {
    let (oracle, mysql) = (Oracle::double(Flavor::NonCdb, 1), Mysql::new());
    oracle.create("T", "N NUMBER(9), V VARCHAR2(4000)");
    (0..700).for_each(|number| {
        oracle.on(0, &format!("INSERT INTO T VALUES ({number}, RPAD('v', 4000, 'v'))"))
    });
    oracle.on(0, "COMMIT");
    on_first_call(
        &oracle,
        |call| call.sql.contains("T.\"V\"") && call.fetches == 3,
        |_| Some(Fault::Error(1555)),
    );
    assert!(oracle.job(&["t"], &mysql.sink("")).once().succeeds().stderr.contains("ORA-01555"));
    assert_eq!(mysql.rows("SELECT COUNT(*), COUNT(DISTINCT N) FROM T"), ["700|700"]);
}

#[test]
fn a_lob_whose_undo_is_gone_is_read_as_it_is_now() {
    let (oracle, mysql) = (Oracle::double(Flavor::NonCdb, 1), Mysql::new());
    oracle.create("DOCS", "ID NUMBER(9) PRIMARY KEY, N NUMBER(9), BODY CLOB");
    oracle.run("INSERT INTO DOCS VALUES (1, 0, 'one'); INSERT INTO DOCS VALUES (2, 0, 'two')");
    let job = oracle.job(&["docs"], &mysql.sink(""));
    job.once().succeeds();
    oracle.run("UPDATE DOCS SET BODY = BODY || '+'");
    oracle.run("UPDATE DOCS SET N = 1");
    oracle.run("UPDATE DOCS SET ID = 3 WHERE ID = 2");
    let scn = oracle.scn();
    oracle.database().undo_from = scn;
    job.once().succeeds();
    assert_eq!(mysql.rows("SELECT * FROM DOCS ORDER BY ID"), ["1|1|one+", "3|1|two+"]);
}

#[test]
fn a_lob_is_read_again_after_an_unclear_undo_and_across_the_pieces_of_a_transaction() {
    let (oracle, mysql) = (Oracle::double(Flavor::NonCdb, 1), Mysql::new());
    oracle.create("DOCS", "ID NUMBER(9) PRIMARY KEY, BODY CLOB");
    oracle.create(
        "WIDE",
        &Vec::from_iter((0..40).map(|at| format!("C{at} VARCHAR2(4000)"))).join(", "),
    );
    oracle.run("INSERT INTO DOCS VALUES (1, 'a')");
    let job = oracle.job(&["*"], &mysql.sink("tables = [\"docs\"]"));
    job.once().succeeds();
    let append = |text: &str| format!("UPDATE DOCS SET BODY = BODY || '{text}'");
    oracle.run(&format!("{}; SAVEPOINT S; {}; ROLLBACK TO S", append("b"), append("never")));
    job.once().succeeds();
    assert_eq!(mysql.rows("SELECT * FROM DOCS"), ["1|ab"]);
    oracle.on(0, "INSERT INTO DOCS VALUES (2, 'x')");
    (0..200).for_each(|_| oracle.on(0, "INSERT INTO WIDE VALUES ('w')"));
    oracle.run(&append("c"));
    job.once().succeeds();
    assert_eq!(mysql.rows("SELECT * FROM DOCS ORDER BY ID"), ["1|abc", "2|xc"]);
}

#[test]
fn kills_within_a_pass_and_within_a_transaction_neither_lose_nor_double_a_row() {
    let (oracle, mysql) = (Oracle::double(Flavor::NonCdb, 1), Mysql::new());
    oracle.create("T", "N NUMBER(9), V VARCHAR2(2000)");
    let job = oracle.job(&["t"], &mysql.sink(""));
    job.once().succeeds();
    let (mut database, filler) = (oracle.database(), "v".repeat(2000));
    database.shares_scns = true;
    for number in 0..40_000 {
        // Session 9 has one transaction of 60 MB.
        let session = if number % 4 == 0 { number % 3 } else { 9 };
        database.write_redo(
            session,
            "T",
            1,
            format!(r#"insert into "SHOP"."T"("N","V") values ('{number}','{filler}')"#),
        );
        if number % 40 == 0 || number == 39_000 {
            database.run(if number == 39_000 { 9 } else { session }, "COMMIT").unwrap();
        }
    }
    [0, 1, 2, 9].into_iter().for_each(|session| database.run(session, "COMMIT").unwrap());
    drop(database);
    for count in [1_000, 10_000] {
        job.spawn(&[])
            .until("rows arrive", |_| mysql.number("SELECT COUNT(*) FROM T") > Some(count));
    }
    job.once().succeeds();
    assert_eq!(mysql.rows("SELECT COUNT(*), COUNT(DISTINCT N) FROM T"), ["40000|40000"]);
}

/// A job that has stopped at a change to T, between two to U, and what it has printed.
fn stopped_at_undecodable_change(sink: &str) -> (Oracle, Job, String) {
    let oracle = Oracle::double(Flavor::NonCdb, 1);
    ["T", "U"].into_iter().for_each(|table| oracle.create(table, "ID NUMBER(9) PRIMARY KEY"));
    let job = oracle.job(&["t", "u"], sink);
    job.once().prints(&[]);
    oracle.run("INSERT INTO U VALUES (1)");
    oracle.database().write_redo(0, "T", 255, "Unsupported".into());
    oracle.run("INSERT INTO T VALUES (7); INSERT INTO U VALUES (2)");
    let outcome =
        job.once().stops(&["SHOP.T at SCN", "`cdc-run resync` on the pipeline file and SHOP.T"]);
    (oracle, job, outcome.stdout)
}

#[test]
fn a_change_that_cannot_be_decoded_is_got_past_by_taking_its_table_out() {
    let (_oracle, job, printed) = stopped_at_undecodable_change(PRINT);
    assert_eq!(printed, "+I U  ID=1\n");
    job.edit("\"shop.t\", ", "");
    job.once().prints(&["+I U  ID=2"]);
    job.edit("\"shop.u\"", "\"shop.u\", \"shop.t\"");
    job.once().prints(&["-T T", "+I T  ID=7"]);
}

#[test]
fn a_change_that_cannot_be_decoded_is_got_past_as_its_message_says() {
    let mysql = Mysql::new();
    let (oracle, job, _) = stopped_at_undecodable_change(&mysql.sink(""));
    assert_eq!(mysql.rows("SELECT ID FROM U"), ["1"]);
    job.call("resync", &["SHOP.T"]).succeeds();
    oracle.run("INSERT INTO T VALUES (8)");
    job.once().succeeds();
    assert_eq!(mysql.rows("SELECT ID FROM T ORDER BY ID"), ["7", "8"]);
    assert_eq!(mysql.rows("SELECT ID FROM U ORDER BY ID"), ["1", "2"]);
}

#[test]
fn a_pipeline_that_only_prints_can_be_resynced_but_not_verified() {
    let (oracle, job, _) = stopped_at_undecodable_change(PRINT);
    job.call("verify", &[]).refuses(&["no sink of this pipeline keeps rows"]);
    let outcome = job.call("resync", &["SHOP.T"]).succeeds();
    assert!(outcome.stderr.contains("misses the changes"), "{}", outcome.stderr);
    oracle.run("INSERT INTO T VALUES (8)");
    job.once().prints(&["+I T  ID=8"]);
}

#[test]
fn an_old_copy_of_the_state_folder_is_refused() {
    let (oracle, mysql) = (Oracle::double(Flavor::NonCdb, 1), Mysql::new());
    oracle.create("T", "N NUMBER(9)");
    let (job, state) = (oracle.job(&["t"], &mysql.sink("")), ".cdc/job/live/state.redb");
    job.once().succeeds();
    let old = std::fs::read(job.path(state)).unwrap();
    oracle.run("INSERT INTO T VALUES (1)");
    job.once().succeeds();
    job.write(state, old);
    job.once().stops(&["an old copy"]);
}
