//! A Bloom filter of a run's keys, which spares most reads of a run that lacks the key. All bits of
//! a key are in one word, so a test costs one cache miss.

const BITS_PER_KEY: u64 = 12;
/// A filter stays in memory. In the few runs that are larger still, more tests pass by chance.
const MAX_WORDS: u64 = 2 << 20;

pub fn with_room_for(keys: u64) -> Vec<u8> {
    vec![0; (keys * BITS_PER_KEY / 64 + 1).min(MAX_WORDS) as usize * size_of::<u64>()]
}

#[inline]
pub fn insert(filter: &mut [u8], hash: u64) {
    let words = filter.as_chunks_mut().0;
    let (index, bits) = place(words.len(), hash);
    words[index] = (u64::from_le_bytes(words[index]) | bits).to_le_bytes();
}

#[inline]
pub fn may_contain(filter: &[u8], hash: u64) -> bool {
    let words = filter.as_chunks().0;
    let (index, bits) = place(words.len(), hash);
    words.get(index).is_none_or(|word| u64::from_le_bytes(*word) & bits == bits)
}

#[inline]
fn place(words: usize, hash: u64) -> (usize, u64) {
    let bits = [0, 6, 12, 18, 24].iter().fold(0, |bits, shift| bits | 1 << (hash >> shift & 63));
    ((((hash >> 32) * words as u64) >> 32) as usize, bits)
}
