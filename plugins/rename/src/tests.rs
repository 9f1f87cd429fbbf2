use plugin_sdk::testing::{Harness, table};
use plugin_sdk::{Result, Rows, Shape, Type};

fn rename(config: &str, tables: &[Shape]) -> Result<Harness> {
    Harness::new::<Rows<super::Rename>>(config, tables)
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
