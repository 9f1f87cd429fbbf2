//! Implements the steps that the shared snapshot driver calls.

use std::time::{Duration, Instant};

use anyhow::{Error, Result};
use cdc_core::message;
use cdc_core::retry::Retry;
use cdc_source_kit::snapshot::{Emitter, Readiness, RoundOutcome, SnapshotSource};
use plugin_sdk::TableName;

use super::chunk::Chunk;
use super::snapshot::SnapshotState;
use super::{MysqlStream, is_transient};
use crate::cascade::CachedTable;
use crate::position::BinlogPosition;
use crate::server::{Server, Session, catalog};
use crate::table_state::{MysqlTableState, record_bad_dates};

const CATCH_UP_TRIES: usize = 10;
/// The stream has caught up once doing so takes no longer than this.
const CAUGHT_UP_WITHIN: Duration = Duration::from_millis(200);
const RETENTION_INTERVAL: Duration = Duration::from_secs(60);

impl<'b> SnapshotSource<'b> for MysqlStream<'b> {
    type Position = BinlogPosition;
    type TableState = MysqlTableState;
    type Chunk = Chunk;

    const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);

    fn emitter(&mut self) -> &mut Emitter<'b, BinlogPosition, MysqlTableState> {
        &mut self.emitter
    }

    fn is_finished(&self) -> bool {
        self.is_finished
    }

    fn prepare_round(&mut self) -> Result<bool> {
        self.finish_at_until();
        if self.is_finished {
            return Ok(false);
        }
        if Instant::now() >= self.retention_due {
            self.retention_due = Instant::now() + RETENTION_INTERVAL;
            let session = &mut self.client.session;
            let retention = Server::read(session)?.retention(session)?;
            self.emitter.batcher.run().observer.log_retention(retention.seconds());
        }
        if self.emitter.tables.is_preloading() {
            return Ok(true);
        }
        self.can_read_tables =
            self.emitter.position.partial.is_none() && Instant::now() >= self.tables_wait_until;
        if self.can_read_tables {
            self.probe_tables()?;
            self.may_have_snapshot |= !self.catalog_reads.is_empty();
            self.read_catalog()?;
        }
        if self.can_read_tables && self.may_have_snapshot {
            self.prune_cached_rows()?;
            self.make_up_for_missed_changes()?;
        }
        Ok(self.can_read_tables && self.may_have_snapshot)
    }

    fn has_rows_to_cache(&self) -> bool {
        self.tables_to_cache().is_some()
    }

    fn cache_rows(&mut self, throttle: &mut dyn FnMut(usize) -> Result<()>) -> Result<()> {
        let Some((tables, is_whole)) = self.tables_to_cache() else { return Ok(()) };
        self.load_cache(&tables, is_whole, throttle).map(drop)
    }

    fn estimate_rows(&mut self, table: &TableName) -> Option<u64> {
        catalog::estimate_rows(&mut self.client.session, table).ok()
    }

    fn readiness(&self, table: &TableName, is_preload: bool) -> Readiness {
        match self.emitter.tables.get(table).and_then(|state| state.definition.as_ref()) {
            None => Readiness::NotReady,
            Some(_)
                if !is_preload && (self.catalog_reads.contains(table) || !self.is_known(table)) =>
            {
                Readiness::NotReady
            }
            // The stream must stand exactly at a keyless table's read view.
            Some(definition) if definition.key.is_empty() => Readiness::ReadyAlone,
            Some(_) => Readiness::Ready,
        }
    }

    /// This keeps read views open for little longer than their chunks take.
    fn catch_up(&mut self) -> Result<()> {
        for _ in 0..CATCH_UP_TRIES {
            let (began, end) = (Instant::now(), self.client.end_of_log()?);
            self.stream_to(&end)?;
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
        let chunks = match is_preload {
            true => self.open_preload_chunks(tables, sessions)?,
            false => self.open_snapshot_chunks(tables, sessions)?,
        };
        for (_, session) in chunks.iter().zip(sessions).filter(|(chunk, _)| chunk.is_none()) {
            session.end_view()?;
        }
        self.set_snapshot_origin().map(|()| chunks)
    }

    fn has_key(&self, table: &TableName) -> bool {
        let definition = self.emitter.tables.get(table).and_then(|state| state.definition.as_ref());
        definition.is_some_and(|definition| !definition.key.is_empty())
    }

    fn send_truncate(&mut self, table: &TableName) -> Result<()> {
        self.forget_layouts();
        self.truncate_targets(table, true).map(drop)
    }

    fn send_rows(&mut self, chunk: &Chunk, rows: &[&str]) -> Result<()> {
        let table = &chunk.query.table;
        record_bad_dates(&mut self.emitter.tables, table)?;
        self.refresh_cached_rows(&table.name, rows)?;
        self.note_rows_sent(&table.name)?;
        rows.iter().try_for_each(|row| {
            self.emitter.batcher.push_change(self.writer.snapshot_row(&table.names, row)?)
        })
    }

    fn chunk_finished(&mut self, chunk: &Chunk, is_last: bool) -> Result<()> {
        if !is_last {
            return Ok(());
        }
        self.cascades.edit(&chunk.query.table.name, self.emitter.batcher, CachedTable::end_refresh)
    }

    fn chunk_failed(&mut self, chunk: &Chunk, _: &mut Session, error: Error) -> Result<()> {
        Err(error.context(format!("cannot copy {}", chunk.query.table.name)))
    }

    fn read_log(&mut self, round: RoundOutcome) -> Result<()> {
        // An idle server's heartbeat ends this wait within a second.
        if let RoundOutcome::Delayed(_) = round {
            return self.read_next_item();
        }
        // The next round reads the binlog itself.
        if round != RoundOutcome::Idle || self.is_finished {
            return self.emitter.flush();
        }
        if self.can_read_tables {
            (self.may_have_snapshot, self.snapshot_state) = (false, SnapshotState::default());
            if self.stop_at.as_ref().is_some_and(|stop_at| self.has_reached(stop_at))
                && self.catalog_reads.is_empty()
            {
                self.emitter.batcher.run().observer.read_until(self.started_at);
                self.is_finished = true;
                return Ok(());
            }
        }
        self.read_next_item()
    }

    fn recover(&mut self, mut error: Error, retry: &mut Retry) -> Result<()> {
        (self.reader, self.round_changes, self.cache_load, self.snapshot_state) =
            Default::default();
        while is_transient(&error) {
            self.emitter.flush()?;
            retry.wait(message::describe(&error))?;
            match self.reconnect() {
                Ok(()) => return Ok(()),
                Err(next) => error = next,
            }
        }
        Err(error)
    }
}
