//! Parses INSERT and SELECT statements.

use std::rc::Rc;

use sqlparser::ast::Expr;
use sqlparser::tokenizer::Token;

use crate::script::Script;
use crate::table::TableDefinition;
use crate::tokens::TokenStream;
use crate::{SqlResult, fail_at};

/// Keywords that may follow a table or a column, and so cannot be a bare alias.
const CLAUSES: [&str; 6] = ["FROM", "WHERE", "ON", "LEFT", "INNER", "JOIN"];
const UNSUPPORTED_CLAUSES: [&str; 20] = [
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
    /// The table of an INSERT, and its column list. `None` for a bare SELECT, which prints.
    pub sink: Option<(Rc<TableDefinition>, Vec<String>)>,
    /// The SELECT list, each item with its line.
    pub items: Vec<(u64, SelectItem)>,
    /// The FROM table, which has no `join`, and then the joined tables.
    pub inputs: Vec<QueryInput>,
    /// The WHERE clause and its line.
    pub condition: Option<(u64, Expr)>,
    /// The session's time zone at this statement.
    pub zone: Option<String>,
}

pub enum SelectItem {
    /// `*`, or `alias.*`.
    Star(Option<String>),
    /// An expression and its alias.
    Value(Box<Expr>, Option<String>),
}

pub struct QueryInput {
    pub line: u64,
    pub table: Rc<TableDefinition>,
    pub alias: String,
    pub join: Option<Join>,
}

pub struct Join {
    pub is_left: bool,
    pub on: Expr,
}

impl Query {
    pub fn parse(tokens: &mut TokenStream, script: &Script) -> SqlResult<Self> {
        let (line, mut sink) = (tokens.line(), None);
        if tokens.consume("INSERT") {
            check_supported(tokens)?;
            tokens.expect("INTO")?;
            let table = table(tokens, script)?;
            let has_list = tokens.peek(0) == Token::LParen
                && !tokens.peek(1).to_string().eq_ignore_ascii_case("SELECT");
            sink =
                Some((table, if has_list { tokens.list(TokenStream::name)? } else { Vec::new() }));
        }
        check_supported(tokens)?;
        let is_parenthesized = tokens.consume_symbol(Token::LParen);
        tokens.expect("SELECT")?;
        tokens.consume("ALL");
        check_supported(tokens)?;
        let mut items = vec![(tokens.line(), item(tokens)?)];
        while tokens.consume_symbol(Token::Comma) {
            items.push((tokens.line(), item(tokens)?));
        }
        tokens.expect("FROM")?;
        let mut inputs = vec![input(tokens, script)?];
        loop {
            let is_left = tokens.consume("LEFT JOIN") || tokens.consume("LEFT OUTER JOIN");
            if !(is_left || tokens.consume("INNER JOIN") || tokens.consume("JOIN")) {
                break;
            }
            let joined = input(tokens, script)?;
            if inputs.iter().any(|input| input.alias.eq_ignore_ascii_case(&joined.alias)) {
                return fail_at(
                    joined.line,
                    format!("two tables are called {}; give one an alias", joined.alias),
                );
            }
            tokens.expect("ON")?;
            inputs.push(QueryInput {
                join: Some(Join { is_left, on: tokens.expression()? }),
                ..joined
            });
            check_supported(tokens)?;
        }
        if tokens.peek(0) == Token::Comma {
            return fail_at(
                tokens.line(),
                "a join with a comma cannot be carried over; write JOIN … ON",
            );
        }
        let condition = tokens
            .consume("WHERE")
            .then(|| Ok((tokens.line(), tokens.expression()?)))
            .transpose()?;
        check_supported(tokens)?;
        is_parenthesized
            .then(|| tokens.expect_symbol(Token::RParen).and_then(|()| check_supported(tokens)))
            .transpose()?;
        Ok(Self { line, sink, items, inputs, condition, zone: script.zone.clone() })
    }
}

fn check_supported(tokens: &TokenStream) -> SqlResult<()> {
    match UNSUPPORTED_CLAUSES.iter().find(|clause| tokens.is_next(clause)) {
        Some(clause) => fail_at(tokens.line(), format!("{clause} cannot be carried over")),
        None => Ok(()),
    }
}

fn table(tokens: &mut TokenStream, script: &Script) -> SqlResult<Rc<TableDefinition>> {
    let line = tokens.line();
    if tokens.peek(0) == Token::LParen || tokens.peek(1) == Token::LParen && tokens.is_next("TABLE")
    {
        return fail_at(line, "a subquery cannot be carried over");
    }
    script.table(tokens)
}

fn input(tokens: &mut TokenStream, script: &Script) -> SqlResult<QueryInput> {
    check_supported(tokens)?;
    let (line, table) = (tokens.line(), table(tokens, script)?);
    let alias = alias(tokens)?.unwrap_or_else(|| table.name.clone());
    check_supported(tokens)?;
    Ok(QueryInput { line, table, alias, join: None })
}

fn alias(tokens: &mut TokenStream) -> SqlResult<Option<String>> {
    let is_bare = matches!(tokens.peek(0), Token::Word(_))
        && !CLAUSES.iter().chain(&UNSUPPORTED_CLAUSES).any(|clause| tokens.is_next(clause));
    (tokens.consume("AS") || is_bare).then(|| tokens.name()).transpose()
}

fn item(tokens: &mut TokenStream) -> SqlResult<SelectItem> {
    if tokens.consume_symbol(Token::Mul) {
        return Ok(SelectItem::Star(None));
    }
    if [tokens.peek(1), tokens.peek(2)] == [Token::Period, Token::Mul] {
        let alias = tokens.name()?;
        _ = (tokens.next(), tokens.next());
        return Ok(SelectItem::Star(Some(alias)));
    }
    Ok(SelectItem::Value(tokens.expression()?.into(), alias(tokens)?))
}
