//! What a pipeline leaves in an index's `_meta`, so that it notices when the index is not as it left it.

use anyhow::{Result, ensure};
use cdc_core::RESYNC;
use cdc_sink_kit::ownership::TargetWriter;
use cdc_sink_kit::{Policy, SinkHistory};
use plugin_sdk::Column;
use plugin_sdk::names::same_but_for_case;
use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

use crate::client::Client;
use crate::definition::{Definition, strings};
use crate::index::Index;

/// Stands for the lineage of workers, who have none in common.
const WORKERS: &str = "workers";

/// Stands for the history of an index that lacks values until a resync has mended it.
pub const INCOMPLETE: &str = "incomplete";

/// Stands for the history of an index that took the place of the one that a run was writing to.
pub const REPLACED: &str = "replaced";

pub struct Claim<'c> {
    client: &'c Client,
    history: &'c SinkHistory,
    /// The pipeline's name in `_meta`.
    pub writer: String,
    lineage: &'c str,
}

impl<'c> Claim<'c> {
    pub fn new(client: &'c Client, history: &'c SinkHistory) -> Self {
        let SinkHistory { mode, pipeline, lineage, is_shared, .. } = history;
        let lineage = if *is_shared { WORKERS } else { lineage };
        Self { client, history, writer: format!("{mode}/{pipeline}"), lineage }
    }

    pub fn has_written(&self, definition: &Definition) -> bool {
        definition.writers().any(|writer| *writer == self.writer)
    }

    pub fn has_other_writers(&self, definition: &Definition) -> bool {
        self.history.is_shared || self.other_writers(definition).next().is_some()
    }

