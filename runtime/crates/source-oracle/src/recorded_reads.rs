//! Answers a replay's rereads from the rows that were read again while the capture was recorded.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};
use plugin_sdk::{Row, TableName};

use crate::capture::ReadRow;
use crate::events::write_snapshot_value;
use crate::reread::{ReadTime, RereadRequest, RereadResult};

/// By key, the JSON object of each read; `None` where the row was gone.
type Reads = HashMap<String, Vec<Option<String>>>;

/// The recorded reads of one commit.
#[derive(Default)]
pub struct RecordedReads(BTreeMap<(TableName, ReadTime), Reads>);

impl RecordedReads {
    pub fn add(&mut self, when: ReadTime, ReadRow { owner, table_name, key, values }: ReadRow) {
        let key: Vec<&str> = key.iter().map(|value| value.get()).collect();
        let rows = self.0.entry((TableName::new(&owner, &table_name), when)).or_default();
        rows.entry(key.join(",")).or_default().push(values.map(|values| values.get().into()));
    }

    pub fn has(&self, table: &TableName) -> bool {
        self.0.contains_key(&(table.clone(), ReadTime::AfterCommit))
    }

    pub fn get(
        &self,
        &RereadRequest { table, key, columns, when, .. }: &RereadRequest,
    ) -> Result<RereadResult> {
        let rows = self.0.get(&(table.shape.name.clone(), when));
        let Some(reads) = rows.and_then(|rows| rows.get(&key.join(","))) else {
            return Ok(RereadResult::Unknown);
        };
        let mut found = BTreeMap::new();
        for read in reads {
            let Some(values) = read else { return Ok(RereadResult::Gone) };
            let values = Row::parse(values).context("VALUES must be a JSON object")?;
            for index in columns {
                let (column, mut json) = (&table.shape.columns[*index], String::new());
                let Some(value) = values.exact(&column.name) else { continue };
                write_snapshot_value(column.kind, value, &mut json)
                    .with_context(|| format!("column {}", column.name))?;
                found.insert(*index, json);
            }
        }
        Ok(RereadResult::Found(found.into_iter().collect()))
    }
}
