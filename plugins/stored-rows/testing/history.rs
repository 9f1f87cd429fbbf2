//! Random changes to two tables, with restarts, crashes and repeats, for the tests of each plugin
//! that joins them. Its output table is `O`, with the key `ID`.

use std::collections::BTreeMap;

use fastrand::Rng;
use plugin_sdk::testing::Harness;
use serde_json::Value;

/// Rows by their key.
pub type Table = BTreeMap<String, Value>;
/// A table's name, and how to make a key and a row for it.
pub type Maker = (&'static str, fn(&mut Rng) -> (String, Value));

pub fn check(
    plugin: &mut Harness,
    seed: u64,
    makers: [Maker; 2],
    recompute: impl Fn(&[Table; 2]) -> Table,
) {
    let (random, mut tables, mut target) =
        (&mut Rng::with_seed(seed), [Table::new(), Table::new()], Table::new());
    let (mut changes, mut checkpoint, mut since) =
        (Vec::<String>::new(), plugin.state(), Vec::new());
    for step in 0..400 {
        let side = random.usize(..2);
        changes.push(random_change(random, makers[side], &mut tables[side]));
        // As around a snapshot, the latest changes sometimes come twice.
        let repeated = if random.u8(..20) == 0 { random.usize(..changes.len().min(12)) } else { 0 };
        for (index, change) in
            changes.last().into_iter().chain(&changes[changes.len() - repeated..]).enumerate()
        {
            let output = plugin.change(change).unwrap();
            let own = output.iter().filter(|event| &event[2..3] == "O");
            own.for_each(|event| apply(&mut target, event, index > 0));
            since.push((change.clone(), output));
        }
        match random.u8(..30) {
            0 => plugin.restart().unwrap(),
            1..4 => (checkpoint, since) = (plugin.state(), Vec::new()),
            4 => {
                plugin.rewind(checkpoint.clone()).unwrap();
                for (change, output) in &since {
                    assert_eq!(
                        plugin.change(change).unwrap(),
                        *output,
                        "seed {seed}, replaying {change}"
                    );
                }
            }
            _ => {}
        }
        assert_eq!(
            target,
            recompute(&tables),
            "seed {seed}, step {step}, after {:?}",
            changes.last()
        );
    }
}

/// Applies an event as a sink would, and checks that its old image is what the sink holds.
fn apply(target: &mut Table, event: &str, may_be_unknown: bool) {
    let mut images = serde_json::Deserializer::from_str(&event[3..]).into_iter::<Value>().flatten();
    if event.starts_with('t') {
        target.clear();
    }
    if event.starts_with(['u', 'd']) {
        let before = images.next().unwrap();
        let held = target.remove(&before["ID"].to_string());
        assert_eq!(held.or(may_be_unknown.then(|| before.clone())), Some(before));
    }
    if let Some(after) = images.next() {
        assert_eq!(target.insert(after["ID"].to_string(), after), None);
    }
}

fn random_change(random: &mut Rng, (name, make): Maker, rows: &mut Table) -> String {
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
