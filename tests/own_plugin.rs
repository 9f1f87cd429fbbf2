//! Plugins that are built outside the workspace, as a user would, and named by path.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use crate::examples::sample;
use crate::support::{Capture, Job, Mysql, Table, in_repository};

static UNRULY: LazyLock<Vec<u8>> = LazyLock::new(|| build("unruly"));

/// Builds the source in `tests/plugins` with the manifest that the manual gives.
fn build(name: &str) -> Vec<u8> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let (_turn, folder) = (ONE_AT_A_TIME.lock(), tempfile::tempdir().unwrap());
    let sdk = in_repository("plugin-sdk");
    let manifest = manual("toml")
        .replace("order-total", name)
        .replace("../cdc-run/plugin-sdk", sdk.to_str().unwrap());
    fs::write(folder.path().join("Cargo.toml"), manifest).unwrap();
    // The versions that the workspace has already fetched.
    fs::copy(in_repository("Cargo.lock"), folder.path().join("Cargo.lock")).unwrap();
    fs::create_dir(folder.path().join("src")).unwrap();
    fs::write(folder.path().join("src/lib.rs"), source(name)).unwrap();
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("plugins");
    let built = Command::new(env!("CARGO"))
        .args(["build", "--offline", "--release", "--target", "wasm32-unknown-unknown"])
        .env("CARGO_TARGET_DIR", &target)
        .current_dir(&folder)
        .output()
        .unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    fs::read(target.join(format!("wasm32-unknown-unknown/release/{}.wasm", name.replace('-', "_"))))
        .unwrap()
}

fn source(name: &str) -> String {
    match name {
        "order-total" => manual("rust"),
        _ => fs::read_to_string(in_repository(&format!("tests/plugins/{name}.rs"))).unwrap(),
    }
}

/// The manual's first block of code in a language.
fn manual(language: &str) -> String {
    let page = fs::read_to_string(in_repository("docs/writing-plugins.md")).unwrap();
    page.split_once(&format!("```{language}\n")).unwrap().1.split_once("```").unwrap().0.into()
}

fn unruly(rest: &str) -> (Job, Table, Capture) {
    let job = Job::new(&format!("[[transform]]\nplugin = \"unruly.wasm\"\n{rest}\n"));
    job.write("unruly.wasm", &*UNRULY);
    let table = Table::new("S.T", "ID", "ID NUMBER(9); DO VARCHAR2(9)");
    let capture = Capture::of(&[&table]);
    (job, table, capture)
}

#[test]
fn the_manuals_plugin_runs_with_no_rebuild() {
    let job = Job::new(
        "[[transform]]\nplugin = \"total.wasm\"\ntables = [\"orders\"]\nconfig = { tax_rate = 0.1 }",
    );
    job.write("total.wasm", build("order-total"));
    let printed = job.print(&sample()).succeeds().stdout;
    assert!(
        printed.contains("PRICE=29.71  PRODUCT_ID=102  ORDER_STATUS=0  TOTAL=32.681\n"),
        "{printed}"
    );
    job.edit("tax_rate", "tax");
    job.print(&sample()).refuses(&["job.toml:7", "unknown key `tax`"]);
}

#[test]
fn a_plugin_that_misbehaves_stops_the_run_with_the_cause() {
    for (deed, limits, words) in [
        ("fail", "", &["S.T", "ID=2", "it was told to"][..]),
        ("panic", "", &["ID=2", "it was told to", "src/lib.rs"]),
        ("loop", "deadline = \"300ms\"", &["deadline of 300ms"]),
        ("grow", "memory = \"16 MiB\"", &["limits.memory"]),
        ("multiply", "output = \"1 MiB\"", &["limits.output"]),
        ("lose key", "", &["without its key column ID"]),
    ] {
        let (job, table, mut capture) = unruly(&format!("limits = {{ {limits} }}"));
        capture.commit([table.insert("1|rest"), table.insert(&format!("2|{deed}"))]);
        assert_eq!(job.print(&capture).stops(words).stops(&["transform unruly"]).stdout, "");
    }
}

#[test]
fn one_event_can_give_more_output_than_the_plugin_has_memory() {
    let (job, table, mut capture) =
        unruly("limits = { memory = \"16 MiB\" }\n[[sink]]\ntype = \"discard\"");
    let log = job.run(capture.commit([table.insert("1|multiply")])).succeeds().stderr;
    assert!(log.contains("took 300000 changes"), "{log}");
}

#[test]
fn an_undeclared_column_arrives_and_a_failed_call_leaves_no_state() {
    let mysql = Mysql::new();
    let (job, table, mut capture) = unruly(&mysql.sink(""));
    job.run(capture.commit([table.insert("1|rest")])).succeeds();
    job.run(capture.clone().commit([table.insert("2|rest"), table.insert("3|fail")])).stops(&[]);
    job.run(capture.commit([table.insert("2|rest")])).succeeds();
    assert_eq!(mysql.rows("SELECT ID, ROUND(`COUNT`) FROM T"), ["1|1", "2|2"]);
}

#[test]
fn a_file_that_is_no_plugin_is_refused() {
    let (job, _, capture) = unruly("");
    for (contents, cause) in [
        (&b"fn main() {}"[..], "not WebAssembly"),
        (b"\0asm\x01\0\0\0", "not a plugin"),
        (&UNRULY[..UNRULY.len() / 2], "not a plugin"),
    ] {
        job.write("unruly.wasm", contents);
        job.print(&capture).refuses(&["job.toml:4", cause]);
    }
}
