//! Validates the settings that several sources' `[source]` sections have in common.

use std::time::Duration;

use anyhow::{Result, ensure};
use cdc_core::config::{ConfigLocation, TableSelector};
use jiff::SignedDuration;

pub fn require_tables(tables: &TableSelector, location: &ConfigLocation) -> Result<()> {
    ensure!(
        !tables.takes_all(),
        "{location}: the source has no `tables`; for all of a schema, write [\"shop.*\"]"
    );
    Ok(())
}

pub fn read_timeout(
    given: Option<SignedDuration>,
    default: Duration,
    location: &ConfigLocation,
) -> Result<Duration> {
    let timeout = given.map_or(Ok(default), Duration::try_from).unwrap_or_default();
    ensure!(
        (1..=86_400_000).contains(&timeout.as_millis()),
        "{}: `timeout` must be from 1ms to 24h",
        location.of("timeout")
    );
    Ok(timeout)
}
