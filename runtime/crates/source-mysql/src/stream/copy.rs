//! The snapshot: rounds of chunks, each read in a view of its own, with no lock.

use std::ops::ControlFlow;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cdc_core::RESYNC;
use cdc_source_kit::snapshot;
use cdc_source_kit::snapshot::Message;
use jiff::Timestamp;
use plugin_sdk::TableName;
use tracing::{info, warn};

use super::Stream;
use super::history::History;
use super::select::Chunk;
use crate::binlog::Item;
use crate::events::Cause;
use crate::note::Note;
use crate::schema::Table;
use crate::server::catalog::Description;
use crate::server::view::Bounds;
use crate::server::{Session, catalog, view};

/// Of views in a round, and of glances for an exact one.
const TRIES: usize = 10;
const PAUSE: Duration = Duration::from_millis(10);
/// The stream has caught up once doing so takes no longer than this.
const CLOSE: Duration = Duration::from_millis(200);
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Copier {
    sessions: Vec<Session>,
    rounds: usize,
    /// Since when no view has fitted.
    waits_since: Option<Instant>,
    is_start_visible: bool,
}

struct View {
    name: TableName,
    is_keyless: bool,
    bounds: Bounds,
    description: Option<Description>,
}

impl Stream<'_> {
    /// Reads one chunk each of a few tables, and says whether there were any.
    pub(super) fn copy_round(&mut self) -> Result<bool> {
        self.show_copies();
        if self.due().is_empty() {
            self.copier = Copier::default();
            return Ok(false);
        }
        self.catch_up()?;
        self.copier.rounds += 1;
        let due = self.due();
        self.set_snapshot_cause()?;
        for (name, _) in &due {
            let copy = self.out.ledger.edit(name)?.copy.as_mut();
            if copy.is_some_and(|copy| std::mem::take(&mut copy.empties)) {
                self.empty(name, true)?;
                self.layouts.clear();
            }
        }
        let start = self.out.place.location.clone().unwrap_or_default();
        self.history = Some(History::new(start, due.iter().map(|(name, _)| name)));
        let views = self.fit_views(&due)?;
        let mut chunks = Vec::new();
        for view in views {
            chunks.push(self.chunk(view)?);
        }
        self.history = None;
        self.read(&chunks)?;
        self.out.flush().map(|()| true)
    }

    /// Loads the plugins before any change is sent.
    pub(super) fn prime_round(&mut self) -> Result<()> {
        self.show_copies();
        let due = self.due();
        let views = self.open_views(&due)?;
        if !self.copier.is_start_visible {
            self.copier.is_start_visible = self.sees_start(&views[0].bounds)?;
            thread::sleep(PAUSE);
            return self.close_views();
        }
        let mut chunks = Vec::new();
        for view in views {
            let (name, chunk) = (view.name.clone(), self.chunk(view)?);
            ensure!(
                chunk.is_some(),
                "{name} was altered while the plugins were loading it; {RESYNC}"
            );
            chunks.push(chunk);
        }
        self.out.flush()?;
        self.out.batcher.silent = true;
        let outcome = self.read(&chunks).and(self.out.flush());
        self.out.batcher.silent = false;
        outcome
    }

    fn show_copies(&mut self) {
        self.out.ledger.show_copies(&*self.out.batcher.run().observer, |name| {
            catalog::estimate_rows(&mut self.link.session, name).ok()
        });
    }

    /// Each with whether it is keyless. Such a table needs the stream to stand at its own view, so
    /// it has a round to itself.
    fn due(&self) -> Vec<(TableName, bool)> {
        let is_priming = self.out.ledger.is_priming();
        let ready = |(name, note): (&TableName, &Note)| {
            let definition =
                note.definition.as_ref().filter(|_| is_priming || !self.looks.has(name))?;
            Some((name.clone(), definition.key.is_empty()))
        };
        let (mut keyless, mut keyed): (Vec<_>, Vec<_>) =
            self.out.ledger.due().filter_map(ready).partition(|(_, is_keyless)| *is_keyless);
        if keyed.is_empty() && !keyless.is_empty() {
            return vec![keyless.swap_remove(self.copier.rounds % keyless.len())];
        }
        keyed.truncate(self.link.settings.copy.connections);
        keyed
    }

    /// So that views are open for little longer than their chunks take.
    fn catch_up(&mut self) -> Result<()> {
        for _ in 0..TRIES {
            let (began, end) = (Instant::now(), self.link.end_of_log()?);
            self.stream_to(&end)?;
            if began.elapsed() < CLOSE {
                break;
            }
        }
        Ok(())
    }

    /// Leaves the stream beyond the views, or gives none.
    fn fit_views(&mut self, due: &[(TableName, bool)]) -> Result<Vec<View>> {
        for _ in 0..TRIES {
            let views = self.open_views(due)?;
            let goal = match &views[..] {
                [View { is_keyless: true, bounds, .. }] => bounds.high.clone(),
                // A table may have been swapped for another between its view and its description.
                _ => self.link.end_of_log()?,
            };
            self.stream_to(&goal)?;
            let history = self.history.as_ref().context("no round is under way")?;
            if views.iter().all(|view| history.fits(&view.name, view.is_keyless, &view.bounds)) {
                self.copier.waits_since = None;
                return Ok(views);
            }
            self.close_views()?;
            self.out.flush_if_due(true)?;
            thread::sleep(PAUSE);
        }
        let since = self.copier.waits_since.get_or_insert_with(Instant::now);
        if let Some((name, _)) = due.first().filter(|_| since.elapsed() >= PATIENCE) {
            *since = Instant::now();
            warn!(
                "the copy of {name} waits for a moment at which no commit to it is under way. If it \
                 has no key, give it one"
            );
        }
        Ok(Vec::new())
    }

    fn open_views(&mut self, due: &[(TableName, bool)]) -> Result<Vec<View>> {
        while self.copier.sessions.len() < due.len() {
            self.copier.sessions.push(self.link.another_session()?);
        }
        let open = |((name, is_keyless), session): (&(TableName, bool), &mut Session)| {
            // A keyless table's copy cannot go on from where it was cut off.
            if !is_keyless {
                session.grow_impatient()?;
            }
            let mut bounds = view::open(&self.link.server, session)?;
            for _ in 0..TRIES * TRIES {
                if !is_keyless || bounds.is_exact() {
                    break;
                }
                bounds = view::open(&self.link.server, session)?;
            }
            let description = catalog::describe(session, name);
            let description = description.with_context(|| format!("cannot copy {name}"))?;
            Ok(View { name: name.clone(), is_keyless: *is_keyless, bounds, description })
        };
        due.iter().zip(&mut self.copier.sessions).map(open).collect()
    }

    fn close_views(&mut self) -> Result<()> {
        self.copier.sessions.iter_mut().try_for_each(Session::end_view)
    }

    /// Whether all that a view may lack is yet to come in the stream.
    fn sees_start(&mut self, view: &Bounds) -> Result<bool> {
        let (mut reader, mut count) = (self.open_reader()?, 0);
        while count < view.in_flight && !reader.location().has_reached(&view.low) {
            count += usize::from(matches!(reader.next(true)?, Some(Item::Transaction(_))));
        }
        Ok(count >= view.in_flight)
    }

    /// None where DDL has come between.
    fn chunk(&mut self, View { name, description, .. }: View) -> Result<Option<Chunk>> {
        let Some(Note { definition: Some(definition), copy: Some(copy), .. }) =
            self.out.ledger.notes().get(&name)
        else {
            return Ok(None);
        };
        if !copy.silent && self.looks.has(&name) {
            return Ok(None);
        }
        let Some(Description { key_order, .. }) =
            description.filter(|own| own.definition.is_like(definition))
        else {
            self.looks.want(&name);
            return Ok(None);
        };
        let after = copy.after.as_ref().and_then(|after| after.split_first());
        Ok(Some(Chunk {
            after: after.filter(|(order, _)| **order == key_order).map(|(_, key)| key.into()),
            key_order,
            changed: self.history.as_mut().map(|own| own.take_keys(&name)).unwrap_or_default(),
            table: Table::new(name, definition.clone(), &mut self.link.charsets())?,
            rows: self.link.settings.copy.chunk_rows,
        }))
    }

    fn read(&mut self, chunks: &[Option<Chunk>]) -> Result<()> {
        self.set_snapshot_cause()?;
        let (mut sessions, mut failure) = (std::mem::take(&mut self.copier.sessions), Ok(()));
        let read = |chunk: &Option<Chunk>, session: &mut Session, groups: &mut _| {
            chunk.iter().try_for_each(|chunk| chunk.read(session, groups))?;
            session.end_view()
        };
        let rows = self.link.settings.copy.chunk_rows;
        snapshot::read_chunks((chunks, &mut sessions), rows, read, |index, message| {
            if let Some(Chunk { table, .. }) = &chunks[index] {
                let locate = || format!("cannot copy {}", table.name);
                match message {
                    Message::Rows(rows, last) => {
                        self.send_copied(table, &rows, last).with_context(locate)?
                    }
                    Message::End(Ok(false)) => {}
                    Message::End(Ok(true)) => {
                        info!("{} is copied", table.name);
                        self.out.ledger.edit(&table.name)?.copy = None;
                    }
                    Message::End(Err(error)) => failure = Err(error.context(locate())),
                }
            }
            Ok(ControlFlow::Continue(()))
        })?;
        self.copier.sessions = sessions;
        failure
    }

    fn send_copied(&mut self, table: &Table, rows: &[String], last: Vec<String>) -> Result<()> {
        self.out.ledger.note_dates(table)?;
        let copy = self.out.ledger.edit(&table.name)?.copy.as_mut();
        let copy = copy.context("the table is not being copied")?;
        copy.empties = last.is_empty();
        for row in rows {
            self.out.batcher.change(self.writer.copied(&table.names, row)?)?;
        }
        copy.advance(last);
        self.out.batcher.run().observer.snapshot_rows_read(&table.name, rows.len());
        self.out.flush_if_due(false)
    }

    pub(super) fn set_snapshot_cause(&mut self) -> Result<()> {
        let location = self.out.place.location.clone().unwrap_or_default();
        self.writer
            .set_cause(Cause::Snapshot { millis: Timestamp::now().as_millisecond() }, &location)
    }
}
