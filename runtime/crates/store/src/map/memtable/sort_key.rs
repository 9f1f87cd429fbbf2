//! Gives keys a form in which most comparisons follow no pointer.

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

/// A key's first bytes, filled up with zeros, and then how many they are.
pub fn head_of(key: &[u8]) -> [u64; 2] {
    let (mut head, first) = ([0; 16], &key[..key.len().min(HEAD_BYTES)]);
    head[..first.len()].copy_from_slice(first);
    head[HEAD_BYTES] = first.len() as u8;
    let head = u128::from_be_bytes(head);
    [(head >> 64) as u64, head as u64]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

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
    }
}
