//! Copies the values of the join's `columns` out of a right row.

use std::rc::Rc;

use plugin_sdk::{RESYNC, Result, Row, Value, anyhow};
use serde::{Deserialize, Serialize};
use stored_rows::StoredTable;

/// The values that a right row gives, or `None` if there is no such row.
pub type CopiedValues = Option<Rc<[Value<'static>]>>;

/// The right table's columns that the join's `columns` are copied from.
#[derive(Default, Serialize, Deserialize)]
pub struct CopiedColumns {
    /// The schema version of the right table that the names belong to.
    pub version: usize,
    /// None for a column that the source has dropped, which counts as NULL.
    pub names: Vec<Option<String>>,
}

impl CopiedColumns {
    pub fn values(&self, right: Option<&Row>) -> Result<CopiedValues> {
        let value = |row: &Row, name: &Option<String>| match name {
            Some(name) => {
                row.exact(name).map(|value| value.clone().into_owned()).ok_or_else(|| {
                    anyhow!(
                        "the source never gave the value of {name} in the row to join. Have it log \
                     whole rows, and {RESYNC}"
                    )
                })
            }
            None => Ok(Value::NULL),
        };
        right.map(|row| self.names.iter().map(|name| value(row, name)).collect()).transpose()
    }

    /// Whether DDL has changed the values from what they were under `earlier`.
    pub fn differs_from(&self, earlier: &Self, right: &StoredTable) -> bool {
        let is_kept = |(old, new): (&Option<String>, &Option<String>)| match old {
            Some(old) => new.is_some() && right.current_name(old, earlier.version) == *new,
            None => new.is_none(),
        };
        self.version != earlier.version && !earlier.names.iter().zip(&self.names).all(is_kept)
    }
}
