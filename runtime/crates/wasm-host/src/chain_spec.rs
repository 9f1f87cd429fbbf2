//! Stores the transforms in the state folder, so that a run can continue with the same ones after a
//! crash, even if their files have changed.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use cdc_core::config::{ConfigLocation, OnError, TableSelector};
use cdc_store::{ChainSpec, PluginArchive};
use serde::{Deserialize, Serialize};

use crate::StockPlugins;
use crate::config::{PluginFile, TransformConfig};
use crate::limits::Limits;

/// A later release may add fields that have a default, and nothing else.
#[derive(Serialize, Deserialize)]
struct TransformSpec {
    name: String,
    plugin: PluginRef,
    tables: String,
    config: String,
    /// The SHA-256 of each, by name.
    files: BTreeMap<String, String>,
    limits: Limits,
    on_error: OnError,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum PluginRef {
    Stock(String),
    Sha256(String),
}

/// Equal for two lists of transforms only if they would behave the same.
pub fn to_spec(configs: &[TransformConfig]) -> Result<ChainSpec> {
    let spec = |config: &TransformConfig| TransformSpec {
        name: config.name.clone(),
        plugin: config
            .stock
            .clone()
            .map_or(PluginRef::Sha256(config.module.sha256.clone()), PluginRef::Stock),
        tables: config.tables.text.clone(),
        config: config.config.clone(),
        files: config
            .files
            .iter()
            .map(|(name, file)| (name.clone(), file.sha256.clone()))
            .collect(),
        limits: config.limits,
        on_error: config.on_error,
    };
    Ok(serde_json::to_value(configs.iter().map(spec).collect::<Vec<_>>())?)
}

/// Stores the files that [`to_spec`] names.
pub fn archive(configs: &[TransformConfig], archive: &PluginArchive) -> Result<()> {
    files(configs).try_for_each(|file| archive.put(&file.sha256, &file.bytes))
}

/// Removes the archived files that none of these chains uses.
pub fn prune(specs: &[&ChainSpec], archive: &PluginArchive) -> Result<()> {
    let mut used = BTreeSet::new();
    for spec in specs {
        for TransformSpec { plugin, files, .. } in Vec::deserialize(*spec)? {
            used.extend(files.into_values());
            if let PluginRef::Sha256(sha256) = plugin {
                used.insert(sha256);
            }
        }
    }
    archive.retain(|name| used.contains(name))
}

/// The same for two lists of transforms that give the same output, whatever their limits are.
pub fn behavior_of(configs: &[TransformConfig]) -> Result<ChainSpec> {
    let without_limits =
        |config: &TransformConfig| TransformConfig { limits: Limits::default(), ..config.clone() };
    to_spec(&configs.iter().map(without_limits).collect::<Vec<_>>())
}

fn files(configs: &[TransformConfig]) -> impl Iterator<Item = &PluginFile> {
    configs.iter().flat_map(|config| {
        config.files.values().chain(config.stock.is_none().then_some(&config.module))
    })
}

/// The reverse of [`to_spec`]. Messages point at `location`.
pub fn from_spec(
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
    let config = |TransformSpec { name, plugin, tables, config, files, limits, on_error }| {
        let (module, stock) = match plugin {
            PluginRef::Stock(stock) => (PluginFile::stock(&stock, stock_plugins)?, Some(stock)),
            PluginRef::Sha256(sha256) => (stored(&sha256)?, None),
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
    Vec::<TransformSpec>::deserialize(pinned)?.into_iter().map(config).collect()
}
