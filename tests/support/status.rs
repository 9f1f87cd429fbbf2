//! Reads the status of a running pipeline.

use serde_json::Value;

use super::{Job, Running};

pub fn status(job: &Job) -> Value {
    serde_json::from_str(
        &job.command(&["--log-format=json", "status", "job.toml", "--json"])
            .wait()
            .succeeds()
            .stdout,
    )
    .unwrap()
}

#[track_caller]
pub fn status_when(job: &Job, run: &mut Running, is_expected: impl Fn(&Value) -> bool) -> Value {
    let mut latest = Value::Null;
    run.until("its status is as expected", |_| {
        latest = status(job);
        is_expected(&latest)
    });
    latest
}

pub fn address(run: &mut Running) -> String {
    run.until_logged(" starts from ");
    let log = run.log();
    log.split_once("the status page is at ").unwrap().1.split_once("/\n").unwrap().0.into()
}
