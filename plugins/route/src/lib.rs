//! Sends each row to the table of the first rule that it meets.

mod plan;

use plugin_sdk::{
    Context, Event, Level, Op, Output, Result, Setup, State, TableMap, TableName, Transform,
    anyhow, ensure, log,
};
use serde::Deserialize;
use sql_expr::Sql;

use crate::plan::Plan;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    rules: Vec<Rule>,
    default: Option<String>,
    #[serde(default)]
    copy: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    r#where: String,
    table: String,
}

struct Route {
    config: Config,
    /// One for each rule.
    conditions: Vec<Sql>,
    /// An error is why the table's rows cannot be taken yet.
    plans: TableMap<Result<Plan, String>>,
    /// The table whose rows each destination holds.
    owners: TableMap<TableName>,
    tables_complete: bool,
}

impl Transform for Route {
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self> {
        ensure!(
            !config.rules.is_empty(),
            "`rules` is empty; write [{{ where = \"…\", table = \"…\" }}]"
        );
        let mut tables = config.rules.iter().map(|rule| &rule.table).chain(&config.default);
        tables.try_for_each(|table| TableName::check_template(table))?;
        let parse =
            |rule: &Rule| Sql::parse(&rule.r#where).with_context(|| format!("`{}`", rule.r#where));
        let conditions = config.rules.iter().map(parse).collect::<Result<_>>()?;
        let (plans, owners) = Default::default();
        Ok(Self { config, conditions, plans, owners, tables_complete: setup.tables_complete() })
    }

    fn event(&mut self, event: Event, out: &mut Output, _: &mut State) -> Result<()> {
        if event.op == Op::Shape {
            return self.shape(&event, out);
        }
        let plan = self.plans.get(&event.schema, &event.table);
        let plan = plan.context("the table's shape did not come before its rows")?;
        let plan = plan.as_ref().map_err(|why| anyhow!("{why}"))?;
        if self.config.copy {
            out.emit(&event);
        }
        plan.send(event, out)
    }
}

impl Route {
    fn shape(&mut self, event: &Event, out: &mut Output) -> Result<()> {
        let name = event.table_name();
        let plan = match Plan::new(event.shape()?, &self.config, &self.conditions) {
            // An earlier plugin may add the column undeclared; a new shape then precedes the row.
            Err(error) if error.is::<plugin_sdk::NoSuchColumn>() && !self.tables_complete => {
                log(Level::Warn, &format!("{error:#} (unless an earlier plugin adds it)"));
                self.plans.insert(&name, Err(format!("{error:#}")));
                return Ok(());
            }
            plan => plan?,
        };
        let earlier_name =
            plan.input.renamed_from.as_ref().map(|old| TableName::new(&name.schema, old));
        for shape in self.config.copy.then_some(&plan.input).into_iter().chain(&plan.destinations) {
            let folded = TableName::new(&shape.name.schema, &shape.name.table.to_lowercase());
            let owner = self.owners.insert(&folded, name.clone());
            if let Some(other) =
                owner.filter(|own| *own != name && Some(own) != earlier_name.as_ref())
            {
                plugin_sdk::bail!(
                    "{other} and {name} would both go to {}. Give the transform one of them in \
                     `tables`, put {{table}} in the destination, or merge them with rename first",
                    shape.name
                );
            }
            out.emit(&Event::of_shape(shape)?);
        }
        self.plans.insert(&name, Ok(plan));
        Ok(())
    }
}

plugin_sdk::export!(Route);
plugin_sdk::quick_allocator!();

#[cfg(test)]
mod tests;
