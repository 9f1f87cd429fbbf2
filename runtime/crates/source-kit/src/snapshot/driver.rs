//! The loop that alternates snapshot rounds with the change log, and what it needs of a source.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result};
use cdc_core::observer::SOURCE;
use cdc_core::retry::{FIRST_DELAY, MAX_DELAY, Retry};
use plugin_sdk::TableName;
use tracing::info;

use super::rate_limit::RateLimit;
use super::readers::{ChunkMessage, ChunkReader, read_in_parallel};
use super::{Emitter, LogPosition, SnapshotLimits, TableState};
use crate::UnloggedChange;

/// A database with a change log, whose tables can be read in chunks with no lock.
///
/// The driver reads every table whose [`TableState`] has a snapshot in progress, whoever began it:
/// a first run, DDL, or [`TableStates::restart_snapshot`](super::TableStates::restart_snapshot).
/// It chooses each round's tables, reads their chunks in parallel, sends a pending truncate before
/// a table's rows, stores the progress and reports it. Tables that are only preloaded into the
/// plugins come first, in silent batches, and the log is not read until they are done.
/// Under a rate limit it has the log read between rounds, until the next one is due.
///
/// The source reconciles chunks with its log: **no row of a chunk may be older than a change that
/// was already sent for it, and every change that a chunk lacks must still be to come.**
///
/// All methods are called on the source's one thread, so no change is sent during a chunk. A method
/// that waits must fail soon after the run's shutdown is requested.
pub trait SnapshotSource<'b> {
    type Position: LogPosition;
    type TableState: TableState;
    type Chunk: ChunkReader;

    /// The longest delay of the [`Retry`] that [`recover`](Self::recover) gets.
    const MAX_RETRY_DELAY: Duration = MAX_DELAY;

    fn emitter(&mut self) -> &mut Emitter<'b, Self::Position, Self::TableState>;

    /// Whether the run is over. It is asked before each round, and between a chunk's rows.
    fn is_finished(&self) -> bool;

    /// Begins each step, and says whether a round may be read now. While tables are preloaded the
    /// answer must be yes.
    fn prepare_round(&mut self) -> Result<bool> {
        Ok(true)
    }

    /// Whether the next round is to fill the source's row cache. Such rounds come after a preload,
    /// and before any other snapshot.
    fn has_rows_to_cache(&self) -> bool {
        false
    }

    /// Is such a round. `throttle` is told of the rows as they are read, and waits as the rate
    /// limit asks.
    fn cache_rows(&mut self, _throttle: &mut dyn FnMut(usize) -> Result<()>) -> Result<()> {
        Ok(())
    }

    /// The server's estimate of the table's rows. It is only shown to the user.
    fn estimate_rows(&mut self, table: &TableName) -> Option<u64>;

    /// Whether the next round can read this table, whose snapshot is in progress.
    fn readiness(&self, table: &TableName, is_preload: bool) -> Readiness;

    /// May read the log before a round's tables are chosen. It is not called for a preload.
    fn catch_up(&mut self) -> Result<()> {
        Ok(())
    }

    /// Gets a consistent read of each table from its last key on. The chunk at an index is read on
    /// the connection at that index. A table with no chunk is tried again in a later round.
    ///
    /// `connections` is kept from round to round, and emptied after an error or when no table is
    /// left. A source that sends changes from here must first call [`truncate_if_pending`].
    fn open_chunks(
        &mut self,
        tables: &[TableName],
        is_preload: bool,
        connections: &mut Vec<Connection<'b, Self>>,
    ) -> Result<Vec<Option<Self::Chunk>>>;

    /// Whether the table has a key, as far as is known.
    fn has_key(&self, table: &TableName) -> bool;

    /// Sends the truncate that precedes a table's snapshot. It must not end the batch.
    fn send_truncate(&mut self, table: &TableName) -> Result<()>;

    /// Sends an event for each row. It must not end the batch, as the progress is stored afterwards.
    fn send_rows(&mut self, chunk: &Self::Chunk, rows: &[&str]) -> Result<()>;

    /// Follows a chunk's last row. With `is_last`, the table's snapshot is complete.
    fn chunk_finished(&mut self, _chunk: &Self::Chunk, _is_last: bool) -> Result<()> {
        Ok(())
    }

    /// Is called once all of the round's readers have ended. If it succeeds, a later round goes on
    /// after the last row that was sent.
    fn chunk_failed(
        &mut self,
        chunk: &Self::Chunk,
        connection: &mut Connection<'b, Self>,
        error: Error,
    ) -> Result<()>;

    /// Ends each step: sends the log's next changes, or returns at once to let another round run.
    fn read_log(&mut self, round: RoundOutcome) -> Result<()>;

    /// Gets the error of any step. If it succeeds, the next step begins from the emitter's position.
    fn recover(&mut self, error: Error, _retry: &mut Retry) -> Result<()> {
        Err(error)
    }
}

