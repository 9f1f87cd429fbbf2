//! Which of an index's documents are the pipeline's, and truncates that remove only those.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cdc_core::RESYNC;
use cdc_sink_kit::ownership::FoundTarget;
use cdc_sink_kit::{Delivery, TransientError};
use plugin_sdk::{Row, Shape, TableName};
use reqwest::Method;
use serde_json::{Value as Json, json};

use crate::bulk::{Bulk, Write};
use crate::claim::Claim;
use crate::client::Client;
use crate::definition::Definition;
use crate::index::Index;
use crate::{Elasticsearch, id, index, mapping};

const BY_QUERY_TIMEOUT: Duration = Duration::from_secs(3600);

impl Elasticsearch {
    /// Before the index is fitted, which enters the pipeline as one of its writers.
    pub(super) async fn track(
        &self,
        name: &str,
        shape: &Shape,
        delivery: &Delivery<'_>,
    ) -> Result<()> {
        let Self { client, settings, .. } = self;
        let (history, old_table) = (self.history()?, shape.renamed_from.as_deref());
        let old_name = old_table
            .map(|old| index::name(&settings.template, &TableName::new(&shape.name.schema, old)));
        let old_name = old_name.transpose()?;
        let mut definition = Definition::read(client, name).await?;
        if let (None, Some(old_name)) = (&definition, &old_name) {
            definition = Definition::read(client, old_name).await?;
        }
        let claim = Claim::new(client, history);
        let others = definition
            .as_ref()
            .map(|definition| claim.other_pipelines(definition))
            .unwrap_or_default();
        let writer = claim.as_writer(&settings.options.policy);
        writer.check_beside(&others, name)?;
        if let Some(definition) = &definition {
            self.check_not_renamed_tables(definition, shape).await?;
            if history.takes_over_at.is_none() {
                writer.check_same_shard(&definition.pipelines(), name)?;
            }
        }
        if history.is_shared {
            return Ok(());
        }
        let is_listed = definition.as_ref().is_some_and(|definition| claim.has_written(definition));
        let found =
            FoundTarget { shape, name, old_name: old_name.as_deref(), others: &others, is_listed };
        let has_rows = async || {
            let Some(definition) = definition else { return Ok(false) };
            let index =
                Index::new(&definition.asked_name.clone(), definition, shape, &settings.options)?;
            Ok(!index.is_empty(client).await?)
        };
        delivery.ownership().track(found, has_rows).await
    }

    /// A renamed table's index keeps its old name too, which a new table therefore cannot have.
    async fn check_not_renamed_tables(&self, definition: &Definition, shape: &Shape) -> Result<()> {
        let journal = &self.history()?.journal;
        let old = shape.renamed_from.as_ref().map(|old| TableName::new(&shape.name.schema, old));
        if let Some(renamed) = journal.renamed_to(&shape.name)? {
            let other = index::name(&self.settings.template, &renamed)?;
            let is_shared = |found: Definition| found.is_same_index(definition);
            ensure!(
                old.as_ref() == Some(&renamed)
                    || !Definition::read(&self.client, &other).await?.is_some_and(is_shared),
                "it has the documents of {renamed}, which was called {} before. Delete the index {}, and {RESYNC}",
                shape.name,
                definition.name
            );
            journal.note_renamed(&shape.name, None)?;
        }
        old.map_or(Ok(()), |old| journal.note_renamed(&old, Some(&shape.name)))
    }

    /// Before each write to the table, whose index another pipeline may have joined meanwhile.
    pub(super) async fn check_later_writers(
        &mut self,
        table: &TableName,
        delivery: &Delivery<'_>,
    ) -> Result<()> {
        // The batch's own documents would look like the other pipeline's.
        let sequence = delivery.watermark().sequence;
        if self.last_written.insert(table, sequence) == Some(sequence) {
            return Ok(());
        }
        let others = Claim::new(&self.client, self.history()?)
            .other_pipelines(&self.index(table)?.definition);
        if !others.is_empty() && delivery.ownership().note_others(table, &others, delivery.batch)? {
            self.check_new_keys(delivery).await?;
        }
        Ok(())
    }

