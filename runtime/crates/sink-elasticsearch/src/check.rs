//! What `cdc-run check` tests of an index. It changes nothing.

use anyhow::{Result, bail, ensure};
use cdc_core::RESYNC;
use cdc_sink_kit::SinkHistory;
use plugin_sdk::Shape;
use reqwest::Method;
use serde_json::{Map, Value as Json, json};
use tracing::warn;

use crate::claim::Claim;
use crate::client::{Client, GRANT_PRIVILEGES};
use crate::definition::{Definition, path_of, strings};
use crate::evolve::earlier_shape;
use crate::index::Index;
use crate::plan::Planner;
use crate::rebuild::Marker;
use crate::{Settings, client, definition};

pub async fn check(
    client: &Client,
    settings: &Settings,
    history: Option<&SinkHistory>,
    (name, shape): (&str, &Shape),
) -> Result<()> {
    let claim = history.map(|history| Claim::new(client, history));
    let was_filled = history.is_some_and(|history| history.record.targets.contains(name));
    let found = Definition::read(client, name).await?;
    let exists = found.is_some();
    let definition = match found {
        Some(definition) => definition,
        None if was_filled => {
            bail!("it is gone, and with it the documents written so far. Put it back, or {RESYNC}")
        }
        None => {
            check_may_create(client, name).await?;
            from_templates(client, name).await?
        }
    };
    let index = Index::new(name, definition, shape, &settings.options)?;
    settings.check_keeps_documents(&index)?;
    if exists {
        let shards = index.definition.history(client).await?;
        index.count(client).await?;
        check_may_write(client, &index).await?;
        if let Some(claim) = &claim {
            let writer = claim.as_writer(&settings.options.policy);
            writer.check_beside(&claim.other_pipelines(&index.definition), name)?;
            if was_filled {
                claim.check_is_listed(&index).await?;
            }
            claim.check(&index, &shards, was_filled).await?;
        }
    }
    let earlier = history.map(|history| earlier_shape(history, shape)).transpose()?.flatten();
    let definition = &index.definition;
    let planner = Planner {
        index: &index,
        earlier: earlier.as_ref(),
        has_written: claim
            .as_ref()
            .map_or(definition.has_writers(), |claim| claim.has_written(definition)),
        other_columns: claim.iter().flat_map(|claim| claim.other_columns(definition)).collect(),
        has_other_writers: claim.is_some_and(|claim| claim.has_other_writers(definition)),
        applies_types: true,
    };
    let purpose = planner.plan()?.retyped.join(", and ");
    if !purpose.is_empty() {
        settings.options.policy.allow(&format!("reindex {name} to {purpose}"))?;
        warn!("the next run will rebuild {name} to {purpose}");
    }
    Ok(())
}

/// Sends a delete whose condition no document meets.
async fn check_may_write(client: &Client, index: &Index) -> Result<()> {
    let never = json!({ "delete": { "_id": "%check", "if_seq_no": i64::MAX, "if_primary_term": i64::MAX } });
    let path = format!("{}/_bulk", index.path);
    let answer: Json =
        client.send(Method::POST, &path, Some(&format!("{never}\n"))).await?.read()?;
    let outcome = &answer["items"][0]["delete"];
    let reason = client::reason(&outcome["error"]);
    ensure!(
        !client::is_denial(&reason),
        "it takes no documents: {reason:.500}. {GRANT_PRIVILEGES}"
    );
    ensure!(
        outcome["status"] == 409 || Marker::of(&index.definition).is_some(),
        "it takes no documents: {reason:.500}. Mend that, and run again"
    );
    Ok(())
}

/// Only Elasticsearch with its security on can say this of an index that does not exist.
async fn check_may_create(client: &Client, name: &str) -> Result<()> {
    let asked =
        json!({ "index": [{ "names": [name], "privileges": ["read", "write", "manage"] }] });
    let answer = client
        .send(Method::GET, "/_security/user/_has_privileges", Some(&asked.to_string()))
        .await?;
    let granted = answer.read::<Json>().unwrap_or_default();
    let privileges = granted["index"][name].as_object().into_iter().flatten();
    let lacking =
        Vec::from_iter(privileges.filter(|(_, has)| **has == false).map(|(name, _)| name.as_str()));
    ensure!(lacking.is_empty(), "the user may not {} it. {GRANT_PRIVILEGES}", lacking.join(" or "));
    Ok(())
}

/// What the server would give a new index of this name.
async fn from_templates(client: &Client, name: &str) -> Result<Definition> {
    // Composable templates came with 7.8, and one that matches shuts out the older kind.
    let path = format!("/_index_template/_simulate_index{}", path_of(name));
    let simulated =
        client.send(Method::POST, &path, None).await?.read::<Json>().unwrap_or_default();
    let mut merged = simulated["template"].clone();
    if merged.is_null() {
        let answer = client.send(Method::GET, "/_template", None).await?;
        if answer.status == 403 {
            warn!(
                "the user may not read index templates, so only a run will test those for {name}"
            );
        }
        let templates: Map<String, Json> = answer.read().unwrap_or_default();
        let applies = |template: &&Json| {
            strings(&template["index_patterns"]).any(|pattern| definition::matches(pattern, name))
        };
        let mut templates = Vec::from_iter(templates.values().filter(applies));
        templates.sort_by_key(|template| template["order"].as_i64());
        templates.into_iter().for_each(|template| merge(&mut merged, template));
    }
    let settings = merged["settings"]["index"].as_object().into_iter().flatten();
    let settings = settings.map(|(name, value)| (format!("index.{name}"), value.clone())).collect();
    Ok(Definition { mappings: merged["mappings"].clone(), settings, ..Definition::default() })
}

fn merge(base: &mut Json, overlay: &Json) {
    match (base, overlay) {
        (Json::Object(base), Json::Object(overlay)) => overlay
            .iter()
            .for_each(|(name, value)| merge(base.entry(name).or_insert(Json::Null), value)),
        (base, _) => *base = overlay.clone(),
    }
}
