//! Decodes DECIMAL, which is stored as big-endian groups of nine digits, all inverted if it is
//! negative.

use anyhow::{Context, Result, ensure};

use super::bytes::ByteReader;
use crate::schema::value::{write_decimal, write_padded};

/// The size of a group, by its number of digits.
const GROUP_BYTES: [usize; 10] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];

pub fn write((precision, scale): (u8, u8), data: &mut ByteReader, out: &mut String) -> Result<()> {
    let whole = precision.checked_sub(scale).context("its scale is too large")?;
    let is_negative = data.0.first().is_some_and(|byte| byte & 0x80 == 0);
    let (mut digits, mut is_first) = (String::with_capacity(usize::from(precision) + 1), true);
    let mut group = |count: u8, digits: &mut String| {
        let size = GROUP_BYTES[usize::from(count)];
        if size == 0 {
            return Ok(());
        }
        let all = (1_u64 << (size * 8)) - 1;
        let sign = if std::mem::take(&mut is_first) { all / 2 + 1 } else { 0 };
        let number = data.big_endian(size)? ^ sign ^ if is_negative { all } else { 0 };
        ensure!(number < 10_u64.pow(count.into()), "its digits are damaged");
        write_padded(number as u32, count.into(), digits);
        Ok(())
    };
    group(whole % 9, &mut digits)?;
    (0..whole / 9).try_for_each(|_| group(9, &mut digits))?;
    digits.extend((scale > 0).then_some('.'));
    (0..scale / 9).try_for_each(|_| group(9, &mut digits))?;
    group(scale % 9, &mut digits)?;
    write_decimal(is_negative, &digits, out);
    Ok(())
}
