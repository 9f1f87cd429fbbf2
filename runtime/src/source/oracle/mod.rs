//! Oracle, through LogMiner.
//!
//! ```text
//! capture ─► decoder ─► transaction ─► changes ─► reorder ─► events
//!            (rows)     (undo)         (redo text, LOBs)
//! ```

mod capture;
mod catalog;
mod changes;
mod column;
mod decoder;
mod events;
mod image;
mod lob;
mod raw;
mod redo;
mod reorder;
mod replay;
mod row;
mod table;
mod transaction;
mod value;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use self::replay::Replay;
use super::Source;
use crate::config::{Secret, Section, Selector};

/// The settings of a connection, which a replay checks and does not need.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
#[expect(dead_code, reason = "a replay makes no connection")]
struct Keys {
    connect: Option<String>,
    pdb: Option<String>,
    user: Option<String>,
    password: Option<Secret>,
    start: Option<Start>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
#[expect(dead_code, reason = "a replay begins where its capture does")]
enum Start {
    Snapshot,
    Latest,
    Scn(u64),
}

pub fn open(
    mut section: Section,
    pipeline: &str,
    replay: Option<&Path>,
) -> Result<Box<dyn Source>> {
    let place = section.place().clone();
    section.expand_variables(|key| key == "tables")?;
    let tables = Selector::take_from(&mut section)?;
    section.read::<Keys>()?;
    ensure!(
        !tables.takes_all(),
        "{place}: the source has no `tables`; for all of a schema, write [\"shop.*\"]"
    );
    let path = replay.with_context(|| {
        format!(
            "{place}: this release cannot connect to Oracle; give it a capture with --replay FILE"
        )
    })?;
    Ok(Box::new(Replay::open(path, pipeline, tables)?))
}
