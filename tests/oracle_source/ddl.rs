//! Tests how the Oracle source follows DDL in the redo.

use oracle_double::Flavor;

use crate::support::{Capture, Job, Mysql, Oracle, OracleTable, PRINT, transform};

fn table(name: &str, columns: &str) -> OracleTable {
    OracleTable::new(name, "ID", &format!("ID NUMBER(9); {columns}"))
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
    let (captured, other) = (table("S.T", "A NUMBER(9)"), table("S.OTHER", "A NUMBER(9)"));
    let mut capture = Capture::of(&[&captured]);
    capture
        .commit([other.redo(5, "alter table other drop partition p1")])
        .commit([captured.insert("1|1")]);
    Job::new("").print(&capture).prints(&["+I T  ID=1  A=1"]);
    capture.commit([captured.redo(5, "alter table t drop partition p1 /* hunter2 */")]);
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

#[test]
fn a_replay_does_not_take_a_new_columns_default_for_null() {
    let (old, new) = (table("S.T", "A NUMBER(9)"), table("S.T", "A NUMBER(9); B NUMBER(9)"));
    let mut capture = Capture::of(&[&old]);
    capture.commit([old.redo(5, "alter table t add b number(9) default 7")]).define(&new);
    Job::new("")
        .print(capture.commit([new.update("1|1|NULL", "1|2|NULL")]))
        .prints(&["-U T  ID=1  A=1", "+U T  ID=1  A=2"]);
}

/// A live table T with the row `1|a`, and a job that has copied it.
fn copied(columns: &str, rest: &str) -> (Oracle, Job) {
    let oracle = Oracle::double(Flavor::NonCdb, 1);
    oracle.create("T", columns);
    oracle.run("INSERT INTO T VALUES (1, 'a')");
    let job = oracle.job(&["t"], rest);
    job.once().succeeds();
    (oracle, job)
}

const KEYED: &str = "ID NUMBER(9) PRIMARY KEY, V VARCHAR2(2)";
const KEYLESS: &str = "ID NUMBER(9), V VARCHAR2(2)";

#[test]
fn a_live_table_is_copied_again_where_ddl_changes_its_values_or_key() {
    for (columns, ddl, rows) in [
        (KEYED, "ADD (N NUMBER(9) DEFAULT 7)", &[r#"+I T  ID=1  V="a"  N=7"#][..]),
        (KEYLESS, "ADD (N NUMBER(9) DEFAULT 7)", &["-T T", r#"+I T  ID=1  V="a"  N=7"#]),
        (KEYED, "DROP COLUMN V; ALTER TABLE T ADD (V DATE)", &["-T T", "+I T  ID=1  V=null"]),
        (KEYLESS, "ADD PRIMARY KEY (ID)", &["-T T", r#"+I T  ID=1  V="a""#]),
        (KEYED, "DROP PRIMARY KEY", &["-T T", r#"+I T  ID=1  V="a""#]),
        (KEYED, "MODIFY (V CHAR(2))", &["-T T", r#"+I T  ID=1  V="a ""#]),
        (KEYED, "ENABLE CONSTRAINT OTHER", &[]),
        (KEYED, "DROP PARTITION P", &["-T T"]),
        (KEYED, "MODIFY (V VARCHAR2(9)); ALTER TABLE T RENAME COLUMN ID TO K", &[]),
    ] {
        let (oracle, job) = copied(columns, PRINT);
        oracle.run(&format!("ALTER TABLE T {ddl}"));
        job.once().prints(rows);
    }
}

#[test]
fn changes_whose_columns_cannot_be_placed_are_replaced_by_a_copy() {
    let (oracle, job) = copied(KEYED, PRINT);
    oracle.create("U", "ID NUMBER(9)");
    job.edit("shop.t", "shop.*");
    job.once().prints(&[]);
    oracle.run("ALTER TABLE T ADD (N NUMBER(9) DEFAULT 7)");
    oracle.run("INSERT INTO U VALUES (1); INSERT INTO T VALUES (2, 'b', 8)");
    oracle.run("ALTER TABLE T DROP COLUMN V");
    job.once().prints(&["-T T", "+I U  ID=1", "+I T  ID=1  N=7", "+I T  ID=2  N=8"]);
}

#[test]
fn a_key_that_was_off_for_a_time_loses_no_row() {
    let mysql = Mysql::new();
    let (oracle, job) = copied(KEYED, &mysql.sink(""));
    let by_name = format!("ENABLE CONSTRAINT {}", oracle.database().key_constraint("T"));
    for enforce in ["ADD PRIMARY KEY (ID)", &by_name] {
        oracle.run("ALTER TABLE T DISABLE PRIMARY KEY; INSERT INTO T VALUES (1, 'b')");
        oracle.run("DELETE FROM T WHERE V = 'b'");
        oracle.run(&format!("ALTER TABLE T {enforce}"));
        job.once().succeeds();
        assert_eq!(mysql.rows("SELECT * FROM T"), ["1|a"], "{enforce}");
    }
}

#[test]
fn the_truncate_has_the_old_key_and_no_shape_asks_the_sinks_to_stop() {
    let (oracle, job) = copied(KEYLESS, "[[sink]]\ntype = \"print\"\n");
    oracle.run("ALTER TABLE T ADD PRIMARY KEY (ID)");
    let printed = job.once().succeeds().stdout;
    let events =
        printed.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let gists = events
        .map(|event| format!("{} {} {}", event["op"], event["key"], event["source"]["snapshot"]));
    assert_eq!(
        gists.collect::<Vec<_>>(),
        [r#""s" [] null"#, r#""t" [] "true""#, r#""s" ["ID"] null"#, r#""r" ["ID"] "true""#]
    );
}

#[test]
fn a_join_and_its_target_follow_a_default_and_a_name_that_is_used_again() {
    let (oracle, mysql) = (Oracle::double(Flavor::NonCdb, 1), Mysql::new());
    oracle.create("T", KEYED);
    oracle.create("U", "ID NUMBER(9) PRIMARY KEY, NAME VARCHAR2(9)");
    oracle.run("INSERT INTO T VALUES (1, 'a'); INSERT INTO U VALUES (1, 'one')");
    let join = r#"table = "t", with = "u", on = { ID = "ID" }, columns = { NAME = "NAME" }"#;
    let job = oracle.job(&["*"], &(transform("enrich", join) + &mysql.sink("")));
    job.once().succeeds();
    for (ddl, row) in [
        ("ADD (W VARCHAR2(2) DEFAULT 'w')", "a|w|one"),
        ("RENAME COLUMN V TO X; ALTER TABLE T ADD (V VARCHAR2(2))", "NULL|w|one"),
        ("DROP COLUMN W; ALTER TABLE T RENAME COLUMN X TO W", "NULL|a|one"),
    ] {
        oracle.run(&format!("ALTER TABLE T {ddl}"));
        job.once().succeeds();
        assert_eq!(mysql.rows("SELECT V, W, NAME FROM T"), [row], "{ddl}");
    }
}

#[test]
fn rows_that_ddl_on_a_parent_removes_leave_the_targets() {
    let oracle = Oracle::double(Flavor::NonCdb, 1);
    for parent in ["P", "Q", "OTHER"] {
        oracle.create(parent, "ID NUMBER(9) PRIMARY KEY");
    }
    oracle.create("MIDDLE", "ID NUMBER(9) PRIMARY KEY REFERENCES P ON DELETE CASCADE");
    oracle.create("T1", "ID NUMBER(9) PRIMARY KEY REFERENCES MIDDLE ON DELETE CASCADE");
    oracle.run(
        "CREATE TABLE T2 (ID NUMBER(9) REFERENCES Q ON DELETE CASCADE) PARTITION BY REFERENCE",
    );
    oracle.run("ALTER TABLE T2 ADD SUPPLEMENTAL LOG DATA (ALL) COLUMNS");
    oracle.run("INSERT INTO T1 VALUES (1); INSERT INTO T2 VALUES (2)");
    let job = oracle.job(&["t*"], PRINT);
    job.once().succeeds();
    oracle.run("TRUNCATE TABLE OTHER CASCADE; ALTER TABLE OTHER DROP PARTITION A");
    job.once().prints(&[]);
    oracle.run("TRUNCATE TABLE P CASCADE; INSERT INTO T1 VALUES (3)");
    job.once().prints(&["-T T1", "+I T1  ID=3"]);
    oracle.run("ALTER TABLE Q DROP PARTITION A");
    job.once().prints(&["-T T2"]);
}

#[test]
fn nologging_stops_the_run_while_it_lasts_and_has_the_table_copied_after() {
    let (oracle, job) = copied(KEYED, PRINT);
    oracle.database().settings.insert("FORCE_LOGGING", "STANDBY NOLOGGING FOR LOAD PERFORMANCE");
    let mut run = job.spawn(&[]);
    run.until_logged("starts from");
    oracle.run("ALTER TABLE T NOLOGGING");
    run.exit().stops(&["SHOP.T at SCN", "NOLOGGING"]);
    job.once().stops(&["ALTER TABLE \"SHOP\".\"T\" LOGGING;"]);
    oracle.run("ALTER TABLE T LOGGING");
    job.once().prints(&["-T T", r#"+I T  ID=1  V="a""#]);
}
