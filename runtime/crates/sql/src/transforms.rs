//! Writes the transforms of one query. State folders store their names, so those must not change.

use plugin_sdk::names::same_but_for_case;

use crate::builder::{
    PipelineBuilder, TomlSection, toml_array, toml_literal, toml_string, toml_table,
};
use crate::connector::{pattern_part, toml_time_zone};
use crate::expression::{ExprTranslator, QueryScope, quoted};
use crate::join::JoinColumns;
use crate::projection::Projection;
use crate::query::{Query, QueryInput};
use crate::source::SourceTable;
use crate::types::SqlType;
use crate::{Notes, SqlResult, join};

pub struct QueryTransforms<'q> {
    /// The prefix of the transforms' names, and the schema of the query's result.
    pub name: String,
    query: &'q Query,
    scope: QueryScope<'q>,
    /// For each input, the columns that the query needs, with their declared types.
    declared: Vec<Vec<(&'q str, SqlType)>>,
    /// For each input, the columns that it is joined on.
    joins: Vec<Vec<JoinColumns>>,
    condition: Option<(u64, String)>,
    output: Projection,
}

impl<'q> QueryTransforms<'q> {
    pub fn new(
        query: &'q Query,
        number: usize,
        needs_key: bool,
        notes: &mut Notes,
    ) -> SqlResult<Self> {
        let scope = QueryScope { inputs: &query.inputs, used: Default::default() };
        let output = Projection::new(query, &scope, needs_key, notes)?;
        let joins = (0..query.inputs.len()).map(|index| join::join_columns(index, &scope));
        let joins = joins.collect::<SqlResult<_>>()?;
        let translate = |(line, expr): &(u64, _)| {
            Ok((*line, ExprTranslator { scope: &scope, line: *line }.sql(expr)?))
        };
        let condition = query.condition.as_ref().map(translate).transpose()?;
        let needed_columns = |(index, QueryInput { table, .. }): (usize, &'q QueryInput)| {
            let used = scope.used.borrow();
            let is_used =
                |name: &String| used.contains(&(index, name.clone())) || table.key.contains(name);
            let mut needed: Vec<_> =
                table.columns.iter().filter(|column| is_used(&column.name)).collect();
            needed.extend(table.columns.first().filter(|_| needed.is_empty()));
            needed.into_iter().map(|column| Ok((&*column.name, column.kind()?))).collect()
        };
        let declared =
            query.inputs.iter().enumerate().map(needed_columns).collect::<SqlResult<_>>()?;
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
    pub fn result_pattern(&self) -> String {
        format!("{}.*", self.name)
    }

    /// `sources` has this query's inputs first, followed by those of all later queries.
    pub fn write(&self, sources: &[SourceTable], builder: &mut PipelineBuilder) {
        for (index, QueryInput { table, alias, .. }) in self.query.inputs.iter().enumerate() {
            let SourceTable { pattern, zone, .. } = &sources[index];
            let mut section =
                transform("select", &format!("{} {alias}", self.name), [toml_string(pattern)]);
            section
                .set("config.schema", toml_literal(&self.input_schema()))
                .set("config.table", toml_literal(&self.input_table(index)));
            if sources[index + 1..].iter().any(|later| same_but_for_case(&later.pattern, pattern)) {
                section.set("config.copy", true);
            }
            let columns =
                self.declared[index].iter().map(|(name, kind)| (*name, None, Some(*kind)));
            select(&mut section, columns, Some(&*table.key).filter(|key| !key.is_empty()), zone);
            builder.add_transform(table.line, &section);
        }
        (1..self.query.inputs.len()).for_each(|index| self.write_join(index, builder));
        if let Some(QueryInput { line, .. }) = self.query.inputs.get(1) {
            // Drop the joined tables' rows, which `--print` would otherwise show.
            let joined = (1..self.query.inputs.len()).map(|input| self.pattern(input));
            let mut section = transform("filter", &format!("{} drop joined", self.name), joined);
            builder.add_transform(*line, section.set("config.where", toml_literal("FALSE")));
        }
        if let Some((line, condition)) = &self.condition {
            let mut section =
                transform("filter", &format!("{} where", self.name), [self.pattern(0)]);
            builder.add_transform(*line, section.set("config.where", toml_literal(condition)));
        }
        let Projection { table, columns, key } = &self.output;
        let mut section = transform("select", &self.name, [self.pattern(0)]);
        section
            .set("config.schema", toml_literal(&self.name))
            .set("config.table", toml_literal(&table.replace(['{', '}'], "_")));
        let columns = columns.iter().map(|column| {
            let from = Some(&*column.term.sql).filter(|sql| **sql != quoted(&column.name));
            let needs_cast = |kind: &_| column.term.column.is_none() || *kind != column.term.kind;
            (&*column.name, from, column.kind.filter(needs_cast))
        });
        select(&mut section, columns, Some(key), &self.query.zone);
        builder.add_transform(self.query.line, &section);
    }

    fn write_join(&self, index: usize, builder: &mut PipelineBuilder) {
        let QueryInput { line, alias, join, .. } = &self.query.inputs[index];
        let mut section = transform(
            "enrich",
            &format!("{} join {alias}", self.name),
            [0, index].map(|input| self.pattern(input)),
        );
        let on = self.joins[index].iter().map(|pair| (&*pair.left, &*pair.right));
        let copied: Vec<_> = self.declared[index]
            .iter()
            .map(|(name, _)| (self.scope.joined_name(index, name), *name))
            .collect();
        let is_left = join.as_ref().is_some_and(|join| join.is_left);
        section
            .set("config.table", self.pattern(0))
            .set("config.with", self.pattern(index))
            .set("config.join", toml_literal(if is_left { "left" } else { "inner" }))
            .set("config.on", toml_table(on))
            .set("config.columns", toml_table(copied.iter().map(|(new, old)| (&**new, *old))));
        builder.add_transform(*line, &section);
    }

    fn input_schema(&self) -> String {
        format!("{}_from", self.name)
    }

    fn input_table(&self, input: usize) -> String {
        self.query.inputs[input].alias.replace(['{', '}', '"'], "_")
    }

    /// The pattern of an input's table, as TOML.
    fn pattern(&self, input: usize) -> String {
        toml_literal(&format!("{}.{}", self.input_schema(), pattern_part(&self.input_table(input))))
    }
}

fn transform(plugin: &str, name: &str, tables: impl IntoIterator<Item = String>) -> TomlSection {
    let mut section = TomlSection::default();
    section
        .set("plugin", toml_literal(plugin))
        .set("name", toml_literal(name))
        .set("tables", toml_array(tables));
    section
}

/// Writes the settings of a `select` transform. Each column has a name, and may have an expression
/// and a type.
fn select<'c>(
    section: &mut TomlSection,
    columns: impl Iterator<Item = (&'c str, Option<&'c str>, Option<SqlType>)>,
    key: Option<&[String]>,
    zone: &Option<String>,
) {
    let key = key.map(|key| toml_array(key.iter().map(|name| toml_literal(name))));
    section.set_if_some("config.key", key);
    section.set_if_some("config.timezone", zone.as_deref().map(toml_time_zone));
    let line = |(name, from, kind): (&str, Option<&str>, Option<SqlType>)| {
        let kind = kind.map(|kind| kind.to_string());
        let given = [("name", Some(name)), ("from", from), ("type", kind.as_deref())];
        let given = given.into_iter().filter_map(|(key, value)| Some((key, value?)));
        format!("    {},\n", toml_table(given))
    };
    section.set("config.columns", format!("[\n{}]", columns.map(line).collect::<String>()));
}
