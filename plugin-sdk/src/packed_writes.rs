//! Packs writes to state into one buffer, as `state-write-packed` in `wit/plugin.wit` takes them.
//!
//! This is for the SDK and its host, and may change in any release.

use crate::bytes::append_bytes;

const REMOVAL: u32 = u32::MAX;

/// A key with its value, or with none if it is removed.
pub type Write<'w> = (&'w [u8], Option<&'w [u8]>);

/// With no value, the write removes the key.
#[inline]
pub fn push(packed: &mut Vec<u8>, key: &[u8], value: Option<&[u8]>) {
    let value_length = value.map_or(REMOVAL, |value| value.len() as u32);
    packed.extend_from_slice(&(u64::from(value_length) << 32 | key.len() as u64).to_le_bytes());
    append_bytes(packed, key);
    append_bytes(packed, value.unwrap_or_default());
}

/// Takes off the first write, unless it is not whole.
#[inline]
pub fn take<'p>(packed: &mut &'p [u8]) -> Option<Write<'p>> {
    let (lengths, mut rest) = packed.split_first_chunk()?;
    let lengths = u64::from_le_bytes(*lengths);
    let key = rest.split_off(..lengths as u32 as usize)?;
    let value = match (lengths >> 32) as u32 {
        REMOVAL => None,
        length => Some(rest.split_off(..length as usize)?),
    };
    *packed = rest;
    Some((key, value))
}
