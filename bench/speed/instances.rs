//! Measures a slow plugin with the instances that it gets by default, against one instance.

use anyhow::Result;

use super::flink::PRINT;
use crate::checksum::RowChecksum;
use crate::orders::{DISCARD, EventFile, Mix, SOURCE, changes, slow_filter};
use crate::process::{folder, fresh_command, measure, median};
use crate::report::Report;

pub fn run(count: u64, report: &mut Report) -> Result<()> {
    let (folder, filter) = (folder()?, slow_filter());
    EventFile::create(&folder.path().join("events.jsonl"))?
        .end_with(changes(count, Mix::Random))?;
    let command =
        |rest: &[&str]| fresh_command(folder.path(), &[SOURCE, &filter, &rest.concat()].concat());
    let expected =
        RowChecksum::of_changes(changes(count, Mix::Random), |order| Some(order.to_string()))?;
    RowChecksum::printed_by(&mut command(&[PRINT])?)?.require(expected, "our")?;
    if !report.has_peers {
        return Ok(());
    }
    let mut rates = [Vec::new(), Vec::new()];
    for _ in 0..report.repeats() {
        for (limit, rates) in ["", "limits.instances = 1\n"].into_iter().zip(&mut rates) {
            rates.push(count as f64 / measure(&mut command(&[limit, DISCARD])?)?.seconds);
        }
    }
    let [shared, alone] = rates.map(median);
    let figures = format!("{shared:.0}/s, and one instance {alone:.0}/s");
    report.add("A slow plugin on two cores, beside one", (shared / alone, 1.6), &figures);
    Ok(())
}
