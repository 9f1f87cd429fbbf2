//! The capture file: JSON Lines of what Oracle returned.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::row::MinedRow;
use super::table::TableDefinition;
use crate::event::MAX_EVENT_BYTES;

pub const VERSION: u32 = 1;
pub const MAX_LINE_BYTES: usize = MAX_EVENT_BYTES + (1 << 20);
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub enum Line<'a> {
    Header(Header),
    Table(TableDefinition),
    Row(SnapshotRow<'a>),
    Cut(Cut),
    Lobs(Lobs<'a>),
    Mined(MinedRow<'a>),
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub struct Header {
    pub version: Option<u32>,
    pub db: Option<String>,
    /// The zone of the server's clock, in which `TIMESTAMP` is given.
    pub server_time_zone: Option<String>,
    pub db_time_zone: Option<String>,
    pub characterset: Option<String>,
    pub nchar_characterset: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub struct SnapshotRow<'a> {
    pub owner: String,
    pub table_name: String,
    pub scn: u64,
    pub timestamp: Option<String>,
    #[serde(borrow)]
    pub values: &'a RawValue,
}

/// From here on, the table's changes count only in transactions that commit after `scn`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub struct Cut {
    pub owner: String,
    pub table_name: String,
    /// With none, no change counts yet.
    pub scn: Option<u64>,
    /// Its snapshot starts again.
    #[serde(default)]
    pub empties: bool,
}

/// A row's LOBs as they were read for the next commit.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub struct Lobs<'a> {
    pub owner: String,
    pub table_name: String,
    #[serde(borrow)]
    pub key: Vec<&'a RawValue>,
    /// None where the row was gone.
    #[serde(borrow)]
    pub values: Option<&'a RawValue>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Tagged<'a> {
    Capture(Header),
    Table(TableDefinition),
    #[serde(borrow)]
    Row(SnapshotRow<'a>),
    Cut(Cut),
    #[serde(borrow)]
    Lobs(Lobs<'a>),
}

/// The name of a line's only member, where that says what the line is.
pub fn tag(line: &[u8]) -> Option<&'static str> {
    let name = line.strip_prefix(b"{")?.trim_ascii_start().strip_prefix(b"\"")?;
    let is =
        |tag: &&str| name.strip_prefix(tag.as_bytes()).is_some_and(|rest| rest.starts_with(b"\""));
    ["CAPTURE", "TABLE", "ROW", "CUT", "LOBS"].into_iter().find(is)
}

pub fn parse(line: &[u8]) -> Result<Line<'_>> {
    let text = str::from_utf8(line)
        .context("the line is not UTF-8; a capture is uncompressed JSON Lines in UTF-8")?;
    ensure!(text.starts_with('{'), "the line is not a JSON object");
    if tag(line).is_none() {
        return serde_json::from_str(text).map(Line::Mined).map_err(|error| explain(&error));
    }
    Ok(match serde_json::from_str(text).map_err(|error| explain(&error))? {
        Tagged::Capture(Header { version: Some(version), .. }) if version > VERSION => {
            bail!("the capture has version {version}, from a newer cdc-run; run that release")
        }
        Tagged::Capture(header) => Line::Header(header),
        Tagged::Table(definition) => Line::Table(definition),
        Tagged::Row(row) => Line::Row(row),
        Tagged::Cut(cut) => Line::Cut(cut),
        Tagged::Lobs(lobs) => Line::Lobs(lobs),
    })
}

/// serde_json would call every line the first.
fn explain(error: &serde_json::Error) -> anyhow::Error {
    let message = error.to_string().replace(" at line 1 column ", " at column ");
    if error.is_eof() { anyhow!("the line is cut short: {message}") } else { anyhow!(message) }
}

/// Reads the lines that are not blank.
pub struct Reader {
    input: BufReader<File>,
    buffer: Vec<u8>,
    /// Of the latest line, from 1.
    pub number: u64,
    /// False for a pipe, which can be read only once and may keep its reader waiting.
    pub is_file: bool,
    /// The latest line is to be given again.
    repeat: bool,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        let kind = file.metadata()?.file_type();
        ensure!(!kind.is_dir(), "{} is a folder, not a capture file", path.display());
        let input = BufReader::with_capacity(256 << 10, file);
        Ok(Self { input, buffer: Vec::new(), number: 0, is_file: kind.is_file(), repeat: false })
    }

    /// Moves to the next line, and says whether there is one.
    pub fn advance(&mut self) -> Result<bool> {
        while !std::mem::take(&mut self.repeat) {
            self.buffer.clear();
            if (&mut self.input)
                .take(MAX_LINE_BYTES as u64 + 1)
                .read_until(b'\n', &mut self.buffer)?
                == 0
            {
                return Ok(false);
            }
            self.number += 1;
            ensure!(self.buffer.len() <= MAX_LINE_BYTES, "the line is longer than 33 MiB");
            self.repeat = !self.line().is_empty();
        }
        Ok(true)
    }

    pub fn line(&self) -> &[u8] {
        self.buffer.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.buffer).trim_ascii()
    }

    pub fn step_back(&mut self) {
        self.repeat = true;
    }

    pub fn may_wait(&self) -> bool {
        !self.is_file && !self.repeat && !self.input.buffer().trim_ascii_start().contains(&b'\n')
    }
}
