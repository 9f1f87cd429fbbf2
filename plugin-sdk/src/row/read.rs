//! Reads a row from JSON, without copying its names or values.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::{Field, Row};
use crate::Value;
use crate::bytes::{after, same};
use crate::compact::{closing_quote, items_end, member, scalar_member, value_end};
use crate::index::{Image, unpack};
use crate::scan::Scanner;

const USUAL_COLUMNS: usize = 16;

impl<'a> Row<'a> {
    /// Checks and indexes a JSON object on one line.
    pub fn parse(json: &'a str) -> Result<Self> {
        if let Some((row, _)) = Self::compact(json, 0).filter(|(_, end)| *end == json.len()) {
            return Ok(row);
        }
        let mut scanner = Scanner::new(json);
        let row = Self::scan(&mut scanner)?;
        scanner.end()?;
        Ok(row)
    }

    /// Like [`parse`](Self::parse). Those of the named members that are compact objects come as rows
    /// too, from the same scan.
    #[doc(hidden)]
    #[inline]
    pub fn parse_nested<const N: usize>(
        json: &'a str,
        names: [&str; N],
    ) -> Result<(Self, [Option<Self>; N])> {
        let (bytes, mut fields) = (json.as_bytes(), Vec::<Field>::with_capacity(USUAL_COLUMNS));
        let mut nested = [const { None }; N];
        let member_end = |at| {
            let name_end = closing_quote(bytes, after(bytes, at, "\"")?)?;
            let (name, start) = (json.get(at + 1..name_end)?, after(bytes, name_end, "\":")?);
            let is_first = |_: &usize| fields.iter().all(|(earlier, _)| !same(&**earlier, name));
            let place = after(bytes, start, "{")
                .and_then(|_| names.iter().position(|wanted| same(wanted, name)));
            let end = match place
                .filter(is_first)
                .and_then(|place| Some((place, Self::compact(json, start)?)))
            {
                Some((place, (row, end))) => {
                    nested[place] = Some(row);
                    end
                }
                None => value_end(json, start)?,
            };
            fields.push((name.into(), Value::from_valid_json(json.get(start..end)?)));
            Some(end)
        };
        match after(bytes, 0, "{").and_then(|first| items_end(bytes, first, "}", member_end)) {
            Some(end) if end == json.len() => {
                Ok((Self { fields, json, is_unchanged: true }, nested))
            }
            _ => Ok((Self::parse(json)?, [const { None }; N])),
        }
    }

    pub(crate) fn scan(scanner: &mut Scanner<'a>) -> Result<Self> {
        let start = scanner.position();
        let mut fields = Vec::with_capacity(USUAL_COLUMNS);
        scanner.object(|scanner, name| {
            fields.push((name, Value::from_valid_json(scanner.value()?)));
            Ok(())
        })?;
        Ok(Self { fields, json: scanner.since(start), is_unchanged: true })
    }

    /// The object that begins at `at`, and its end, if it is [compact](crate::compact).
    #[inline]
    pub(crate) fn compact(text: &'a str, at: usize) -> Option<(Self, usize)> {
        let mut fields = Vec::with_capacity(USUAL_COLUMNS);
        let bytes = text.as_bytes();
        let end = items_end(bytes, after(bytes, at, "{")?, "}", |start| {
            add_short_members(text, start, &mut fields).or_else(|| {
                let member = member(text, start)?;
                fields.push((member.name.into(), Value::from_valid_json(member.json)));
                Some(member.end)
            })
        })?;
        Some((Self { fields, json: text.get(at..end)?, is_unchanged: true }, end))
    }

    /// # Safety
    ///
    /// `image` must be from the record of `line`, and have values.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub(crate) unsafe fn of_image(line: &'a str, Image { range, values }: Image) -> Self {
        // SAFETY: a record's offsets lie in its line, and a name lies between `,"` or `{"` and `":`.
        let part = |range: Range<usize>| unsafe { line.get_unchecked(range) };
        let (mut fields, mut previous_end) =
            (Vec::with_capacity(USUAL_COLUMNS.max(values.len())), range.start);
        fields.extend(values.iter().map(|word| {
            let (start, end) = unpack(*word);
            let name = part(std::mem::replace(&mut previous_end, end) + 2..start - 2);
            (name.into(), Value::from_valid_json(part(start..end)))
        }));
        Self { fields, json: part(range), is_unchanged: true }
    }

    /// The row that [`write_values`](Self::write_values) wrote, given its columns' names.
    ///
    /// ```
    /// # use plugin_sdk::Row;
    /// let (row, mut stored) = (Row::parse(r#"{"ID":7,"NAME":"pot"}"#)?, String::new());
    /// row.write_values(&mut stored);
    /// assert_eq!(stored, r#"[7,"pot"]"#);
    /// assert_eq!(Row::of_values(&["ID", "NAME"], &stored)?.to_json(), row.to_json());
    /// assert!(Row::of_values(&["ID"], &stored).is_err());
    /// assert!(Row::of_values(&["ID", "NAME", "NOTE"], &stored).is_err());
    /// # Ok::<(), plugin_sdk::Error>(())
    /// ```
    pub fn of_values(names: &'a [impl AsRef<str>], values: &'a str) -> Result<Self> {
        let mut fields = Vec::with_capacity(USUAL_COLUMNS.max(names.len()));
        let bytes = values.as_bytes();
        let end = after(bytes, 0, "[").and_then(|first| {
            names.iter().try_fold(first, |at, name| {
                let start = if at == first { at } else { after(bytes, at, ",")? };
                let end = value_end(values, start)?;
                fields
                    .push((name.as_ref().into(), Value::from_valid_json(values.get(start..end)?)));
                Some(end)
            })
        });
        let is_whole = end.and_then(|end| after(bytes, end, "]")) == Some(values.len());
        ensure!(is_whole, "the text is not a list of {} values", names.len());
        Ok(Self { fields, ..Self::new() })
    }
}

/// Adds the members from `at` on while they are short and there is room. Returns the last one's end.
#[inline(never)]
fn add_short_members<'a>(text: &'a str, at: usize, fields: &mut Vec<Field<'a>>) -> Option<usize> {
    let (mut next, mut count) = (at, 0);
    for slot in fields.spare_capacity_mut() {
        let Some(member) = scalar_member::<true>(text, next) else { break };
        slot.write((member.name.into(), Value::from_valid_json(member.json)));
        (next, count) = (member.end + 1, count + 1);
        if text.as_bytes().get(member.end) != Some(&b',') {
            break;
        }
    }
    #[allow(unsafe_code)]
    // SAFETY: the first `count` spare slots have been written.
    unsafe {
        fields.set_len(fields.len() + count);
    }
    (count > 0).then(|| next - 1)
}
