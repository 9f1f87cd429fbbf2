//! One query's transforms.

use plugin_sdk::names::same_but_for_case;

use crate::connector::{pattern_part, zone_setting};
use crate::draft::{Draft, Keys, list, pairs, setting, text};
use crate::expression::{Reader, Scope, quoted};
use crate::join::Pair;
use crate::output::Output;
use crate::query::{Input, Query};
use crate::source::Source;
use crate::types::Type;
use crate::{Outcome, Remarks, join};

pub struct Steps<'q> {
    /// Also the schema of its result.
    pub name: String,
    query: &'q Query,
    scope: Scope<'q>,
    /// For each table, the columns that are needed.
    declared: Vec<Vec<(&'q str, Type)>>,
    /// For each table, what it is joined on.
    joins: Vec<Vec<Pair>>,
    condition: Option<(u64, String)>,
    output: Output,
}

impl<'q> Steps<'q> {
    pub fn new(
        query: &'q Query,
        number: usize,
        needs_key: bool,
        remarks: &mut Remarks,
    ) -> Outcome<Self> {
        let scope = Scope { inputs: &query.inputs, used: Default::default() };
        let output = Output::new(query, &scope, needs_key, remarks)?;
        let joins = (0..query.inputs.len()).map(|index| join::pairs(index, &scope));
        let joins = joins.collect::<Outcome<_>>()?;
        let read =
            |(line, own): &(u64, _)| Ok((*line, Reader { scope: &scope, line: *line }.sql(own)?));
        let condition = query.condition.as_ref().map(read).transpose()?;
        let declare = |(index, Input { table, .. }): (usize, &'q Input)| {
            let used = scope.used.borrow();
            let is_used =
                |name: &String| used.contains(&(index, name.clone())) || table.key.contains(name);
            let mut needed: Vec<_> =
                table.columns.iter().filter(|own| is_used(&own.name)).collect();
            needed.extend(table.columns.first().filter(|_| needed.is_empty()));
            needed.into_iter().map(|own| Ok((&*own.name, own.kind()?))).collect()
        };
        let declared = query.inputs.iter().enumerate().map(declare).collect::<Outcome<_>>()?;
        Ok(Self {
            name: format!("query_{number}"),
            query,
            scope,
            declared,
            joins,
            condition,
            output,
        })
    }

    /// The pattern of the table that goes to the sink.
    pub fn result(&self) -> String {
        format!("{}.*", self.name)
    }

    /// `sources` are those of its own tables, and then those of all later queries.
    pub fn write(&self, sources: &[Source], draft: &mut Draft) {
        for (index, Input { table, alias, .. }) in self.query.inputs.iter().enumerate() {
            let Source { pattern, zone, .. } = &sources[index];
            let mut keys =
                transform("select", &format!("{} {alias}", self.name), [setting(pattern)]);
            keys.set("config.schema", text(&self.own_schema()))
                .set("config.table", text(&self.own_table(index)));
            if sources[index + 1..].iter().any(|own| same_but_for_case(&own.pattern, pattern)) {
                keys.set("config.copy", true);
            }
            let columns =
                self.declared[index].iter().map(|(name, kind)| (*name, None, Some(*kind)));
            select(&mut keys, columns, Some(&*table.key).filter(|own| !own.is_empty()), zone);
            draft.add(table.line, "[[transform]]", &keys);
        }
        (1..self.query.inputs.len()).for_each(|index| self.write_join(index, draft));
        if let Some(Input { line, .. }) = self.query.inputs.get(1) {
            // Else --print would show their rows.
            let joined = (1..self.query.inputs.len()).map(|own| self.pattern(own));
            let mut keys = transform("filter", &format!("{} drop joined", self.name), joined);
            draft.add(*line, "[[transform]]", keys.set("config.where", text("FALSE")));
        }
        if let Some((line, condition)) = &self.condition {
            let mut keys = transform("filter", &format!("{} where", self.name), [self.pattern(0)]);
            draft.add(*line, "[[transform]]", keys.set("config.where", text(condition)));
        }
        let Output { table, columns, key } = &self.output;
        let mut keys = transform("select", &self.name, [self.pattern(0)]);
        keys.set("config.schema", text(&self.name))
            .set("config.table", text(&table.replace(['{', '}'], "_")));
        let columns = columns.iter().map(|own| {
            let from = Some(&*own.term.sql).filter(|sql| **sql != quoted(&own.name));
            (
                &*own.name,
                from,
                own.kind.filter(|kind| own.term.column.is_none() || *kind != own.term.kind),
            )
        });
        select(&mut keys, columns, Some(key), &self.query.zone);
        draft.add(self.query.line, "[[transform]]", &keys);
    }

    fn write_join(&self, index: usize, draft: &mut Draft) {
        let Input { line, alias, join, .. } = &self.query.inputs[index];
        let mut keys = transform(
            "enrich",
            &format!("{} join {alias}", self.name),
            [0, index].map(|own| self.pattern(own)),
        );
        let on = self.joins[index].iter().map(|Pair { earlier, own }| (&**earlier, &**own));
        let copied: Vec<_> = self.declared[index]
            .iter()
            .map(|(name, _)| (self.scope.joined_name(index, name), *name))
            .collect();
        keys.set("config.table", self.pattern(0))
            .set("config.with", self.pattern(index))
            .set(
                "config.join",
                text(if join.as_ref().is_some_and(|own| own.is_left) { "left" } else { "inner" }),
            )
            .set("config.on", pairs(on))
            .set("config.columns", pairs(copied.iter().map(|(new, old)| (&**new, *old))));
        draft.add(*line, "[[transform]]", &keys);
    }

    fn own_schema(&self) -> String {
        format!("{}_from", self.name)
    }

    fn own_table(&self, input: usize) -> String {
        self.query.inputs[input].alias.replace(['{', '}', '"'], "_")
    }

    /// As TOML.
    fn pattern(&self, input: usize) -> String {
        text(&format!("{}.{}", self.own_schema(), pattern_part(&self.own_table(input))))
    }
}

fn transform(plugin: &str, name: &str, tables: impl IntoIterator<Item = String>) -> Keys {
    let mut keys = Keys::default();
    keys.set("plugin", text(plugin)).set("name", text(name)).set("tables", list(tables));
    keys
}

/// Each column has a name, and may have an expression and a type.
fn select<'c>(
    keys: &mut Keys,
    columns: impl Iterator<Item = (&'c str, Option<&'c str>, Option<Type>)>,
    key: Option<&[String]>,
    zone: &Option<String>,
) {
    key.iter().for_each(|key| _ = keys.set("config.key", list(key.iter().map(|own| text(own)))));
    zone.iter().for_each(|zone| _ = keys.set("config.timezone", zone_setting(zone)));
    let line = |(name, from, kind): (&str, Option<&str>, Option<Type>)| {
        let kind = kind.map(|own| own.to_string());
        let given = [("name", Some(name)), ("from", from), ("type", kind.as_deref())];
        format!("    {},\n", pairs(given.into_iter().filter_map(|(key, own)| Some((key, own?)))))
    };
    keys.set("config.columns", format!("[\n{}]", columns.map(line).collect::<String>()));
}
