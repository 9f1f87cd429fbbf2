//! Takes snapshots in rounds of chunks, each round as of a fresh SCN, with no lock.
//!
//! Changes to a table with a key count from its first chunk on. Those that a later chunk already
//! holds come again, and converge. A keyless table is read in one go, which gives an exact cut.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Error, Result, bail};
use cdc_core::RESYNC;
use cdc_core::observer::SOURCE;
use cdc_source_kit::snapshot::{
    ChunkReader, Emitter, Readiness, RoundOutcome, RowSender, SnapshotSource,
};
use plugin_sdk::TableName;

use super::connection::Session;
use super::errors::{ErrorAction, OracleRetry, TransientError, has_code, short_message};
use super::position::PositionTracker;
use super::select::ColumnSelection;
use super::stream::RedoStream;
use super::table_state::{OracleTableState, record_segments};
use super::{Components, layout, select};
use crate::table::CapturedTable;

#[derive(Default)]
pub struct SnapshotState {
    /// For each table, its failures since it last made progress.
    retries: BTreeMap<TableName, OracleRetry>,
    /// The SCN of the latest round. The targets are consistent once the stream has passed it.
    pub latest_scn: u64,
}

pub struct Chunk {
    table: Arc<CapturedTable>,
    scn: u64,
    /// The server's clock at the round's SCN.
    time: String,
    last_key: Option<Vec<String>>,
    rows: u32,
}

impl<'o> SnapshotSource<'o> for RedoStream<'o> {
    type Position = PositionTracker;
    type TableState = OracleTableState;
    type Chunk = Chunk;

    fn emitter(&mut self) -> &mut Emitter<'o, PositionTracker, OracleTableState> {
        &mut self.emitter
    }

    fn is_finished(&self) -> bool {
        self.has_reached_end || self.recorder.is_full()
    }

    fn estimate_rows(&mut self, table: &TableName) -> Option<u64> {
        let Components { session, dictionary, .. } = &mut self.components;
        dictionary.estimate_rows(session.connection().ok()?, table).ok()?
    }

    fn readiness(&self, table: &TableName, is_preload: bool) -> Readiness {
        match is_preload || !self.poller.awaits_ddl(table) {
            true => Readiness::Ready,
            false => Readiness::NotReady,
        }
    }

    fn open_chunks(
        &mut self,
        tables: &[TableName],
        is_preload: bool,
        sessions: &mut Vec<Session>,
    ) -> Result<Vec<Option<Chunk>>> {
        sessions.resize_with(tables.len(), || self.components.session.sibling(None));
        // One at a time, so that a changed password is tried once.
        sessions.iter_mut().try_for_each(|session| session.with_retries(|_| Ok(())))?;
        let Components { session, dictionary, .. } = &mut self.components;
        let states = tables.iter().filter_map(|name| self.emitter.tables.get(name));
        let uncut = states.filter(|state| state.cut.is_none());
        let uncut: Vec<u64> = uncut.filter_map(|state| state.definition.object_id).collect();
        let (segments, (scn, time), present) = session.with_retries(|connection| {
            let segments = (!uncut.is_empty()).then(|| dictionary.segments(connection, &uncut));
            let segments = segments.transpose()?.unwrap_or_default();
            Ok((segments, connection.now()?, dictionary.describe(connection, tables)?))
        })?;
        record_segments(&mut self.emitter.tables, &segments)?;
        self.snapshots.latest_scn = scn;

        let mut chunks = Vec::new();
        for name in tables {
            let table = self.captured_table(name);
            let fits = |table: &Arc<CapturedTable>| {
                present.iter().any(|definition| layout::is_same(definition, &table.definition))
            };
            match table.filter(fits) {
                Some(table) => chunks.push(Some(self.begin_chunk(table, scn, &time)?)),
                None if is_preload => {
                    bail!("{name} was altered while the plugins were loading it; {RESYNC}")
                }
                None => self.poller.recheck_soon(name),
            }
        }
        Ok(chunks)
    }

    fn has_key(&self, table: &TableName) -> bool {
        self.captured_table(table).is_some_and(|table| !table.key.is_empty())
    }

    fn send_truncate(&mut self, name: &TableName) -> Result<()> {
        let decoder = &mut self.components.decoder;
        let table = decoder.assembler.catalog.get(&name.schema, &name.table);
        let table = table.with_context(|| format!("{name} is not captured"))?;
        self.emitter.batcher.push_change(decoder.writer.snapshot_truncate(table)?)
    }

    fn send_rows(&mut self, Chunk { table, scn, time, .. }: &Chunk, rows: &[&str]) -> Result<()> {
        let (name, writer) = (&table.shape.name, &mut self.components.decoder.writer);
        let millis = writer.millis(time)?;
        for row in rows {
            self.emitter.batcher.push_change(writer.copied_row(table, row, *scn, &millis)?)?;
            self.recorder.row(name, *scn, time, row)?;
        }
        if !table.key.is_empty() {
            self.snapshots.retries.remove(name);
        }
        Ok(())
    }

    fn chunk_finished(&mut self, Chunk { table, scn, .. }: &Chunk, is_last: bool) -> Result<()> {
        let name = &table.shape.name;
        self.snapshots.retries.remove(name);
        if !is_last {
            return Ok(());
        }
        let state = self.emitter.tables.edit(name)?;
        state.full_rows_until = state.full_rows_until.max(*scn);
        if state.cut.is_none() {
            state.cut = Some(*scn);
            self.recorder.cut(name, Some(*scn), false)?;
        }
        Ok(())
    }

    fn chunk_failed(&mut self, chunk: &Chunk, session: &mut Session, error: Error) -> Result<()> {
        let (name, run) = (chunk.table(), self.emitter.batcher.run());
        let error = match has_code(&error, &[904, 942]) {
            // The next round sees whether DDL has changed it.
            true => TransientError(
                ErrorAction::Retry,
                format!("{}. Check its grants", short_message(&error)),
            )
            .into(),
            false => error,
        };
        let retry =
            self.snapshots.retries.entry(name.clone()).or_insert_with(|| OracleRetry::new(run));
        // Waiting cannot help a chunk that must be read at the start SCN.
        let is_transient = chunk.scn == self.snapshots.latest_scn;
        session.recover(retry.wait(error.context(format!("cannot copy {name}")), is_transient)?);
        // The stream goes on now, and this table may never be read again.
        run.observer.waiting_for(SOURCE, false);
        Ok(())
    }

    fn read_log(&mut self, round: RoundOutcome) -> Result<()> {
        self.mine_when_due(round)
    }
}

