//! Tests the plugin `extract-id`.

use plugin_sdk::testing::{Harness, table};
use plugin_sdk::{Result, Rows, Type};

fn extract(config: &str) -> Result<Harness> {
    let orders = table("T", &["N"], &[("N", Type::Decimal), ("REGION", Type::Text)]);
    Harness::new::<Rows<super::ExtractId>>(config, &[orders])
}

#[test]
fn columns_become_the_key() {
    assert_eq!(
        extract(r#"{"columns":["region","n"]}"#).unwrap().shape("T").unwrap().key,
        ["REGION", "N"]
    );
}

#[test]
fn a_template_makes_a_key_column_in_both_images() {
    let mut plugin = extract(r#"{"template":"o:{region}-{n}","into":"doc"}"#).unwrap();
    assert_eq!(plugin.shape("T").unwrap().key, ["doc"]);
    assert_eq!(
        plugin.change(r#"u T {"N":7.0,"REGION":"eu"} {"N":7,"REGION":"\"us"}"#).unwrap(),
        [r#"u T {"N":7.0,"REGION":"eu","doc":"o:eu-7"} {"N":7,"REGION":"\"us","doc":"o:\"us-7"}"#]
    );
}

#[test]
fn a_null_or_missing_part_is_an_error() {
    let mut plugin = extract(r#"{"columns":["region"]}"#).unwrap();
    let mut error = |change| plugin.change(change).unwrap_err().to_string();
    assert!(error(r#"c T {"N":1,"REGION":null}"#).contains("REGION is null"));
    assert!(error(r#"c T {"N":1}"#).contains("does not carry column REGION"));
}

#[test]
fn bad_configs_are_refused() {
    for (config, message) in [
        ("{}", "name a column"),
        (r#"{"columns":["regio"]}"#, "did you mean `REGION`?"),
        (r#"{"template":"{n"}"#, "no }"),
        (r#"{"template":"{n}","into":"region"}"#, "already has a column"),
        (r#"{"template":"{n}","columns":["n"]}"#, "either"),
    ] {
        let error = extract(config).err().unwrap().to_string();
        assert!(error.contains(message), "{config}: {error}");
    }
}

#[test]
fn only_an_id_made_of_the_one_key_column_is_known_to_keep_rows_apart() {
    for (key, template, is_rekeyed) in
        [(&["A"][..], "x{A}", false), (&["A"], "x{B}", true), (&["A", "B"], "{A}{B}", true)]
    {
        let shape = table("T", key, &[("A", Type::Text), ("B", Type::Text)]);
        let (config, mut line) = (format!(r#"{{"template":"{template}"}}"#), String::new());
        plugin_sdk::Event::of_shape(&shape).unwrap().write_line(&mut line);
        let mut plugin = Harness::new::<Rows<super::ExtractId>>(&config, &[shape]).unwrap();
        assert_eq!(plugin.process(&line).unwrap()[0].contains("rekeyed"), is_rekeyed, "{template}");
    }
}
