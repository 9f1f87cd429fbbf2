//! Reads JSON as `cdc-run` and the SDK write it: no blanks, and no escapes in names. It takes only
//! what [`Scanner`] takes, and answers `None` for the rest, which is left to that.
//!
//! This is for the SDK and its host, and may change in any release.

use std::ops::Range;

pub use crate::bytes::{after, append, line_end, same};
use crate::bytes::{digits_end, plain_end};
pub use crate::event::is_sound_ending;
use crate::scan::Scanner;

/// The lines of `text`, without their line feeds.
pub fn lines(text: &str) -> impl Iterator<Item = &str> + Clone {
    let mut at = 0;
    std::iter::from_fn(move || {
        let start = (at < text.len()).then_some(at)?;
        at = line_end(text.as_bytes(), start) + 1;
        text.get(start..at - 1)
    })
}

/// The place of the quote that ends a string with no escapes, whose text begins at `at`.
#[inline(always)]
pub fn closing_quote(bytes: &[u8], at: usize) -> Option<usize> {
    let end = plain_end(bytes, at);
    (bytes.get(end) == Some(&b'"')).then_some(end)
}

/// The end of the value that begins at `at`.
#[inline(always)]
pub fn value_end(text: &str, at: usize) -> Option<usize> {
    scalar_end(text.as_bytes(), at).or_else(|| other_end(text, at))
}

#[inline(always)]
fn scalar_end(bytes: &[u8], at: usize) -> Option<usize> {
    match *bytes.get(at)? {
        b'"' => Some(closing_quote(bytes, at + 1)? + 1),
        first @ b'0'..=b'9' => {
            let mut end = if first == b'0' { at + 1 } else { digits_end(bytes, at) };
            if bytes.get(end) == Some(&b'.') {
                end = Some(digits_end(bytes, end + 1)).filter(|own| *own > end + 1)?;
            }
            (bytes.get(end).is_none_or(|next| next | 0x20 != b'e')).then_some(end)
        }
        _ => after(bytes, at, "null"),
    }
}

#[inline(never)]
fn other_end(text: &str, at: usize) -> Option<usize> {
    let bytes = text.as_bytes();
    let flat = || walk(bytes, after(bytes, at, "{")?, |at| scalar_end(bytes, at), |_, _| {});
    flat().or_else(|| Scanner::value_end(text, at))
}

/// Calls `member` with the places of each name and value from `at`, where a name begins. Returns
/// the place after the object.
#[inline(always)]
pub fn members(text: &str, at: usize, member: impl FnMut(Range<usize>, Range<usize>)) -> Option<usize> {
    walk(text.as_bytes(), at, |at| value_end(text, at), member)
}

#[inline(always)]
fn walk(
    bytes: &[u8],
    mut at: usize,
    value_end: impl Fn(usize) -> Option<usize>,
    mut member: impl FnMut(Range<usize>, Range<usize>),
) -> Option<usize> {
    loop {
        (bytes.get(at) == Some(&b'"')).then_some(())?;
        let name_end = plain_end(bytes, at + 1);
        let start = after(bytes, name_end, "\":")?;
        let end = value_end(start)?;
        member(at + 1..name_end, start..end);
        at = end + 1;
        match bytes.get(end)? {
            b',' => {}
            b'}' => return Some(at),
            _ => return None,
        }
    }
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
