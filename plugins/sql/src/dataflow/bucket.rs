//! A bucket is a sorted multiset in the state: the rows of one join key, or the values of one group.
//!
//! A small one is a single value under its key, so reading it is one lookup. A larger one keeps only its
//! size and a lower bound of its entries' ids there, and each entry under that key and the entry's id. So
//! a change costs the same at any size, and finding the first entry passes each deleted one only once.

use plugin_sdk::compact::{append_bytes, compare};
use plugin_sdk::{Context, Result, Scan, State};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::multiset::{self, Entry, Multiset};

const MAX_INLINE_ENTRIES: usize = 16;
/// For all entries that are inline, unless it is only one, and for a row that is part of an id.
const MAX_INLINE_BYTES: usize = 1024;

// The first byte of the value under a bucket's key.
/// Its entries follow, as a [`Multiset`].
const INLINE: u8 = 0;
/// One entry follows, with the lower bound as its row and the size as its count.
const SPILLED: u8 = 1;

/// What an entry's key in the state does not say.
#[derive(Serialize, Deserialize)]
struct EntryValue<'v> {
    count: i64,
    sort_key_bytes: usize,
    #[serde(borrow)]
    long_row: Option<&'v serde_bytes::Bytes>,
}

pub struct Bucket<'k> {
    /// No other bucket's key may start with it.
    key: &'k [u8],
    /// The value under that key.
    header: Vec<u8>,
}

/// Reads a bucket's entries in order. The bucket must not change meanwhile.
pub struct Entries {
    /// A multiset from `next` on.
    page: Vec<u8>,
    next: usize,
    /// With the length of the bucket's key.
    scan: Option<(Scan, usize)>,
}

impl<'k> Bucket<'k> {
    pub fn open(key: &'k [u8], state: &mut State) -> Self {
        Self {
            key,
            header: state
                .get(key)
                .filter(|header| !header.is_empty())
                .unwrap_or_else(|| vec![INLINE]),
        }
    }

    /// The sum of the entries' counts.
    pub fn size(&self) -> Result<i64> {
        multiset::entries(&self.header[1..]).map(|entry| Ok(entry?.count)).sum()
    }

    /// Adds the entry's count, and returns the new one. Where that would be negative it returns None,
    /// and changes nothing.
    pub fn try_add(mut self, entry: Entry, state: &mut State) -> Result<Option<i64>> {
        let count = match self.header[0] {
            INLINE => self.add_inline(entry, state)?,
            _ => self.add_spilled(entry, state)?,
        };
        if count >= 0 {
            state.write(self.key, Some(&*self.header).filter(|header| header.len() > 1));
        }
        Ok((count >= 0).then_some(count))
    }

    pub fn add(self, entry: Entry, state: &mut State) -> Result<i64> {
        self.try_add(entry, state)?
            .context("a row has left the query that its state lacks, which is a bug in cdc-run")
    }

    /// Gives only the first entry, with no scan unless that has been deleted since the last call.
    pub fn first(mut self, state: &mut State) -> Result<Entries> {
        if self.header[0] == INLINE {
            let mut rest = &self.header[1..];
            (!rest.is_empty()).then(|| Entry::take(&mut rest)).transpose()?;
            self.header.truncate(self.header.len() - rest.len());
            return self.entries(1);
        }
        let Entry { row: bound, count: size, .. } = self.summary()?;
        let (mut key, mut page) = ([self.key, bound].concat(), Vec::new());
        let value = match state.get(&key) {
            Some(value) => value,
            None => {
                let first =
                    state.next_page(&mut Scan::prefix(self.key).starting_at(key).page_size(1));
                let (first, value) =
                    first.into_iter().flatten().next().context("a stored entry is missing")?;
                key = first;
                self.header = spilled_header(&key[self.key.len()..], size);
                state.write(self.key, Some(&self.header));
                value
            }
        };
        read_spilled(&key[self.key.len()..], &value)?.write(&mut page);
        Ok(Entries { page, next: 0, scan: None })
    }

