//! Tests the plugin `filter`.

use plugin_sdk::testing::{Harness, table};
use plugin_sdk::{Rows, Type};

fn open_tickets() -> Harness {
    let tickets =
        table("T", &["ID"], &[("ID", Type::Integer), ("STATE", Type::Text), ("BODY", Type::Text)]);
    Harness::new::<Rows<super::Filter>>(r#"{"where":"state = 'open'"}"#, &[tickets]).unwrap()
}

#[test]
fn a_row_that_leaves_is_deleted_and_one_that_enters_is_created() {
    let mut filter = open_tickets();
    let (open, closed) =
        (r#"{"ID":3,"STATE":"open","BODY":""}"#, r#"{"ID":3,"STATE":"closed","BODY":""}"#);
    assert_eq!(filter.change(&format!("r T {open}")).unwrap(), [format!("r T {open}")]);
    assert_eq!(filter.change(&format!("u T {open} {closed}")).unwrap(), [format!("d T {open}")]);
    assert!(filter.change(&format!("u T {closed} {closed}")).unwrap().is_empty());
    assert_eq!(filter.change(&format!("u T {closed} {open}")).unwrap(), [format!("c T {open}")]);
    assert_eq!(filter.change("t T").unwrap(), ["t T"]);
}

#[test]
fn a_condition_on_an_absent_column_stops() {
    let error = open_tickets().change(r#"u T {"ID":3} {"ID":3,"BODY":"x"}"#).unwrap_err();
    assert!(error.to_string().contains("does not carry column STATE"), "{error}");
}

#[test]
fn a_row_cannot_enter_without_all_its_columns() {
    let update = r#"u T {"ID":3,"STATE":"closed"} {"ID":3,"STATE":"open"}"#;
    let error = open_tickets().change(update).unwrap_err();
    assert!(error.to_string().contains("does not carry column BODY"), "{error}");
}

#[test]
fn a_delete_passes_when_its_old_value_is_unknown() {
    assert_eq!(open_tickets().change(r#"d T {"ID":3}"#).unwrap(), [r#"d T {"ID":3}"#]);
}
