//! Measures the stock `rename` against one that builds a `serde_json::Value` of each event. A
//! plugin's cost is the processor time that a chain of them adds to a run, so it includes the
//! host's checks.

use std::path::Path;

use anyhow::Result;

use crate::checksum::RowChecksum;
use crate::orders::{DISCARD, EventFile, Mix, Order, SOURCE, changes};
use crate::process::{folder, fresh_command, measure, median, required_env};
use crate::report::Report;

const CHAIN: usize = 10;
const ROUNDS: usize = 5;

fn pipeline(plugin: &str, length: usize, sink: &str) -> String {
    let name =
        |index| if index == 0 { "CUSTOMER_NAME".into() } else { format!("CUSTOMER_{index}") };
    let transform = |index| {
        let (from, to) = (name(index), name(index + 1));
        format!("[[transform]]\nplugin = {plugin:?}\nconfig.columns.{from} = '{to}'\n")
    };
    [SOURCE, &(0..length).map(transform).collect::<String>(), sink].concat()
}

pub fn run(count: u64, report: &mut Report) -> Result<()> {
    let folder = folder()?;
    let folder = folder.path();
    EventFile::create(&folder.join("events.jsonl"))?.end_with(changes(count, Mix::Random))?;
    check("rename", count, folder)?;
    if !report.has_peers {
        return Ok(());
    }
    let peer = required_env("CDC_BENCH_PLUGIN")?;
    check(&peer, count, folder)?;
    let cpu = |plugin: &str, length| {
        let seconds =
            measure(&mut fresh_command(folder, &pipeline(plugin, length, DISCARD))?)?.cpu_seconds;
        anyhow::Ok(seconds * 1e6 / (CHAIN as f64 * count as f64))
    };
    // The runs alternate, because a shared machine's speed drifts.
    let (mut stock, mut tree) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let none = cpu("rename", 0)?;
        stock.push(cpu("rename", CHAIN)? - none);
        tree.push(cpu(&peer, CHAIN)? - none);
    }
    let (stock, tree) = (median(stock), median(tree));
    let figures = format!("{stock:.2} µs an event, and with a Value {tree:.2} µs");
    report.add("A stock plugin, beside one with serde_json::Value", (tree / stock, 20.0), &figures);
    Ok(())
}

fn check(plugin: &str, count: u64, folder: &Path) -> Result<()> {
    let name = format!("CUSTOMER_{CHAIN}");
    let renamed = |order: Order| Some(order.to_string().replace("CUSTOMER_NAME", &name));
    let expected = RowChecksum::of_changes(changes(count, Mix::Random), renamed)?;
    let mut printing =
        fresh_command(folder, &pipeline(plugin, CHAIN, "[[sink]]\ntype = 'print'\n"))?;
    RowChecksum::printed_by(&mut printing)?.require(expected, plugin)
}
