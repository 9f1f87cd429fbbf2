//! Whether today's pipeline file can carry on from the checkpoint.

use anyhow::{Result, ensure};
use plugin_sdk::Shape;
use tracing::warn;

use crate::START_OVER;
use crate::checkpoint::{Checkpoint, TransformRecord};
use crate::source::Source;

/// Moves the source to the checkpoint, and returns the tables that exist there.
pub fn seek(checkpoint: &Checkpoint, source: &mut dyn Source) -> Result<Vec<Shape>> {
    let Some(mark) = &checkpoint.mark else { return Ok(Vec::new()) };
    let identity = source.identity();
    ensure!(
        checkpoint.source == identity,
        "the checkpoint belongs to {}, and the source is now {identity}. Go back to that source, \
         or {START_OVER}",
        checkpoint.source
    );
    let opening = source.seek(&mark.position)?;
    for Shape { name, .. } in &opening {
        ensure!(
            checkpoint.source_tables.contains(name),
            "{name} is new in the source's `tables`, and its earlier rows have gone by. Take it \
             out and give it a pipeline of its own, or {START_OVER}"
        );
    }
    Ok(opening)
}

pub fn check_transforms(
    checkpoint: &Checkpoint,
    records: &[TransformRecord],
    outputs: &[Shape],
) -> Result<()> {
    if checkpoint.mark.is_none() {
        return Ok(());
    }
    let earlier = &checkpoint.transforms;
    for record in records.iter().filter(|record| record.fingerprint.is_some()) {
        let has_state = |old: &TransformRecord| {
            old.name == record.name && old.fingerprint == record.fingerprint
        };
        ensure!(
            earlier.iter().any(has_state),
            "the transform {} keeps state, and is new or has changed so that its stored state does \
             not fit. Change it back, or {START_OVER}",
            record.name
        );
    }
    if earlier.len() != records.len()
        || !earlier.iter().zip(records).all(|(old, new)| old.same_as(new))
    {
        let names: Vec<String> = outputs.iter().map(|shape| shape.name.to_string()).collect();
        warn!(
            "the transforms have changed, which affects later changes only. Rows already written \
             for {} stay as they are; to redo them, {START_OVER}",
            names.join(", ")
        );
        for shape in outputs.iter().filter(|shape| shape.key.is_empty()) {
            warn!(
                "{} has no key: if its rows now come out differently, later updates and deletes \
                 will miss the rows already written",
                shape.name
            );
        }
    }
    Ok(())
}
