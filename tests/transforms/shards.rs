//! Tests that several instances of a plugin give exactly what one gives.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::events::{capture, change, insert};
use crate::support::plugins::UNRULY;
use crate::support::{Job, Outcome, seed, transform};

/// Enough for several batches. The first has the tables' shapes, so no shard gets any of it.
const EVENTS: usize = 16_000;
const PADDING: usize = 200;

/// Prints the events after the transforms, each with so many instances.
fn run(transforms: &[String], instances: usize, events: &[Value]) -> (Job, Outcome) {
    let sections =
        transforms.iter().map(|section| format!("{section}limits.instances = {instances}\n"));
    let job = capture(&(sections.collect::<String>() + "[[sink]]\ntype = 'print'\n"), events);
    job.write("p.wasm", &*UNRULY);
    let outcome = job.once();
    (job, outcome)
}

/// Returns the transforms whose shards' output has been used.
#[track_caller]
fn assert_is_as_with_one(transforms: &[String], events: &[Value]) -> Vec<String> {
    let [one, three] = [1, 3].map(|instances| run(transforms, instances, events).1.succeeds());
    assert!(one.stdout.lines().count() > EVENTS / 2 && !one.stderr.contains("instances"));
    let difference = one.stdout.lines().zip(three.stdout.lines()).find(|(one, three)| one != three);
    assert_eq!((difference, one.stdout.len()), (None, three.stdout.len()));
    let shared = three
        .stderr
        .lines()
        .filter_map(|line| line.strip_suffix(" shares its rows among 3 instances"));
    let mut names: Vec<String> =
        shared.filter_map(|line| Some(line.rsplit_once(' ')?.1.into())).collect();
    names.sort();
    names
}

fn unruly(keys: &str) -> [String; 1] {
    [format!("[[transform]]\nplugin = 'p.wasm'\n{keys}\n")]
}

/// Fifty rows take turns, and most of their changes have an action of that row's own.
fn actions(special: impl Fn(usize) -> Option<&'static str>) -> Vec<Value> {
    let event = |number: usize| {
        let action = special(number).map_or_else(|| format!("own {}", number % 50), String::from);
        insert(json!({"id": number % 50, "n": number, "DO": action, "text": "x".repeat(PADDING)}))
    };
    (0..EVENTS).map(event).collect()
}

fn shop_changes(rng: &mut Rng) -> Vec<Value> {
    let product = |id: u32, version: usize| json!({"id": id, "name": format!("{id} of {version}")});
    let mut events =
        Vec::from_iter((0..9).map(|id| change("products", Value::Null, product(id, 0))));
    let mut orders = BTreeMap::<u32, Value>::new();
    for number in 0..3 * EVENTS {
        let (id, row) = (rng.u32(..300), json!({"id": number, "text": "x".repeat(PADDING)}));
        let mut order = json!({"id": id, "product": rng.u32(..10), "price": rng.u32(..20), "text": row["text"]});
        events.push(match rng.u32(..5000) {
            0..2 => change("products", product(id % 9, 0), product(id % 9, number)),
            2 if number > 2 * EVENTS => {
                orders.clear();
                json!({"op": "t", "source": {"db": "s", "table": "orders"}})
            }
            3..6 if let Some(old) = orders.remove(&id) => {
                let free = (0..).find(|free| !orders.contains_key(free)).unwrap();
                order["id"] = free.into();
                orders.insert(free, order.clone());
                change("orders", old, order)
            }
            6..400 => change("visits", Value::Null, row),
            400..800 => change("notes", Value::Null, row),
            800..1500 if let Some(old) = orders.remove(&id) => change("orders", old, Value::Null),
            _ => change("orders", orders.insert(id, order.clone()).unwrap_or_default(), order),
        });
    }
    events
}

#[test]
fn a_filter_a_join_and_a_rename_give_the_same_events_in_the_same_order() {
    let join =
        "table = 'orders', with = 'products', on = { product = 'id' }, columns = { name = 'name' }";
    let transforms = [
        transform("filter", "where = 'price > 3'") + "tables = ['orders']\n",
        transform("enrich", join) + "tables = ['orders', 'products', 'notes']\n",
        transform("rename", "case = 'upper'"),
    ];
    let events = shop_changes(&mut Rng::with_seed(seed(1)));
    assert_eq!(assert_is_as_with_one(&transforms, &events), ["enrich", "filter", "rename"]);
}

