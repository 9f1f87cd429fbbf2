//! The log, on stderr.

use std::io::{self, IsTerminal};
use std::{panic, thread};

use cdc_monitor::Terminal;
use cdc_store::INTEGRITY_THREAD;
use clap::ValueEnum;
use tracing::{Level, debug};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Begins the name of each of them.
const OUR_CRATES: &str = "cdc_";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    /// Lines for people, and on a terminal a progress bar
    Text,
    /// One object a line, with `timestamp`, `level` and `message`
    Json,
}

pub fn start(format: Format, verbose: bool, terminal: Terminal) {
    let level = if verbose { Level::DEBUG } else { Level::INFO };
    let lines =
        tracing_subscriber::fmt::layer().with_writer(move || terminal.clone()).with_target(false);
    let lines = match format {
        Format::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
        Format::Json => lines.json().flatten_event(true).boxed(),
    };
    // Other crates' lines could hold a URL's password or row data.
    let ours = Targets::new().with_target(OUR_CRATES, level);
    tracing_subscriber::registry().with(lines).with(ours).init();

    let print_panic = panic::take_hook();
    panic::set_hook(Box::new(move |panic| match thread::current().name() {
        Some(INTEGRITY_THREAD) => debug!("{panic}"),
        _ => print_panic(panic),
    }));
}
