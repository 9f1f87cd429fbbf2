//! Adds columns to a table's rows: from another table, from the event's source, and constants.

mod extras;
mod join;
mod side;

use std::collections::BTreeMap;

use plugin_sdk::names::TablePattern;
use plugin_sdk::{
    Event, Op, Output, Result, Setup, Shape, State, TableMap, Traits, Transform, bail, ensure,
};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::extras::Extras;
use crate::join::Join;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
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
    join: Option<Join>,
    /// With no join: each table's output shape.
    outputs: TableMap<Shape>,
}

impl Transform for Enrich {
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self> {
        let (table, taken) = match (&config.table, &config.with) {
            (Some(table), _) => setup.pattern(table)?,
            (None, None) => (TablePattern::parse("*")?, setup.tables().iter().collect()),
            (None, Some(_)) => bail!("a join needs `table`, whose rows get the columns"),
        };
        if let [a, b, ..] = taken[..]
            && (config.with.is_some() || config.into.is_some())
        {
            bail!(
                "`table` matches both {} and {}; name one, or merge them with rename",
                a.name,
                b.name
            );
        }
        if let Some(into) = &config.into {
            let (name, tables) = (TablePattern::parse(into)?, setup.tables());
            let clash =
                tables.iter().find(|shape| name.matches(&shape.name.schema, &shape.name.table));
            ensure!(clash.is_none(), "`into` names {into}, which is already a table");
        }
        let extras = Extras::new(&config.set, &config.from_source)?;
        let join = config.with.as_ref().map(|with| Join::new(&config, with, setup)).transpose()?;
        let stray = !config.on.is_empty() || !config.columns.is_empty() || config.join.is_some();
        ensure!(join.is_some() || !stray, "`on`, `columns` and `join` need `with`");
        ensure!(join.is_some() || !extras.is_empty(), "give `with`, `set` or `from_source`");
        Ok(Self { table, into: config.into, extras, join, outputs: TableMap::default() })
    }

    fn traits(&self) -> Traits {
        self.join.as_ref().map(Join::traits).unwrap_or_default()
    }

    fn event(&mut self, mut event: Event, out: &mut Output, state: &mut State) -> Result<()> {
        let taken = self.table.matches(&event.schema, &event.table);
        if !taken || self.into.is_some() {
            out.emit(&event);
        }
        if let Some(join) = self.join.as_mut().filter(|join| join.reads(&event)) {
            join.right_event(&event, &self.extras, out, state)?;
        }
        if !taken {
            return Ok(());
        }
        self.extras.add_source_fields(&mut event)?;
        if let Some(join) = &mut self.join {
            return join.left_event(event, &self.extras, out, state);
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
}

fn move_into(shape: &mut Shape, into: Option<&str>) {
    if let Some(into) = into {
        (shape.name.table, shape.renamed_from) = (into.to_owned(), None);
    }
}

plugin_sdk::export!(Enrich);

#[cfg(test)]
mod tests;
