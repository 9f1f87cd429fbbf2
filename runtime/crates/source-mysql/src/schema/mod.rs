//! Tables, their columns, and the JSON of their values.

pub mod charset;
mod column;
pub mod evolve;
mod table;
pub mod value;

pub use self::column::{Column, Definition, Form, Kind};
pub use self::table::{Field, Names, Table};
