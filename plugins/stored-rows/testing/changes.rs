//! Checks a join against a recomputation, under random changes to its two tables with restarts,
//! crashes and repeats. The plugin's output table is `O`, with the key `ID`.

use std::collections::BTreeMap;

use fastrand::Rng;
use plugin_sdk::testing::Harness;
use serde_json::Value;

/// Rows by their key.
pub type Rows = BTreeMap<String, Value>;
/// A table's name, and how to make a key and a row for it.
pub type RowGenerator = (&'static str, fn(&mut Rng) -> (String, Value));

pub fn check(
    plugin: &mut Harness,
    seed: u64,
    generators: [RowGenerator; 2],
    recompute: impl Fn(&[Rows; 2]) -> Rows,
) {
    let (random, mut tables, mut target) =
        (&mut Rng::with_seed(seed), [Rows::new(), Rows::new()], Rows::new());
    let (mut changes, mut checkpoint, mut since_checkpoint) =
        (Vec::<String>::new(), plugin.state(), Vec::new());
    for step in 0..400 {
        let side = random.usize(..2);
        changes.push(random_change(random, generators[side], &mut tables[side]));
        // As around a snapshot, the latest changes sometimes come twice.
        let repeated = if random.u8(..20) == 0 { random.usize(..changes.len().min(12)) } else { 0 };
        for (index, change) in
            changes.last().into_iter().chain(&changes[changes.len() - repeated..]).enumerate()
        {
            let output = plugin.change(change).unwrap();
            let joined = output.iter().filter(|event| &event[2..3] == "O");
            joined.for_each(|event| apply(&mut target, event, index > 0));
            since_checkpoint.push((change.clone(), output));
        }
        match random.u8(..30) {
            0 => plugin.restart().unwrap(),
            1..4 => (checkpoint, since_checkpoint) = (plugin.state(), Vec::new()),
            4 => {
                plugin.rewind(checkpoint.clone()).unwrap();
                for (change, output) in &since_checkpoint {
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
fn apply(target: &mut Rows, event: &str, may_be_unknown: bool) {
    let mut images = serde_json::Deserializer::from_str(&event[3..]).into_iter::<Value>().flatten();
    if event.starts_with('t') {
        target.clear();
    }
    if event.starts_with(['u', 'd']) {
        let before = images.next().unwrap();
        let stored = target.remove(&before["ID"].to_string());
        assert_eq!(stored.or(may_be_unknown.then(|| before.clone())), Some(before));
    }
    if let Some(after) = images.next() {
        assert_eq!(target.insert(after["ID"].to_string(), after), None);
    }
}

fn random_change(random: &mut Rng, (name, generate): RowGenerator, rows: &mut Rows) -> String {
    if random.u8(..100) == 0 {
        rows.clear();
        return format!("t {name}");
    }
    let ((old_key, _), (key, row)) = (generate(random), generate(random));
    let old_key = if rows.contains_key(&key) { key.clone() } else { old_key };
    match rows.remove(&old_key) {
        Some(old) if random.u8(..4) == 0 => format!("d {name} {old}"),
        old => {
            rows.insert(key, row.clone());
            old.map_or(format!("c {name} {row}"), |old| format!("u {name} {old} {row}"))
        }
    }
}
