//! A query's result: its values go into the sink's columns by position.

use crate::expression::{Reader, Scope, Term, quoted};
use crate::query::{Item, Query};
use crate::table::{Column, Table};
use crate::types::Type;
use crate::{Outcome, Remarks, refuse};

pub struct Output {
    pub table: String,
    pub columns: Vec<Selected>,
    pub key: Vec<String>,
}

pub struct Selected {
    pub name: String,
    pub term: Term,
    /// As the sink declares it.
    pub kind: Option<Type>,
}

impl Output {
    pub fn new(
        query: &Query,
        scope: &Scope,
        needs_key: bool,
        remarks: &mut Remarks,
    ) -> Outcome<Self> {
        let (values, first) = (values(query, scope)?, &query.inputs[0].table);
        let (table, columns, mut key) = match &query.sink {
            Some((sink, listed)) => {
                (sink, fill(sink, listed, values, query.line)?, sink.key.clone())
            }
            None => (first, values.into_iter().map(|(_, own)| own).collect(), Vec::new()),
        };
        if key.is_empty() {
            let place = |name: &String| {
                let is_it = |own: &&Selected| own.term.column == Some((0, name.clone()));
                columns.iter().find(is_it).map(|own| own.name.clone())
            };
            key = first.key.iter().map(place).collect::<Option<_>>().unwrap_or_default();
        }
        if key.is_empty() && needs_key {
            return refuse(
                table.line,
                format!("{} needs a PRIMARY KEY, to take updates and deletes", table.name),
            );
        }
        let output = Self { table: table.name.clone(), columns, key };
        needs_key.then(|| output.check_unique(first, query.line, remarks)).transpose()?;
        Ok(output)
    }

    /// Where two rows share a key, the delete of one would take the other out of the target.
    fn check_unique(&self, source: &Table, line: u64, remarks: &mut Remarks) -> Outcome<()> {
        let (sink, key) = (&self.table, self.key.join(", "));
        if source.key.is_empty() {
            remarks.note(
                line,
                format!("no two rows of {} may give {sink} the same {key}", source.name),
            );
        }
        let parts = || self.columns.iter().filter(|own| self.key.contains(&own.name));
        match source
            .key
            .iter()
            .find(|name| !parts().any(|own| own.term.sql.contains(&quoted(name))))
        {
            Some(missing) => refuse(
                line,
                format!(
                    "the key of {sink} ({key}) is not made from {missing}, so rows could share it and be lost. If \
                 its columns are unique in {}, declare those as the PRIMARY KEY there",
                    source.name
                ),
            ),
            None => Ok(()),
        }
    }
}

/// Each with its line, and with the name that Flink gives it.
fn values(query: &Query, scope: &Scope) -> Outcome<Vec<(u64, Selected)>> {
    let mut values: Vec<(u64, Selected)> = Vec::new();
    for (line, item) in &query.items {
        let terms: Vec<(Term, Option<String>)> = match item {
            Item::Value(expr, alias) => {
                vec![(Reader { scope, line: *line }.read(expr)?, alias.clone())]
            }
            Item::Star(alias) => {
                let only = alias.as_ref().map(|own| scope.input(own, *line)).transpose()?;
                let inputs = query
                    .inputs
                    .iter()
                    .enumerate()
                    .filter(|(index, _)| only.is_none_or(|own| own == *index));
                let columns = inputs
                    .flat_map(|(index, own)| own.table.columns.iter().map(move |own| (index, own)));
                columns
                    .map(|(index, own)| Ok((scope.term(index, own)?, None)))
                    .collect::<Outcome<_>>()?
            }
        };
        for (term, alias) in terms {
            let wanted = alias.or_else(|| term.column.clone().map(|(_, name)| name));
            let wanted = wanted.unwrap_or_else(|| format!("EXPR${}", values.len()));
            let mut names =
                [wanted.clone()].into_iter().chain((0..).map(|number| format!("{wanted}{number}")));
            let name = names.find(|name| values.iter().all(|(_, own)| own.name != *name));
            values.push((*line, Selected { name: name.unwrap_or_default(), term, kind: None }));
        }
    }
    Ok(values)
}

/// A column that is not `listed` gets NULL.
fn fill(
    sink: &Table,
    listed: &[String],
    values: Vec<(u64, Selected)>,
    line: u64,
) -> Outcome<Vec<Selected>> {
    let all: Vec<&Column> = sink.columns.iter().filter(|own| !own.is_virtual).collect();
    let listed = listed.iter().map(|name| sink.column(name, line)).collect::<Outcome<Vec<_>>>()?;
    let given = if listed.is_empty() { &all } else { &listed };
    if given.len() != values.len() {
        let (name, wanted, count) = (&sink.name, given.len(), values.len());
        return refuse(
            line,
            format!("the query gives {count} values for {wanted} columns of {name}"),
        );
    }
    let select = |column: &&Column| {
        let (name, kind) = (column.name.clone(), column.kind()?);
        let mut own =
            given.iter().zip(&values).filter(|(own, _)| own.name == name).map(|(_, own)| own);
        let value = own.next().filter(|(_, value)| value.term.kind != Type::Null);
        if own.next().is_some() {
            return refuse(line, format!("{name} is listed twice"));
        }
        let term = match value {
            None => Term::new(format!("CAST(NULL AS {kind})"), kind),
            Some((_, value)) if value.term.kind.goes_into(kind) => value.term.clone(),
            Some((line, value)) => {
                let (from, found) = (&value.name, value.term.kind);
                return refuse(
                    *line,
                    format!(
                        "{from} is {found}, and by its position goes into {name}, which is {kind}"
                    ),
                );
            }
        };
        Ok(Selected { name, term, kind: Some(kind) })
    };
    all.iter().map(select).collect()
}