    /// `wanted` is about how many will be read.
    pub fn entries(self, wanted: u64) -> Result<Entries> {
        if self.header[0] == INLINE {
            return Ok(Entries { page: self.header, next: 1, scan: None });
        }
        let scan = Scan::prefix(self.key).starting_at([self.key, self.summary()?.row].concat());
        let scan = Some((scan.page_size(wanted.try_into().unwrap_or(u32::MAX)), self.key.len()));
        Ok(Entries { page: Vec::new(), next: 0, scan })
    }

    fn summary(&self) -> Result<Entry<'_>> {
        Entry::take(&mut &self.header[1..])
    }

    fn add_inline(&mut self, entry: Entry, state: &mut State) -> Result<i64> {
        let count = Multiset { bytes: &mut self.header, start: 1 }.add(entry)?;
        let is_too_large = || match multiset::entries(&self.header[1..]).count() {
            ..=1 => false,
            entries => entries > MAX_INLINE_ENTRIES || self.header.len() > MAX_INLINE_BYTES,
        };
        if count > 0 && count == entry.count && is_too_large() {
            let inline = std::mem::replace(&mut self.header, vec![SPILLED]);
            for entry in multiset::entries(&inline[1..]) {
                self.add_spilled(entry?, state)?;
            }
        }
        Ok(count)
    }

    fn add_spilled(&mut self, entry: Entry, state: &mut State) -> Result<i64> {
        let long_row =
            (entry.row.len() > MAX_INLINE_BYTES).then(|| serde_bytes::Bytes::new(entry.row));
        let digest = long_row.map(|row| Sha256::digest(&**row));
        let parts = [
            self.key,
            entry.sort_key,
            &[u8::from(digest.is_some())],
            digest.as_ref().map_or(entry.row, |digest| digest),
        ];
        let mut key = Vec::with_capacity(parts.iter().map(|part| part.len()).sum());
        parts.iter().for_each(|part| append_bytes(&mut key, part));
        let earlier = state
            .get(&key)
            .map(|value| postcard::from_bytes::<EntryValue>(&value).map(|value| value.count));
        let count = earlier.transpose()?.unwrap_or(0) + entry.count;
        if count < 0 {
            return Ok(count);
        }
        let value = EntryValue { count, sort_key_bytes: entry.sort_key.len(), long_row };
        let value = (count > 0).then(|| postcard::to_extend(&value, Vec::with_capacity(16)));
        state.write(&key, value.transpose()?.as_deref());
        let id = &key[self.key.len()..];
        let old = if self.header.len() > 1 { self.summary()? } else { Entry::unsorted(id, 0) };
        let bound = if compare(id, old.row).is_lt() { id } else { old.row };
        self.header = match old.count + entry.count {
            0 => vec![INLINE],
            size => spilled_header(bound, size),
        };
        Ok(count)
    }
}

fn spilled_header(bound: &[u8], size: i64) -> Vec<u8> {
    let mut header = Vec::with_capacity(bound.len() + 32);
    header.push(SPILLED);
    Entry::unsorted(bound, size).write(&mut header);
    header
}

fn read_spilled<'e>(id: &'e [u8], value: &'e [u8]) -> Result<Entry<'e>> {
    let EntryValue { count, sort_key_bytes, long_row } = postcard::from_bytes(value)?;
    let split = id
        .split_at_checked(sort_key_bytes)
        .and_then(|(sort_key, rest)| Some((sort_key, rest.get(1..)?)));
    let (sort_key, row) = split.context("a stored key is too short")?;
    Ok(Entry { sort_key, row: long_row.map_or(row, |row| row), count })
}

impl Entries {
    pub fn next(&mut self, state: &mut State) -> Result<Option<Entry<'_>>> {
        if self.next == self.page.len()
            && let Some((scan, key_bytes)) = &mut self.scan
        {
            self.page.clear();
            self.next = 0;
            for (key, value) in state.next_page(scan).unwrap_or_default() {
                read_spilled(&key[*key_bytes..], &value)?.write(&mut self.page);
            }
        }
        let mut rest = &self.page[self.next..];
        let entry = (!rest.is_empty()).then(|| Entry::take(&mut rest)).transpose()?;
        self.next = self.page.len() - rest.len();
        Ok(entry)
    }
}
