//! Words what `verify` has found in one target.

use std::fmt::Write;

use anyhow::Result;
use cdc_sink_kit::{ComparableRow, Route};
use plugin_sdk::{Column, Row, Shape, Value};

use crate::backfill::compare::{Comparison, Difference, Differences};
use crate::backfill::owned::target_name;

/// For each table of each sink.
const SHOWN: u64 = 20;
const SHOWN_COLUMNS: usize = 5;

pub struct TargetReport<'r> {
    pub route: &'r Route,
    /// Some of its rows may be from before a transform that hides values.
    pub may_hold_hidden_values: bool,
}

impl TargetReport<'_> {
    /// Returns the number of extra rows that the pipeline has no record of writing.
    pub fn write(
        &self,
        text: &mut String,
        comparison: &Comparison,
        differences: &Differences,
        in_flight: u64,
    ) -> Result<u64> {
        let (mut counts, mut foreign, mut lines) = ([0_u64; 3], 0, String::new());
        let (route, shape) = (self.route, &comparison.table.shape);
        let expected_row = |name: &str| comparison.comparable_row(&comparison.table.row(name)?);
        // A keyless row is its own key.
        let mut key = shape
            .columns
            .iter()
            .filter(|column| shape.key.is_empty() || shape.key.contains(&column.name));
        let shows_key = key.all(|column| self.may_show(column));
        let stored_key =
            |row: ComparableRow| if shows_key { row.key } else { "a row that is not shown".into() };
        let mut list = |_, difference| {
            foreign += u64::from(matches!(difference, Difference::Foreign(_)));
            counts[match difference {
                Difference::Missing(_) => 0,
                Difference::Extra(_) | Difference::Foreign(_) => 1,
                Difference::Different(..) => 2,
            }] += 1;
            let (kind, key, columns) = match difference {
                _ if counts.iter().sum::<u64>() > SHOWN => return Ok(()),
                Difference::Missing(name) => ("missing", expected_row(&name)?.key, String::new()),
                Difference::Extra(actual) => ("extra", stored_key(actual), String::new()),
                Difference::Foreign(actual) => {
                    ("extra", stored_key(actual), ", not written by this pipeline".into())
                }
                Difference::Different(name, actual) => {
                    let columns = self.differing_values(shape, &expected_row(&name)?, &actual)?;
                    ("different", actual.key, format!(" in {columns}"))
                }
            };
            let line = format!("{key:.200}{columns}").replace(char::is_control, " ");
            Ok(writeln!(lines, "  {kind:<10} {line}")?)
        };
        if differences.count > 0 {
            differences.each(&mut list)?;
        }
        let ([missing, extra, different], name) = (counts, target_name(route, shape)?);
        write!(text, "sink {}: {name} should have {} rows; ", route.name, differences.rows)?;
        match (differences.count, &comparison.reader) {
            (0, _) => write!(text, "none differs")?,
            (_, None) => write!(text, "its target is missing")?,
            _ => write!(text, "{missing} missing, {extra} extra, {different} different")?,
        }
        if in_flight > 0 {
            write!(text, "; {in_flight} in flight and not checked")?;
        }
        match (differences.others, comparison.others.join(", ")) {
            (0, _) => {}
            (count, names) if names.is_empty() => {
                write!(text, "; {count} more are of other shards")?
            }
            (count, names) => write!(text, "; {count} more are left to {names}")?,
        }
        write!(text, "\n{lines}")?;
        Ok(foreign)
    }

    /// What a target has in a column that a plugin makes may be the value which the plugin is there to hide.
    fn may_show(&self, column: &Column) -> bool {
        !self.may_hold_hidden_values
            && column.made_by.is_none()
            && column.members.iter().all(|member| self.may_show(member))
    }

    fn differing_values(
        &self,
        shape: &Shape,
        expected: &ComparableRow,
        actual: &ComparableRow,
    ) -> Result<String> {
        let (expected, actual) = (Row::parse(&expected.row)?, Row::parse(&actual.row)?);
        let differing = expected.iter().filter(|(name, value)| actual.exact(name) != Some(value));
        let mut parts: Vec<String> = Vec::new();
        for (name, value) in differing {
            let may_show = shape.exact(name).is_some_and(|column| self.may_show(column));
            let found = actual.exact(name).unwrap_or(&Value::NULL);
            parts.push(match may_show || found.is_null() {
                true => format!("{name} (expected {value}, found {found})"),
                false => format!("{name} (expected {value}, found a value that is not shown)"),
            });
        }
        let more = parts.split_off(SHOWN_COLUMNS.min(parts.len())).len();
        parts.extend((more > 0).then(|| format!("and {more} more")));
        Ok(parts.join(", "))
    }
}
