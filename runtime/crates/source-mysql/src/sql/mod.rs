//! Parses as much of a statement as is needed to tell which tables and columns it changes.

mod alter;
mod statement;
mod tokens;

pub use self::statement::{Statement, StatementContext, table_name};
pub use self::tokens::{Token, Tokens, tokenize};
