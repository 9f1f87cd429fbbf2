//! Tests runs that start from a given SCN, with no snapshot.

use oracle_double::{Archive, Flavor};

use super::double::switch_logs;
use crate::support::{Oracle, PRINT};

#[test]
fn a_transaction_that_was_open_at_the_start_scn_comes_whole() {
    for (switches, threads) in [(0, 1), (1, 1), (9, 1), (4, 2)] {
        let oracle = Oracle::double(Flavor::NonCdb, threads);
        oracle.create("T", "ID NUMBER(9)");
        oracle.on(1, "INSERT INTO T VALUES (1)");
        for _ in 0..switches {
            oracle.run("INSERT INTO T VALUES (0)");
            (0..threads as usize).for_each(|thread| switch_logs(&mut oracle.database(), thread, 1));
        }
        oracle.on(2, "INSERT INTO T VALUES (2)");
        let job = oracle.job(&["t"], &format!("start = {{ scn = {} }}\n{PRINT}", oracle.scn()));
        oracle.run("INSERT INTO T VALUES (3)");
        oracle.on(1, "COMMIT");
        oracle.on(2, "INSERT INTO T VALUES (4); COMMIT");
        switch_logs(&mut oracle.database(), 0, 1);
        oracle.database().write_log_buffers();
        job.once().prints(&["+I T  ID=3", "+I T  ID=1", "+I T  ID=2", "+I T  ID=4"]);
        job.once().prints(&[]);
    }
}

#[test]
fn a_transaction_that_was_open_at_the_start_scn_stops_the_run_until_its_log_is_back() {
    let oracle = Oracle::double(Flavor::NonCdb, 1);
    oracle.create("T", "ID NUMBER(9)");
    oracle.on(1, "INSERT INTO T VALUES (1)");
    switch_logs(&mut oracle.database(), 0, 5);
    let job = oracle.job(&["t"], &format!("start = {{ scn = {} }}\n{PRINT}", oracle.scn()));
    oracle.run("INSERT INTO T VALUES (2)");
    oracle.on(1, "COMMIT");
    oracle.database().set_archive(0, 1, Archive::Deleted);
    let stopped = job.once().stops(&["in a log that is gone", "Restore the logs before SCN"]);
    assert_eq!(stopped.stdout, "+I T  ID=2\n");
    oracle.database().set_archive(0, 1, Archive::Available);
    job.once().prints(&["+I T  ID=1"]);
}

#[test]
fn a_start_scn_from_before_ddl_is_not_decoded_with_todays_columns() {
    let oracle = Oracle::double(Flavor::NonCdb, 1);
    oracle.create("T", "ID NUMBER(9) PRIMARY KEY, A NUMBER(9), B NUMBER(9)");
    let job = oracle.job(&["t"], &format!("start = {{ scn = {} }}\n{PRINT}", oracle.scn()));
    oracle.run("INSERT INTO T VALUES (1, 2, 3)");
    oracle.run("ALTER TABLE T DROP COLUMN A; ALTER TABLE T ADD (C NUMBER(9))");
    assert_eq!(
        job.once().stops(&["SHOP.T at SCN", "columns of that time are not known"]).stdout,
        ""
    );
}
