//! Collects the columns that an index's fields cannot hold, and reports them in one error with a
//! remedy.

use anyhow::{Result, ensure};
use plugin_sdk::Shape;
use serde_json::Value as Json;

#[derive(Default)]
pub struct MappingConflicts {
    /// The conflicts that an entry in `types` resolves.
    causes: Vec<String>,
    /// For those, the `types` entries that rebuild the index, and the ones that keep the fields.
    rebuild_entries: Vec<String>,
    keep_entries: Vec<String>,
    /// The other conflicts, each with its remedy.
    others: Vec<String>,
}

/// Formats an entry of the `types` setting. It names the table, because a bare column name would
/// apply to all tables.
pub fn types_entry(shape: &Shape, column: &str, kind: &str) -> String {
    format!("{} = \"{kind}\"", Json::from(format!("{}.{column}", shape.name.table)))
}

impl MappingConflicts {
    /// Adds a column whose field has the type `existing_type`, and would have `default_type` in a
    /// new index.
    pub fn add_column(
        &mut self,
        cause: String,
        shape: &Shape,
        column: &str,
        existing_type: &str,
        default_type: &str,
    ) {
        let entry = types_entry(shape, column, existing_type);
        if existing_type == default_type {
            return self.others.push(format!(
                "{cause}. Cut it with the compute plugin, or set types = {{ {entry} }} on the sink, \
                 which adds ISO 8601 to the format once a value needs that"
            ));
        }
        self.causes.push(cause);
        self.rebuild_entries.push(types_entry(shape, column, default_type));
        self.keep_entries.push(entry);
    }

    pub fn add_member(&mut self, cause: String) {
        self.others.push(format!(
            "{cause}. Reindex into an index that maps it otherwise, or convert it with the compute plugin"
        ));
    }

    pub fn check(&self) -> Result<()> {
        let mut all = self.others.clone();
        if !self.causes.is_empty() {
            all.push(format!(
                "{}. Set types = {{ {} }} on the sink to have the index rebuilt, or {{ {} }} to keep \
                 the mapping and check each value",
                self.causes.join(", and "),
                self.rebuild_entries.join(", "),
                self.keep_entries.join(", ")
            ));
        }
        ensure!(all.is_empty(), "{}", all.join(". Also, "));
        Ok(())
    }
}
