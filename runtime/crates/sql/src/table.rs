//! CREATE TABLE. What has no equal here is refused only where a query uses it.

use sqlparser::tokenizer::Token;

use crate::options::Options;
use crate::script::Script;
use crate::types::Type;
use crate::words::Words;
use crate::{Outcome, Remarks, named, refuse};

pub struct Table {
    pub database: String,
    pub name: String,
    pub line: u64,
    pub columns: Vec<Column>,
    pub key: Vec<String>,
    pub options: Options,
}

#[derive(Clone)]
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
    pub fn parse(words: &mut Words, script: &Script, remarks: &mut Remarks) -> Outcome<Self> {
        let (line, (database, name)) = (words.line(), words.table_name(&script.database)?);
        let (columns, key, options) = Default::default();
        let mut table = Self { database, name, line, columns, key, options };
        if words.peek(0) == Token::LParen {
            words.list(|words| table.element(words, remarks))?;
        }
        if words.take("COMMENT") {
            words.text()?;
        }
        if words.take("WITH") {
            table.options = Options::parse(words, remarks)?;
        }
        if words.take("LIKE") {
            table.inherit(&*script.table(words)?, words)?;
        }
        if let Some(clause) =
            ["AS", "PARTITIONED", "DISTRIBUTED"].iter().find(|own| words.sees(own))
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

    /// From LIKE's options on. The table's own options win.
    fn inherit(&mut self, other: &Self, words: &mut Words) -> Outcome<()> {
        let mut parts = ["CONSTRAINTS", "GENERATED", "OPTIONS"].map(|own| (own, true));
        let has_options = words.take_sign(Token::LParen);
        while has_options && !words.take_sign(Token::RParen) {
            let includes = words.take("INCLUDING") || words.take("OVERWRITING");
            (!includes).then(|| words.expect("EXCLUDING")).transpose()?;
            let part = words.name()?.to_uppercase();
            parts
                .iter_mut()
                .filter(|own| part == "ALL" || own.0 == part)
                .for_each(|own| own.1 = includes);
        }
        let [has_key, has_generated, has_options] = parts.map(|own| own.1);
        let inherited = other.columns.iter().filter(|own| has_generated || !own.is_virtual);
        self.columns.splice(..0, inherited.cloned());
        if has_options {
            self.options.inherit(&other.options);
        }
        if has_key && self.key.is_empty() {
            self.key.clone_from(&other.key);
        }
        Ok(())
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
