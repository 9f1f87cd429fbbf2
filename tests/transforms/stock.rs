//! Tests `compute`, `mask`, `route` and `nest` in one chain, into real targets.

use crate::support::{Capture, Job, Mysql, OpenSearch, OracleTable, transform};

const TRANSFORMS: &str = r#"
[[transform]]
plugin = "compute"
tables = ["lines"]
config.columns.TOTAL = "CAST(PRICE * COALESCE(QTY, 1) AS DECIMAL(9, 2))"

[[transform]]
plugin = "mask"
config = { redact = ["CARD"], hash = ["EMAIL"], key = "${MASK_KEY}" }

[[transform]]
plugin = "nest"
config = { table = "orders", with = "lines", on = { ID = "ORDER_ID" }, as = "LINES", columns = ["N", "TOTAL"] }

[[transform]]
plugin = "route"
tables = ["orders"]
config = { rules = [{ where = "STATE = 'open'", table = "OPEN" }], default = "DONE" }
"#;
/// HMAC-SHA256 of `a@example.com` under the key `k`.
const HASH: &str = "a05c70e82e83107984638ae2c85658806bab3e71fd1147a54ef7e2a85a64b446";

#[test]
fn documents_follow_their_lines_and_move_between_targets_over_several_runs() {
    let (mysql, search, plain) = (Mysql::new(), OpenSearch::new(), OpenSearch::new());
    let sinks = mysql.sink("") + &plain.sink("") + &search.sink("types = { LINES = \"nested\" }");
    let job = Job::new(&format!("{TRANSFORMS}{sinks}")).set("MASK_KEY", "k");
    let orders = OracleTable::new(
        "S.ORDERS",
        "ID",
        "ID NUMBER(9); STATE VARCHAR2(9); EMAIL VARCHAR2(20); CARD VARCHAR2(2)",
    );
    let lines = OracleTable::new(
        "S.LINES",
        "N",
        "N NUMBER(9); ORDER_ID NUMBER(9); PRICE NUMBER(9,3); QTY NUMBER(9)",
    );
    let mut capture = Capture::of(&[&orders, &lines]);
    capture.commit([orders.insert("1|open|a@example.com|42"), orders.insert("2|open|NULL|NULL")]);
    capture.commit([
        lines.insert("10|1|0.125|3"),
        lines.insert("9|1|5|NULL"),
        lines.insert("11|2|1|1"),
    ]);
    job.run(&capture).succeeds();
    capture.commit([lines.update("11|2|1|1", "11|1|1|2"), lines.delete("9|1|5|NULL")]);
    job.run(capture.commit([orders.update("1|open|a@example.com|42", "1|paid|a@example.com|42")]))
        .succeeds();

    assert_eq!(
        search.sources("open"),
        [r#"{"ID":2,"STATE":"open","EMAIL":null,"CARD":null,"LINES":[]}"#]
    );
    let nested = r#"[{"N":10,"TOTAL":0.38},{"N":11,"TOTAL":2}]"#;
    assert_eq!(
        search.sources("done"),
        [format!(r#"{{"ID":1,"STATE":"paid","EMAIL":"{HASH}","CARD":"***","LINES":{nested}}}"#)]
    );
    let query =
        serde_json::json!({"nested": {"path": "LINES", "query": {"term": {"LINES.N": 11}}}});
    assert_eq!(search.find("done", query), ["1"]);
    let query = serde_json::json!({"range": {"LINES.TOTAL": {"gt": 0.3, "lt": 0.4}}});
    assert_eq!(plain.find("done", query), ["1"]);
    assert_eq!(mysql.rows("SELECT ID, JSON_LENGTH(`LINES`), CARD FROM DONE"), ["1|2|***"]);
    assert_eq!(mysql.rows("SELECT ID FROM `OPEN`"), ["2"]);
    assert_eq!(mysql.columns("LINES").last().unwrap(), "TOTAL decimal(9,2)");
}

#[test]
fn a_lookup_file_is_read_as_a_spreadsheet_saves_it() {
    let table = OracleTable::new("S.T", "ID", "ID NUMBER(9); CUR VARCHAR2(3)");
    let mut capture = Capture::of(&[&table]);
    capture.commit([table.insert("1|EUR")]);
    let config = r#"with = "rates", on = { CUR = "code" }, columns = { RATE = "rate", SINCE = "since" }, types = { rate = "decimal", since = "date" }"#;
    let job = Job::new(&(transform("enrich", config) + "files.rates = \"rates.csv\"\n"));
    job.write(
        "rates.csv",
        "\u{feff}sep=;\r\nRates;;\r\n;;\r\ncode;rate;since\r\nEUR;1.234,5;15.03.2024\r\n",
    );
    job.print(&capture).prints(&[r#"+I T  ID=1  CUR="EUR"  RATE=1234.5  SINCE="2024-03-15""#]);
    job.write("rates.csv", "code;rate;since\nEUR;1.234;2024-03-15\n");
    job.print(&capture).refuses(&["line 2", "\"1.234\" could be 1.234 or 1234", "decimal = \",\""]);
}
