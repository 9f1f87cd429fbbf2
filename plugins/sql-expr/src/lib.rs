//! Evaluates SQL expressions over rows. Each is parsed once, and type-checked for each table.

mod analysis;
mod bind;
mod calls;
mod cast;
mod conversion;
mod datum;
mod digits;
mod eval;
mod fixed_point;
mod functions;
mod json;
mod like;
mod sort_key;
#[cfg(test)]
mod tests;
mod typed;

use plugin_sdk::{Column, Result, Row, Shape, Value, ensure};
use sqlparser::ast::{Expr, Query};
use sqlparser::dialect::AnsiDialect;
use sqlparser::keywords::Keyword;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Token, Tokenizer};

pub use crate::bind::Binder;
pub use crate::calls::arguments_of;
pub use crate::conversion::Conversion;
pub use crate::datum::{Category, Datum};
pub use crate::digits::Digits;
pub use crate::eval::{ColumnRef, Comparison, Node, Values};
pub use crate::fixed_point::units_and_scale;
pub use crate::json::write_json;
pub use crate::sort_key::SortOrder;
pub use crate::typed::TypedExpr;

const MAX_SQL_BYTES: usize = 256 << 10;

/// An expression whose names are not yet resolved.
pub struct Sql(Expr);

/// An expression that is true, false or unknown for each row of one table.
pub struct Condition(eval::Node);

/// An expression that gives a value for each row of one table.
pub struct Formula {
    node: eval::Node,
    column: Column,
    inputs: Vec<String>,
}

/// Standard SQL, plus MySQL's backquotes and the letters that Oracle allows in a name.
#[derive(Debug)]
struct Dialect;

impl sqlparser::dialect::Dialect for Dialect {
    fn is_identifier_start(&self, c: char) -> bool {
        c.is_alphabetic() || c == '_'
    }

    fn is_identifier_part(&self, c: char) -> bool {
        c.is_alphanumeric() || c == '$' || c == '#' || AnsiDialect {}.is_identifier_part(c)
    }

    fn supports_filter_during_aggregation(&self) -> bool {
        true
    }

    fn supports_named_fn_args_with_expr_name(&self) -> bool {
        true
    }

    fn supports_named_fn_args_with_colon_operator(&self) -> bool {
        true
    }

    /// So that a lookup join is refused by name.
    fn supports_table_versioning(&self) -> bool {
        true
    }

    fn require_interval_qualifier(&self) -> bool {
        true
    }
}

pub fn parse_query(text: &str) -> Result<Box<Query>> {
    ensure!(text.len() <= MAX_SQL_BYTES, "the query is longer than 256 KiB");
    let mut tokens = Tokenizer::new(&Dialect, text).tokenize_with_location()?;
    // The parser knows MySQL's `GROUP_CONCAT(… SEPARATOR ',')` only in other dialects. As `LIMIT` it
    // has the same place, and no other meaning there.
    let mut words =
        tokens.iter_mut().filter(|token| !matches!(token.token, Token::Whitespace(_))).peekable();
    while let Some(word) = words.next() {
        if matches!(&word.token, Token::Word(word) if word.keyword == Keyword::SEPARATOR)
            && words.peek().is_some_and(|next| matches!(next.token, Token::SingleQuotedString(_)))
        {
            word.token = Token::make_keyword("LIMIT");
        }
    }
    let mut parser = Parser::new(&Dialect).with_tokens_with_locations(tokens);
    let query = parser.parse_query()?;
    _ = parser.consume_token(&Token::SemiColon);
    parser.expect_token(&Token::EOF)?;
    Ok(query)
}

fn parser(text: &str) -> Result<Parser<'static>> {
    Ok(Parser::new(&Dialect).try_with_sql(text)?)
}

impl Sql {
    pub fn parse(text: &str) -> Result<Self> {
        ensure!(text.len() <= MAX_SQL_BYTES, "the expression is longer than 256 KiB");
        let mut parser = parser(text)?;
        let expr = parser.parse_expr()?;
        parser.expect_token(&Token::EOF)?;
        Ok(Self(expr))
    }

    /// The column's name, if the expression is just a column.
    pub fn as_column(&self) -> Option<&str> {
        if let Expr::Identifier(name) = &self.0 { Some(&name.value) } else { None }
    }

    /// The columns that it reads as a condition, up to its first error.
    pub fn condition_columns(&self) -> Vec<String> {
        let binder = Binder::default();
        // An error is reported for the first table, with that table's names and types.
        drop(binder.condition(&self.0));
        binder.inputs.take().into_iter().map(|column| column.name).collect()
    }

    /// Checks the names and types against a table.
    pub fn condition(&self, table: &Shape) -> Result<Condition> {
        let binder = Binder::new(table);
        let node = binder.condition(&self.0)?;
        binder
            .inputs
            .take()
            .iter()
            .try_for_each(|input| table.stable_column(&input.name).map(drop))?;
        Ok(Condition(node))
    }

    /// Checks the names and types against a table, and works out the result's.
    pub fn formula(&self, table: &Shape) -> Result<Formula> {
        let binder = Binder::new(table);
        let (typed, inputs) = (binder.value(&self.0)?, binder.inputs.take());
        let mut column = typed.column.copy_as("");
        column.inferred = false;
        column.set_made_by(&self.0.to_string(), &inputs);
        // An input's type is not known yet, and a new shape comes once it is.
        column.untyped =
            typed.category == Category::Null && inputs.iter().any(|input| input.untyped);
        column.volatile = inputs.iter().any(|input| input.volatile);
        column.stale = inputs.iter().any(|input| input.stale);
        Ok(Formula {
            node: typed.node,
            column,
            inputs: inputs.into_iter().map(|input| input.name).collect(),
        })
    }
}

impl Formula {
    /// A column that can hold its values.
    pub fn column(&self, name: &str) -> Column {
        let mut column = self.column.clone();
        column.name = name.to_owned();
        column
    }

    /// The columns that it may read.
    pub fn inputs(&self) -> &[String] {
        &self.inputs
    }

    pub fn value(&self, row: &Row) -> Result<Value<'static>> {
        self.node.eval(row)?.to_value(self.column.kind)
    }
}

impl Condition {
    /// Whether the condition is true; as in a WHERE clause, unknown is not.
    pub fn matches(&self, row: &Row) -> Result<bool> {
        self.0.holds(row)
    }
}
