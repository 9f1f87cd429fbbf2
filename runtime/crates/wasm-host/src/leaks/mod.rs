//! Stops the run where what a transform hides would get round it: a column under another name, or
//! columns and rows in a table that the transform does not take.

mod baseline;
mod columns;
mod intake;
mod tables;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use plugin_sdk::{Shape, TableName};

use self::baseline::Baseline;
pub use self::intake::Intake;
use self::intake::has_column;

pub struct LeakGuard {
    pipeline_folder: PathBuf,
    /// Only the pipeline's own run changes the stored baseline.
    may_write: bool,
    baseline: Baseline,
    stored: Baseline,
}

impl LeakGuard {
    /// Checks the tables that are known at start, and writes nothing. `established` has, for each
    /// transform, the tables that have come to it in earlier runs.
    pub fn start(
        pipeline_folder: &Path,
        run_folder: &Path,
        intakes: &[&Intake],
        established: &[BTreeSet<TableName>],
    ) -> Result<Self> {
        let stored = Baseline::read(pipeline_folder)?;
        let mut guard = Self {
            pipeline_folder: pipeline_folder.into(),
            may_write: run_folder == pipeline_folder,
            baseline: stored.clone(),
            stored,
        };
        guard.admit_tables(intakes, established);
        guard.admit_new_columns(intakes, |index, name| {
            established[index].is_empty() || established[index].contains(name)
        });
        // These shapes also tell of DDL that is yet to come, so nothing is learnt from them.
        let mut trial = guard.baseline.clone();
        for intake in intakes {
            let checked = intake
                .tables
                .iter()
                .try_for_each(|shape| check(&mut trial, intake, shape, intakes));
            checked.with_context(|| {
                format!("{}: transform {}", intake.location.of("tables"), intake.transform)
            })?;
        }
        Ok(guard)
    }

    /// Checks the shapes of a batch, before any sink gets it.
    pub fn check_arrivals(&mut self, intakes: &[&Intake]) -> Result<()> {
        if self.baseline.tables.is_empty() {
            self.admit_tables(intakes, &[]);
        }
        self.admit_new_columns(intakes, |_, _| true);
        let checked = intakes.iter().try_for_each(|intake| {
            let mut shapes = intake.arrived.iter();
            let checked =
                shapes.try_for_each(|shape| check(&mut self.baseline, intake, shape, intakes));
            checked.with_context(|| format!("transform {}", intake.transform))
        });
        if checked.is_ok() && hides_anything(intakes) {
            for layouts in self.baseline.layouts.values_mut() {
                layouts
                    .retain(|column, _| intakes.iter().any(|intake| intake.hiding.names(column)));
            }
            let arrived = intakes.iter().flat_map(|intake| &intake.arrived);
            self.baseline.tables.extend(arrived.map(|shape| shape.name.clone()));
        }
        // Also after a fault, which may have a cause that a new snapshot would not show.
        if self.may_write && self.baseline != self.stored {
            self.baseline.write(&self.pipeline_folder)?;
            self.stored.clone_from(&self.baseline);
        }
        checked
    }

    /// A pipeline that has never run has no new tables.
    fn admit_tables(&mut self, intakes: &[&Intake], established: &[BTreeSet<TableName>]) {
        if !hides_anything(intakes) {
            return;
        }
        let tables = &mut self.baseline.tables;
        tables.extend(established.iter().flatten().cloned());
        if tables.is_empty() {
            let known = intakes.iter().flat_map(|intake| intake.tables.iter());
            tables.extend(known.map(|shape| shape.name.clone()));
        }
    }

    /// Whoever first hides a column has seen the tables that there are, and has chosen among them.
    fn admit_new_columns(
        &mut self,
        intakes: &[&Intake],
        is_established: impl Fn(usize, &TableName) -> bool,
    ) {
        let known: BTreeSet<String> = self.baseline.unrelated.keys().cloned().collect();
        for (index, intake) in
            intakes.iter().enumerate().filter(|(_, intake)| intake.tables.iter().next().is_some())
        {
            let named: BTreeSet<_> =
                intake.hiding.named().map(|name| name.to_lowercase()).collect();
            for column in &named - &known {
                let is_unrelated = |shape: &&Shape| {
                    !intake.takes(&shape.name)
                        && is_established(index, &shape.name)
                        && has_column(shape, &column)
                        && intake.namesake(shape, &column).is_none()
                };
                let tables: Vec<_> = intake
                    .tables
                    .iter()
                    .filter(is_unrelated)
                    .map(|shape| shape.name.clone())
                    .collect();
                self.baseline.unrelated.entry(column).or_default().extend(tables);
            }
        }
    }
}

fn hides_anything(intakes: &[&Intake]) -> bool {
    intakes.iter().any(|intake| !intake.hiding.is_empty())
}

fn check(baseline: &mut Baseline, intake: &Intake, shape: &Shape, chain: &[&Intake]) -> Result<()> {
    if intake.selector.excludes(&shape.name) {
        return Ok(());
    }
    tables::check_moved(baseline, intake, shape, chain)?;
    columns::check_altered_copy(baseline, intake, shape, chain)?;
    if !intake.takes(&shape.name) {
        return tables::check_may_pass(baseline, intake, shape, chain);
    }
    columns::check_old_names(baseline, intake, shape, chain)?;
    columns::check_renames(baseline, intake, shape)?;
    columns::check_new_columns(baseline, intake, shape)
}
