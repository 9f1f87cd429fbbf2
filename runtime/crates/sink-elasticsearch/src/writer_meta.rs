//! Maintains a pipeline's entries in an index's `_meta`, by which it notices that the index was
//! replaced, restored or written by others.
//!
//! `_meta.cdc_run` is a stored format. Apart from `key` and `rebuild`, its members are objects with
//! an entry for each writer (`mode/pipeline`):
//!
//! - `lineages`: the state folder that wrote the documents.
//! - `histories`: the index's [shard history](IndexDefinition::shard_history), [`INCOMPLETE`] or
//!   [`REPLACED`].
//! - `scopes`: the rows that the writer owns.
//! - `key`, `keys`: the columns that the ids are made from.
//! - `columns`: the columns' types, if the index is shared.

use anyhow::{Result, ensure};
use cdc_core::RESYNC;
use cdc_sink_kit::ownership::TargetWriter;
use cdc_sink_kit::{Policy, SinkStartState};
use plugin_sdk::Column;
use plugin_sdk::names::same_but_for_case;
use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

use crate::client::Client;
use crate::definition::{IndexDefinition, strings};
use crate::index::TargetIndex;

/// The lineage that workers store, since each has a different state folder.
const WORKERS: &str = "workers";

/// The stored history of an index that lacks values until a resync has repaired it.
pub const INCOMPLETE: &str = "incomplete";

/// The stored history of an index that replaced the one that a run was writing to.
pub const REPLACED: &str = "replaced";

/// Reads and writes one pipeline's entries in `_meta`.
pub struct WriterMeta<'c> {
    client: &'c Client,
    start_state: &'c SinkStartState,
    /// The pipeline's name in `_meta`.
    pub writer: String,
    lineage: &'c str,
}

impl<'c> WriterMeta<'c> {
    pub fn new(client: &'c Client, start_state: &'c SinkStartState) -> Self {
        let SinkStartState { mode, pipeline, lineage, has_other_workers, .. } = start_state;
        let lineage = if *has_other_workers { WORKERS } else { lineage };
        Self { client, start_state, writer: format!("{mode}/{pipeline}"), lineage }
    }

    pub fn has_written(&self, definition: &IndexDefinition) -> bool {
        definition.writers().any(|writer| *writer == self.writer)
    }

    pub fn has_other_writers(&self, definition: &IndexDefinition) -> bool {
        self.start_state.has_other_workers || self.other_writers(definition).next().is_some()
    }

