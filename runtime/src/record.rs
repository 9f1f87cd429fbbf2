//! `cdc-run record`: writes a capture of the pipeline's source.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use cdc_core::config::{PipelineSections, SectionSchema, TableSelector, WatchedFiles};
use cdc_engine::{Definition, Failure};
use cdc_source_kit::capture::{CaptureWriter, Recording};
use cdc_source_kit::{OpenSource, SourceSetup};
use cdc_source_oracle::ScnRange;
use cdc_wasm_host::TransformConfig;
use clap::Args;
use tracing::warn;

use crate::author::Offline;
use crate::registry::REGISTRY;
use crate::stateless::StatelessSource;

#[derive(Args)]
pub struct Arguments {
    /// The pipeline file
    #[arg(value_name = "PIPELINE.toml")]
    pipeline: PathBuf,
    #[command(flatten)]
    recording: Recording,
    #[command(flatten)]
    scns: ScnRange,
}

pub fn run(arguments: &Arguments) -> Result<(), Failure> {
    let Arguments { pipeline, recording, scns } = arguments;
    let definition = Definition::read(REGISTRY, pipeline)?;
    let mut section = definition.file()?.source;
    let connector = REGISTRY.source_of(&mut section).map_err(Failure::Config)?;
    if connector.name == cdc_source_oracle::CONNECTOR.name {
        let recorded = cdc_source_oracle::record(section, &definition.name, recording, scns);
        return recorded.map_err(Failure::of_opening);
    }
    let (open, takes_snapshot) = configure(&definition, arguments).map_err(Failure::Config)?;
    section.expand_variables(|key| key == "tables").map_err(Failure::Config)?;
    let tables = TableSelector::take_from(&mut section).map_err(Failure::Config)?;
    let mut source = StatelessSource::open(open, recording.once)?;
    // Otherwise the transforms do not affect what is read. A plugin may be yet to be written.
    if (!takes_snapshot || connector.is_shared)
        && let Err(error) = serve_transforms(&mut source, &definition)
    {
        warn!("the capture may lack rows that a join needs, as the transforms fail: {error:#}");
    }
    let writer = CaptureWriter::create(&recording.output, &*source.source, &tables, recording.rows);
    let mut writer = writer?;
    let outcome = recording.run(&source.shutdown(), || source.read(|batch| writer.write(&batch)));
    Ok(outcome.and(writer.close())?)
}

/// Also says whether the source begins with a snapshot.
fn configure(definition: &Definition, arguments: &Arguments) -> Result<(OpenSource, bool)> {
    let PipelineSections { name, folder, mut source, .. } = definition.file()?;
    let (connector, location) = (REGISTRY.source_of(&mut source)?, source.location().of("type"));
    let Arguments { recording, scns, .. } = arguments;
    ensure!(!scns.is_given(), "{location}: --from-scn and --to-scn are only for an Oracle source");
    if recording.no_snapshot {
        ensure!(
            (connector.schema)(SectionSchema::default()).has_key("start"),
            "{location}: a {} source is read from its beginning, so it takes no --no-snapshot",
            connector.name
        );
        source.set("start", "latest");
    } else if recording.snapshot {
        source.take::<toml::Value>("start")?;
    }
    let takes_snapshot = !source.has_key("start");
    let setup = SourceSetup { pipeline: &name, folder: &folder, replay: None };
    Ok(((connector.configure)(source, &setup)?, takes_snapshot))
}

fn serve_transforms(source: &mut StatelessSource, definition: &Definition) -> Result<()> {
    let PipelineSections { transforms, folder, .. } = definition.file()?;
    let (files, stock) = (&mut WatchedFiles::default(), REGISTRY.stock_plugins);
    let transforms = TransformConfig::read_all(transforms, &folder, files, stock)?;
    let offline = Offline::start(&transforms, source.source.tables())?;
    source.serve(&offline)
}
