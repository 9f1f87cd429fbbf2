//! Checks that the pipeline file can resume from the checkpoint, and moves the source there.

use anyhow::{Result, ensure};
use cdc_core::event::BatchEnd;
use cdc_core::{RESYNC, RunContext};
use cdc_source_kit::{Source, SourceContext};
use cdc_store::{Backlog, BacklogEntry, Checkpoint, Store, TransformRecord};
use plugin_sdk::Shape;
use tracing::warn;

use crate::Options;
use crate::options::Role;

/// Where the state folder says that the pipeline stands.
pub struct StoredState {
    pub checkpoint: Checkpoint,
    backlog: Vec<BacklogEntry>,
}

impl StoredState {
    pub fn read(store: &Store) -> Result<Self> {
        let checkpoint = store.checkpoint()?.unwrap_or_default();
        Ok(Self { checkpoint, backlog: Backlog(store.clone()).batches()? })
    }

    pub fn source_context(store: &Store, run: &RunContext) -> Result<SourceContext> {
        Ok(SourceContext {
            folder: store.folder().into(),
            notes: Backlog(store.clone()).notes()?,
            run: run.clone(),
        })
    }

    /// Moves the source past all that is stored. Returns the tables that exist at the checkpoint,
    /// less those whose shapes come with the backlog.
    pub fn seek(
        &mut self,
        source: &mut dyn Source,
        options: &Options,
        role: Role,
    ) -> Result<Vec<Shape>> {
        let (checkpoint, identity) = (&mut self.checkpoint, source.identity());
        let latest = self.backlog.last().map(|stored| &stored.batch_end);
        let Some(batch_end) = latest.or(checkpoint.batch_end.as_ref()) else {
            checkpoint.source = identity;
            return Ok(Vec::new());
        };
        if role == Role::Resend {
            checkpoint.source.clone_from(&identity);
        }
        ensure!(
            checkpoint.source == identity,
            "the checkpoint belongs to {}, and the source is now {identity}. Go back to that source, \
             or {RESYNC}",
            checkpoint.source
        );
        if source.is_shared() && options.joins_group(role) {
            // Other workers have gone on meanwhile, so only the group knows these.
            (checkpoint.output_tables, checkpoint.sinks, checkpoint.stale) = Default::default();
            return if role == Role::Resend {
                Ok(Vec::new())
            } else {
                source.seek(&batch_end.position)
            };
        }
        let mut initial_shapes = source.seek(&batch_end.position)?;
        initial_shapes
            .retain(|shape| !self.backlog.iter().any(|batch| batch.shaped.contains(&shape.name)));
        for Shape { name, .. } in initial_shapes.iter().filter(|_| source.is_replayable()) {
            ensure!(
                checkpoint.source_tables.contains(name),
                "{name} is new in the source's `tables`, and its earlier rows have gone by. Take it \
                 out and give it a pipeline of its own, or {RESYNC}"
            );
        }
        Ok(initial_shapes)
    }

    /// The last batch that an earlier run may have given to a sink, as far as the backlog knows.
    pub fn last_sequence(&self) -> u64 {
        self.backlog.last().map_or(self.checkpoint.sequence(), |stored| stored.batch_end.sequence)
    }

    /// Refuses a sink's batch end that the backlog will not bring again.
    pub fn check_backlog_has(&self, batch_end: &BatchEnd) -> Result<()> {
        ensure!(
            self.backlog.iter().any(|stored| stored.batch_end == *batch_end),
            "a target has rows that the state folder knows nothing of, so that folder is an old \
             copy. Bring back the newest, or {RESYNC}"
        );
        Ok(())
    }
}

/// Says whether they have changed since rows were written. A worker `rebuilds` their state.
pub fn check_transforms(
    checkpoint: &Checkpoint,
    records: &[TransformRecord],
    rebuilds: bool,
) -> Result<bool> {
    if checkpoint.batch_end.is_none() {
        return Ok(false);
    }
    let earlier = &checkpoint.transforms;
    for record in records.iter().filter(|record| record.fingerprint.is_some() && !rebuilds) {
        let has_state = |old: &TransformRecord| {
            old.name == record.name && old.fingerprint == record.fingerprint
        };
        ensure!(
            earlier.iter().any(has_state),
            "the transform {} keeps state, and is new or has changed so that its stored state does \
             not fit. Change it back, or {RESYNC}",
            record.name
        );
    }
    Ok(earlier.len() != records.len()
        || !earlier.iter().zip(records).all(|(old, new)| old.same_as(new)))
}

pub fn warn_of_stale_rows(outputs: &[&Shape]) {
    let names: Vec<String> = outputs.iter().map(|shape| shape.name.to_string()).collect();
    if !names.is_empty() {
        warn!(
            "the transforms have changed, which affects later changes only. Rows already written \
             for {} stay as they are, and may be stale: a later change misses one that would now be \
             dropped or go elsewhere, and a join goes on using those that it has stored. To redo \
             them, {RESYNC}",
            names.join(", ")
        );
    }
    for shape in outputs.iter().filter(|shape| shape.key.is_empty()) {
        warn!(
            "{} has no key: if its rows now come out differently, later updates and deletes will \
             miss the rows already written",
            shape.name
        );
    }
}
