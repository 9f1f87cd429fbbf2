//! Runs the benchmarks: `./dev bench [NAME…] [SIZE]`. Under `cargo test` each has a short trial,
//! which checks its results and leaves out the peers.

mod capture;
mod checksum;
mod java;
mod memory;
mod mysql;
mod orders;
mod postgres;
mod process;
mod report;
mod speed;
mod swap;

use std::{env, fs};

use anyhow::{Context, Result, ensure};

use self::report::Report;

/// The allocator of `cdc-run`, because one benchmark calls its decoder in this process.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A name, the default size, the size for a trial, and the function to run.
type Benchmark = (&'static str, u64, u64, fn(u64, &mut Report) -> Result<()>);

const BENCHMARKS: [Benchmark; 31] = [
    ("flink", 1_000_000, 20_000, speed::flink::rate),
    ("large-join", 20_000_000, 20_000, speed::flink::large_state),
    ("queries", 1_000_000, 5000, speed::queries::rates),
    ("lines", 3000, 100, |size, report| speed::queries::lines(size, report.repeats())),
    ("live-join", 1_000_000, 2000, speed::live_join::run),
    ("start", 1000, 100, speed::flink::start),
    ("plugin", 200_000, 2000, speed::plugin::run),
    ("instances", 200_000, 500, speed::instances::run),
    ("logminer", 300_000, 2000, speed::logminer::run),
    ("binlog", 500_000, 2000, speed::binlog::run),
    ("cascades", 1_000_000, 2000, |size, report| speed::cascades::run(size, report.repeats())),
    ("inserts", 500_000, 2000, speed::mysql_sink::inserts),
    ("mixed", 50_000, 2000, speed::mysql_sink::mixed),
    ("documents", 300_000, 2000, speed::search_sink::documents),
    ("copy", 5_000_000, 5000, speed::mysql_sink::first_copy),
    ("copy-documents", 5_000_000, 2000, speed::search_sink::first_copy),
    ("postgres-log", 500_000, 2000, speed::postgres::log_to_events),
    ("postgres-copy", 3_000_000, 2000, speed::postgres::first_copy),
    ("postgres-backlog", 500_000, 2000, speed::postgres::backlog),
    ("latency", 3000, 200, speed::latency::run),
    ("backfill", 3_000_000, 5000, |size, report| speed::backfill::run(size, report.repeats())),
    ("workers", 90_000, 500, speed::workers::run),
    ("growth", 2_000_000, 20_000, |size, _| speed::growth::run(size)),
    ("restart", 1000, 10, |size, report| speed::restart::run(size, report.repeats())),
    ("idle", 20, 1, |size, _| speed::idle::run(size)),
    ("transaction", 5_000_000, 5000, |size, _| memory::transaction::run(size)),
    ("join", 5_000_000, 10_000, |size, _| memory::join::many_orders(size)),
    ("fan-out", 1_000_000, 10_000, |size, _| memory::join::fan_out(size)),
    ("resync", 3_000_000, 1000, |size, _| memory::resync::fill(size)),
    ("verify", 3_000_000, 1000, |size, _| memory::resync::verify(size)),
    ("swap", 100, 1, |size, _| swap::run(size)),
];

fn main() -> Result<()> {
    let is_trial = !env::args().any(|argument| argument == "--bench");
    let arguments = env::args().skip(1).filter(|argument| !argument.starts_with('-'));
    let (sizes, names): (Vec<_>, Vec<_>) =
        arguments.partition(|argument| argument.parse::<u64>().is_ok());
    let known = BENCHMARKS.map(|(name, ..)| name);
    // A trial is given the names of tests too.
    let are_known = is_trial || names.iter().all(|name| known.contains(&&**name));
    ensure!(are_known, "choose from {}", known.join(", "));
    let mut report = Report::new(!is_trial);
    for (name, size, trial_size, run) in BENCHMARKS {
        if names.is_empty() || names.iter().any(|chosen| chosen == name) {
            let size = if is_trial { trial_size } else { size };
            let size = sizes.first().map_or(Ok(size), |text| text.parse())?;
            run(size, &mut report).context(name)?;
        }
    }
    if let Some(chart) = report.chart()? {
        let path = concat!(env!("CARGO_TARGET_TMPDIR"), "/performance.svg");
        fs::write(path, chart)?;
        println!("The chart is in {path}");
    }
    Ok(())
}
