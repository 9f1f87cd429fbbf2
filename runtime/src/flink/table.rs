//! CREATE TABLE. What has no equal here is refused only where a query uses it.

use sqlparser::tokenizer::Token;

use super::options::Options;
use super::types::Type;
use super::words::Words;
use super::{Outcome, Remarks, named, refuse};

pub struct Table {
    pub name: String,
    pub line: u64,
    pub columns: Vec<Column>,
    pub key: Vec<String>,
    pub options: Options,
}

pub struct Column {
    pub name: String,
    line: u64,
    /// Or else what it is.
    kind: Result<Type, String>,
    /// An INSERT gives it no value.
    pub is_virtual: bool,
}

impl Column {
    pub fn kind(&self) -> Outcome<Type> {
        let name = &self.name;
        self.kind.clone().or_else(|what| {
            refuse(self.line, format!("{name} is {what}, which cannot be carried over"))
        })
    }
}

impl Table {
    /// From its name on.
    pub fn parse(words: &mut Words, remarks: &mut Remarks) -> Outcome<Self> {
        let (line, name) = (words.line(), words.table_name()?);
        let (columns, key, options) = Default::default();
        let mut table = Self { name, line, columns, key, options };
        if words.peek(0) == Token::LParen {
            words.list(|words| table.element(words, remarks))?;
        }
        if words.take("COMMENT") {
            words.text()?;
        }
        if words.take("WITH") {
            table.options = Options::parse(words, remarks)?;
        }
        if let Some(clause) =
            ["LIKE", "AS", "PARTITIONED", "DISTRIBUTED"].iter().find(|own| words.sees(own))
        {
            return refuse(
                words.line(),
                format!("CREATE TABLE … {clause} cannot be carried over; list the columns"),
            );
        }
        let spelt = table.key.iter().map(|name| Ok(table.column(name, line)?.name.clone()));
        table.key = spelt.collect::<Outcome<_>>()?;
        Ok(table)
    }

    /// `line` is where it is named.
    pub fn column(&self, name: &str, line: u64) -> Outcome<&Column> {
        named(name, &self.columns, |own| &own.name).map_or_else(
            || {
                let hint =
                    plugin_sdk::names::suggest(name, self.columns.iter().map(|own| &own.name));
                refuse(line, format!("{} has no column `{name}`{hint}", self.name))
            },
            Ok,
        )
    }

    fn element(&mut self, words: &mut Words, remarks: &mut Remarks) -> Outcome<()> {
        let line = words.line();
        if words.take("WATERMARK FOR") {
            remarks.note(line, "a WATERMARK is needless here");
            words.skip_item();
            return Ok(());
        }
        if words.take("CONSTRAINT") {
            words.name()?;
        }
        if words.take("PRIMARY KEY") {
            let key = words.list(Words::name)?;
            words.take("NOT ENFORCED");
            return self.set_key(key, line);
        }
        let name = words.name()?;
        if self.columns.iter().any(|own| own.name == name) {
            return refuse(line, format!("{} has two columns named {name}", self.name));
        }
        let mut column =
            Column { name, line, kind: Err("a computed column".into()), is_virtual: true };
        if words.take("AS") {
            words.skip_item();
        } else {
            let kind = Type::parse(words)?.map_err(|name| format!("of the type {name}"));
            (column.kind, column.is_virtual) = (kind, false);
            self.attributes(&mut column, words)?;
        }
        self.columns.push(column);
        Ok(())
    }

    fn attributes(&mut self, column: &mut Column, words: &mut Words) -> Outcome<()> {
        loop {
            if words.take("PRIMARY KEY") {
                self.set_key(vec![column.name.clone()], column.line)?;
            } else if words.take("METADATA") {
                column.kind = Err("a METADATA column (enrich has `from_source` for those)".into());
            } else if words.take("VIRTUAL") {
                column.is_virtual = true;
            } else if words.take("COMMENT") || words.take("FROM") {
                words.text()?;
            } else if words.take("CONSTRAINT") {
                words.name()?;
            } else if !["NOT NULL", "NULL", "NOT ENFORCED"].iter().any(|own| words.take(own)) {
                return Ok(());
            }
        }
    }

    fn set_key(&mut self, key: Vec<String>, line: u64) -> Outcome<()> {
        if !self.key.is_empty() {
            return refuse(line, format!("{} has two primary keys", self.name));
        }
        self.key = key;
        Ok(())
    }
}