type Connection<'b, S> = <<S as SnapshotSource<'b>>::Chunk as ChunkReader>::Connection;

#[derive(Clone, Copy, PartialEq)]
pub enum Readiness {
    /// The log must be read further first.
    NotReady,
    Ready,
    /// The table needs a round to itself. Such tables take turns once no other is ready.
    ReadyAlone,
}

#[derive(Clone, Copy, PartialEq)]
pub enum RoundOutcome {
    /// There was no round, or no table was ready.
    Idle,
    /// Tables were ready, but the source opened no chunk.
    NoChunks,
    ChunksRead,
    /// The rate limit holds the next round back for this long. A snapshot is still in progress, and
    /// the source should wait for its log, though not for more than a second beyond that.
    Delayed(Duration),
}

/// Runs the source until it is finished, fails, or is shut down.
pub fn run<'b, S: SnapshotSource<'b>>(source: &mut S, limits: SnapshotLimits) -> Result<()> {
    let rate_limit = RateLimit::new(limits.rows_per_second, Instant::now());
    let outcome = Driver { source, limits, rate_limit, connections: Vec::new(), rounds: 0 }.run();
    // What came before an error is valid, and is delivered.
    outcome.and(source.emitter().flush())
}

/// Empties the table's targets, if its snapshot has to begin with that. Where rows have a key, the
/// snapshot can overwrite them instead, and a backfill then removes the others.
pub fn truncate_if_pending<'b>(
    source: &mut impl SnapshotSource<'b>,
    table: &TableName,
) -> Result<()> {
    let (has_key, emitter) = (source.has_key(table), source.emitter());
    let is_due = std::mem::take(&mut emitter.tables.progress_mut(table)?.needs_truncate);
    if !is_due || (has_key && emitter.batcher.request_backfill(table, UnloggedChange::Rows)) {
        return Ok(());
    }
    source.send_truncate(table)
}

struct Driver<'s, 'b, S: SnapshotSource<'b>> {
    source: &'s mut S,
    limits: SnapshotLimits,
    rate_limit: RateLimit,
    connections: Vec<Connection<'b, S>>,
    /// Counts rounds, so that the tables which are read alone take turns.
    rounds: usize,
}

impl<'b, S: SnapshotSource<'b>> Driver<'_, 'b, S> {
    fn run(mut self) -> Result<()> {
        let run = self.source.emitter().batcher.run().clone();
        let mut retry = Retry::new(&run, SOURCE).with_delays(FIRST_DELAY, S::MAX_RETRY_DELAY);
        while !self.source.is_finished() {
            run.shutdown.check()?;
            match self.step() {
                Ok(()) => retry.succeeded(),
                Err(error) => {
                    // An open read may block DDL on the server for as long as the recovery takes.
                    self.connections.clear();
                    self.source.recover(error, &mut retry)?;
                }
            }
        }
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        if !self.source.prepare_round()? {
            return self.source.read_log(RoundOutcome::Idle);
        }
        let round = self.round()?;
        let emitter = self.source.emitter();
        match (emitter.tables.is_preloading(), round) {
            (true, RoundOutcome::Delayed(delay)) => {
                Ok(emitter.batcher.run().shutdown.sleep(delay)?)
            }
            (true, _) => Ok(()),
            (false, _) => self.source.read_log(round),
        }
    }

    fn round(&mut self) -> Result<RoundOutcome> {
        if let Some(delay) = self.rate_limit.delay(Instant::now())
            && (self.source.emitter().tables.is_snapshotting() || self.source.has_rows_to_cache())
        {
            return Ok(RoundOutcome::Delayed(delay));
        }
        self.report_pending_tables();
        let is_preload = self.source.emitter().tables.is_preloading();
        if !is_preload && self.source.has_rows_to_cache() {
            let shutdown = self.source.emitter().batcher.run().shutdown.clone();
            self.source.cache_rows(&mut |rows| self.rate_limit.throttle(rows, &shutdown))?;
            return Ok(RoundOutcome::ChunksRead);
        }
        if self.choose_tables(is_preload).is_empty() {
            self.connections.clear();
            return Ok(RoundOutcome::Idle);
        }
        if !is_preload {
            self.source.catch_up()?;
        }
        self.rounds += 1;
        let tables = self.choose_tables(is_preload);
        self.source.emitter().set_silent(is_preload)?;
        let outcome = self.read_tables(&tables, is_preload);
        let flushed = self.source.emitter().set_silent(false);
        outcome.and_then(|outcome| flushed.map(|()| outcome))
    }