impl RedoStream<'_> {
    /// Sets the table's cut. A pending truncate follows in the same batch.
    fn begin_chunk(
        &mut self,
        table: Arc<CapturedTable>,
        mut scn: u64,
        time: &str,
    ) -> Result<Chunk> {
        let OracleTableState { copy, cut, .. } = self.emitter.tables.edit(&table.shape.name)?;
        let copy = copy.as_ref().context("the table is not being copied")?;
        let (truncates, earlier_cut) = (copy.needs_truncate, *cut);
        match (table.key.is_empty(), *cut) {
            (true, Some(start)) if copy.silent => scn = start,
            // Until its last row is sent, it must be read again, and no change can count.
            (true, _) => *cut = None,
            // A commit at that very SCN does no harm twice.
            (false, earlier) if earlier.is_none() || truncates => *cut = Some(scn - 1),
            (false, _) => {}
        }
        if truncates || *cut != earlier_cut {
            self.recorder.cut(&table.shape.name, *cut, truncates)?;
        }
        let (last_key, rows) = (copy.last_key.clone(), self.components.settings.copy.chunk_rows);
        Ok(Chunk { table, scn, time: time.into(), last_key, rows })
    }
}

impl ChunkReader for Chunk {
    type Connection = Session;

    fn table(&self) -> &TableName {
        &self.table.shape.name
    }

    fn read(&self, session: &mut Session, rows: &mut RowSender) -> Result<()> {
        let selection = ColumnSelection::new(&self.table, |_| true);
        let query = selection.chunk(self.scn, self.last_key.as_deref(), self.rows)?;
        selection.read(session.connection()?, &query, |values| {
            let value = |index: &usize| values.iter().find(|(column, _)| column == index);
            let key = self.table.key.iter().filter_map(value).map(|(_, json)| json.as_str());
            rows.push(Some(&select::object(&self.table, values)), key)
        })
    }
}
