//! Lists and drops the events that were set aside.

use cdc_core::stdout::{self, StdoutClosed};
use cdc_store::DeadLetters;
use tracing::info;

use crate::{Definition, Failure, LIVE, REPLAY, control};

/// Prints them, a replay's after a live run's.
pub fn list_dead_letters(Definition { state_dir, .. }: &Definition) -> Result<(), Failure> {
    let list = |mode| DeadLetters::read(&state_dir.join(mode), |line, _| stdout::write(line));
    match [LIVE, REPLAY].into_iter().try_for_each(list) {
        Err(error) if !error.is::<StdoutClosed>() => Err(Failure::Run(error)),
        _ => Ok(()),
    }
}

/// Deletes them. A run that is under way pauses for a moment.
pub fn drop_dead_letters(Definition { state_dir, .. }: &Definition) -> Result<(), Failure> {
    let (folders, mut count) = ([LIVE, REPLAY].map(|mode| state_dir.join(mode)), 0);
    for folder in folders.iter().filter(|folder| folder.exists()) {
        let _exclusive = control::take_from_run(folder)?;
        count += DeadLetters::rewrite(folder, None, |_, _| false)?;
    }
    info!("dead letters dropped: {count}");
    Ok(())
}
