//! Checks that a topic can take a table's new shape, and builds its next entry in the shapes topic.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use cdc_core::RESYNC;
use cdc_core::event::TableShapes;
use cdc_kafka_client::ShapeEntry;
use cdc_sink_kit::SinkStartState;
use jiff::Timestamp;
use plugin_sdk::{Column, Shape};

use crate::connect_schema;

pub const RECREATED_FAULT: &str = "it was deleted and made anew, or has lost messages";

/// Returns a version above every earlier one, even if the shapes topic was lost.
pub fn next_version(earlier: Option<&ShapeEntry>) -> i64 {
    Timestamp::now()
        .as_millisecond()
        .max(earlier.map_or(0, |entry| entry.version.saturating_add(1)))
}

pub fn require_entry<E>(entry: Option<E>) -> Result<E> {
    entry.with_context(|| {
        format!(
            "it has messages, and the shapes topic says nothing of it. Check `shapes_topic`; or \
             delete the topic or set another `topic`, and {RESYNC}"
        )
    })
}

pub fn check_pipeline(
    entry: &ShapeEntry,
    SinkStartState { pipeline, .. }: &SinkStartState,
) -> Result<()> {
    ensure!(
        entry.pipeline == *pipeline,
        "it is the topic of the pipeline {}, and a topic has one writer. Set another `topic`; or if \
         that pipeline no longer exists, delete the topic",
        entry.pipeline
    );
    Ok(())
}

/// Refuses a topic that another pipeline or another state folder wrote.
pub fn check_owner(entry: &ShapeEntry, start_state: &SinkStartState) -> Result<()> {
    check_pipeline(entry, start_state)?;
    ensure!(
        start_state.is_unrepaired(&entry.shape.name) || entry.lineage == start_state.lineage,
        "it was written with another state folder. If that is another pipeline's, such as another \
         shard's, set another `topic`. If it was this one's, the topic would keep rows that the \
         source has since deleted: put that folder back, or {RESYNC}"
    );
    Ok(())
}

pub fn check_fault(entry: &ShapeEntry) -> Result<()> {
    match &entry.fault {
        Some(fault) => {
            anyhow::bail!("it no longer has just its table's rows, as {fault}; {RESYNC}")
        }
        None => Ok(()),
    }
}

/// Whether a partition that had messages is now empty. `ends` is indexed by partition.
pub fn is_recreated(entry: &ShapeEntry, ends: &[i64]) -> bool {
    entry
        .nonempty_partitions
        .iter()
        .any(|number| ends.get(*number as usize).is_none_or(|end| *end == 0))
}

/// Whether a truncate has deleted every row, and none has come since.
pub fn is_emptied(entry: &ShapeEntry, ends: &[i64]) -> bool {
    !entry.emptied_at.is_empty() && ends.starts_with(&entry.emptied_at)
}

/// Refuses a shape whose rows would get other keys than `earlier` has given them.
pub fn check_key(
    earlier: &ShapeEntry,
    (topic, shape): (&str, &Shape),
    has_schemas: bool,
) -> Result<()> {
    let renamed = renamed_columns(earlier, shape);
    let is_same = |(old, new): (&String, &String)| {
        let is_numeric = |shape: &Shape, name| shape.exact(name).map(|key| key.kind.is_numeric());
        renamed.get(old).unwrap_or(old) == new
            && is_numeric(&earlier.shape, old) == is_numeric(shape, new)
    };
    let key_schema =
        has_schemas.then(|| connect_schema::for_key(topic, shape, earlier.key_names()));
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

/// Turns `next`, an entry built for an empty topic, into the successor of `earlier`.
pub fn inherit(
    earlier: &ShapeEntry,
    (topic, shape): (&str, &Shape),
    ends: &[i64],
    next: &mut ShapeEntry,
) -> Result<()> {
    (next.partitions, next.repaired_version) = (earlier.partitions, earlier.repaired_version);
    (next.fault, next.emptied_at) = (earlier.fault.clone(), earlier.emptied_at.clone());
    let offsets = || ends.iter().take(earlier.partitions as usize).copied().collect();
    let (renamed, is_empty) = (renamed_columns(earlier, shape), is_emptied(earlier, ends));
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
    for (name, version) in &earlier.column_versions {
        if let Some(new) = renamed.get(name) {
            next.column_versions.insert(new.clone(), *version);
        } else if earlier.shape.exact(name).is_some() || shape.exact(name).is_none() {
            next.column_versions.insert(name.clone(), *version);
        }
    }
    if next.fault.is_none() && !is_empty {
        next.fault = shape.columns.iter().find_map(|column| column_fault(column, earlier));
    }
    match renamed.is_empty() {
        true => next.barriers = earlier.barriers.clone(),
        false => next.add_barrier(earlier, offsets(), false, renamed),
    }
    Ok(())
}

/// Builds the entry for an empty topic.
pub fn initial_entry(
    shape: &Shape,
    start_state: &SinkStartState,
    (version, partitions): (i64, i32),
    key_schema: Option<String>,
) -> ShapeEntry {
    let mut plain = TableShapes::without_ddl_marks(shape);
    // A key change from `ab` to `AB` is a delete and a create in any order, so a target must tell
    // the two keys apart.
    plain.columns.iter_mut().for_each(|column| column.collation = None);
    ShapeEntry {
        format: 1,
        version,
        pipeline: start_state.pipeline.clone(),
        lineage: start_state.lineage.clone(),
        partitions,
        key_schema,
        shape: plain,
        column_versions: shape.column_names().map(|name| (name.into(), version)).collect(),
        fault: None,
        repaired_version: 0,
        key_names: Vec::new(),
        barriers: Vec::new(),
        nonempty_partitions: Default::default(),
        emptied_at: Vec::new(),
    }
}

/// Maps the old names of renamed columns to their new ones. It is empty if the shape is a repeat.
fn renamed_columns(earlier: &ShapeEntry, shape: &Shape) -> BTreeMap<String, String> {
    let renaming = |column: &Column| {
        let old = column.renamed_from.clone().filter(|old| earlier.shape.exact(old).is_some())?;
        earlier.shape.exact(&column.name).is_none().then(|| (old, column.name.clone()))
    };
    shape.columns.iter().filter_map(renaming).collect()
}

/// Why the older messages are wrong about this column, if they are.
fn column_fault(column @ Column { name, .. }: &Column, earlier: &ShapeEntry) -> Option<String> {
    let is_new = earlier.shape.exact(name).is_none();
    let is_taken =
        column.renamed_from.as_ref().is_some_and(|old| earlier.shape.exact(old).is_some());
    let is_reused = if is_new { earlier.column_versions.contains_key(name) } else { is_taken };
    match column.backfilled && is_new {
        true => Some(format!("the column {name} was added with a default")),
        false => {
            (column.stale || is_reused).then(|| format!("{name} is now the name of another column"))
        }
    }
}
