//! Reads as much of SQL text as says which tables and columns it changes.

mod alter;
mod statement;
mod tokens;

pub use self::statement::{Context, Statement, table_name};
pub use self::tokens::{Token, Tokens, tokenize};
