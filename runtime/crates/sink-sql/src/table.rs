//! A source table matched to its target, column by column.

use std::cell::Cell;

use anyhow::{Result, ensure};
use cdc_core::RESYNC;
use cdc_mysql_client::quote;
use cdc_sink_kit::Policy;
use plugin_sdk::names::same_but_for_case;
use plugin_sdk::{Shape, Type};

use crate::Settings;
use crate::bind::{Binding, Storage};
use crate::layout::Layout;
use crate::link::{Link, Name};
use crate::registry::Entry;

pub struct Table {
    pub name: Name,
    pub shape: Shape,
    /// The columns that are written, in the shape's order.
    pub columns: Vec<Binding>,
    /// Those that the target computes itself.
    generated: Vec<Binding>,
    /// Those that the target does not have.
    pub lacking: Vec<String>,
    /// The target's other columns, quoted, which keep their values.
    pub unsent: Vec<String>,
    /// Whether rows with different keys can clash in some unique index.
    pub can_clash: bool,
    pub policy: Policy,
    /// The pipeline's entry for it, once it is prepared for writing.
    pub entry: Option<Entry>,
    pub has_other_writers: Cell<bool>,
    /// The next rows that are written are read back.
    pub awaits_read_back: Cell<bool>,
}

impl Table {
    pub fn new(
        name: Name,
        shape: &Shape,
        (layout, link): (&Layout, &Link),
        settings: &Settings,
    ) -> Result<Self> {
        let (mut columns, mut generated, mut lacking) = (Vec::new(), Vec::new(), Vec::new());
        for column in shape.columns.iter().filter(|column| !column.untyped) {
            let Some(target) = layout.column(&column.name) else {
                lacking.push(column.name.clone());
                continue;
            };
            let is_key = shape.key.contains(&column.name);
            ensure!(
                !is_key || !target.generated,
                "the key column {} of {name} is generated; make it a plain one",
                target.name
            );
            let storage = Storage::parse(&target.declared);
            let collation = target.collation.as_deref().filter(|collation| *collation != "binary");
            // Keys that are unique under the source's collation are so in a target that has it too.
            let is_sources = column.made_by.is_none()
                && collation.is_some()
                && collation == column.collation.as_deref();
            if let Some(collation) = collation.filter(|_| {
                is_key && !is_sources && matches!(column.kind, Type::Text | Type::Bytes)
            }) {
                ensure!(
                    collation.ends_with("_bin"),
                    "the key column {} of {name} has the collation {collation}, under which keys that \
                     differ in the source would overwrite each other. Run ALTER TABLE {} MODIFY {} {} \
                     COLLATE {} NOT NULL",
                    target.name,
                    name.quoted(),
                    quote(&target.name),
                    target.declared,
                    link.key_collation.unwrap_or("utf8mb4_bin")
                );
            }
            let list = if target.generated { &mut generated } else { &mut columns };
            list.push(Binding {
                source: column.clone(),
                quoted: quote(&target.name),
                declared: target.declared.clone(),
                storage,
                is_key,
                nullable: target.nullable,
                ignores_blanks: !is_sources
                    && collation.is_some_and(|own| !own.contains("0900") && !own.contains("nopad")),
                may_round: settings.allow_rounding && !is_key,
                json_has_decimals: !link.is_tidb,
                options: settings.options.clone(),
            });
        }

        let has_key = |parts: &&Vec<Option<String>>| {
            shape
                .key
                .iter()
                .all(|key| parts.iter().flatten().any(|part| same_but_for_case(part, key)))
        };
        ensure!(
            shape.key.is_empty() || layout.index_on(&shape.key).is_some(),
            "{name} has no primary or unique key on exactly ({}), the key of {}. Give it one, on whole \
             columns, or drop it; then {RESYNC}",
            shape.key.join(", "),
            shape.name
        );
        let can_clash = !layout.unique.values().all(|parts| has_key(&parts));
        let stored = layout
            .columns
            .iter()
            .filter(|column| !column.generated)
            .map(|column| quote(&column.name));
        let unsent =
            stored.filter(|name| columns.iter().all(|sent| sent.quoted != *name)).collect();
        Ok(Self {
            name,
            shape: shape.clone(),
            columns,
            generated,
            lacking,
            unsent,
            can_clash,
            policy: settings.options.policy.clone(),
            entry: None,
            has_other_writers: Cell::new(false),
            awaits_read_back: Cell::new(false),
        })
    }

    pub fn compared(&self) -> impl Iterator<Item = &Binding> {
        self.columns.iter().chain(&self.generated)
    }

    /// Where the pipeline's rows are counted, as they have no keys to be known by.
    pub fn counted_in(&self) -> Option<&Entry> {
        self.entry.as_ref().filter(|_| self.shape.key.is_empty() && self.policy.scope.is_none())
    }

    pub fn key(&self) -> Vec<&Binding> {
        self.columns.iter().filter(|column| column.is_key).collect()
    }
}
