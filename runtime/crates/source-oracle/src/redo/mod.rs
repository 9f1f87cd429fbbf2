//! Parses the text of `SQL_REDO`. Nothing here knows a table: types come from the catalog, never
//! from what a value looks like.

pub mod ddl;
pub mod declare;
pub mod dml;
pub mod lob;
mod scanner;

use std::borrow::Cow;

/// A value as the redo spells it.
#[derive(Clone, Debug, PartialEq)]
pub enum Literal<'a> {
    Null,
    /// A string, a bare number, or the first argument of a conversion such as `TO_DATE`.
    Text(Cow<'a, str>),
    Bytes(Vec<u8>),
    /// `EMPTY_CLOB()` and its like, which often stand in for data that follows.
    Empty,
    /// `Unsupported Type`, or a call that only Oracle can evaluate: not known, which is not NULL.
    Unknown,
}

/// Column names with their values.
pub type Pairs<'a> = Vec<(&'a str, Literal<'a>)>;
