//! A set of ranges of keys.

use std::collections::BTreeMap;
use std::ops::Bound::{Included, Unbounded};

use serde::{Deserialize, Serialize};

/// An exclusive end, or none if the range has no end.
pub type End<'e> = Option<&'e [u8]>;

/// Each range's end by its start. No two overlap or touch.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct KeyRanges(BTreeMap<Vec<u8>, Option<Vec<u8>>>);

#[inline]
pub fn is_before(key: &[u8], end: End) -> bool {
    end.is_none_or(|end| key < end)
}

impl KeyRanges {
    pub fn insert(&mut self, start: &[u8], end: End) {
        if !is_before(start, end) {
            return;
        }
        let (mut start, mut end) = (start.to_vec(), end.map(<[u8]>::to_vec));
        loop {
            let up_to_end = (Unbounded, end.as_deref().map_or(Unbounded, Included));
            let last = self.0.range::<[u8], _>(up_to_end).next_back();
            let touching = last.filter(|(_, end)| end.as_ref().is_none_or(|end| *end >= start));
            let Some((other_start, other_end)) = touching.map(|(a, b)| (a.clone(), b.clone()))
            else {
                break;
            };
            self.0.remove(&other_start);
            (start, end) = (start.min(other_start), end.zip(other_end).map(|(a, b)| a.max(b)));
        }
        self.0.insert(start, end);
    }

    /// The end of the range that has the key, if one does.
    #[inline]
    pub fn end_around(&self, key: &[u8]) -> Option<End<'_>> {
        if self.0.is_empty() {
            return None;
        }
        let (_, end) = self.0.range::<[u8], _>((Unbounded, Included(key))).next_back()?;
        Some(end.as_deref()).filter(|end| is_before(key, *end))
    }

    pub fn has_all_keys(&self) -> bool {
        self.end_around(&[]) == Some(None)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&[u8], End<'_>)> {
        self.0.iter().map(|(start, end)| (&start[..], end.as_deref()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
