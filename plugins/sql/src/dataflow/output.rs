//! Nets the changes of a query's result by their key, and emits them when the transaction ends.
//!
//! The rows that have come or gone under one key are pending as a [`Multiset`], with their weights.

use plugin_sdk::{Event, Output, Result, Row, Value, ensure};
use sha2::{Digest, Sha256};

use super::multiset::{self, Entry, Multiset};
use super::registers::stored_values;
use super::{OUTPUT, Run};

/// Half of a SHA-256.
const HASH_BYTES: usize = 16;

impl Run<'_, '_> {
    pub(super) fn output_change(&mut self, weight: i64) -> Result<()> {
        let (output, mut key) = (&self.flow.output, Vec::with_capacity(48));
        key.push(OUTPUT);
        self.row.write_key(&self.flow.output_key, &mut key)?;
        let mut row = self.row.store(&output.columns);
        if output.is_hashed {
            row.extend(format!("\"{}\"\n", self.hash_of_key()).bytes());
        }
        let change = Entry::unsorted(&row, weight);
        self.state.update_pending(key, |bytes| Multiset { bytes, start: 0 }.add(change).map(drop))
    }

    /// Targets store it, so it must be the same in every release.
    fn hash_of_key(&self) -> String {
        let mut hasher = Sha256::new();
        for column in &self.flow.output.key {
            let value = self.row.get(*column);
            hasher.update(value.canonical().as_bytes());
            // Neither byte occurs in UTF-8.
            hasher.update([if value.is_null() { 0xFE } else { 0xFF }]);
        }
        hex::encode(&hasher.finalize()[..HASH_BYTES])
    }

    pub(super) fn flush_output(&mut self, cause: &Event, out: &mut Output) -> Result<()> {
        let shape = &self.flow.output.shape;
        while let Some(page) = self.state.take_pending(&[OUTPUT]) {
            for (_, changes) in page {
                let mut changes: Vec<Entry> = multiset::entries(&changes).collect::<Result<_>>()?;
                let mut emit = |before, after| {
                    cause.derive(shape, before, after).iter().for_each(|event| out.emit(event))
                };
                changes.sort_by_key(|change| change.count);
                if let [Entry { row: before, count: -1, .. }, Entry { row: after, count: 1, .. }] =
                    changes[..]
                {
                    emit(Some(self.image(before)?), Some(self.image(after)?));
                    continue;
                }
                // There are more only where the source tells keys apart that a collation here does not.
                for Entry { row, count: weight, .. } in changes {
                    let image = Some(self.image(row)?);
                    if weight < 0 { emit(image, None) } else { emit(None, image) }
                }
            }
        }
        Ok(())
    }

    fn image<'i>(&self, stored: &'i [u8]) -> Result<Row<'i>>
    where
        Self: 'i,
    {
        let shape = &self.flow.output.shape;
        let mut row = Row::with_capacity(shape.columns.len());
        for (column, json) in shape.columns.iter().zip(stored_values(stored)?) {
            ensure!(
                column.nullable || json != "null",
                "the key column {} of {} is NULL. Leave `key` out, or give the column a value with COALESCE",
                column.name,
                shape.name
            );
            row.push(&column.name, Value::from_valid_json(json));
        }
        Ok(row)
    }
}
