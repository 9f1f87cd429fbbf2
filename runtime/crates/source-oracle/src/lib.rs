//! The Oracle source reads changes through LogMiner, from a live database or a recorded capture.
//!
//! ```text
//! live ────┬─► decoder ─► transaction ─► commit: changes ─► reorder ─► reread ─► events
//! replay ──┘   (rows)     (undo, spill)          (redo text, LOBs)
//! ```

mod capture;
mod catalog;
mod changes;
mod column;
mod commit;
mod decoder;
mod document;
mod entries;
mod events;
#[doc(hidden)]
pub mod fuzz;
mod image;
mod live;
mod lob;
mod net;
mod plain;
mod player;
mod raw;
mod recorded;
mod redo;
mod refresh;
mod reorder;
mod replay;
mod reread;
mod row;
mod sent;
mod settings;
mod stop;
mod table;
mod timing;
mod transaction;
mod value;

use std::path::Path;

use anyhow::Result;
use cdc_core::config::Section;
use cdc_source_kit::OpenSource;
use cdc_source_kit::{SourceConnector, SourceSetup};

use self::live::Live;
pub use self::live::{Recording, describe, record};
use self::replay::Replay;
pub use self::settings::Keys;
use self::settings::Settings;
pub use self::timing::time_decoding;

pub const CONNECTOR: SourceConnector = SourceConnector {
    name: "oracle",
    schema: |schema| schema.with::<Keys>(),
    configure,
    describe_position: describe,
    is_shared: false,
    replays_captures: true,
};

fn configure(
    section: Section,
    &SourceSetup { pipeline, replay, .. }: &SourceSetup,
) -> Result<OpenSource> {
    let pipeline = pipeline.to_owned();
    let Some(path) = replay.map(Path::to_owned) else {
        let settings = Settings::read(section)?;
        return Ok(Box::new(move |memory, findings| {
            Ok(Box::new(Live::open(settings, &pipeline, memory, findings)?))
        }));
    };
    let tables = Settings::read_tables(section)?;
    Ok(Box::new(move |memory, _| {
        Ok(Box::new(Replay::open(&path, &pipeline, tables, memory.folder)?))
    }))
}
