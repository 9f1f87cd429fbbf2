//! Tests the plugin `route`.

use plugin_sdk::testing::{Harness, table};
use plugin_sdk::{Result, Type};

const RULES: &str =
    r#""rules":[{"where":"n > 100","table":"BIG"},{"where":"n > 10","table":"{table}_MID"}]"#;

fn route(config: &str, names: &[&str]) -> Result<Harness> {
    let shape = |name: &&str| {
        table(name, &["ID"], &[("ID", Type::Integer), ("N", Type::Integer), ("LOB", Type::Text)])
    };
    Harness::new::<super::Route>(
        &format!("{{{config}}}"),
        &names.iter().map(shape).collect::<Vec<_>>(),
    )
}

fn row(n: &str) -> String {
    format!(r#"{{"ID":1,"N":{n},"LOB":""}}"#)
}

#[test]
fn the_first_rule_wins_and_a_row_that_moves_is_deleted_and_created() {
    let mut plugin = route(&format!(r#"{RULES},"default":"REST""#), &["T"]).unwrap();
    let (big, bigger, mid, none) = (row("101"), row("102"), row("11"), row("null"));
    assert_eq!(plugin.change(&format!("r T {big}")).unwrap(), [format!("r BIG {big}")]);
    assert_eq!(
        plugin.change(&format!("u T {big} {bigger}")).unwrap(),
        [format!("u BIG {big} {bigger}")]
    );
    assert_eq!(
        plugin.change(&format!("u T {big} {mid}")).unwrap(),
        [format!("d BIG {big}"), format!("c T_MID {mid}")]
    );
    assert_eq!(plugin.change(&format!("d T {none}")).unwrap(), [format!("d REST {none}")]);
    assert_eq!(plugin.change("t T").unwrap(), ["t BIG", "t T_MID", "t REST"]);
    assert_eq!(
        ["BIG", "T_MID", "REST", "T"].map(|name| plugin.shape(name).is_some()),
        [true, true, true, false]
    );
}

#[test]
fn with_no_default_a_row_stays_and_with_copy_every_row_does() {
    let (small, big) = (row("1"), row("101"));
    let change = format!("u T {small} {big}");
    assert_eq!(
        route(RULES, &["T"]).unwrap().change(&change).unwrap(),
        [format!("d T {small}"), format!("c BIG {big}")]
    );
    let mut copying = route(&format!(r#"{RULES},"copy":true"#), &["T"]).unwrap();
    assert_eq!(copying.change(&change).unwrap(), [change, format!("c BIG {big}")]);
    assert_eq!(copying.change("t T").unwrap(), ["t T", "t BIG", "t T_MID"]);
}

#[test]
fn a_row_whose_old_value_is_unknown_leaves_every_other_table() {
    let (mut plugin, big) = (route(RULES, &["T"]).unwrap(), row("101"));
    assert_eq!(
        plugin.change(&format!(r#"u T {{"ID":1}} {big}"#)).unwrap(),
        [r#"d T_MID {"ID":1}"#, r#"d T {"ID":1}"#, &format!(r#"u BIG {{"ID":1}} {big}"#)]
    );
}

#[test]
fn a_row_cannot_move_without_all_its_columns() {
    let error = route(RULES, &["T"]).unwrap().change(r#"u T {"ID":1,"N":1} {"ID":1,"N":101}"#);
    assert!(error.unwrap_err().to_string().contains("does not carry column LOB"));
}

#[test]
fn what_would_mix_or_double_rows_is_refused() {
    let refusal = |config: &str, names| route(config, names).err().unwrap().to_string();
    assert!(refusal(RULES, &["T", "U"]).contains("TEST.T and TEST.U would both go to TEST.BIG"));
    assert!(
        refusal(&format!(r#"{RULES},"default":"t","copy":true"#), &["T"])
            .contains("`copy` keeps whole")
    );
}
