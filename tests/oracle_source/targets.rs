//! Tests that MySQL and OpenSearch follow an Oracle table whose key or types change.

use oracle_double::Flavor;
use serde_json::{Value, json};

use crate::support::{Job, Mysql, OpenSearch, Oracle};

struct TwoSinkPipeline {
    oracle: Oracle,
    mysql: Mysql,
    search: OpenSearch,
    job: Job,
}

const FIRST: &str = "ID NUMBER(9) PRIMARY KEY, V NUMBER(9)";
const SECOND: &str = "ID VARCHAR2(9), V VARCHAR2(9) PRIMARY KEY";

impl TwoSinkPipeline {
    /// A pipeline that has copied the table T with the row `1|7`.
    fn copied(columns: &str, tables: &[&str]) -> Self {
        let (oracle, mysql, search) =
            (Oracle::double(Flavor::NonCdb, 1), Mysql::new(), OpenSearch::new());
        oracle.create("T", columns);
        oracle.run("INSERT INTO T VALUES (1, 7)");
        let job = oracle.job(tables, &(mysql.sink("") + &search.sink("")));
        job.once().succeeds();
        Self { oracle, mysql, search, job }
    }

    fn create_second(&self, name: &str) {
        self.oracle.create(name, SECOND);
        self.oracle.run(&format!("INSERT INTO {name} VALUES ('a', '007')"));
    }

    #[track_caller]
    fn assert_holds(&self, row: &str, (id, document): (&str, &str)) {
        self.job.once().succeeds();
        assert_eq!(self.mysql.rows("SELECT ID, V FROM T"), [row]);
        assert_eq!(self.search.documents("t"), [(id.into(), document.into())].into());
        self.job.call("verify", &[]).succeeds();
    }

