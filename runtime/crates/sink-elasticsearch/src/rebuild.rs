//! Replaces an index by a copy with other mappings, field names or ids.
//!
//! The original is marked in its `_meta` and blocked for writes, and is never changed. One request
//! then removes it and gives its names to the copy. So after a crash either the copy has taken
//! over, or the mark says what to undo.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use cdc_core::RESYNC;
use cdc_sink_kit::TransientError;
use plugin_sdk::Row;
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use tracing::info;

use crate::bulk::{Bulk, Write};
use crate::claim::INCOMPLETE;
use crate::client::Client;
use crate::definition::{Definition, PIPELINE_SETTINGS, path_of};
use crate::encode::Misfit;
use crate::index::Index;
use crate::recast::Recast;
use crate::scroll::Scroll;
use crate::{claim, mapping};

/// In the name of each copy.
const TAG: &str = "cdc-run-";
const WRITE_BLOCK: &str = "index.blocks.write";
const HEARTBEAT: Duration = Duration::from_secs(30);
/// After this long with no heartbeat, another pipeline undoes a rebuild.
const ABANDONED_SECONDS: u64 = 300;
/// The settings that the server gives an index, and does not take for a new one.
const SERVERS_SETTINGS: [&str; 11] = [
    "index.blocks.",
    "index.creation_date",
    "index.history.uuid",
    "index.provided_name",
    "index.remote_store.",
    "index.resize.",
    "index.routing.allocation.initial_recovery.",
    "index.shrink.",
    "index.uuid",
    "index.verified_",
    "index.version.",
];

/// `_meta.cdc_run.rebuild`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Marker {
    pub writer: String,
    /// What the copy's name is made of.
    index: String,
    id: u32,
    /// The original's. An index that was cloned or restored from it has the mark too.
    uuid: Option<String>,
    /// In seconds since 1970.
    heartbeat: u64,
}

pub struct Rebuild<'r> {
    pub client: &'r Client,
    /// What the pipeline calls the index.
    pub name: &'r str,
    /// Under its own name, since an alias may have a filter.
    pub original: &'r Index,
    pub writer: String,
    /// The copy's.
    pub mappings: Json,
    pub renamed: &'r [(String, String)],
    /// The fields whose values are not copied.
    pub erased: Vec<String>,
    /// Whether the documents get ids from the shape's key.
    pub rekeys: bool,
    /// Whether a value that its new field cannot hold is left out, as a resync will write the right one.
    pub drops_misfits: bool,
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

impl Marker {
    pub fn of(definition: &Definition) -> Option<Self> {
        Self::deserialize(&definition.meta()["rebuild"]).ok()
    }

    pub fn is_abandoned(&self) -> bool {
        now().saturating_sub(self.heartbeat) > ABANDONED_SECONDS
    }

    /// The first is out of reach of the templates and the wildcard searches that are meant for the
    /// original. The second is for a user whose privileges go by the original's name.
    fn copy_names(&self) -> [String; 2] {
        let (index, id) = (self.index.replace(['*', ','], ""), self.id);
        let index = &index[..index.floor_char_boundary(200)];
        [format!("{TAG}{id:08x}-{index}"), format!("{index}-{TAG}{id:08x}")]
    }

    /// The original as it is now, if it still has this mark.
    async fn marked(&self, client: &Client, original: &str) -> Result<Option<Definition>> {
        let has_mark = |now: &Definition| Self::of(now).is_some_and(|mark| mark.id == self.id);
        Ok(Definition::read(client, original).await?.filter(has_mark))
    }

    /// Deletes the copy and frees the original, unless the copy has taken over.
    pub async fn undo(&self, client: &Client, original: &Definition) -> Result<()> {
        let is_original = self.uuid.as_deref() == original.setting("index.uuid");
        let original = &original.name;
        for copy in self.copy_names().into_iter().filter(|_| is_original) {
            // A swap that was thought lost may yet land. The alias fails the whole request then,
            // where a plain DELETE would remove the only index.
            let alias = format!("{copy}-undone");
            let actions = json!({ "actions": [
                { "remove_index": { "index": copy } }, { "add": { "index": original, "alias": alias } }
            ] });
            let answer = client.send(Method::POST, "/_aliases", Some(&actions.to_string())).await?;
            let path = format!("{}/_alias{}", path_of(original), path_of(&alias));
            client.send(Method::DELETE, &path, None).await?;
            ensure!(answer.status < 500, TransientError(format!("cannot delete the index {copy}")));
        }
        let Some(mut definition) = self.marked(client, original).await? else { return Ok(()) };
        client
            .put(&format!("{}/_settings", definition.path()), &json!({ WRITE_BLOCK: null }))
            .await?;
        let meta = without_marker(&definition);
        definition.write_meta(client, meta).await
    }
}

