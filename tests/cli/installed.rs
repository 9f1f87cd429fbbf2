//! Tests what comes with the binary: an example, the schema, and shell completions.

use std::fs;
use std::process::Command;

use crate::support::{Job, in_repository, output_of};

#[test]
fn the_example_runs_as_its_message_says_and_overwrites_nothing() {
    let job = Job::from_file("");
    let advice = job.command(&["init", "."]).wait().succeeds().stdout;
    let command = advice.lines().find_map(|line| line.trim().strip_prefix("cdc-run ")).unwrap();
    let printed = job.command(&command.split(' ').collect::<Vec<_>>()).wait().succeeds().stdout;
    assert!(printed.contains(r#"product_name="burr grinder""#));
    job.write("orders.toml", "mine");
    job.command(&["init", "."]).wait().refuses(&["orders.toml is already there"]);
    assert_eq!(fs::read_to_string(job.path("orders.toml")).unwrap(), "mine");
}

#[test]
fn the_schema_takes_every_example_and_no_slip() {
    let job = Job::from_file(
        "[http]\nlisten = ':1'\n[source]\ntype = 'oracle'\nstart = { scn = 1 }\ntimeout = '1m'\n\
         [[transform]]\nplugin = 'p.wasm'\non_error = 'dead-letter'\nlimits = { memory = '1 GiB', deadline = '1s' }\n\
         [[sink]]\ntype = 'elasticsearch'\nurl = ['a', 'b']\non_delete = { set = { gone = true } }\ncase = 'lower'\n",
    );
    job.write("schema.json", job.command(&["schema"]).wait().succeeds().stdout);
    let check = || {
        let mut command = Command::new("check-jsonschema");
        command.arg("--schemafile").args(["schema.json", "job.toml"].map(|name| job.path(name)));
        command
    };
    let examples =
        fs::read_dir(in_repository("pipelines")).unwrap().map(|entry| entry.unwrap().path());
    let examples = examples.filter(|path| path.extension() == Some("toml".as_ref()));
    output_of(check().args(examples).arg(in_repository("tests/stored/enriched-orders.toml")));
    for (right, wrong) in [("case", "kase"), ("'dead-letter'", "'skip'"), ("'oracle'", "'file'")] {
        job.edit(right, wrong);
        assert_eq!(check().output().unwrap().status.code(), Some(1), "{wrong}");
        job.edit(wrong, right);
    }
}

#[test]
fn bash_completes_a_command() {
    let job = Job::from_file("");
    job.write("completions", job.command(&["completions", "bash"]).wait().succeeds().stdout);
    let script = r#"source "$0"; COMP_WORDS=(cdc-run sta) COMP_CWORD=1
        $(complete -p cdc-run | sed -E 's/.*-F (\S+).*/\1/') cdc-run sta cdc-run; echo "${COMPREPLY[@]}""#;
    assert_eq!(
        output_of(Command::new("bash").args(["-c", script]).arg(job.path("completions"))),
        "status\n"
    );
}
