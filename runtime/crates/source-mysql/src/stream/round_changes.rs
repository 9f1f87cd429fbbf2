//! Tracks what the binlog changes during a snapshot round, which decides whether a read view can be
//! used.
//!
//! A row that has changed since the round began has been sent by the binlog, so a chunk leaves it
//! out. All its other rows are as they are at the position, provided that the view has everything
//! from before the round.

use std::collections::{BTreeMap, HashSet};

use plugin_sdk::TableName;

use crate::position::FileOffset;
use crate::server::read_view::ViewBounds;

/// The most bytes of keys for one table, and the most transactions.
const MAX_KEY_BYTES: usize = 16 << 20;
const MAX_TRANSACTIONS: usize = 200_000;

pub struct RoundChanges {
    start: FileOffset,
    /// The end of each transaction.
    ends: Vec<FileOffset>,
    /// MariaDB makes an XA commit visible out of the binlog's order.
    latest_is_xa: bool,
    tables: BTreeMap<TableName, TableChanges>,
}

#[derive(Default)]
pub struct TableChanges {
    pub keys: HashSet<String>,
    bytes: usize,
    /// How many transactions a view must surely have, to have all that changed the table.
    required_transactions: usize,
    /// How many it must surely have even where the table has a key.
    always_required: usize,
}

impl RoundChanges {
    pub fn new<'t>(start: FileOffset, tables: impl Iterator<Item = &'t TableName>) -> Self {
        let tables = tables.map(|name| (name.clone(), TableChanges::default())).collect();
        Self { start, ends: Vec::new(), latest_is_xa: false, tables }
    }

    pub fn begin_transaction(&mut self, end: &FileOffset, is_xa: bool) {
        self.ends.extend((self.ends.len() < MAX_TRANSACTIONS).then(|| end.clone()));
        self.latest_is_xa = is_xa;
    }

    /// Notes that the latest transaction changes the table.
    pub fn record_change(&mut self, name: &TableName) -> Option<&mut TableChanges> {
        let changes = self.tables.get_mut(name)?;
        changes.required_transactions = changes.required_transactions.max(if self.latest_is_xa {
            usize::MAX
        } else {
            self.ends.len()
        });
        Some(changes)
    }

    /// Notes that the latest transaction changes rows whose keys are not known.
    pub fn require_latest(&mut self, name: &TableName) -> Option<&mut TableChanges> {
        let changes = self.record_change(name)?;
        changes.always_required = changes.required_transactions;
        Some(changes)
    }

    /// A keyless table's rows cannot be told apart, so its view must have every change to it.
    pub fn can_use_view(&self, name: &TableName, is_keyless: bool, view: &ViewBounds) -> bool {
        let Some(changes) = self.tables.get(name) else { return false };
        let logged = self.ends.partition_point(|end| view.low.has_reached(end));
        let required_transactions =
            if is_keyless { changes.required_transactions } else { changes.always_required };
        view.low.has_reached(&self.start)
            && logged
                .checked_sub(view.in_flight)
                .is_some_and(|visible| visible >= required_transactions)
            && (is_keyless || changes.bytes <= MAX_KEY_BYTES)
            && self.ends.len() < MAX_TRANSACTIONS
    }

    pub fn take_keys(&mut self, name: &TableName) -> HashSet<String> {
        self.tables.remove(name).unwrap_or_default().keys
    }
}

impl TableChanges {
    pub fn clear_keys(&mut self) {
        (self.keys, self.bytes) = Default::default();
    }

    pub fn add_keys(&mut self, keys: impl Iterator<Item = String>) {
        for key in keys {
            if self.bytes <= MAX_KEY_BYTES && !self.keys.contains(&key) {
                self.bytes += key.len() + size_of::<String>();
                self.keys.insert(key);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_fits_only_where_all_that_it_may_lack_is_known() {
        let (table, at) = (TableName::new("db", "t"), |offset| FileOffset::new("log.1", offset));
        let mut round_changes = RoundChanges::new(at(100), [&table].into_iter());
        round_changes.begin_transaction(&at(200), false);
        round_changes.record_change(&table);
        round_changes.begin_transaction(&at(300), false);
        for (low, in_flight, with_key, keyless) in [
            (50, 0, false, false),
            (100, 0, true, false),
            (100, 1, false, false),
            (200, 0, true, true),
            (200, 1, true, false),
            (300, 1, true, true),
            (300, 3, false, false),
        ] {
            let view = ViewBounds { low: at(low), in_flight, high: at(300) };
            let can_use_view = [false, true]
                .map(|is_keyless| round_changes.can_use_view(&table, is_keyless, &view));
            assert_eq!(can_use_view, [with_key, keyless], "{low}, {in_flight}");
        }
    }
}
