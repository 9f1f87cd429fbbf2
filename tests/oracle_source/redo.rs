//! Tests kinds of redo that `tests/oracle-cases` does not cover.

use crate::support::{Capture, Job, OracleTable, Outcome, Redo};

fn docs() -> OracleTable {
    OracleTable::new("S.DOCS", "ID", "ID NUMBER(9); N NUMBER(9); BODY CLOB")
}

fn decode(table: &OracleTable, rows: impl IntoIterator<Item = Redo>) -> Outcome {
    Job::new("").print(Capture::of(&[table]).commit(rows))
}

/// A LOB block in the form of Oracle 23, which contains its `select`.
fn lob_call(table: &OracleTable, row: &str, call: &str) -> Redo {
    let (name, condition) = (table.quoted(), table.condition(row));
    let select = format!("select \"BODY\" into loc_c from {name} where {condition} for update;");
    table.redo(10, &format!("DECLARE loc_c CLOB; buf_c VARCHAR2(6174); BEGIN {select} {call} END;"))
}

fn write(offset: usize, text: &str) -> String {
    format!("buf_c := '{text}'; dbms_lob.write(loc_c, {}, {offset}, buf_c);", text.chars().count())
}

#[test]
fn lob_writes_count_code_points_and_may_overlap_or_leave_holes() {
    let docs = docs();
    let calls =
        [write(1, "😀bcd"), write(2, "X"), write(7, "g"), "dbms_lob.erase(loc_c, 1, 4);".into()];
    let calls = calls.map(|call| lob_call(&docs, "1|1|_", &call));
    decode(&docs, [docs.insert("1|1|EMPTY_CLOB()")].into_iter().chain(calls))
        .prints(&[r#"+I DOCS  ID=1  N=1  BODY="😀Xc   g""#]);
}

#[test]
fn a_lob_that_is_known_only_in_part_stops_the_run() {
    let docs = docs();
    decode(&docs, [lob_call(&docs, "1|1|_", &write(5, "tail"))]).stops(&[
        "S.DOCS at SCN 2",
        "LOB BODY",
        "cdc-run resync",
    ]);
    decode(&docs, [docs.redo(10, &write(1, "orphan"))]).stops(&["S.DOCS", "which row"]);
}

#[test]
fn writes_that_come_before_their_insert_find_it_and_are_undone_with_it() {
    let docs = docs();
    let early = |id: u32| {
        [
            docs.redo(10, &write(1, &format!("text {id}"))),
            docs.insert(&format!("{id}|1|EMPTY_CLOB()")),
        ]
    };
    let undo = docs.delete("1|_|_").at(1).undoing();
    decode(&docs, early(1).into_iter().chain([undo]).chain(early(2)))
        .prints(&[r#"+I DOCS  ID=2  N=1  BODY="text 2""#]);
}

#[test]
fn an_undo_among_consecutive_lob_calls_is_not_guessed() {
    let docs = docs();
    let rows = [
        docs.insert("1|1|EMPTY_CLOB()"),
        docs.update("1|1|_", "1|1|abc").at(1),
        lob_call(&docs, "1|1|_", &write(4, "d")),
        lob_call(&docs, "1|1|_", &write(5, "e")),
        docs.update("1|1|_", "1|1|abcd").at(1).undoing(),
    ];
    decode(&docs, rows).stops(&["S.DOCS", "rolled back"]);
}

#[test]
fn an_undo_that_finds_no_change_stops_its_commit() {
    let docs = docs();
    decode(&docs, [docs.insert("1|1|NULL").at(1), docs.delete("2|1|_").at(2).undoing()])
        .stops(&["S.DOCS", "rolled back"]);
}

#[test]
fn xml_and_long_strings_are_joined_before_they_are_decoded() {
    let table = OracleTable::new("S.T", "ID", "ID NUMBER(9); X XMLTYPE; L VARCHAR2(32767)");
    let rows = [
        table.insert("1|_|NULL"),
        table.redo(68, r#"XML DOC BEGIN:  select "X" from "S"."T" where "ID" = '1'"#),
        table.redo(70, "XML_REDO := HEXTORAW('3c613ec3'):4"),
        table.redo(70, "XML_REDO := HEXTORAW('a93c2f613e):5"),
        table.redo(71, "XML DOC END"),
        table.redo(
            91,
            r#"DECLARE Stmt CLOB; BEGIN Stmt := 'update "S"."T" set "L" = :L where "ID" = ''1''';"#,
        ),
        table.redo(92, "TempLob := 'it''s ';"),
        table.redo(92, "TempLob := 'long';"),
        table.redo(93, "END;"),
    ];
    decode(&table, rows).prints(&[r#"+I T  ID=1  X="<a>é</a>"  L="it's long""#]);
}

#[test]
fn a_key_is_given_up_before_it_is_taken() {
    let table = OracleTable::new("S.T", "ID", "ID NUMBER(9); V VARCHAR2(9)");
    decode(&table, [table.update("10|a", "11|a").at(1), table.update("11|b", "12|b").at(2)])
        .prints(&[
            r#"-U T  ID=11  V="b""#,
            r#"+U T  ID=12  V="b""#,
            r#"-U T  ID=10  V="a""#,
            r#"+U T  ID=11  V="a""#,
        ]);
    decode(&table, [table.update("1|a", "2|a").at(1), table.update("2|b", "1|b").at(2)]).prints(&[
        r#"-D T  ID=1  V="a""#,
        r#"-U T  ID=2  V="b""#,
        r#"+U T  ID=1  V="b""#,
        r#"+I T  ID=2  V="a""#,
    ]);
}

#[test]
fn a_lob_write_finds_its_row_after_keys_have_moved_up() {
    let docs = docs();
    let rows = [
        docs.insert("1|1|one").at(1),
        docs.insert("2|2|two").at(2),
        docs.update("1|1|_", "2|1|_").at(1),
        docs.update("2|2|_", "3|2|_").at(2),
        lob_call(&docs, "2|1|_", &write(4, "+")),
        lob_call(&docs, "3|2|_", &write(4, "+")),
    ];
    decode(&docs, rows)
        .prints(&[r#"+I DOCS  ID=2  N=1  BODY="one+""#, r#"+I DOCS  ID=3  N=2  BODY="two+""#]);
}

#[test]
fn one_xid_in_two_containers_is_two_transactions() {
    let docs = docs();
    let (mut capture, xid) = (Capture::of(&[&docs]), "0100020003000000");
    let end = |code: u16| Redo(serde_json::json!({ "OPERATION_CODE": code }));
    for (row, container) in [
        (docs.insert("1|1|NULL"), "A"),
        (docs.insert("2|2|NULL"), "B"),
        (end(36), "A"),
        (end(7), "B"),
    ] {
        capture.add(xid, row.with("SRC_CON_NAME", container));
    }
    Job::new("").print(&capture).prints(&["+I DOCS  ID=2  N=2  BODY=null"]);
}

#[test]
fn a_statement_that_is_cut_short_or_of_an_unknown_kind_stops_the_run() {
    let docs = docs();
    decode(&docs, [docs.insert("1|1|NULL").with("CSF", 1)]).stops(&["SCN 2", "CSF=1"]);
    decode(&docs, [docs.redo(77, "something new")]).stops(&["S.DOCS at SCN 2", "cannot decode"]);
}

#[test]
fn an_event_says_where_it_came_from() {
    let (docs, job) = (docs(), Job::new(""));
    let mut capture = Capture::default();
    capture.line(r#"{"CAPTURE":{"VERSION":1,"DB":"XE","SERVER_TIME_ZONE":"+01:00"}}"#);
    job.write("capture.jsonl", &capture.define(&docs).commit([docs.delete("1|2|_")]).text);
    job.spawn(&["--replay", "capture.jsonl", "--print"]).wait().prints(&[
        r#"{"op":"s","schema":"S","table":"DOCS","key":["ID"],"before":null,"after":null,"columns":[{"name":"ID","type":"integer","precision":9,"nullable":true},{"name":"N","type":"integer","precision":9,"nullable":true},{"name":"BODY","type":"text","nullable":true}]}"#,
        r#"{"op":"d","schema":"S","table":"DOCS","key":["ID"],"before":{"ID":1,"N":2},"after":null,"source":{"connector":"oracle","name":"job","db":"XE","schema":"S","table":"DOCS","txId":"0000000100100000","scn":"2","commit_scn":"3","snapshot":"false","ts_ms":1772438400000},"ts_ms":1772438400000}"#,
    ]);
}

#[test]
fn an_xml_column_that_an_insert_leaves_out_is_absent() {
    let table = OracleTable::new("S.T", "ID", "ID NUMBER(9); X XMLTYPE");
    let job = Job::new("");
    job.print(Capture::of(&[&table]).commit([table.insert("1|_")])).prints(&["+I T  ID=1"]);
}

#[test]
fn an_object_that_a_capture_lacks_is_warned_of_once() {
    let table = OracleTable::new("S.T", "ID", "ID NUMBER(9); G SDO_GEOMETRY");
    let update = table.redo(3, r#"update "S"."T" set "G" = Unsupported Type where "ID" = '1';"#);
    let outcome = Job::new("").print(Capture::of(&[&table]).commit([update.clone(), update]));
    assert_eq!(outcome.succeeds().stderr.matches("the values of G in S.T").count(), 1);
}

#[test]
fn every_conversion_gives_its_value_and_an_unknown_one_is_not_guessed() {
    let insert = |kind: &str, value: &str| {
        let table = OracleTable::new("S.T", "ID", &format!("ID NUMBER(9); V {kind}"));
        decode(
            &table,
            [table.redo(1, &format!(r#"insert into "S"."T"("ID","V") values ('1',{value})"#))],
        )
    };
    for (kind, value, json) in [
        (
            "TIMESTAMP(6) WITH LOCAL TIME ZONE",
            "TO_TIMESTAMP_ITZ(' 2024-03-09 14:05:00.500000000')",
            r#""2024-03-09T14:05:00.5Z""#,
        ),
        ("BINARY_DOUBLE", "TO_BINARY_DOUBLE('1.5E+000')", "1.5"),
        ("NCLOB", r"TO_NCLOB(UNISTR('\00E9'))", r#""é""#),
    ] {
        insert(kind, value).prints(&[&format!("+I T  ID=1  V={json}")]);
    }
    for value in ["Unsupported Type", r#""S"."F"('a)', G(1))"#] {
        insert("VARCHAR2(9)", value).stops(&["S.T at SCN 2", "column V", "cannot be read"]);
    }
}

#[test]
fn hex_digits_of_another_character_set_do_not_pass_for_utf8() {
    let table = OracleTable::new("S.T", "ID", "ID NUMBER(9); X XMLTYPE");
    let mut capture = Capture::default();
    capture.line(r#"{"CAPTURE":{"CHARACTERSET":"ZHS16GBK"}}"#).define(&table).commit([
        table.insert("1|_"),
        table.redo(68, r#"XML DOC BEGIN:  select "X" from "S"."T" where "ID" = '1'"#),
        // 茅 in that character set, and é in UTF-8.
        table.redo(70, "XML_REDO := HEXTORAW('3c613ec3a93c2f613e'):9"),
        table.redo(71, "XML DOC END"),
    ]);
    Job::new("").print(&capture).stops(&["S.T at SCN", "not UTF-8"]);
}

#[test]
fn writes_before_an_insert_with_no_empty_lob_are_not_given_to_another_row() {
    let docs = docs();
    let rows = [
        docs.insert("1|1|EMPTY_CLOB()"),
        lob_call(&docs, "1|1|_", &write(1, "one")),
        docs.update("1|1|_", "1|2|_").at(1),
        docs.redo(10, &write(1, "two")),
        docs.insert("2|2|NULL").at(2),
    ];
    decode(&docs, rows).stops(&["S.DOCS", "no locator"]);
}
