//! Tracks which of an index's documents belong to the pipeline, and truncates only those.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cdc_core::RESYNC;
use cdc_sink_kit::ownership::FoundTarget;
use cdc_sink_kit::{Delivery, TransientError};
use plugin_sdk::{Row, Shape, TableName};
use reqwest::Method;
use serde_json::{Value as Json, json};

use crate::bulk::{BulkWriter, DocumentWrite};
use crate::client::Client;
use crate::definition::IndexDefinition;
use crate::evolve::previous_name;
use crate::index::TargetIndex;
use crate::writer_meta::WriterMeta;
use crate::{ElasticsearchSink, index, mapping};

const DELETE_BY_QUERY_TIMEOUT: Duration = Duration::from_secs(3600);

impl ElasticsearchSink {
    /// Must run before the index is evolved, because that registers the pipeline as one of its
    /// writers.
    pub(super) async fn check_and_track_ownership(
        &self,
        name: &str,
        shape: &Shape,
        delivery: &Delivery<'_>,
    ) -> Result<()> {
        let Self { client, index_options, .. } = self;
        let start_state = self.start_state()?;
        let old_name =
            previous_name(shape).map(|old| index::name(&index_options.name_template, &old));
        let old_name = old_name.transpose()?;
        let mut definition = IndexDefinition::read(client, name).await?;
        if let (None, Some(old_name)) = (&definition, &old_name) {
            definition = IndexDefinition::read(client, old_name).await?;
        }
        let writer_meta = WriterMeta::new(client, start_state);
        let others = definition
            .as_ref()
            .map(|definition| writer_meta.other_pipelines(definition))
            .unwrap_or_default();
        let writer = writer_meta.as_writer(&index_options.common.policy);
        writer.check_no_overlap(&others, name)?;
        if let Some(definition) = &definition {
            self.check_name_not_reused(definition, shape).await?;
            if !start_state.is_unrepaired(&shape.name) {
                writer.check_same_shard(&definition.pipelines(), name)?;
            }
        }
        if start_state.has_other_workers {
            return Ok(());
        }
        let is_listed =
            definition.as_ref().is_some_and(|definition| writer_meta.has_written(definition));
        let found =
            FoundTarget { shape, name, old_name: old_name.as_deref(), others: &others, is_listed };
        let has_rows = async || {
            let Some(definition) = definition else { return Ok(false) };
            let index = TargetIndex::new(
                &definition.requested_name.clone(),
                definition,
                shape,
                &index_options.common,
            )?;
            Ok(!index.is_empty(client).await?)
        };
        delivery.ownership().track(found, has_rows).await
    }

    /// A renamed table's index keeps its old name too, so a new table must not use that name.
    async fn check_name_not_reused(
        &self,
        definition: &IndexDefinition,
        shape: &Shape,
    ) -> Result<()> {
        let journal = &self.start_state()?.journal;
        let old = previous_name(shape);
        if let Some(renamed) = journal.renamed_to(&shape.name)? {
            let other = index::name(&self.index_options.name_template, &renamed)?;
            let has_other_workers = |found: IndexDefinition| found.is_same_index(definition);
            ensure!(
                old.as_ref() == Some(&renamed)
                    || !IndexDefinition::read(&self.client, &other)
                        .await?
                        .is_some_and(has_other_workers),
                "it has the documents of {renamed}, which was called {} before. Delete the index {}, and {RESYNC}",
                shape.name,
                definition.name
            );
            journal.save_renamed(&shape.name, None)?;
        }
        old.map_or(Ok(()), |old| journal.save_renamed(&old, Some(&shape.name)))
    }

    /// Runs before each write to the table, because another pipeline may have started writing to
    /// its index.
    pub(super) async fn check_new_writers(
        &mut self,
        table: &TableName,
        delivery: &Delivery<'_>,
    ) -> Result<()> {
        // Only before the batch's first write: later, its own documents would look like the other
        // pipeline's.
        let sequence = delivery.batch_end().sequence;
        if self.last_sequence_by_table.insert(table, sequence) == Some(sequence) {
            return Ok(());
        }
        let others = WriterMeta::new(&self.client, self.start_state()?)
            .other_pipelines(&self.index(table)?.definition);
        if !others.is_empty()
            && delivery.ownership().update_other_writers(table, &others, delivery.batch)?
        {
            self.check_new_keys(delivery).await?;
        }
        Ok(())
    }

