//! Defines all that is kept of a table as of the position: what decoding its rows and following its
//! DDL and its cascades need.

use std::collections::BTreeMap;

use plugin_sdk::TableName;
use serde::{Deserialize, Serialize};

use super::TableDefinition;

/// It is stored, so a later release may only add fields that have a default.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct TableSchema {
    pub definition: TableDefinition,
    /// The default for new columns.
    pub collation: String,
    /// Other engines accept foreign keys, and ignore them.
    pub is_innodb: bool,
    /// If not, the definition's key is a unique index, or empty.
    pub has_primary_key: bool,
    /// It has had a unique index beside its primary key, which may have been dropped since.
    pub may_have_unique_index: bool,
    pub foreign_keys: Vec<ForeignKey>,
    /// For each generated column, the names in its expression.
    pub generated: BTreeMap<String, Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ForeignKey {
    /// None where the server has chosen it, and the catalog has not been read since.
    pub name: Option<String>,
    pub columns: Vec<String>,
    pub parent: TableName,
    pub parent_columns: Vec<String>,
    /// None where the key only refuses the change, here and below.
    pub on_delete: Option<ReferentialAction>,
    pub on_update: Option<ReferentialAction>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReferentialAction {
    Cascade,
    SetNull,
}

impl TableSchema {
    /// The foreign keys that change this table's rows.
    pub fn cascading_keys(&self) -> impl Iterator<Item = &ForeignKey> + Clone {
        self.foreign_keys.iter().filter(|key| key.on_delete.is_some() || key.on_update.is_some())
    }

    pub fn cascades_like(&self, other: &Self) -> bool {
        let covers = |one: &Self, other: &Self| {
            one.cascading_keys().all(|key| other.cascading_keys().any(|other| key.acts_like(other)))
        };
        covers(self, other) && covers(other, self)
    }
}

impl ForeignKey {
    fn acts_like(&self, other: &Self) -> bool {
        // A key spells its parent's columns as the statement that made it did.
        let parent_columns = |key: &Self| key.parent_columns.join("\0").to_lowercase();
        (&self.columns, &self.parent, parent_columns(self), self.on_delete, self.on_update)
            == (
                &other.columns,
                &other.parent,
                parent_columns(other),
                other.on_delete,
                other.on_update,
            )
    }
}
