//! Reads the binlog: assembles a connection's events into transactions, and decodes their rows to
//! JSON.
//!
//! The driver frames the events. Rows are decoded here, as the driver gets some values wrong.

mod assembler;
mod bytes;
mod decimal;
mod dump;
mod json;
mod json_diff;
mod query;
mod rows;
mod table_map;
mod transaction;
mod value;

pub use self::assembler::{BinlogItem, BinlogReader, TableFilter};
pub use self::dump::DumpRequest;
pub use self::json::JsonStyle;
pub use self::query::QueryEvent;
pub use self::rows::{RowLayout, RowsEvent};
pub use self::table_map::{MappedTable, TableMap};
pub use self::transaction::{EventRole, Transaction, TransactionEnd, TransactionEvents};
