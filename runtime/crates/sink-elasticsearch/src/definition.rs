//! Reads an index's aliases, mappings and settings from the server.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use cdc_sink_kit::TransientError;
use cdc_sink_kit::ownership::TargetWriter;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Map, Value as Json, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::client::Client;
use crate::mapping;

pub const PIPELINE_SETTINGS: [&str; 2] = ["index.default_pipeline", "index.final_pipeline"];

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct IndexDefinition {
    /// The name of the concrete index, even if it was requested by an alias.
    #[serde(skip)]
    pub name: String,
    /// The name by which it was requested. The user's privileges may be tied to this one.
    #[serde(skip)]
    pub requested_name: String,
    pub aliases: Map<String, Json>,
    pub mappings: Json,
    /// By their full names, such as `index.uuid`.
    pub settings: Map<String, Json>,
}

pub fn url_path(name: &str) -> String {
    format!("/{}", utf8_percent_encode(name, NON_ALPHANUMERIC))
}

/// Whether `name` matches a pattern in which `*` stands for any text.
pub fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(start).and_then(|name| name.strip_suffix(end));
    let after = |name, part| Some(str::split_once(name, part)?.1);
    inner.and_then(|inner| middle.split('*').try_fold(inner, after)).is_some()
}

/// The strings of an array, or the one string.
pub fn strings(json: &Json) -> impl Iterator<Item = &str> {
    json.as_array()
        .map_or(std::slice::from_ref(json), Vec::as_slice)
        .iter()
        .filter_map(Json::as_str)
}

impl IndexDefinition {
    /// Returns `None` if there is no such index or alias.
    pub async fn read(client: &Client, name: &str) -> Result<Option<Self>> {
        let path = format!("{}?flat_settings=true", url_path(name));
        let response = client.send(Method::GET, &path, None).await?;
        if response.status == 404 {
            return Ok(None);
        }
        let mut indices: BTreeMap<String, Self> = response.read()?;
        let count = indices.len();
        let (concrete_name, definition) =
            indices.pop_first().filter(|_| count == 1).with_context(|| {
                format!(
                    "it stands for {count} indices, and a document must stay in one; name that one"
                )
            })?;
        Ok(Some(Self { name: concrete_name, requested_name: name.into(), ..definition }))
    }

    pub fn path(&self) -> String {
        url_path(&self.requested_name)
    }

    pub async fn put_settings(&self, client: &Client, settings: Json) -> Result<()> {
        client.put(&format!("{}/_settings", self.path()), &settings).await
    }

    pub fn setting(&self, name: &str) -> Option<&str> {
        self.settings.get(name)?.as_str()
    }

    pub fn is_same_index(&self, other: &Self) -> bool {
        self.setting("index.uuid") == other.setting("index.uuid")
    }

    /// The sink's part of `_meta`.
    pub fn meta(&self) -> &Json {
        &self.mappings["_meta"]["cdc_run"]
    }

    /// The writers that `_meta` lists, each as `mode/pipeline`.
    pub fn writers(&self) -> impl Iterator<Item = &String> {
        self.meta()["lineages"].as_object().into_iter().flat_map(Map::keys)
    }

    /// The writers by their pipelines' names.
    pub fn pipelines(&self) -> Vec<TargetWriter> {
        let describe = |writer: &String| {
            let scope = self.meta()["scopes"][writer].as_str().unwrap_or_default().into();
            Some(TargetWriter { pipeline: writer.split_once('/')?.1.into(), scope })
        };
        self.writers().filter_map(describe).collect()
    }

    pub fn has_writers(&self) -> bool {
        self.writers().next().is_some()
    }

    /// Replaces the sink's part of `_meta`. The server can only replace all of `_meta`, so this
    /// fails if another writer has changed it since it was read.
    pub async fn write_meta(&mut self, client: &Client, meta: Json) -> Result<()> {
        let is_unchanged =
            |current: &Self| current.is_same_index(self) && current.meta() == self.meta();
        let Some(current) = Self::read(client, &self.requested_name).await?.filter(is_unchanged)
        else {
            bail!(TransientError(format!("another pipeline is changing {} too", self.name)));
        };
        let mut all = current.mappings["_meta"].as_object().cloned().unwrap_or_default();
        all.insert("cdc_run".into(), meta);
        client.put(&format!("{}/_mapping", self.path()), &json!({ "_meta": all })).await?;
        self.mappings["_meta"] = all.into();
        Ok(())
    }

