//! Sends batches, each with the position and the tables' notes as of its end.

use anyhow::Result;
use cdc_core::config::TableSelector;
use cdc_source_kit::Batcher;

use super::note::Ledger;
use super::progress::Progress;
use super::recorder::Recorder;

pub struct Dispatch<'o> {
    pub batcher: &'o mut Batcher,
    pub progress: Progress,
    pub ledger: Ledger,
    pub tables: TableSelector,
    pub recorder: Option<Recorder>,
    /// The start SCN of the latest batch's position.
    pub sent_start: Option<u64>,
}

impl Dispatch<'_> {
    /// Ends the batch, unless it would say nothing new. While tables are idle, only a new start
    /// SCN is worth a write.
    pub fn flush(&mut self) -> Result<()> {
        let start = Some(self.progress.place.start);
        let split = !self.progress.place.within.is_empty();
        let is_same = (self.sent_start, self.batcher.split) == (start, split);
        if !self.batcher.has_events() && !self.ledger.has_changed() && is_same {
            return Ok(());
        }
        if self.sent_start.is_none() || self.ledger.has_changed() {
            let departed = self.ledger.departed().iter();
            let frozen =
                departed.filter(|name| self.tables.has(name) && self.ledger.is_frozen(name));
            self.batcher.run().observer.frozen_tables(&frozen.collect::<Vec<_>>());
        }
        (self.sent_start, self.batcher.split) = (start, split);
        self.ledger.store(self.batcher)?;
        self.batcher.end_batch(self.progress.position()?)
    }

    pub fn flush_if_full(&mut self, at_commit: bool) -> Result<()> {
        if self.batcher.is_full(at_commit) { self.flush() } else { Ok(()) }
    }

    /// Waits until all so far is checkpointed.
    pub fn drain(&mut self) -> Result<()> {
        self.flush().and_then(|()| self.batcher.drain())
    }

    pub fn record(&mut self, write: impl FnOnce(&mut Recorder) -> Result<()>) -> Result<()> {
        self.recorder.as_mut().map_or(Ok(()), write)
    }

    pub fn is_recording_done(&self) -> bool {
        self.recorder.as_ref().is_some_and(Recorder::is_full)
    }
}
