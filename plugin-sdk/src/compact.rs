//! Reads JSON as `cdc-run` and the SDK write it: no blanks, and no escapes in names. It takes only
//! what `Scanner` takes, and answers `None` for the rest, which is left to that.
//!
//! This is for the SDK and its host, and may change in any release.
#![allow(missing_docs)]

pub use crate::bytes::{after, append, find_ascii, same};
use crate::bytes::{digits_end, line_end, near_digits_end, near_plain_end, plain_end};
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
    let end = near_plain_end(bytes, at).unwrap_or_else(|| far_plain_end(bytes, at));
    (bytes.get(end) == Some(&b'"')).then_some(end)
}

#[inline(never)]
fn far_plain_end(bytes: &[u8], at: usize) -> usize {
    plain_end(bytes, at)
}

/// The end of the value that begins at `at`.
#[inline(always)]
pub fn value_end(text: &str, at: usize) -> Option<usize> {
    scalar_end::<true>(text.as_bytes(), at).or_else(|| other_end(text, at))
}

/// Of a string with no escapes, a number with no sign or exponent, or null.
#[inline(always)]
fn scalar_end<const IS_NEAR: bool>(bytes: &[u8], at: usize) -> Option<usize> {
    let digits =
        |at| if IS_NEAR { near_digits_end(bytes, at) } else { Some(digits_end(bytes, at)) };
    match *bytes.get(at)? {
        b'"' if IS_NEAR => after(bytes, near_plain_end(bytes, at + 1)?, "\""),
        b'"' => after(bytes, plain_end(bytes, at + 1), "\""),
        first @ b'0'..=b'9' => {
            let mut end = if first == b'0' { at + 1 } else { digits(at)? };
            if bytes.get(end) == Some(&b'.') {
                end = digits(end + 1).filter(|own| *own > end + 1)?;
            }
            (bytes.get(end).is_none_or(|next| next | 0x20 != b'e')).then_some(end)
        }
        _ => after(bytes, at, "null"),
    }
}

#[inline(never)]
fn other_end(text: &str, at: usize) -> Option<usize> {
    let bytes = text.as_bytes();
    let flat_object = || {
        let mut at = after(bytes, at, "{")?;
        loop {
            let end = short_member(text, at).map(|member| member.end).or_else(|| {
                let name_end = far_plain_end(bytes, after(bytes, at, "\"")?);
                scalar_end::<false>(bytes, after(bytes, name_end, "\":")?)
            })?;
            let Some(next) = after(bytes, end, ",") else { return after(bytes, end, "}") };
            at = next;
        }
    };
    scalar_end::<false>(bytes, at).or_else(flat_object).or_else(|| Scanner::value_end(text, at))
}

pub struct Member<'a> {
    pub name: &'a str,
    pub json: &'a str,
    /// The place after it.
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

/// The same for most members, with no loop and no call, which would cost a plugin its registers.
#[inline(always)]
#[allow(unsafe_code)]
pub(crate) fn short_member(text: &str, at: usize) -> Option<Member<'_>> {
    let bytes = text.as_bytes();
    let name_end = near_plain_end(bytes, after(bytes, at, "\"")?)?;
    let start = after(bytes, name_end, "\":")?;
    let end = scalar_end::<true>(bytes, start)?;
    // SAFETY: the places are in order, and each is beside an ASCII byte that was just read.
    let (name, json) =
        unsafe { (text.get_unchecked(at + 1..name_end), text.get_unchecked(start..end)) };
    Some(Member { name, json, end })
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
