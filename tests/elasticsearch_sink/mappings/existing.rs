//! Tests writing to mappings that the user has made.

use serde_json::json;

use super::{inserted, mapped, table, term};
use crate::support::{Job, OpenSearch};

#[test]
fn a_time_is_written_in_the_format_of_its_field() {
    let formats = [
        ("yyyy-MM-dd HH:mm:ss", r#""2031-04-05 13:07:08""#),
        ("yyyy-MM-dd||yyyy/M/d H:mm:ss.SSS", r#""2031/4/5 13:07:08.000""#),
        ("epoch_millis", "1933160828000"),
        ("epoch_second||yyyyMMddHHmmss", "1933160828"),
        ("dd MMM yy hh:mm:ss a Z", r#""05 Apr 31 01:07:08 PM +0000""#),
        ("uuuu-MM-dd'T'HH:mm:ss[.SSSSSS]xxx", r#""2031-04-05T13:07:08.000000+00:00""#),
        ("strict_date_time", r#""2031-04-05T13:07:08.000Z""#),
        ("basic_date_time_no_millis", r#""20310405T130708Z""#),
        ("date_hour_minute_second", r#""2031-04-05T13:07:08""#),
        ("yyyy-MM-dd HH:mm:ss||date_optional_time", r#""2031-04-05T15:07:08+02:00""#),
    ];
    let names = Vec::from_iter((0..formats.len()).map(|number| format!("D{number}")));
    let field = |(name, (format, _)): (&String, &(&str, &str))| {
        (name.clone(), json!({ "type": "date", "format": format }))
    };
    let search = mapped(names.iter().zip(&formats).map(field).collect());
    let columns =
        Vec::from_iter(names.iter().map(|name| format!("{name} TIMESTAMP(0) WITH TIME ZONE")));
    let row = format!("1{}", "|2031-04-05 15:07:08 +02:00".repeat(formats.len()));
    let (job, capture) = (search.job(), inserted(&table(&columns.join("; ")), &[&row]));
    job.call_on("check", &capture).succeeds();
    job.run(&capture).succeeds();
    let (document, instant) = (&search.sources("t")[0], "2031-04-05T13:07:08.000Z");
    for (name, (format, spelt)) in names.iter().zip(formats) {
        assert!(document.contains(&format!("\"{name}\":{spelt}")), "{format}: {document}");
        let at = json!({ "gte": instant, "lte": instant, "format": "strict_date_time" });
        assert_eq!(super::range(&search, name, at), "1", "{format}");
    }
    job.call_on("verify", &capture).succeeds();
}

#[test]
fn flags_and_numbers_take_the_form_of_their_fields() {
    let search = mapped(json!({
        "FLAG": { "type": "boolean" },
        "PRICE": { "type": "scaled_float", "scaling_factor": 100 },
        "AT": { "type": "date", "format": "epoch_millis" },
    }));
    let table = table("FLAG NUMBER(1); PRICE NUMBER(9,2); AT TIMESTAMP(6)");
    let (job, capture) =
        (search.job(), inserted(&table, &["1|1|29.71|1970-01-02 00:00:00.00025", "2|0|NULL|NULL"]));
    job.run(&capture).succeeds();
    assert_eq!(search.sources("t")[0], r#"{"ID":1,"FLAG":true,"PRICE":29.71,"AT":"86400000.25"}"#);
    assert_eq!(term(&search, "FLAG", false), "2");
    job.call_on("verify", &capture).succeeds();
}

#[test]
fn a_column_that_its_field_would_change_is_refused_by_check_and_by_a_run() {
    for (kind, value, field, cause) in [
        ("NUMBER(9,2)", "29.71", json!({ "type": "integer" }), "cut the fractions"),
        (
            "NUMBER(9,3)",
            "0.125",
            json!({ "type": "scaled_float", "scaling_factor": 100 }),
            "cut the fractions",
        ),
        ("BINARY_DOUBLE", "0.1234567891", json!({ "type": "float" }), "cut the fractions"),
        ("VARCHAR2(9)", "007", json!({ "type": "long" }), "coerce the text"),
        ("VARCHAR2(9)", "hello", json!({ "type": "binary" }), "cannot hold"),
        (
            "DATE",
            "2031-04-05 06:07:08",
            json!({ "type": "date", "format": "yyyy-MM-dd" }),
            "cannot spell",
        ),
        (
            "DATE",
            "2031-04-05 16:07:08",
            json!({ "type": "date", "format": "yyyy-MM-dd hh:mm:ss" }),
            "cannot spell",
        ),
    ] {
        let search = mapped(json!({ "V": field }));
        let (job, capture) =
            (search.job(), inserted(&table(&format!("V {kind}")), &[&format!("1|{value}")]));
        let report = job.call_on("check", &capture).stops(&["a fault"]).stdout;
        assert!(report.contains(cause), "{report}");
        job.run(&capture).stops(&[cause, "V of S.T", r#"types = { "T.V" = "#]);
        assert!(search.sources("t").is_empty());
    }
}

#[test]
fn a_value_that_its_field_would_change_stops_with_its_key() {
    for (kind, fits, refused, field, keys, cause) in [
        ("NUMBER", "30", "29.71", "integer", "", "rounded"),
        ("NUMBER", "0.1", "1234567.89", "float", "", "rounded"),
        ("NUMBER", "0.5", "2049", "half_float", "", "rounded"),
        ("NUMBER(18)", "1", "9007199254740993", "double", "", "rounded"),
        ("VARCHAR2(9)", "7", "007", "long", r#"types = { V = "long" }"#, "not a plain number"),
    ] {
        let (search, table) =
            (mapped(json!({ "V": { "type": field } })), table(&format!("V {kind}")));
        let (job, mut capture) =
            (Job::new(&search.sink(keys)), inserted(&table, &[&format!("1|{fits}")]));
        job.run(&capture).succeeds();
        job.run(capture.commit([table.insert(&format!("2|{refused}"))]))
            .stops(&["ID=2", refused, cause]);
        assert_eq!(search.sources("t").len(), 1);
    }
}

#[test]
fn the_types_that_a_refusal_names_cure_it() {
    let search = mapped(
        json!({ "V": { "type": "long" }, "AT": { "type": "date", "format": "yyyy-MM-dd" } }),
    );
    let job = Job::new(&search.sink(r#"types = { V = "double", AT = "date" }"#));
    let rows = ["1|29.71|2031-04-05 00:00:00", "2|29|2031-04-05 06:07:08"];
    let capture = inserted(&table("V NUMBER(9,2); AT DATE"), &rows);
    job.run(&capture).succeeds();
    assert_eq!(term(&search, "V", 29), "2");
    assert_eq!(
        search.sources("t"),
        [
            r#"{"ID":1,"V":29.71,"AT":"2031-04-05"}"#,
            r#"{"ID":2,"V":29,"AT":"2031-04-05T06:07:08"}"#
        ]
    );
    job.call_on("verify", &capture).succeeds();
}

#[test]
fn one_remedy_cures_all_the_guesses_of_dynamic_mapping() {
    let search = OpenSearch::new();
    search.call(
        "PUT",
        "t/_doc/1",
        r#"{"ID":1,"PRICE":10.5,"TOTAL$":20,"AT":"2031-04-05 06:07:08"}"#,
    );
    let table = table("PRICE NUMBER(10,2); TOTAL$ NUMBER(10,2); AT DATE");
    let capture = inserted(&table, &["1|10.5|20|2031-04-05 06:07:08", "2|12345678.25|0.5|NULL"]);
    let job = Job::new(&search.sink("#"));
    let report = job.call_on("check", &capture).stops(&["a fault"]).stdout;
    let remedy = report.split_once("Set ").unwrap().1.split_once(" on the sink").unwrap().0;
    job.edit("#", remedy);
    job.run(&capture).succeeds();
    assert_eq!([search.sum("t", "PRICE"), search.sum("t", "TOTAL$")], [12_345_688.75, 20.5]);
    job.call_on("verify", &capture).succeeds();
}

#[test]
fn a_template_of_either_kind_counts_as_the_index_that_it_would_make() {
    let fields = json!({ "V": { "type": "long" }, "AT": { "type": "date", "format": "yyyy-MM-dd HH:mm:ss" } });
    let content = json!({ "mappings": { "properties": fields } });
    for (kind, template) in
        [("_template", content.clone()), ("_index_template", json!({ "template": content }))]
    {
        let search = OpenSearch::new();
        search.put_template(kind, template);
        let report = search
            .job()
            .call_on("check", &inserted(&table("V NUMBER(9,2)"), &[]))
            .stops(&["a fault"]);
        assert!(report.stdout.contains("cut the fractions"), "{}", report.stdout);
        assert_eq!(search.count_indices(), 0);

        let (job, old, new) = (search.job(), table("AT DATE"), table("AT NUMBER(9)"));
        let mut capture = inserted(&old, &["1|2031-04-05 06:07:08"]);
        job.run(&capture).succeeds();
        assert_eq!(search.sources("t"), [r#"{"ID":1,"AT":"2031-04-05 06:07:08"}"#]);
        job.run(capture.commit([old.truncate()]).define(&new).commit([new.insert("2|7")]))
            .succeeds();
        assert_eq!(search.mapping("t", "AT"), json!({ "type": "long" }));
    }
}

#[test]
fn verify_reports_what_searches_see_otherwise_than_the_source_has_it() {
    // The server uses the first format that can parse a text, so it would read this date as 4 May.
    let swapped = json!({ "type": "date", "format": "yyyy-dd-MM'T'HH:mm:ss||date_optional_time" });
    let search = mapped(json!({ "V": { "type": "integer" }, "AT": swapped }));
    search.call("PUT", "t/_doc/1", r#"{"ID":1,"V":29.71,"AT":null}"#);
    search.call("PUT", "t/_doc/2", r#"{"ID":2,"V":29,"AT":"2031-04-05T06:07:08"}"#);
    search.call("PUT", "t/_doc/3", r#"{"ID":3,"V":29,"AT":null}"#);
    let rows = ["1|29.71|NULL", "2|29|2031-04-05 06:07:08", "3|29|NULL"];
    let capture = inserted(&table("V NUMBER; AT DATE"), &rows);
    let report = search.job().call_on("verify", &capture).stops(&["2 rows differ"]).stdout;
    let lines = [
        r#"different  1 in V (expected {"refused":"in the integer field V, 29.71 would be rounded for searches"}, found 29.71), V as indexed"#,
        "different  2 in AT as indexed (expected ",
    ];
    assert!(lines.iter().all(|line| report.contains(line)), "{report}");
}
