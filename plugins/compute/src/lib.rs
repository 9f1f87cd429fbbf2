//! Makes columns from SQL expressions.

use std::collections::BTreeMap;

use plugin_sdk::{
    Absent, Context, Result, Row, RowContext, RowTransform, Setup, Shape, TableMap, Value, ensure,
};
use serde::Deserialize;
use sql_expr::{Formula, Sql};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    columns: BTreeMap<String, String>,
}

struct Compute {
    columns: Vec<(String, Sql)>,
    /// Each table's formulas, with the exact name of the column that each sets.
    formulas: TableMap<Vec<(String, Formula)>>,
}

impl RowTransform for Compute {
    type Config = Config;

    fn new(config: Config, _: &Setup) -> Result<Self> {
        ensure!(
            !config.columns.is_empty(),
            "`columns` is empty; write {{ TOTAL = \"PRICE * QTY\" }}"
        );
        let parse = |(name, text): (String, String)| {
            Ok((name.clone(), Sql::parse(&text).with_context(|| format!("`{name}`"))?))
        };
        let columns = config.columns.into_iter().map(parse).collect::<Result<_>>()?;
        Ok(Self { columns, formulas: TableMap::default() })
    }

    fn shape(&mut self, shape: &mut Shape) -> Result<()> {
        let (input, mut formulas) = (shape.clone(), Vec::<(String, Formula)>::new());
        for (name, sql) in &self.columns {
            let formula = sql.formula(&input).with_context(|| format!("`{name}`"))?;
            let mut column = formula.column(name);
            column.renamed_from =
                input.find(name)?.and_then(|replaced| replaced.renamed_from.clone());
            shape.set_column(column)?;
            let name = shape.column(name)?.name.clone();
            ensure!(
                formulas.iter().all(|(earlier, _)| *earlier != name),
                "`columns` names {name} twice"
            );
            shape.rekeyed |= shape.key.contains(&name);
            formulas.push((name, formula));
        }
        self.formulas.insert(&shape.name, formulas);
        Ok(())
    }

    fn row<'a>(&mut self, mut row: Row<'a>, context: &RowContext) -> Result<Option<Row<'a>>> {
        let table = context.table();
        let formulas =
            self.formulas.get(&table.name.schema, &table.name.table).context("unknown table")?;
        let mut values: Vec<Option<Value>> = Vec::with_capacity(formulas.len());
        for (name, formula) in formulas {
            let is_unchanged = || formula.inputs().iter().all(|input| row.exact(input).is_none());
            values.push(match formula.value(&row) {
                Err(error) if table.key.contains(name) => return Err(error.context(name.clone())),
                Err(error) if error.is::<Absent>() && (context.is_old() || is_unchanged()) => None,
                // The change that repairs or deletes a bad row must get through.
                Err(_) if context.is_old() && !table.key.is_empty() => None,
                value => Some(value.with_context(|| name.clone())?),
            });
        }
        for ((name, _), value) in formulas.iter().zip(values) {
            match value {
                Some(value) => row.set_exact(name, value),
                None => row.retain(|column| column != name),
            }
        }
        Ok(Some(row))
    }
}

plugin_sdk::export_rows!(Compute);
plugin_sdk::quick_allocator!();

#[cfg(test)]
mod tests;
