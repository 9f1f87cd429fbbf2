//! Routes one table's events, by the rules as they apply to its shape.

use plugin_sdk::names::same_but_for_case;
use plugin_sdk::{Context, Event, Op, Output, Result, Row, Shape, TableName, bail, ensure};
use sql_expr::{Condition, Sql};

use crate::Config;

pub struct TableRouter {
    pub input: Shape,
    /// The distinct destinations, without the original table that `copy` keeps.
    pub destinations: Vec<Shape>,
    /// Each rule's condition, and the index of its table in `destinations`.
    rules: Vec<(Condition, usize)>,
    default: Option<usize>,
}

impl TableRouter {
    pub fn new(input: Shape, config: &Config, conditions: &[Sql]) -> Result<Self> {
        let mut router = Self { input, destinations: Vec::new(), rules: Vec::new(), default: None };
        for (rule, sql) in config.rules.iter().zip(conditions) {
            let condition =
                sql.condition(&router.input).with_context(|| format!("`{}`", rule.r#where))?;
            let destination = router.find_or_add_destination(&rule.table, config.copy)?;
            router.rules.push((condition, destination));
        }
        // A row that meets no rule is never dropped: with no `default`, it stays in its table.
        let default = config.default.as_deref().or((!config.copy).then_some("{table}"));
        router.default =
            default.map(|table| router.find_or_add_destination(table, config.copy)).transpose()?;
        Ok(router)
    }

    fn find_or_add_destination(&mut self, template: &str, copy: bool) -> Result<usize> {
        let (name, mut shape) = (&self.input.name, self.input.clone());
        let table = name.fill(template);
        if same_but_for_case(&table, &name.table) {
            ensure!(!copy, "`{template}` is {name} itself, which `copy` keeps whole");
        } else {
            let old = shape
                .renamed_from
                .take()
                .map(|old| TableName::new(&name.schema, &old).fill(template));
            (shape.renamed_from, shape.name.table) = (old.filter(|old| *old != table), table);
        }
        let known = self
            .destinations
            .iter()
            .position(|destination| same_but_for_case(&destination.name.table, &shape.name.table));
        Ok(known.unwrap_or_else(|| {
            self.destinations.push(shape);
            self.destinations.len() - 1
        }))
    }

    fn choose(&self, row: &Row) -> Result<Option<usize>> {
        for (condition, destination) in &self.rules {
            if condition.matches(row)? {
                return Ok(Some(*destination));
            }
        }
        Ok(self.default)
    }

    pub fn route(&self, mut event: Event, out: &mut Output) -> Result<()> {
        if event.op == Op::Truncate {
            for shape in &self.destinations {
                event.move_to(shape);
                out.emit(&event);
            }
            return Ok(());
        }
        let choose = |image: &Option<Row>| image.as_ref().map_or(Ok(None), |row| self.choose(row));
        let to = choose(&event.after)?;
        let from = match choose(&event.before) {
            // Where the condition fails on the old row, that row's destination counts as unknown: a
            // LOB's old value is never logged, and an update that repairs a bad value must pass.
            Err(_) if !self.input.key.is_empty() => {
                return self.route_from_unknown_destination(event, to, out);
            }
            Ok(_) if event.op == Op::Update && event.before.is_none() => {
                return self.route_from_unknown_destination(event, to, out);
            }
            from => from?,
        };
        if let (Some(after), Some(to), Op::Update) = (&event.after, to, event.op)
            && from != Some(to)
            && let Some(column) = self.input.first_absent(after)
        {
            bail!(
                "the update moves the row to {}, but does not carry column {}. Have the source log \
                 whole rows, or drop the column with rename before this transform",
                self.destinations[to].name,
                column.name
            );
        }
        if from == to {
            self.emit(&event, to, [event.before.clone(), event.after.clone()], out);
        } else {
            self.emit(&event, from, [event.before.clone(), None], out);
            self.emit(&event, to, [None, event.after.clone()], out);
        }
        Ok(())
    }

    /// The row's old destination is not known, so it is deleted from all but its new one.
    fn route_from_unknown_destination(
        &self,
        mut event: Event,
        to: Option<usize>,
        out: &mut Output,
    ) -> Result<()> {
        ensure!(!self.input.key.is_empty(), "the update has no old image, and the table no key");
        event.set_presumed();
        let before = event.before.clone().or_else(|| event.after.clone());
        for other in (0..self.destinations.len()).filter(|index| Some(*index) != to) {
            self.emit(&event, Some(other), [before.clone(), None], out);
        }
        self.emit(&event, to, [before, event.after.clone()], out);
        Ok(())
    }

    fn emit(
        &self,
        cause: &Event,
        to: Option<usize>,
        [before, after]: [Option<Row>; 2],
        out: &mut Output,
    ) {
        let event = to.and_then(|to| cause.derive(&self.destinations[to], before, after));
        event.iter().for_each(|event| out.emit(event));
    }
}
