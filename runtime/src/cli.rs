//! The command line, the log and the exit status.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::pipeline::{self, Failure, Options};
use crate::sink::print::Format;

/// Captures database changes, passes them through WASM plugins, and writes them to MySQL or
/// Elasticsearch.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 done, 1 failed while running, 2 bad usage or configuration."
)]
struct Arguments {
    /// The pipeline file
    #[arg(value_name = "PIPELINE.toml")]
    pipeline: PathBuf,
    /// Read a capture in place of the Oracle connection, and exit at its end
    #[arg(long, value_name = "FILE")]
    replay: Option<PathBuf>,
    /// A dry run: write the events to stdout in place of the sinks, and keep no state
    #[arg(long, value_name = "FORMAT", num_args = 0..=1, require_equals = true, default_missing_value = "json")]
    print: Option<Format>,
    /// Exit when all that was committed at start is delivered, as a replay always does
    #[arg(long)]
    once: bool,
    /// Log more, plugins' debug lines too
    #[arg(long, short)]
    verbose: bool,
}

pub fn main() -> ExitCode {
    let Arguments { pipeline, replay, print, once: _, verbose } = Arguments::parse();
    start_log(verbose);
    let (error, status) = match pipeline::run(&pipeline, &Options { replay, print }) {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Run(error)) => (error, 1),
        Err(Failure::Config(error)) => (error, 2),
    };
    eprintln!("error: {error:#}");
    ExitCode::from(status)
}

fn start_log(verbose: bool) {
    let level = if verbose { Level::DEBUG } else { Level::INFO };
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false);
    // Other crates' lines could hold a URL's password or row data.
    let own = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    tracing_subscriber::registry().with(lines).with(own).init();
}
