//! Tests the pipelines that get no backfill, or only a part of one.

use super::{JOIN, People, add, on, people_source};
use crate::support::status::{status, status_when};
use crate::support::{Capture, Mysql, OracleTable, transform};

#[test]
fn with_backfills_off_the_tables_are_listed_as_stale_until_they_are_turned_on() {
    let People { source, target, job, mut run } = People::start("");
    run.until_logged_after(|| job.edit("[source]", "backfill = false\n[source]"), "takes over");
    run.until_logged_after(
        || add(&job, &on("people", "filter", r#"where = "age > 20""#)),
        "later changes only",
    );
    source.run("INSERT people VALUES (4, 'dee', 1, 1), (5, 'eve', 60, 1)");
    run.until("it delivers", |_| target.rows("SELECT id FROM people") == ["1", "2", "3", "5"]);
    status_when(&job, &mut run, |status| {
        status["stale_tables"] == serde_json::json!(["shop.people"])
    });
    assert!(job.call("status", &[]).succeeds().stdout.contains(" shop.people\n"));
    let (pipeline, join) = (job.pipeline(), transform("enrich", JOIN));
    let log = run.until_logged_after(|| add(&job, &join), "the change is refused");
    assert!(log.contains("keeps state") && log.contains("cdc-run resync"), "{log}");
    assert!(job.call("status", &[]).succeeds().stdout.contains("\nedit refused "));

    run.until_backfilled(|| job.write("job.toml", pipeline.replace("backfill = false", "")));
    assert_eq!(status(&job)["is_edit_refused"], false);
    assert_eq!(target.rows("SELECT id FROM people"), ["2", "3", "5"]);
    assert_eq!(status(&job)["stale_tables"].to_string(), "[]");
}

#[test]
fn a_pipeline_that_began_at_latest_does_not_gain_the_rows_that_it_left_out() {
    let People { source, target, job, mut run } = People::start("start = \"latest\"");
    source.run("INSERT people VALUES (4, 'dee', 40, 2), (5, 'eve', 5, 1)");
    run.until("it delivers", |_| target.number("SELECT COUNT(*) FROM people") == Some(2));
    run.until_backfilled(|| {
        add(&job, &(transform("enrich", JOIN) + &on("people", "filter", r#"where = "age > 9""#)))
    });
    assert_eq!(target.rows("SELECT name, label FROM people"), ["dee|rome"]);
    assert_eq!(target.number("SELECT COUNT(*) FROM towns"), Some(0));

    let log = run.until_logged_after(
        || add(&job, &on("people", "extract-id", r#"columns = ["name"]"#)),
        "is refused",
    );
    assert!(log.contains("`start` has left out") && log.contains("cdc-run resync"), "{log}");
    job.call("resync", &[]).succeeds();
    assert_eq!(target.rows("SELECT name FROM people ORDER BY id"), ["ann", "bob", "cyd", "dee"]);
}

#[test]
fn on_a_pipe_an_edit_that_would_leave_rows_wrong_is_refused() {
    let (target, table) = (Mysql::new(), OracleTable::new("S.T", "ID", "ID NUMBER(9)"));
    let (job, mut capture) = (target.job(), Capture::of(&[&table]));
    let mut run = job.start_piped();
    run.feed(&capture.commit([table.insert("1")]).text);
    run.until("it delivers", |_| target.number("SELECT ID FROM T") == Some(1));
    let log = run.until_logged_after(
        || add(&job, &transform("filter", r#"where = "ID > 1""#)),
        "is refused",
    );
    assert!(log.contains("cannot be read again") && log.contains("backfill = false"), "{log}");
    run.wait().succeeds();

    let mut run = job.start_piped();
    run.feed(&capture.text);
    run.wait().stops(&["cannot be read again", "S.T"]);
    job.run(&capture).succeeds();
    assert_eq!(target.number("SELECT COUNT(*) FROM T"), Some(0));
}

#[test]
fn a_sink_that_keeps_deleted_rows_marks_or_keeps_those_that_an_edit_drops() {
    let (source, marking, keeping) = (people_source(), Mysql::new(), Mysql::new());
    let sinks = marking.sink("on_delete = { set = { gone = true } }")
        + &keeping.sink("on_delete = \"ignore\"");
    let job = source.job(&sinks);
    job.once().succeeds();
    add(&job, &on("people", "filter", r#"where = "age > 20""#));
    job.once().succeeds();
    assert_eq!(marking.rows("SELECT id, gone FROM people"), ["1|1", "2|0", "3|0"]);
    assert_eq!(keeping.number("SELECT COUNT(*) FROM people"), Some(3));
}

#[test]
fn an_edit_does_not_get_round_a_guard_against_truncates() {
    let (source, target) = (people_source(), Mysql::new());
    let job = source.job(&target.sink("on_truncate = \"stop\""));
    job.once().succeeds();
    source.run("TRUNCATE people");
    add(&job, &transform("enrich", JOIN));
    job.once().stops(&["shop.people was truncated"]);
    assert_eq!(target.number("SELECT COUNT(*) FROM people"), Some(3));
}

#[test]
fn an_edit_no_longer_shows_as_refused_once_a_resync_has_taken_it_up() {
    let People { source: _source, target: _target, job, mut run } = People::start("");
    run.until_logged_after(|| job.edit("[source]", "backfill = false\n[source]"), "takes over");
    run.until_logged_after(|| add(&job, &transform("enrich", JOIN)), "the change is refused");
    assert_eq!(status(&job)["is_edit_refused"], true);
    job.call("resync", &[]).succeeds();
    assert_eq!(status(&job)["is_edit_refused"], false);
}
