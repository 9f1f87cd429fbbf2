//! DDL in the redo.

use crate::support::{Capture, Job, Table};

fn table(name: &str, columns: &str) -> Table {
    Table::new(name, "ID", &format!("ID NUMBER(9); {columns}"))
}

#[test]
fn rows_without_column_names_are_read_with_the_layout_of_their_time() {
    let (old, new) = (table("S.T", "A NUMBER(9); B VARCHAR2(9)"), table("S.T", "B VARCHAR2(9)"));
    let raw = |values: &str, names: &str| {
        old.redo(1, &format!("insert into \"S\".\"T\"({names}) values ({values});"))
            .with("STATUS", 2)
    };
    let mut capture = Capture::of(&[&old]);
    capture.commit([raw("HEXTORAW('c102'),NULL,HEXTORAW('61')", r#""COL 1","COL 2","COL 3""#)]);
    capture.commit([old.redo(5, "alter table t drop column a;")]);
    let later = raw("HEXTORAW('c103'),HEXTORAW('62')", r#""COL 1","COL 2""#);
    Job::new("")
        .print(capture.clone().commit([later.clone()]))
        .stops(&["S.T", "a column was dropped"]);
    Job::new("")
        .print(capture.define(&new).commit([later]))
        .prints(&[r#"+I T  ID=1  A=null  B="a""#, r#"+I T  ID=2  B="b""#]);
}

#[test]
fn partition_ddl_stops_the_run_and_other_tables_ddl_does_not() {
    let (own, other) = (table("S.T", "A NUMBER(9)"), table("S.OTHER", "A NUMBER(9)"));
    let mut capture = Capture::of(&[&own]);
    capture
        .commit([other.redo(5, "alter table other drop partition p1")])
        .commit([own.insert("1|1")]);
    Job::new("").print(&capture).prints(&["+I T  ID=1  A=1"]);
    capture.commit([own.redo(5, "alter table t drop partition p1 /* hunter2 */")]);
    assert!(
        !Job::new("")
            .print(&capture)
            .stops(&["S.T at SCN 8", "partition"])
            .stderr
            .contains("hunter2")
    );
}

#[test]
fn a_table_that_is_dropped_and_created_again_is_emptied() {
    let old = table("S.T", "A NUMBER(9)");
    let mut new = old.clone();
    new.definition["OBJECT_ID"] = 99.into();
    let mut capture = Capture::of(&[&old]);
    capture.commit([old.insert("1|1")]).commit([old.redo(5, "drop table t AS \"BIN$x==$0\" ;")]);
    capture.define(&new).commit([new.insert("2|2")]);
    Job::new("").print(&capture).prints(&["+I T  ID=1  A=1", "-T T", "+I T  ID=2  A=2"]);
}
