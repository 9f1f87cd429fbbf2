//! Creates an index, or makes it fit its table's shape.

use anyhow::{Context, Result, ensure};
use elasticsearch::http::Method;
use plugin_sdk::names::same_but_for_case;
use plugin_sdk::{Column, Shape, TableName};
use serde::de::IgnoredAny;
use serde_json::{Map, Value as Json, json};
use tracing::info;

use super::client::Client;
use super::index::{self, Index};
use super::mapping;
use crate::RESYNC;
use crate::sink::History;
use crate::sink::options::Options;

/// It can run twice.
const RENAME_FIELD: &str = "if (ctx._source.containsKey(params.from)) \
    { ctx._source.put(params.to, ctx._source.remove(params.from)) } else { ctx.op = 'noop' }";

/// Stands for the lineage of workers, who have none in common.
const WORKERS: &str = "workers";

pub struct Fitter<'f> {
    pub client: &'f Client,
    pub template: &'f str,
    pub options: &'f Options,
    pub history: &'f History,
}

impl Fitter<'_> {
    /// An index that `was_filled` must exist.
    pub async fn prepare(&self, name: &str, shape: &Shape, was_filled: bool) -> Result<Index> {
        let find = || Index::find(self.client, name.into(), shape, self.options);
        let mut found = find().await?;
        if found.is_none() {
            ensure!(
                !was_filled,
                "it is gone, and with it the documents written so far. Put it back, or {RESYNC}"
            );
            let created = self.create(name, shape).await;
            found = find().await?;
            // Another worker may have been first.
            created.or_else(|error| {
                if self.history.is_shared && found.is_some() { Ok(()) } else { Err(error) }
            })?;
        }
        let (mut index, meta) = found.context("it was deleted a moment ago; run again")?;
        self.claim(&index, &meta).await?;
        self.fit_fields(&mut index).await?;
        Ok(index)
    }

    async fn create(&self, name: &str, shape: &Shape) -> Result<()> {
        let Some(old) = &shape.renamed_from else {
            // With no fields yet, so that those of a user's index template are kept.
            self.put(&index::path_of(name), &json!({})).await?;
            info!("created the index {name}");
            return Ok(());
        };
        let old = index::name(self.template, &TableName::new(&shape.name.schema, old))?;
        self.options.policy.allow(&format!("give the index {old} the alias {name}"))?;
        self.put(&format!("{}/_alias{}", index::path_of(&old), index::path_of(name)), &json!({}))
            .await?;
        info!("gave the index {old} the alias {name}");
        Ok(())
    }

    /// Leaves the key and the lineage in the index, so that a change of either is noticed.
    async fn claim(&self, index: &Index, meta: &Json) -> Result<()> {
        let History { mode, pipeline, lineage, adopts, is_shared, .. } = self.history;
        let (lineage, shape) = (if *is_shared { WORKERS } else { lineage }, &index.shape);
        let (writer, stored) = (format!("{mode}/{pipeline}"), &meta["cdc_run"]);
        let is_same = |(old, new): (&Json, &String)| {
            old.as_str().is_some_and(|old| same_but_for_case(old, new))
        };
        let has_key = stored["key"]
            .as_array()
            .map(|old| old.len() == shape.key.len() && old.iter().zip(&shape.key).all(is_same));
        let has_lineage = stored["lineages"][&writer].as_str().map(|own| own == lineage);
        if adopts.is_none() {
            ensure!(
                has_key != Some(false),
                "its ids were made from {}, and the key of {} is now ({}); {RESYNC}",
                stored["key"],
                shape.name,
                shape.key.join(", ")
            );
            ensure!(
                has_lineage != Some(false) || *is_shared || self.is_empty(index).await?,
                "it was written with another state folder, and would keep rows that the source has \
                 since deleted. Put that folder back, or {RESYNC}"
            );
        }
        if has_lineage == Some(true) && has_key == Some(true) {
            return Ok(());
        }
        // The server replaces `_meta` whole, and the rest of it is the user's.
        let object = |json: &Json| Json::Object(json.as_object().cloned().unwrap_or_default());
        let (mut all, mut own) = (object(meta), object(stored));
        (own["key"], own["lineages"]) = (json!(shape.key), object(&stored["lineages"]));
        own["lineages"][writer] = lineage.into();
        all["cdc_run"] = own;
        self.put(&format!("{}/_mapping", index.path), &json!({ "_meta": all })).await
    }

    async fn fit_fields(&self, index: &mut Index) -> Result<()> {
        let (shape, journal) = (&index.shape, &self.history.journal);
        let (earlier, mut added, mut renamed) =
            (journal.shape(&shape.name)?, Map::new(), Vec::new());
        let columns = || shape.columns.iter().zip(&index.fields).filter(|(own, _)| !own.untyped);
        // First, because the remedy for a missing field would not cure this.
        for (_, field) in
            columns().filter(|(own, field)| own.stale && index.mappings.contains_key(*field))
        {
            ensure!(
                self.is_empty(index).await?,
                "after the source's DDL, the stored documents hold the wrong values in {field}; {RESYNC}"
            );
        }
        for (column, field) in columns() {
            let is_free = |own: &&String| !index.fields.contains(own);
            let is_old = |own: &&String| {
                column.renamed_from.as_ref().is_some_and(|old| same_but_for_case(old, own))
            };
            let old = index.mappings.keys().filter(is_free).find(is_old);
            renamed.extend(old.map(|old| (old.clone(), field)));
            let chosen = self.options.type_of(&shape.name, &column.name);
            let needed = mapping::field(column, shape.key.contains(&column.name), chosen);
            if let Some(held) = index.mappings.get(field) {
                let was = earlier.as_ref().and_then(|own| own.exact(&column.name));
                check_fractions(column, was, (field, held))?;
                continue;
            }
            ensure!(
                !column.backfilled || self.is_empty(index).await?,
                "{} of {} was added with a default, which older rows got with no event, and the \
                 stored documents lack it. Give it to them with _update_by_query and run again, or {RESYNC}",
                column.name,
                shape.name
            );
            added.insert(field.clone(), needed);
        }
        if !added.is_empty() {
            let mappings = json!({ "properties": added });
            if earlier.is_some() || !self.is_empty(index).await? {
                self.options.policy.allow(&format!("PUT {}/_mapping {mappings}", index.name))?;
            }
            self.put(&format!("{}/_mapping", index.path), &mappings).await?;
        }
        for (from, to) in renamed {
            let script = json!({ "source": RENAME_FIELD, "params": { "from": from, "to": to } });
            index.by_query(self.client, "update", &json!({ "script": script })).await?;
            info!("renamed {from} to {to} in the documents of {}", index.name);
        }
        if earlier.as_ref() != Some(shape) {
            journal.note_shape(shape)?;
        }
        index.mappings.append(&mut added);
        Ok(())
    }

    async fn is_empty(&self, index: &Index) -> Result<bool> {
        index.refresh(self.client).await?;
        let counted: Json =
            self.client.send(Method::Get, &format!("{}/_count", index.path), None).await?.read()?;
        Ok(counted["count"] == 0)
    }

    async fn put(&self, path: &str, body: &Json) -> Result<()> {
        self.client
            .send(Method::Put, path, Some(&body.to_string()))
            .await?
            .read::<IgnoredAny>()
            .map(drop)
    }
}

/// A field's type cannot be changed, and one for whole numbers would drop fractions with no word.
fn check_fractions(
    column: &Column,
    was: Option<&Column>,
    (field, held): (&str, &Json),
) -> Result<()> {
    let has_fractions = |own: &Column| {
        own.kind.is_numeric()
            && mapping::field(own, false, None)["type"] != "long"
            && own.kind != plugin_sdk::Type::Integer
            && own.scale != Some(0)
    };
    ensure!(
        held["type"] != "long" || !has_fractions(column) || was.is_none_or(has_fractions),
        "{} can now have fractions, which a search of the long field {field} would not see. Delete \
         the index, and {RESYNC}",
        column.name
    );
    Ok(())
}
