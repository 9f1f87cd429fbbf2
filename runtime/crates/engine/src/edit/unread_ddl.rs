//! Handles an edit that comes together with DDL which the pipeline has yet to read, as when a
//! deployment stops the pipeline, migrates the source and changes the transforms.

use anyhow::{Result, ensure};
use cdc_sink_kit::Route;
use cdc_wasm_host::KnownTables;
use plugin_sdk::Shape;

use super::old_chain::Restored;
use super::{Impact, Version, shape_named};
use crate::assembly::Assembly;

impl Assembly {
    /// Fails if the edited transforms fit the source's tables only as they are after that DDL.
    pub(super) fn check_fits_before_ddl(&self) -> Result<()> {
        let try_shapes = |shapes: &[Shape]| self.chain.try_shapes(shapes.to_vec(), &self.store);
        if self.has_unread_ddl()
            && let Err(misfit) = try_shapes(&self.resumed_shapes)
            && try_shapes(&self.inputs.shapes).is_ok()
        {
            return Err(misfit);
        }
        Ok(())
    }

    /// A column from that DDL which the edit hides, and which the old transforms would deliver.
    pub(super) fn exposed_column(&self, old: &Restored) -> Option<String> {
        let is_exposed = |column: &&str| {
            let mut outputs = old.outputs.shapes.iter().filter(|shape| has_column(shape, column));
            outputs.any(|shape| {
                let is_kept = shape_named(&self.outputs.shapes, &shape.name)
                    .is_some_and(|edited| has_column(edited, column));
                !is_kept || (self.chain.masks(column) && !old.chain.masks(column))
            })
        };
        self.resumed_shapes.iter().find_map(|resumed| {
            let present = shape_named(&self.inputs.shapes, &resumed.name)?;
            let mut new = present.column_names().filter(|name| !has_column(resumed, name));
            new.find(is_exposed).map(|column| format!("`{column}` of {}", present.name))
        })
    }

    /// The old transforms must not run then, so a backfill passes over the tables' changes until now.
    pub(super) fn check_may_skip_log(&self, exposed_column: &str) -> Result<()> {
        let needs_each_change =
            |route: &Route| !route.has_targets() || route.policy.keeps_deleted_rows();
        ensure!(
            !self.router.routes().iter().any(needs_each_change),
            "the edit must wait for a backfill, and the transforms from before it would deliver the new \
             column {exposed_column} meanwhile. Only mask or drop that at first, and make the rest of the \
             edit once the pipeline has caught up"
        );
        Ok(())
    }

    /// For an edit that applies at once. The targets have the columns from before that DDL, so those
    /// are the ones to clear.
    pub(super) fn clear_columns_as_before_ddl(&self, old: &Restored, impact: &mut Impact) {
        if !self.has_unread_ddl() {
            return;
        }
        let [earlier, edited] = [&old.outputs, &self.outputs].map(|outputs| KnownTables {
            shapes: outputs.initial_shapes.clone(),
            ..outputs.clone()
        });
        let before = Impact::between(
            Some(Version { chain: &old.chain, outputs: &earlier }),
            Version { chain: &self.chain, outputs: &edited },
            &impact.stale,
            &self.storing_sinks(),
        );
        let known_sinks = &self.stored.checkpoint.sinks;
        let cleared = &mut impact.cleared_columns;
        cleared.retain(|cleared| {
            shape_named(&earlier.shapes, &cleared.table)
                .is_none_or(|shape| has_column(shape, &cleared.column.name))
        });
        cleared.extend(
            before
                .cleared_columns
                .into_iter()
                .filter(|cleared| known_sinks.contains_key(&cleared.sink)),
        );
    }

    fn has_unread_ddl(&self) -> bool {
        let present = |shape: &Shape| shape_named(&self.inputs.shapes, &shape.name);
        self.resumed_shapes.iter().any(|shape| present(shape) != Some(shape))
    }
}

/// The tables as they will be once the pipeline has read all DDL. None if there is none to read.
pub fn after_ddl(tables: &KnownTables) -> Option<KnownTables> {
    let present = |shape: &Shape| shape_named(&tables.shapes, &shape.name).cloned();
    let initial_shapes: Vec<Shape> = tables.initial_shapes.iter().filter_map(present).collect();
    (initial_shapes != tables.initial_shapes)
        .then(|| KnownTables { initial_shapes, ..tables.clone() })
}

fn has_column(shape: &Shape, name: &str) -> bool {
    !matches!(shape.find(name), Ok(None))
}
