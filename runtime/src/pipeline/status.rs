//! `cdc-run status`: what a running pipeline says, or else its state folder.

use std::path::Path;

use anyhow::{Context, Result};
use jiff::Timestamp;
use tracing::info;

use super::control::{self, Look};
use super::{Failure, LIVE, REPLAY};
use crate::checkpoint::DeadLetters;
use crate::config::{self, PipelineFile};
use crate::monitor::{Phase, Status};
use crate::sink::print;

/// A pipeline that has only been replayed is shown as that.
pub fn status(path: &Path, as_json: bool) -> Result<(), Failure> {
    let text = config::read_text(path).map_err(Failure::Config)?;
    let PipelineFile { name, state_dir, .. } =
        PipelineFile::parse(path, &text).map_err(Failure::Config)?;
    let has = |mode| {
        let folder = state_dir.join(mode);
        let exists =
            folder.try_exists().with_context(|| format!("cannot read {}", folder.display()));
        exists.map(|exists| exists.then_some(folder))
    };
    let folder = has(LIVE)?.or(has(REPLAY)?);
    if folder.is_none() {
        info!("there is no state in {}", state_dir.display());
    }
    let status = folder.map(|own| of_folder(&own)).transpose()?.unwrap_or_default();
    let status = Status { pipeline: name, ..status };
    let json = || serde_json::to_string_pretty(&status).map_err(anyhow::Error::from);
    Ok(print::write(&if as_json { json()? + "\n" } else { status.to_string() })?)
}

fn of_folder(folder: &Path) -> Result<Status> {
    let mut status = Status::left_in(folder);
    status.phase = match control::look(folder)? {
        Look::Running(json) => return Ok(serde_json::from_str(&json)?),
        Look::Starting if status.phase == Phase::Starting => return Ok(status),
        Look::Starting => Phase::Starting,
        Look::Silent => Phase::NotAnswering,
        Look::Held => Phase::Held,
        Look::Stopped(None) => return Ok(Status::default()),
        Look::Stopped(Some(checkpoint)) => {
            status.take_checkpoint(&checkpoint);
            if checkpoint.mark.is_some() {
                status.take_transforms(&checkpoint.transforms);
            }
            Phase::Stopped
        }
    };
    (status.waits_for, status.progress, status.changes_per_second, status.dead_letters) =
        Default::default();
    DeadLetters::read(folder, |_, _| {
        status.dead_letters += 1;
        Ok(())
    })?;
    status.measure(Timestamp::now());
    Ok(status)
}
