//! Parses a job's statements in order, keeping track of its tables and session settings.

use std::rc::Rc;

use plugin_sdk::names::suggest;
use sqlparser::tokenizer::Token;

use crate::query::Query;
use crate::table::TableDefinition;
use crate::tokens::TokenStream;
use crate::{Notes, SqlResult, fail_at, find_by_name, tokens};

const TIME_ZONE_SETTING: &str = "table.local-time-zone";
/// Statements that do not affect any row.
const IGNORED_STATEMENTS: [&str; 9] = [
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
/// Settings that affect rows, each with the value under which Flink gives the same rows as
/// `cdc-run`.
const REQUIRED_SETTINGS: [(&str, &str); 4] = [
    ("execution.runtime-mode", "streaming"),
    ("table.exec.legacy-cast-behaviour", "disabled"),
    ("table.exec.sink.not-null-enforcer", "error"),
    ("table.exec.sink.type-length-enforcer", "ignore"),
];

#[derive(Default)]
pub struct Script {
    pub queries: Vec<Query>,
    tables: Vec<Rc<TableDefinition>>,
    /// The session's current database.
    pub database: String,
    /// The session's current time zone.
    pub zone: Option<String>,
}

impl Script {
    pub fn parse(text: &str, notes: &mut Notes) -> SqlResult<Self> {
        let mut script = Self { database: "default_database".into(), ..Self::default() };
        for mut tokens in tokens::statements(text, notes)? {
            script.statement(&mut tokens, notes)?;
        }
        if script.queries.is_empty() {
            return fail_at(
                text.lines().count().max(1) as u64,
                "the job has no INSERT and no SELECT",
            );
        }
        Ok(script)
    }

    /// Reads a table's name, and looks the table up.
    pub fn table(&self, tokens: &mut TokenStream) -> SqlResult<Rc<TableDefinition>> {
        let (line, (database, name)) = (tokens.line(), tokens.table_name(&self.database)?);
        let candidates: Vec<_> = self
            .tables
            .iter()
            .filter(|table| table.database.eq_ignore_ascii_case(&database))
            .collect();
        let hint = || suggest(&name, candidates.iter().map(|table| &table.name));
        let table =
            find_by_name(&name, &candidates, |table| &table.name).map(|table| Rc::clone(table));
        table.map_or_else(
            || fail_at(line, format!("no table `{name}` has been created in {database}{}", hint())),
            Ok,
        )
    }

    fn statement(&mut self, tokens: &mut TokenStream, notes: &mut Notes) -> SqlResult<()> {
        let line = tokens.line();
        tokens.consume("EXECUTE");
        _ = tokens.consume("STATEMENT SET BEGIN")
            || tokens.consume("BEGIN STATEMENT SET")
            || tokens.consume("END");
        if tokens.consume("CREATE TABLE") || tokens.consume("CREATE TEMPORARY TABLE") {
            let may_exist = tokens.consume("IF NOT EXISTS");
            let table = TableDefinition::parse(tokens, self, notes)?;
            match self.tables.iter().any(|existing| {
                (&existing.database, &existing.name) == (&table.database, &table.name)
            }) {
                true if may_exist => {
                    notes.add(line, format!("{} exists, and stays as it was", table.name))
                }
                true => return fail_at(line, format!("{} is created twice", table.name)),
                false => self.tables.push(table.into()),
            }
        } else if tokens.consume("DROP TABLE") || tokens.consume("DROP TEMPORARY TABLE") {
            tokens.consume("IF EXISTS");
            let (database, name) = tokens.table_name(&self.database)?;
            self.tables.retain(|table| (&table.database, &table.name) != (&database, &name));
        } else if tokens.is_next("INSERT") || tokens.is_next("SELECT") {
            self.queries.push(Query::parse(tokens, self)?);
        } else if tokens.consume("SET") {
            tokens.check_no_missing_semicolon()?;
            self.set(tokens, notes)?;
        } else if let Some(phrase) = IGNORED_STATEMENTS.iter().find(|phrase| tokens.is_next(phrase))
        {
            (*phrase != "EXPLAIN").then(|| tokens.check_no_missing_semicolon()).transpose()?;
            self.zone.take_if(|_| tokens.consume("RESET") && resets_zone(tokens));
            notes.add(line, format!("{phrase} is needless here"));
            return Ok(());
        } else if tokens.consume("USE") {
            self.database = tokens.table_name("")?.1;
        } else if !tokens.is_at_end() {
            let what = [0, 1].map(|ahead| tokens.describe_token(ahead).replace('`', "")).join(" ");
            return fail_at(
                line,
                format!("a statement that begins with {what} cannot be carried over"),
            );
        }
        if tokens.is_at_end() { Ok(()) } else { tokens.unexpected("`;`") }
    }

    fn set(&mut self, tokens: &mut TokenStream, notes: &mut Notes) -> SqlResult<()> {
        let line = tokens.line();
        let (name, value) =
            (setting_text(tokens), tokens.consume_symbol(Token::Eq).then(|| setting_text(tokens)));
        let required =
            REQUIRED_SETTINGS.iter().find(|(key, _)| *key == name).map(|(_, value)| value);
        match (required, value) {
            (Some(required), Some(value)) if !value.eq_ignore_ascii_case(required) => {
                return fail_at(line, format!("'{name}' can only be '{required}' here"));
            }
            (_, value @ Some(_)) if name == TIME_ZONE_SETTING => self.zone = value,
            (_, None) if !name.is_empty() => {
                return fail_at(line, "a setting is written SET 'name' = 'value'");
            }
            _ => notes.add(line, format!("the setting '{name}' is needless here")),
        }
        Ok(())
    }
}

fn resets_zone(tokens: &mut TokenStream) -> bool {
    ["", TIME_ZONE_SETTING].contains(&&*setting_text(tokens))
}

/// Reads a setting's name or value, which is quoted or, as older clients allow, bare.
fn setting_text(tokens: &mut TokenStream) -> String {
    let mut text = String::new();
    while !tokens.is_at_end() && tokens.peek(0) != Token::Eq {
        text += &tokens.text().unwrap_or_else(|_| tokens.next().to_string());
    }
    text
}
