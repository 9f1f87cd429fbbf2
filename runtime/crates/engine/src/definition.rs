//! A pipeline file, and the source, transforms and sinks that it asks for.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use cdc_core::RunContext;
use cdc_core::config::{ConfigLocation, PipelineSections, PipelineText, WatchedFiles};
use cdc_sink_kit::{Route, Sink};
use cdc_source_kit::{OpenSource, SourceSetup};
use cdc_wasm_host::TransformConfig;
use tracing::info;

use crate::{Failure, Options, Registry};

/// A pipeline file as it was read. It is read only once, as it may be a pipe.
#[derive(Clone)]
pub struct Definition {
    pub name: String,
    pub state_dir: PathBuf,
    pub(crate) registry: Registry,
    pub(crate) text: PipelineText,
    /// The file, and in [`Components`] also those that its transforms name.
    pub(crate) files: WatchedFiles,
}

/// The configured parts of one run. None has reached a server yet.
pub struct Components {
    pub definition: Definition,
    pub location: ConfigLocation,
    pub source: OpenSource,
    pub transforms: Vec<TransformConfig>,
    pub sinks: Vec<(Route, Box<dyn Sink>)>,
    pub run: RunContext,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    AsConfigured,
    /// Whatever the source's `start` says.
    WithSnapshot,
}

impl Definition {
    pub fn read(registry: Registry, path: &Path) -> Result<Self, Failure> {
        let mut files = WatchedFiles::default();
        let (text, notes) =
            (registry.read_pipeline)(files.add(path.into())).map_err(Failure::Config)?;
        notes.iter().for_each(|note| info!("{note}"));
        let PipelineSections { name, state_dir, .. } =
            PipelineSections::parse(&text).map_err(Failure::Config)?;
        Ok(Self { name, state_dir, registry, text, files })
    }

    /// Its sections, yet to be read.
    pub fn file(&self) -> Result<PipelineSections<'_>> {
        PipelineSections::parse(&self.text)
    }

    pub(crate) fn state_folder(&self, options: &Options) -> PathBuf {
        self.state_dir.join(options.mode())
    }

    pub(crate) fn configure(
        &self,
        options: &Options,
        start: Start,
        run: RunContext,
    ) -> Result<Components> {
        let PipelineSections { folder, mut source, transforms, sinks, location, .. } =
            self.file()?;
        let (mut definition, registry) = (self.clone(), self.registry);
        let files = &mut definition.files;
        let transforms =
            TransformConfig::read_all(transforms, &folder, files, registry.stock_plugins)?;
        let sinks =
            cdc_sink_kit::build_sinks(sinks, registry.sinks, options.print, &location, &run)?;
        ensure!(
            !sinks.is_empty(),
            "{location}: there is no [[sink]]; add one, or run with --print"
        );
        if start == Start::WithSnapshot {
            source.take::<toml::Value>("start")?;
        }
        let replay = options.replay.as_deref();
        let setup = SourceSetup { pipeline: &self.name, folder: &folder, replay };
        let source = registry.configure_source(source, &setup)?;
        Ok(Components { definition, location, source, transforms, sinks, run })
    }
}
