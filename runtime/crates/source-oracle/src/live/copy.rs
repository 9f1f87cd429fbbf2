//! The snapshot: rounds of chunks, each round as of a fresh SCN, with no lock.
//!
//! Changes to a table with a key count from its first chunk on. Those that a later chunk already
//! holds come again, and converge. A keyless table is read in one go, which gives an exact cut.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use cdc_core::RESYNC;
use cdc_source_kit::snapshot;
use cdc_source_kit::snapshot::{Groups, Message};
use plugin_sdk::TableName;
use tracing::info;

use super::faults::{Action, Doubt, Patience, brief, has_code};
use super::link::Session;
use super::note::Note;
use super::select::Selection;
use super::stream::Stream;
use super::{Parts, layout, select};
use crate::table::Table;

#[derive(Default)]
pub struct Copier {
    sessions: Vec<Session>,
    /// For each table, its failures since it last got further.
    patience: BTreeMap<TableName, Patience>,
    /// Of the latest round. The targets are consistent once the stream has passed it.
    pub latest_scn: u64,
}

struct Chunk {
    table: Arc<Table>,
    scn: u64,
    after: Option<Vec<String>>,
    rows: u32,
}

impl Stream<'_> {
    /// Reads one chunk each of a few tables, and says whether there were any.
    pub(super) fn copy_round(&mut self) -> Result<bool> {
        let Parts { session, dictionary, .. } = &mut self.parts;
        self.out.ledger.show_copies(&*self.out.batcher.run().observer, |name| {
            dictionary.estimate_rows(session.link().ok()?, name).ok()?
        });
        let silent = self.out.ledger.is_priming();
        let due = self.out.ledger.due().map(|(name, _)| name.clone());
        let due = due.filter(|name| silent || !self.review.awaits_ddl(name));
        let due: Vec<TableName> = due.take(self.parts.settings.copy.connections).collect();
        self.copier.sessions.resize_with(due.len(), || self.parts.session.sibling(None));
        if due.is_empty() {
            return Ok(false);
        }
        // One at a time, so that a changed password is tried once.
        self.copier.sessions.iter_mut().try_for_each(|session| session.persist(|_| Ok(())))?;
        let Parts { session, dictionary, .. } = &mut self.parts;
        let notes = due.iter().filter_map(|name| self.out.ledger.notes().get(name));
        let uncut = notes.filter(|note| note.cut.is_none());
        let uncut: Vec<u64> = uncut.filter_map(|note| note.definition.object_id).collect();
        let (segments, (scn, time), present) = session.persist(|link| {
            let segments = (!uncut.is_empty()).then(|| dictionary.segments(link, &uncut));
            let segments = segments.transpose()?.unwrap_or_default();
            Ok((segments, link.now()?, dictionary.describe(link, &due)?))
        })?;
        self.out.ledger.note_segments(&segments)?;
        self.copier.latest_scn = scn;

        self.set_silent(silent)?;
        let mut chunks = Vec::new();
        for name in &due {
            let table = self.parts.player.decoder.catalog.get(&name.schema, &name.table).cloned();
            let fits = |table: &Arc<Table>| {
                present.iter().any(|own| layout::is_same(own, &table.definition))
            };
            match table.filter(fits) {
                Some(table) => chunks.push(self.begin_chunk(table, scn)?),
                None if silent => {
                    bail!("{name} was altered while the plugins were loading it; {RESYNC}")
                }
                None => self.review.look_soon_at(name),
            }
        }
        let has_chunks = !chunks.is_empty();
        self.read_chunks(&chunks, &time)?;
        self.set_silent(false).map(|()| has_chunks)
    }

    fn set_silent(&mut self, silent: bool) -> Result<()> {
        if self.out.batcher.silent != silent {
            self.out.flush()?;
            self.out.batcher.silent = silent;
        }
        Ok(())
    }

    fn begin_chunk(&mut self, table: Arc<Table>, mut scn: u64) -> Result<Chunk> {
        let Note { copy, cut, .. } = self.out.ledger.edit(&table.shape.name)?;
        let copy = copy.as_mut().context("the table is not being copied")?;
        let (after, empties, earlier_cut) =
            (copy.after.clone(), std::mem::take(&mut copy.empties), *cut);
        match (table.key.is_empty(), *cut) {
            (true, Some(start)) if copy.silent => scn = start,
            // Until its last row is sent, it must be read again, and no change can count.
            (true, _) => *cut = None,
            // A commit at that very SCN does no harm twice.
            (false, earlier) if earlier.is_none() || empties => *cut = Some(scn - 1),
            (false, _) => {}
        }
        let cut = *cut;
        if empties {
            self.out.batcher.change(self.parts.player.writer.emptied(&table)?)?;
        }
        if empties || cut != earlier_cut {
            self.out.record(|recorder| recorder.cut(&table.shape.name, cut, empties))?;
        }
        Ok(Chunk { table, scn, after, rows: self.parts.settings.copy.chunk_rows })
    }

    fn read_chunks(&mut self, chunks: &[Chunk], time: &str) -> Result<()> {
        let (mut sessions, mut failures) = (std::mem::take(&mut self.copier.sessions), Vec::new());
        let rows = self.parts.settings.copy.chunk_rows;
        snapshot::read_chunks((chunks, &mut sessions), rows, Chunk::read, |index, message| {
            match message {
                Message::Rows(rows, last) => self.send_rows(&chunks[index], &rows, last, time)?,
                Message::End(Ok(is_last)) => self.end_chunk(&chunks[index], is_last)?,
                Message::End(Err(error)) => failures.push((index, error)),
            }
            let is_done = self.out.is_recording_done();
            Ok(if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        for (index, error) in failures {
            let name = &chunks[index].table.shape.name;
            let error = match has_code(&error, &[904, 942]) {
                // The next round sees whether DDL has changed it.
                true => Doubt(Action::Retry, format!("{}. Check its grants", brief(&error))).into(),
                false => error,
            };
            let patience = self.copier.patience.entry(name.clone()).or_default();
            // Waiting cannot help a chunk that must be read at the start SCN.
            let may_pass = chunks[index].scn == self.copier.latest_scn;
            sessions[index]
                .recover(patience.bear(error.context(format!("cannot copy {name}")), may_pass)?);
        }
        self.copier.sessions = sessions;
        Ok(())
    }

    fn send_rows(
        &mut self,
        chunk: &Chunk,
        rows: &[String],
        last: Vec<String>,
        time: &str,
    ) -> Result<()> {
        let (Chunk { table, scn, .. }, writer) = (chunk, &mut self.parts.player.writer);
        let (name, millis) = (&table.shape.name, writer.millis(time)?);
        if let Some(copy) = &mut self.out.ledger.edit(name)?.copy {
            copy.empties = table.key.is_empty();
        }
        for row in rows {
            let event = writer.copied_row(table, row, *scn, &millis);
            self.out.batcher.change(event.with_context(|| format!("cannot copy {name}"))?)?;
            self.out.record(|recorder| recorder.row(name, *scn, time, row))?;
        }
        if let Some(copy) = &mut self.out.ledger.edit(name)?.copy {
            copy.advance(last);
        }
        self.out.batcher.run().observer.snapshot_rows_read(name, rows.len());
        if !table.key.is_empty() {
            self.copier.patience.remove(name);
        }
        self.out.flush_if_full(true)
    }

    fn end_chunk(&mut self, Chunk { table, scn, .. }: &Chunk, is_last: bool) -> Result<()> {
        let name = &table.shape.name;
        self.copier.patience.remove(name);
        if !is_last {
            return Ok(());
        }
        info!("{name} is copied");
        let note = self.out.ledger.edit(name)?;
        (note.copy, note.whole_until) = (None, note.whole_until.max(*scn));
        if note.cut.is_none() {
            note.cut = Some(*scn);
            self.out.record(|recorder| recorder.cut(name, Some(*scn), false))?;
        }
        Ok(())
    }
}

impl Chunk {
    fn read(&self, session: &mut Session, groups: &mut Groups) -> Result<()> {
        let selection = Selection::new(&self.table, |_| true);
        let query = selection.chunk(self.scn, self.after.as_deref(), self.rows)?;
        selection.read(session.link()?, &query, |values| {
            let value = |index: &usize| values.iter().find(|(own, _)| own == index);
            let key = self.table.key.iter().filter_map(value).map(|(_, json)| json.clone());
            groups.push(Some(select::object(&self.table, values)), key.collect())
        })
    }
}
