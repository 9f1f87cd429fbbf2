//! Finds the end of a JSON string, number or literal, for both the strict scanner and the fast path.
//!
//! With `SHORT`, a function takes only the common cases, so that it has no loop and no call, and its
//! error means only that the caller must try again without `SHORT`.

use crate::bytes::{after, digits_end, plain_end, short_digits_end, short_plain_end};

/// What should have stood at the byte `at`.
pub(crate) struct Expected {
    pub what: &'static str,
    pub at: usize,
}

/// The offset after a token.
pub(crate) type End = Result<usize, Expected>;

/// The end of the value that begins at `at`, unless that is an array or an object.
#[inline(always)]
pub(crate) fn scalar_end<const SHORT: bool>(bytes: &[u8], at: usize) -> End {
    let no_value = Expected { what: "a value", at };
    let Some(&first) = bytes.get(at) else { return Err(no_value) };
    match first {
        b'"' => string_end::<SHORT>(bytes, at + 1),
        b'0'..=b'9' => number_end::<SHORT>(bytes, at, first),
        _ if SHORT || first == b'n' => literal_end(bytes, at, "null"),
        b't' => literal_end(bytes, at, "true"),
        b'f' => literal_end(bytes, at, "false"),
        b'-' => match bytes.get(at + 1) {
            Some(&digit @ b'0'..=b'9') => number_end::<SHORT>(bytes, at + 1, digit),
            _ => Err(no_digit(at + 1)),
        },
        _ => Err(no_value),
    }
}

#[inline(always)]
pub(crate) fn literal_end(bytes: &[u8], at: usize, literal: &'static str) -> End {
    after(bytes, at, literal).ok_or(Expected { what: literal, at })
}

/// Where a string's text, from `at` on, comes to a quote, an escape or a byte that it may not hold.
#[inline(always)]
pub(crate) fn text_end<const SHORT: bool>(bytes: &[u8], at: usize) -> Option<usize> {
    if SHORT { short_plain_end(bytes, at) } else { Some(plain_end(bytes, at)) }
}

/// The end of a string, given an offset in its text.
#[inline(always)]
pub(crate) fn string_end<const SHORT: bool>(bytes: &[u8], mut at: usize) -> End {
    let unclosed = |at| Expected { what: "the end of a string", at };
    loop {
        at = text_end::<SHORT>(bytes, at).ok_or(unclosed(at))?;
        match bytes.get(at) {
            Some(b'"') => return Ok(at + 1),
            Some(b'\\') if !SHORT => {
                at += escape_length(&bytes[at..]).ok_or(Expected { what: "a valid escape", at })?;
            }
            _ => return Err(unclosed(at)),
        }
    }
}

fn escape_length(rest: &[u8]) -> Option<usize> {
    if let Some(b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't') = rest.get(1) {
        return Some(2);
    }
    match utf16_escape(rest)? {
        0..0xD800 | 0xE000.. => Some(6),
        0xD800..0xDC00 if matches!(utf16_escape(&rest[6..]), Some(0xDC00..0xE000)) => Some(12),
        _ => None,
    }
}

fn utf16_escape(bytes: &[u8]) -> Option<u32> {
    let digits = bytes.strip_prefix(b"\\u")?.get(..4)?;
    digits.iter().try_fold(0, |unit, digit| Some(unit * 16 + char::from(*digit).to_digit(16)?))
}

/// The end of the number whose `first` digit is at `at`.
#[inline(always)]
fn number_end<const SHORT: bool>(bytes: &[u8], at: usize, first: u8) -> End {
    let mut end = if first == b'0' { at + 1 } else { any_digits::<SHORT>(bytes, at)? };
    if bytes.get(end) == Some(&b'.') {
        end = some_digits::<SHORT>(bytes, end + 1)?;
    }
    if bytes.get(end).is_none_or(|next| next | 0x20 != b'e') {
        return Ok(end);
    }
    if SHORT {
        return Err(Expected { what: "no exponent", at: end });
    }
    let has_sign = matches!(bytes.get(end + 1), Some(b'+' | b'-'));
    some_digits::<SHORT>(bytes, end + 1 + usize::from(has_sign))
}

#[inline(always)]
fn any_digits<const SHORT: bool>(bytes: &[u8], at: usize) -> End {
    if SHORT { short_digits_end(bytes, at).ok_or(no_digit(at)) } else { Ok(digits_end(bytes, at)) }
}

#[inline(always)]
fn some_digits<const SHORT: bool>(bytes: &[u8], at: usize) -> End {
    let end = any_digits::<SHORT>(bytes, at)?;
    if end > at { Ok(end) } else { Err(no_digit(at)) }
}

#[inline(always)]
fn no_digit(at: usize) -> Expected {
    Expected { what: "a digit", at }
}
