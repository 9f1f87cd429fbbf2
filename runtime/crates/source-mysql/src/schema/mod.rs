//! Models tables and their columns, follows changes to them, and writes their values as JSON.

pub mod charset;
mod column;
mod encoder;
pub mod evolve;
pub mod value;

pub use self::column::{ColumnDefinition, ColumnType, StringStorage, TableDefinition};
pub use self::encoder::{ColumnEncoder, RowEncoder, TableNameJson};
