//! Describes a kind of source to the program's registry of connectors.

use std::path::Path;

use anyhow::Result;
use cdc_core::config::{Section, SectionSchema};
use cdc_core::event::Position;

use crate::OpenSource;

/// Ends the refusal of an option that needs a capture, for a source that has none.
pub const ONLY_FOR_CAPTURES: &str = "is only for captures of an Oracle source; to try this \
    pipeline and write nothing, run it with --print";

/// One `type` of `[source]`. Each source's crate has one, and the program lists them.
pub struct SourceConnector {
    pub name: &'static str,
    /// Adds the section's keys, other than `type` and `tables`.
    pub schema: fn(SectionSchema) -> SectionSchema,
    /// Reads those keys and `tables`, without connecting to a server.
    pub configure: fn(Section, &SourceSetup) -> Result<OpenSource>,
    /// Formats a position for people, or gives None if it is another kind of source's.
    pub describe_position: fn(&Position) -> Option<String>,
    /// What [`Source::is_shared`](crate::Source::is_shared) will say.
    pub is_shared: bool,
    /// Whether the source accepts [`SourceSetup::replay`].
    pub replays_captures: bool,
}

pub struct SourceSetup<'s> {
    pub pipeline: &'s str,
    /// The folder that the pipeline file's paths are relative to.
    pub folder: &'s Path,
    /// A capture to read in place of the server.
    pub replay: Option<&'s Path>,
}
