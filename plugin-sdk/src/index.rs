//! Says where the parts of each event lie, so that a line of JSON is scanned once on its way through
//! all plugins. `event-index` in `wit/plugin.wit` states the format.
//!
//! This is for the SDK and its host, and may change in any release.
#![allow(missing_docs)]

use std::ops::Range;

use anyhow::Result;

use crate::bytes::{after, append, line_end};
use crate::compact::{self, items_end, member, scalar_member};
use crate::{Head, Op};

/// A longer line has no record, since offsets in a line take sixteen bits.
pub const MAX_LINE_BYTES: usize = u16::MAX as usize;
/// The words of a [`Line`]'s record before those of its values.
pub(crate) const HEAD_WORDS: usize = 3;
pub(crate) const SCHEMA_START: usize = r#"{"op":"c","schema":""#.len();

/// JSON Lines, with an index of some of them.
#[derive(Clone, Default)]
pub struct IndexedText {
    pub text: String,
    pub index: Vec<u32>,
}

/// One line, with no line feed.
#[derive(Clone, Copy)]
pub struct Line<'l> {
    pub text: &'l str,
    /// Its record, less the line's offset. Empty if it has none.
    pub(crate) record: &'l [u32],
}

/// What a record says of its line.
pub(crate) struct Parts<'l> {
    pub schema: Range<usize>,
    pub table: Range<usize>,
    pub key: Range<usize>,
    pub before: Image<'l>,
    pub after: Image<'l>,
    /// What follows the images, less the closing brace.
    pub rest: Range<usize>,
}

pub(crate) struct Image<'l> {
    /// That of the object, or of `null`.
    pub range: Range<usize>,
    /// The start and the end of each value.
    pub values: &'l [u32],
}

#[inline(always)]
pub(crate) fn pack(high: usize, low: usize) -> u32 {
    (high as u32) << 16 | low as u32
}

#[inline(always)]
pub(crate) fn unpack(word: u32) -> (usize, usize) {
    ((word >> 16) as usize, (word & 0xffff) as usize)
}

impl IndexedText {
    #[inline]
    pub fn push(&mut self, line: Line) {
        push_record(&mut self.index, self.text.len(), line.record);
        append(&mut self.text, line.text);
        self.text.push('\n');
    }

    pub fn lines(&self) -> impl Iterator<Item = Line<'_>> + Clone {
        lines(&self.text, &self.index)
    }

    pub fn clear(&mut self) {
        self.text.clear();
        self.index.clear();
    }
}

#[inline]
fn push_record(index: &mut Vec<u32>, offset: usize, record: &[u32]) {
    if let (false, Ok(offset)) = (record.is_empty(), u32::try_from(offset)) {
        index.push(offset);
        index.extend_from_slice(record);
    }
}

/// `index` must be that of `text`.
#[inline]
pub fn lines<'l>(text: &'l str, mut index: &'l [u32]) -> impl Iterator<Item = Line<'l>> + Clone {
    let mut at = 0;
    std::iter::from_fn(move || {
        let start = (at < text.len()).then_some(at)?;
        let (end, record) = match index {
            [offset, lengths, _, counts, ..] if *offset as usize == start => {
                let ((length, _), (before, after)) = (unpack(*lengths), unpack(*counts));
                (start + length, index.split_off(..1 + HEAD_WORDS + before + after)?.get(1..)?)
            }
            _ => (line_end(text.as_bytes(), start), &[][..]),
        };
        at = end + 1;
        Some(Line { text: text.get(start..end)?, record })
    })
}

/// The same index, with a record for every line that can have one. The lines must be valid events.
pub fn complete(text: &str, index: &[u32]) -> Vec<u32> {
    let (mut all, mut offset) = (Vec::with_capacity(index.len().max(text.len() / 6)), 0);
    for line in lines(text, index) {
        let earlier = all.len();
        if line.has_record() {
            push_record(&mut all, offset, line.record);
        } else if scan(line.text, offset, &mut all).is_none() {
            all.truncate(earlier);
        }
        offset += line.text.len() + 1;
    }
    all
}

/// Adds the line's record, if it is a compact change of a row.
fn scan(line: &str, offset: usize, index: &mut Vec<u32>) -> Option<()> {
    let bytes = line.as_bytes();
    (bytes.len() <= MAX_LINE_BYTES && bytes.last() == Some(&b'}')).then_some(())?;
    let (head, table_end) =
        Head::compact(line).filter(|(head, _)| !matches!(head.op, Op::Shape | Op::Truncate))?;
    let key_end = compact::key(line, table_end)?.end;
    let schema_end = SCHEMA_START + head.schema.len();
    index.extend([
        offset.try_into().ok()?,
        pack(line.len(), schema_end),
        pack(table_end, key_end),
        0,
    ]);
    let counts = index.len() - 1;
    let row = |at| {
        let earlier = index.len();
        let end = items_end(bytes, after(bytes, at, "{")?, "}", |at| {
            let member = scalar_member::<true>(line, at).or_else(|| member(line, at))?;
            index.push(pack(member.end - member.json.len(), member.end));
            Some(member.end)
        })?;
        Some((index.len() - earlier, end))
    };
    let (before, after, _) =
        compact::images(line, after(bytes, key_end, r#","before":"#)?, head.op, row)?;
    index[counts] = pack(before.unwrap_or(0), after.unwrap_or(0));
    Some(())
}

impl<'l> From<&'l str> for Line<'l> {
    fn from(text: &'l str) -> Self {
        Self { text, record: &[] }
    }
}

impl<'l> Line<'l> {
    pub fn has_record(&self) -> bool {
        !self.record.is_empty()
    }

    #[inline]
    pub fn head(&self) -> Result<Head<'l>> {
        let indexed = || {
            let Parts { schema, table, .. } = self.parts()?;
            let (schema, table) = (self.text.get(schema)?.into(), self.text.get(table)?.into());
            Some(Head { op: self.op()?, schema, table })
        };
        indexed().map_or_else(|| Head::parse(self.text), Ok)
    }

    #[inline(always)]
    pub(crate) fn op(&self) -> Option<Op> {
        Op::of_byte(*self.text.as_bytes().get(r#"{"op":""#.len())?)
    }

    #[inline(always)]
    pub(crate) fn parts(&self) -> Option<Parts<'l>> {
        let ([lengths, ends, counts], values) = self.record.split_first_chunk()?;
        let ((length, schema_end), (table_end, key_end)) = (unpack(*lengths), unpack(*ends));
        let (before, after) = values.split_at_checked(unpack(*counts).0)?;
        let image = |start: usize, values: &'l [u32]| {
            let end = values.last().map_or(start + "null".len(), |last| unpack(*last).1 + 1);
            Image { range: start..end, values }
        };
        let before = image(key_end + r#","before":"#.len(), before);
        let after = image(before.range.end + r#","after":"#.len(), after);
        Some(Parts {
            schema: SCHEMA_START..schema_end,
            table: schema_end + r#"","table":""#.len()..table_end,
            key: table_end + r#"","key":"#.len()..key_end,
            rest: after.range.end..length.checked_sub(1)?,
            before,
            after,
        })
    }
}
