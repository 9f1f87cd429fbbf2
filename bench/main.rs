//! Benchmarks of the built binary: `./dev bench [NAME…] [SIZE]`.

mod join;
mod process;
mod resync;
mod swap;
mod transaction;

use std::env;

use anyhow::{Result, ensure};

/// A name, the default size, and the work.
type Benchmark = (&'static str, u64, fn(u64) -> Result<()>);

const BENCHMARKS: [Benchmark; 6] = [
    ("transaction", 5_000_000, transaction::run),
    ("join", 10_000_000, join::hold),
    ("fan-out", 1_000_000, join::fan_out),
    ("resync", 10_000_000, resync::fill),
    ("verify", 10_000_000, resync::verify),
    ("swap", 100, swap::run),
];

fn main() -> Result<()> {
    let arguments = env::args().skip(1).filter(|argument| argument != "--bench");
    let (sizes, names): (Vec<_>, Vec<_>) = arguments.partition(|own| own.parse::<u64>().is_ok());
    let known = BENCHMARKS.map(|(name, ..)| name);
    ensure!(names.iter().all(|name| known.contains(&&**name)), "choose from {}", known.join(", "));
    for (name, size, run) in BENCHMARKS {
        if names.is_empty() || names.iter().any(|own| own == name) {
            run(sizes.first().map_or(Ok(size), |own| own.parse())?)?;
        }
    }
    Ok(())
}
