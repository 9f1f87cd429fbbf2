mod capture;
mod gateway;
mod job;
mod kafka;
mod mock_kafka;
mod mysql;
mod oracle;
pub mod plugins;
pub mod proxy;
mod search;
mod server;
mod shop;
mod source;
pub mod tls;
mod writers;

use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

pub use self::capture::{Capture, Redo, Table};
pub use self::gateway::Gateway;
pub use self::job::{Job, Outcome, Running};
pub use self::kafka::{Kafka, PARTITIONS};
pub use self::mock_kafka::MockKafka;
pub use self::mysql::Mysql;
pub use self::oracle::{Oracle, PRINT};
pub use self::search::{Search, request};
pub use self::server::{Release, Server};
pub use self::shop::Shop;
pub(crate) use self::source::on_releases;
pub use self::source::{Source, USER, assert_same_rows};
pub use self::writers::Writers;

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

/// A `[[transform]]` section; `config` is the inside of an inline table.
pub fn transform(plugin: &str, config: &str) -> String {
    format!("[[transform]]\nplugin = \"{plugin}\"\nconfig = {{ {config} }}\n")
}

/// The limit only keeps a broken test from hanging.
#[track_caller]
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(300), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Runs a program that must succeed, and gives what it printed.
#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output =
        command.output().unwrap_or_else(|error| panic!("{command:?}: {error}; run ./dev test"));
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|own| String::from_utf8(own).unwrap());
    assert!(output.status.success(), "{command:?}: {stdout}{stderr}");
    stdout
}

/// `CDC_TEST_SEED` tries other histories and values.
pub fn seed(default: u64) -> u64 {
    std::env::var("CDC_TEST_SEED").map_or(default, |seed| seed.parse().unwrap())
}

fn signal(child: &Child, name: &str) {
    let kill = format!("kill -{name} {}", child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

fn setting(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| {
        panic!("{variable} is not set: run ./dev test, or ./dev up and what it prints")
    })
}

/// For a database or an index that no other test uses.
fn unique_name() -> String {
    format!("test_{:016x}", fastrand::u64(..))
}
