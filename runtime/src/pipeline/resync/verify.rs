//! Reports where the targets differ from a shadow's mirror, and changes nothing.
//!
//! A target stands somewhere between the live checkpoint and the present. So a copy of the live
//! state is run from the one to the other, and a row that this changes is in flight.

use std::fmt::Write;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use async_trait::async_trait;
use plugin_sdk::{Event, Op, Row};
use tracing::{info, warn};

use super::Job;
use super::compare::{Difference, Differences, Subject};
use super::shadow::{self, Shadow};
use crate::checkpoint::Store;
use crate::event::{Shapes, Spool};
use crate::pipeline::{Failure, control};
use crate::sink::{Delivery, Route, Sink, print};

/// For each table of each sink.
const SHOWN: u64 = 20;

/// Says how many rows differ.
pub fn report(job: &Job, shadow: &Shadow) -> Result<u64, Failure> {
    let live = control::fork(&job.folder)
        .and_then(|own| Ok(own.checkpoint()?.and_then(|own| own.mark).map(|_| own)));
    shadow.catch_up(job)?;
    let pipeline = job.assemble(shadow.store.clone(), true)?.pipeline;
    let (mirror, mut compared) = (shadow.mirror(), Vec::new());
    for (route, sink) in pipeline.router.routes().iter().zip(&pipeline.sinks) {
        for table in mirror.tables.values().filter(|own| route.keeps(&own.shape.name)) {
            let compare = || {
                let view = job.runtime.block_on(sink.view(&route.policy.shape(&table.shape)?))?;
                let mut subject = Subject { mirror: &mirror, table, policy: &route.policy, view };
                let differences = subject.compare(&job.scratch, job.runtime)?;
                let mut text = String::new();
                summarize(&mut text, route, &subject, &differences, 0)?;
                anyhow::Ok((text, (differences.count > 0).then_some((route, subject, differences))))
            };
            compared.push(compare().with_context(|| format!("sink {}", route.name))?);
        }
    }

    let flight = Arc::new(Mutex::new(Spool::new(job.scratch.as_path().into())));
    if compared.iter().any(|(_, differing)| differing.is_some())
        && let Err(Failure::Run(error) | Failure::Config(error)) = trace(job, live, &flight)
    {
        warn!(
            "the pipeline cannot go on from its checkpoint, so rows that wait for that count too: {error:#}"
        );
    }
    let (flight, mut total) = (flight.lock().unwrap_or_else(PoisonError::into_inner), 0);
    for (mut text, differing) in compared {
        if let Some((route, subject, mut differences)) = differing {
            let found = differences.count;
            excuse(&subject, &mut differences, &flight)?;
            text.clear();
            summarize(&mut text, route, &subject, &differences, found - differences.count)?;
            total += differences.count;
        }
        print::write(&text)?;
    }
    Ok(total)
}

fn trace(
    job: &Job,
    live: Result<Option<Store>>,
    flight: &Arc<Mutex<Spool>>,
) -> Result<(), Failure> {
    let Some(live) = live? else { return Ok(()) };
    info!("looking for the rows that are in flight");
    Ok(shadow::run_into(job.assemble(live, false)?, job, Witness(flight.clone()))?)
}

fn excuse(subject: &Subject, differences: &mut Differences, flight: &Spool) -> Result<()> {
    let (shape, mut is_all) = (&subject.table.shape, false);
    differences.excuse(|excuse| {
        for piece in flight.pieces() {
            for event in piece?.split_terminator('\n').map(Event::parse) {
                let event = event?;
                if event.schema != shape.name.schema || event.table != shape.name.table {
                    continue;
                }
                let images = || [&event.before, &event.after].into_iter().flatten();
                is_all |= match event.op {
                    Op::Truncate => true,
                    Op::Shape => event
                        .shape()
                        .map(|own| Shapes::from_iter([&own]).get(&own.name) != Some(&own))?,
                    _ => {
                        shape.key.is_empty()
                            && images().any(|row| shape.first_absent(row).is_some())
                    }
                };
                images().try_for_each(|row| excuse(&subject.image(&row.to_json())?.key))?;
            }
        }
        Ok(())
    })?;
    if is_all {
        differences.count = 0;
    }
    Ok(())
}

fn summarize(
    text: &mut String,
    route: &Route,
    subject: &Subject,
    differences: &Differences,
    in_flight: u64,
) -> Result<()> {
    let (mut counts, mut lines) = ([0_u64; 3], String::new());
    let expected = |name: &str| subject.image(&subject.mirror.row(subject.table, name)?);
    let mut list = |difference| {
        counts[match difference {
            Difference::Missing(_) => 0,
            Difference::Extra(_) => 1,
            Difference::Different(..) => 2,
        }] += 1;
        let (kind, key, columns) = match difference {
            _ if counts.iter().sum::<u64>() > SHOWN => return Ok(()),
            Difference::Missing(name) => ("missing", expected(&name)?.key, String::new()),
            Difference::Extra(held) => ("extra", held.key, String::new()),
            Difference::Different(name, held) => {
                let right = expected(&name)?.row;
                let (right, row) = (Row::parse(&right)?, Row::parse(&held.row)?);
                let other = right.iter().filter(|(name, value)| row.exact(name) != Some(value));
                let other: Vec<_> = other.map(|(name, _)| name).collect();
                ("different", held.key, format!(" in {}", other.join(", ")))
            }
        };
        let line = format!("{key:.200}{columns}").replace(char::is_control, " ");
        Ok(writeln!(lines, "  {kind:<10} {line}")?)
    };
    if differences.count > 0 {
        differences.each(&mut list)?;
    }
    let ([missing, extra, different], name) = (counts, &subject.table.shape.name);
    write!(text, "sink {}: {name} should have {} rows; ", route.name, differences.rows)?;
    match (differences.count, &subject.view) {
        (0, _) => write!(text, "none differs")?,
        (_, None) => write!(text, "its target is missing")?,
        _ => write!(text, "{missing} missing, {extra} extra, {different} different")?,
    }
    if in_flight > 0 {
        write!(text, ", but for {in_flight} in flight")?;
    }
    Ok(write!(text, "\n{lines}")?)
}

/// Keeps every event.
struct Witness(Arc<Mutex<Spool>>);

#[async_trait(?Send)]
impl Sink for Witness {
    async fn write(&mut self, delivery: &Delivery) -> Result<u64> {
        let (mut all, mut changes) = (self.0.lock().unwrap_or_else(PoisonError::into_inner), 0);
        for portion in delivery.portions() {
            for line in portion?.lines() {
                let (op, line) = line?;
                changes += u64::from(op != Op::Shape);
                all.push_line(line)?;
            }
        }
        Ok(changes)
    }
}
