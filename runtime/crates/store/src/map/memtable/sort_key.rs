//! Gives keys a form in which most comparisons follow no pointer.

use super::arena::{Arena, PREFETCHED, Position};

const HEAD_BYTES: usize = 15;

/// Sorts as the key does.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct SortKey {
    head: [u64; 2],
    tail: Box<[u8]>,
}

impl SortKey {
    pub fn of(key: &[u8]) -> Self {
        Self { head: head_of(key), tail: key.get(HEAD_BYTES..).unwrap_or_default().into() }
    }
}

/// Puts the entries in the order of their keys, each once. No two may have the same key.
pub fn sort_by_key(positions: impl Iterator<Item = Position>, arena: &Arena) -> Vec<Position> {
    let mut entries = Vec::from_iter(positions.map(|at| (head_of(arena.key(at)), at)));
    // Those with equal heads are sorted again by their next bytes, so that no comparison reads a key.
    let mut unsorted = vec![(&mut entries[..], HEAD_BYTES)];
    while let Some((part, offset)) = unsorted.pop() {
        part.sort_unstable_by_key(|(head, _)| *head);
        for tied in part.chunk_by_mut(|one, other| one.0 == other.0) {
            if tied.iter().all(|(_, at)| *at == tied[0].1) {
                continue;
            }
            for chunk in tied.chunks_mut(PREFETCHED) {
                arena.prefetch(chunk.iter().map(|(_, at)| *at));
                chunk.iter_mut().for_each(|(head, at)| *head = head_of(&arena.key(*at)[offset..]));
            }
            unsorted.push((tied, offset + HEAD_BYTES));
        }
    }
    entries.dedup_by_key(|(_, at)| *at);
    entries.into_iter().map(|(_, at)| at).collect()
}

/// A key's first bytes, filled up with zeros, and then how many they are.
fn head_of(key: &[u8]) -> [u64; 2] {
    let (mut head, first) = ([0; 16], &key[..key.len().min(HEAD_BYTES)]);
    head[..first.len()].copy_from_slice(first);
    head[HEAD_BYTES] = first.len() as u8;
    let head = u128::from_be_bytes(head);
    [(head >> 64) as u64, head as u64]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::arena::Header;
    use super::*;

    proptest! {
        #[test]
        fn keys_sort_as_their_bytes(
            shared in 0..20_usize,
            ends in [(); 2].map(|()| prop::collection::vec(prop::sample::select(&[0_u8, 1, 255][..]), 0..4)),
        ) {
            let [one, other] = ends.map(|end| [vec![0; shared], end].concat());
            prop_assert_eq!(SortKey::of(&one).cmp(&SortKey::of(&other)), one.cmp(&other));
        }

        #[test]
        fn entries_sort_as_their_keys_and_come_once(
            keys in prop::collection::btree_set(prop::collection::vec(prop::bool::weighted(0.05).prop_map(u8::from), 0..50), 0..60),
            seed: u64,
        ) {
            let mut arena = Arena::default();
            let add = |key: &Vec<u8>| arena.add(Header::new((key, None), 1), (key, None));
            let expected = Vec::from_iter(keys.iter().map(add));
            let mut listed = [&expected[..], &expected[..expected.len() / 2]].concat();
            fastrand::Rng::with_seed(seed).shuffle(&mut listed);
            prop_assert_eq!(sort_by_key(listed.into_iter(), &arena), expected);
        }
    }
}
