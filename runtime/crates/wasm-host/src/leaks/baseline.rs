//! Records which tables have had the hidden columns so far. The record is a separate file, because a
//! resync rebuilds the rest of the state and must still be checked against it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result};
use plugin_sdk::TableName;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

const FILE: &str = "hidden-columns.json";

/// Hidden columns are keyed by their lower-case names. A later release may add fields, and nothing
/// else.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Baseline {
    /// The tables that have reached any transform, and so are not new.
    pub tables: BTreeSet<TableName>,
    /// By column, the other tables that had one of that name when it was first masked or dropped.
    pub unrelated: BTreeMap<String, BTreeSet<TableName>>,
    /// By table and hidden column, all columns that the table had when it last had that one.
    pub layouts: BTreeMap<String, BTreeMap<String, Vec<String>>>,
    /// By table and new name, the old name of a hidden column that the source has renamed.
    pub renamed: BTreeMap<String, BTreeMap<String, String>>,
    /// By table and transform, the name under which the transform took the table's rows before.
    pub moved: BTreeMap<String, BTreeMap<String, TableName>>,
}

impl Baseline {
    pub fn read(pipeline_folder: &Path) -> Result<Self> {
        let path = pipeline_folder.join(FILE);
        let read = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Self::default()),
            json => json.and_then(|json| Ok(serde_json::from_slice(&json)?)),
        };
        read.with_context(|| {
            format!(
                "cannot read {}; to take the tables that the pipeline has as safe, delete it",
                path.display()
            )
        })
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let path = folder.join(FILE);
        let write = || -> io::Result<()> {
            let mut file = NamedTempFile::new_in(folder)?;
            file.write_all(&serde_json::to_vec(self)?)?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            File::open(folder)?.sync_all()
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}
