//! Keeps a plugin's pending work until the end of the transaction: in memory, and in its state
//! where there is much of it, or a checkpoint comes first.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry::{Occupied, Vacant};
use std::ops::Bound::{Excluded, Included, Unbounded};

use crate::bytes::{compare, same};
use crate::host::Entry;
use crate::{Scan, State};

/// The first byte of all keys that the SDK uses in the state.
const RESERVED: u8 = u8::MAX;
const ENTRIES: [u8; 2] = [RESERVED, b'p'];
/// The transaction's latest event, where a batch has ended within it.
const LAST_EVENT: [u8; 2] = [RESERVED, b'e'];
const MAX_BYTES: usize = 16 << 20;
/// About what an entry takes beside its bytes.
const OVERHEAD_BYTES: usize = 64;

#[derive(Default)]
pub(crate) struct Pending {
    /// They are newer than those in the state.
    entries: BTreeMap<Key, Vec<u8>>,
    bytes: usize,
    is_spilled: bool,
}

/// Sorts as its bytes do, in less time.
#[derive(PartialEq, Eq)]
struct Key(Vec<u8>);

impl Ord for Key {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        compare(&self.0, &other.0)
    }
}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl State<'_> {
    /// The pending value under `key`.
    ///
    /// Pending values are a second ordered map, for a plugin that
    /// [follows transactions](crate::Traits::follows_transactions). It is as safe from a crash as the
    /// state is, costs much less, and is emptied at the end of each transaction.
    pub fn get_pending(&mut self, key: &[u8]) -> Option<Vec<u8>> {
        match self.pending.entries.get(&Key(key.into())) {
            None if self.pending.is_spilled => self.get(&[&ENTRIES, key].concat()),
            value => value.cloned(),
        }
    }

    /// Keeps `value` under `key` until the transaction ends.
    pub fn put_pending(&mut self, key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) {
        let (key, value, pending) = (key.into(), value.into(), &mut *self.pending);
        let key_bytes = key.len() + OVERHEAD_BYTES;
        pending.bytes += key_bytes + value.len();
        if let Some(old) = pending.entries.insert(Key(key), value) {
            pending.bytes -= key_bytes + old.len();
        }
        self.spill_if_full();
    }

    /// Changes the pending value under `key` in place, which is quicker than getting and putting it.
    /// One that is not there yet begins empty.
    pub fn update_pending<T>(&mut self, key: Vec<u8>, update: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let key = Key(key);
        let may_be_spilled = self.pending.is_spilled && !self.pending.entries.contains_key(&key);
        let spilled = may_be_spilled.then(|| self.get(&[&ENTRIES, &*key.0].concat())).flatten();
        let Pending { entries, bytes, .. } = &mut *self.pending;
        let value = match entries.entry(key) {
            Occupied(entry) => {
                *bytes -= entry.get().len();
                entry.into_mut()
            }
            Vacant(entry) => {
                *bytes += entry.key().0.len() + OVERHEAD_BYTES;
                entry.insert(spilled.unwrap_or_default())
            }
        };
        let outcome = update(value);
        *bytes += value.len();
        self.spill_if_full();
        outcome
    }

    /// Removes and returns the next pending keys that start with `prefix`, in order, with their
    /// values. It is `None` once there are no more.
    pub fn take_pending(&mut self, prefix: &[u8]) -> Option<Vec<(Vec<u8>, Vec<u8>)>> {
        if !self.pending.is_spilled {
            return Some(self.pending.take(prefix)).filter(|entries| !entries.is_empty());
        }
        self.spill(prefix);
        let start = [&ENTRIES, prefix].concat();
        let mut scan = Scan::prefix(&start);
        let mut page = self.next_page(&mut scan)?;
        self.host.clear(&start, Some(&scan.start));
        page.iter_mut().for_each(|(key, _)| drop(key.drain(..ENTRIES.len())));
        Some(page)
    }

    #[inline]
    fn spill_if_full(&mut self) {
        if self.pending.bytes > MAX_BYTES {
            self.spill(&[]);
        }
    }

    fn spill(&mut self, prefix: &[u8]) {
        self.pending.is_spilled = true;
        for (key, value) in self.pending.take(prefix) {
            self.write(&[&ENTRIES, &*key].concat(), Some(&value));
        }
    }

    /// Makes the transaction outlast a crash.
    pub(crate) fn suspend_transaction(&mut self, last_event: &str) {
        self.spill(&[]);
        self.write(&LAST_EVENT, Some(last_event.as_bytes()));
    }

    /// Returns the latest event of the transaction that the checkpoint lies within, if there is one.
    pub(crate) fn resume_transaction(&mut self) -> Option<String> {
        let last_event = String::from_utf8(self.get(&LAST_EVENT)?).ok();
        self.pending.is_spilled = true;
        last_event
    }

    pub(crate) fn end_transaction(&mut self) {
        if self.pending.is_spilled {
            self.clear(&[RESERVED]);
        }
        self.pending.entries.clear();
        (self.pending.bytes, self.pending.is_spilled) = (0, false);
    }
}

impl Pending {
    fn take(&mut self, prefix: &[u8]) -> Vec<Entry> {
        let has_prefix = |(key, _): (&Key, _)| {
            key.0.get(..prefix.len()).is_some_and(|first| same(first, prefix))
        };
        let unwrap = |(key, value): (Key, _)| (key.0, value);
        let ends = [self.entries.first_key_value(), self.entries.last_key_value()];
        if ends.into_iter().flatten().all(has_prefix) {
            self.bytes = 0;
            return std::mem::take(&mut self.entries).into_iter().map(unwrap).collect();
        }
        if !self.entries.range(Key(prefix.into())..).next().is_some_and(has_prefix) {
            return Vec::new();
        }
        let Scan { start, end, .. } = Scan::prefix(prefix);
        let range = (Included(Key(start)), end.map(Key).map_or(Unbounded, Excluded));
        let taken: Vec<Entry> = self.entries.extract_if(range, |_, _| true).map(unwrap).collect();
        let size = |(key, value): &Entry| key.len() + value.len() + OVERHEAD_BYTES;
        self.bytes -= taken.iter().map(size).sum::<usize>();
        taken
    }
}
