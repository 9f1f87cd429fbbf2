//! Turns stored text into Unicode exactly as the server would, and never puts `?` in its place.
//!
//! MySQL's tables differ from the web's for most Asian character sets, and several of its sets have
//! no other implementation, so all that are not Unicode are read from the server.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use cdc_mysql_client::quote_identifier;
use encoding_rs::{Encoding, GB18030, UTF_8, UTF_16BE, UTF_16LE};

use crate::server::{Server, Session};

/// GB18030's codes from here on are the planes above the first, in order.
const FIRST_ASTRAL_LEAD: u8 = 0x90;

pub enum Charset {
    Unicode(&'static Encoding),
    Utf32,
    Mapped(CharsetMapping),
}

pub struct CharsetMapping {
    name: String,
    /// By one or two bytes, as a big-endian number.
    short: Vec<Option<char>>,
    long: HashMap<u32, char>,
    keeps_ascii: bool,
}

/// The character sets that have been needed so far.
#[derive(Default)]
pub struct CharsetCache(HashMap<String, Arc<Charset>>);

pub struct CharsetLoader<'c> {
    pub loaded: &'c mut CharsetCache,
    pub server: &'c Server,
    /// With no session, only Unicode can be read.
    pub session: Option<&'c mut Session>,
}

impl CharsetLoader<'_> {
    pub fn get(&mut self, name: &str) -> Result<Arc<Charset>> {
        if let Some(charset) = self.loaded.0.get(name) {
            return Ok(charset.clone());
        }
        let charset = Arc::new(match name {
            // Labels can be in `binary`.
            "utf8mb4" | "utf8mb3" | "binary" => Charset::Unicode(UTF_8),
            "utf16" | "ucs2" => Charset::Unicode(UTF_16BE),
            "utf16le" => Charset::Unicode(UTF_16LE),
            "utf32" => Charset::Utf32,
            _ => Charset::Mapped(self.load(name)?),
        });
        self.loaded.0.insert(name.into(), charset.clone());
        Ok(charset)
    }

    fn load(&mut self, name: &str) -> Result<CharsetMapping> {
        // MySQL 5.7 has no WITH.
        let digits =
            (0..16).map(|digit| format!("SELECT {digit} n")).collect::<Vec<_>>().join(" UNION ");
        let bytes = |range: &str| {
            format!(
                "(SELECT DISTINCT h.n << 4 | l.n n FROM ({digits}) h, ({digits}) l WHERE h.n << 4 | l.n {range})"
            )
        };
        let (any, high, decimal) = (bytes(">= 0"), bytes("> 127"), bytes("BETWEEN 48 AND 57"));
        let mut codes = vec![format!("SELECT a.n AS code FROM {any} a")];
        let width = self.server.char_bytes(name)?;
        if width >= 2 {
            codes.push(format!("SELECT a.n << 8 | b.n FROM {high} a, {any} b"));
        }
        if width == 3 {
            codes.push(format!(
                "SELECT 143 << 16 | a.n << 8 | b.n FROM {} a, {any} b",
                bytes("> 160")
            ));
        }
        if width == 4 {
            codes.push(format!(
                "SELECT a.n << 24 | b.n << 16 | c.n << 8 | d.n FROM {} a, {decimal} b, {} c, {decimal} d",
                bytes("BETWEEN 129 AND 132"),
                bytes("> 128")
            ));
        }
        let converted =
            format!("CONVERT(CHAR(code USING {}) USING utf8mb4)", quote_identifier(name));
        let session = self.session.as_mut().context("there is no server to ask")?;
        let rows: Vec<(u32, Option<String>)> = session.rows(&format!(
            "SELECT code, {converted} FROM ({}) codes",
            codes.join(" UNION ALL ")
        ))?;
        let (mut short, mut long) = (vec![None; 1 << 16], HashMap::new());
        for (code, text) in rows {
            let is_replacement = |character: &char| match character {
                '?' => code != u32::from(b'?'),
                '\u{fffd}' => width == 1,
                _ => false,
            };
            let character = text.and_then(|text| text.parse().ok()).filter(|c| !is_replacement(c));
            match short.get_mut(code as usize) {
                Some(slot) => *slot = character,
                None => long.extend(character.map(|character| (code, character))),
            }
        }
        let keeps_ascii = (0..128_u8).all(|byte| short[usize::from(byte)] == Some(byte.into()));
        Ok(CharsetMapping { name: name.into(), short, long, keeps_ascii })
    }
}

impl Charset {
    pub fn decode<'b>(&self, bytes: &'b [u8]) -> Result<Cow<'b, str>> {
        const INVALID: &str = "its bytes are no valid Unicode text";
        match self {
            Self::Unicode(encoding) => {
                encoding.decode_without_bom_handling_and_without_replacement(bytes).context(INVALID)
            }
            Self::Utf32 => {
                let (units, rest) = bytes.as_chunks();
                ensure!(rest.is_empty(), INVALID);
                let text = units.iter().map(|unit| char::from_u32(u32::from_be_bytes(*unit)));
                text.collect::<Option<_>>().context(INVALID)
            }
            Self::Mapped(mapping) => mapping.decode(bytes),
        }
    }

    /// Decodes a statement, whose literals may be any bytes.
    pub fn decode_statement(&self, mut bytes: &[u8]) -> String {
        let Self::Mapped(mapping) = self else { return String::from_utf8_lossy(bytes).into() };
        let mut text = String::new();
        while !bytes.is_empty() {
            let (character, length) = mapping.first_character(bytes).unwrap_or(('\u{fffd}', 1));
            text.push(character);
            bytes = &bytes[length..];
        }
        text
    }
}

impl CharsetMapping {
    fn decode<'b>(&self, mut bytes: &'b [u8]) -> Result<Cow<'b, str>> {
        if self.keeps_ascii && bytes.is_ascii() {
            return Ok(str::from_utf8(bytes)?.into());
        }
        let mut text = String::with_capacity(bytes.len() * 2);
        while !bytes.is_empty() {
            let (character, length) = self.first_character(bytes).ok_or_else(|| {
                let start = hex::encode_upper(&bytes[..bytes.len().min(4)]);
                anyhow!("{} has no character for the bytes at 0x{start}", self.name)
            })?;
            text.push(character);
            bytes = &bytes[length..];
        }
        Ok(text.into())
    }

    /// The first character and its length in bytes. No code is a prefix of another.
    fn first_character(&self, bytes: &[u8]) -> Option<(char, usize)> {
        let mut code = 0;
        for (byte, length) in bytes.iter().zip(1..=4) {
            code = code << 8 | u32::from(*byte);
            let found = self.short.get(code as usize).copied();
            match found.unwrap_or_else(|| self.long.get(&code).copied()) {
                Some(character) => return Some((character, length)),
                None if code < 128 => return None,
                None => {}
            }
        }
        let astral = bytes.get(..4).filter(|code| code[0] >= FIRST_ASTRAL_LEAD)?;
        let text = GB18030.decode_without_bom_handling_and_without_replacement(astral)?;
        Some((text.parse().ok().filter(|_| self.name == "gb18030")?, 4))
    }
}
