//! The fast path for compact JSON, as `cdc-run` and the SDK write it: no whitespace, no escapes in
//! names, and an event's members in a fixed order. It accepts only what `Scanner` accepts, and
//! answers `None` for the rest, which the caller then gives to `Scanner`.
//!
//! Both read strings, numbers and literals through `token`. In rough instruction counts for an event of
//! seven columns, three things are worth a second form:
//! - This path: a plugin reads and writes the event in 3,100, and in 16,950 with `Scanner`.
//! - The `SHORT` form of the tokens: without it, those 3,100 are 3,900.
//! - The loop over a flat object in `nested_end`: without it, `Event::parse` takes a third more.
//!
//! This is for the SDK and its host, and may change in any release.
#![allow(missing_docs)]

use std::ops::Range;

use crate::Op;
use crate::bytes::line_end;
pub use crate::bytes::{
    Part, after, append, append_all, append_bytes, compare, digits_end, find_ascii, same,
};
use crate::scan::Scanner;
use crate::token::{scalar_end, text_end};

/// The members that an event begins with, in this order. The rest of its line is its *ending*.
const LEADING_MEMBERS: [&str; 6] = ["op", "schema", "table", "key", "before", "after"];

/// The lines of `text`, without their line feeds.
pub fn lines(text: &str) -> impl Iterator<Item = &str> + Clone {
    let mut at = 0;
    std::iter::from_fn(move || {
        let start = (at < text.len()).then_some(at)?;
        at = line_end(text.as_bytes(), start) + 1;
        text.get(start..at - 1)
    })
}

/// The offset of the quote that ends a string with no escapes, whose text begins at `at`.
#[inline(always)]
pub fn closing_quote(bytes: &[u8], at: usize) -> Option<usize> {
    let end = text_end::<true>(bytes, at).or_else(|| long_text_end(bytes, at))?;
    (bytes.get(end) == Some(&b'"')).then_some(end)
}

#[inline(never)]
fn long_text_end(bytes: &[u8], at: usize) -> Option<usize> {
    text_end::<false>(bytes, at)
}

/// The end of the value that begins at `at`.
#[inline(always)]
pub fn value_end(text: &str, at: usize) -> Option<usize> {
    scalar_end::<true>(text.as_bytes(), at).ok().or_else(|| long_value_end(text, at))
}

#[inline(never)]
fn long_value_end(text: &str, at: usize) -> Option<usize> {
    scalar_end::<false>(text.as_bytes(), at).ok().or_else(|| nested_end(text, at))
}

#[inline(never)]
fn nested_end(text: &str, at: usize) -> Option<usize> {
    let bytes = text.as_bytes();
    let member_end = |at| {
        let member = scalar_member::<true>(text, at);
        Some(member.or_else(|| scalar_member::<false>(text, at))?.end)
    };
    let flat_object = || items_end(bytes, after(bytes, at, "{")?, "}", member_end);
    flat_object().or_else(|| Scanner::value_end(text, at))
}

/// The end of one or more items with commas between them, and of the `close` that follows.
#[inline(always)]
pub(crate) fn items_end(
    bytes: &[u8],
    mut at: usize,
    close: &str,
    mut item_end: impl FnMut(usize) -> Option<usize>,
) -> Option<usize> {
    loop {
        let end = item_end(at)?;
        let Some(next) = after(bytes, end, ",") else { return after(bytes, end, close) };
        at = next;
    }
}

pub struct Member<'a> {
    pub name: &'a str,
    pub json: &'a str,
    /// The offset after its value.
    pub end: usize,
}

/// The member that begins at `at`.
#[inline(never)]
pub fn member(text: &str, at: usize) -> Option<Member<'_>> {
    let bytes = text.as_bytes();
    let name_end = closing_quote(bytes, after(bytes, at, "\"")?)?;
    let start = after(bytes, name_end, "\":")?;
    let end = value_end(text, start)?;
    Some(Member { name: text.get(at + 1..name_end)?, json: text.get(start..end)?, end })
}

