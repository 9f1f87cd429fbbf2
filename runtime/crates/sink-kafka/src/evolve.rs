//! A topic's next entry in the shapes topic.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use cdc_core::RESYNC;
use cdc_core::event::TableShapes;
use cdc_kafka_client::Entry;
use cdc_sink_kit::SinkHistory;
use jiff::Timestamp;
use plugin_sdk::{Column, Shape};

use crate::schema;

pub const MADE_ANEW: &str = "it was deleted and made anew, or has lost messages";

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

pub fn check_pipeline(entry: &Entry, SinkHistory { pipeline, .. }: &SinkHistory) -> Result<()> {
    ensure!(
        entry.pipeline == *pipeline,
        "it is the topic of the pipeline {}, and a topic has one writer. Set another `topic`; or if \
         that pipeline is no more, delete the topic",
        entry.pipeline
    );
    Ok(())
}

/// Refuses a topic with messages that `history` knows nothing of.
pub fn check_owner(entry: &Entry, history: &SinkHistory) -> Result<()> {
    check_pipeline(entry, history)?;
    ensure!(
        history.takes_over_at.is_some() || entry.lineage == history.lineage,
        "it was written with another state folder. If that is another pipeline's, such as another \
         shard's, set another `topic`. If it was this one's, the topic would keep rows that the \
         source has since deleted: put that folder back, or {RESYNC}"
    );
    Ok(())
}

pub fn check_fault(entry: &Entry) -> Result<()> {
    match &entry.fault {
        Some(fault) => {
            anyhow::bail!("it no longer has just its table's rows, as {fault}; {RESYNC}")
        }
        None => Ok(()),
    }
}

/// Whether a partition that had messages has none. `ends` are by partition.
pub fn is_made_anew(entry: &Entry, ends: &[i64]) -> bool {
    entry.filled.iter().any(|number| ends.get(*number as usize).is_none_or(|end| *end == 0))
}

/// Whether a truncate has deleted every row, and none has come since.
pub fn is_emptied(entry: &Entry, ends: &[i64]) -> bool {
    !entry.emptied_at.is_empty() && ends.starts_with(&entry.emptied_at)
}

/// Refuses a shape whose rows would get other keys than `earlier` has given them.
pub fn check_key(earlier: &Entry, (topic, shape): (&str, &Shape), has_schemas: bool) -> Result<()> {
    let renamed = renamed(earlier, shape);
    let is_same = |(old, new): (&String, &String)| {
        let is_numeric = |shape: &Shape, name| shape.exact(name).map(|key| key.kind.is_numeric());
        renamed.get(old).unwrap_or(old) == new
            && is_numeric(&earlier.shape, old) == is_numeric(shape, new)
    };
    let key_schema = has_schemas.then(|| schema::of_key(topic, shape, earlier.key_names()));
    ensure!(
        earlier.shape.key.len() == shape.key.len()
            && earlier.shape.key.iter().zip(&shape.key).all(is_same)
            && earlier.key_schema == key_schema,
        "the key of {} or the sink's `schemas` has changed, so that later messages would not replace \
         the earlier ones. Delete the topic or set another `topic`, and {RESYNC}",
        shape.name
    );
    Ok(())
}

/// Makes `next`, an entry as for an empty topic, follow the one whose messages the topic has.
pub fn follow(
    earlier: &Entry,
    (topic, shape): (&str, &Shape),
    ends: &[i64],
    next: &mut Entry,
) -> Result<()> {
    (next.partitions, next.mended) = (earlier.partitions, earlier.mended);
    (next.fault, next.emptied_at) = (earlier.fault.clone(), earlier.emptied_at.clone());
    let offsets = || ends.iter().take(earlier.partitions as usize).copied().collect();
    let (renamed, is_empty) = (renamed(earlier, shape), is_emptied(earlier, ends));
    let has_schemas = next.key_schema.is_some();
    if is_empty && (earlier.shape != next.shape || earlier.key_schema.is_some() != has_schemas) {
        next.add_barrier(earlier, offsets(), true, renamed);
        return Ok(());
    }
    check_key(earlier, (topic, shape), has_schemas)?;
    next.key_schema = earlier.key_schema.clone();
    if earlier.key_names() != shape.key {
        next.key_names = earlier.key_names().into();
    }
    for (name, version) in &earlier.since {
        if let Some(new) = renamed.get(name) {
            next.since.insert(new.clone(), *version);
        } else if earlier.shape.exact(name).is_some() || shape.exact(name).is_none() {
            next.since.insert(name.clone(), *version);
        }
    }
    if next.fault.is_none() && !is_empty {
        next.fault = shape.columns.iter().find_map(|column| fault_of(column, earlier));
    }
    match renamed.is_empty() {
        true => next.barriers = earlier.barriers.clone(),
        false => next.add_barrier(earlier, offsets(), false, renamed),
    }
    Ok(())
}

pub fn first(
    shape: &Shape,
    history: &SinkHistory,
    (version, partitions): (i64, i32),
    key_schema: Option<String>,
) -> Entry {
    let mut plain = TableShapes::without_ddl_marks(shape);
    // From `ab` to `AB` is a delete and a create, which come in any order: a target must tell them apart.
    plain.columns.iter_mut().for_each(|own| own.collation = None);
    Entry {
        format: 1,
        version,
        pipeline: history.pipeline.clone(),
        lineage: history.lineage.clone(),
        partitions,
        key_schema,
        shape: plain,
        since: shape.column_names().map(|name| (name.into(), version)).collect(),
        fault: None,
        mended: 0,
        key_names: Vec::new(),
        barriers: Vec::new(),
        filled: Default::default(),
        emptied_at: Vec::new(),
    }
}

/// New names by old ones. It has none where the shape comes a second time.
fn renamed(earlier: &Entry, shape: &Shape) -> BTreeMap<String, String> {
    let renaming = |column: &Column| {
        let old = column.renamed_from.clone().filter(|old| earlier.shape.exact(old).is_some())?;
        earlier.shape.exact(&column.name).is_none().then(|| (old, column.name.clone()))
    };
    shape.columns.iter().filter_map(renaming).collect()
}

/// Why the older messages are wrong about this column, if they are.
fn fault_of(column @ Column { name, .. }: &Column, earlier: &Entry) -> Option<String> {
    let is_new = earlier.shape.exact(name).is_none();
    let is_taken =
        column.renamed_from.as_ref().is_some_and(|old| earlier.shape.exact(old).is_some());
    let is_reused = if is_new { earlier.since.contains_key(name) } else { is_taken };
    match column.backfilled && is_new {
        true => Some(format!("the column {name} was added with a default")),
        false => {
            (column.stale || is_reused).then(|| format!("{name} is now the name of another column"))
        }
    }
}
