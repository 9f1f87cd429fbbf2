//! The log, on stderr.

use std::collections::HashSet;
use std::fmt;
use std::io::{self, IsTerminal};
use std::{panic, thread};

use cdc_core::findings;
use cdc_monitor::Terminal;
use cdc_store::INTEGRITY_THREAD;
use clap::ValueEnum;
use parking_lot::Mutex;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber, debug};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::Context;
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
    tracing_subscriber::registry().with(lines).with(ours).with(NewFindings::default()).init();

    let print_panic = panic::take_hook();
    panic::set_hook(Box::new(move |panic| match thread::current().name() {
        Some(INTEGRITY_THREAD) => debug!("{panic}"),
        _ => print_panic(panic),
    }));
}

/// Logs each warning of a check once, though a command may open its source several times.
#[derive(Default)]
struct NewFindings(Mutex<HashSet<String>>);

impl<S: Subscriber> Layer<S> for NewFindings {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let mut is_new = true;
        if event.metadata().target() == findings::LOG_TARGET {
            event.record(&mut |_: &Field, text: &dyn fmt::Debug| {
                is_new = self.0.lock().insert(format!("{text:?}"))
            });
        }
        is_new
    }
}
