use std::collections::BTreeMap;

use plugin_sdk::testing::{Harness, table};
use plugin_sdk::{Column, Result, Shape, Type};
use serde_json::{Value, json};

const JOIN: &str = r#""table":"o","with":"p","on":{"pid":"id"},"columns":{"PN":"name"}"#;

fn orders() -> Shape {
    table("O", &["ID"], &[("ID", Type::Integer), ("PID", Type::Decimal), ("NOTE", Type::Text)])
}

fn products() -> Shape {
    table("P", &["ID"], &[("ID", Type::Integer), ("NAME", Type::Text), ("KG", Type::Integer)])
}

fn enrich(config: &str) -> Result<Harness> {
    Harness::new::<super::Enrich>(&format!("{{{config}}}"), &[orders(), products()])
}

/// What the change gives, less the events of the right table.
fn joined(plugin: &mut Harness, change: &str) -> Vec<String> {
    plugin.change(change).unwrap().into_iter().filter(|event| &event[2..3] != "P").collect()
}

#[test]
fn a_product_change_rewrites_its_orders() {
    let mut plugin = enrich(JOIN).unwrap();
    let order = |name| format!(r#"{{"ID":1,"PID":7.0,"NOTE":"n","PN":{name}}}"#);
    let (none, saw, axe) = (order("null"), order("\"saw\""), order("\"axe\""));
    assert_eq!(
        joined(&mut plugin, r#"c O {"ID":1,"PID":7.0,"NOTE":"n"}"#),
        [format!("c O {none}")]
    );
    assert_eq!(
        plugin.change(r#"c P {"ID":7,"NAME":"saw","KG":1}"#).unwrap(),
        [r#"c P {"ID":7,"NAME":"saw","KG":1}"#.to_owned(), format!("u O {none} {saw}")]
    );
    assert!(joined(&mut plugin, r#"u P {"ID":7,"KG":1} {"ID":7,"KG":2}"#).is_empty());
    assert_eq!(
        joined(&mut plugin, r#"u P {"ID":7} {"ID":7,"NAME":"axe"}"#),
        [format!("u O {saw} {axe}")]
    );
    assert_eq!(joined(&mut plugin, r#"d P {"ID":7}"#), [format!("u O {axe} {none}")]);
}

#[test]
fn a_partial_update_is_completed_from_the_stored_row() {
    let mut plugin = enrich(&format!(r#"{JOIN},"into":"E","set":{{"V":2}}"#)).unwrap();
    plugin.change(r#"c O {"ID":1,"PID":7,"NOTE":"lob"}"#).unwrap();
    assert_eq!(
        plugin.change(r#"u O {"ID":1} {"ID":2}"#).unwrap(),
        [
            r#"u O {"ID":1} {"ID":2}"#,
            r#"u E {"ID":1,"PID":7,"NOTE":"lob","PN":null,"V":2} {"ID":2,"PID":7,"NOTE":"lob","PN":null,"V":2}"#
        ]
    );
}

#[test]
fn stored_rows_follow_ddl() {
    let mut plugin = enrich(JOIN).unwrap();
    plugin.change(r#"c O {"ID":1,"PID":7,"NOTE":"n"}"#).unwrap();
    let mut shape = orders();
    shape.columns[2].name = "MEMO".into();
    shape.columns[2].renamed_from = Some("NOTE".into());
    shape.columns.push(Column::new("NEW", Type::Text));
    plugin.reshape(&shape).unwrap();
    plugin.restart().unwrap();
    let output = joined(&mut plugin, r#"c P {"ID":7,"NAME":"saw"}"#);
    assert!(
        output[0].ends_with(r#"{"ID":1,"PID":7,"MEMO":"n","NEW":null,"PN":"saw"}"#),
        "{output:?}"
    );
}

#[test]
fn a_scoped_truncate_forgets_only_its_rows() {
    let mut plugin = enrich(JOIN).unwrap();
    plugin.change(r#"c O {"ID":1,"PID":7,"NOTE":"a"}"#).unwrap();
    plugin.change(r#"c O {"ID":2,"PID":7,"NOTE":"b"}"#).unwrap();
    assert_eq!(plugin.change(r#"t O {"NOTE":"a"}"#).unwrap(), [r#"t O {"NOTE":"a"}"#]);
    let output = joined(&mut plugin, r#"c P {"ID":7,"NAME":"saw"}"#);
    assert!(output.len() == 1 && output[0].contains(r#""ID":2"#), "{output:?}");
}

#[test]
fn constants_and_source_fields_need_no_state() {
    let mut plugin =
        enrich(r#""table":"p","set":{"R":"eu"},"from_source":{"AT":"commit_time"}"#).unwrap();
    assert_eq!(plugin.traits().fingerprint(), None);
    assert!(plugin.shape("P").unwrap().column("AT").unwrap().volatile);
    assert_eq!(
        plugin.change(r#"c P {"ID":7}"#).unwrap(),
        [r#"c P {"ID":7,"AT":"1970-01-01T00:00:00Z","R":"eu"}"#]
    );
    assert_eq!(plugin.change(r#"c O {"ID":7}"#).unwrap(), [r#"c O {"ID":7}"#]);
}

#[test]
fn a_join_that_could_be_wrong_is_refused() {
    for (from, to, message) in [
        (r#""pid":"id""#, r#""pid":"kg""#, "must cover the key"),
        (r#""pid":"id""#, r#""note":"id""#, "cannot be compared"),
        (r#""PN""#, r#""note""#, "already has a column"),
        (r#""with":"p""#, r#""with":"q""#, "no table matches `q`"),
        (r#""with":"p""#, r#""with":"p","into":"p""#, "already a table"),
    ] {
        let error = enrich(&JOIN.replace(from, to)).err().unwrap().to_string();
        assert!(error.contains(message), "{to}: {error}");
    }
}

type Table = BTreeMap<String, Value>;

/// Applies a joined event as a sink would, and checks that its old image is what the sink holds.
fn apply(target: &mut Table, event: &str) {
    let mut images = serde_json::Deserializer::from_str(&event[3..]).into_iter::<Value>().flatten();
    if event.starts_with('t') {
        target.clear();
    }
    if event.starts_with(['u', 'd']) {
        let before = images.next().unwrap();
        assert_eq!(target.remove(&before["ID"].to_string()), Some(before));
    }
    if let Some(after) = images.next() {
        assert_eq!(target.insert(after["ID"].to_string(), after), None);
    }
}

fn random_change(
    random: &mut fastrand::Rng,
    name: &str,
    rows: &mut Table,
    make: impl Fn(&mut fastrand::Rng) -> (String, Value),
) -> String {
    if random.u8(..100) == 0 {
        rows.clear();
        return format!("t {name}");
    }
    let ((old_key, _), (key, row)) = (make(random), make(random));
    let old_key = if rows.contains_key(&key) { key.clone() } else { old_key };
    match rows.remove(&old_key) {
        Some(old) if random.u8(..4) == 0 => format!("d {name} {old}"),
        old => {
            rows.insert(key, row.clone());
            old.map_or(format!("c {name} {row}"), |old| format!("u {name} {old} {row}"))
        }
    }
}

#[test]
fn a_composite_join_equals_a_recomputation_under_random_changes_and_restarts() {
    let text =
        |names: &[&'static str]| names.iter().map(|name| (*name, Type::Text)).collect::<Vec<_>>();
    let tables = [
        table("O", &["ID"], &text(&["ID", "A", "B"])),
        table("P", &["A", "B"], &text(&["A", "B", "NAME"])),
    ];
    // Parts that would collide if they were only run together.
    let part = |random: &mut fastrand::Rng| ["", "x", "xx"][random.usize(..3)];
    for (seed, kind) in (0..40).zip(["left", "inner"].into_iter().cycle()) {
        let config = json!({"table": "o", "with": "p", "on": {"a": "a", "b": "b"}, "columns": {"PN": "name"}, "join": kind});
        let mut plugin = Harness::new::<super::Enrich>(&config.to_string(), &tables).unwrap();
        let random = &mut fastrand::Rng::with_seed(seed);
        let (mut orders, mut products, mut target) = (Table::new(), Table::new(), Table::new());
        for _ in 0..400 {
            let change = if random.bool() {
                random_change(random, "O", &mut orders, |random| {
                    let (id, b) = (
                        json!(random.u8(..20).to_string()),
                        (random.u8(..8) > 0).then(|| part(random)),
                    );
                    (id.to_string(), json!({"ID": id, "A": part(random), "B": b}))
                })
            } else {
                random_change(random, "P", &mut products, |random| {
                    let (a, b) = (part(random), part(random));
                    (json!([a, b]).to_string(), json!({"A": a, "B": b, "NAME": part(random)}))
                })
            };
            joined(&mut plugin, &change).iter().for_each(|event| apply(&mut target, event));
            if random.u8(..30) == 0 {
                plugin.restart().unwrap();
            }
            let expected = orders.iter().filter_map(|(id, order)| {
                let product = products.get(&json!([order["A"], order["B"]]).to_string());
                let mut row = order.clone();
                row["PN"] = product.map_or(Value::Null, |product| product["NAME"].clone());
                (product.is_some() || kind == "left").then(|| (id.clone(), row))
            });
            assert_eq!(target, expected.collect(), "seed {seed}, after {change}");
        }
    }
}
