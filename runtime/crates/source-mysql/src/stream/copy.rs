//! The snapshot: rounds of chunks, each read in a view of its own, with no lock.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cdc_core::RESYNC;
use cdc_source_kit::snapshot::{Readiness, SnapshotSource, truncate_if_pending};
use jiff::Timestamp;
use plugin_sdk::TableName;
use tracing::warn;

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
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Copier {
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
    pub(super) fn open_snapshot_chunks(
        &mut self,
        tables: &[TableName],
        sessions: &mut Vec<Session>,
    ) -> Result<Vec<Option<Chunk>>> {
        self.set_snapshot_cause()?;
        // A chunk leaves out the rows that the binlog sends from here on.
        tables.iter().try_for_each(|table| truncate_if_pending(self, table))?;
        let start = self.out.position.location.clone().unwrap_or_default();
        self.history = Some(History::new(start, tables.iter()));
        let views = self.fit_views(tables, sessions)?;
        let chunks = views.into_iter().map(|view| self.chunk(view)).collect();
        self.history = None;
        chunks
    }

    /// No change has been sent yet, so a view only needs to have everything before the position.
    pub(super) fn open_preload_chunks(
        &mut self,
        tables: &[TableName],
        sessions: &mut Vec<Session>,
    ) -> Result<Vec<Option<Chunk>>> {
        let views = self.open_views(&self.with_keyless_flags(tables), sessions)?;
        if let Some(view) = views.first().filter(|_| !self.copier.is_start_visible) {
            self.copier.is_start_visible = self.sees_start(&view.bounds)?;
            self.link.shutdown.sleep(PAUSE)?;
            return sessions.iter_mut().try_for_each(Session::end_view).map(|()| Vec::new());
        }
        let open = |view: View| {
            let (name, chunk) = (view.name.clone(), self.chunk(view)?);
            ensure!(
                chunk.is_some(),
                "{name} was altered while the plugins were loading it; {RESYNC}"
            );
            Ok(chunk)
        };
        views.into_iter().map(open).collect()
    }

    fn with_keyless_flags(&self, tables: &[TableName]) -> Vec<(TableName, bool)> {
        let is_keyless = |name| self.readiness(name, true) == Readiness::ReadyAlone;
        tables.iter().map(|name| (name.clone(), is_keyless(name))).collect()
    }

    /// Leaves the stream beyond the views, or gives none.
    fn fit_views(
        &mut self,
        tables: &[TableName],
        sessions: &mut Vec<Session>,
    ) -> Result<Vec<View>> {
        let due = self.with_keyless_flags(tables);
        for _ in 0..TRIES {
            let views = self.open_views(&due, sessions)?;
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
            sessions.iter_mut().try_for_each(Session::end_view)?;
            self.out.flush_if_due(true)?;
            self.link.shutdown.sleep(PAUSE)?;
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

    fn open_views(
        &mut self,
        due: &[(TableName, bool)],
        sessions: &mut Vec<Session>,
    ) -> Result<Vec<View>> {
        while sessions.len() < due.len() {
            sessions.push(self.link.another_session()?);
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
        due.iter().zip(sessions).map(open).collect()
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
            self.out.tables.get(&name)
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
        let after = copy.last_key.as_ref().and_then(|after| after.split_first());
        Ok(Some(Chunk {
            after: after.filter(|(order, _)| **order == key_order).map(|(_, key)| key.into()),
            key_order,
            changed: self.history.as_mut().map(|own| own.take_keys(&name)).unwrap_or_default(),
            table: Table::new(name, definition.clone(), &mut self.link.charsets())?,
            rows: self.link.settings.copy.chunk_rows,
        }))
    }

    pub(super) fn set_snapshot_cause(&mut self) -> Result<()> {
        let location = self.out.position.location.clone().unwrap_or_default();
        self.writer
            .set_cause(Cause::Snapshot { millis: Timestamp::now().as_millisecond() }, &location)
    }
}