    /// A hash of the shards' history UUIDs. It changes when a shard is restored from a snapshot or
    /// from a stale copy, and so may have lost writes.
    pub async fn shard_history(&self, client: &Client) -> Result<String> {
        let copies = "indices.*.shards.*";
        let path = format!(
            "{}/_stats/docs?level=shards&filter_path={copies}.routing.primary,{copies}.commit.user_data.history_uuid",
            self.path()
        );
        let stats = client.call(Method::GET, &path, None).await?;
        let mut text = self.setting("index.uuid").unwrap_or_default().to_owned();
        let shards = self.setting("index.number_of_shards").and_then(|count| count.parse().ok());
        for shard in 0..shards.unwrap_or(1_u32) {
            let copies = stats["indices"][&self.name]["shards"][shard.to_string()].as_array();
            let primary =
                copies.into_iter().flatten().find(|copy| copy["routing"]["primary"] == true);
            let start_state =
                primary.and_then(|copy| copy["commit"]["user_data"]["history_uuid"].as_str());
            text += start_state.ok_or_else(|| unavailable(&self.name))?;
        }
        Ok(format!("{:016x}", xxh3_64(text.as_bytes())))
    }

    /// Whether `_source` has each document as it was written.
    pub fn has_complete_source(&self) -> bool {
        let source = &self.mappings["_source"];
        self.source_disabled_by().is_none()
            && ["includes", "excludes"].iter().all(|list| strings(&source[list]).next().is_none())
    }

    /// The setting, if any, that stops the server from storing `_source`.
    fn source_disabled_by(&self) -> Option<String> {
        let source = &self.mappings["_source"];
        let mode = source["mode"].as_str().or(self.setting("index.mapping.source.mode"));
        match mode.filter(|mode| !mode.eq_ignore_ascii_case("stored")) {
            Some(mode) => Some(format!("_source.mode = {mode}")),
            None => mapping::is_false(&source["enabled"]).then(|| "_source.enabled = false".into()),
        }
    }

    /// Fails if the index would alter documents that have these `fields`, through an ingest
    /// pipeline or its `_source` settings.
    pub fn check_stores_documents_unchanged(&self, fields: &[String]) -> Result<()> {
        let mut causes = Vec::from_iter(self.source_disabled_by());
        for setting in PIPELINE_SETTINGS {
            let pipeline = self.setting(setting).filter(|name| *name != "_none");
            causes.extend(pipeline.map(|name| format!("{setting} = {name}")));
        }
        let patterns = |list: &str| Vec::from_iter(strings(&self.mappings["_source"][list]));
        let (includes, excludes) = (patterns("includes"), patterns("excludes"));
        for field in fields {
            // A pattern with a dot may also name members of the field.
            let touches = |pattern: &&str| {
                let parents = pattern.match_indices('.').map(|(dot, _)| &pattern[..dot]);
                parents.chain([*pattern]).any(|pattern| matches(pattern, field))
            };
            if excludes.iter().any(touches) {
                causes.push(format!("_source.excludes with {field}"));
            } else if !includes.is_empty()
                && !includes.iter().any(|pattern| matches(pattern, field))
            {
                causes.push(format!("_source.includes without {field}"));
            }
        }
        ensure!(
            causes.is_empty(),
            "it would not store documents as they are written, since it has {}. Use an index \
             without that, or, if it is meant, set allow_pipelines = true on the sink",
            causes.join(", and ")
        );
        Ok(())
    }
}

pub fn unavailable(index: &str) -> TransientError {
    TransientError(format!(
        "some shards of {index} are unavailable; `GET _cluster/allocation/explain` says why"
    ))
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn a_star_stands_for_any_text() {
        for (pattern, is_match) in [
            ("*", true),
            ("a_b", true),
            ("a*", true),
            ("*_*b", true),
            ("a_*_b", false),
            ("a", false),
            ("*c*", false),
        ] {
            assert_eq!(matches(pattern, "a_b"), is_match, "{pattern}");
        }
    }
}
