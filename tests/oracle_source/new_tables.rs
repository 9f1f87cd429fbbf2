//! Tests tables that join the capture after the first run.

use oracle_double::Flavor;

use super::double::{delete_old_logs, pass_waiter, started, switch_logs};

#[test]
fn a_long_transaction_on_another_table_holds_no_logs_and_is_not_lost_if_that_is_added() {
    let (oracle, job) = started(Flavor::NonCdb, 1, "");
    oracle.create("U", "ID NUMBER(9) PRIMARY KEY");
    oracle.on(1, "INSERT INTO U VALUES (1)");
    switch_logs(&mut oracle.database(), 0, 3);
    job.once().prints(&[]);
    delete_old_logs(&mut oracle.database());
    job.edit("shop.t", "shop.*");
    job.once().prints(&[]);
    oracle.on(1, "INSERT INTO T VALUES (2); COMMIT");
    job.once().prints(&["-T U", "+I T  ID=2", "+I U  ID=1"]);
}

#[test]
fn a_new_table_that_stays_unfit_stops_the_run() {
    let (oracle, job) = started(Flavor::NonCdb, 1, "timeout = \"2s\"");
    job.edit("shop.t", "shop.*");
    let (wait_for_passes, run) = (pass_waiter(&oracle), job.spawn(&[]));
    wait_for_passes(1);
    oracle.run("CREATE TABLE U (ID NUMBER(9))");
    run.exit().stops(&["a new table cannot be captured", "SHOP.U does not log whole rows"]);
}
