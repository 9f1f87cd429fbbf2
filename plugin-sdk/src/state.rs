//! Gives a transform its ordered key-value state, and batches its writes to the host.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use crate::bytes::same;
use crate::host::{Host, Write};

/// How many entries cross to or from the host in one call.
const PAGE: u32 = 256;

/// An ordered map that the host checkpoints together with the source position. After a crash it
/// is as it was at the first event that is given again.
///
/// Only a plugin whose [`Traits`](crate::Traits) say that it is stateful may use it;
/// [`Transform`](crate::Transform) and [`Scan`] have examples.
pub struct State<'h> {
    host: &'h dyn Host,
    /// The writes that the host has yet to get, oldest first.
    unsent: Vec<Write>,
    /// A bit for the hash of each key in `unsent`, so that few reads need search that.
    unsent_hashes: [u64; 64],
    unsent_bytes: usize,
}

/// A cursor over the keys with one prefix; see [`State::next_page`].
///
/// ```
/// # use plugin_sdk::testing::{Harness, table};
/// # use plugin_sdk::*;
/// # struct Sample;
/// # impl Transform for Sample {
/// #     type Config = NoConfig;
/// #     fn new(_: NoConfig, _: &Setup) -> Result<Self> { Ok(Sample) }
/// #     fn traits(&self) -> Traits { Traits::stateful("1") }
/// #     fn event(&mut self, _: Event, _: &mut Output, state: &mut State) -> Result<()> {
/// state.put("order 1/b", "saw");
/// state.put("order 1/a", "axe");
/// state.put("order 2/a", "awl");
/// let (mut scan, mut values) = (Scan::prefix(b"order 1/"), Vec::new());
/// while let Some(page) = state.next_page(&mut scan) {
///     values.extend(page.into_iter().map(|(_, value)| value));
/// }
/// assert_eq!(values, [b"axe", b"saw"]);
/// #         Ok(())
/// #     }
/// # }
/// # Harness::new::<Sample>("{}", &[table("T", &[], &[])])?;
/// # Ok::<(), plugin_sdk::Error>(())
/// ```
#[derive(Debug)]
pub struct Scan {
    start: Vec<u8>,
    end: Option<Vec<u8>>,
}

impl Scan {
    /// Before the first key that starts with `prefix`.
    pub fn prefix(prefix: &[u8]) -> Self {
        let last = prefix.iter().rposition(|byte| *byte < u8::MAX);
        let end = last.map(|last| [&prefix[..last], &[prefix[last] + 1]].concat());
        Self { start: prefix.to_vec(), end }
    }
}

impl<'h> State<'h> {
    pub(crate) fn new(host: &'h dyn Host) -> Self {
        Self { host, unsent: Vec::new(), unsent_hashes: [0; 64], unsent_bytes: 0 }
    }

    /// The value under `key`.
    pub fn get(&mut self, key: &[u8]) -> Option<Vec<u8>> {
        let (word, bit) = hash_bit(key);
        let unsent = if self.unsent_hashes[word] & bit == 0 { &[][..] } else { &self.unsent };
        match unsent.iter().rfind(|(written, _)| same(written, key)) {
            Some((_, value)) => value.clone(),
            None => self.host.get(&[key.to_vec()]).pop().flatten(),
        }
    }

    /// The value under each key, in one call to the host.
    pub fn get_many(&mut self, keys: &[Vec<u8>]) -> Vec<Option<Vec<u8>>> {
        self.flush();
        self.host.get(keys)
    }

    /// Stores `value` under `key`.
    pub fn put(&mut self, key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) {
        self.write(key.into(), Some(value.into()));
    }

    /// Removes `key`, if it is there.
    pub fn delete(&mut self, key: impl Into<Vec<u8>>) {
        self.write(key.into(), None);
    }

    /// Removes every key that starts with `prefix`.
    pub fn clear(&mut self, prefix: &[u8]) {
        self.flush();
        let Scan { start, end } = Scan::prefix(prefix);
        self.host.clear(&start, end.as_deref());
    }

    /// The next keys and values of `scan` in order, or `None` at its end. State may be changed
    /// between pages.
    pub fn next_page(&mut self, scan: &mut Scan) -> Option<Vec<(Vec<u8>, Vec<u8>)>> {
        self.flush();
        let page = self.host.scan(&scan.start, scan.end.as_deref(), PAGE);
        scan.start = [page.last()?.0.as_slice(), &[0]].concat();
        Some(page)
    }

    fn write(&mut self, key: Vec<u8>, value: Option<Vec<u8>>) {
        self.unsent_bytes += key.len() + value.as_ref().map_or(0, Vec::len);
        let (word, bit) = hash_bit(&key);
        self.unsent_hashes[word] |= bit;
        self.unsent.push((key, value));
        if self.unsent.len() >= PAGE as usize || self.unsent_bytes >= 1 << 20 {
            self.flush();
        }
    }

    pub(crate) fn flush(&mut self) {
        if !self.unsent.is_empty() {
            self.host.write(&self.unsent);
            self.unsent.clear();
            (self.unsent_hashes, self.unsent_bytes) = ([0; 64], 0);
        }
    }
}

fn hash_bit(key: &[u8]) -> (usize, u64) {
    let hash = FixedState::with_seed(0).hash_one(key);
    ((hash >> 6) as usize % 64, 1 << (hash % 64))
}
