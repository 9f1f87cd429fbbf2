//! Tests DDL after which the rows already written would be wrong.

use crate::support::{Capture, Job, Mysql, OpenSearch, OracleTable, transform};

fn table(name: &str, columns: &str) -> OracleTable {
    let columns: String = columns.split(' ').map(|name| format!("; {name} NUMBER(9)")).collect();
    OracleTable::new(name, "ID", &format!("ID NUMBER(9){columns}"))
}

/// One row in `S.T (ID, V)`, and then these steps: DDL, or `=` and the columns of a TABLE line.
fn altered(steps: &[&str]) -> Capture {
    let first = table("S.T", "V");
    let mut capture = Capture::of(&[&first]);
    capture.commit([first.insert("1|5")]);
    for step in steps {
        match step.strip_prefix('=') {
            Some(columns) => capture.define(&table("S.T", columns)),
            None => capture.commit([first.redo(5, &format!("alter table t {step}"))]),
        };
    }
    capture
}

#[test]
fn a_name_that_passes_to_another_column_stops_both_sinks() {
    for (steps, column) in [
        (&["rename column v to old", "add v number", "=OLD V"][..], "in V"),
        (&["drop column v", "add v number", "=V"], "in V"),
        (&["set unused (v)", "add v number", "=V"], "in V"),
        (&["add w number", "=V W", "drop column v", "=W", "add v number", "=W V"], "in V"),
        (&["=V Q", "add q number default 7"], "in Q"),
        (&["=W", "rename column v to w"], "in W"),
    ] {
        Mysql::new().job().run(&altered(steps)).stops(&["wrong values", column]);
        OpenSearch::new().job().run(&altered(steps)).stops(&["wrong values", column]);
    }
}

#[test]
fn the_run_goes_on_once_the_target_has_had_the_same_ddl() {
    let (mysql, capture) =
        (Mysql::new(), altered(&["rename column v to old", "add v number", "=OLD V"]));
    let job = mysql.job();
    job.run(&capture).stops(&["Drop or rename"]);
    mysql.run("ALTER TABLE T RENAME COLUMN V TO OLD");
    job.run(&capture).succeeds();
    assert_eq!(mysql.rows("SELECT OLD, V IS NULL FROM T"), ["5|1"]);
}

#[test]
fn ddl_that_the_snapshot_already_held_changes_nothing() {
    let capture = altered(&["add v number default 5", "=V", "rename column u to v", "=V"]);
    let mysql = Mysql::new();
    mysql.job().run(&capture).succeeds();
    assert_eq!(mysql.rows("SELECT * FROM T"), ["1|5"]);
}

#[test]
fn a_column_is_not_renamed_out_of_a_config() {
    let mut capture = altered(&["rename column v to w", "=W"]);
    capture.commit([table("S.T", "W").insert("2|6")]);
    let print = |config| Job::new(&transform("rename", config)).print(&capture);
    for config in [r#"drop = ["v"]"#, r#"keep = ["id", "v"]"#, r#"columns = { v = "x" }"#] {
        print(config).stops(&["renamed V of S.T to W"]);
    }
    print(r#"drop = ["v", "w"]"#).prints(&["+I T  ID=1", "+I T  ID=2"]);
    print(r#"case = "lower""#).prints(&["+I T  id=1  v=5", "+I T  id=2  w=6"]);
}

#[test]
fn ddl_on_one_shard_that_its_merged_rows_would_miss_stops() {
    let merge = Job::new(&transform("rename", r#"table = "M", origin = "SHARD""#));
    for (ddl, after, cause) in [
        ("add q number default 7", table("S.T", "V Q"), "filled Q in S.T"),
        ("rename to t2", table("S.T2", "V"), "renamed to S.T2"),
    ] {
        let mut capture = altered(&[ddl]);
        merge.print(capture.define(&table("S.OTHER", "V")).define(&after)).stops(&[cause]);
    }
}
