//! Tests the live source on any Oracle: the double, or the server in `CDC_TEST_ORACLE`.

use crate::support::{Job, Oracle, PRINT, transform};

/// The table T with the row `1|a`, and a job that has copied it.
fn copied() -> (Oracle, Job) {
    let oracle = Oracle::any();
    oracle.create("T", "ID NUMBER(9) PRIMARY KEY, V VARCHAR2(20)");
    oracle.run("INSERT INTO T VALUES (1, 'a')");
    let job = oracle.job(&["t*"], PRINT);
    job.once().prints(&[r#"+I T  ID=1  V="a""#]);
    (oracle, job)
}

#[test]
fn changes_follow_the_snapshot_in_commit_order_less_what_was_undone() {
    let (oracle, job) = copied();
    oracle.on(1, "INSERT INTO T VALUES (2, 'slow')");
    oracle.on(2, "INSERT INTO T VALUES (3, 'never'); ROLLBACK");
    oracle.run("UPDATE T SET V = 'it''s' WHERE ID = 1; SAVEPOINT S; DELETE FROM T WHERE ID = 1; ROLLBACK TO S");
    job.once().prints(&[r#"-U T  ID=1  V="a""#, r#"+U T  ID=1  V="it's""#]);
    oracle.on(1, "COMMIT");
    oracle.run("TRUNCATE TABLE T");
    job.once().prints(&[r#"+I T  ID=2  V="slow""#, "-T T"]);
    job.once().prints(&[]);
}

#[test]
fn a_transaction_that_is_open_during_the_snapshot_comes_whole_and_once() {
    let oracle = Oracle::any();
    oracle.create("VISITS", "PAGE VARCHAR2(9)");
    oracle.on(1, "INSERT INTO VISITS VALUES ('early')");
    oracle.run("INSERT INTO VISITS VALUES ('twin'); INSERT INTO VISITS VALUES ('twin')");
    let job = oracle.job(&["visits"], PRINT);
    job.once().prints(&[r#"+I VISITS  PAGE="twin""#; 2]);
    oracle.on(1, "INSERT INTO VISITS VALUES ('late'); COMMIT");
    job.once().prints(&[r#"+I VISITS  PAGE="early""#, r#"+I VISITS  PAGE="late""#]);
}

#[test]
fn a_row_has_the_same_json_from_the_snapshot_as_from_the_log() {
    let columns = [
        ("NUMBER", "-0.05", "-0.05"),
        (
            "NUMBER(38)",
            "12345678901234567890123456789012345678",
            "12345678901234567890123456789012345678",
        ),
        ("NUMBER(9,2)", "1200", "1200"),
        ("BINARY_FLOAT", "TO_BINARY_FLOAT('1.50000005E+010')", "15000000000"),
        ("BINARY_DOUBLE", "TO_BINARY_DOUBLE('-Inf')", r#""-Infinity""#),
        ("VARCHAR2(20)", r"'it''s\北京'", r#""it's\\北京""#),
        ("CHAR(3)", "'a'", r#""a  ""#),
        ("NVARCHAR2(9)", "'é😀'", r#""é😀""#),
        ("RAW(4)", "HEXTORAW('00ff')", r#""AP8=""#),
        ("DATE", "TO_DATE('-0044-03-15 14:05:00')", r#""-0044-03-15T14:05:00""#),
        (
            "TIMESTAMP(9)",
            "TO_TIMESTAMP(' 2024-03-09 14:05:00.000000010')",
            r#""2024-03-09T14:05:00.00000001""#,
        ),
        (
            "TIMESTAMP(3) WITH TIME ZONE",
            "TO_TIMESTAMP_TZ(' 2024-03-09 14:05:00.500000000 +08:00')",
            r#""2024-03-09T14:05:00.5+08:00""#,
        ),
        (
            "TIMESTAMP(0) WITH LOCAL TIME ZONE",
            "TO_TIMESTAMP_TZ(' 2024-03-09 14:05:00.000000000 +00:00')",
            r#""2024-03-09T14:05:00Z""#,
        ),
        ("INTERVAL YEAR(2) TO MONTH", "TO_YMINTERVAL('+01-02')", r#""P1Y2M""#),
        ("INTERVAL DAY(2) TO SECOND(2)", "TO_DSINTERVAL('-01 02:03:04.50')", r#""-P1DT2H3M4.5S""#),
        ("CLOB", "'text'", r#""text""#),
        ("CLOB", "EMPTY_CLOB()", r#""""#),
        ("BLOB", "HEXTORAW('01')", r#""AQ==""#),
    ];
    let list = |show: &dyn Fn(usize) -> String| String::from_iter((0..columns.len()).map(show));
    let oracle = Oracle::any();
    oracle.create(
        "T",
        &format!("ID NUMBER(9) PRIMARY KEY{}", list(&|at| format!(", C{at} {}", columns[at].0))),
    );
    let job = oracle.job(&["t"], PRINT);
    for id in [1, 3] {
        oracle.run(&format!(
            "INSERT INTO T VALUES ({id}{})",
            list(&|at| format!(", {}", columns[at].1))
        ));
        oracle.run(&format!("INSERT INTO T VALUES ({}{})", id + 1, list(&|_| ", NULL".into())));
        job.once().prints(&[
            &format!("+I T  ID={id}{}", list(&|at| format!("  C{at}={}", columns[at].2))),
            &format!("+I T  ID={}{}", id + 1, list(&|at| format!("  C{at}=null"))),
        ]);
    }
}

#[test]
fn chunks_follow_a_key_of_any_type_and_names_stay_names() {
    let oracle = Oracle::any();
    oracle.create(
        "\"it's :b1\"",
        "\"a b\" VARCHAR2(9), N NUMBER, D DATE, R RAW(2), U NVARCHAR2(2), PRIMARY KEY (\"a b\", N, D, R, U)",
    );
    for bits in (0..32).rev() {
        let pick = |bit: u32, values: [&'static str; 2]| values[bits >> bit & 1];
        let (text, number, day) =
            (pick(4, ["B''", "a"]), pick(3, ["9.5", "10"]), pick(2, ["01", "02"]));
        oracle.run(&format!(
            "INSERT INTO \"it's :b1\" VALUES ('{text}', {number}, TO_DATE(' 2024-03-{day} 00:00:00'), HEXTORAW('{}'), '{}')",
            pick(1, ["0a", "ff"]),
            pick(0, ["z", "é"])
        ));
    }
    let whole = oracle.job(&["*"], PRINT).once().succeeds().stdout;
    assert_eq!(whole.lines().collect::<std::collections::BTreeSet<_>>().len(), 32);
    assert_eq!(
        oracle.job(&["*"], &format!("chunk_rows = 3\n{PRINT}")).once().succeeds().stdout,
        whole
    );
}

#[test]
fn a_start_without_a_snapshot_still_lets_a_join_find_its_rows() {
    let oracle = Oracle::any();
    oracle.create("PRODUCTS", "ID NUMBER(9) PRIMARY KEY, NAME VARCHAR2(9)");
    oracle.create("ORDERS", "ID NUMBER(9) PRIMARY KEY, PRODUCT NUMBER(9)");
    oracle.run("INSERT INTO PRODUCTS VALUES (7, 'kettle'); INSERT INTO ORDERS VALUES (1, 7)");
    let scn = oracle.scn();
    oracle.run("INSERT INTO ORDERS VALUES (2, 7)");
    let join = r#"table = "orders", with = "products", on = { PRODUCT = "ID" }, columns = { NAME = "NAME" }"#;
    let job =
        oracle.job(&["*"], &format!("start = \"latest\"\n{}{PRINT}", transform("enrich", join)));
    job.once().prints(&[]);
    oracle.run("INSERT INTO ORDERS VALUES (3, 7)");
    job.once().prints(&[r#"+I ORDERS  ID=3  PRODUCT=7  NAME="kettle""#]);
    let job = oracle.job(&["*"], &format!("start = {{ scn = {scn} }}\n{PRINT}"));
    job.once().prints(&["+I ORDERS  ID=2  PRODUCT=7", "+I ORDERS  ID=3  PRODUCT=7"]);
}

#[test]
fn a_table_added_to_the_list_is_copied_while_the_others_carry_on() {
    let (oracle, job) = copied();
    oracle.create("U", "ID NUMBER(9) PRIMARY KEY");
    oracle.on(1, "INSERT INTO U VALUES (6)");
    oracle.run("INSERT INTO U VALUES (5)");
    job.once().prints(&[]);
    oracle.run("INSERT INTO T VALUES (2, 'b')");
    job.edit(".t*\"", ".*\"");
    job.once().prints(&["+I U  ID=5", r#"+I T  ID=2  V="b""#]);
    oracle.on(1, "COMMIT");
    job.once().prints(&["+I U  ID=6"]);

    // A table that comes back has missed changes, so its targets are emptied first.
    job.edit(".*\"", ".t*\"");
    oracle.run("DELETE FROM U WHERE ID = 5");
    job.once().prints(&[]);
    job.edit(".t*\"", ".*\"");
    job.once().prints(&["-T U", "+I U  ID=6"]);
}

#[test]
fn a_running_pipeline_follows_ddl_and_picks_up_new_tables() {
    let (oracle, job) = copied();
    let mut run = job.spawn(&[]);
    run.until_logged("starts from");
    oracle.run("CREATE TABLE OTHER (A NUMBER); ALTER TABLE OTHER ADD (B DATE); DROP TABLE OTHER");
    oracle.run("ALTER TABLE T ADD (N NUMBER(3)); INSERT INTO T VALUES (2, 'b', 7)");
    run.until_printed(r#"+I T  ID=2  V="b"  N=7"#);
    oracle.create("T2", "ID NUMBER(9) PRIMARY KEY");
    oracle.run("INSERT INTO T2 VALUES (1)");
    run.until_printed("+I T2  ID=1");
    oracle.run("DROP TABLE T2");
    oracle.create("T2", "ID NUMBER(9) PRIMARY KEY");
    oracle.run("INSERT INTO T2 VALUES (2)");
    run.until_printed("-T T2\n+I T2  ID=2");
    run.stop().succeeds();
}

#[test]
fn rows_between_several_ddl_statements_get_the_columns_of_their_time() {
    let (oracle, job) = copied();
    oracle.run("INSERT INTO T VALUES (2, 'b')");
    oracle.run(
        "ALTER TABLE T ADD (W NUMBER(5,1), X DATE); INSERT INTO T VALUES (3, 'c', -1.5, NULL)",
    );
    oracle.run(
        "ALTER TABLE T DROP COLUMN V; INSERT INTO T VALUES (4, 2, TO_DATE(' 2024-03-09 14:05:00'))",
    );
    oracle.run("ALTER TABLE T SET UNUSED (X); ALTER TABLE T RENAME COLUMN W TO Y; INSERT INTO T VALUES (5, 3)");
    oracle.run("ALTER TABLE T RENAME TO TT; INSERT INTO TT VALUES (6, 4)");
    job.once().prints(&[
        r#"+I T  ID=2  V="b""#,
        r#"+I T  ID=3  V="c"  W=-1.5  X=null"#,
        r#"+I T  ID=4  W=2  X="2024-03-09T14:05:00""#,
        "+I T  ID=5  Y=3",
        "+I TT  ID=6  Y=4",
    ]);
    oracle.run("INSERT INTO TT VALUES (7, 5)");
    oracle.run("DROP TABLE TT");
    job.once().prints(&["+I TT  ID=7  Y=5"]);
}

#[test]
fn a_column_that_came_and_went_later_does_not_shift_the_earlier_ones() {
    let (oracle, job) = copied();
    oracle.run(
        "ALTER TABLE T DROP COLUMN V; ALTER TABLE T ADD (W NUMBER(3)); INSERT INTO T VALUES (2, 7)",
    );
    oracle.run("ALTER TABLE T SET UNUSED (W)");
    job.once().prints(&["+I T  ID=2  W=7"]);
    oracle.run("ALTER TABLE T ADD (X NUMBER(3)); ALTER TABLE T SET UNUSED (X)");
    oracle.run("ALTER TABLE T ADD (Y NUMBER(3)); INSERT INTO T VALUES (3, 8)");
    oracle.run("ALTER TABLE T DROP COLUMN Y");
    job.once().prints(&["+I T  ID=3  Y=8"]);
}

#[test]
fn a_lob_is_read_again_where_the_redo_lacks_it_and_it_is_needed() {
    let oracle = Oracle::any();
    oracle.create("DOCS", "ID NUMBER(9) PRIMARY KEY, N NUMBER(9), BODY CLOB");
    oracle.run("INSERT INTO DOCS VALUES (1, 1, 'text')");
    let plain = oracle.job(&["docs"], PRINT);
    let filtered = oracle.job(&["docs"], &(transform("filter", "where = \"N > 0\"") + PRINT));
    let new_images = |job: &Job| -> Vec<String> {
        job.once()
            .succeeds()
            .stdout
            .lines()
            .filter(|line| line.starts_with('+'))
            .map(str::to_owned)
            .collect()
    };
    assert_eq!(new_images(&plain), new_images(&filtered));
    oracle.run("UPDATE DOCS SET N = 2");
    oracle.run("UPDATE DOCS SET BODY = BODY || ', and more'");
    oracle.run("UPDATE DOCS SET ID = 2");
    let later = [
        r#"+U DOCS  ID=1  N=2  BODY="text, and more""#,
        r#"+U DOCS  ID=2  N=2  BODY="text, and more""#,
    ];
    assert_eq!(new_images(&plain), [&["+U DOCS  ID=1  N=2"], &later[..]].concat());
    assert_eq!(
        new_images(&filtered),
        [&[r#"+U DOCS  ID=1  N=2  BODY="text""#], &later[..]].concat()
    );
    oracle.run("UPDATE DOCS SET BODY = 'from before the DDL'");
    oracle.run("ALTER TABLE DOCS ADD (M NUMBER(9))");
    assert_eq!(new_images(&plain), [r#"+U DOCS  ID=2  N=2  BODY="from before the DDL""#]);
}
