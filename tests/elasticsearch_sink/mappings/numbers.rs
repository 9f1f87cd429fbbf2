//! Tests that the fields which the sink creates sort, filter and sum as their columns do.

use serde_json::json;

use super::{inserted, mapped, range, table, term};
use crate::support::{Capture, Job, MysqlSource, OpenSearch, OracleTable, Release, transform};

#[test]
fn mysqls_wide_numbers_sort_filter_and_sum_and_a_large_id_finds_only_itself() {
    let (source, search) = (MysqlSource::new(Release::Mysql84), OpenSearch::new());
    source.run(
        "CREATE TABLE t (id BIGINT UNSIGNED PRIMARY KEY, amount DECIMAL(18,2)); \
         INSERT t VALUES (10, 100.25), (100, 9.50), (9, -3)",
    );
    let job = source.job(&search.sink(""));
    job.once().succeeds();
    assert_eq!(search.sorted("t", "id"), ["9", "10", "100"]);
    assert_eq!(range(&search, "amount", json!({ "lt": 50 })), "100 9");
    assert_eq!((search.sum("t", "id"), search.sum("t", "amount")), (119.0, 106.75));

    let (most, less) = (u64::MAX.to_string(), (u64::MAX - 1).to_string());
    source.run(&format!(
        "INSERT t VALUES ({most}, 9999999999999999.99), ({less}, 9999999999999999.98)"
    ));
    job.once().succeeds();
    assert_eq!(search.sorted("t", "id"), ["9", "10", "100", &less, &most]);
    assert_eq!(term(&search, "id", u64::MAX), most);
    assert_eq!(range(&search, "id", json!({ "gt": 9.5, "lt": most })), format!("10 100 {less}"));
    assert_eq!(search.sum("t", "id.number"), 2.0 * u64::MAX as f64);
    assert_eq!(term(&search, "amount.keyword", "9999999999999999.98"), less);
    assert_eq!(
        search.documents("t")[&most],
        format!(r#"{{"id":{most},"amount":9999999999999999.99}}"#)
    );
    assert_eq!(search.documents("t")["100"], r#"{"id":100,"amount":9.50}"#);
    job.call("verify", &[]).succeeds();
}

#[test]
fn oracles_number_gets_the_type_that_its_values_need() {
    let (search, table) =
        (OpenSearch::new(), OracleTable::new("S.T", "ID", "ID NUMBER; REF NUMBER"));
    let (job, mut capture) = (search.job(), inserted(&table, &["10|1", "9|2", "100|3"]));
    job.run(&capture).succeeds();
    assert_eq!(search.sorted("t", "ID"), ["9", "10", "100"]);

    let rows = ["9007199254740993|9007199254740992", "9007199254740992|9007199254740993"];
    job.run(capture.commit(rows.map(|row| table.insert(row)))).succeeds();
    assert_eq!(term(&search, "ID", 9_007_199_254_740_993_u64), "9007199254740993");
    assert_eq!(term(&search, "REF", 9_007_199_254_740_993_u64), "9007199254740992");

    // The stored -1 rules out the field for long ids.
    job.run(capture.commit([table.insert("9.5|-1")])).succeeds();
    job.run(capture.commit([table.insert(&format!("11|{}", "9".repeat(30)))])).succeeds();
    assert_eq!(search.sorted("t", "ID")[..4], ["9", "9.5", "10", "11"]);
    assert_eq!(search.sorted("t", "REF")[..2], ["9.5", "10"]);
    assert_eq!(term(&search, "REF.keyword", "9007199254740993"), "9007199254740992");
    assert_eq!(search.count_indices(), 1);
    job.call_on("verify", &capture).succeeds();
}

fn nesting(search: &OpenSearch, keys: &str) -> Job {
    let nest = transform("nest", r#"table = "T", with = "L", on = { ID = "T_ID" }, as = "LINES""#);
    Job::new(&(nest + &search.sink(&format!("tables = [\"T\"]\n{keys}"))))
}

#[test]
fn members_are_numbers_too_and_one_that_comes_later_is_indexed() {
    let columns = "N NUMBER(20); T_ID NUMBER(9); PRICE NUMBER(18,2); AT DATE";
    let (parent, lines) = (table("V NUMBER(9)"), OracleTable::new("S.L", "N", columns));
    let (search, mut capture) = (OpenSearch::new(), Capture::of(&[&parent, &lines]));
    let job = nesting(&search, "timezone = \"+08:00\"");
    capture.commit([parent.insert("1|1"), parent.insert("2|2")]);
    capture.commit([lines.insert("9|1|100.25|2031-04-05 08:00:00"), lines.insert("10|2|9.5|NULL")]);
    job.run(&capture).succeeds();
    assert_eq!(range(&search, "LINES.PRICE", json!({ "lt": 50 })), "2");
    assert_eq!(search.sorted("t", "LINES.N"), ["1", "2"]);
    assert_eq!(term(&search, "LINES.AT", "2031-04-05T00:00:00Z"), "1");

    let wider = OracleTable::new("S.L", "N", &format!("{columns}; QTY NUMBER(9)"));
    capture.commit([lines.redo(5, "alter table l add qty number(9)")]).define(&wider);
    job.run(capture.commit([wider.insert("99999999999999999999|1|1|NULL|7")])).succeeds();
    assert_eq!(term(&search, "LINES.QTY", 7), "1");
    assert_eq!(term(&search, "LINES.N", "99999999999999999999"), "1");
    assert_eq!(term(&search, "LINES.N", "99999999999999999998"), "");
    job.call_on("verify", &capture).succeeds();
}

#[test]
fn a_users_mapping_of_members_is_held_to_the_same_rules() {
    let (parent, lines) = (
        table("V NUMBER(9)"),
        OracleTable::new("S.L", "N", "N NUMBER(9); T_ID NUMBER(9); PRICE NUMBER"),
    );
    let members = json!({ "N": { "type": "boolean" }, "PRICE": { "type": "long" } });
    let search = mapped(json!({ "LINES": { "type": "nested", "properties": members } }));
    let (job, mut capture) = (nesting(&search, ""), Capture::of(&[&parent, &lines]));
    job.run(capture.commit([parent.insert("1|1"), lines.insert("1|1|3")])).succeeds();
    assert!(search.sources("t")[0].contains(r#"[{"N":true,"#), "{:?}", search.sources("t"));
    job.run(capture.commit([lines.insert("2|1|3")])).stops(&["ID=1", "LINES.N", "neither 0 nor 1"]);
}

#[test]
fn values_that_are_no_numbers_or_days_are_found_by_their_text() {
    let (source, search) = (MysqlSource::new(Release::Mysql84), OpenSearch::new());
    source.run("SET sql_mode = ''; CREATE TABLE t (id INT PRIMARY KEY, d DATE); INSERT t VALUES (1, 0), (2, '2031-04-05')");
    source.job(&search.sink("")).once().succeeds();
    assert_eq!(term(&search, "d.keyword", "0000-00-00"), "1");

    let search = OpenSearch::new();
    search.job().run(&inserted(&table("F BINARY_DOUBLE"), &["1|Nan", "2|-Inf", "3|1"])).succeeds();
    assert_eq!(
        [term(&search, "F.keyword", "NaN"), term(&search, "F.keyword", "-Infinity")],
        ["1", "2"]
    );
}

#[test]
fn the_keywords_of_the_first_release_become_numbers_unless_they_are_wanted() {
    let table = table("A NUMBER(18,2); B NUMBER(20)");
    let (search, capture) = (OpenSearch::new(), inserted(&table, &["1|100.25|1", "2|9.5|2"]));
    let job = Job::new(&search.sink(r#"types = { A = "keyword", B = "keyword" }"#));
    job.run(&capture).succeeds();
    let mut meta = search.definition("t")["mappings"]["_meta"].take();
    meta["cdc_run"].as_object_mut().unwrap().retain(|name, _| name == "key" || name == "lineages");
    search.call("PUT", "t/_mapping", &json!({ "_meta": meta }).to_string());

    job.edit(r#"A = "keyword", "#, "");
    job.run(capture.clone().commit([table.insert("3|60|3")])).succeeds();
    assert_eq!(range(&search, "A", json!({ "lt": 50 })), "2");
    assert_eq!(search.mapping("t", "B")["type"], "keyword");
}
