//! Defines and parses the lines of a capture file, which records in JSON Lines what Oracle
//! returned.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::mined_row::MinedRow;
use crate::reread::ReadTime;
use crate::table::TableDefinition;

pub const VERSION: u32 = 1;

pub enum CaptureLine<'a> {
    Header(CaptureHeader),
    Table(TableDefinition),
    Row(SnapshotRow<'a>),
    Cut(Cut),
    Read(ReadTime, ReadRow<'a>),
    Mined(MinedRow<'a>),
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub struct CaptureHeader {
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
    /// `None` while no change of the table counts yet.
    pub scn: Option<u64>,
    /// The table's snapshot starts again, so its targets are emptied.
    #[serde(default)]
    pub empties: bool,
}

/// Some of a row's columns, as they were read for the next commit.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub struct ReadRow<'a> {
    pub owner: String,
    pub table_name: String,
    #[serde(borrow)]
    pub key: Vec<&'a RawValue>,
    /// `None` if the row no longer existed.
    #[serde(borrow)]
    pub values: Option<&'a RawValue>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum TaggedLine<'a> {
    Capture(CaptureHeader),
    Table(TableDefinition),
    #[serde(borrow)]
    Row(SnapshotRow<'a>),
    Cut(Cut),
    #[serde(borrow)]
    Lobs(ReadRow<'a>),
    #[serde(borrow)]
    Before(ReadRow<'a>),
}

/// The name of the line's only member, if that is one of the tags. A mined row has no tag.
pub fn tag(line: &[u8]) -> Option<&'static str> {
    let name = line.strip_prefix(b"{")?.trim_ascii_start().strip_prefix(b"\"")?;
    let is =
        |tag: &&str| name.strip_prefix(tag.as_bytes()).is_some_and(|rest| rest.starts_with(b"\""));
    ["CAPTURE", "TABLE", "ROW", "CUT", "LOBS", "BEFORE"].into_iter().find(is)
}

pub fn parse(line: &[u8]) -> Result<CaptureLine<'_>> {
    let text = str::from_utf8(line)
        .context("the line is not UTF-8; a capture is uncompressed JSON Lines in UTF-8")?;
    ensure!(text.starts_with('{'), "the line is not a JSON object");
    if tag(line).is_none() {
        ensure!(
            !cdc_source_kit::capture::has_header(line),
            "this is a capture of another kind of source, which an Oracle source cannot replay"
        );
        return serde_json::from_str(text).map(CaptureLine::Mined).map_err(|error| explain(&error));
    }
    Ok(match serde_json::from_str(text).map_err(|error| explain(&error))? {
        TaggedLine::Capture(CaptureHeader { version: Some(version), .. }) if version > VERSION => {
            bail!("the capture has version {version}, from a newer cdc-run; run that release")
        }
        TaggedLine::Capture(header) => CaptureLine::Header(header),
        TaggedLine::Table(definition) => CaptureLine::Table(definition),
        TaggedLine::Row(row) => CaptureLine::Row(row),
        TaggedLine::Cut(cut) => CaptureLine::Cut(cut),
        TaggedLine::Lobs(row) => CaptureLine::Read(ReadTime::AfterCommit, row),
        TaggedLine::Before(row) => CaptureLine::Read(ReadTime::BeforeCommit, row),
    })
}

/// Leaves out serde_json's line number, which is always 1.
fn explain(error: &serde_json::Error) -> anyhow::Error {
    let message = error.to_string().replace(" at line 1 column ", " at column ");
    if error.is_eof() { anyhow!("the line is cut short: {message}") } else { anyhow!(message) }
}
