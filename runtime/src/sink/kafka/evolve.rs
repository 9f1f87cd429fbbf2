//! A topic's next entry in the shapes topic.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use plugin_sdk::{Column, Shape};

use crate::RESYNC;
use crate::event::Shapes;
use crate::kafka::Entry;
use crate::sink::History;

/// It is greater than any earlier one, also if the shapes topic was lost.
pub fn version_after(earlier: Option<&Entry>) -> i64 {
    Timestamp::now().as_millisecond().max(earlier.map_or(0, |own| own.version.saturating_add(1)))
}

pub fn require_entry<E>(entry: Option<E>) -> Result<E> {
    entry.with_context(|| {
        format!(
            "it has messages, and the shapes topic says nothing of it. Check `shapes_topic`; or \
             delete the topic or set another `topic`, and {RESYNC}"
        )
    })
}

/// Refuses a topic with messages that `history` knows nothing of.
pub fn check_owner(
    entry: &Entry,
    History { pipeline, lineage, adopts, .. }: &History,
) -> Result<()> {
    ensure!(
        entry.pipeline == *pipeline,
        "it is the topic of the pipeline {}; set another `topic`",
        entry.pipeline
    );
    ensure!(
        adopts.is_some() || entry.lineage == *lineage,
        "it was written with another state folder, and would keep rows that the source has since \
         deleted. Put that folder back, or {RESYNC}"
    );
    Ok(())
}

pub fn check_key(earlier: &Entry, shape: &Shape, key_schema: Option<&str>) -> Result<()> {
    ensure!(
        earlier.shape.key == shape.key && earlier.key_schema.as_deref() == key_schema,
        "the key of {} or the sink's `schemas` has changed, so that later messages would not replace \
         the earlier ones. Delete the topic or set another `topic`, and {RESYNC}",
        shape.name
    );
    Ok(())
}

/// Makes `next`, an entry as for an empty topic, follow the one whose messages the topic has.
pub fn follow(earlier: &Entry, shape: &Shape, next: &mut Entry) -> Result<()> {
    check_key(earlier, shape, next.key_schema.as_deref())?;
    (next.partitions, next.mended) = (earlier.partitions, earlier.mended);
    let kept = earlier
        .since
        .iter()
        .filter(|(name, _)| earlier.shape.exact(name).is_some() || shape.exact(name).is_none());
    next.since.extend(kept.map(|(name, version)| (name.clone(), *version)));
    next.fault = earlier
        .fault
        .clone()
        .or_else(|| shape.columns.iter().find_map(|own| fault_of(own, earlier)));
    Ok(())
}

pub fn first(
    shape: &Shape,
    history: &History,
    (version, partitions): (i64, i32),
    key_schema: Option<String>,
) -> Entry {
    let mut plain = Shapes::plain(shape);
    // From `ab` to `AB` is a delete and a create, which come in any order: a target must tell them apart.
    plain.columns.iter_mut().for_each(|own| own.collation = None);
    Entry {
        format: Entry::FORMAT,
        version,
        pipeline: history.pipeline.clone(),
        lineage: history.lineage.clone(),
        partitions,
        key_schema,
        shape: plain,
        since: shape.column_names().map(|name| (name.into(), version)).collect(),
        fault: None,
        mended: 0,
    }
}

/// Why the older messages are wrong about this column, if they are.
fn fault_of(column @ Column { name, .. }: &Column, earlier: &Entry) -> Option<String> {
    let is_back = earlier.since.contains_key(name) && earlier.shape.exact(name).is_none();
    match &column.renamed_from {
        Some(old) => Some(format!("the column {old} was renamed to {name}")),
        None if column.backfilled => Some(format!("the column {name} was added with a default")),
        None => {
            (column.stale || is_back).then(|| format!("{name} is now the name of another column"))
        }
    }
}
