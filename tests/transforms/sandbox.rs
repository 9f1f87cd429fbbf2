//! Tests the sandbox with real modules that misbehave.

use sha2::{Digest, Sha256};

use crate::support::plugins::{UNRULY, build_python, job_with_plugin};
use crate::support::{Mysql, Outcome};

const STATEFUL: &str = "config = { stateful = true }\n";

/// A dry run, in which the second of three rows asks for `action`.
fn run_action(action: &str, keys: &str) -> Outcome {
    let (job, table, mut capture) = job_with_plugin(&UNRULY, keys);
    job.print(
        capture.commit(["1|rest", &format!("2|{action}"), "3|rest"].map(|row| table.insert(row))),
    )
}

/// Asserts that the run stops, naming the plugin, the event and these words, and writes nothing of
/// the batch.
#[track_caller]
fn stops(action: &str, keys: &str, words: &[&str]) {
    let outcome =
        run_action(action, keys).stops(&["transform p: S.T (ID=2) at SCN 3: "]).stops(words);
    assert_eq!(outcome.stdout, "");
}

#[track_caller]
fn refuses(module: &[u8], keys: &str, words: &[&str]) {
    let (job, _, capture) = job_with_plugin(module, keys);
    job.print(&capture).refuses(&["job.toml:"]).refuses(words);
}

#[test]
fn an_error() {
    stops("fail", "", &["it was told to"]);
}

#[test]
fn a_panic() {
    let source = include_str!("../plugins/unruly.rs");
    let line = source.lines().position(|line| line.contains("panic!")).unwrap() + 1;
    stops("panic", "", &["it was told to", &format!("src/lib.rs:{line}:")]);
}

#[test]
fn an_endless_loop() {
    for state in ["", STATEFUL] {
        stops("loop", &format!("{state}limits.deadline = \"1s\""), &["deadline of 1s"]);
    }
    stops("rescan", &format!("{STATEFUL}limits.deadline = \"1s\""), &["deadline of 1s"]);
}

#[test]
fn allocation_without_end() {
    stops("grow", "limits.memory = \"16 MiB\"", &["16.0 MiB of memory", "limits.memory"]);
}

#[test]
fn deep_recursion() {
    stops("recurse", "limits.stack = \"64 KiB\"", &["limits.stack"]);
    run_action("recurse", "limits.stack = \"64 MiB\"").succeeds();
    refuses(&UNRULY, "limits.stack = \"1 GiB\"", &["job.toml:6", "16 KiB to 64"]);
}

#[test]
fn a_table_too_large() {
    refuses(&UNRULY, "limits.table = 3", &["transform p", "limits.table"]);
}

#[test]
fn a_module_too_large() {
    refuses(&UNRULY, "limits.module = \"1 KiB\"", &["p.wasm is larger than", "limits.module"]);
}

#[test]
fn a_flood_of_events() {
    stops("multiply", "limits.output = \"1 MiB\"", &["limits.output"]);
}

#[test]
fn a_flood_of_shapes() {
    stops("shapes", "limits.memory = \"16 MiB\"", &["of table shapes"]);
}

#[test]
fn a_flood_of_log_lines() {
    let log = run_action("chatter", "limits.log_rate = 3").succeeds().stderr;
    let before_warning = log.split_once("logs more than 3 lines a second").unwrap().0;
    assert_eq!(before_warning.matches("transform p: one ERROR  [2Jforged\n").count(), 3, "{log}");
    assert!(log.lines().count() < 1000, "{log}");
}

#[test]
fn a_flood_of_state() {
    stops("hoard", &format!("{STATEFUL}limits.state_writes = \"1 MiB\""), &["limits.state_writes"]);
    stops(
        "big read",
        &format!("{STATEFUL}limits.memory = \"16 MiB\""),
        &["more state at once", "limits.memory"],
    );
}

#[test]
fn a_state_value_too_large() {
    stops(
        "big value",
        &format!("{STATEFUL}limits.state_value = \"1 MiB\""),
        &["limits.state_value"],
    );
    stops("big value", "", &["its traits say that it keeps none"]);
}

