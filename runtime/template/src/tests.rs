use plugin_sdk::testing::{Harness, table};
use plugin_sdk::{Result, Rows, Type};

#[test]
fn an_address_is_masked_and_a_test_row_is_dropped() -> Result<()> {
    let customers = table("CUSTOMERS", &["ID"], &[("ID", Type::Integer), ("EMAIL", Type::Text)]);
    let mut plugin = Harness::new::<Rows<super::Plugin>>("{}", &[customers])?;
    assert_eq!(
        plugin.change(r#"c CUSTOMERS {"ID":1,"EMAIL":"sales@example.com"}"#)?,
        [r#"c CUSTOMERS {"ID":1,"EMAIL":"***@example.com"}"#]
    );
    assert!(plugin.change(r#"c CUSTOMERS {"ID":2,"EMAIL":"probe@shop.test"}"#)?.is_empty());
    Ok(())
}