fn without_marker(definition: &Definition) -> Json {
    let mut meta = definition.meta().as_object().cloned().unwrap_or_default();
    meta.remove("rebuild");
    meta.into()
}

impl Rebuild<'_> {
    pub async fn run(mut self) -> Result<()> {
        let (client, definition) = (self.client, &self.original.definition);
        ensure!(
            definition.setting(WRITE_BLOCK) != Some("true"),
            "it must be rebuilt, and has {WRITE_BLOCK}. Lift that, and run again"
        );
        ensure!(
            definition.keeps_whole_source() || self.original.is_empty(client).await?,
            "it must be rebuilt, and its _source does not have the whole documents. Empty it, and {RESYNC}"
        );
        loop {
            let id = uuid::Uuid::new_v4().as_fields().0;
            let uuid = definition.setting("index.uuid").map(str::to_owned);
            let marker = Marker {
                uuid,
                writer: self.writer.clone(),
                index: self.name.into(),
                id,
                heartbeat: now(),
            };
            let Err(error) = self.attempt(&marker).await else { return Ok(()) };
            marker.undo(client, definition).await?;
            match error.downcast_ref::<Misfit>() {
                Some(Misfit { path, wider: Some(wider), .. }) => {
                    mapping::set(&mut self.mappings, path, wider.clone())
                }
                _ => return Err(error.context("cannot rebuild it, so it stays as it was")),
            }
        }
    }

    async fn attempt(&self, marker: &Marker) -> Result<()> {
        let (client, original) = (self.client, &self.original.definition);
        self.mark(marker, &mut original.clone()).await?;
        client.run.crash_points.reach("rebuild-marked");
        client
            .put(&format!("{}/_settings", original.path()), &json!({ WRITE_BLOCK: true }))
            .await?;
        let copy = self.create(marker).await?;
        client.run.crash_points.reach("rebuild-created");
        let dropped = self.copy_documents(marker, &copy).await?;

        let (had, has) = (self.original.count(client).await?, copy.count(client).await?);
        ensure!(
            had == has || !self.rekeys,
            "some of its documents have the same new key ({}); {RESYNC}",
            copy.shape.key.join(", ")
        );
        ensure!(had == has, TransientError(format!("the copy has {has} of {had} documents")));
        let mut pipelines = original.settings.clone();
        pipelines.retain(|name, _| PIPELINE_SETTINGS.contains(&name.as_str()));
        if !pipelines.is_empty() {
            client.put(&format!("{}/_settings", copy.path), &pipelines.into()).await?;
        }
        let latest = self.latest(marker).await?;
        self.hand_over_meta(&latest, &copy.definition, dropped > 0).await?;
        client.run.crash_points.reach("rebuild-copied");
        self.swap(&latest, &copy.name).await?;
        client.run.crash_points.reach("rebuild-swapped");
        info!("rebuilt {} with {has} documents; it is now an alias of {}", self.name, copy.name);
        Ok(())
    }

    async fn mark(&self, marker: &Marker, original: &mut Definition) -> Result<()> {
        let mut meta = without_marker(original);
        meta["rebuild"] = json!(Marker { heartbeat: now(), ..marker.clone() });
        original.write_meta(self.client, meta).await
    }

    /// The original as it is now, which must have the mark and the fields that it had.
    async fn latest(&self, marker: &Marker) -> Result<Definition> {
        let original = &self.original.definition;
        let is_same = |now: &Definition| {
            now.is_same_index(original)
                && now.mappings["properties"] == original.mappings["properties"]
        };
        let latest = marker.marked(self.client, &original.name).await?.filter(is_same);
        Ok(latest
            .ok_or_else(|| TransientError("another writer has changed it meanwhile".into()))?)
    }

    async fn create(&self, marker: &Marker) -> Result<Index> {
        let Index { definition, shape, options, .. } = self.original;
        let mut settings = definition.settings.clone();
        settings.retain(|name, _| !SERVERS_SETTINGS.iter().any(|start| name.starts_with(start)));
        // The documents have been through them.
        for name in PIPELINE_SETTINGS {
            settings.entry(name).and_modify(|pipeline| *pipeline = "_none".into());
        }
        if mapping::flatten(&self.mappings).values().any(|field| *field == mapping::padded_digits())
        {
            settings.append(&mut mapping::padding_settings());
        }
        let body = json!({ "settings": settings, "mappings": self.mappings }).to_string();
        let [mut name, other_name] = marker.copy_names();
        let mut answer = self.client.send(Method::PUT, &path_of(&name), Some(&body)).await?;
        if answer.status == 403 {
            name = other_name;
            answer = self.client.send(Method::PUT, &path_of(&name), Some(&body)).await?;
        }
        answer.read::<Json>().with_context(|| format!("cannot create its copy {name}"))?;
        let created =
            Definition::read(self.client, &name).await?.context("its copy was deleted")?;
        // A template may have given it aliases, whose searches must not see it yet.
        if !created.aliases.is_empty() {
            self.client
                .call(Method::DELETE, &format!("{}/_alias/_all", created.path()), None)
                .await?;
        }
        Index::new(&name, created, shape, options)
    }

    /// Returns how many values it left out.
    async fn copy_documents(&self, marker: &Marker, copy: &Index) -> Result<usize> {
        let (client, recast, bulk) = (self.client, Recast::new(self, copy)?, Bulk::default());
        let mut scroll = Scroll::open(client, self.original, &[]).await?;
        let (mut last_heartbeat, mut copied, mut dropped) = (Instant::now(), 0, 0);
        while let Some(hits) = scroll.next_page().await? {
            let sources = hits.iter().map(|hit| hit.source()).collect::<Result<Vec<_>>>()?;
            let mut documents =
                sources.iter().map(|source| Row::parse(source)).collect::<Result<Vec<_>>>()?;
            let mut writes = Vec::new();
            for (hit, row) in hits.iter().zip(&mut documents) {
                dropped += recast.apply(&hit.id, row)?;
                let (id, document) = (recast.id(&hit.id, row)?, Some(row.to_json()));
                writes.push(Write { id, document, row, original: Some(hit) });
            }
            match bulk.send(client, copy, writes).await {
                // A stored document is no event that a dead letter could hold.
                Err(error) if !error.is::<TransientError>() => bail!("{error:#}"),
                outcome => outcome?,
            }
            copied += hits.len();
            if last_heartbeat.elapsed() > HEARTBEAT {
                self.mark(marker, &mut self.latest(marker).await?).await?;
                info!("rebuilding {}: {copied} documents are copied", self.name);
                last_heartbeat = Instant::now();
            }
        }
        Ok(dropped)
    }

    /// Gives the copy the original's `_meta`, in which the copy counts as its continuation.
    async fn hand_over_meta(
        &self,
        original: &Definition,
        copy: &Definition,
        lacks_values: bool,
    ) -> Result<()> {
        let mut meta = without_marker(original);
        let (old, new) = (original.history(self.client).await?, copy.history(self.client).await?);
        let histories = meta.get_mut("histories").and_then(Json::as_object_mut);
        for history in histories.into_iter().flat_map(|histories| histories.values_mut()) {
            if *history == old {
                *history = new.clone().into();
            }
        }
        if lacks_values {
            meta["histories"][&self.writer] = INCOMPLETE.into();
        }
        claim::note_key(&mut meta, &self.writer, self.original);
        // This also fails where the copy was deleted, and begun again by a bulk request.
        copy.clone().write_meta(self.client, meta).await
    }

    async fn swap(&self, original: &Definition, copy: &str) -> Result<()> {
        let mut aliases = original.aliases.clone();
        if original.name == self.name || !original.name.contains(TAG) {
            aliases.insert(original.name.clone(), json!({}));
        }
        let mut actions = vec![json!({ "remove_index": { "index": original.name } })];
        for (name, mut alias) in aliases {
            (alias["index"], alias["alias"]) = (copy.into(), name.into());
            actions.push(json!({ "add": alias }));
        }
        let actions = json!({ "actions": actions });
        self.client.call(Method::POST, "/_aliases", Some(&actions)).await.map(drop)
    }
}
