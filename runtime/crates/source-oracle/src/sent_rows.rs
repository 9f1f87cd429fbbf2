//! Remembers what a transaction's changes so far have left under each key. The database can only
//! say how a row was before the whole transaction, and an old image must be what the last event
//! left.

use std::collections::HashMap;

use plugin_sdk::TableName;

use crate::image::{RowChange, RowImage, ValueBuffer};
use crate::reread::{RereadResult, row_key};

/// Past this, old images go without the values that the redo lacks.
const MAX_BYTES: usize = 32 << 20;
const ENTRY_BYTES: usize = 100;

#[derive(Default)]
pub struct SentRows {
    rows: HashMap<(TableName, Vec<String>), RereadResult>,
    bytes: usize,
    /// Some rows were left out.
    is_partial: bool,
}

impl SentRows {
    /// `None` for a row that the transaction has not changed yet.
    pub fn get(&self, table: &TableName, key: &[String]) -> Option<RereadResult> {
        let known = self.rows.get(&(table.clone(), key.to_vec())).cloned();
        known.or(self.is_partial.then_some(RereadResult::Unknown))
    }

    /// Keeps those of the change's new values that are among `columns`.
    pub fn record(&mut self, change: &RowChange, columns: &[usize], values: &ValueBuffer) {
        if let Some(before) = &change.before {
            self.insert(change, before, RereadResult::Gone, values);
        }
        if let Some(after) = &change.after {
            let known = |index: &usize| Some((*index, values.get(after, *index)?.to_owned()));
            let row = RereadResult::Found(columns.iter().filter_map(known).collect());
            self.insert(change, after, row, values);
        }
    }

    fn insert(
        &mut self,
        change: &RowChange,
        image: &RowImage,
        row: RereadResult,
        values: &ValueBuffer,
    ) {
        let Some(key) = row_key(change, image, values) else { return };
        let cells = if let RereadResult::Found(cells) = &row { &cells[..] } else { &[] };
        let texts = key.iter().chain(cells.iter().map(|(_, json)| json));
        self.bytes += texts.map(|text| ENTRY_BYTES + text.len()).sum::<usize>();
        self.is_partial |= self.bytes > MAX_BYTES;
        if self.is_partial {
            self.rows = HashMap::new();
        } else {
            self.rows.insert((change.table.shape.name.clone(), key), row);
        }
    }
}
