//! The keys that every `[source]` section has.

use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::SignedDuration;

use crate::config::{Place, Selector};

pub fn require_tables(tables: &Selector, place: &Place) -> Result<()> {
    ensure!(
        !tables.takes_all(),
        "{place}: the source has no `tables`; for all of a schema, write [\"shop.*\"]"
    );
    Ok(())
}

pub fn read_timeout(
    given: Option<SignedDuration>,
    default: Duration,
    place: &Place,
) -> Result<Duration> {
    let timeout = given.map_or(Ok(default), Duration::try_from).unwrap_or_default();
    ensure!(
        (1..=86_400_000).contains(&timeout.as_millis()),
        "{}: `timeout` must be from 1ms to 24h",
        place.of("timeout")
    );
    Ok(timeout)
}
