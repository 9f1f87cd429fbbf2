//! `cdc-run status`: what a running pipeline says, or else its state folder.

use std::path::Path;

use anyhow::Result;
use jiff::Timestamp;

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
    let folder =
        [LIVE, REPLAY].map(|mode| state_dir.join(mode)).into_iter().find(|own| own.exists());
    let status = Status {
        pipeline: name,
        ..folder.map(|own| of_folder(&own)).transpose()?.unwrap_or_default()
    };
    let json = || serde_json::to_string_pretty(&status).map_err(anyhow::Error::from);
    Ok(print::write(&if as_json { json()? + "\n" } else { status.to_string() })?)
}

fn of_folder(folder: &Path) -> Result<Status> {
    let mut status = Status::left_in(folder);
    status.phase = match control::look(folder)? {
        Look::Running(json) => return Ok(serde_json::from_str(&json)?),
        Look::Starting => Phase::Starting,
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
