//! Merges several input tables, the shards, into one output table.

use std::collections::BTreeMap;

use plugin_sdk::{
    Column, Event, Level, Output, RESYNC, Result, Row, Setup, Shape, TableName, Type, Value, bail,
    ensure, log,
};
use serde::{Deserialize, Serialize};

use crate::Config;
use crate::union::{convert_value, merge_columns, merged_key};

/// Room for a schema, a dot and a table.
const ORIGIN_LENGTH: u32 = 257;

pub struct Merger {
    origin: Option<String>,
    keys_disjoint: bool,
    /// The schema of merged tables, where the config names none.
    schema: Option<String>,
    /// Each input's shape, once renamed.
    shards: BTreeMap<TableName, Shape>,
    /// Each output's merged shape.
    merged: BTreeMap<TableName, Shape>,
    /// The key that each input's rows go out with.
    sent_keys: BTreeMap<TableName, Vec<String>>,
    aliases: Vec<ColumnAlias>,
    /// The aliases as they were last saved in the plugin's note.
    saved_aliases: Vec<ColumnAlias>,
}

/// A column that this shard has not renamed yet, though another shard and the targets have.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct ColumnAlias {
    shard: TableName,
    from: String,
    to: String,
}

impl Merger {
    pub fn new(config: &Config, setup: &Setup) -> Result<Self> {
        let (Config { origin, keys_disjoint, .. }, tables) = (config, setup.tables());
        ensure!(origin.is_none() || !keys_disjoint, "give `origin` or `keys_disjoint`, not both");
        let first = tables.first().map(|shape| &shape.name.schema);
        let common = first.filter(|first| tables.iter().all(|shape| shape.name.schema == **first));
        let schema = (config.schema.is_none() && (origin.is_some() || *keys_disjoint))
            .then(|| common.map_or("merged", String::as_str).to_owned());
        let aliases: Vec<ColumnAlias> = Value::parse(setup.note().unwrap_or("[]"))?.to_serde()?;
        let (shards, merged, sent_keys) = Default::default();
        let (origin, keys_disjoint, saved_aliases) =
            (origin.clone(), *keys_disjoint, aliases.clone());
        Ok(Self {
            origin,
            keys_disjoint,
            schema,
            shards,
            merged,
            sent_keys,
            aliases,
            saved_aliases,
        })
    }

    /// Turns an input's shape into its part of the merged table, and keeps that.
    pub fn register(&mut self, input: &TableName, shape: &mut Shape) -> Result<()> {
        if let Some(schema) = &self.schema {
            shape.name.schema.clone_from(schema);
        }
        shape.rekeyed = self.keys_disjoint;
        let aliases: Vec<&ColumnAlias> =
            self.aliases.iter().filter(|alias| alias.shard == *input).collect();
        for ColumnAlias { from, to, .. } in &aliases {
            // At start a shape can have both names, as it also reflects DDL that is yet to come.
            if shape.exact(from).is_some() {
                shape.columns.retain(|column| column.name != *to);
            }
        }
        if !aliases.is_empty() {
            shape.rename_columns(|name| {
                aliases
                    .iter()
                    .find(|alias| alias.from == name)
                    .map_or(name, |alias| &alias.to)
                    .to_owned()
            });
        }
        if let Some(origin) = &self.origin {
            ensure!(
                shape.renamed_from.is_none(),
                "a table was renamed to {input}, and its earlier rows have the old name in \
                 {origin}; {RESYNC}"
            );
            ensure!(shape.find(origin)?.is_none(), "{input} already has a column {origin}");
            let mut column = Column::new(origin, Type::Text);
            (column.length, column.nullable) = (Some(ORIGIN_LENGTH), false);
            shape.columns.push(column);
            if !shape.key.is_empty() {
                shape.key.insert(0, origin.clone());
            }
        }
        self.shards.insert(input.clone(), shape.clone());
        Ok(())
    }

    pub fn shape(&mut self, input: &TableName, shape: &mut Shape) -> Result<()> {
        self.update_aliases(input, shape);
        self.register(input, shape)?;
        self.sent_keys.insert(input.clone(), shape.key.clone());
        let Some((other, _)) = self.shards_of(&shape.name).find(|(name, _)| *name != input) else {
            return Ok(());
        };
        ensure!(
            self.origin.is_some() || self.keys_disjoint,
            "{other} and {input} would both become {}. To merge them, add `origin = \"SHARD\"`, or \
             `keys_disjoint = true` if no key is in both",
            shape.name
        );
        if let Some(Column { name, .. }) = shape.columns.iter().find(|column| column.backfilled) {
            bail!(
                "DDL has filled {name} in {input}, whose earlier rows are merged with others' in \
                 {}; {RESYNC}",
                shape.name
            );
        }
        self.rename_in_others(input, shape)?;
        let output = shape.name.clone();
        let shards = self.shards_of(&output).map(|(_, shard)| shard);
        shape.key = merged_key(shards.clone())?;
        shards.for_each(|shard| merge_columns(shape, shard));
        for column in &shape.columns {
            let original = self.shards.get(input).and_then(|shard| shard.exact(&column.name));
            if let Some(original) = original
                .filter(|original| original.kind != column.kind && !column.kind.is_numeric())
            {
                let (name, from, to) = (&original.name, original.kind, column.kind);
                log(
                    Level::Warn,
                    &format!(
                        "{name} is {from:?} in {input} but not in all merged tables, so it goes out as {to:?}"
                    ),
                );
            }
        }
        // Keep the order that the columns first had, whichever shard the shape is from.
        if let Some(earlier) = self.merged.get(&shape.name) {
            let position = |name: &str| earlier.column_names().position(|column| column == name);
            shape.columns.sort_by_key(|column| {
                position(column.renamed_from.as_ref().unwrap_or(&column.name)).unwrap_or(usize::MAX)
            });
        }
        self.sent_keys.insert(input.clone(), shape.key.clone());
        self.merged.insert(shape.name.clone(), shape.clone());
        Ok(())
    }

