//! Says which columns an index's fields would change, with one remedy for all of them.

use anyhow::{Result, ensure};
use plugin_sdk::Shape;
use serde_json::Value as Json;

#[derive(Default)]
pub struct Refusals {
    /// Those that an entry in `types` cures.
    causes: Vec<String>,
    /// Their entries that have the index rebuilt, and those that keep the fields.
    rebuilding: Vec<String>,
    keeping: Vec<String>,
    /// The rest, each with its remedy.
    others: Vec<String>,
}

/// For the sink's `types`. It names the table, since a bare name would retype that column in all.
pub fn types_entry(shape: &Shape, column: &str, kind: &str) -> String {
    format!("{} = \"{kind}\"", Json::from(format!("{}.{column}", shape.name.table)))
}

impl Refusals {
    /// For a column whose field has the type `held`, and would have `fresh` in a new index.
    pub fn add_column(
        &mut self,
        cause: String,
        shape: &Shape,
        column: &str,
        held: &str,
        fresh: &str,
    ) {
        let keeping = types_entry(shape, column, held);
        if held == fresh {
            return self.others.push(format!(
                "{cause}. Cut it with the compute plugin, or set types = {{ {keeping} }} on the sink, \
                 which adds ISO 8601 to the format once a value needs that"
            ));
        }
        self.causes.push(cause);
        self.rebuilding.push(types_entry(shape, column, fresh));
        self.keeping.push(keeping);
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
                 the mapping and judge each value",
                self.causes.join(", and "),
                self.rebuilding.join(", "),
                self.keeping.join(", ")
            ));
        }
        ensure!(all.is_empty(), "{}", all.join(". Also, "));
        Ok(())
    }
}
