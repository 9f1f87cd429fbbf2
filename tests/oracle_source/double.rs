//! Sets up and drives the Oracle double for the tests of faults, start SCNs and new tables.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use oracle_double::{Archive, Database, Flavor};

use crate::support::{Job, Oracle, PRINT, wait_until};

/// Part of the query with which each mining pass reads the redo.
pub const MINING: &str = "FROM V$LOGMNR_CONTENTS WHERE (";

/// An empty table T, and a job that has copied it.
pub fn started(flavor: Flavor, threads: u64, keys: &str) -> (Oracle, Job) {
    let oracle = Oracle::with_table(flavor, threads);
    let job = oracle.job(&["t"], &format!("{keys}\n{PRINT}"));
    job.once().prints(&[]);
    (oracle, job)
}

pub fn switch_logs(database: &mut Database, thread: usize, count: usize) {
    (0..count).for_each(|_| _ = database.switch_log(thread));
    database.archive_logs();
}

pub fn delete_old_logs(database: &mut Database) {
    switch_logs(database, 0, 2);
    for sequence in database.offline_logs(0) {
        database.set_archive(0, sequence, Archive::Deleted);
    }
}

/// Returns a function that waits until the run has made that many more mining passes.
pub fn pass_waiter(oracle: &Oracle) -> impl Fn(usize) + use<> {
    let passes = Arc::new(AtomicUsize::new(0));
    let counted = passes.clone();
    oracle.on_call(move |_, call| {
        counted.fetch_add(
            usize::from(call.sql.contains(MINING) && call.fetches == 0),
            Ordering::Relaxed,
        );
        None
    });
    move |more| {
        let goal = passes.load(Ordering::Relaxed) + more;
        wait_until("it has mined", || passes.load(Ordering::Relaxed) > goal);
    }
}
