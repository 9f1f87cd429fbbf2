//! The log, on stderr.

use std::io::{self, IsTerminal};

use clap::ValueEnum;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::monitor::LogWriter;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    /// Lines for people, and on a terminal a progress bar
    Text,
    /// One object a line, with `timestamp`, `level` and `message`
    Json,
}

pub fn start(format: Format, verbose: bool) {
    let level = if verbose { Level::DEBUG } else { Level::INFO };
    let lines = tracing_subscriber::fmt::layer().with_writer(|| LogWriter).with_target(false);
    let lines = match format {
        Format::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
        Format::Json => lines.json().flatten_event(true).boxed(),
    };
    // Other crates' lines could hold a URL's password or row data.
    let own = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    tracing_subscriber::registry().with(lines).with(own).init();
}