/// The member that begins at `at`, unless its value is an array or an object. With `SHORT` it takes
/// only common members, and needs no loop and no call, which would cost a plugin its registers.
#[inline(always)]
#[allow(unsafe_code)]
pub(crate) fn scalar_member<const SHORT: bool>(text: &str, at: usize) -> Option<Member<'_>> {
    let bytes = text.as_bytes();
    let name_end = text_end::<SHORT>(bytes, after(bytes, at, "\"")?)?;
    let start = after(bytes, name_end, "\":")?;
    let end = scalar_end::<SHORT>(bytes, start).ok()?;
    // SAFETY: the offsets are in order, and each is beside an ASCII byte that was just read.
    let (name, json) =
        unsafe { (text.get_unchecked(at + 1..name_end), text.get_unchecked(start..end)) };
    Some(Member { name, json, end })
}

/// An event's op, and the offset after its letter.
#[inline(always)]
pub fn op(line: &str) -> Option<(Op, usize)> {
    let letter = after(line.as_bytes(), 0, r#"{"op":""#)?;
    Some((Op::of_byte(*line.as_bytes().get(letter)?)?, letter + 1))
}

/// Where an event's `key` lies, given the offset of the quote after its table's name.
#[inline(always)]
pub(crate) fn key(line: &str, table_end: usize) -> Option<Range<usize>> {
    let bytes = line.as_bytes();
    let start = after(bytes, table_end, r#"","key":"#)?;
    let first = after(bytes, start, "[")?;
    let name_end = |at| Some(closing_quote(bytes, after(bytes, at, "\"")?)? + 1);
    Some(start..items_end(bytes, first, "]", name_end).or_else(|| after(bytes, first, "]"))?)
}

/// An event's `before` and `after`, and the offset of its ending, if they fit its op. The value of
/// `before` begins at `at`. `row` reads the row at an offset, and gives its end too.
#[inline(always)]
pub fn images<R>(
    line: &str,
    at: usize,
    op: Op,
    mut row: impl FnMut(usize) -> Option<(R, usize)>,
) -> Option<(Option<R>, Option<R>, usize)> {
    let bytes = line.as_bytes();
    let (old, end) = image(bytes, at, &mut row)?;
    let (new, end) = image(bytes, after(bytes, end, r#","after":"#)?, &mut row)?;
    if !op.fits(old.is_some(), new.is_some()) {
        return None;
    }
    Some((old, new, end))
}

#[inline(always)]
fn image<R>(
    bytes: &[u8],
    at: usize,
    row: &mut impl FnMut(usize) -> Option<(R, usize)>,
) -> Option<(Option<R>, usize)> {
    match after(bytes, at, "null") {
        Some(end) => Some((None, end)),
        None => row(at).map(|(row, end)| (Some(row), end)),
    }
}

/// Whether the text can follow an event's `after`: members of other names, and the closing brace.
pub fn is_valid_ending(text: &str) -> bool {
    let Some(first) = after(text.as_bytes(), 0, ",") else { return same(text, "}") };
    let member_end = |at| {
        let Member { name, end, .. } = member(text, at)?;
        (!LEADING_MEMBERS.iter().any(|leading| same(leading, name))).then_some(end)
    };
    items_end(text.as_bytes(), first, "}", member_end) == Some(text.len())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(50_000))]

        #[test]
        fn a_value_ends_where_the_scanner_says(
            text in r#"([\[\]{}:,"\\ 019.eE+é-]|"a"|\{"a":|,"b":|null|true|\\n|1234567890123456){0,8}( {16})?"#
        ) {
            let mut scanner = Scanner::new(&text);
            let expected = scanner.value().ok().filter(|_| !text.starts_with(' ')).map(str::len);
            prop_assert_eq!(value_end(&text, 0), expected);
        }

        #[test]
        fn lines_are_split_as_the_standard_library_does(text in "(\n|é|a{1,70}){0,9}") {
            prop_assert!(lines(&text).eq(text.split_terminator('\n')));
        }
    }
}
