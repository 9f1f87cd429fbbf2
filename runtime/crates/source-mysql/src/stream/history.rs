//! What the binlog has changed during a round, which decides whether a view can be used.
//!
//! A row that has changed since the round began has been sent by the binlog, so a chunk leaves it
//! out. All its other rows are as they are at the position, provided that the view has everything
//! from before the round.

use std::collections::{BTreeMap, HashSet};

use plugin_sdk::TableName;

use crate::place::Location;
use crate::server::view::Bounds;

/// The most bytes of keys for one table, and the most transactions.
const KEY_BYTES: usize = 16 << 20;
const TRANSACTIONS: usize = 200_000;

pub struct History {
    start: Location,
    /// Of each transaction.
    ends: Vec<Location>,
    /// MariaDB makes an XA commit visible in its own time.
    latest_is_xa: bool,
    tables: BTreeMap<TableName, Changes>,
}

#[derive(Default)]
pub struct Changes {
    pub keys: HashSet<String>,
    bytes: usize,
    /// How many transactions a view must surely have, to have all that changed the table.
    needs: usize,
}

impl History {
    pub fn new<'t>(start: Location, tables: impl Iterator<Item = &'t TableName>) -> Self {
        let tables = tables.map(|name| (name.clone(), Changes::default())).collect();
        Self { start, ends: Vec::new(), latest_is_xa: false, tables }
    }

    pub fn begin_transaction(&mut self, end: &Location, is_xa: bool) {
        self.ends.extend((self.ends.len() < TRANSACTIONS).then(|| end.clone()));
        self.latest_is_xa = is_xa;
    }

    /// Notes that the latest transaction changes the table.
    pub fn touch(&mut self, name: &TableName) -> Option<&mut Changes> {
        let changes = self.tables.get_mut(name)?;
        changes.needs =
            changes.needs.max(if self.latest_is_xa { usize::MAX } else { self.ends.len() });
        Some(changes)
    }

    /// A keyless table's rows cannot be told apart, so its view must have every change to it.
    pub fn fits(&self, name: &TableName, is_keyless: bool, view: &Bounds) -> bool {
        let Some(changes) = self.tables.get(name) else { return false };
        let logged = self.ends.partition_point(|end| view.low.has_reached(end));
        let needs = if is_keyless { changes.needs } else { 0 };
        view.low.has_reached(&self.start)
            && logged.checked_sub(view.in_flight).is_some_and(|visible| visible >= needs)
            && changes.bytes <= KEY_BYTES
            && self.ends.len() < TRANSACTIONS
    }

    pub fn take_keys(&mut self, name: &TableName) -> HashSet<String> {
        self.tables.remove(name).unwrap_or_default().keys
    }
}

impl Changes {
    pub fn note(&mut self, keys: Vec<String>) {
        for key in keys.into_iter().filter(|key| !key.is_empty()) {
            if self.bytes <= KEY_BYTES && !self.keys.contains(&key) {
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
        let (table, at) = (TableName::new("db", "t"), |offset| Location::new("log.1", offset));
        let mut history = History::new(at(100), [&table].into_iter());
        history.begin_transaction(&at(200), false);
        history.touch(&table);
        history.begin_transaction(&at(300), false);
        for (low, in_flight, with_key, keyless) in [
            (50, 0, false, false),
            (100, 0, true, false),
            (100, 1, false, false),
            (200, 0, true, true),
            (200, 1, true, false),
            (300, 1, true, true),
            (300, 3, false, false),
        ] {
            let view = Bounds { low: at(low), in_flight, high: at(300) };
            let fits = [false, true].map(|is_keyless| history.fits(&table, is_keyless, &view));
            assert_eq!(fits, [with_key, keyless], "{low}, {in_flight}");
        }
    }
}