    fn other_writers<'d>(
        &self,
        definition: &'d IndexDefinition,
    ) -> impl Iterator<Item = &'d String> {
        definition.writers().filter(|writer| **writer != self.writer && !self.replaces(writer))
    }

    /// The columns that the other writers have [declared](Self::declare_columns), each named by its
    /// field's path.
    pub fn other_columns(&self, definition: &IndexDefinition) -> Vec<Column> {
        let declared = |writer: &String| definition.meta()["columns"][writer].as_object();
        let column = |(path, declared): (&String, &Json)| {
            let (kind, precision, scale) = Deserialize::deserialize(declared).ok()?;
            let mut column = Column::new(path, kind);
            (column.precision, column.scale) = (precision, scale);
            Some(column)
        };
        self.other_writers(definition).filter_map(declared).flatten().filter_map(column).collect()
    }

    /// Records the columns' types in a shared index, so that another writer's DDL keeps fields that
    /// can hold them. Returns whether `_meta` changed.
    pub async fn declare_columns(&self, index: &TargetIndex) -> Result<bool> {
        fn add(types: &mut Map<String, Json>, path: &str, column: &Column) {
            if !column.untyped {
                types.insert(path.into(), json!([column.kind, column.precision, column.scale]));
            }
            for member in &column.members {
                add(types, &format!("{path}.{}", member.name), member);
            }
        }
        let TargetIndex { definition, shape, fields, .. } = index;
        let has_other_workers = has_shard(index) || self.has_other_writers(definition);
        if !has_other_workers || self.start_state.has_other_workers || !self.has_written(definition)
        {
            return Ok(false);
        }
        let (mut meta, mut types) = (definition.meta().clone(), Map::new());
        shape.columns.iter().zip(fields).for_each(|(column, path)| add(&mut types, path, column));
        meta["columns"][&self.writer] = types.into();
        self.write_if_changed(definition, meta).await
    }

    pub fn as_writer(&self, policy: &Policy) -> TargetWriter {
        TargetWriter::new(&self.start_state.pipeline, policy)
    }

    /// The other pipelines that write to the index. A replay and a live run of one pipeline count
    /// as the same writer here.
    pub fn other_pipelines(&self, definition: &IndexDefinition) -> Vec<TargetWriter> {
        let (pipeline, replaces) = (&self.start_state.pipeline, self.start_state.replaces());
        let mut others = definition.pipelines();
        others.retain(|other| other.is_other_than(pipeline, replaces));
        others
    }

    fn replaces(&self, writer: &str) -> bool {
        writer
            .split_once('/')
            .is_some_and(|(_, name)| self.start_state.replaces().iter().any(|old| old == name))
    }

    /// Fails if another state folder wrote the index, or if it `was_written` and now lacks some of
    /// that. `shard_history` is the index's current one.
    pub async fn check(
        &self,
        index: &TargetIndex,
        shard_history: &str,
        was_written: bool,
    ) -> Result<()> {
        if self.start_state.is_unrepaired(&index.shape.name) {
            return Ok(());
        }
        let (meta, is_empty) = (index.definition.meta(), || index.is_empty(self.client));
        let has_lineage =
            meta["lineages"][&self.writer].as_str().map(|stored| stored == self.lineage);
        ensure!(
            has_lineage != Some(false) || self.start_state.has_other_workers || is_empty().await?,
            "it was written with another state folder, and would keep rows that the source has \
             since deleted. Put that folder back, or {RESYNC}"
        );
        ensure!(
            meta["histories"][&self.writer] != REPLACED,
            "it was deleted and made again while the pipeline ran, so it lacks documents. A write may \
             have made it, with guessed mappings: if you did not, delete it. Then {RESYNC}"
        );
        ensure!(
            meta["histories"][&self.writer] != INCOMPLETE,
            "it lacks values that did not fit their field's new type, as a resync of other tables rebuilt it; {RESYNC}"
        );
        ensure!(
            !was_written
                || meta["histories"][&self.writer]
                    .as_str()
                    .is_none_or(|stored| stored == shard_history),
            "it was restored from a backup or copied from another index, and may lack later changes; {RESYNC}"
        );
        Ok(())
    }

    /// Fails if an index that the pipeline has written does not list it. An index with documents
    /// and no writers at all is accepted as the user's own reindex.
    pub async fn check_is_listed(&self, index: &TargetIndex) -> Result<()> {
        let definition = &index.definition;
        // The pipeline may have had another name.
        let has_lineage = |writer: &String| definition.meta()["lineages"][writer] == self.lineage;
        ensure!(
            self.start_state.is_unrepaired(&index.shape.name)
                || self.has_written(definition)
                || definition.writers().any(has_lineage)
                || !(definition.has_writers() || index.is_empty(self.client).await?),
            "it was deleted and made again, or taken over by another pipeline, so it lacks the \
             documents written so far; {RESYNC}"
        );
        Ok(())
    }

    /// Whether the documents' ids were made from a key other than the shape's.
    pub fn has_other_key(&self, index: &TargetIndex) -> bool {
        let (stored, shape) = (stored_key(index.definition.meta(), &self.writer), &index.shape);
        let is_same = |(old, new): (&str, &String)| {
            let old_name = shape.exact(new).and_then(|column| column.renamed_from.as_deref());
            same_but_for_case(old, new) || old_name.is_some_and(|name| same_but_for_case(old, name))
        };
        !stored.is_null()
            && (strings(stored).count() != shape.key.len()
                || !strings(stored).zip(&shape.key).all(is_same))
    }

    /// Records the key, the lineage, the scope and the shard history. Returns whether `_meta`
    /// changed.
    ///
    /// A stored history is only replaced if the index `is_up_to_date` with the source, so a
    /// restored index keeps being reported until it is repaired.
    pub async fn register(
        &self,
        index: &TargetIndex,
        shard_history: &str,
        is_up_to_date: bool,
    ) -> Result<bool> {
        let object = |json: &Json| Json::Object(json.as_object().cloned().unwrap_or_default());
        let stored = index.definition.meta();
        let mut meta = object(stored);
        record_key(&mut meta, &self.writer, index);
        (meta["lineages"], meta["histories"]) =
            (object(&stored["lineages"]), object(&stored["histories"]));
        meta["lineages"][&self.writer] = self.lineage.into();
        if is_up_to_date || stored["histories"][&self.writer].is_null() {
            meta["histories"][&self.writer] = shard_history.into();
        }
        meta["scopes"] = object(&stored["scopes"]);
        meta["scopes"][&self.writer] = self.as_writer(&index.options.policy).scope.into();
        for entries in ["lineages", "histories", "scopes", "keys", "columns"] {
            if let Some(entries) = meta.get_mut(entries).and_then(Json::as_object_mut) {
                entries.retain(|writer, _| *writer == self.writer || !self.replaces(writer));
            }
        }
        self.write_if_changed(&index.definition, meta).await
    }

    async fn write_if_changed(&self, definition: &IndexDefinition, meta: Json) -> Result<bool> {
        if meta == *definition.meta() {
            return Ok(false);
        }
        definition.clone().write_meta(self.client, meta).await.map(|()| true)
    }
}

fn has_shard(index: &TargetIndex) -> bool {
    index.options.policy.owned_scope.as_ref().is_some_and(|scope| !scope.is_empty())
}

/// The columns that the writer's ids were made from. Each `shard` has a separate entry, because a
/// migration may rename them on one server after another.
pub fn stored_key<'m>(meta: &'m Json, writer: &str) -> &'m Json {
    meta["keys"].get(writer).unwrap_or(&meta["key"])
}

/// Records in `meta` that the writer's ids are made from the shape's key.
pub fn record_key(meta: &mut Json, writer: &str, index: &TargetIndex) {
    let key = &index.shape.key;
    let lower = |name: &str| name.to_lowercase();
    if !strings(stored_key(meta, writer)).map(lower).eq(key.iter().map(|name| lower(name))) {
        meta["key"] = json!(key);
    }
    if has_shard(index) || meta.get("keys").is_some_and(|keys| keys.get(writer).is_some()) {
        meta["keys"][writer] = json!(key);
    }
}
