//! Sends batches, each with the position and the tables' notes as of its end.

use std::time::{Duration, Instant};

use anyhow::Result;
use cdc_core::config::TableSelector;
use cdc_source_kit::Batcher;

use crate::note::Ledger;
use crate::place::Place;

/// How often a position is stored that has only passed other tables' changes.
const INTERVAL: Duration = Duration::from_secs(1);

pub struct Dispatch<'o> {
    pub batcher: &'o mut Batcher,
    pub place: Place,
    pub ledger: Ledger,
    tables: TableSelector,
    sent: Option<Place>,
    flushed_at: Instant,
}

impl<'o> Dispatch<'o> {
    pub fn new(
        batcher: &'o mut Batcher,
        place: Place,
        ledger: Ledger,
        tables: TableSelector,
    ) -> Self {
        Self { batcher, place, ledger, tables, sent: None, flushed_at: Instant::now() }
    }

    /// Ends the batch, unless it would say nothing new.
    pub fn flush(&mut self) -> Result<()> {
        if self.has_news() || self.sent.as_ref() != Some(&self.place) {
            if self.sent.is_none() || self.ledger.has_changed() {
                let frozen = self.ledger.departed().iter().filter(|name| self.tables.has(name));
                self.batcher.run().observer.frozen_tables(&frozen.collect::<Vec<_>>());
            }
            self.batcher.split = self.place.within.is_some();
            self.ledger.store(self.batcher)?;
            self.batcher.end_batch(serde_json::to_value(&self.place)?)?;
            self.sent = Some(self.place.clone());
        }
        self.flushed_at = Instant::now();
        Ok(())
    }

    /// Between transactions.
    pub fn flush_if_due(&mut self, is_idle: bool) -> Result<()> {
        let is_due = self.batcher.is_full(true) || self.flushed_at.elapsed() >= INTERVAL;
        if is_due || (is_idle && self.has_news()) { self.flush() } else { Ok(()) }
    }

    /// Waits until all so far is checkpointed.
    pub fn drain(&mut self) -> Result<()> {
        self.flush().and_then(|()| self.batcher.drain())
    }

    fn has_news(&self) -> bool {
        let ends_split = self.batcher.split && self.place.within.is_none();
        self.batcher.has_events() || self.ledger.has_changed() || ends_split
    }
}
