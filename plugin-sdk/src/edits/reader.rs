//! Turns a plugin's edits into lines of JSON. It trusts nothing in them.

use anyhow::{Context, Result, bail};

use super::{EXAMPLE, LINES, Layout, NEW_VALUE, UNCHANGED};
use crate::Op;
use crate::bytes::Part::{Fixed, Text};
use crate::bytes::{after, append_all};
use crate::compact::value_end;
use crate::index::{HEAD_WORDS, Line, MAX_LINE_BYTES, pack, unpack};

const MALFORMED: &str = "it emitted malformed edits";
const TOO_LARGE: &str = "what it emitted is too large: the row is larger than an event can hold";

pub struct EditReader<'e> {
    text: &'e str,
    edits: &'e [u32],
    input: Vec<Line<'e>>,
}

pub enum Edit<'e> {
    /// Unchecked JSON Lines.
    Lines(&'e str),
    /// An unchecked line, whose layout later changes have.
    Example(&'e str),
    Unchanged(Line<'e>),
    /// It must be given to [`EditReader::write`] next.
    Change(Change<'e>),
}

pub struct Change<'e> {
    /// Counts the examples from 0.
    pub example: usize,
    op: Op,
    input: Line<'e>,
}

#[derive(Default)]
pub struct LineBuffer {
    text: String,
    record: Vec<u32>,
}

impl<'e> EditReader<'e> {
    /// `input` has the lines that the plugin was given, with the records that it was given.
    pub fn new(text: &'e str, edits: &'e [u32], input: impl Iterator<Item = Line<'e>>) -> Self {
        Self { text, edits, input: if edits.is_empty() { Vec::new() } else { input.collect() } }
    }

    #[inline]
    pub fn next_edit(&mut self) -> Result<Option<Edit<'e>>> {
        let (kind, number) = match self.edits.split_off(..2) {
            Some(&[kind, number]) => (kind, number as usize),
            _ if !self.edits.is_empty() => bail!(MALFORMED),
            _ => {
                return Ok(
                    (!self.text.is_empty()).then(|| Edit::Lines(std::mem::take(&mut self.text)))
                );
            }
        };
        let input = self.input.get(number).copied().filter(Line::has_record);
        let edit = match kind as u8 {
            LINES => self.take(number).map(Edit::Lines),
            EXAMPLE => self
                .take(number)
                .and_then(|line| line.strip_suffix('\n'))
                .filter(|line| !line.contains('\n'))
                .map(Edit::Example),
            UNCHANGED => input.map(Edit::Unchanged),
            letter => Op::of_byte(letter)
                .filter(|op| !matches!(op, Op::Shape | Op::Truncate))
                .zip(input)
                .map(|(op, input)| {
                    Edit::Change(Change { example: (kind >> 8) as usize, op, input })
                }),
        };
        edit.context(MALFORMED).map(Some)
    }

    /// Gives the change as a valid, compact event. It fails where the rows pass `most_bytes`.
    pub fn write<'b>(
        &mut self,
        change: &Change<'e>,
        (layout, most_bytes): (&Layout, usize),
        buffer: &'b mut LineBuffer,
    ) -> Result<Line<'b>> {
        let LineBuffer { text, record } = buffer;
        text.clear();
        record.clear();
        record.extend([0; HEAD_WORDS]);
        append_all(text, [Fixed("{\"op\":\"")]);
        text.push(change.op.letter());
        append_all(text, [Text(&layout.routing)]);
        let mut write_image = |is_present: bool, text: &mut String| match is_present {
            true => self.write_row(change.input, (layout, most_bytes), text, record),
            false => {
                append_all(text, [Fixed("null")]);
                Some(0)
            }
        };
        let before = write_image(matches!(change.op, Op::Update | Op::Delete), text);
        append_all(text, [Fixed(",\"after\":")]);
        let counts =
            before.and_then(|before| Some((before, write_image(change.op != Op::Delete, text)?)));
        let (before, after) =
            counts.context(if text.len() > most_bytes { TOO_LARGE } else { MALFORMED })?;
        let ending =
            change.input.parts().and_then(|parts| change.input.text.get(parts.rest.start..));
        append_all(text, [Text(ending.context(MALFORMED)?)]);
        match layout.ends.filter(|_| text.len() <= MAX_LINE_BYTES) {
            Some((schema_end, ends)) => {
                record[..HEAD_WORDS].copy_from_slice(&[
                    pack(text.len(), schema_end),
                    ends,
                    pack(before, after),
                ]);
            }
            None => record.clear(),
        }
        Ok(Line { text, record })
    }

    /// Returns the number of its values.
    #[inline(always)]
    fn write_row(
        &mut self,
        input: Line<'e>,
        (layout, most_bytes): (&Layout, usize),
        text: &mut String,
        record: &mut Vec<u32>,
    ) -> Option<usize> {
        let words =
            self.edits.split_off(..layout.members.len()).filter(|words| !words.is_empty())?;
        let (known, mut next) = (input.record.get(HEAD_WORDS..)?, 0);
        for (member, word) in layout.members.iter().zip(words) {
            let value = if *word == NEW_VALUE {
                let end = value_end(self.text, 0)?;
                self.take(after(self.text.as_bytes(), end, ",")?)?.get(..end)?
            } else {
                let (start, end) = unpack(*word);
                let found = if known.get(next) == Some(word) {
                    Ok(next)
                } else {
                    known.binary_search(word)
                };
                match found {
                    Ok(index) => next = index + 1,
                    // Such as a member of `source`, or a part of a nested value.
                    Err(_) => value_end(input.text.get(..end)?, start)
                        .filter(|found| *found == end)
                        .map(drop)?,
                }
                input.text.get(start..end)?
            };
            append_all(text, [Text(member), Text(value)]);
            record.push(pack(text.len() - value.len(), text.len()));
            // A few words must not make the host build a line of any size.
            (text.len() <= most_bytes).then_some(())?;
        }
        append_all(text, [Fixed("}")]);
        Some(words.len())
    }

    #[inline]
    fn take(&mut self, bytes: usize) -> Option<&'e str> {
        let (taken, rest) = self.text.split_at_checked(bytes)?;
        self.text = rest;
        Some(taken)
    }
}
