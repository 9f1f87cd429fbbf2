//! Scans redo text for names, keywords and literals.

use std::borrow::Cow;

use anyhow::{Context, Error, Result, anyhow, ensure};
use memchr::memchr;

use super::{Literal, Pairs};

/// Functions whose first argument is the value.
const CONVERSIONS: [&str; 13] = [
    "TO_DATE",
    "TO_TIMESTAMP",
    "TO_TIMESTAMP_TZ",
    "TO_TIMESTAMP_ITZ",
    "TO_BINARY_FLOAT",
    "TO_BINARY_DOUBLE",
    "TO_CLOB",
    "TO_NCLOB",
    "TO_NCHAR",
    "TO_YMINTERVAL",
    "TO_DSINTERVAL",
    "XMLTYPE",
    "CHARTOROWID",
];

#[derive(Clone)]
pub struct Scanner<'a> {
    text: &'a str,
    rest: &'a str,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, rest: text }
    }

    /// What is left, from the next token on.
    #[inline]
    pub fn rest(&mut self) -> &'a str {
        match self.rest.as_bytes() {
            [..=b' ' | b'/' | b'-', ..] => self.skip_blanks(),
            _ => self.rest,
        }
    }

    fn skip_blanks(&mut self) -> &'a str {
        loop {
            self.rest = self.rest.trim_ascii_start();
            let comment = match self.rest.as_bytes() {
                [b'/', b'*', ..] => self.rest[2..].split_once("*/"),
                [b'-', b'-', ..] => self.rest.split_once('\n').or(Some(("", ""))),
                _ => None,
            };
            match comment {
                Some((_, rest)) => self.rest = rest,
                None => return self.rest,
            }
        }
    }

    pub fn advance(&mut self, bytes: usize) {
        self.rest = &self.rest[bytes..];
    }

    /// The error has an offset and none of the text, which is the user's data.
    pub fn expected(&self, what: &str) -> Error {
        anyhow!(
            "the redo text cannot be read: expected {what} at byte {}",
            self.text.len() - self.rest.len()
        )
    }

    #[inline]
    pub fn take(&mut self, mark: &str) -> bool {
        self.rest().strip_prefix(mark).map(|rest| self.rest = rest).is_some()
    }

    #[inline]
    pub fn require(&mut self, mark: &str) -> Result<()> {
        if self.take(mark) { Ok(()) } else { Err(self.expected(mark)) }
    }

    /// A keyword or an unquoted name; empty if there is none.
    pub fn word(&mut self) -> &'a str {
        let in_word =
            |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'#' | 0x80..);
        let (word, rest) = self.rest().split_at(self.rest.bytes().take_while(in_word).count());
        self.rest = rest;
        word
    }

    pub fn take_word(&mut self, word: &str) -> bool {
        let mut ahead = self.clone();
        ahead.word().eq_ignore_ascii_case(word).then(|| *self = ahead).is_some()
    }

    pub fn require_word(&mut self, word: &str) -> Result<()> {
        if self.take_word(word) { Ok(()) } else { Err(self.expected(word)) }
    }

    /// A name in double quotes, which no Oracle name can hold.
    pub fn quoted_name(&mut self) -> Result<&'a str> {
        self.require("\"")?;
        let end =
            memchr(b'"', self.rest.as_bytes()).ok_or_else(|| self.expected("the end of a name"))?;
        let name = &self.rest[..end];
        self.advance(end + 1);
        Ok(name)
    }

    /// Skips `"OWNER"."TABLE"` and the alias `a`.
    pub fn table(&mut self) -> Result<()> {
        self.quoted_name()?;
        if self.take(".") {
            self.quoted_name()?;
        }
        self.take_word("a");
        Ok(())
    }

    pub fn column(&mut self) -> Result<&'a str> {
        self.take("a.");
        self.quoted_name()
    }

    /// The conditions of a `where`, if one comes next, without that on the ROWID.
    pub fn conditions(&mut self) -> Result<Pairs<'a>> {
        let mut pairs = Vec::new();
        let mut more = self.take_word("where");
        while more {
            pairs.extend(self.condition(Self::literal)?);
            more = self.take_word("and");
        }
        Ok(pairs)
    }

    fn condition(
        &mut self,
        literal: fn(&mut Self) -> Result<Literal<'a>>,
    ) -> Result<Option<(&'a str, Literal<'a>)>> {
        let name = self.condition_column()?;
        let value = if self.is_null()? { Literal::Null } else { literal(self)? };
        Ok(name.map(|name| (name, value)))
    }

    /// `None` for the ROWID.
    pub fn condition_column(&mut self) -> Result<Option<&'a str>> {
        self.take("a.");
        if self.rest().starts_with('"') {
            self.quoted_name().map(Some)
        } else {
            self.require_word("ROWID").map(|()| None)
        }
    }

    /// Skips `IS NULL`, or else the `=` before a value.
    pub fn is_null(&mut self) -> Result<bool> {
        if self.take("=") {
            return Ok(false);
        }
        self.require_word("IS").and_then(|()| self.require_word("NULL")).map(|()| true)
    }

    pub fn literal(&mut self) -> Result<Literal<'a>> {
        let mut ahead = self.clone();
        if self.rest().starts_with('\'') || ahead.take_word("UNISTR") {
            return self.joined_text().map(Literal::Text);
        }
        if self.rest.starts_with(|c: char| c.is_ascii_digit() || matches!(c, '-' | '+' | '.')) {
            let in_number =
                |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'+' | b'.');
            let number = &self.rest[..self.rest.bytes().take_while(in_number).count()];
            self.advance(number.len());
            return Ok(Literal::Text(number.into()));
        }
        let (mut call, word) = (self.clone(), self.word());
        let is = |name: &str| word.eq_ignore_ascii_case(name);
        if is("NULL") {
            Ok(Literal::Null)
        } else if CONVERSIONS.iter().any(|name| is(name)) {
            self.first_argument().map(Literal::Text)
        } else if is("HEXTORAW") {
            hex_bytes(&self.first_argument()?).map(Literal::Bytes)
        } else if is("EMPTY_CLOB") || is("EMPTY_BLOB") {
            self.require("(").and_then(|()| self.require(")")).map(|()| Literal::Empty)
        } else if is("LM_EMPTY_STRING") {
            Ok(Literal::Empty)
        } else if is("TIMESTAMP") || is("DATE") {
            self.string().map(Literal::Text)
        } else if is("TRUE") || is("FALSE") {
            Ok(Literal::Text(word.into()))
        } else if is("Unsupported") {
            self.take_word("Type");
            Ok(Literal::Unknown)
        } else if call.skip_call().is_some() {
            *self = call;
            Ok(Literal::Unknown)
        } else {
            Err(self.expected("a value"))
        }
    }

    /// Skips `NAME(…)` or `"OWNER"."TYPE"(…)`, whatever its arguments.
    fn skip_call(&mut self) -> Option<()> {
        loop {
            if self.word().is_empty() {
                self.quoted_name().ok()?;
            }
            if !self.take(".") {
                break;
            }
        }
        let mut depth = self.take("(").then_some(1_usize)?;
        while depth > 0 {
            match self.rest().chars().next()? {
                '\'' => drop(self.string().ok()?),
                '"' => _ = self.quoted_name().ok()?,
                mark => {
                    depth = depth + usize::from(mark == '(') - usize::from(mark == ')');
                    self.advance(mark.len_utf8());
                }
            }
        }
        Some(())
    }

    fn first_argument(&mut self) -> Result<Cow<'a, str>> {
        self.require("(")?;
        let text = self.joined_text()?;
        while self.take(",") {
            self.string()?;
        }
        self.require(")").map(|()| text)
    }

    /// Strings and `UNISTR` calls joined by `||`, between which a surrogate pair may be cut.
    fn joined_text(&mut self) -> Result<Cow<'a, str>> {
        let mut units = Vec::new();
        loop {
            if self.rest().starts_with('\'') {
                let text = self.string()?;
                if units.is_empty() && !self.rest().starts_with("||") {
                    return Ok(text);
                }
                units.extend(text.encode_utf16());
            } else {
                self.require_word("UNISTR").and_then(|()| self.require("("))?;
                unescape(&self.string()?, &mut units)
                    .ok_or_else(|| self.expected("\\XXXX in UNISTR"))?;
                self.require(")")?;
            }
            if !self.take("||") {
                return String::from_utf16(&units)
                    .map(Cow::Owned)
                    .context("the text is not valid Unicode");
            }
        }
    }

    pub fn string(&mut self) -> Result<Cow<'a, str>> {
        self.require("'")?;
        let (bytes, mut end, mut doubled) = (self.rest.as_bytes(), 0, false);
        loop {
            end +=
                memchr(b'\'', &bytes[end..]).ok_or_else(|| self.expected("the end of a string"))?;
            if bytes.get(end + 1) != Some(&b'\'') {
                let text = &self.rest[..end];
                self.advance(end + 1);
                return Ok(if doubled { text.replace("''", "'").into() } else { text.into() });
            }
            (end, doubled) = (end + 2, true);
        }
    }

    pub fn number(&mut self) -> Result<usize> {
        self.word().parse().map_err(|_| self.expected("a whole number"))
    }

    pub fn end(&mut self) -> Result<()> {
        self.take(";");
        ensure!(self.rest().is_empty(), self.expected("the end"));
        Ok(())
    }
}

pub fn hex_bytes(digits: &str) -> Result<Vec<u8>> {
    hex::decode(digits).ok().context("HEXTORAW holds something other than pairs of hex digits")
}

fn unescape(mut text: &str, units: &mut Vec<u16>) -> Option<()> {
    while let Some((plain, escape)) = text.split_once('\\') {
        units.extend(plain.encode_utf16());
        let (unit, rest) = match escape.strip_prefix('\\') {
            Some(rest) => (u16::from(b'\\'), rest),
            None => {
                let (digits, rest) =
                    escape.split_at_checked(4).filter(|(digits, _)| !digits.starts_with('+'))?;
                (u16::from_str_radix(digits, 16).ok()?, rest)
            }
        };
        units.push(unit);
        text = rest;
    }
    units.extend(text.encode_utf16());
    Some(())
}
