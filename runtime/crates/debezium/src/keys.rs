//! The source's `keys`, for events that name none.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use cdc_core::config::{ConfigLocation, TableSelector};
use plugin_sdk::Shape;

#[derive(Clone)]
pub struct Keys {
    entries: Vec<(TableSelector, Vec<String>)>,
    place: ConfigLocation,
}

/// A fault of `keys`, where others are of the events.
#[derive(Debug, thiserror::Error)]
#[error("`keys` at {0}")]
pub struct WrongKeys(String);

impl Keys {
    pub fn new(given: BTreeMap<String, Vec<String>>, place: &ConfigLocation) -> Result<Self> {
        let entry = |(tables, key): (String, _)| Ok((TableSelector::new(&[&tables], place)?, key));
        Ok(Self {
            entries: given.into_iter().map(entry).collect::<Result<_>>()?,
            place: place.clone(),
        })
    }

    pub fn place(&self) -> String {
        self.place.of("keys")
    }

    /// As [`TableSelector::bind`].
    pub fn bind(&mut self, known: &[&plugin_sdk::TableName], complete: bool) -> Result<()> {
        self.entries.iter_mut().try_for_each(|(tables, _)| tables.bind(known, complete))
    }

    /// The table's key as its columns spell it, if an entry takes the table. One with no `*` wins.
    pub fn of(&self, shape: &Shape) -> Result<Option<Vec<String>>> {
        let mut taking: Vec<_> =
            self.entries.iter().filter(|(own, _)| own.has(&shape.name)).collect();
        if taking.iter().any(|(own, _)| own.names(&shape.name)) {
            taking.retain(|(own, _)| own.names(&shape.name));
        }
        let spell = |(_, key): &&(TableSelector, Vec<String>)| -> Result<Vec<String>> {
            ensure!(taking.iter().all(|(_, own)| own == key), "{} has two entries", shape.name);
            key.iter().map(|name| Ok(shape.column(name)?.name.clone())).collect()
        };
        taking.first().map(spell).transpose().with_context(|| WrongKeys(self.place.of("keys")))
    }
}