    pub(super) async fn check_new_keys(&self, delivery: &Delivery<'_>) -> Result<()> {
        let find_existing =
            async |table: &TableName, keys: &[Row<'static>]| self.find_existing(table, keys).await;
        delivery.ownership().check_new_keys(delivery.batch, find_existing).await
    }

    /// The position of the first of these keys that has a document in the table's index.
    async fn find_existing(&self, table: &TableName, keys: &[Row<'_>]) -> Result<Option<usize>> {
        let index = self.index(table)?;
        let ids = index.ids_of(keys)?;
        let (path, body) = (format!("{}/_mget?_source=false", index.path), json!({ "ids": ids }));
        let response = self.client.call(Method::POST, &path, Some(&body)).await?;
        let found = response["docs"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|document| document["found"].as_bool());
        let found: Vec<bool> = found.collect::<Option<_>>().ok_or_else(|| index.unavailable())?;
        Ok(found.iter().position(|is_found| *is_found))
    }
}

/// Deletes the pipeline's documents that have the values of `scope`.
pub async fn truncate(
    (client, bulk): (&Client, &BulkWriter),
    index: &TargetIndex,
    scope: &Row<'_>,
    delivery: &Delivery<'_>,
) -> Result<()> {
    let (ownership, shape) = (delivery.ownership(), &index.shape);
    let Some(pages) = ownership.keys_to_truncate(delivery.batch, &shape.name, scope)? else {
        return delete_by_query(client, index, term_filters(index, scope)?).await;
    };
    let is_scope_within_key =
        scope.iter().all(|(name, _)| shape.key.iter().any(|part| part == name));
    for page in pages {
        let page = page?;
        let ids = index.ids_of(&page)?;
        if is_scope_within_key {
            let deletes =
                ids.into_iter().zip(&page).map(|(id, key)| DocumentWrite::new(id, None, key));
            bulk.send(client, index, deletes.collect()).await?;
        } else {
            let filters =
                [term_filters(index, scope)?, vec![json!({ "ids": { "values": ids } })]].concat();
            delete_by_query(client, index, filters).await?;
        }
    }
    let count_left = async || {
        index.count(client).await?;
        let body = json!({ "query": { "bool": { "filter": term_filters(index, scope)? } } });
        let counted =
            client.call(Method::POST, &format!("{}/_count", index.path), Some(&body)).await?;
        Ok(counted["count"].as_u64().ok_or_else(|| index.unavailable())?)
    };
    ownership.check_truncated(&shape.name, count_left).await
}

fn term_filters(index: &TargetIndex, scope: &Row) -> Result<Vec<Json>> {
    let mut term_filters = Vec::new();
    for (name, value) in scope.iter() {
        let field = index.field_of(name);
        let exact =
            field.and_then(|field| mapping::exact_match_path(field, index.mappings.get(field)?));
        let exact = exact.with_context(|| {
            format!("a truncate needs {name} to be a keyword in {}; map it so", index.name)
        })?;
        term_filters.push(json!({ "term": { exact: value.text() } }));
    }
    Ok(term_filters)
}

async fn delete_by_query(client: &Client, index: &TargetIndex, filters: Vec<Json>) -> Result<()> {
    index.count(client).await?;
    let path = format!("{}/_delete_by_query?conflicts=proceed", index.path);
    let body = json!({ "query": { "bool": { "filter": filters } } }).to_string();
    let response: Json = client
        .send_with_timeout(DELETE_BY_QUERY_TIMEOUT, Method::POST, &path, Some(&body))
        .await?
        .read()?;
    let is_complete = response["timed_out"] == false
        && response["version_conflicts"] == 0
        && response["failures"] == json!([]);
    ensure!(
        is_complete,
        TransientError(format!(
            "the delete of {} was done only in part: {:.500}",
            index.name,
            response.to_string()
        ))
    );
    // A shard that became unavailable meanwhile is not listed among the failures.
    index.count(client).await.map(drop)
}
