//! Reads an event's fields in order.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use flate2::read::ZlibDecoder;

pub const SHORT: &str = "the event ends too early";

#[derive(Clone, Copy, Default)]
pub struct Bytes<'b>(pub &'b [u8]);

impl<'b> Bytes<'b> {
    pub fn take(&mut self, count: usize) -> Result<&'b [u8]> {
        self.0.split_off(..count).context(SHORT)
    }

    pub fn byte(&mut self) -> Result<u8> {
        self.0.split_off_first().copied().context(SHORT)
    }

    pub fn little(&mut self, count: usize) -> Result<u64> {
        Ok(self.take(count)?.iter().rfold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    pub fn big(&mut self, count: usize) -> Result<u64> {
        Ok(self.take(count)?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    pub fn signed(&mut self, count: usize) -> Result<i64> {
        let spare = u32::try_from(64_usize.saturating_sub(count * 8))?;
        Ok(self.little(count)?.unbounded_shl(spare).cast_signed().unbounded_shr(spare))
    }

    /// A number whose first byte says how long it is.
    pub fn packed(&mut self) -> Result<usize> {
        let number = match self.byte()? {
            252 => self.little(2)?,
            253 => self.little(3)?,
            254 => self.little(8)?,
            small => small.into(),
        };
        Ok(number.try_into()?)
    }

    /// Bytes behind their packed length.
    pub fn counted(&mut self) -> Result<&'b [u8]> {
        self.packed().and_then(|length| self.take(length))
    }

    /// Bytes behind a length of `size` bytes.
    pub fn sized(&mut self, size: usize) -> Result<&'b [u8]> {
        self.little(size).and_then(|length| self.take(length.try_into()?))
    }

    /// The rest, which MariaDB has compressed.
    pub fn inflate(mut self) -> Result<Vec<u8>> {
        let size = self.byte()? & 7;
        let (length, mut inflated) = (self.big(size.into())?, Vec::new());
        ZlibDecoder::new(self.0).take(length).read_to_end(&mut inflated)?;
        ensure!(inflated.len() as u64 == length, SHORT);
        Ok(inflated)
    }
}

/// The first bit is a byte's lowest.
pub fn has_bit(bits: &[u8], index: usize) -> bool {
    bits.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
}
