//! `cdc-run plan`: shows what the backfill for an edit would do, and writes nothing.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use cdc_core::{RunContext, stdout};
use cdc_sink_kit::{Route, TransientError};
use plugin_sdk::{Row, Value};

use super::session::Session;
use crate::assembly::EditEffect;
use crate::backfill::compare::{Comparison, Difference, Differences};
use crate::backfill::expected::{Extent, TableSnapshot};
use crate::backfill::owned::target_name;
use crate::backfill::{Scope, Work};
use crate::definition::Start;
use crate::edit::Impact;
use crate::options::Role;
use crate::{Definition, Failure, control};

/// Of each kind, for each target.
const SAMPLES: u64 = 5;

pub fn plan(
    definition: &Definition,
    replay: Option<PathBuf>,
    run: RunContext,
) -> Result<(), Failure> {
    let mut session = Session::start(definition, replay, None, run)?;
    let backfills = std::mem::replace(&mut session.assembler.definition.backfills, true);
    let (live, _) = control::copy_store(&session.folder)?;
    let assembly = session.assembler.assemble(live.clone(), Start::AsConfigured, Role::Deliver)?;
    let (checkpoint, mut text) = (&assembly.stored.checkpoint, String::new());
    let (EditEffect::Applied(impact) | EditEffect::Deferred(impact) | EditEffect::Halted(impact)) =
        &assembly.edit;
    let (impact, work) = (impact.clone(), assembly.pending_work()?);
    let names = assembly.inputs.shapes.iter().map(|shape| shape.name.clone());
    let new_tables: Vec<_> =
        names.filter(|name| !checkpoint.source_tables.contains(name)).collect();
    let scope = match work {
        _ if session.is_shared || checkpoint.batch_end.is_none() => Scope::everything(),
        None if new_tables.is_empty() => {
            return Ok(stdout::write("no table would be read again, and no row would change\n")?);
        }
        work => {
            let mut work = work.unwrap_or_else(|| Work::of_nothing(checkpoint));
            work.tables.extend(new_tables);
            Scope::of(&work, &session.assembler, &live)?
        }
    };
    let mut line = |line: &str| writeln!(text, "{line}").map_err(|error| anyhow!(error));
    line(&format!("reads: {}", scope.describe()))?;
    line(match assembly.edit {
        _ if checkpoint.batch_end.is_none() && !session.is_shared => "the pipeline has not run yet",
        _ if !backfills => "backfills are off, so only a resync would do this",
        EditEffect::Applied(_) => "the edit applies to new changes at once",
        EditEffect::Deferred(_) => "the present transforms run on until those tables are read",
        EditEffect::Halted(_) => "those tables get no changes until they are read",
    })?;
    let cleared_columns =
        [checkpoint.backfill.cleared_columns.clone(), impact.cleared_columns.clone()].concat();
    drop(assembly);
    let generation = session.read_source(scope, Some(&live))?;
    let mut assembly = generation.assemble(&session.assembler)?;
    let (tables, executor) = (generation.expected.lock().snapshots()?, &session.assembler.executor);
    let owner = session.owner(Some(&live));
    for (route, sink) in assembly.router.routes_mut().iter_mut().zip(&assembly.sinks) {
        route.policy.cleared_columns =
            cleared_columns.iter().filter_map(|cleared| cleared.for_sink(&route.name)).collect();
        for table in tables.iter().filter(|table| route.stores(&table.shape.name)) {
            let described = match owner.comparison(table, (route, &**sink), executor) {
                Ok(mut comparison) => session
                    .compare(&mut comparison)
                    .and_then(|differences| describe(&mut text, route, &comparison, &differences)),
                Err(error)
                    if is_replaced(&impact, route, table) && !error.is::<TransientError>() =>
                {
                    describe_replacement(&mut text, route, table)
                }
                Err(error) => Err(error),
            };
            described.with_context(|| format!("sink {}", route.name))?;
        }
    }
    Ok(stdout::write(&text)?)
}

fn is_replaced(impact: &Impact, route: &Route, table: &TableSnapshot) -> bool {
    !route.is_changelog && impact.rekeyed.contains(&table.shape.name)
}

fn describe_replacement(text: &mut String, route: &Route, table: &TableSnapshot) -> Result<()> {
    let (sink, target, key) =
        (&route.name, target_name(route, &table.shape)?, table.shape.key.join(", "));
    Ok(writeln!(
        text,
        "sink {sink}: {target} is replaced with a table of {} rows, with the key ({key})",
        table.count()?
    )?)
}

/// It shows no value that a target has now, as the edit may be there to hide it.
fn describe(
    text: &mut String,
    route: &Route,
    comparison: &Comparison,
    differences: &Differences,
) -> Result<()> {
    let (table, mut counts, mut samples) =
        (comparison.table, [0_u64; 4], [const { String::new() }; 4]);
    let expected = |name: &str| comparison.comparable_row(&table.row(name)?);
    differences.each(|_, difference| {
        let kind = match difference {
            Difference::Missing(_) if table.extent == Extent::Existing => return Ok(()),
            Difference::Missing(_) => 0,
            Difference::Different(..) => 1,
            Difference::Extra(_) => 2,
            Difference::Foreign(_) => 3,
        };
        counts[kind] += 1;
        let line = match difference {
            _ if counts[kind] > SAMPLES => return Ok(()),
            Difference::Missing(name) => format!("+ {}", expected(&name)?.key),
            Difference::Different(name, actual) => {
                let new = expected(&name)?;
                format!("~ {}  {}", actual.key, changed_values(&new.row, &actual.row)?)
            }
            Difference::Extra(_) if table.shape.key.is_empty() => return Ok(()),
            Difference::Extra(actual) => format!("- {}", actual.key),
            Difference::Foreign(_) => return Ok(()),
        };
        Ok(writeln!(samples[kind], "  {}", format!("{line:.200}").replace(char::is_control, " "))?)
    })?;
    let ([added, changed, deleted, foreign], target) = (counts, target_name(route, &table.shape)?);
    let newness = if comparison.reader.is_none() { " (new)" } else { "" };
    write!(
        text,
        "sink {}: {target}{newness}: {added} added, {changed} changed, {deleted} deleted",
        route.name
    )?;
    if foreign > 0 {
        write!(text, "; {foreign} more stay, as this pipeline has no record of writing them")?;
    }
    write!(text, "\n{}", samples.concat())?;
    let shown = samples.iter().map(|lines| lines.lines().count() as u64).sum::<u64>();
    match added + changed + deleted - shown {
        0 => Ok(()),
        more => Ok(writeln!(text, "  and {more} more")?),
    }
}

/// The columns that differ, each with its new value.
fn changed_values(new: &str, old: &str) -> Result<String> {
    let (new, old) = (Row::parse(new)?, Row::parse(old)?);
    let has_changed = |(name, value): &(&str, &Value)| {
        old.exact(name) != Some(value) && !name.ends_with(" as indexed")
    };
    let changed =
        new.iter().filter(has_changed).map(|(name, value)| format!("{name}={}", value.json()));
    Ok(changed.collect::<Vec<_>>().join(", "))
}
