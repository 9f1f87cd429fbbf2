//! Describes which tables a sink receives and which target each is written to.

use anyhow::Result;
use cdc_core::config::{ConfigLocation, TableSelector};
use plugin_sdk::{Shape, TableName};

use crate::Policy;

/// The table, index or topic that a source table's rows are written to.
pub struct Target {
    pub server: String,
    pub name: String,
}

/// Returns a table's target, or an error that says why the sink cannot write the table.
pub type TargetOf = Box<dyn Fn(&Shape) -> Result<Target> + Send>;

/// Which tables a sink receives, and where it writes them.
pub struct Route {
    /// Names the sink in messages, in the checkpoint and in the position table.
    pub name: String,
    pub location: ConfigLocation,
    pub tables: TableSelector,
    /// The columns that the sink's `types` setting names.
    pub typed_columns: Vec<String>,
    /// `None` if the sink stores no rows.
    pub target_of: Option<TargetOf>,
    pub policy: Policy,
    /// Whether the sink writes to stdout.
    pub prints: bool,
    /// Whether the sink passes changes on to other programs, which need complete rows.
    pub is_changelog: bool,
}

impl Route {
    /// The route of a sink that receives every table and has no targets.
    pub fn for_all_tables(name: &str, location: &ConfigLocation) -> Self {
        let (tables, (typed_columns, target_of, policy, prints, is_changelog)) =
            (TableSelector::all(location), Default::default());
        Self {
            name: name.into(),
            location: location.clone(),
            tables,
            typed_columns,
            target_of,
            policy,
            prints,
            is_changelog,
        }
    }

    /// Whether the sink stores rows. `print` and `discard` do not.
    pub fn has_targets(&self) -> bool {
        self.target_of.is_some()
    }

    /// Whether the sink has a target for the table.
    pub fn stores(&self, table: &TableName) -> bool {
        self.has_targets() && self.receives(table)
    }

    /// Whether the sink receives the table's events.
    pub fn receives(&self, table: &TableName) -> bool {
        self.tables.takes(&table.schema, &table.table)
    }
}