    fn report_pending_tables(&mut self) {
        let Emitter { batcher, tables, .. } = self.source.emitter();
        let observer = batcher.run().observer.clone();
        let pending: Vec<_> = tables.snapshots().map(|(name, _)| name.clone()).collect();
        observer.snapshot_pending(&Vec::from_iter(&pending));
        for table in pending.iter().filter(|table| observer.wants_snapshot_estimate(table)) {
            observer.snapshot_estimate(table, self.source.estimate_rows(table));
        }
    }

    fn choose_tables(&mut self, is_preload: bool) -> Vec<TableName> {
        let snapshots = self.source.emitter().tables.snapshots();
        let pending = snapshots.filter(|(_, progress)| progress.silent == is_preload);
        let (mut together, mut alone) = (Vec::new(), Vec::new());
        for table in pending.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            match self.source.readiness(&table, is_preload) {
                Readiness::NotReady => {}
                Readiness::Ready => together.push(table),
                Readiness::ReadyAlone => alone.push(table),
            }
        }
        if together.is_empty() && !alone.is_empty() {
            return vec![alone.swap_remove(self.rounds % alone.len())];
        }
        together.truncate(self.limits.connections);
        together
    }

    fn read_tables(&mut self, tables: &[TableName], is_preload: bool) -> Result<RoundOutcome> {
        let source = &mut *self.source;
        let chunks = source.open_chunks(tables, is_preload, &mut self.connections)?;
        let mut readers: Vec<_> = (chunks.iter().zip(&mut self.connections))
            .filter_map(|(chunk, connection)| Some((chunk.as_ref()?, connection)))
            .collect();
        if readers.is_empty() {
            return Ok(RoundOutcome::NoChunks);
        }
        readers.iter().try_for_each(|(chunk, _)| truncate_if_pending(source, chunk.table()))?;
        let (mut failures, shutdown) =
            (Vec::new(), source.emitter().batcher.run().shutdown.clone());
        read_in_parallel(&mut readers, self.limits, |index, chunk, message| {
            match message {
                ChunkMessage::Rows { rows, last_key } => {
                    let rows = rows.rows();
                    // A keyless table is one query, which only a slow reader can hold back.
                    match last_key.is_empty() {
                        true => self.rate_limit.throttle(rows.len(), &shutdown)?,
                        false => self.rate_limit.count(rows.len(), Instant::now()),
                    }
                    send_rows(source, chunk, &rows, last_key)?;
                }
                ChunkMessage::End { is_last } => finish_chunk(source, chunk, is_last)?,
                ChunkMessage::Failed(error) => failures.push((index, error)),
            }
            let is_finished = source.is_finished();
            Ok(if is_finished { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        for (index, error) in failures {
            let (chunk, connection) = &mut readers[index];
            source.chunk_failed(chunk, connection, error)?;
        }
        Ok(RoundOutcome::ChunksRead)
    }
}

fn send_rows<'b, S: SnapshotSource<'b>>(
    source: &mut S,
    chunk: &S::Chunk,
    rows: &[&str],
    last_key: Vec<String>,
) -> Result<()> {
    let (table, is_keyless) = (chunk.table(), last_key.is_empty());
    // With no key to go on from, a snapshot that is cut off starts again behind a truncate. That is
    // set first, as the rows before a bad one are delivered too.
    source.emitter().tables.progress_mut(table)?.needs_truncate = is_keyless;
    source.send_rows(chunk, rows).with_context(|| format!("cannot copy {table}"))?;
    let emitter = source.emitter();
    emitter.tables.progress_mut(table)?.last_key = (!is_keyless).then_some(last_key);
    emitter.batcher.run().observer.snapshot_rows_read(table, rows.len());
    emitter.flush_if_due(false)
}

fn finish_chunk<'b, S: SnapshotSource<'b>>(
    source: &mut S,
    chunk: &S::Chunk,
    is_last: bool,
) -> Result<()> {
    if is_last {
        info!("{} is read in full", chunk.table());
        *source.emitter().tables.edit(chunk.table())?.snapshot_mut() = None;
    }
    source.chunk_finished(chunk, is_last)
}
