//! Builds SQL statements with their bound values.

use oracle::sql_type::{OracleType, ToSql};
use oracle::{Connection, SqlValue};
use plugin_sdk::TableName;

/// The most items that Oracle takes in one list.
const LIST_ITEMS: usize = 1000;

#[derive(Default)]
pub struct Sql {
    pub text: String,
    pub values: Vec<Bind>,
    /// At most this many rows are fetched.
    pub max_rows: Option<usize>,
}

pub enum Bind {
    Number(u64),
    Text(String),
    NationalText(String),
}

impl Sql {
    /// `write` gives the text, and binds its values on the way.
    pub fn build(write: impl FnOnce(&mut Self) -> String) -> Self {
        let mut sql = Self::default();
        sql.text = write(&mut sql);
        sql
    }

    /// Returns the value's placeholder, which may be used any number of times.
    pub fn bind(&mut self, value: impl Into<Bind>) -> String {
        self.values.push(value.into());
        format!(":b{}", self.values.len())
    }

    pub fn is_among<'n>(
        &mut self,
        column: &str,
        names: impl IntoIterator<Item = &'n str>,
    ) -> String {
        among(column, &names.into_iter().map(|name| self.bind(name)).collect::<Vec<_>>())
    }
}

/// A condition that holds where the column is one of any number of items.
pub fn among(column: &str, items: &[String]) -> String {
    let lists = items.chunks(LIST_ITEMS).map(|list| format!("{column} IN ({})", list.join(", ")));
    let lists: Vec<String> = lists.collect();
    if lists.is_empty() { "1 = 0".into() } else { format!("({})", lists.join(" OR ")) }
}

/// No Oracle name holds a double quote; doubling one keeps it from ending the name.
pub fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn quote_table(name: &TableName) -> String {
    format!("{}.{}", quote(&name.schema), quote(&name.table))
}

impl From<&str> for Sql {
    fn from(text: &str) -> Self {
        Self { text: text.into(), ..Self::default() }
    }
}

impl From<u64> for Bind {
    fn from(number: u64) -> Self {
        Self::Number(number)
    }
}

impl From<&str> for Bind {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl ToSql for Bind {
    fn oratype(&self, connection: &Connection) -> oracle::Result<OracleType> {
        match self {
            Self::Number(number) => number.oratype(connection),
            // The crate's NVARCHAR2 would convert the column, which loses its index and its order.
            Self::Text(text) => Ok(OracleType::Varchar2(text.len().try_into()?)),
            Self::NationalText(text) => text.oratype(connection),
        }
    }

    fn to_sql(&self, value: &mut SqlValue) -> oracle::Result<()> {
        match self {
            Self::Number(number) => number.to_sql(value),
            Self::Text(text) | Self::NationalText(text) => text.to_sql(value),
        }
    }
}
