//! Tests the plugin `nest`.

#[path = "../../stored-rows/testing/changes.rs"]
mod changes;
#[path = "../../stored-rows/testing/ddl.rs"]
mod ddl;

use plugin_sdk::testing::{Harness, table};
use plugin_sdk::{Column, Event, Result, Shape, Type};
use serde_json::{Value, json};

use self::changes::{RowGenerator, Rows};

const NEST: &str = r#""table":"o","with":"l","on":{"id":"oid"},"as":"LINES""#;

fn lines() -> Shape {
    table("L", &["N"], &[("N", Type::Integer), ("OID", Type::Integer), ("SKU", Type::Text)])
}

fn nest(config: &str) -> Result<Harness> {
    let orders = table("O", &["ID"], &[("ID", Type::Integer), ("NOTE", Type::Text)]);
    Harness::new::<super::Nest>(&format!("{{{config}}}"), &[orders, lines()])
}

/// The new image of each order that the change gives.
fn orders_after(plugin: &mut Harness, change: &str) -> Vec<String> {
    let output = plugin.change(change).unwrap().into_iter().filter(|event| &event[2..3] == "O");
    output.map(|event| event.rsplit_once(' ').unwrap().1.to_owned()).collect()
}

#[test]
fn lines_come_change_move_and_go() {
    let mut plugin = nest(&format!(r#"{NEST},"columns":["sku"]"#)).unwrap();
    let order = |id: u8, skus: &[&str]| {
        let lines: Vec<Value> = skus.iter().map(|sku| json!({ "SKU": sku })).collect();
        format!(r#"{{"ID":{id},"NOTE":"n","LINES":{}}}"#, json!(lines))
    };
    for (change, expected) in [
        (r#"c L {"N":10,"OID":1,"SKU":"saw"}"#, vec![]),
        (r#"c O {"ID":1,"NOTE":"n"}"#, vec![order(1, &["saw"])]),
        (r#"c O {"ID":2,"NOTE":"n"}"#, vec![order(2, &[])]),
        (r#"c L {"N":9,"OID":1,"SKU":"axe"}"#, vec![order(1, &["axe", "saw"])]),
        (r#"u L {"N":9} {"N":9,"SKU":"awl"}"#, vec![order(1, &["awl", "saw"])]),
        (r#"u L {"N":9} {"N":8}"#, vec![]),
        (r#"u L {"N":8} {"N":8,"OID":2}"#, vec![order(1, &["saw"]), order(2, &["awl"])]),
        (r#"d L {"N":10}"#, vec![order(1, &[])]),
        (r#"t L {"SKU":"saw"}"#, vec![]),
        (r#"t L {"SKU":"awl"}"#, vec![order(2, &[])]),
        (r#"u O {"ID":2} {"ID":2}"#, vec![order(2, &[])]),
    ] {
        assert_eq!(orders_after(&mut plugin, change), expected, "{change}");
    }
}

#[test]
fn ddl_on_the_lines_rewrites_the_arrays_or_stops() {
    let mut plugin = nest(NEST).unwrap();
    plugin.change(r#"c O {"ID":1,"NOTE":"n"}"#).unwrap();
    plugin.change(r#"c L {"N":1,"OID":1,"SKU":"saw"}"#).unwrap();
    let mut reshape = |shape: &Shape| {
        let mut line = String::new();
        Event::of_shape(shape)?.write_line(&mut line);
        plugin.process(&line)
    };
    let mut shape = lines();
    (shape.columns[2].name, shape.columns[2].renamed_from) = ("ITEM".into(), Some("SKU".into()));
    shape.columns.push(Column::new("QTY", Type::Integer));
    assert_eq!(
        reshape(&shape).unwrap()[2],
        r#"{"op":"u","schema":"TEST","table":"O","key":["ID"],"before":{"ID":1,"NOTE":"n","LINES":[{"N":1,"OID":1,"SKU":"saw"}]},"after":{"ID":1,"NOTE":"n","LINES":[{"N":1,"OID":1,"ITEM":"saw","QTY":null}]}}"#
    );
    assert_eq!(reshape(&shape).unwrap().len(), 1);
    shape.columns.push(Column::new("TAX", Type::Integer));
    shape.columns[4].backfilled = true;
    assert!(reshape(&shape).unwrap_err().to_string().contains("never gave the value of TAX"));
}

#[test]
fn mistakes_are_named() {
    for (from, to, message) in [
        (r#""oid""#, r#""sku""#, "cannot be compared"),
        (r#""oid""#, r#""old""#, "did you mean `OID`"),
        ("LINES", "note", "already has a column"),
        (r#""l""#, r#""o""#, "needs `into`"),
        (r#""as""#, r#""order_by":["skew desc"],"as""#, "no column `skew`"),
    ] {
        let error = nest(&NEST.replace(from, to)).err().unwrap().to_string();
        assert!(error.contains(message), "{to}: {error}");
    }
}

#[test]
fn it_equals_a_recomputation_under_random_changes_replays_and_restarts() {
    let numbers = |names: [&'static str; 3]| names.map(|name| (name, Type::Integer));
    let tables = [
        table("O", &["ID"], &numbers(["ID", "GROUP", "V"])),
        table("L", &["N"], &numbers(["N", "GROUP", "V"])),
    ];
    fn row(random: &mut fastrand::Rng, key: &str, keys: u8) -> (String, Value) {
        let (id, group) = (random.u8(..keys), random.u8(..6).checked_sub(1));
        (id.to_string(), json!({key: id, "GROUP": group, "V": random.u8(8..12)}))
    }
    let generators: [RowGenerator; 2] =
        [("O", |random| row(random, "ID", 8)), ("L", |random| row(random, "N", 25))];
    let config = json!({"table": "o", "with": "l", "on": {"group": "group"}, "as": "LINES", "order_by": ["v DESC"]});
    for seed in 0..40 {
        let mut plugin = Harness::new::<super::Nest>(&config.to_string(), &tables).unwrap();
        changes::check(&mut plugin, seed, generators, |[orders, lines]| {
            let nested = orders.iter().map(|(id, order)| {
                let is_match =
                    |line: &&Value| !order["GROUP"].is_null() && line["GROUP"] == order["GROUP"];
                let mut matching: Vec<&Value> = lines.values().filter(is_match).collect();
                matching.sort_by_key(|line| (-line["V"].as_i64().unwrap(), line["N"].as_i64()));
                let mut row = order.clone();
                row["LINES"] = json!(matching);
                (id.clone(), row)
            });
            nested.collect::<Rows>()
        });
    }
}

#[test]
fn it_equals_a_recomputation_under_random_ddl() {
    for seed in 0..100 {
        let (mut config, lists_a) =
            (json!({"table": "o", "with": "l", "on": {"ref": "ref"}, "as": "X"}), seed % 2 == 0);
        config["order_by"] = json!(["id"]);
        if lists_a {
            config["columns"] = json!(["id", "a"]);
        }
        let plugin = Harness::new::<super::Nest>(&config.to_string(), &ddl::shapes()).unwrap();
        ddl::check(plugin, seed, &|order, lines| {
            let matching =
                lines.rows.values().filter(|line| ddl::matches(&line["REF"], &order["REF"]));
            let mut matching: Vec<ddl::Row> = matching.cloned().collect();
            for line in matching.iter_mut().filter(|_| lists_a) {
                line.retain(|name, _| name == "ID" || Some(name) == lines.a.as_ref());
            }
            json!(matching)
        });
    }
}

#[test]
fn a_name_that_a_capture_gives_to_a_new_column_is_null_in_older_lines() {
    let (mut dropped, mut reused) = (lines(), lines());
    dropped.columns.pop();
    (reused.columns[2].kind, reused.columns[2].stale) = (Type::Integer, true);
    for shapes in [vec![dropped, reused.clone()], vec![reused]] {
        let mut plugin = nest(NEST).unwrap();
        plugin.change(r#"c L {"N":1,"OID":1,"SKU":"saw"}"#).unwrap();
        shapes.iter().for_each(|shape| plugin.reshape(shape).unwrap());
        assert_eq!(
            orders_after(&mut plugin, r#"c O {"ID":1,"NOTE":"n"}"#),
            [r#"{"ID":1,"NOTE":"n","LINES":[{"N":1,"OID":1,"SKU":null}]}"#]
        );
    }
}
