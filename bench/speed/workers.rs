//! Measures two workers against one, each pinned to a core, with a filter that does long divisions.
//! The time runs from when they have their partitions until they have printed every change.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rdkafka::mocking::MockCluster;

use crate::checksum::RowChecksum;
use crate::orders::{EventFile, Mix, SOURCE, changes, slow_filter};
use crate::process::{Background, folder, fresh_command, measure, median, percentile};
use crate::report::Report;

const PARTITIONS: i32 = 12;
const ROUNDS: usize = 9;
/// Only keeps a broken run from hanging.
const TIMEOUT: Duration = Duration::from_secs(300);

enum WorkerEvent {
    Assigned(Instant),
    Printed(String),
}

pub fn run(count: u64, report: &mut Report) -> Result<()> {
    let (folder, topic) = (folder()?, format!("orders-{:x}", fastrand::u64(..)));
    let (folder, mock) = (folder.path(), MockCluster::new(1)?);
    mock.create_topic(&topic, PARTITIONS, 1)?;
    let brokers = std::env::var("CDC_TEST_KAFKA").unwrap_or_else(|_| mock.bootstrap_servers());
    let access =
        format!("type = 'kafka'\nbrokers = '{brokers}'\nshapes_topic = '{topic}-shapes'\n");
    EventFile::create(&folder.join("events.jsonl"))?.end_with(changes(count, Mix::Random))?;
    measure(&mut fresh_command(
        folder,
        &format!("{SOURCE}[[sink]]\n{access}topic = '{topic}'\npartitions = {PARTITIONS}\n"),
    )?)?;

    let filter = slow_filter();
    let pipeline = |group: &str| {
        format!(
            "[source]\n{access}topics = ['{topic}']\ngroup = '{topic}-{group}'\n{filter}[[sink]]\ntype = 'print'\n"
        )
    };
    let expected =
        RowChecksum::of_changes(changes(count, Mix::Random), |order| Some(order.to_string()))?;
    let mut rates = [Vec::new(), Vec::new()];
    // The runs alternate, because a shared machine's speed drifts.
    for round in 0..if report.has_peers { ROUNDS } else { 1 } {
        for (workers, rates) in (1..).zip(&mut rates) {
            let pipeline = pipeline(&format!("{round}-{workers}"));
            let (seconds, printed) = time_workers(&pipeline, (workers, report.has_peers), count)?;
            RowChecksum::default()
                .with_events(printed.as_bytes())?
                .require(expected, "the workers'")?;
            rates.push(count as f64 / seconds);
        }
    }
    if report.has_peers {
        let mut ratios: Vec<f64> =
            rates[1].iter().zip(&rates[0]).map(|(two, one)| two / one).collect();
        let ([least, most], [one, two]) =
            ([0, 100].map(|rank| percentile(&mut ratios, rank)), rates.map(median));
        let figures = format!(
            "{two:.0} changes/s, and one {one:.0}; the rounds' ratios are from {least:.2} to {most:.2}"
        );
        report.add("Two workers on Kafka, beside one", (median(ratios), 1.6), &figures);
    }
    Ok(())
}

/// Returns the seconds that the workers took, and what they printed.
fn time_workers(
    pipeline: &str,
    (workers, are_pinned): (usize, bool),
    count: u64,
) -> Result<(f64, String)> {
    let (folders, (sender, events)) =
        ((0..workers).map(|_| folder()).collect::<Result<Vec<_>>>()?, mpsc::channel());
    let start = |(core, folder): (usize, &tempfile::TempDir)| {
        start(folder.path(), pipeline, are_pinned.then_some(core), &sender)
    };
    let _workers = folders.iter().enumerate().map(start).collect::<Result<Vec<_>>>()?;
    drop(sender);
    let (mut began, mut printed, mut left) = (None, String::new(), count);
    while left > 0 {
        match events.recv_timeout(TIMEOUT).context("the workers have stopped")? {
            WorkerEvent::Assigned(time) => began = began.or(Some(time)),
            WorkerEvent::Printed(lines) => {
                let changes = lines.lines().filter(|line| !line.starts_with(r#"{"op":"s""#));
                left = left.checked_sub(changes.count() as u64).context("some have come twice")?;
                printed.push_str(&lines);
            }
        }
    }
    Ok((began.context("no worker has got partitions")?.elapsed().as_secs_f64(), printed))
}

fn start(
    folder: &Path,
    pipeline: &str,
    core: Option<usize>,
    events: &Sender<WorkerEvent>,
) -> Result<Background> {
    fs::write(folder.join("job.toml"), pipeline)?;
    let mut command = Command::new(if core.is_some() { "taskset" } else { "env" });
    command.args(core.iter().flat_map(|core| ["--cpu-list".into(), core.to_string()]));
    command.args([env!("CARGO_BIN_EXE_cdc-run"), "job.toml"]).current_dir(folder);
    let mut worker = Background(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?);
    let (output, log) = worker.0.stdout.take().zip(worker.0.stderr.take()).context("no pipe")?;
    let (printer, logger) = (events.clone(), events.clone());
    // Sends many lines at a time, because this process shares the workers' cores.
    thread::spawn(move || -> Result<()> {
        let (mut output, mut lines) = (BufReader::with_capacity(1 << 16, output), String::new());
        while output.read_line(&mut lines)? > 0 {
            if output.buffer().is_empty() {
                printer.send(WorkerEvent::Printed(std::mem::take(&mut lines)))?;
            }
        }
        Ok(())
    });
    thread::spawn(move || {
        for line in BufReader::new(log).lines().map_while(Result::ok) {
            if line.contains("this worker has") {
                drop(logger.send(WorkerEvent::Assigned(Instant::now())));
            } else if line.starts_with("error: ") {
                eprintln!("{line}");
            }
        }
    });
    Ok(worker)
}
