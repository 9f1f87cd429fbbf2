//! Adds columns to a table's rows: from another table or a file, from the event's source, and constants.

mod extras;
mod file;
mod join;
mod lookup;

use std::collections::BTreeMap;

use plugin_sdk::names::TablePattern;
use plugin_sdk::{
    Event, Op, Output, Result, Rows, Setup, Shape, State, TableMap, Traits, Transform, Type, ensure,
};
use serde::Deserialize;
use serde_json::value::RawValue;
use stored_rows::{Join, Roles, check_into_is_free, move_into, one_table};

use crate::extras::Extras;
use crate::file::{DateOrder, DecimalMark};
use crate::join::ManyToOne;
use crate::lookup::FileLookup;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    table: Option<String>,
    with: Option<String>,
    #[serde(default)]
    on: BTreeMap<String, String>,
    #[serde(default)]
    columns: BTreeMap<String, String>,
    join: Option<JoinKind>,
    into: Option<String>,
    #[serde(default)]
    set: BTreeMap<String, Box<RawValue>>,
    #[serde(default)]
    from_source: BTreeMap<String, String>,
    #[serde(default)]
    types: BTreeMap<String, Type>,
    delimiter: Option<char>,
    decimal: Option<DecimalMark>,
    dates: Option<DateOrder>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum JoinKind {
    Left,
    Inner,
}

struct Enrich {
    table: TablePattern,
    into: Option<String>,
    extras: Extras,
    join: Option<Join<ManyToOne>>,
    lookup: Option<Rows<FileLookup>>,
    /// Each table's output shape, where there is no `with`.
    outputs: TableMap<Shape>,
    /// Caches whether each table is `table` (the left) and whether it is `with` (the right).
    roles: TableMap<Roles>,
}

impl Transform for Enrich {
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self> {
        let pattern = config.table.as_deref().unwrap_or("*");
        let table = match (&config.table, &config.into) {
            (_, Some(into)) => {
                check_into_is_free(setup, into).and(one_table(setup, "table", pattern))?.0
            }
            (Some(_), None) => setup.pattern(pattern)?.0,
            (None, None) => TablePattern::parse(pattern)?,
        };
        let extras = Extras::new(&config.set, &config.from_source)?;
        let is_file = config.with.as_ref().is_some_and(|with| setup.file(with).is_ok());
        config.check(is_file, &extras)?;
        let with = config.with.as_ref().filter(|_| !is_file);
        let join = with.map(|with| ManyToOne::join(&config, with, &extras, setup)).transpose()?;
        let into = config.into.clone();
        let lookup = is_file.then(|| Rows::new(config, setup)).transpose()?;
        Ok(Self {
            table,
            into,
            extras,
            join,
            lookup,
            outputs: TableMap::default(),
            roles: TableMap::default(),
        })
    }

    fn traits(&self) -> Traits {
        self.join
            .as_ref()
            .map(|join| join.operator.traits.clone())
            .unwrap_or_default()
            .allows_shards()
    }

    fn event(&mut self, mut event: Event, out: &mut Output, state: &mut State) -> Result<()> {
        let roles = *self.roles.get_or_insert(&event.schema, &event.table, || {
            let is_right =
                self.join.as_ref().is_some_and(|join| join.inputs.roles(&event).is_right);
            Roles { is_left: self.table.matches(&event.schema, &event.table), is_right }
        });
        if let Some(join) = self.join.as_ref().filter(|_| event.op == Op::Shape) {
            join.inputs.check_rename(&event)?;
        }
        if !roles.is_left || self.into.is_some() {
            out.emit(&event);
        }
        if let Some(join) = self.join.as_mut().filter(|_| roles.is_right) {
            join.process(&event, Roles::RIGHT, out, state)?;
        }
        if !roles.is_left {
            return Ok(());
        }
        // Only the left row gets these, so a self-join handles its two roles in separate calls.
        self.extras.add_source_fields(&mut event)?;
        if let Some(join) = &mut self.join {
            return join.process(&event, Roles::LEFT, out, state);
        }
        if let Some(lookup) = &mut self.lookup {
            return lookup.event(event, out, state);
        }
        if event.op == Op::Shape {
            let mut shape = event.shape()?;
            self.extras.declare_constants(&mut shape)?;
            move_into(&mut shape, self.into.as_deref());
            self.outputs.insert(&event.table_name(), shape.clone());
            event.set_shape(&shape)?;
        } else if let Some(shape) = self.outputs.get(&event.schema, &event.table) {
            event.move_to(shape);
        }
        self.extras.add_constants(&mut event);
        out.emit(&event);
        Ok(())
    }

    fn end_of_call(&mut self, _: &mut Output, _: &mut State) -> Result<()> {
        self.join.iter().try_for_each(|join| join.inputs.check_valid())
    }
}

impl Config {
    fn file_columns(&self) -> impl Iterator<Item = &String> {
        self.on.values().chain(self.columns.values()).chain(self.types.keys())
    }

    fn check(&self, is_file: bool, extras: &Extras) -> Result<()> {
        let reads_file = !self.types.is_empty()
            || self.delimiter.is_some()
            || self.decimal.is_some()
            || self.dates.is_some();
        ensure!(
            is_file || !reads_file,
            "`types`, `delimiter`, `decimal` and `dates` need a `with` that names one of `files`"
        );
        if self.with.is_none() {
            let stray = !self.on.is_empty() || !self.columns.is_empty() || self.join.is_some();
            ensure!(!stray, "`on`, `columns` and `join` need `with`");
            ensure!(!extras.is_empty(), "give `with`, `set` or `from_source`");
            return Ok(());
        }
        ensure!(!self.on.is_empty(), "a join needs `on`, such as {{ PRODUCT_ID = \"ID\" }}");
        let useful = !self.columns.is_empty() || self.join == Some(JoinKind::Inner);
        ensure!(useful, "a left join needs `columns`, such as {{ PRODUCT_NAME = \"NAME\" }}");
        Ok(())
    }
}

plugin_sdk::export!(Enrich);
plugin_sdk::quick_allocator!();

#[cfg(test)]
mod tests;
