//! Tests the plugin `select`.

use plugin_sdk::testing::{Harness, table};
use plugin_sdk::{Result, Type};

fn select(config: &str) -> Result<Harness> {
    let columns =
        [("ID", Type::Decimal), ("N", Type::Decimal), ("AT", Type::Timestamp), ("LOB", Type::Text)];
    Harness::new::<super::Select>(config, &[table("T", &["ID"], &columns)])
}

#[test]
fn columns_come_in_their_order_with_their_types_and_the_key_stays() {
    let mut plugin = select(
        r#"{"timezone":"Europe/Paris","columns":[{"name":"local","from":"at","type":"TIMESTAMP(0)"},
        {"name":"n","type":"BOOLEAN"},{"name":"half","from":"N / 2","type":"DECIMAL(4,1)"}]}"#,
    )
    .unwrap();
    assert_eq!(
        plugin
            .change(r#"c T {"ID":1,"N":0.5,"AT":"2026-07-01T23:30:00.9+01:00","LOB":"x"}"#)
            .unwrap(),
        [r#"c T {"local":"2026-07-02T00:30:00","n":true,"half":0.3,"ID":1}"#]
    );
    assert_eq!(plugin.shape("T").unwrap().key, ["ID"]);
}

#[test]
fn a_fraction_is_never_rounded_to_an_integer_and_the_change_that_repairs_it_gets_through() {
    let mut plugin =
        select(r#"{"columns":[{"name":"ID","type":"INT"},{"name":"N","type":"INT"}]}"#).unwrap();
    assert_eq!(
        plugin.change(r#"u T {"ID":1,"N":1.5} {"ID":1,"N":2.0}"#).unwrap(),
        [r#"u T {"ID":1} {"ID":1,"N":2}"#]
    );
    let error = plugin.change(r#"c T {"ID":2,"N":1.5}"#).unwrap_err();
    assert!(format!("{error:#}").contains("1.5 is not whole"));
}

#[test]
fn a_copy_leaves_the_table_whole_and_an_unchanged_lob_stays_absent() {
    let config =
        r#"{"copy":true,"table":"U","columns":[{"name":"text","from":"LOB","type":"TEXT"}]}"#;
    let change = r#"u T {"ID":1,"N":1} {"ID":1,"N":2}"#;
    assert_eq!(
        select(config).unwrap().change(change).unwrap(),
        [change, r#"u U {"ID":1} {"ID":1}"#]
    );
    let error = select(&config.replace(r#""table":"U","#, "")).err().unwrap();
    assert!(format!("{error:#}").contains("`copy` needs another"));
}
