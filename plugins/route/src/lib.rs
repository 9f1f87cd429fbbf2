//! Sends each row to the table of the first rule that it meets.

mod router;

use plugin_sdk::{
    Context, Event, Level, Op, Output, Result, Setup, State, TableMap, TableName, Traits,
    Transform, anyhow, ensure, log,
};
use serde::Deserialize;
use sql_expr::Sql;

use crate::router::TableRouter;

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
    /// Each table's router, or the reason why its rows cannot be routed yet.
    routers: TableMap<Result<TableRouter, String>>,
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
        let (routers, owners) = Default::default();
        Ok(Self { config, conditions, routers, owners, tables_complete: setup.tables_complete() })
    }

    fn traits(&self) -> Traits {
        Traits::default().allows_shards()
    }

    fn event(&mut self, event: Event, out: &mut Output, _: &mut State) -> Result<()> {
        if event.op == Op::Shape {
            return self.shape(&event, out);
        }
        let router = self.routers.get(&event.schema, &event.table);
        let router = router.context("the table's shape did not come before its rows")?;
        let router = router.as_ref().map_err(|reason| anyhow!("{reason}"))?;
        if self.config.copy {
            out.emit(&event);
        }
        router.route(event, out)
    }
}

impl Route {
    fn shape(&mut self, event: &Event, out: &mut Output) -> Result<()> {
        let name = event.table_name();
        let router = match TableRouter::new(event.shape()?, &self.config, &self.conditions) {
            // An earlier plugin may add the column undeclared; a new shape then precedes the row.
            Err(error) if error.is::<plugin_sdk::NoSuchColumn>() && !self.tables_complete => {
                log(Level::Warn, &format!("{error:#} (unless an earlier plugin adds it)"));
                self.routers.insert(&name, Err(format!("{error:#}")));
                return Ok(());
            }
            router => router?,
        };
        let earlier_name =
            router.input.renamed_from.as_ref().map(|old| TableName::new(&name.schema, old));
        for shape in
            self.config.copy.then_some(&router.input).into_iter().chain(&router.destinations)
        {
            let lowercase = TableName::new(&shape.name.schema, &shape.name.table.to_lowercase());
            let owner = self.owners.insert(&lowercase, name.clone());
            if let Some(other) =
                owner.filter(|owner| *owner != name && Some(owner) != earlier_name.as_ref())
            {
                plugin_sdk::bail!(
                    "{other} and {name} would both go to {}. Give the transform one of them in \
                     `tables`, put {{table}} in the destination, or merge them with rename first",
                    shape.name
                );
            }
            out.emit(&Event::of_shape(shape)?);
        }
        self.routers.insert(&name, Ok(router));
        Ok(())
    }
}

plugin_sdk::export!(Route);
plugin_sdk::quick_allocator!();

#[cfg(test)]
mod tests;
