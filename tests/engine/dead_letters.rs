//! Tests `on_error = "dead-letter"` on a transform.

use std::fs;

use serde_json::Value;

use crate::support::plugins::{UNRULY, job_with_plugin};
use crate::support::{Job, Mysql, OracleTable, PRINT, transform};

const SET_ASIDE: &str = "on_error = \"dead-letter\"\n";
const FILE: &str = ".cdc/job/replay/dead-letters.jsonl";

/// Returns the row of each dead letter, as `ID|DO`.
fn dead_letters(job: &Job) -> Vec<String> {
    let listed = job.call("dead-letters", &["list"]).succeeds().stdout;
    let row = |line| {
        let letter: Value = serde_json::from_str(line).unwrap();
        let (row, cause) = (&letter["event"]["after"], letter["cause"].as_str().unwrap());
        assert!(cause.starts_with(&format!("S.T (ID={}) at SCN ", row["ID"])), "{line}");
        format!("{}|{}", row["ID"], row["DO"].as_str().unwrap())
    };
    listed.lines().map(row).collect()
}

#[test]
fn only_the_failing_events_are_set_aside_and_the_rest_keep_their_order() {
    let limits = "limits = { deadline = \"2s\", memory = \"16 MiB\", output = \"4 MiB\" }";
    let (job, table, mut capture) =
        job_with_plugin(&UNRULY, &format!("{SET_ASIDE}tables = [\"t\"]\n{limits}\n{PRINT}"));
    let other = OracleTable::new("S.OTHER", "ID", "ID NUMBER(9)");
    let actions = [
        "fail",
        "panic",
        "loop",
        "grow",
        "multiply",
        "emit, fail",
        "bad json",
        "bad event",
        "lose key",
    ];
    let (mut changes, mut printed, mut failing) = (Vec::new(), Vec::new(), Vec::new());
    for (id, action) in (10..).zip(actions) {
        failing.push(format!("{id}|{action}"));
        changes.extend([
            table.insert(&format!("{id}|{action}")),
            other.insert(&id.to_string()),
            table.insert(&format!("1{id}|rest")),
        ]);
        printed.extend([format!("+I OTHER  ID={id}"), format!("+I T  ID=1{id}  DO=\"rest\"")]);
    }
    let outcome = job.run(capture.define(&other).commit(changes)).succeeds();
    assert!(outcome.stderr.contains("9 events are set aside"), "{}", outcome.stderr);
    assert_eq!(outcome.stdout.lines().collect::<Vec<_>>(), printed);
    assert_eq!(dead_letters(&job), failing);
}

#[test]
fn a_failed_call_declares_no_column_for_a_later_row() {
    let mysql = Mysql::new();
    let (job, table, mut capture) =
        job_with_plugin(&UNRULY, &format!("{SET_ASIDE}{}", mysql.sink("")));
    job.run(capture.commit([table.insert("1|emit, fail"), table.insert("2|rest")])).succeeds();
    assert_eq!(mysql.rows("SELECT * FROM T"), ["2|rest"]);
    job.run(capture.commit([table.insert("3|emit, fail"), table.insert("4|add")])).succeeds();
    assert_eq!(mysql.rows("SELECT ID, ROUND(STRAY) FROM T"), ["2|NULL", "4|2"]);
}

#[test]
fn an_event_that_passes_on_a_new_instance_is_no_letter() {
    let (job, table, mut capture) =
        job_with_plugin(&UNRULY, &format!("{SET_ASIDE}limits.memory = \"16 MiB\"\n{PRINT}"));
    let printed =
        job.run(capture.commit(["1|leak", "2|leak", "3|leak"].map(|row| table.insert(row))));
    assert_eq!((printed.succeeds().stdout.lines().count(), dead_letters(&job).len()), (3, 0));
}

#[test]
fn a_replay_after_a_crash_neither_loses_nor_doubles_a_letter() {
    let mysql = Mysql::new();
    let (job, table, mut capture) =
        job_with_plugin(&UNRULY, &format!("{SET_ASIDE}{}", mysql.sink("")));
    job.run(capture.commit([table.insert("1|fail"), table.insert("2|rest")])).succeeds();
    let earlier = job.state();
    job.run(capture.commit([table.insert("3|fail"), table.insert("4|rest")])).succeeds();
    job.restore(&earlier);
    job.write(FILE, fs::read_to_string(job.path(FILE)).unwrap() + "{\"format\":1,\"at");
    assert_eq!(dead_letters(&job), ["1|fail", "3|fail"]);
    job.run(capture.commit([table.insert("5|fail")])).succeeds();
    assert_eq!(dead_letters(&job), ["1|fail", "3|fail", "5|fail"]);
    assert_eq!(mysql.rows("SELECT ID FROM T"), ["2", "4"]);
}

#[test]
fn letters_can_be_listed_while_it_runs_and_outlive_a_kill() {
    let (job, table, mut capture) = job_with_plugin(&UNRULY, &format!("{SET_ASIDE}{PRINT}"));
    let mut running = job.start_piped();
    running.feed(&capture.commit([table.insert("1|panic"), table.insert("2|rest")]).text);
    running.until_printed("ID=2");
    assert_eq!(dead_letters(&job), ["1|panic"]);
    drop(running);
    job.run(&capture).succeeds();
    assert_eq!(dead_letters(&job), ["1|panic"]);
}

#[test]
fn shapes_truncates_and_stateful_transforms_stop() {
    let (job, table, capture) = job_with_plugin(&UNRULY, &format!("{SET_ASIDE}{PRINT}"));
    let mut truncated = capture.clone();
    truncated.commit([table.insert("1|fail")]).commit([table.truncate()]);
    job.run(&truncated).stops(&["the truncate of S.T", "never set aside"]);
    assert!(dead_letters(&job).is_empty());

    let mut running = job.start_piped();
    running.feed(
        &capture
            .clone()
            .commit([table.insert("1|rest")])
            .define(&OracleTable::new("S.U", "", "BAD DATE"))
            .text,
    );
    running.wait().stops(&["S.U", "never set aside"]);

    let (job, ..) = job_with_plugin(&UNRULY, &format!("{SET_ASIDE}config.stateful = true"));
    let log = job.print(capture.clone().commit([table.insert("1|fail")])).stops(&["ID=1"]).stderr;
    assert!(log.contains("job.toml:6: p keeps state"), "{log}");
}

#[test]
fn a_stock_plugin_sets_rows_aside_too() {
    let (_, table, mut capture) = job_with_plugin(&[], "");
    let job = Job::new(
        &(transform("compute", r#"columns = { N = "CAST(DO AS INT)" }"#) + SET_ASIDE + PRINT),
    );
    job.run(capture.commit([table.insert("1|seven"), table.insert("2|7")]))
        .prints(&[r#"+I T  ID=2  DO="7"  N=7"#]);
    assert_eq!(dead_letters(&job), ["1|seven"]);
}
