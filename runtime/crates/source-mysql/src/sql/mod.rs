//! Parses logged statements: which tables and columns they change, and the definitions in them.

mod alter;
pub mod column;
pub mod constraint;
pub mod options;
mod statement;
mod tokens;

pub use self::statement::{Statement, StatementContext, table_name};
pub use self::tokens::{Token, Tokens, tokenize};