    pub(super) async fn check_new_keys(&self, delivery: &Delivery<'_>) -> Result<()> {
        let first_held =
            async |table: &TableName, keys: &[Row<'static>]| self.first_held(table, keys).await;
        delivery.ownership().check_new_keys(delivery.batch, first_held).await
    }

    /// The place of the first of these keys that the table's index has.
    async fn first_held(&self, table: &TableName, keys: &[Row<'_>]) -> Result<Option<usize>> {
        let index = self.index(table)?;
        let ids =
            keys.iter().map(|key| id::of(&index.shape.key, key)).collect::<Result<Vec<_>>>()?;
        let (path, body) = (format!("{}/_mget?_source=false", index.path), json!({ "ids": ids }));
        let answer: Json =
            self.client.send(Method::POST, &path, Some(&body.to_string())).await?.read()?;
        let found = answer["docs"]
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
    (client, bulk): (&Client, &Bulk),
    index: &Index,
    scope: &Row<'_>,
    delivery: &Delivery<'_>,
) -> Result<()> {
    let (ownership, shape) = (delivery.ownership(), &index.shape);
    let Some(pages) = ownership.keys_in(delivery.batch, &shape.name, scope)? else {
        return delete_by_query(client, index, terms(index, scope)?).await;
    };
    let is_told_by_key = scope.iter().all(|(name, _)| shape.key.iter().any(|part| part == name));
    for page in pages {
        let page = page?;
        let ids = page.iter().map(|key| id::of(&shape.key, key)).collect::<Result<Vec<_>>>()?;
        if is_told_by_key {
            let deletes = ids.into_iter().zip(&page).map(|(id, key)| Write::new(id, None, key));
            bulk.send(client, index, deletes.collect()).await?;
        } else {
            let filters =
                [terms(index, scope)?, vec![json!({ "ids": { "values": ids } })]].concat();
            delete_by_query(client, index, filters).await?;
        }
    }
    let count_left = async || {
        index.count(client).await?;
        let body = json!({ "query": { "bool": { "filter": terms(index, scope)? } } }).to_string();
        let counted: Json = client
            .send(Method::POST, &format!("{}/_count", index.path), Some(&body))
            .await?
            .read()?;
        Ok(counted["count"].as_u64().ok_or_else(|| index.unavailable())?)
    };
    ownership.check_truncated(&shape.name, count_left).await
}

fn terms(index: &Index, scope: &Row) -> Result<Vec<Json>> {
    let mut terms = Vec::new();
    for (name, value) in scope.iter() {
        let field = index
            .shape
            .column_names()
            .position(|column| column == name)
            .map(|place| &index.fields[place]);
        let exact = field.and_then(|field| mapping::exact_name(field, index.mappings.get(field)?));
        let exact = exact.with_context(|| {
            format!("a truncate needs {name} to be a keyword in {}; map it so", index.name)
        })?;
        terms.push(json!({ "term": { exact: value.text() } }));
    }
    Ok(terms)
}

async fn delete_by_query(client: &Client, index: &Index, filters: Vec<Json>) -> Result<()> {
    index.count(client).await?;
    let path = format!("{}/_delete_by_query?conflicts=proceed", index.path);
    let body = json!({ "query": { "bool": { "filter": filters } } }).to_string();
    let done: Json =
        client.send_within(BY_QUERY_TIMEOUT, Method::POST, &path, Some(&body)).await?.read()?;
    let is_whole = done["timed_out"] == false
        && done["version_conflicts"] == 0
        && done["failures"] == json!([]);
    ensure!(
        is_whole,
        TransientError(format!(
            "the delete of {} was done only in part: {:.500}",
            index.name,
            done.to_string()
        ))
    );
    // A shard that went away meanwhile is not among the failures.
    index.count(client).await.map(drop)
}
