//! What the program offers to pipeline files.

use std::path::Path;

use anyhow::Result;
use cdc_core::config::{PipelineText, Section};
use cdc_core::event::Position;
use cdc_sink_kit::SinkConnector;
use cdc_source_kit::{OpenSource, SourceConnector, SourceSetup, capture};
use cdc_wasm_host::StockPlugins;

/// Reads a pipeline file, or translates a job into one, with notes for the user.
type ReadPipeline = fn(&Path) -> Result<(PipelineText, Vec<String>)>;

#[derive(Clone, Copy)]
pub struct Registry {
    pub sources: &'static [SourceConnector],
    pub sinks: &'static [SinkConnector],
    pub stock_plugins: StockPlugins,
    pub read_pipeline: ReadPipeline,
}

impl Registry {
    /// Takes the section's `type`.
    pub fn source_of(&self, section: &mut Section) -> Result<&'static SourceConnector> {
        section.take_type(self.sources, |connector| connector.name)
    }

    pub fn configure_source(
        &self,
        mut section: Section,
        setup: &SourceSetup,
    ) -> Result<OpenSource> {
        let connector = self.source_of(&mut section)?;
        match setup.replay {
            Some(path) if !connector.has_capture_format => capture::configure(section, path),
            _ => (connector.configure)(section, setup),
        }
    }

    /// Any source's position, for people.
    pub fn describe_position(&self, position: &Position) -> String {
        let described = capture::describe_position(position).or_else(|| {
            self.sources.iter().find_map(|source| (source.describe_position)(position))
        });
        described.unwrap_or_else(|| position.to_string())
    }
}
