//! The strict JSON scanner takes any valid JSON on one line, and says what is wrong with the rest.
//! It finds where values begin and end, and builds no tree.

use std::borrow::Cow;

use anyhow::{Error, Result, anyhow};

use crate::bytes::Part::{Fixed, Text};
use crate::bytes::{append_all, is_plain, plain_end};
use crate::token::{End, Expected, literal_end, scalar_end, string_end};

const MAX_DEPTH: u32 = 100;

pub(crate) struct Scanner<'a> {
    text: &'a str,
    at: usize,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, at: 0 }
    }

    /// The end of the value that begins right at `at`.
    pub fn value_end(text: &'a str, at: usize) -> Option<usize> {
        let mut scanner = Self { text, at };
        (scanner.position() == at && scanner.skip_value(0).is_ok()).then_some(scanner.at)
    }

    /// Skips whitespace, and gives the position of what follows.
    pub fn position(&mut self) -> usize {
        self.peek();
        self.at
    }

    pub fn since(&self, start: usize) -> &'a str {
        &self.text[start..self.at]
    }

    /// The next byte that is not whitespace. A line feed is not skipped: it would split a JSON Line.
    #[inline]
    pub fn peek(&mut self) -> Option<u8> {
        loop {
            match self.byte() {
                Some(b' ' | b'\t' | b'\r') => self.at += 1,
                other => return other,
            }
        }
    }

    pub fn end(&mut self) -> Result<()> {
        match self.peek() {
            None => Ok(()),
            Some(_) => Err(expected("the end of the line", self.at)),
        }
    }

    /// Calls `member` with each name, for it to read the value.
    #[inline]
    pub fn object(
        &mut self,
        mut member: impl FnMut(&mut Self, Cow<'a, str>) -> Result<()>,
    ) -> Result<()> {
        self.list(b'{', b'}', |scanner| {
            let name = scanner.name()?;
            member(scanner, name)
        })
    }

    #[inline]
    pub fn list(
        &mut self,
        open: u8,
        close: u8,
        mut item: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.require(open)?;
        if self.take(close) {
            return Ok(());
        }
        loop {
            item(self)?;
            if !self.take(b',') {
                return self.require(close);
            }
        }
    }

    /// A member's name and its colon.
    #[inline]
    pub fn name(&mut self) -> Result<Cow<'a, str>> {
        let name = self.string()?;
        self.require(b':')?;
        Ok(name)
    }

    #[inline]
    pub fn string(&mut self) -> Result<Cow<'a, str>> {
        self.require(b'"')?;
        let (bytes, start) = (self.text.as_bytes(), self.at);
        let end = plain_end(bytes, start);
        if bytes.get(end) == Some(&b'"') {
            self.at = end + 1;
            return Ok(Cow::Borrowed(&self.text[start..end]));
        }
        self.advance(string_end::<false>(bytes, end))?;
        Ok(Cow::Owned(serde_json::from_str(self.since(start - 1))?))
    }

    /// Validates the next value, and gives its text.
    #[inline]
    pub fn value(&mut self) -> Result<&'a str> {
        let start = self.position();
        self.skip_value(0)?;
        Ok(self.since(start))
    }

    #[inline]
    pub fn take(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    #[inline]
    pub fn require(&mut self, byte: u8) -> Result<()> {
        if self.take(byte) { Ok(()) } else { Err(expected(char::from(byte), self.at)) }
    }

    pub fn null(&mut self) -> Result<()> {
        self.advance(literal_end(self.text.as_bytes(), self.at, "null"))
    }

    fn skip_value(&mut self, depth: u32) -> Result<()> {
        match self.peek() {
            Some(b'{' | b'[') if depth == MAX_DEPTH => {
                Err(anyhow!("JSON is nested more than {MAX_DEPTH} deep"))
            }
            Some(b'{') => self.list(b'{', b'}', |scanner| {
                scanner.require(b'"')?;
                scanner.advance(string_end::<false>(scanner.text.as_bytes(), scanner.at))?;
                scanner.require(b':')?;
                scanner.skip_value(depth + 1)
            }),
            Some(b'[') => self.list(b'[', b']', |scanner| scanner.skip_value(depth + 1)),
            _ => self.advance(scalar_end::<false>(self.text.as_bytes(), self.at)),
        }
    }

    /// Moves past a token.
    #[inline(always)]
    fn advance(&mut self, end: End) -> Result<()> {
        self.at = end.map_err(|Expected { what, at }| expected(what, at))?;
        Ok(())
    }

    #[inline]
    fn byte(&self) -> Option<u8> {
        self.text.as_bytes().get(self.at).copied()
    }
}

#[cold]
fn expected(what: impl std::fmt::Display, at: usize) -> Error {
    anyhow!("broken JSON: expected {what} at byte {at}")
}

#[inline]
pub(crate) fn write_string(text: &str, out: &mut String) {
    if !is_plain(text) {
        return write_escaped(text, out);
    }
    append_all(out, [Fixed("\""), Text(text), Fixed("\"")]);
}

#[cold]
fn write_escaped(text: &str, out: &mut String) {
    out.push_str(&serde_json::Value::from(text).to_string());
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn accepts(text: &str) -> bool {
        let mut scanner = Scanner::new(text);
        scanner.value().is_ok() && scanner.end().is_ok()
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(20_000))]

        #[test]
        fn accepts_what_serde_json_accepts(
            text in r#"([\[\]{}:,"\\ 01.é-]|"a"|"a":|null|true|e1 |\\u00e9|\\ud83d|\\ude00){0,7}"#
        ) {
            let reference = serde_json::from_str::<serde_json::Value>(&text).is_ok();
            prop_assert_eq!(accepts(&text), reference);
        }

        #[test]
        fn strings_come_back_whole(text in any::<String>(), control in 0u8..0x30) {
            let text = format!("{text}{}{text}", char::from(control));
            let mut json = String::new();
            write_string(&text, &mut json);
            prop_assert_eq!(&serde_json::from_str::<String>(&json).unwrap(), &text);
            prop_assert_eq!(Scanner::new(&json).string().unwrap(), text);
        }
    }

    #[test]
    fn refuses_deep_nesting() {
        assert!(accepts(&format!("{}{}", "[".repeat(100), "]".repeat(100))));
        let error = Scanner::new(&"[".repeat(1_000_000)).value().unwrap_err();
        assert_eq!(error.to_string(), "JSON is nested more than 100 deep");
    }
}
