//! Validates a plugin's output quickly, where it is compact JSON with every column of its table in
//! order. Nothing is refused here: an event that does not match is parsed and checked in full.
//!
//! The JSON is read by the SDK's fast path, `plugin_sdk::compact`. `EndingCache` is a second way to
//! validate an ending because it nearly halves the work: 1,290 instructions for a usual event,
//! against 2,360 where each ending is read.

use plugin_sdk::compact::{self, after, is_valid_ending, value_end};
use plugin_sdk::edits::Layout;
use plugin_sdk::index::Line;
use plugin_sdk::{Op, Shape};

/// Storing a pattern costs as much as validating a few endings.
const MISSES_PER_UPDATE: u32 = 16;

/// The fixed text of a table's events, as the SDK writes them when their rows carry every column.
pub struct RowTemplate {
    pub layout: Layout,
    /// The indexes of the columns that have no type yet, and so must be NULL.
    untyped: Vec<usize>,
}

/// The pattern of a recent valid ending, which is what follows an event's images: for each byte, the
/// range within which the ending stays valid. Consecutive events mostly differ only in a few digits.
#[derive(Default)]
pub struct EndingCache {
    lowest: Vec<u8>,
    spans: Vec<u8>,
    misses: u32,
}

impl RowTemplate {
    pub fn new(shape: &Shape) -> Self {
        let Shape { name, key, columns, .. } = shape;
        let layout = Layout::new(
            (&name.schema, &name.table),
            key.iter().map(String::as_str),
            shape.column_names(),
        );
        Self {
            layout,
            untyped: (0..columns.len()).filter(|index| columns[*index].untyped).collect(),
        }
    }

    /// For a valid event, which matches only if it has a record.
    #[inline]
    pub fn matches(&self, line: Line) -> bool {
        self.layout.fits(line, &self.untyped)
    }

    /// Like [`matches`](Self::matches), for an event that was written from this layout.
    #[inline]
    pub fn matches_own(&self, line: Line) -> bool {
        self.untyped.is_empty() || self.matches(line)
    }

    /// The event's ending, if all before it matches the template.
    #[inline]
    pub fn ending<'l>(&self, line: &'l str) -> Option<&'l str> {
        let (op, end) = compact::op(line).filter(|(op, _)| *op != Op::Shape)?;
        let start = after(line.as_bytes(), end, &self.layout.routing)?;
        let (.., end) = compact::images(line, start, op, |at| Some(((), self.row_end(line, at)?)))?;
        line.get(end..)
    }

    #[inline]
    fn row_end(&self, line: &str, mut at: usize) -> Option<usize> {
        let (bytes, members, mut untyped) =
            (line.as_bytes(), &self.layout.members, self.untyped.iter().peekable());
        for (index, member) in members.iter().enumerate() {
            at = after(bytes, at, member)?;
            at = match untyped.next_if_eq(&&index) {
                Some(_) => after(bytes, at, "null")?,
                None => value_end(line, at)?,
            };
        }
        after(bytes, at, "}").filter(|_| !members.is_empty())
    }
}

impl EndingCache {
    #[inline]
    pub fn is_valid(&mut self, text: &str) -> bool {
        let ranges = self.lowest.iter().zip(&self.spans);
        // With no early exit, this compiles to SIMD.
        let fits = |all, (byte, (lowest, span)): (u8, (&u8, &u8))| {
            all & (byte.wrapping_sub(*lowest) <= *span) & (byte != b'\\')
        };
        if text.len() == self.lowest.len()
            && !text.is_empty()
            && text.bytes().zip(ranges).fold(true, fits)
        {
            return true;
        }
        let is_valid = is_valid_ending(text);
        if is_valid && self.misses.is_multiple_of(MISSES_PER_UPDATE) && !text.contains('\\') {
            self.store_pattern(text.as_bytes());
        }
        self.misses = self.misses.wrapping_add(1);
        is_valid
    }

    /// Only the digits of numbers and the text of members' string values may vary.
    fn store_pattern(&mut self, text: &[u8]) {
        // Within a string, whether it is a value.
        let (mut string, mut previous) = (None, 0);
        let range = |byte: &u8| {
            let (lowest, highest) = match (string, *byte) {
                (_, b'"') => {
                    string = string.xor(Some(previous == b':'));
                    (b'"', b'"')
                }
                (Some(true), b'#'..) => (b'#', u8::MAX),
                (None, b'0'..=b'9') if previous.is_ascii_digit() => (b'0', b'9'),
                (None, b'1'..=b'9') => (b'1', b'9'),
                (_, byte) => (byte, byte),
            };
            previous = *byte;
            (lowest, highest - lowest)
        };
        (self.lowest, self.spans) = text.iter().map(range).unzip();
    }
}

#[cfg(test)]
mod tests {
    use plugin_sdk::testing::table;
    use plugin_sdk::{Event, Type};

    use super::*;

    const UPDATE: &str = r#"{"op":"u","schema":"TEST","table":"T","key":["A"],"before":{"A":4,"B":null},"after":{"A":"x:","B":null},"source":{"id":"a1:","n":10.5,"l":["k"]},"kez":0}"#;

    #[test]
    fn no_edit_passes_that_is_invalid_or_does_not_fit_the_shape() {
        let mut shape = table("T", &["A"], &[("A", Type::Integer), ("B", Type::Text)]);
        shape.columns[1].untyped = true;
        let (template, mut passed) = (RowTemplate::new(&shape), 0);
        for at in 0..UPDATE.len() {
            for new in (0..0x7f).map(|byte| char::from(byte).to_string()).chain([String::new()]) {
                let (mut ending, line) =
                    (EndingCache::default(), [&UPDATE[..at], &new, &UPDATE[at + 1..]].concat());
                assert!(ending.is_valid(template.ending(UPDATE).unwrap()));
                if template.ending(&line).is_some_and(|text| ending.is_valid(text)) {
                    let event = Event::parse(&line).unwrap();
                    assert!(event.table_name() == shape.name && event.key() == ["A"], "{line}");
                    for row in [event.before.unwrap(), event.after.unwrap()] {
                        assert!(
                            row.has_names(shape.column_names())
                                && row.exact("B").unwrap().is_null()
                        );
                    }
                    passed += 1;
                }
            }
        }
        assert!(passed > 1000);
    }
}
