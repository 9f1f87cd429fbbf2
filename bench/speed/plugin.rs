//! The stock `rename` beside one that builds a `serde_json::Value` of each event. A plugin's cost is
//! the processor time that a chain of them adds to a run, so it takes in the host's checks.

use std::path::Path;

use anyhow::Result;

use crate::orders::{DISCARD, Dump, Mix, changes};
use crate::process::{afresh, folder, measure, median, setting};
use crate::report::Report;
use crate::tally::Tally;

const CHAIN: usize = 10;

fn pipeline(plugin: &str, length: usize, sink: &str) -> String {
    let name =
        |index| if index == 0 { "CUSTOMER_NAME".into() } else { format!("CUSTOMER_{index}") };
    let transform = |index| {
        let (from, to) = (name(index), name(index + 1));
        format!("[[transform]]\nplugin = {plugin:?}\nconfig.columns.{from} = '{to}'\n")
    };
    [crate::orders::SOURCE, &(0..length).map(transform).collect::<String>(), sink].concat()
}

pub fn run(count: u64, report: &mut Report) -> Result<()> {
    let folder = folder()?;
    let folder = folder.path();
    Dump::create(&folder.join("events.jsonl"))?.end_with(changes(count, Mix::Random))?;
    let stock = micros_per_event("rename", count, folder, report)?;
    if report.has_peers {
        let tree = micros_per_event(&setting("CDC_BENCH_PLUGIN")?, count, folder, report)?;
        let figures = format!("{stock:.2} µs an event, and with a Value {tree:.2} µs");
        report.add(
            "A stock plugin, beside one with serde_json::Value",
            (tree / stock, 10.0),
            &figures,
        );
    }
    Ok(())
}

fn micros_per_event(plugin: &str, count: u64, folder: &Path, report: &Report) -> Result<f64> {
    let name = format!("CUSTOMER_{CHAIN}");
    let renamed =
        |order: crate::orders::Order| Some(order.to_string().replace("CUSTOMER_NAME", &name));
    let expected = Tally::of_changes(changes(count, Mix::Random), renamed)?;
    let mut printing = afresh(folder, &pipeline(plugin, CHAIN, "[[sink]]\ntype = 'print'\n"))?;
    Tally::printed_by(&mut printing)?.require(expected, plugin)?;
    let cpu = |length| {
        anyhow::Ok(measure(&mut afresh(folder, &pipeline(plugin, length, DISCARD))?)?.cpu_seconds)
    };
    let added = (0..report.repeats()).map(|_| Ok(cpu(CHAIN)? - cpu(0)?));
    Ok(median(added.collect::<Result<_>>()?) * 1e6 / (CHAIN as f64 * count as f64))
}
