//! Implements the steps that the shared snapshot driver calls.

use std::time::{Duration, Instant};

use anyhow::{Error, Result};
use cdc_core::RESYNC;
use cdc_core::retry::Retry;
use cdc_postgres_client as client;
use cdc_source_kit::snapshot::{Emitter, Readiness, RoundOutcome, SnapshotSource};
use jiff::Timestamp;
use plugin_sdk::TableName;

use super::snapshot::RETRY_DELAY;
use super::{PostgresStream, WAIT};
use crate::catalog::oid_array;
use crate::chunk::Chunk;
use crate::position::{Lsn, WalPosition};
use crate::session::{LOCK_NOT_AVAILABLE, Session};
use crate::table_state::PostgresTableState;

const CATCH_UP_TRIES: usize = 10;
/// The stream has caught up once doing so takes no longer than this.
const CAUGHT_UP_WITHIN: Duration = Duration::from_millis(500);
/// The driver gets a turn at the first commit after so many messages.
const MESSAGES_PER_STEP: usize = 1_000;
const SLOT_IN_USE: &str = "55006";
const NO_SUCH_OBJECT: &str = "42704";

pub fn is_transient(error: &Error) -> bool {
    client::is_transient(error) || client::error_code(error) == Some(SLOT_IN_USE)
}

impl<'b> SnapshotSource<'b> for PostgresStream<'b> {
    type Position = WalPosition;
    type TableState = PostgresTableState;
    type Chunk = Chunk;

    const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);

    fn emitter(&mut self) -> &mut Emitter<'b, WalPosition, PostgresTableState> {
        &mut self.emitter
    }

    fn is_finished(&self) -> bool {
        self.is_finished
    }

    fn prepare_round(&mut self) -> Result<bool> {
        if !self.is_between_transactions() {
            return Ok(false);
        }
        self.advance_to(self.emitter.position.lsn)?;
        if self.is_finished {
            return Ok(false);
        }
        self.advance_slot_if_due()?;
        match self.read_catalog_if_due() {
            Err(error) if client::error_code(&error) == Some(LOCK_NOT_AVAILABLE) => {}
            outcome => outcome?,
        }
        // The stream waits for a preload, which would wait for the stream to reach the DDL. Changes
        // that no longer fit are then made up for as missed ones.
        if self.emitter.tables.is_preloading() {
            self.apply_catalog_up_to(Lsn(u64::MAX))?;
        }
        let is_snapshotting = self.emitter.tables.is_snapshotting();
        if !is_snapshotting {
            self.emitter.batcher.run().observer.snapshot_pending(&[]);
        }
        Ok(is_snapshotting)
    }

    fn estimate_rows(&mut self, table: &TableName) -> Option<u64> {
        let leaves = oid_array(self.emitter.tables.get(table)?.definition.leaves.keys());
        let query = format!(
            "SELECT sum(reltuples::bigint) FROM pg_class WHERE oid = ANY({leaves}) AND reltuples >= 0"
        );
        self.session.row(&query).ok().and_then(|[rows]| rows.parse().ok())
    }

    fn readiness(&self, table: &TableName, is_preload: bool) -> Readiness {
        match self.emitter.tables.get(table) {
            // Nothing else would make the driver wait.
            Some(_) if is_preload => Readiness::Ready,
            Some(state) if !state.has_missed_changes && !self.snapshot_state.is_delayed(table) => {
                // Its one view would hold up the others for all its length.
                if state.definition.key.is_empty() {
                    Readiness::ReadyAlone
                } else {
                    Readiness::Ready
                }
            }
            _ => Readiness::NotReady,
        }
    }

    /// This keeps views open for little longer than their chunks take.
    fn catch_up(&mut self) -> Result<()> {
        for _ in 0..CATCH_UP_TRIES {
            let (began, (_, end)) = (Instant::now(), self.end_of_wal()?);
            self.stream_to(end)?;
            if began.elapsed() < CAUGHT_UP_WITHIN {
                break;
            }
        }
        Ok(())
    }

    fn open_chunks(
        &mut self,
        tables: &[TableName],
        is_preload: bool,
        sessions: &mut Vec<Session>,
    ) -> Result<Vec<Option<Chunk>>> {
        let chunks = self.open_round(tables, is_preload, sessions)?;
        if is_preload && chunks.iter().all(Option::is_none) {
            self.shutdown.sleep(RETRY_DELAY)?;
        }
        Ok(chunks)
    }

    fn has_key(&self, table: &TableName) -> bool {
        self.emitter.tables.get(table).is_some_and(|state| !state.definition.key.is_empty())
    }

    fn send_truncate(&mut self, table: &TableName) -> Result<()> {
        self.truncate_targets(table, true)
    }

    fn send_rows(&mut self, chunk: &Chunk, rows: &[&str]) -> Result<()> {
        self.send_chunk_rows(&chunk.table, rows)
    }

    fn chunk_finished(&mut self, chunk: &Chunk, _is_last: bool) -> Result<()> {
        let state = self.emitter.tables.edit(&chunk.table.name)?;
        (state.is_unsent, state.copied_at) =
            (false, chunk.table.key.is_empty().then(|| chunk.view.clone()));
        Ok(())
    }

    fn chunk_failed(&mut self, chunk: &Chunk, _: &mut Session, error: Error) -> Result<()> {
        Err(error.context(format!("cannot copy {}", chunk.table.name)))
    }

    fn read_log(&mut self, round: RoundOutcome) -> Result<()> {
        // The next round reads the WAL itself.
        if self.is_finished || round == RoundOutcome::ChunksRead {
            return self.emitter.flush();
        }
        let is_busy = self.emitter.tables.is_snapshotting()
            || self.pending.is_some()
            || self.snapshot_state.awaits_publication;
        let is_at_end = |stream: &Self| stream.stop_at.is_some_and(|end| stream.has_reached(end));
        if !self.has_wal {
            self.end_of_wal().and_then(|(_, end)| self.stream_to(end))?;
        }
        if !is_busy && is_at_end(self) {
            self.is_finished = true;
            return Ok(());
        }
        if !self.has_wal {
            return Ok(self.shutdown.sleep(RETRY_DELAY)?);
        }
        for count in 0.. {
            let has_come = self.read_next_message(if is_busy { RETRY_DELAY } else { WAIT })?;
            if !self.is_between_transactions() {
                continue;
            }
            if !has_come
                && self
                    .reader
                    .as_ref()
                    .is_some_and(|reader| reader.received >= self.emitter.position.lsn)
            {
                self.emitter.batcher.run().observer.read_until(Timestamp::now());
            }
            if !has_come
                || count >= MESSAGES_PER_STEP
                || is_busy
                || self.is_finished
                || is_at_end(self)
                || Instant::now() >= self.confirm_due
            {
                break;
            }
        }
        Ok(())
    }

    fn recover(&mut self, error: Error, retry: &mut Retry) -> Result<()> {
        self.snapshot_state.end_round();
        if client::error_code(&error) == Some(NO_SUCH_OBJECT) {
            return Err(anyhow::anyhow!(
                "the WAL cannot be decoded: {error:#}. To go on, {RESYNC}"
            ));
        }
        self.emitter.flush()?;
        self.reconnect(error, retry)?;
        // A table may have been left waiting for a catalog that could not be read.
        (self.catalog_due, self.snapshot_state.catalog_view) = (Instant::now(), None);
        Ok(())
    }
}