    #[track_caller]
    fn assert_holds_second(&self) {
        self.assert_holds("a|007", ("007", r#"{"ID":"a","V":"007"}"#));
        self.oracle.run("UPDATE T SET ID = 'b'");
        self.assert_holds("b|007", ("007", r#"{"ID":"b","V":"007"}"#));
    }

    fn frozen_tables(&self) -> Value {
        let status = self.job.call("status", &["--json"]).stdout;
        serde_json::from_str::<Value>(&status).unwrap()["frozen_tables"].take()
    }
}

#[test]
fn a_new_primary_key_is_followed() {
    let pipeline = TwoSinkPipeline::copied(FIRST, &["t"]);
    pipeline.oracle.run("ALTER TABLE T DROP PRIMARY KEY; ALTER TABLE T ADD PRIMARY KEY (V)");
    pipeline.assert_holds("1|7", ("7", r#"{"ID":1,"V":7}"#));
    pipeline.oracle.run("UPDATE T SET ID = 2");
    pipeline.assert_holds("2|7", ("7", r#"{"ID":2,"V":7}"#));
}

#[test]
fn a_name_that_a_renamed_table_has_left_gets_targets_of_its_own() {
    let pipeline = TwoSinkPipeline::copied(FIRST, &["*"]);
    pipeline.oracle.run("ALTER TABLE T RENAME TO OLD");
    pipeline.job.once().succeeds();
    pipeline.create_second("T");
    pipeline.job.once().stops(&["it has the documents of SHOP.OLD", "Delete the index"]);
    assert_eq!(pipeline.search.sources("old").len(), 1);
    pipeline.search.call("DELETE", "t", "");
    pipeline.job.call("resync", &[]).succeeds();
    pipeline.assert_holds_second();
    assert_eq!(pipeline.mysql.rows("SELECT * FROM OLD"), ["1|7"]);

    let mysql = Mysql::new();
    let job = pipeline.oracle.job(&["*"], &mysql.sink(""));
    for statement in
        ["UPDATE T SET ID = 'b'", "ALTER TABLE T RENAME TO NEW", "ALTER TABLE NEW RENAME TO T"]
    {
        pipeline.oracle.run(statement);
        job.once().succeeds();
    }
    assert_eq!(mysql.rows("SELECT * FROM T"), ["b|007"]);
}

#[test]
fn a_first_primary_key_is_followed() {
    let (oracle, mysql) = (Oracle::double(Flavor::NonCdb, 1), Mysql::new());
    oracle.create("T", "ID NUMBER(9), V NUMBER(9)");
    oracle.run("INSERT INTO T VALUES (1, 7)");
    let job = oracle.job(&["t"], &mysql.sink(""));
    job.once().succeeds();
    oracle.run("ALTER TABLE T ADD PRIMARY KEY (ID); UPDATE T SET V = 8");
    job.once().succeeds();
    oracle.run("UPDATE T SET V = V + 1");
    job.once().succeeds();
    assert_eq!(mysql.rows("SELECT * FROM T"), ["1|9"]);
    assert!(mysql.try_run("INSERT INTO T VALUES (1, 0)").is_err());
}

#[test]
fn a_retyped_column_is_followed() {
    let pipeline = TwoSinkPipeline::copied(FIRST, &["t"]);
    // Oracle gives another kind of type only to an empty column.
    pipeline.oracle.run("UPDATE T SET V = NULL");
    pipeline.oracle.run("ALTER TABLE T MODIFY (V VARCHAR2(9)); UPDATE T SET V = '007'");
    pipeline.assert_holds("1|007", ("1", r#"{"ID":1,"V":"007"}"#));
}

#[test]
fn a_table_is_dropped_and_created_with_other_types_and_another_key() {
    let pipeline = TwoSinkPipeline::copied(FIRST, &["t"]);
    pipeline.oracle.run("DROP TABLE T");
    pipeline.create_second("T");
    pipeline.assert_holds_second();
}

#[test]
fn a_dropped_table_is_frozen_until_a_later_run_finds_it_again() {
    let pipeline = TwoSinkPipeline::copied(FIRST, &["t"]);
    pipeline.oracle.run("DROP TABLE T");
    pipeline.job.once().succeeds();
    assert_eq!(pipeline.mysql.rows("SELECT * FROM T"), ["1|7"]);
    assert_eq!(pipeline.frozen_tables(), json!(["SHOP.T"]));
    pipeline.create_second("T");
    pipeline.assert_holds_second();
    assert!(pipeline.frozen_tables().as_array().is_none_or(Vec::is_empty));
}

#[test]
fn a_table_is_replaced_while_it_is_left_out() {
    let pipeline = TwoSinkPipeline::copied(FIRST, &["t"]);
    pipeline.oracle.create("U", FIRST);
    pipeline.job.edit("shop.t", "shop.u");
    pipeline.job.once().succeeds();
    pipeline.oracle.run("DROP TABLE T");
    pipeline.create_second("T");
    pipeline.job.edit("shop.u", "shop.t");
    pipeline.assert_holds_second();
}

#[test]
fn a_captured_table_takes_the_name_of_a_dropped_one() {
    let pipeline = TwoSinkPipeline::copied(FIRST, &["*"]);
    pipeline.create_second("FRESH");
    pipeline.job.once().succeeds();
    pipeline.oracle.run("DROP TABLE T; ALTER TABLE FRESH RENAME TO T");
    pipeline.assert_holds_second();
}

#[test]
fn a_new_table_takes_the_name_of_a_renamed_one() {
    for tables in ["t", "*"] {
        let pipeline = TwoSinkPipeline::copied(FIRST, &[tables]);
        pipeline.oracle.run("ALTER TABLE T RENAME TO OLD");
        pipeline.create_second("T");
        pipeline.assert_holds_second();
    }
}

#[test]
fn two_tables_trade_names() {
    let pipeline = TwoSinkPipeline::copied(FIRST, &["*"]);
    pipeline.create_second("FRESH");
    pipeline.job.once().succeeds();
    pipeline.oracle.run("ALTER TABLE T RENAME TO OLD; ALTER TABLE FRESH RENAME TO T");
    pipeline.oracle.run("UPDATE OLD SET V = 8; COMMIT; ALTER TABLE OLD RENAME TO FRESH");
    pipeline.assert_holds_second();
    assert_eq!(pipeline.mysql.rows("SELECT ID, V FROM FRESH"), ["1|8"]);
    assert_eq!(pipeline.search.sources("fresh"), [r#"{"ID":1,"V":8}"#]);
}

#[test]
fn targets_follow_a_plain_rename_and_leave_nothing_frozen() {
    let pipeline = TwoSinkPipeline::copied(FIRST, &["*"]);
    pipeline.oracle.run("ALTER TABLE T RENAME TO OLD; UPDATE OLD SET V = 8");
    pipeline.job.once().succeeds();
    assert_eq!(pipeline.mysql.rows("SHOW TABLES LIKE 'T'"), [""; 0]);
    assert_eq!(pipeline.mysql.rows("SELECT * FROM OLD"), ["1|8"]);
    assert!(pipeline.frozen_tables().as_array().is_none_or(Vec::is_empty));
}
