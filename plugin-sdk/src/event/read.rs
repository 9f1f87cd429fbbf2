//! Parses a line into an event: by the fast path if it is compact JSON, and otherwise by the scanner.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

use super::{Event, Head, Op};
use crate::compact::{self, after, closing_quote, is_valid_ending};
use crate::index::{Image, Line, Parts};
use crate::scan::Scanner;
use crate::{Row, Value};

/// Where `,"schema":` begins.
pub(super) const ROUTING: usize = r#"{"op":"c""#.len();

impl Op {
    /// The op that a letter stands for.
    pub fn of_letter(letter: &str) -> Option<Self> {
        let [byte] = letter.as_bytes() else { return None };
        Self::of_byte(*byte)
    }

    #[inline]
    pub(crate) fn of_byte(letter: u8) -> Option<Self> {
        Some(match letter {
            b'r' => Self::Read,
            b'c' => Self::Create,
            b'u' => Self::Update,
            b'd' => Self::Delete,
            b't' => Self::Truncate,
            b's' => Self::Shape,
            _ => return None,
        })
    }

    /// Whether an event of this op can have just these images.
    pub fn fits(self, has_before: bool, has_after: bool) -> bool {
        match self {
            Self::Read | Self::Create => !has_before && has_after,
            Self::Update => has_after,
            Self::Delete => has_before && !has_after,
            Self::Truncate | Self::Shape => !has_before && !has_after,
        }
    }

    fn scan(scanner: &mut Scanner) -> Result<Self> {
        let letter = scanner.string()?;
        Self::of_letter(&letter)
            .with_context(|| format!("{letter:?} is no op; use r, c, u, d, t or s"))
    }
}

impl<'a> Head<'a> {
    /// Reads no more of `line` than it must.
    #[inline]
    pub fn parse(line: &'a str) -> Result<Self> {
        Self::compact(line).map_or_else(|| Self::scan(line), |(head, _)| Ok(head))
    }

