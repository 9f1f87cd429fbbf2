//! Keeps a group's counts and sums, or a transaction's changes to those, in bytes that change in place.
//!
//! They begin with a slot for each aggregate that counts or sums. A [`Multiset`] follows. Its entries with no
//! sort key say how many rows have each spelling of the carried columns, as `us` and `US` can be in one
//! group. The others have a slot's number as their sort key, and what of its sum does not fit there.

use plugin_sdk::{Context, Result};

use super::multiset::{self, Entry, Multiset};
use super::sum::ExactSum;

/// A count, and a sum's units and scale.
const SLOT_BYTES: usize = 8 + 16 + 4;

pub struct Totals<'t> {
    bytes: &'t mut Vec<u8>,
    slots: usize,
}

impl<'t> Totals<'t> {
    /// With no bytes, they are all zero.
    pub fn new(bytes: &'t mut Vec<u8>, slots: usize) -> Self {
        if bytes.len() < slots * SLOT_BYTES {
            bytes.reserve(slots * SLOT_BYTES + 48);
            (0..slots).for_each(|_| bytes.extend([0; SLOT_BYTES]));
        }
        Self { bytes, slots }
    }

    /// The least one, which does not depend on what came first. None if the group has no rows.
    pub fn spelling(&self) -> Result<Option<&[u8]>> {
        let first = self.entries().next().transpose()?;
        Ok(first.filter(|entry| entry.sort_key.is_empty()).map(|entry| entry.row))
    }

    pub fn add_spelling(&mut self, spelling: &[u8], weight: i64) -> Result<()> {
        self.multiset().add(Entry::unsorted(spelling, weight)).map(drop)
    }

    /// A slot's count and sum.
    #[inline]
    pub fn get(&self, slot: usize) -> Result<(i64, ExactSum)> {
        let read = || {
            let (count, rest) = self.bytes.get(slot * SLOT_BYTES..)?.split_first_chunk()?;
            let (units, rest) = rest.split_first_chunk()?;
            Some((
                i64::from_le_bytes(*count),
                i128::from_le_bytes(*units),
                i32::from_le_bytes(*rest.first_chunk()?),
            ))
        };
        let (count, units, scale) = read().context("a stored group is cut short")?;
        // The scale is stored inverted where there is a rest, so that most reads need not look for one.
        let (scale, rest) =
            if scale < 0 { (!scale, self.rest(slot)?) } else { (scale, String::new()) };
        Ok((count, ExactSum { units, scale: scale as u32, rest }))
    }

    /// Adds to a slot's count, and lets `add` change its sum.
    #[inline]
    pub fn add(
        &mut self,
        slot: usize,
        count: i64,
        add: impl FnOnce(&mut ExactSum) -> Result<()>,
    ) -> Result<()> {
        let (earlier, mut sum) = self.get(slot)?;
        let old_rest = sum.rest.clone();
        add(&mut sum)?;
        let scale = if sum.rest.is_empty() { sum.scale as i32 } else { !(sum.scale as i32) };
        let bytes = &mut self.bytes[slot * SLOT_BYTES..][..SLOT_BYTES];
        bytes[..8].copy_from_slice(&(earlier + count).to_le_bytes());
        bytes[8..24].copy_from_slice(&sum.units.to_le_bytes());
        bytes[24..].copy_from_slice(&scale.to_le_bytes());
        for (rest, count) in [(&old_rest, -1), (&sum.rest, 1)] {
            if !rest.is_empty() {
                self.multiset().add(Entry {
                    sort_key: &sort_key(slot),
                    row: rest.as_bytes(),
                    count,
                })?;
            }
        }
        Ok(())
    }

    pub fn add_all(&mut self, other: &Totals) -> Result<()> {
        for slot in 0..self.slots {
            let (count, sum) = other.get(slot)?;
            self.add(slot, count, |total| total.add_sum(&sum))?;
        }
        for entry in other.entries() {
            let entry = entry?;
            if entry.sort_key.is_empty() {
                self.multiset().add(entry)?;
            }
        }
        Ok(())
    }

    #[cold]
    fn rest(&self, slot: usize) -> Result<String> {
        let is_its =
            |entry: &Result<Entry>| entry.iter().all(|entry| entry.sort_key == sort_key(slot));
        let entry = self.entries().find(is_its).context("a stored sum is cut short")??;
        Ok(str::from_utf8(entry.row)?.into())
    }

    fn entries(&self) -> impl Iterator<Item = Result<Entry<'_>>> {
        multiset::entries(&self.bytes[self.slots * SLOT_BYTES..])
    }

    fn multiset(&mut self) -> Multiset<'_> {
        Multiset { bytes: self.bytes, start: self.slots * SLOT_BYTES }
    }
}

fn sort_key(slot: usize) -> [u8; 4] {
    (slot as u32).to_be_bytes()
}