#[test]
fn rows_that_use_each_others_state_get_one_instance() {
    let plugin = unruly("config = { stateful = true, shards = true }");
    for action in ["shared", "peek", "scan"] {
        // Only the row 1 peeks, and only the row 0 writes what it reads.
        let step = if action == "peek" { 50 } else { 7 };
        let events =
            actions(|number| (number > EVENTS * 3 / 4 && number % step == 1).then_some(action));
        assert_eq!(assert_is_as_with_one(&plugin, &events), ["p"], "{action}");
    }
}

#[test]
fn a_plugin_that_counts_its_shapes_gets_one_instance() {
    let plugin = unruly("config = { stateful = true, shards = true, versions = true }");
    assert_eq!(assert_is_as_with_one(&plugin, &actions(|_| None)), [""; 0]);
}

#[test]
fn a_plugin_whose_shapes_depend_on_earlier_ones_gets_one_instance() {
    // The new column lies beyond what the source reads ahead, so it gives a second shape.
    let mut events = [(); 3].map(|()| actions(|_| None)).concat();
    events[2 * EVENTS]["after"]["new"] = 1.into();
    assert_eq!(assert_is_as_with_one(&unruly("config.remembers = true"), &events), ["p"]);
}

#[test]
fn output_that_is_held_until_the_end_of_a_call_keeps_its_order() {
    // All later rows are held, so that their order does not depend on where the calls end.
    let mut events = actions(|_| None);
    for event in &mut events[EVENTS * 3 / 4..] {
        event["after"]["DO"] = format!("hold {}", event["after"]["id"]).into();
    }
    let plugin = unruly("config = { stateful = true, shards = true }");
    assert_eq!(assert_is_as_with_one(&plugin, &events), ["p"]);
}

#[test]
fn a_limit_stops_the_run_as_it_does_with_one_instance() {
    for limit in ["state_value = '1 MiB'", "state_writes = '2 MiB'"] {
        let events = actions(|number| (number == EVENTS - 93).then_some("big value"));
        let plugin =
            unruly(&format!("config = {{ stateful = true, shards = true }}\nlimits.{limit}"));
        let [one, three] = [1, 3].map(|instances| {
            let log = run(&plugin, instances, &events).1.stops(&["raise limits."]).stderr;
            log.lines().last().map(String::from)
        });
        assert_eq!(one, three);
    }
}

#[test]
fn an_undeclared_column_is_announced_once() {
    let events = actions(|number| (number > EVENTS / 2 && number % 90 == 0).then_some("add"));
    assert_eq!(assert_is_as_with_one(&unruly(""), &events), ["p"]);
}

#[test]
fn the_first_fault_stops_the_run() {
    let events = actions(|number| {
        [(EVENTS - 93, "fail"), (EVENTS - 2, "panic")]
            .into_iter()
            .find(|(at, _)| *at == number)
            .map(|(_, action)| action)
    });
    for keys in ["", "config = { stateful = true, shards = true }"] {
        let outcome =
            run(&unruly(keys), 3, &events).1.stops(&["transform p: s.t (id=7): it was told to"]);
        assert!(outcome.stderr.contains("among 3 instances"), "{}", outcome.stderr);
    }
}

#[test]
fn only_the_failing_rows_become_dead_letters() {
    let events = actions(|number| (number % 3000 == 2999).then_some("panic"));
    let plugin = unruly("on_error = 'dead-letter'");
    assert_eq!(assert_is_as_with_one(&plugin, &events), ["p"]);
    let letters = run(&plugin, 3, &events).0.call("dead-letters", &["list"]).succeeds().stdout;
    assert_eq!(letters.lines().count(), EVENTS / 3000);
}

#[test]
fn instances_that_a_plugin_cannot_have_are_refused() {
    let events = &actions(|_| None)[..1];
    run(&unruly("config.stateful = true"), 2, events)
        .1
        .refuses(&["transform p", "take out limits.instances"]);
    run(&unruly(""), 0, events).1.refuses(&["`instances` must be from 1 to 64"]);
}