    fn shards_of<'m>(
        &'m self,
        output: &'m TableName,
    ) -> impl Iterator<Item = (&'m TableName, &'m Shape)> + Clone {
        self.shards.iter().filter(move |(_, shard)| shard.name == *output)
    }

    /// A shard that renames a column with an alias changes nothing in the targets.
    fn update_aliases(&mut self, input: &TableName, shape: &mut Shape) {
        self.aliases.retain_mut(|alias| {
            if alias.shard != *input {
                return true;
            }
            let is_renamed =
                |column: &&mut Column| column.renamed_from.as_ref() == Some(&alias.from);
            if let Some(column) = shape.columns.iter_mut().find(is_renamed) {
                (alias.from, column.renamed_from) = (column.name.clone(), None);
            }
            alias.from != alias.to && shape.exact(&alias.from).is_some()
        });
    }

    /// The first shard that renames a column does so in the targets, and so for all.
    fn rename_in_others(&mut self, input: &TableName, shape: &Shape) -> Result<()> {
        let renames = shape
            .columns
            .iter()
            .filter_map(|column| Some((column.renamed_from.as_ref()?, &column.name)));
        for (from, to) in renames {
            let others = self
                .shards
                .iter_mut()
                .filter(|(name, other)| *name != input && other.name == shape.name);
            for (shard, other) in others {
                ensure!(
                    other.exact(to).is_none(),
                    "DDL has renamed {from} to {to} in {input}, and {shard} already has that name, \
                     so the earlier rows in {} have the values in the wrong column; {RESYNC}",
                    shape.name
                );
                if other.exact(from).is_none() {
                    continue;
                }
                other.rename_columns(|name| if name == from { to } else { name }.to_owned());
                match self
                    .aliases
                    .iter_mut()
                    .find(|alias| alias.shard == *shard && alias.to == *from)
                {
                    Some(alias) => alias.to.clone_from(to),
                    None => self.aliases.push(ColumnAlias {
                        shard: shard.clone(),
                        from: from.clone(),
                        to: to.clone(),
                    }),
                }
            }
        }
        self.aliases.retain(|alias| alias.from != alias.to);
        Ok(())
    }

    /// The inputs whose rows would go out with another key than the merged table now has.
    pub fn inputs_with_outdated_keys(&self) -> Vec<TableName> {
        let key = |input| Some(&self.merged.get(&self.shards.get(input)?.name)?.key);
        let outdated = self
            .sent_keys
            .iter()
            .filter(|(input, sent)| key(*input).is_some_and(|key| key != *sent));
        outdated.map(|(input, _)| input.clone()).collect()
    }

    pub fn save(&mut self, out: &mut Output) -> Result<()> {
        if self.aliases != self.saved_aliases {
            out.set_note(Value::from_serde(&self.aliases)?.json());
            self.saved_aliases.clone_from(&self.aliases);
        }
        Ok(())
    }

    pub fn row(&self, input: &TableName, row: &mut Row) -> Result<()> {
        for ColumnAlias { from, to, .. } in
            self.aliases.iter().filter(|alias| alias.shard == *input)
        {
            ensure!(
                row.exact(to).is_none(),
                "{input} has a new column {to}, under which the merged table has its {from}; {RESYNC}"
            );
            row.rename(from, to);
        }
        if let Some(origin) = &self.origin {
            row.set_exact(origin, input.to_string());
        }
        if self.merged.is_empty() {
            return Ok(());
        }
        let Some((shard, merged)) =
            self.shards.get(input).and_then(|shard| Some((shard, self.merged.get(&shard.name)?)))
        else {
            return Ok(());
        };
        for (index, Column { name, kind, .. }) in merged.columns.iter().enumerate() {
            let aligned = shard.columns.get(index).filter(|column| column.name == *name);
            let value = match aligned.or_else(|| shard.exact(name)) {
                Some(column) if column.kind == *kind => None,
                Some(_) => row.exact(name).and_then(|value| convert_value(value, *kind)),
                None => Some(Value::NULL),
            };
            value.into_iter().for_each(|value| row.set_exact(name, value));
        }
        Ok(())
    }

    pub fn truncate(&self, input: &TableName, event: &mut Event) -> Result<()> {
        ensure!(
            !self.keys_disjoint,
            "{input} was truncated, or must be copied again after DDL, and under `keys_disjoint` \
             its rows cannot be told from the other tables'. A merge with `origin` would not stop here. \
             To go on, {RESYNC}"
        );
        if let Some(origin) = &self.origin {
            let mut scope = event.scope()?.unwrap_or_default().into_owned();
            scope.set_exact(origin, input.to_string());
            event.set_scope(&scope);
        }
        Ok(())
    }
}
