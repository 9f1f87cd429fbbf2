//! SQL expressions over rows: parsed once, type-checked per table, then run on each row.

mod bind;
mod datum;
mod eval;
mod functions;
mod like;
#[cfg(test)]
mod tests;

use plugin_sdk::{Result, Row, Shape, ensure};
use sqlparser::ast::Expr;
use sqlparser::dialect::AnsiDialect;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;

use crate::datum::Datum;

const MAX_SQL_BYTES: usize = 256 << 10;

/// An expression whose names are not yet resolved.
pub struct Sql(Expr);

/// An expression that is true, false or unknown for each row of one table.
pub struct Condition(eval::Node);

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
}

impl Sql {
    pub fn parse(text: &str) -> Result<Self> {
        ensure!(text.len() <= MAX_SQL_BYTES, "the expression is longer than 256 KiB");
        let mut parser = Parser::new(&Dialect).try_with_sql(text)?;
        let expr = parser.parse_expr()?;
        parser.expect_token(&Token::EOF)?;
        Ok(Self(expr))
    }

    /// Checks the names and types against a table.
    pub fn condition(&self, table: &Shape) -> Result<Condition> {
        Ok(Condition(bind::Binder(table).condition(&self.0)?))
    }
}

impl Condition {
    /// Whether the condition is true; as in a WHERE clause, unknown is not.
    pub fn holds(&self, row: &Row) -> Result<bool> {
        Ok(matches!(self.0.eval(row)?, Datum::Bool(true)))
    }
}
