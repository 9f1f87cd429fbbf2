//! The binlog, from a connection's events to whole transactions, and from their rows to JSON.
//!
//! The driver frames the events. Rows are decoded here, as its own decoding gets some values wrong.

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

pub use self::assembler::{Item, Reader};
pub use self::dump::Request;
pub use self::query::Query;
pub use self::rows::{Layout, Rows};
pub use self::table_map::TableMap;
pub use self::transaction::{Ending, Entries, Entry, Transaction};