    fn other_writers<'d>(&self, definition: &'d Definition) -> impl Iterator<Item = &'d String> {
        definition.writers().filter(|writer| **writer != self.writer && !self.replaces(writer))
    }

    /// What the other writers have [declared](Self::declare), each named by its field's path.
    pub fn other_columns(&self, definition: &Definition) -> Vec<Column> {
        let declared = |writer: &String| definition.meta()["columns"][writer].as_object();
        let column = |(path, declared): (&String, &Json)| {
            let (kind, precision, scale) = Deserialize::deserialize(declared).ok()?;
            let mut column = Column::new(path, kind);
            (column.precision, column.scale) = (precision, scale);
            Some(column)
        };
        self.other_writers(definition).filter_map(declared).flatten().filter_map(column).collect()
    }

    /// Notes the columns' types in an index that is shared, so that another writer's DDL leaves fields
    /// that hold them. Returns whether that changed anything.
    pub async fn declare(&self, index: &Index) -> Result<bool> {
        fn add(all: &mut Map<String, Json>, path: &str, column: &Column) {
            if !column.untyped {
                all.insert(path.into(), json!([column.kind, column.precision, column.scale]));
            }
            for member in &column.members {
                add(all, &format!("{path}.{}", member.name), member);
            }
        }
        let Index { definition, shape, fields, .. } = index;
        let is_shared = has_shard(index) || self.has_other_writers(definition);
        if !is_shared || self.history.is_shared || !self.has_written(definition) {
            return Ok(false);
        }
        let (mut meta, mut all) = (definition.meta().clone(), Map::new());
        shape.columns.iter().zip(fields).for_each(|(column, path)| add(&mut all, path, column));
        meta["columns"][&self.writer] = all.into();
        self.write_if_changed(definition, meta).await
    }

    pub fn as_writer(&self, policy: &Policy) -> TargetWriter {
        TargetWriter::new(&self.history.pipeline, policy)
    }

    /// A replay and a live run of one pipeline are the same writer here.
    pub fn other_pipelines(&self, definition: &Definition) -> Vec<TargetWriter> {
        let SinkHistory { pipeline, replaces, .. } = self.history;
        let mut others = definition.pipelines();
        others.retain(|other| other.is_other_than(pipeline, replaces));
        others
    }

    fn replaces(&self, writer: &str) -> bool {
        writer
            .split_once('/')
            .is_some_and(|(_, name)| self.history.replaces.iter().any(|old| old == name))
    }

    /// Refuses an index that lacks what the pipeline has written, if it `was_filled`, or that has
    /// what another state folder wrote. `shards` is the index's [history](Definition::history).
    pub async fn check(&self, index: &Index, shards: &str, was_filled: bool) -> Result<()> {
        if self.history.takes_over_at.is_some() {
            return Ok(());
        }
        let (meta, is_empty) = (index.definition.meta(), || index.is_empty(self.client));
        let has_lineage =
            meta["lineages"][&self.writer].as_str().map(|stored| stored == self.lineage);
        ensure!(
            has_lineage != Some(false) || self.history.is_shared || is_empty().await?,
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
            !was_filled
                || meta["histories"][&self.writer].as_str().is_none_or(|stored| stored == shards),
            "it was restored from a backup or copied from another index, and may lack later changes; {RESYNC}"
        );
        Ok(())
    }

    /// Refuses an index that the pipeline has filled, and that has no trace of it. One with documents
    /// and no writers at all is the user's own reindex.
    pub async fn check_is_listed(&self, index: &Index) -> Result<()> {
        let definition = &index.definition;
        // The pipeline may have had another name.
        let has_lineage = |writer: &String| definition.meta()["lineages"][writer] == self.lineage;
        ensure!(
            self.history.takes_over_at.is_some()
                || self.has_written(definition)
                || definition.writers().any(has_lineage)
                || !(definition.has_writers() || index.is_empty(self.client).await?),
            "it was deleted and made again, or taken over by another pipeline, so it lacks the \
             documents written so far; {RESYNC}"
        );
        Ok(())
    }

    /// Whether the documents' ids were made from another key than the shape's.
    pub fn has_other_key(&self, index: &Index) -> bool {
        let (stored, shape) = (stored_key(index.definition.meta(), &self.writer), &index.shape);
        let is_same = |(old, new): (&str, &String)| {
            let old_name = shape.exact(new).and_then(|column| column.renamed_from.as_deref());
            same_but_for_case(old, new) || old_name.is_some_and(|name| same_but_for_case(old, name))
        };
        !stored.is_null()
            && (strings(stored).count() != shape.key.len()
                || !strings(stored).zip(&shape.key).all(is_same))
    }

    /// Notes the key, the lineage, the scope and the `shards`' history. Returns whether that changed anything.
    /// An index that was restored counts as such until it `is_in_line` with the source.
    pub async fn write(&self, index: &Index, shards: &str, is_in_line: bool) -> Result<bool> {
        let object = |json: &Json| Json::Object(json.as_object().cloned().unwrap_or_default());
        let stored = index.definition.meta();
        let mut meta = object(stored);
        note_key(&mut meta, &self.writer, index);
        (meta["lineages"], meta["histories"]) =
            (object(&stored["lineages"]), object(&stored["histories"]));
        meta["lineages"][&self.writer] = self.lineage.into();
        if is_in_line || stored["histories"][&self.writer].is_null() {
            meta["histories"][&self.writer] = shards.into();
        }
        meta["scopes"] = object(&stored["scopes"]);
        meta["scopes"][&self.writer] = self.as_writer(&index.options.policy).scope.into();
        for list in ["lineages", "histories", "scopes", "keys", "columns"] {
            if let Some(list) = meta.get_mut(list).and_then(Json::as_object_mut) {
                list.retain(|writer, _| *writer == self.writer || !self.replaces(writer));
            }
        }
        self.write_if_changed(&index.definition, meta).await
    }

    async fn write_if_changed(&self, definition: &Definition, meta: Json) -> Result<bool> {
        if meta == *definition.meta() {
            return Ok(false);
        }
        definition.clone().write_meta(self.client, meta).await.map(|()| true)
    }
}

fn has_shard(index: &Index) -> bool {
    index.options.policy.scope.as_ref().is_some_and(|scope| !scope.is_empty())
}

/// The columns that the writer's ids were made from. A shard has its own, since a migration may
/// rename them on one server after the other.
pub fn stored_key<'m>(meta: &'m Json, writer: &str) -> &'m Json {
    meta["keys"].get(writer).unwrap_or(&meta["key"])
}

/// Notes in `meta` that the writer's ids are made from the shape's key.
pub fn note_key(meta: &mut Json, writer: &str, index: &Index) {
    let key = &index.shape.key;
    let lower = |name: &str| name.to_lowercase();
    if !strings(stored_key(meta, writer)).map(lower).eq(key.iter().map(|name| lower(name))) {
        meta["key"] = json!(key);
    }
    if has_shard(index) || meta.get("keys").is_some_and(|keys| keys.get(writer).is_some()) {
        meta["keys"][writer] = json!(key);
    }
}
