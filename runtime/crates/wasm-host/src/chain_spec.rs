//! The transforms in a form that the state folder keeps, so that a run can go on with those of the
//! one that crashed, whatever has become of their files.

use std::collections::BTreeMap;

use crate::StockPlugins;
use anyhow::{Result, ensure};
use cdc_core::config::{ConfigLocation, OnError, TableSelector};
use cdc_store::{ChainSpec, PluginArchive};
use serde::{Deserialize, Serialize};

use crate::config::{PluginFile, TransformConfig};
use crate::limits::Limits;

/// A later release may add fields that have a default, and nothing else.
#[derive(Serialize, Deserialize)]
struct Recipe {
    name: String,
    plugin: Plugin,
    tables: String,
    config: String,
    /// The SHA-256 of each, by name.
    files: BTreeMap<String, String>,
    limits: Limits,
    on_error: OnError,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Plugin {
    Stock(String),
    Sha256(String),
}

/// Equal for two lists of transforms only if they would run alike.
pub fn pin(configs: &[TransformConfig]) -> Result<ChainSpec> {
    let recipe = |own: &TransformConfig| Recipe {
        name: own.name.clone(),
        plugin: own.stock.clone().map_or(Plugin::Sha256(own.module.sha256.clone()), Plugin::Stock),
        tables: own.tables.text.clone(),
        config: own.config.clone(),
        files: own.files.iter().map(|(name, file)| (name.clone(), file.sha256.clone())).collect(),
        limits: own.limits,
        on_error: own.on_error,
    };
    Ok(serde_json::to_value(configs.iter().map(recipe).collect::<Vec<_>>())?)
}

/// Stores the files that [`pin`] names.
pub fn archive(configs: &[TransformConfig], archive: &PluginArchive) -> Result<()> {
    files(configs).try_for_each(|file| archive.put(&file.sha256, &file.bytes))
}

/// Removes all other files.
pub fn prune(configs: &[TransformConfig], archive: &PluginArchive) -> Result<()> {
    archive.retain(|name| files(configs).any(|file| file.sha256 == name))
}

fn files(configs: &[TransformConfig]) -> impl Iterator<Item = &PluginFile> {
    configs
        .iter()
        .flat_map(|own| own.files.values().chain(own.stock.is_none().then_some(&own.module)))
}

/// The reverse of [`pin`]. Messages point at `location`.
pub fn unpin(
    pinned: &ChainSpec,
    archive: &PluginArchive,
    location: &ConfigLocation,
    stock_plugins: StockPlugins,
) -> Result<Vec<TransformConfig>> {
    let stored = |sha256: &str| {
        let contents = PluginFile::new(archive.get(sha256)?);
        ensure!(contents.sha256 == sha256, "the stored file {sha256} is damaged");
        Ok(contents)
    };
    let config = |Recipe { name, plugin, tables, config, files, limits, on_error }| {
        let (module, stock) = match plugin {
            Plugin::Stock(stock) => (PluginFile::of_stock(&stock, stock_plugins)?, Some(stock)),
            Plugin::Sha256(sha256) => (stored(&sha256)?, None),
        };
        let files = files.into_iter().map(|(name, sha256)| Ok((name, stored(&sha256)?)));
        let (files, location) = (files.collect::<Result<_>>()?, location.clone());
        let tables = TableSelector::new(&tables.lines().collect::<Vec<_>>(), &location)?;
        Ok(TransformConfig {
            location,
            name,
            stock,
            module,
            tables,
            config,
            files,
            limits,
            on_error,
        })
    };
    Vec::<Recipe>::deserialize(pinned)?.into_iter().map(config).collect()
}
