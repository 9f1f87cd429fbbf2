//! Tests checkpoints, signals, and what may change between runs.

use crate::support::{Capture, Job, Mysql, OpenSearch, OracleTable, PRINT, transform};

const JOIN: &str = r#"[[transform]]
plugin = "enrich"
config = { table = "orders", with = "items", on = { ITEM = "ID" }, columns = { LABEL = "NAME" } }
"#;

fn shop() -> (OracleTable, OracleTable, Capture) {
    let orders = OracleTable::new("S.ORDERS", "ID", "ID NUMBER(9); ITEM NUMBER(9)");
    let items = OracleTable::new("S.ITEMS", "ID", "ID NUMBER(9); NAME VARCHAR2(9)");
    let mut capture = Capture::of(&[&orders, &items]);
    capture.commit([items.insert("7|pot"), orders.insert("1|7")]);
    (orders, items, capture)
}

#[test]
fn a_second_run_goes_on_with_plugin_state_and_open_transactions() {
    let (orders, items, mut capture) = shop();
    let (job, open) = (Job::new(&format!("{JOIN}{PRINT}tables = [\"orders\"]")), capture.begin());
    job.run(capture.add(&open, orders.insert("2|7")))
        .prints(&[r#"+I ORDERS  ID=1  ITEM=7  LABEL="pot""#]);
    job.run(capture.commit([items.update("7|pot", "7|pan")]).end(&open, true)).prints(&[
        r#"-U ORDERS  ID=1  ITEM=7  LABEL="pot""#,
        r#"+U ORDERS  ID=1  ITEM=7  LABEL="pan""#,
        r#"+I ORDERS  ID=2  ITEM=7  LABEL="pan""#,
    ]);
    job.run(&capture).prints(&[]);
}

#[test]
fn a_signal_checkpoints_and_exits_cleanly_and_a_second_process_is_refused() {
    for signal in ["TERM", "INT"] {
        let ((orders, _, mut capture), job) = (shop(), Job::new(PRINT));
        let mut running = job.start_piped();
        running.feed(&capture.text);
        running.until("it has printed", |run| run.printed().lines().count() == 2);
        job.run(&capture).stops(&["already running"]);
        running.signal(signal);
        running.exit().succeeds();
        job.run(capture.commit([orders.insert("2|7")])).prints(&["+I ORDERS  ID=2  ITEM=7"]);
    }
}

#[test]
fn what_came_before_a_bad_line_is_delivered_once() {
    let ((orders, _, mut capture), job) = (shop(), Job::new(PRINT));
    assert_eq!(job.run(capture.clone().line("{\"SCN\":")).stops(&[]).stdout.lines().count(), 2);
    job.run(capture.commit([orders.insert("2|7")])).prints(&["+I ORDERS  ID=2  ITEM=7"]);
}

#[test]
fn another_capture_is_noticed() {
    let ((orders, items, capture), job) = (shop(), Job::new(PRINT));
    job.run(&capture).succeeds();
    let mut other = Capture::of(&[&orders, &items]);
    other.commit([items.insert("8|pot"), orders.insert("1|8")]);
    job.run(&other).stops(&["does not begin with the lines", "cdc-run resync"]);
}

#[test]
fn a_replay_backfills_what_an_edit_would_leave_out() {
    let (_, _, capture) = shop();
    for (old, new, query, row) in [
        ("[[sink]]", &*format!("{JOIN}[[sink]]"), "SELECT * FROM ORDERS", "1|7|pot"),
        ("#", "table = \"new_{table}\" #", "SELECT * FROM new_ORDERS", "1|7"),
        (
            "[[sink]]",
            &(transform("rename", r#"table = "x_{table}""#) + "[[sink]]"),
            "SELECT * FROM x_ITEMS",
            "7|pot",
        ),
        ("\"!s.orders\"", "\"s.orders\"", "SELECT * FROM ORDERS", "1|7"),
    ] {
        let mysql = Mysql::new();
        let job = Job::new(&mysql.sink("#"));
        if old.contains('!') {
            job.edit("\"*.*\"", &format!("\"*.*\", {old}"));
        }
        job.run(&capture).succeeds();
        job.edit(old, new);
        job.run(&capture).succeeds();
        assert_eq!(mysql.rows(query), [row]);
        assert!(!job.run(&capture).succeeds().stderr.contains("backfill"));
    }
}

#[test]
fn a_changed_filter_prints_later_changes_only() {
    let (orders, _, mut capture) = shop();
    let job = Job::new(&(transform("filter", r#"where = "ID < 9""#) + PRINT));
    job.run(&capture).succeeds();
    job.edit("ID < 9", "ID > 9");
    let outcome = job.run(capture.commit([orders.insert("2|7"), orders.insert("10|7")]));
    assert!(!outcome.stderr.contains("backfill"));
    outcome.prints(&["+I ORDERS  ID=10  ITEM=7"]);
}

#[test]
fn an_index_notices_a_lost_state_folder() {
    let (search, (_, _, capture)) = (OpenSearch::new(), shop());
    search.call("PUT", "orders", r#"{"mappings":{"_meta":{"owner":"sales"}}}"#);
    search.job().run(&capture).succeeds();
    search.job().run(&capture).stops(&["another state folder", "cdc-run resync"]);
    let mappings = search.call("GET", "orders/_mapping", "");
    assert_eq!(mappings[search.prefix.clone() + "orders"]["mappings"]["_meta"]["owner"], "sales");
}

#[test]
fn a_keyless_table_is_cleared_when_its_snapshot_restarts() {
    let log = OracleTable::new("S.LOG", "", "N NUMBER(9)");
    let mut capture = Capture::of(&[&log]);
    capture.snapshot(&log, r#"{"N":1}"#).define(&log);
    capture.snapshot(&log, r#"{"N":1}"#).snapshot(&log, r#"{"N":2}"#);
    Job::new("").print(&capture).prints(&["+I LOG  N=1", "-T LOG", "+I LOG  N=1", "+I LOG  N=2"]);
}

#[test]
fn the_discard_sink_counts() {
    let log = Job::new("[[sink]]\ntype = \"discard\"").run(&shop().2).succeeds().stderr;
    assert!(log.contains("sink discard took 2 changes"), "{log}");
}
