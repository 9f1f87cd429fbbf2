//! Holds what the end-to-end tests share: the binary's runner, servers, proxies and test data.

mod capture;
pub mod events;
pub mod examples;
mod gateway;
mod job;
mod kafka;
mod mock_kafka;
mod mysql;
mod oracle;
pub mod plugins;
mod postgres;
pub mod proxy;
mod search;
mod server;
mod shop;
mod source;
pub mod status;
pub mod tls;
mod writers;

use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

pub use self::capture::{Capture, OracleTable, Redo};
pub use self::gateway::KafkaGateway;
pub use self::job::{Job, Outcome, Running};
pub use self::kafka::{Kafka, PARTITIONS};
pub use self::mock_kafka::MockKafka;
pub use self::mysql::Mysql;
pub use self::oracle::Oracle;
pub(crate) use self::postgres::on_postgres_versions;
pub use self::postgres::{Postgres, PostgresServer};
pub use self::search::{OpenSearch, request};
pub use self::server::{MysqlServer, Release};
pub use self::shop::ShopPipeline;
pub(crate) use self::source::on_releases;
pub use self::source::{MysqlSource, USER, assert_same_rows};
pub use self::writers::Writers;

/// A sink that shows each change once, as a row.
pub const PRINT: &str = "[[sink]]\ntype = \"print\"\nformat = \"table\"\n";

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

/// Builds a `[[transform]]` section; `config` is the inside of an inline table.
pub fn transform(plugin: &str, config: &str) -> String {
    format!("[[transform]]\nplugin = \"{plugin}\"\nconfig = {{ {config} }}\n")
}

const POLL: Duration = Duration::from_millis(10);

/// Polls until `done`.
#[track_caller]
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let began = Instant::now();
    while !done() {
        assert!(!is_overdue(began), "gave up waiting until {what}");
        std::thread::sleep(POLL);
    }
}

/// The limit, `CDC_TEST_WAIT` seconds, only keeps a broken test from hanging.
fn is_overdue(began: Instant) -> bool {
    let seconds = setting("CDC_TEST_WAIT", 300);
    began.elapsed() > Duration::from_secs(seconds)
}

/// Runs a program that must succeed, and returns what it printed.
#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output =
        command.output().unwrap_or_else(|error| panic!("{command:?}: {error}; run ./dev test"));
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{command:?}: {stdout}{stderr}");
    stdout
}

/// A number from the environment, with which a test can be made longer.
pub fn setting<T: std::str::FromStr>(variable: &str, default: T) -> T {
    let parse =
        |text: String| text.parse().unwrap_or_else(|_| panic!("{variable} is not a number"));
    std::env::var(variable).map_or(default, parse)
}

/// The random seed. Set `CDC_TEST_SEED` to try other histories and values.
pub fn seed(default: u64) -> u64 {
    setting("CDC_TEST_SEED", default)
}

fn signal(child: &Child, name: &str) {
    let kill = format!("kill -{name} {}", child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

fn required_env(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| {
        panic!("{variable} is not set: run ./dev test, or ./dev up and what it prints")
    })
}

/// A name for a database or an index that no other test uses.
fn unique_name() -> String {
    format!("test_{:016x}", fastrand::u64(..))
}
