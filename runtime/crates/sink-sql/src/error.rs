//! Turns a driver's errors into those that the engine retries or reports.

use std::time::Duration;

use anyhow::{Error, Result};
use cdc_core::retry::{FIRST_DELAY, backoff, retry_briefly};
use cdc_sink_kit::{MustReopen, TransientError};

use crate::dialect::{Dialect, ErrorClass};

const CONFLICT_RETRIES: usize = 5;
const CONFLICT_MAX_DELAY: Duration = Duration::from_millis(500);

pub fn is_transient<D: Dialect>(error: &Error) -> bool {
    matches!(D::classify(error), Some(ErrorClass::Transient | ErrorClass::Conflict))
}

pub fn failed_with<D: Dialect, T>(result: &Result<T>, class: ErrorClass) -> bool {
    result.as_ref().is_err_and(|error| D::classify(error) == Some(class))
}

/// For what the engine does not retry in a command or a first run. It can deadlock with other
/// pipelines, or with DDL, over a position table.
pub async fn retry_conflicts<D: Dialect, T>(attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let delays = backoff(FIRST_DELAY, CONFLICT_MAX_DELAY).take(CONFLICT_RETRIES);
    let is_conflict = |error: &Error| D::classify(error) == Some(ErrorClass::Conflict);
    retry_briefly(delays, is_conflict, attempt).await.map_err(to_sink_error::<D>)
}

/// Flattens a driver's error, and marks it if the whole transaction can be tried again.
pub fn to_sink_error<D: Dialect>(error: Error) -> Error {
    if D::classify(&error).is_none() {
        return error;
    }
    // A driver's errors often repeat their causes.
    let mut causes: Vec<String> = error.chain().map(ToString::to_string).collect();
    causes.dedup_by(|later, earlier| earlier.contains(later.as_str()));
    let text = causes.join(": ");
    if is_transient::<D>(&error) { TransientError(text).into() } else { Error::msg(text) }
}

/// After a lost reply to DDL, the table's name and types are not known until the sink looks again.
pub fn to_ddl_error<D: Dialect>(error: Error) -> Error {
    match to_sink_error::<D>(error).downcast() {
        Ok(TransientError(cause)) => MustReopen(cause).into(),
        Err(error) => error,
    }
}
