//! Keeps the rows that meet a SQL condition.

use plugin_sdk::{Context, Result, Row, RowContext, RowTransform, Setup, Shape, TableMap};
use serde::Deserialize;
use sql_expr::{Condition, Sql};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    r#where: String,
}

struct Filter {
    sql: Sql,
    conditions: TableMap<Condition>,
}

impl RowTransform for Filter {
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self> {
        let sql = Sql::parse(&config.r#where).context("`where`")?;
        setup.declare_filter(sql.condition_columns());
        Ok(Self { sql, conditions: TableMap::default() })
    }

    fn shape(&mut self, shape: &mut Shape) -> Result<()> {
        self.conditions.insert(&shape.name, self.sql.condition(shape).context("`where`")?);
        Ok(())
    }

    fn row<'a>(&mut self, row: Row<'a>, context: &RowContext) -> Result<Option<Row<'a>>> {
        let Shape { name, key, .. } = context.table();
        let condition = self.conditions.get(&name.schema, &name.table).context("unknown table")?;
        let keep = match condition.matches(&row) {
            // A LOB's old value is never logged, and the change that repairs a bad row must get through.
            Err(_) if context.is_old() && !key.is_empty() => {
                context.presume();
                true
            }
            outcome => outcome?,
        };
        Ok(keep.then_some(row))
    }
}

plugin_sdk::export_rows!(Filter);
plugin_sdk::quick_allocator!();

#[cfg(test)]
mod tests;
