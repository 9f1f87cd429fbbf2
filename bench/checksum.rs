//! Computes a checksum of the rows that changes leave, whatever their order and number formatting.

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Context, Result};
use plugin_sdk::Row;
use xxhash_rust::xxh3::xxh3_64;

use crate::orders::Change;
use crate::process::measure_with;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RowChecksum {
    rows: i64,
    digest: u64,
}

impl RowChecksum {
    /// `row` gives each image's JSON, or none for one that is dropped.
    pub fn of_changes(
        changes: impl Iterator<Item = Change>,
        row: impl Fn(crate::orders::Order) -> Option<String>,
    ) -> Result<Self> {
        let mut checksum = Self::default();
        for Change { before, after } in changes {
            for (sign, image) in [(-1, before), (1, after)] {
                image.and_then(&row).map(|json| checksum.add(sign, &json)).transpose()?;
            }
        }
        Ok(checksum)
    }

    /// Runs a pipeline, and returns the checksum of what it prints.
    pub fn printed_by(command: &mut Command) -> Result<Self> {
        let mut reader = None;
        measure_with(command.stdout(Stdio::piped()), |child| {
            let output = child.stdout.take().context("no pipe")?;
            reader = Some(thread::spawn(|| Self::default().with_events(output)));
            Ok(())
        })?;
        reader.and_then(|reader| reader.join().ok()).context("the reader crashed")?
    }

    /// Adds JSON Lines that have `before` and `after`.
    pub fn with_events(mut self, events: impl Read) -> Result<Self> {
        for line in BufReader::new(events).lines() {
            let line = line?;
            let event = Row::parse(&line)?;
            for (sign, member) in [(-1, "before"), (1, "after")] {
                let image = event.exact(member).filter(|image| !image.is_null());
                image.map(|image| self.add(sign, image.json())).transpose()?;
            }
        }
        Ok(self)
    }

    pub fn add(&mut self, sign: i64, row: &str) -> Result<()> {
        let row = Row::parse(row)?;
        let fields = row.iter().map(|(name, value)| format!("{name}={}", value.canonical()));
        let sum = fields.fold(0, |sum: u64, field| sum.wrapping_add(xxh3_64(field.as_bytes())));
        let digest = xxh3_64(&sum.to_le_bytes()).wrapping_mul(sign.cast_unsigned());
        (self.rows, self.digest) = (self.rows + sign, self.digest.wrapping_add(digest));
        Ok(())
    }

    pub fn require(self, expected: Self, whose: &str) -> Result<()> {
        anyhow::ensure!(self == expected, "{whose} result is wrong: {self:?}, not {expected:?}");
        Ok(())
    }
}
