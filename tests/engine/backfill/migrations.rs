//! Tests edits that are made while the pipeline is stopped, together with DDL that it has yet to read.

use super::{JOIN, add, on, people_source};
use crate::support::{Job, Mysql, MysqlSource, PRINT, transform};

const ADD_SCORE: &str = "INSERT people VALUES (4, 'dee', 40, 2); ALTER TABLE people ADD score INT; \
    UPDATE people SET score = 1 WHERE id = 4; INSERT people VALUES (5, 'eve', 20, 1, 2)";
const ADD_SECRET: &str = "INSERT people VALUES (4, 'dee', 40, 2); \
    ALTER TABLE people ADD score INT, ADD pin VARCHAR(20); INSERT people VALUES (5, 'eve', 20, 1, 2, 'secret')";
const RENAME_AGE: &str = "INSERT people VALUES (4, 'dee', 40, 2); \
    ALTER TABLE people RENAME COLUMN age TO years; INSERT people VALUES (5, 'eve', 20, 1)";

/// A pipeline that has copied the source, which then had this migration.
fn migrated(sections: &str, migration: &str) -> (MysqlSource, Job) {
    let source = people_source();
    let job = source.job(sections);
    job.once().succeeds();
    source.run(migration);
    (source, job)
}

fn twice(column: &str) -> String {
    on("people", "compute", &format!("columns.twice = '{column} * 2'"))
}

fn columns(target: &Mysql) -> Vec<String> {
    target.rows(
        "SELECT COLUMN_NAME FROM information_schema.COLUMNS \
         WHERE TABLE_SCHEMA = DATABASE() AND TABLE_NAME = 'people' ORDER BY 1",
    )
}

#[test]
fn an_edit_may_name_a_new_column() {
    let grouped = "query = 'SELECT id, MAX(score) AS score FROM people GROUP BY id', into = 'best'";
    let joined = JOIN.replace("town =", "score =");
    for (edit, query, rows) in [
        (twice("score"), "SELECT twice FROM people WHERE id > 3", ["2", "4"]),
        (on("people", "filter", "where = 'score > 0'"), "SELECT id FROM people", ["4", "5"]),
        (transform("sql", grouped), "SELECT score FROM best WHERE id > 3", ["1", "2"]),
        (transform("enrich", &joined), "SELECT label FROM people WHERE id > 3", ["oslo", "rome"]),
    ] {
        let target = Mysql::new();
        let (_source, job) = migrated(&target.sink(""), ADD_SCORE);
        add(&job, &edit);
        job.call("check", &[]).succeeds();
        assert!(job.call("plan", &[]).succeeds().stdout.contains("until "), "{edit}");
        job.once().succeeds();
        assert_eq!(target.rows(query), rows, "{edit}");
        job.call("verify", &[]).succeeds();
    }
}

#[test]
fn it_may_after_a_kill_has_left_earlier_changes_in_the_backlog() {
    let target = Mysql::new();
    let (source, job) = migrated(
        &target.sink(""),
        "ALTER TABLE people ADD note INT; DELETE FROM people WHERE id = 1",
    );
    assert_eq!(job.crash_at("transformed:1", &["job.toml", "--once"]).wait().status, None);
    source.run("ALTER TABLE people ADD score INT; UPDATE people SET score = id");
    add(&job, &twice("score"));
    job.once().succeeds();
    assert_eq!(target.rows("SELECT id, twice FROM people"), ["2|4", "3|6"]);
}

#[test]
fn an_edit_may_follow_a_renamed_column() {
    let target = Mysql::new();
    let (source, job) = migrated(&(twice("age") + &target.sink("")), RENAME_AGE);
    job.edit("age * 2", "years * 2");
    job.once().succeeds();
    source.run("UPDATE people SET years = 18 WHERE id = 1");
    job.once().succeeds();
    let rows = target.rows("SELECT years, twice FROM people");
    assert_eq!(rows, ["18|36", "30|60", "50|100", "40|80", "20|40"]);
}

#[test]
fn a_print_sink_gets_each_change_once() {
    let (source, job) = migrated(PRINT, ADD_SCORE);
    add(&job, &twice("score"));
    let printed = job.once().succeeds().stdout;
    let changes: Vec<_> = printed.lines().filter_map(|line| line.split("  name").next()).collect();
    assert_eq!(
        changes,
        ["+I people  id=4", "-U people  id=4", "+U people  id=4", "+I people  id=5"]
    );
    source.run("UPDATE people SET score = 21 WHERE id = 1");
    assert!(job.once().succeeds().stdout.contains("twice=42"));
}

#[test]
fn the_old_transforms_deliver_no_new_column_that_the_edit_hides() {
    for edit in [
        on("people", "mask", "redact = ['pin']") + &twice("score"),
        on("people", "mask", "redact = ['pin']") + &transform("enrich", JOIN),
        on("people", "rename", "drop = ['pin']") + &twice("score"),
    ] {
        let target = Mysql::new();
        let (_source, job) = migrated(&target.sink(""), ADD_SECRET);
        target.run("ALTER TABLE people ADD pin VARCHAR(20) CHECK (pin <> 'secret')");
        add(&job, &edit);
        assert!(!job.once().succeeds().stderr.contains("run on"), "{edit}");
        assert_eq!(target.rows("SELECT score FROM people WHERE id > 3"), ["NULL", "2"]);
    }

    let (_source, job) = migrated(PRINT, ADD_SECRET);
    add(&job, &(on("people", "mask", "redact = ['pin']") + &twice("score")));
    job.once()
        .stops(&["would deliver the new column `pin` of shop.people", "Only mask or drop that"]);
    job.edit(&twice("score"), "");
    let printed = job.once().succeeds().stdout;
    assert!(printed.contains("eve") && !printed.contains("secret"), "{printed}");
}

#[test]
fn with_backfills_off_it_says_how_to_go_on() {
    let target = Mysql::new();
    let (source, job) = migrated(&target.sink(""), ADD_SCORE);
    let unedited = format!("backfill = false\n{}", job.pipeline());
    job.write("job.toml", &unedited);
    add(&job, &twice("score"));
    job.once().stops(&["no column `score`", "Run it as it was until it has caught up"]);
    job.write("job.toml", &unedited);
    job.once().succeeds();
    add(&job, &twice("score"));
    source.run("UPDATE people SET score = 3 WHERE id = 5");
    job.once().succeeds();
    assert_eq!(target.rows("SELECT twice FROM people WHERE id > 3"), ["NULL", "6"]);
}

#[test]
fn the_columns_that_the_target_has_are_cleared_and_no_others_are_added() {
    let target = Mysql::new();
    let (_source, job) = migrated(&target.sink(""), ADD_SCORE);
    add(&job, &on("people", "rename", "columns.score = 'points'"));
    job.once().succeeds();
    assert_eq!(columns(&target), ["age", "id", "name", "points", "town"]);

    let target = Mysql::new();
    let (_source, job) = migrated(&target.sink(""), RENAME_AGE);
    add(&job, &on("people", "rename", "keep = ['id', 'name']"));
    job.once().succeeds();
    assert_eq!(columns(&target), ["age", "id", "name", "town"]);
    assert_eq!(target.rows("SELECT DISTINCT age FROM people"), ["NULL"]);
}
