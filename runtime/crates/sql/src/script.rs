//! A job's statements.

use std::rc::Rc;

use plugin_sdk::names::suggest;
use sqlparser::tokenizer::Token;

use crate::query::Query;
use crate::table::Table;
use crate::words::Words;
use crate::{Outcome, Remarks, named, refuse, words};

const ZONE: &str = "table.local-time-zone";
/// They change no row.
const NEEDLESS: [&str; 9] = [
    "ADD JAR",
    "DESC",
    "DESCRIBE",
    "EXPLAIN",
    "SHOW",
    "USE CATALOG",
    "USE MODULES",
    "CREATE DATABASE",
    "RESET",
];
/// Each with the value under which Flink gives the rows that `cdc-run` does.
const SETTINGS: [(&str, &str); 4] = [
    ("execution.runtime-mode", "streaming"),
    ("table.exec.legacy-cast-behaviour", "disabled"),
    ("table.exec.sink.not-null-enforcer", "error"),
    ("table.exec.sink.type-length-enforcer", "ignore"),
];

#[derive(Default)]
pub struct Script {
    pub queries: Vec<Query>,
    tables: Vec<Rc<Table>>,
    /// The session's at this point, as is `zone`.
    pub database: String,
    pub zone: Option<String>,
}

impl Script {
    pub fn parse(text: &str, remarks: &mut Remarks) -> Outcome<Self> {
        let mut script = Self { database: "default_database".into(), ..Self::default() };
        for mut words in words::statements(text, remarks)? {
            script.statement(&mut words, remarks)?;
        }
        if script.queries.is_empty() {
            return refuse(
                text.lines().count().max(1) as u64,
                "the job has no INSERT and no SELECT",
            );
        }
        Ok(script)
    }

    /// The one whose name comes next.
    pub fn table(&self, words: &mut Words) -> Outcome<Rc<Table>> {
        let (line, (database, name)) = (words.line(), words.table_name(&self.database)?);
        let there: Vec<_> =
            self.tables.iter().filter(|own| own.database.eq_ignore_ascii_case(&database)).collect();
        let hint = || suggest(&name, there.iter().map(|own| &own.name));
        let table = named(&name, &there, |own| &own.name).map(|own| Rc::clone(own));
        table.map_or_else(
            || refuse(line, format!("no table `{name}` has been created in {database}{}", hint())),
            Ok,
        )
    }

    fn statement(&mut self, words: &mut Words, remarks: &mut Remarks) -> Outcome<()> {
        let line = words.line();
        words.take("EXECUTE");
        _ = words.take("STATEMENT SET BEGIN")
            || words.take("BEGIN STATEMENT SET")
            || words.take("END");
        if words.take("CREATE TABLE") || words.take("CREATE TEMPORARY TABLE") {
            let may_exist = words.take("IF NOT EXISTS");
            let table = Table::parse(words, self, remarks)?;
            match self
                .tables
                .iter()
                .any(|own| (&own.database, &own.name) == (&table.database, &table.name))
            {
                true if may_exist => {
                    remarks.note(line, format!("{} exists, and stays as it was", table.name))
                }
                true => return refuse(line, format!("{} is created twice", table.name)),
                false => self.tables.push(table.into()),
            }
        } else if words.take("DROP TABLE") || words.take("DROP TEMPORARY TABLE") {
            words.take("IF EXISTS");
            let (database, name) = words.table_name(&self.database)?;
            self.tables.retain(|own| (&own.database, &own.name) != (&database, &name));
        } else if words.sees("INSERT") || words.sees("SELECT") {
            self.queries.push(Query::parse(words, self)?);
        } else if words.take("SET") {
            words.check_ends()?;
            self.set(words, remarks)?;
        } else if let Some(phrase) = NEEDLESS.iter().find(|phrase| words.sees(phrase)) {
            (*phrase != "EXPLAIN").then(|| words.check_ends()).transpose()?;
            self.zone.take_if(|_| words.take("RESET") && resets_zone(words));
            remarks.note(line, format!("{phrase} is needless here"));
            return Ok(());
        } else if words.take("USE") {
            self.database = words.table_name("")?.1;
        } else if !words.is_done() {
            let what = [0, 1].map(|ahead| words.shown(ahead).replace('`', "")).join(" ");
            return refuse(
                line,
                format!("a statement that begins with {what} cannot be carried over"),
            );
        }
        if words.is_done() { Ok(()) } else { words.unexpected("`;`") }
    }

    fn set(&mut self, words: &mut Words, remarks: &mut Remarks) -> Outcome<()> {
        let line = words.line();
        let (name, value) =
            (loose_text(words), words.take_sign(Token::Eq).then(|| loose_text(words)));
        let needed = SETTINGS.iter().find(|(own, _)| *own == name).map(|(_, value)| value);
        match (needed, value) {
            (Some(needed), Some(value)) if !value.eq_ignore_ascii_case(needed) => {
                return refuse(line, format!("'{name}' can only be '{needed}' here"));
            }
            (_, value @ Some(_)) if name == ZONE => self.zone = value,
            (_, None) if !name.is_empty() => {
                return refuse(line, "a setting is written SET 'name' = 'value'");
            }
            _ => remarks.note(line, format!("the setting '{name}' is needless here")),
        }
        Ok(())
    }
}

fn resets_zone(words: &mut Words) -> bool {
    ["", ZONE].contains(&&*loose_text(words))
}

/// Quoted, or bare as older clients take it.
fn loose_text(words: &mut Words) -> String {
    let mut text = String::new();
    while !words.is_done() && words.peek(0) != Token::Eq {
        text += &words.text().unwrap_or_else(|_| words.next().to_string());
    }
    text
}
