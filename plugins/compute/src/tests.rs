//! Tests the plugin `compute`.

use plugin_sdk::testing::{Harness, table};
use plugin_sdk::{Event, Result, Rows, Shape, Type};

fn items() -> Shape {
    table("T", &["ID"], &[("ID", Type::Integer), ("PRICE", Type::Decimal), ("LOB", Type::Text)])
}

fn compute(columns: &str) -> Result<Harness> {
    Harness::new::<Rows<super::Compute>>(&format!(r#"{{"columns":{{{columns}}}}}"#), &[items()])
}

#[test]
fn every_expression_sees_the_row_as_it_came() {
    let mut plugin = compute(r#""price":"PRICE * 2","WAS":"PRICE""#).unwrap();
    assert_eq!(
        plugin.change(r#"u T {"ID":1,"PRICE":0.1} {"ID":1,"PRICE":null}"#).unwrap(),
        [r#"u T {"ID":1,"PRICE":0.2,"WAS":0.1} {"ID":1,"PRICE":null,"WAS":null}"#]
    );
    assert_eq!(
        plugin.shape("T").unwrap().column_names().collect::<Vec<_>>(),
        ["ID", "PRICE", "LOB", "WAS"]
    );
}

#[test]
fn a_column_made_of_an_unchanged_lob_is_absent_and_one_that_needs_it_stops() {
    let change = r#"u T {"ID":1,"PRICE":1} {"ID":1,"PRICE":2}"#;
    assert_eq!(compute(r#""N":"LENGTH(LOB)""#).unwrap().change(change).unwrap(), [change]);
    let mut plugin = compute(r#""N":"LENGTH(LOB) + PRICE""#).unwrap();
    let error = format!("{:#}", plugin.change(change).unwrap_err());
    assert!(error.contains("does not carry column LOB"), "{error}");
    assert_eq!(plugin.change(r#"d T {"ID":1,"PRICE":1}"#).unwrap(), [r#"d T {"ID":1,"PRICE":1}"#]);
}

#[test]
fn a_bad_row_can_be_repaired() {
    let mut plugin = compute(r#""N":"1 / PRICE""#).unwrap();
    assert!(plugin.change(r#"c T {"ID":1,"PRICE":0}"#).is_err());
    assert_eq!(
        plugin.change(r#"u T {"ID":1,"PRICE":0} {"ID":1,"PRICE":2}"#).unwrap(),
        [r#"u T {"ID":1,"PRICE":0} {"ID":1,"PRICE":2,"N":0.5}"#]
    );
}

#[test]
fn a_computed_key_is_declared_to_the_host() {
    let mut line = String::new();
    Event::of_shape(&items()).unwrap().write_line(&mut line);
    let is_rekeyed =
        |columns| compute(columns).unwrap().process(&line).unwrap()[0].contains("rekeyed");
    assert!(is_rekeyed(r#""ID":"ID % 10""#) && !is_rekeyed(r#""N":"ID % 10""#));
}