    /// Also gives the offset of the quote after the table's name.
    #[inline(always)]
    pub(crate) fn compact(line: &'a str) -> Option<(Self, usize)> {
        let bytes = line.as_bytes();
        let (op, end) = compact::op(line)?;
        let start = after(bytes, end, r#"","schema":""#)?;
        let schema = line.get(start..closing_quote(bytes, start)?)?;
        let start = after(bytes, start + schema.len(), r#"","table":""#)?;
        let end = closing_quote(bytes, start).filter(|end| *end > start)?;
        Some((Self { op, schema: schema.into(), table: line.get(start..end)?.into() }, end))
    }

    fn scan(line: &'a str) -> Result<Self> {
        let mut scanner = Scanner::new(line);
        let (mut op, mut schema, mut table) = (None, None, None);
        scanner.require(b'{')?;
        loop {
            match scanner.name()?.as_ref() {
                "op" => op = Some(Op::scan(&mut scanner)?),
                "schema" => schema = Some(scanner.string()?),
                "table" => table = Some(scanner.string()?),
                _ => drop(scanner.value()?),
            }
            if (op.is_some() && schema.is_some() && table.is_some()) || !scanner.take(b',') {
                return Self::of(op, schema, table);
            }
        }
    }

    fn of(
        op: Option<Op>,
        schema: Option<Cow<'a, str>>,
        table: Option<Cow<'a, str>>,
    ) -> Result<Self> {
        Ok(Self {
            op: op.context("the event has no op")?,
            schema: schema.unwrap_or_default(),
            table: table.filter(|table| !table.is_empty()).context("the event has no table")?,
        })
    }
}

impl<'a> Event<'a> {
    /// Checks and indexes one line.
    pub fn parse(line: &'a str) -> Result<Self> {
        let is_valid = |event: &Self| is_valid_ending(&line[line.len() - event.rest.len() - 1..]);
        Self::compact(line).filter(is_valid).map_or_else(|| Self::scan(line), Ok)
    }

    /// For a line from the host, which has checked it: what follows the rows is not even read.
    #[doc(hidden)]
    #[inline]
    pub fn parse_checked(line: &'a str) -> Result<Self> {
        Self::compact(line).map_or_else(|| Self::scan(line), Ok)
    }

    /// Like [`parse_checked`](Self::parse_checked), and with no scan if the line has a record.
    ///
    /// # Safety
    ///
    /// The record must be the one that the host has made for this line.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub(crate) unsafe fn of_line(line: Line<'a>) -> Result<Self> {
        let (Some(Parts { schema, table, key, before, after, rest }), Some(op)) =
            (line.parts(), line.op())
        else {
            return Self::parse_unindexed(line.text);
        };
        // SAFETY: a record's offsets lie in its line, beside JSON's punctuation.
        unsafe {
            let part = |range: Range<usize>| line.text.get_unchecked(range);
            let row =
                |image: Image| (!image.values.is_empty()).then(|| Row::of_image(line.text, image));
            Ok(Self {
                op,
                schema: part(schema).into(),
                table: part(table).into(),
                before: row(before),
                after: row(after),
                routing: part(ROUTING..key.end),
                key: Value::from_valid_json(part(key)),
                rest: part(rest).into(),
            })
        }
    }

    #[inline(never)]
    fn parse_unindexed(line: &'a str) -> Result<Self> {
        Self::parse_checked(line)
    }

    #[inline(always)]
    fn compact(line: &'a str) -> Option<Self> {
        let ((Head { op, schema, table }, end), bytes) = (Head::compact(line)?, line.as_bytes());
        let Range { start, end } = compact::key(line, end)?;
        let (key, routing) = (line.get(start..end)?, line.get(ROUTING..end)?);
        let start = after(bytes, end, r#","before":"#)?;
        let (before, after, end) = compact::images(line, start, op, |at| Row::compact(line, at))?;
        let (key, rest) = (Value::from_valid_json(key), line.get(end..)?.strip_suffix('}')?.into());
        Some(Self { op, schema, table, before, after, key, routing, rest })
    }

    #[inline(never)]
    fn scan(line: &'a str) -> Result<Self> {
        let mut scanner = Scanner::new(line);
        let (mut op, mut schema, mut table) = (None, None, None);
        let (mut before, mut after, mut key, mut rest) = (None, None, "[]", String::new());
        scanner.object(|scanner, name| {
            match name.as_ref() {
                // `Head` would use the first of the two.
                "op" if op.is_some() => bail!("the event has two of op"),
                "schema" if schema.is_some() => bail!("the event has two of schema"),
                "table" if table.is_some() => bail!("the event has two of table"),
                "op" => op = Some(Op::scan(scanner)?),
                "schema" => schema = Some(scanner.string()?),
                "table" => table = Some(scanner.string()?),
                "before" => before = scan_image(scanner)?,
                "after" => after = scan_image(scanner)?,
                "key" => {
                    let start = scanner.position();
                    scanner.list(b'[', b']', |scanner| scanner.string().map(drop))?;
                    key = scanner.since(start);
                }
                name => super::push_member(name, scanner.value()?, &mut rest),
            }
            Ok(())
        })?;
        scanner.end()?;
        let Head { op, schema, table } = Head::of(op, schema, table)?;
        let fits = op.fits(before.is_some(), after.is_some());
        ensure!(fits, "the event's before and after do not fit its op {:?}", op.letter());
        let (key, rest) = (Value::from_valid_json(key), rest.into());
        Ok(Self { op, schema, table, before, after, key, routing: "", rest })
    }
}

fn scan_image<'a>(scanner: &mut Scanner<'a>) -> Result<Option<Row<'a>>> {
    match scanner.peek() {
        Some(b'n') => scanner.null().map(|()| None),
        _ => Row::scan(scanner).map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UPDATE: &str = r#"{"op":"u","schema":"S","table":"T","key":["A","B"],"before":{"A":4,"B":-0.5e1},"after":{"A":"a\"é","B":[null]},"source":{"scn":"46"},"keys":1}"#;

    #[test]
    fn the_fast_path_takes_and_gives_what_the_scanner_does_after_any_one_edit() {
        let written = |event: Result<Event>| {
            let mut line = String::new();
            event.ok()?.write_line(&mut line);
            serde_json::from_str::<serde_json::Value>(&line)
                .map(|json| json.to_string())
                .ok()
                .or(Some(line))
        };
        assert!(Event::compact(UPDATE).is_some());
        for (at, old) in UPDATE.char_indices() {
            for new in
                ["", "\"", "\\", ",", ":", "{", "}", "[", "]", " ", "0", "c", "é", "\n", "null"]
            {
                for kept in [at, at + old.len_utf8()] {
                    let line = [&UPDATE[..at], new, &UPDATE[kept..]].concat();
                    assert_eq!(written(Event::parse(&line)), written(Event::scan(&line)), "{line}");
                }
            }
        }
    }
}
