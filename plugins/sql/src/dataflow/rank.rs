//! Numbers the rows of each partition, and gives those up to the limit.
//!
//! Under 0 and its key, a partition has a [`Bucket`] of all its rows in order. Under 1, a full one has
//! the sort key of the last row that it gives, so that a change of a later row reads none. A changed
//! partition has a pending mark under 0, and the rows that it gave before the transaction under 1.

use std::collections::BTreeMap;

use plugin_sdk::{Result, bail};

use super::Run;
use super::bucket::Bucket;
use super::multiset::{self, Entry};
use crate::plan::{NodeId, Rank};

impl Run<'_, '_> {
    pub(super) fn rank_change(&mut self, node: NodeId, rank: &Rank, weight: i64) -> Result<()> {
        let mut key = self.key_of(node, 0);
        self.row.write_key(&rank.partition, &mut key)?;
        let row = self.row.store(&self.flow.steps[node].stored[0]);
        let sort_key = self.row.sort_key(&rank.order)?;
        let last = boundary_key(rank, &key).and_then(|key| self.state.get(&key));
        if last.is_none_or(|last| sort_key <= last) && self.state.get_pending(&key).is_none() {
            let given = self.first_rows(rank, &key)?;
            self.state.put_pending(given_key(&key), given);
            self.state.put_pending(key.clone(), []);
        }
        let entry = Entry { sort_key: &sort_key, row: &row, count: weight };
        Bucket::open(&key, self.state).add(entry, self.state).map(drop)
    }

    pub(super) fn flush_partitions(&mut self, node: NodeId, rank: &Rank) -> Result<()> {
        let step = &self.flow.steps[node];
        while self.state.take_pending(&self.key_of(node, 0)).is_some() {}
        let is_numbered = step.needed.contains(&rank.column);
        while let Some(page) = self.state.take_pending(&given_key(&self.key_of(node, 0))) {
            for (mut key, old) in page {
                key[1] = 0;
                let new = self.first_rows(rank, &key)?;
                let [old, new] =
                    [&old, &new].map(|rows| multiset::entries(rows).collect::<Result<Vec<_>>>());
                let (old, new) = (old?, new?);
                if let Some(key) = boundary_key(rank, &key) {
                    let is_full = Some(new.iter().map(|entry| entry.count.unsigned_abs()).sum())
                        == rank.limit;
                    self.state
                        .write(&key, new.last().filter(|_| is_full).map(|last| last.sort_key));
                }
                if rank.must_be_unique {
                    self.check_unique(node, rank, &key, &new)?;
                }
                let mut changes = BTreeMap::<(u64, &[u8]), i64>::new();
                for (entries, weight) in [(new, 1), (old, -1)] {
                    let rows = entries
                        .iter()
                        .flat_map(|entry: &Entry| (0..entry.count).map(|_| entry.row));
                    for (number, row) in (1..).zip(rows) {
                        *changes.entry((if is_numbered { number } else { 0 }, row)).or_default() +=
                            weight;
                    }
                }
                for sign in [1, -1] {
                    for ((number, row), weight) in
                        changes.iter().filter(|(_, weight)| weight.signum() == sign)
                    {
                        self.row.load(&step.stored[0], row)?;
                        self.row.set(rank.column, &number.to_string());
                        self.emit(node, *weight)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// A multiset of the entries up to the limit, with their counts cut to it.
    fn first_rows(&mut self, rank: &Rank, key: &[u8]) -> Result<Vec<u8>> {
        let (bucket, mut room) = (Bucket::open(key, self.state), rank.limit.unwrap_or(u64::MAX));
        let mut entries =
            if room == 1 { bucket.first(self.state)? } else { bucket.entries(room)? };
        let mut first = Vec::new();
        while room > 0
            && let Some(entry) = entries.next(self.state)?
        {
            let count = entry.count.unsigned_abs().min(room);
            room -= count;
            Entry { count: count.try_into()?, ..entry }.write(&mut first);
        }
        Ok(first)
    }

    fn check_unique(
        &mut self,
        node: NodeId,
        rank: &Rank,
        key: &[u8],
        first: &[Entry],
    ) -> Result<()> {
        let size = Bucket::open(key, self.state).size()?;
        let Some(first) = first.first().filter(|_| size > 1) else { return Ok(()) };
        self.row.load(&self.flow.steps[node].stored[0], first.row)?;
        let columns = rank.partition.iter().flat_map(|value| value.columns());
        let values =
            columns.map(|id| format!("{}={}", self.flow.plan.names([&id]), self.row.get(id)));
        bail!(
            "{size} rows of the result have the key ({}), so all but one would be lost. Add columns to \
             `key`, leave `key` out, or set on_duplicate = \"keep-last\"",
            values.collect::<Vec<_>>().join(", ")
        )
    }
}

fn given_key(partition: &[u8]) -> Vec<u8> {
    [&partition[..1], &[1], &partition[2..]].concat()
}

/// None where the first rows are too few, or too many, for it to pay.
fn boundary_key(rank: &Rank, partition: &[u8]) -> Option<Vec<u8>> {
    rank.limit.filter(|limit| *limit > 1).map(|_| given_key(partition))
}
