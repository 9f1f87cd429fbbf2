//! Makes a table of just the listed columns, in their order and with their types.

mod column;
mod zone;

use jiff::tz::TimeZone;
use plugin_sdk::{
    Absent, Context, Event, Output, Result, Row, RowContext, RowTransform, Rows, Setup, Shape,
    State, TableMap, TableName, Traits, Transform, ensure,
};
use serde::Deserialize;

use crate::column::{ColumnConfig, OutputColumn};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    columns: Vec<ColumnConfig>,
    key: Option<Vec<String>>,
    schema: Option<String>,
    table: Option<String>,
    #[serde(default)]
    copy: bool,
    timezone: Option<String>,
}

struct Select {
    copies: bool,
    rows: Rows<Projection>,
}

struct Projection {
    config: Config,
    zone: TimeZone,
    outputs: TableMap<Vec<OutputColumn>>,
    /// The input table whose rows each output table holds.
    owners: TableMap<TableName>,
}

impl Transform for Select {
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self> {
        Ok(Self { copies: config.copy, rows: Rows::new(config, setup)? })
    }

    fn traits(&self) -> Traits {
        self.rows.traits()
    }

    fn event(&mut self, event: Event, out: &mut Output, state: &mut State) -> Result<()> {
        if self.copies {
            out.emit(&event);
        }
        self.rows.event(event, out, state)
    }
}

impl RowTransform for Projection {
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self> {
        ensure!(!config.columns.is_empty(), "`columns` is empty; write [{{ name = \"ID\" }}]");
        config
            .schema
            .iter()
            .chain(&config.table)
            .try_for_each(|template| TableName::check_template(template))?;
        if !config.copy {
            setup.declare_kept(config.columns.iter().filter_map(ColumnConfig::copied));
        }
        let zone = zone::parse(config.timezone.as_deref())?;
        Ok(Self { config, zone, outputs: TableMap::default(), owners: TableMap::default() })
    }

    fn shape(&mut self, shape: &mut Shape) -> Result<()> {
        let input = shape.clone();
        let output = |item: &ColumnConfig| {
            OutputColumn::new(item, &input).with_context(|| format!("`{}`", item.name))
        };
        let mut outputs: Vec<OutputColumn> =
            self.config.columns.iter().map(output).collect::<Result<_>>()?;
        let key = match &self.config.key {
            Some(key) => key.clone(),
            None => output_key(&input, &mut outputs)?,
        };
        shape.columns = outputs.iter().map(|output| output.column.clone()).collect();
        let key_columns = key.iter().map(|name| Ok(shape.stable_column(name)?.name.clone()));
        shape.key = key_columns.collect::<Result<_>>().context("`key`")?;
        for (column, output) in shape.columns.iter_mut().zip(&mut outputs) {
            output.is_key = shape.key.contains(&column.name);
            column.nullable &= !output.is_key;
            shape.rekeyed |= output.is_key && !output.keeps_distinct();
        }
        self.rename_table(shape)?;
        self.outputs.insert(&input.name, outputs);
        Ok(())
    }

    fn row<'a>(&mut self, row: Row<'a>, context: &RowContext) -> Result<Option<Row<'a>>> {
        let table = context.table();
        let outputs = self.outputs.get(&table.name.schema, &table.name.table);
        let outputs = outputs.context("unknown table")?;
        let (mut selected, has_key) = (Row::new(), outputs.iter().any(|output| output.is_key));
        for output in outputs {
            let name = &output.column.name;
            match output.value(&row, &self.zone) {
                Ok(value) => {
                    ensure!(!output.is_key || !value.is_null(), "the key column {name} is null");
                    selected.set_exact(name, value);
                }
                Err(error) if output.is_key => return Err(error.context(name.clone())),
                Err(error) if error.is::<Absent>() && output.is_unchanged_in(&row) => {}
                Err(error) if error.is::<Absent>() && context.is_old() => {}
                // The change that repairs or deletes a bad row must get through.
                Err(_) if context.is_old() && has_key => {}
                Err(error) => return Err(error.context(name.clone())),
            }
        }
        Ok(Some(selected))
    }
}

impl Projection {
    fn rename_table(&mut self, shape: &mut Shape) -> Result<()> {
        let (input, Config { schema, table, copy, .. }) = (shape.name.clone(), &self.config);
        let earlier = shape.renamed_from.as_ref().map(|old| TableName::new(&input.schema, old));
        if let Some(template) = table {
            shape.name.table = input.fill(template);
            let old = earlier.as_ref().map(|old| old.fill(template));
            shape.renamed_from = old.filter(|old| *old != shape.name.table);
        }
        schema.iter().for_each(|template| shape.name.schema = input.fill(template));
        ensure!(!copy || shape.name != input, "`copy` needs another `table` or `schema`");
        let owner = self.owners.insert(&shape.name, input.clone());
        match owner.filter(|owner| *owner != input && Some(owner) != earlier.as_ref()) {
            Some(other) => plugin_sdk::bail!(
                "{other} and {input} would both become {}; merge them with rename first",
                shape.name
            ),
            None => Ok(()),
        }
    }
}

/// The new names of the key's columns. Adds any key column that `columns` does not list.
fn output_key(input: &Shape, outputs: &mut Vec<OutputColumn>) -> Result<Vec<String>> {
    let follow = |name: &String| {
        if let Some(output) = outputs.iter().find(|output| output.copies(name)) {
            return Ok(output.column.name.clone());
        }
        let is_free = outputs.iter().all(|output| output.column.name != *name);
        ensure!(
            is_free,
            "{name} is in the key of {}, and gets other values; give `key`",
            input.name
        );
        outputs.push(OutputColumn::new(&ColumnConfig::of(name), input)?);
        Ok(name.clone())
    };
    input.key.iter().map(follow).collect()
}

plugin_sdk::export!(Select);
plugin_sdk::quick_allocator!();

#[cfg(test)]
mod tests;
