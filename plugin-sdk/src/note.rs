//! Carries a plugin's note to the host as a line of output, and back as one of the plugin's files.

use anyhow::Result;

use crate::Row;

pub(crate) const NOTE_LINE: &str = r#"{"note":"#;
/// The name of that file.
pub const NOTE_FILE: &str = "\0note";

/// The note, if this line of output is one.
pub fn note_in(line: &str) -> Option<Result<String>> {
    line.starts_with(NOTE_LINE).then(|| Row::parse(line)?.get("note"))
}
