//! Reads the fields of a binlog event in order.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use flate2::read::ZlibDecoder;

pub const TRUNCATED: &str = "the event ends too early";

#[derive(Clone, Copy, Default)]
pub struct ByteReader<'b>(pub &'b [u8]);

impl<'b> ByteReader<'b> {
    pub fn take(&mut self, count: usize) -> Result<&'b [u8]> {
        self.0.split_off(..count).context(TRUNCATED)
    }

    pub fn byte(&mut self) -> Result<u8> {
        self.0.split_off_first().copied().context(TRUNCATED)
    }

    pub fn little_endian(&mut self, count: usize) -> Result<u64> {
        Ok(self.take(count)?.iter().rfold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    pub fn big_endian(&mut self, count: usize) -> Result<u64> {
        Ok(self.take(count)?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    pub fn signed(&mut self, count: usize) -> Result<i64> {
        let spare = u32::try_from(64_usize.saturating_sub(count * 8))?;
        Ok(self.little_endian(count)?.unbounded_shl(spare).cast_signed().unbounded_shr(spare))
    }

    /// A number whose first byte says how long it is.
    pub fn packed_integer(&mut self) -> Result<usize> {
        let number = match self.byte()? {
            252 => self.little_endian(2)?,
            253 => self.little_endian(3)?,
            254 => self.little_endian(8)?,
            small => small.into(),
        };
        Ok(number.try_into()?)
    }

    /// Bytes that follow their length as a packed integer.
    pub fn packed_bytes(&mut self) -> Result<&'b [u8]> {
        self.packed_integer().and_then(|length| self.take(length))
    }

    /// Bytes that follow a length of `size` bytes.
    pub fn prefixed_bytes(&mut self, size: usize) -> Result<&'b [u8]> {
        self.little_endian(size).and_then(|length| self.take(length.try_into()?))
    }

    /// Decompresses the rest of one of MariaDB's compressed events.
    pub fn inflate(mut self) -> Result<Vec<u8>> {
        let size = self.byte()? & 7;
        let (length, mut inflated) = (self.big_endian(size.into())?, Vec::new());
        ZlibDecoder::new(self.0).take(length).read_to_end(&mut inflated)?;
        ensure!(inflated.len() as u64 == length, TRUNCATED);
        Ok(inflated)
    }
}

/// The first bit is a byte's lowest.
pub fn has_bit(bits: &[u8], index: usize) -> bool {
    bits.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
}
