//! Applies the source's `keys` setting, which gives the key of tables whose events name none.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use cdc_core::config::{ConfigLocation, TableSelector};
use plugin_sdk::Shape;

#[derive(Clone)]
pub struct ConfiguredKeys {
    entries: Vec<(TableSelector, Vec<String>)>,
    location: ConfigLocation,
}

/// Marks an error as a mistake in the `keys` setting, rather than in the events.
#[derive(Debug, thiserror::Error)]
#[error("`keys` at {0}")]
pub struct InvalidKeys(String);

impl ConfiguredKeys {
    pub fn new(given: BTreeMap<String, Vec<String>>, location: &ConfigLocation) -> Result<Self> {
        let entry =
            |(tables, key): (String, _)| Ok((TableSelector::new(&[&tables], location)?, key));
        Ok(Self {
            entries: given.into_iter().map(entry).collect::<Result<_>>()?,
            location: location.clone(),
        })
    }

    pub fn location(&self) -> String {
        self.location.of("keys")
    }

    /// As [`TableSelector::bind`].
    pub fn bind(&mut self, known: &[&plugin_sdk::TableName], complete: bool) -> Result<()> {
        self.entries.iter_mut().try_for_each(|(tables, _)| tables.bind(known, complete))
    }

    /// The key of the entry that matches the table, in the table's own column names. An entry
    /// without `*` wins.
    pub fn key_for(&self, shape: &Shape) -> Result<Option<Vec<String>>> {
        let mut matching: Vec<_> =
            self.entries.iter().filter(|(tables, _)| tables.has(&shape.name)).collect();
        if matching.iter().any(|(tables, _)| tables.names(&shape.name)) {
            matching.retain(|(tables, _)| tables.names(&shape.name));
        }
        let resolve = |(_, key): &&(TableSelector, Vec<String>)| -> Result<Vec<String>> {
            ensure!(
                matching.iter().all(|(_, other)| other == key),
                "{} has two entries",
                shape.name
            );
            key.iter().map(|name| Ok(shape.column(name)?.name.clone())).collect()
        };
        matching
            .first()
            .map(resolve)
            .transpose()
            .with_context(|| InvalidKeys(self.location.of("keys")))
    }
}