#[test]
fn broken_json() {
    stops("bad json", "", &["it emitted a malformed event"]);
    stops("bad text", "", &["not UTF-8"]);
}

#[test]
fn a_malformed_event() {
    stops("bad event", "", &["do not fit its op"]);
    stops("lose key", "", &["without its key column ID"]);
    stops("bookmark", "", &["an empty line of its own"]);
}

#[test]
fn an_import_that_is_not_offered() {
    let component =
        |name| format!(r#"(component (import "{name}" (instance (export "get" (func)))))"#);
    for (text, words) in [
        (r#"(module (import "env" "system" (func)))"#.into(), ["`env.system`", "does not offer"]),
        (component("acme:net/http"), ["`acme:net/http`", "does not offer"]),
        (component("cdc-run:plugin/host@2.0.0"), ["host@2.0.0", "a newer cdc-run"]),
    ] {
        refuses(&wat::parse_str(text).unwrap(), "", &[&["transform p"], &words[..]].concat());
    }
}

#[test]
fn a_file_that_is_no_plugin() {
    refuses(b"fn main() {}", "", &["job.toml:4", "not WebAssembly"]);
    refuses(b"\0asm\x01\0\0\0", "", &["not a plugin"]);
    refuses(&UNRULY[..UNRULY.len() / 2], "", &["not a plugin"]);
}

#[test]
fn a_file_other_than_the_pinned_one() {
    let digest = hex::encode(Sha256::digest(&*UNRULY));
    run_action("rest", &format!("sha256 = \"{}\"", digest.to_uppercase())).succeeds();
    refuses(&UNRULY, &format!("sha256 = \"{}\"", "0".repeat(64)), &["job.toml:6", "pins", &digest]);
}

#[test]
fn a_fault_that_no_one_event_causes_names_their_range() {
    let (job, table, mut capture) = job_with_plugin(&UNRULY, "limits.output = \"1 KiB\"");
    capture.commit((1..=20).map(|id| table.insert(&format!("{id}|rest"))));
    job.print(&capture).stops(&["21 events up to S.T (ID=20)", "none of which fails alone"]);
}

#[test]
fn one_event_can_give_more_output_than_the_plugin_has_memory() {
    let (job, table, mut capture) =
        job_with_plugin(&UNRULY, "limits.memory = \"16 MiB\"\n[[sink]]\ntype = \"discard\"");
    let log = job.run(capture.commit([table.insert("1|multiply")])).succeeds().stderr;
    assert!(log.contains("took 300000 changes"), "{log}");
}

#[test]
fn an_undeclared_column_arrives_and_a_failed_call_leaves_no_state() {
    let mysql = Mysql::new();
    let (job, table, mut capture) =
        job_with_plugin(&UNRULY, &format!("{STATEFUL}{}", mysql.sink("")));
    job.run(capture.commit([table.insert("1|rest")])).succeeds();
    job.run(capture.clone().commit([table.insert("2|rest"), table.insert("3|lose key")]))
        .stops(&[]);
    job.run(capture.commit([table.insert("2|rest")])).succeeds();
    assert_eq!(mysql.rows("SELECT ID, ROUND(`COUNT`) FROM T"), ["1|1", "2|2"]);
}

#[test]
fn wasi_gives_nothing_of_the_host() {
    let (job, table, mut capture) = job_with_plugin(&build_python("tests/plugins/prying.py"), "");
    let job = job.set("SECRET", "4711");
    let outcome = job.print(capture.commit([table.insert("1|rest"), table.insert("2|fail")]));
    let log = outcome.stops(&["S.T (ID=2)", "app.py", "ValueError: it was told to"]).stderr;
    let found = log.lines().filter_map(|line| line.split_once("INFO transform p: ")).take(7);
    assert_eq!(
        found.map(|(_, text)| text).collect::<Vec<_>>().join(", "),
        "variable None, file refused, folder refused, socket refused, sleep None, clock 0.0, random '0000'"
    );
}
