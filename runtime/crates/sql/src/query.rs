//! INSERT and SELECT.

use std::rc::Rc;

use sqlparser::ast::Expr;
use sqlparser::tokenizer::Token;

use crate::script::Script;
use crate::table::Table;
use crate::words::Words;
use crate::{Outcome, refuse};

/// What may follow a table or a column, and so is no alias.
const CLAUSES: [&str; 6] = ["FROM", "WHERE", "ON", "LEFT", "INNER", "JOIN"];
const UNSUPPORTED: [&str; 20] = [
    "CROSS JOIN",
    "DISTINCT",
    "EXCEPT",
    "FETCH",
    "FOR SYSTEM_TIME",
    "FULL",
    "GROUP BY",
    "HAVING",
    "INTERSECT",
    "LATERAL",
    "LIMIT",
    "MATCH_RECOGNIZE",
    "NATURAL",
    "ORDER BY",
    "OVERWRITE",
    "PARTITION",
    "RIGHT JOIN",
    "RIGHT OUTER",
    "UNION",
    "USING",
];

pub struct Query {
    pub line: u64,
    /// With the columns that it lists. None for a query that prints.
    pub sink: Option<(Rc<Table>, Vec<String>)>,
    pub items: Vec<(u64, Item)>,
    /// The first has no `join`.
    pub inputs: Vec<Input>,
    pub condition: Option<(u64, Expr)>,
    pub zone: Option<String>,
}

pub enum Item {
    /// The columns of one table, or of all.
    Star(Option<String>),
    Value(Box<Expr>, Option<String>),
}

pub struct Input {
    pub line: u64,
    pub table: Rc<Table>,
    pub alias: String,
    pub join: Option<Join>,
}

pub struct Join {
    pub is_left: bool,
    pub on: Expr,
}

impl Query {
    pub fn parse(words: &mut Words, script: &Script) -> Outcome<Self> {
        let (line, mut sink) = (words.line(), None);
        if words.take("INSERT") {
            check_supported(words)?;
            words.expect("INTO")?;
            let table = table(words, script)?;
            let has_list = words.peek(0) == Token::LParen
                && !words.peek(1).to_string().eq_ignore_ascii_case("SELECT");
            sink = Some((table, if has_list { words.list(Words::name)? } else { Vec::new() }));
        }
        check_supported(words)?;
        let is_bracketed = words.take_sign(Token::LParen);
        words.expect("SELECT")?;
        words.take("ALL");
        check_supported(words)?;
        let mut items = vec![(words.line(), item(words)?)];
        while words.take_sign(Token::Comma) {
            items.push((words.line(), item(words)?));
        }
        words.expect("FROM")?;
        let mut inputs = vec![input(words, script)?];
        loop {
            let is_left = words.take("LEFT JOIN") || words.take("LEFT OUTER JOIN");
            if !(is_left || words.take("INNER JOIN") || words.take("JOIN")) {
                break;
            }
            let joined = input(words, script)?;
            if inputs.iter().any(|own| own.alias.eq_ignore_ascii_case(&joined.alias)) {
                return refuse(
                    joined.line,
                    format!("two tables are called {}; give one an alias", joined.alias),
                );
            }
            words.expect("ON")?;
            inputs.push(Input { join: Some(Join { is_left, on: words.expression()? }), ..joined });
            check_supported(words)?;
        }
        if words.peek(0) == Token::Comma {
            return refuse(
                words.line(),
                "a join with a comma cannot be carried over; write JOIN … ON",
            );
        }
        let condition =
            words.take("WHERE").then(|| Ok((words.line(), words.expression()?))).transpose()?;
        check_supported(words)?;
        is_bracketed
            .then(|| words.expect_sign(Token::RParen).and_then(|()| check_supported(words)))
            .transpose()?;
        Ok(Self { line, sink, items, inputs, condition, zone: script.zone.clone() })
    }
}

fn check_supported(words: &Words) -> Outcome<()> {
    match UNSUPPORTED.iter().find(|own| words.sees(own)) {
        Some(clause) => refuse(words.line(), format!("{clause} cannot be carried over")),
        None => Ok(()),
    }
}

fn table(words: &mut Words, script: &Script) -> Outcome<Rc<Table>> {
    let line = words.line();
    if words.peek(0) == Token::LParen || words.peek(1) == Token::LParen && words.sees("TABLE") {
        return refuse(line, "a subquery cannot be carried over");
    }
    script.table(words)
}

fn input(words: &mut Words, script: &Script) -> Outcome<Input> {
    check_supported(words)?;
    let (line, table) = (words.line(), table(words, script)?);
    let alias = alias(words)?.unwrap_or_else(|| table.name.clone());
    check_supported(words)?;
    Ok(Input { line, table, alias, join: None })
}

fn alias(words: &mut Words) -> Outcome<Option<String>> {
    let is_bare = matches!(words.peek(0), Token::Word(_))
        && !CLAUSES.iter().chain(&UNSUPPORTED).any(|own| words.sees(own));
    (words.take("AS") || is_bare).then(|| words.name()).transpose()
}

fn item(words: &mut Words) -> Outcome<Item> {
    if words.take_sign(Token::Mul) {
        return Ok(Item::Star(None));
    }
    if [words.peek(1), words.peek(2)] == [Token::Period, Token::Mul] {
        let alias = words.name()?;
        _ = (words.next(), words.next());
        return Ok(Item::Star(Some(alias)));
    }
    Ok(Item::Value(words.expression()?.into(), alias(words)?))
}
