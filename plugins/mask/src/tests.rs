//! Tests the plugin `mask`.

use plugin_sdk::testing::{Harness, table};
use plugin_sdk::{Result, Rows, Shape, Type};

/// The second case of RFC 4231.
const KEY: &str = r#""key":"Jefe""#;
const TEXT: &str = "what do ya want for nothing?";
const HASH: &str = "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843";

fn people() -> Shape {
    table("T", &["ID"], &[("ID", Type::Decimal), ("NAME", Type::Text), ("BORN", Type::Date)])
}

fn mask(config: &str) -> Result<Harness> {
    Harness::new::<Rows<super::Mask>>(&format!("{{{config}}}"), &[people()])
}

#[test]
fn both_images_are_redacted_and_null_and_absent_stay_so() {
    let mut plugin = mask(r#""redact":["name","born"]"#).unwrap();
    assert_eq!(
        plugin
            .change(r#"u T {"ID":1,"NAME":"a","BORN":"2000-01-01"} {"ID":1,"NAME":null}"#)
            .unwrap(),
        [r#"u T {"ID":1,"NAME":"***","BORN":null} {"ID":1,"NAME":null}"#]
    );
}

#[test]
fn the_hash_is_hmac_sha256_and_the_same_for_equal_values() {
    let mut shape = people();
    shape.columns[1].padded = true;
    let mut plugin = mask(&format!(r#""hash":["name","id"],{KEY}"#)).unwrap();
    plugin.reshape(&shape).unwrap();
    let output = plugin.change(&format!(r#"c T {{"ID":7,"NAME":"{TEXT}"}}"#)).unwrap();
    assert!(output[0].ends_with(&format!(r#""NAME":"{HASH}"}}"#)), "{output:?}");
    assert_eq!(plugin.change(&format!(r#"c T {{"ID":7.0,"NAME":"{TEXT}  "}}"#)).unwrap(), output);
    let id = plugin.shape("T").unwrap().column("ID").unwrap();
    assert_eq!((id.kind, id.length), (Type::Text, Some(64)));
    assert_eq!(
        plugin.change(&format!(r#"t T {{"NAME":"{TEXT}"}}"#)).unwrap(),
        [format!(r#"t T {{"NAME":"{HASH}"}}"#)]
    );
}

#[test]
fn a_column_that_is_also_nested_is_refused() {
    let mut shape = people();
    shape.columns[2].members = people().columns;
    let error = mask(r#""redact":["name"]"#).unwrap().reshape(&shape).unwrap_err();
    assert!(error.to_string().contains("put mask before nest"), "{error}");
}

#[test]
fn mistakes_are_named_and_the_key_is_not() {
    for (config, message) in [
        (r#""redact":["id"]"#, "hash it instead"),
        (r#""redact":["nane"]"#, "did you mean `NAME`"),
        (r#""redact":["name"],"hash":["NAME"],"key":"k""#, "named twice"),
        (r#""hash":["name"]"#, "needs a secret `key`"),
        (r#""hash":["name"],"key":4711"#, "in quotes"),
        ("", "name columns"),
    ] {
        let error = mask(config).err().unwrap().to_string();
        assert!(error.contains(message) && !error.contains("4711"), "{config}: {error}");
    }
}
