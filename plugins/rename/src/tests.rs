//! Tests the plugin `rename`, with its merges of shards.

use plugin_sdk::testing::{Harness, table};
use plugin_sdk::{Result, Shape, Type};

fn rename(config: &str, tables: &[Shape]) -> Result<Harness> {
    Harness::new::<super::Rename>(config, tables)
}

fn orders() -> [Shape; 1] {
    [table("ORDERS", &["ID"], &[("ID", Type::Integer), ("A", Type::Text), ("B", Type::Text)])]
}

fn shards() -> [Shape; 2] {
    [
        table("S1", &["ID"], &[("ID", Type::Integer), ("A", Type::Text)]),
        table("S2", &["ID"], &[("ID", Type::Decimal), ("B", Type::Text)]),
    ]
}

#[test]
fn key_and_shape_follow_the_rows() {
    let config = r#"{"columns":{"id":"OrderId"},"drop":["b"],"case":"lower","table":"x_{table}"}"#;
    let mut plugin = rename(config, &orders()).unwrap();
    let shape = plugin.shape("x_ORDERS").unwrap();
    assert_eq!(shape.key, ["OrderId"]);
    assert!(shape.column_names().eq(["OrderId", "a"]));
    assert_eq!(
        plugin.change(r#"u ORDERS {"ID":1,"A":"x","B":"y"} {"ID":2,"A":"z"}"#).unwrap(),
        [r#"u x_ORDERS {"OrderId":1,"a":"x"} {"OrderId":2,"a":"z"}"#]
    );
}

#[test]
fn two_columns_can_swap_names() {
    let mut plugin = rename(r#"{"columns":{"A":"B","B":"A"}}"#, &orders()).unwrap();
    let output = plugin.change(r#"c ORDERS {"ID":1,"A":"a","B":"b"}"#).unwrap();
    assert_eq!(output, [r#"c ORDERS {"ID":1,"B":"a","A":"b"}"#]);
}

#[test]
fn keep_drops_the_rest() {
    let mut plugin = rename(r#"{"keep":["id","b"]}"#, &orders()).unwrap();
    let output = plugin.change(r#"c ORDERS {"ID":1,"A":"a","B":"b"}"#).unwrap();
    assert_eq!(output, [r#"c ORDERS {"ID":1,"B":"b"}"#]);
}

#[test]
fn origin_joins_the_key_and_scopes_a_truncate() {
    let mut plugin = rename(r#"{"table":"ALL","origin":"SHARD"}"#, &shards()).unwrap();
    let shape = plugin.shape("ALL").unwrap();
    assert_eq!(shape.key, ["SHARD", "ID"]);
    assert_eq!(shape.column("ID").unwrap().kind, Type::Decimal);
    assert_eq!(
        plugin.change(r#"c S1 {"ID":1,"A":"a"}"#).unwrap(),
        [r#"c ALL {"ID":1,"A":"a","SHARD":"TEST.S1","B":null}"#]
    );
    assert_eq!(plugin.change("t S2").unwrap(), [r#"t ALL {"SHARD":"TEST.S2"}"#]);
}

#[test]
fn a_scope_follows_its_column() {
    let mut plugin = rename(r#"{"case":"lower"}"#, &orders()).unwrap();
    assert_eq!(plugin.change(r#"t ORDERS {"A":"x"}"#).unwrap(), [r#"t ORDERS {"a":"x"}"#]);
}

#[test]
fn a_truncate_stops_under_disjoint_keys() {
    let mut plugin = rename(r#"{"table":"ALL","keys_disjoint":true}"#, &shards()).unwrap();
    assert!(plugin.change("t S1").unwrap_err().to_string().contains("TEST.S1 was truncated"));
}

#[test]
fn what_would_lose_rows_or_values_is_refused() {
    for (config, message) in [
        (r#"{"table":"ALL"}"#, "would both become"),
        (r#"{"drop":["id"]}"#, "part of the key"),
        (r#"{"columns":{"A":"ID"}}"#, "two columns named ID"),
        (r#"{"drop":["idd"]}"#, "did you mean `ID`?"),
        (r#"{"table":"{tabel}"}"#, "may hold only"),
    ] {
        let error = rename(config, &shards()).err().unwrap().to_string();
        assert!(error.contains(message), "{config}: {error}");
    }
}

fn shard(name: &str, key: &[&str], value: (&str, Type)) -> Shape {
    let mut shape = table(name, key, &[("ID", Type::Integer), value]);
    shape.columns.iter_mut().for_each(|column| column.nullable = false);
    shape
}

fn merged() -> Harness {
    let shards = ["S1", "S2"].map(|name| shard(name, &["ID"], ("V", Type::Integer)));
    rename(r#"{"table":"ALL","origin":"O"}"#, &shards).unwrap()
}

#[test]
fn shards_change_a_type_one_after_the_other() {
    for (kind, merged_kind, json) in [
        (Type::Text, Type::Text, r#""7""#),
        (Type::Date, Type::Text, r#""7""#),
        (Type::Bytes, Type::Bytes, r#""Nw==""#),
        (Type::Decimal, Type::Decimal, "7"),
    ] {
        let mut plugin = merged();
        plugin.reshape(&shard("S1", &["ID"], ("V", kind))).unwrap();
        assert_eq!(plugin.shape("ALL").unwrap().column("V").unwrap().kind, merged_kind);
        assert_eq!(
            plugin.change(r#"c S2 {"ID":1,"V":7}"#).unwrap(),
            [format!(r#"c ALL {{"ID":1,"V":{json},"O":"TEST.S2"}}"#)]
        );
        plugin.reshape(&shard("S2", &["ID"], ("V", kind))).unwrap();
        assert_eq!(plugin.shape("ALL").unwrap().column("V").unwrap().kind, kind);
    }
}

#[test]
fn shards_change_their_key_one_after_the_other() {
    let mut plugin = merged();
    plugin.reshape(&shard("S1", &["V"], ("V", Type::Integer))).unwrap();
    assert_eq!(plugin.shape("ALL").unwrap().key, ["O", "V", "ID"]);
    let insert = r#"{"op":"c","schema":"TEST","table":"S2","key":["ID"],"after":{"ID":1,"V":7}}"#;
    assert!(plugin.process(insert).unwrap()[0].contains(r#""key":["O","V","ID"]"#));
    plugin.reshape(&shard("S2", &["V"], ("V", Type::Integer))).unwrap();
    assert_eq!(plugin.shape("ALL").unwrap().key, ["O", "V"]);
}

#[test]
fn the_first_shard_to_rename_a_column_does_so_for_all_even_across_a_restart() {
    let renamed = |name| {
        let mut shape = shard(name, &["ID"], ("W", Type::Integer));
        shape.columns[1].renamed_from = Some("V".into());
        shape
    };
    let second = |plugin: &Harness| plugin.shape("ALL").unwrap().columns[1].clone();
    let mut plugin = merged();
    plugin.reshape(&renamed("S1")).unwrap();
    assert_eq!(second(&plugin).renamed_from.as_deref(), Some("V"));
    plugin.reshape(&shard("S1", &["ID"], ("W", Type::Integer))).unwrap();
    plugin.restart().unwrap();
    let expected = [r#"c ALL {"ID":1,"W":7,"O":"TEST.S2"}"#];
    assert_eq!(plugin.change(r#"c S2 {"ID":1,"V":7}"#).unwrap(), expected);
    plugin.reshape(&renamed("S2")).unwrap();
    assert_eq!((&*second(&plugin).name, second(&plugin).renamed_from), ("W", None));
    assert_eq!(plugin.change(r#"c S2 {"ID":1,"W":7}"#).unwrap(), expected);
}
