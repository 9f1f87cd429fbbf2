//! What a rebuild does to each stored document. All other text of it stays as it is.

use anyhow::{Result, bail, ensure};
use cdc_core::RESYNC;
use plugin_sdk::Row;
use serde_json::Value as Json;

use crate::encode::Encoder;
use crate::id;
use crate::index::Index;
use crate::rebuild::Rebuild;
use crate::refusal::types_entry;

pub struct Recast<'r> {
    rebuild: &'r Rebuild<'r>,
    /// For the fields whose mappings change, each behind its column's name and its own.
    encoders: Vec<(&'r str, &'r str, Encoder)>,
    /// The fields of the new key.
    key: Option<Vec<String>>,
}

impl<'r> Recast<'r> {
    pub fn new(rebuild: &'r Rebuild<'r>, copy: &'r Index) -> Result<Self> {
        let Index { shape, fields, mappings, options, .. } = copy;
        let mut encoders = Vec::new();
        for (column, field) in shape.columns.iter().zip(fields) {
            let renamed = rebuild.renamed.iter().find(|(_, to)| to == field);
            let old = rebuild.original.mappings.get(renamed.map_or(field, |(from, _)| from));
            let Some(new) = mappings.get(field) else { continue };
            let is_chosen = options.type_of(&shape.name, &column.name).is_some();
            let encoder =
                Encoder::new(field, new, column, is_chosen).for_stored(old.unwrap_or(&Json::Null));
            encoders.extend(encoder.map(|encoder| (column.name.as_str(), field.as_str(), encoder)));
        }
        let mut key = Vec::new();
        for name in shape.key.iter().filter(|_| rebuild.rekeys) {
            let position = shape.column_names().position(|column| column == name);
            let position =
                position.filter(|position| copy.encoders[*position].keeps_values(options));
            let Some(position) = position else {
                bail!(
                    "the documents have the new key's {name} in another form than its ids need; {RESYNC}"
                )
            };
            key.push(fields[position].clone());
        }
        Ok(Self { rebuild, encoders, key: rebuild.rekeys.then_some(key) })
    }

    /// Returns how many values it left out.
    pub fn apply(&self, id: &str, document: &mut Row) -> Result<usize> {
        // Another shard's column is renamed when its own source does so.
        let Index { shape, fields, options, .. } = self.rebuild.original;
        let is_in_scope = options.policy.scope.iter().flat_map(Row::iter).all(|(name, value)| {
            let field =
                shape.column_names().position(|column| column == name).map(|place| &fields[place]);
            field
                .and_then(|field| document.exact(field))
                .is_some_and(|held| held.canonical() == value.canonical())
        });
        for field in &self.rebuild.erased {
            if document.exact(field).is_some() {
                document.retain(|name| name != field);
            }
        }
        for (from, to) in self.rebuild.renamed.iter().filter(|_| is_in_scope) {
            if document.exact(from).is_some() {
                document.retain(|name| name != to);
                document.rename(from, to);
            }
        }
        let mut dropped = 0;
        for (column, field, encoder) in &self.encoders {
            let Some(value) = document.exact(field) else { continue };
            match encoder.encode(value, &self.rebuild.original.options) {
                Ok(None) => {}
                Ok(Some(encoded)) => document.set_exact(field, encoded),
                Err(misfit) if misfit.wider.is_some() => bail!(*misfit),
                Err(_) if self.rebuild.drops_misfits => {
                    document.retain(|name| name != field);
                    dropped += 1;
                }
                Err(misfit) => bail!(
                    "the document {id} would not fit: {misfit}. Name a type that holds the old values \
                     and the new in the sink's `types`, such as {{ {} }}. Or, if the \
                     document is this pipeline's and its row is in the source, {RESYNC}",
                    types_entry(shape, column, "keyword")
                ),
            }
        }
        Ok(dropped)
    }

    pub fn id(&self, old: &str, document: &Row) -> Result<String> {
        let Some(key) = &self.key else { return Ok(old.into()) };
        for field in key {
            ensure!(
                document.exact(field).is_some_and(|value| !value.is_null()),
                "the document {old} has no {field}, which is in the new key; {RESYNC}"
            );
        }
        id::of(key, document)
    }
}
