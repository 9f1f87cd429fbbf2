//! Opens a view for each chunk of a snapshot round, and reconciles it with the WAL.
//!
//! A view says exactly which transactions it sees, and must see all that the stream has had. The
//! stream is then taken past those that it sees. A row that another transaction changes on the way
//! is sent by the stream, and left out of the chunk. A keyless table's rows cannot be told apart, so
//! its copy is one view, and the changes that this sees are passed over instead.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cdc_postgres_client as client;
use cdc_source_kit::Access;
use cdc_source_kit::snapshot::truncate_if_pending;
use plugin_sdk::{Row, TableName};
use tracing::warn;

use super::PostgresStream;
use crate::cached_rows::CachedRows;
use crate::catalog::{self, oid_array};
use crate::chunk::Chunk;
use crate::definition::TableDefinition;
use crate::publication::Publication;
use crate::row::{Cell, RowEncoder};
use crate::session::{LOCK_NOT_AVAILABLE, MISSING_TABLE, Session};
use crate::table_state::CacheState;
use crate::visibility::Visibility;

pub const RETRY_DELAY: Duration = Duration::from_millis(20);
const WARN_AFTER: Duration = Duration::from_secs(10);
/// A view is given up if the stream changes more keys than this meanwhile.
const MAX_CHANGED_KEYS: usize = 200_000;
/// DDL waits for an open view, and the application waits behind the DDL. So the server is to hang up
/// on a reader that a stalled sink holds back.
const SHORT_TIMEOUTS: &str =
    "SET LOCAL tcp_user_timeout = '10 s'; SET LOCAL idle_in_transaction_session_timeout = '10 s';";

#[derive(Default)]
pub struct SnapshotState {
    /// For each table of the round that is being opened: its view, and the keys that the stream has sent.
    round: BTreeMap<TableName, (Visibility, HashSet<String>)>,
    /// For each table that has had a turn, the transactions that were writing to it then and still are.
    writers: BTreeMap<TableName, Vec<String>>,
    /// When each table that could not be read is tried again, and since when it has waited.
    delays: BTreeMap<TableName, (Instant, Instant)>,
    pub awaits_publication: bool,
    /// As [`Publication::refused`], for the whole run.
    pub refused_statements: BTreeSet<String>,
    /// What the catalog was last read with.
    pub catalog_view: Option<Visibility>,
}

impl SnapshotState {
    pub fn is_unseen_by_round(&self, table: &TableName, xid: u32) -> bool {
        self.round.get(table).is_some_and(|(view, _)| !view.sees(xid))
    }

    pub fn add_changed_keys<'k>(
        &mut self,
        table: &TableName,
        keys: impl Iterator<Item = &'k String>,
    ) {
        if let Some((_, changed)) =
            self.round.get_mut(table).filter(|(_, changed)| changed.len() <= MAX_CHANGED_KEYS)
        {
            changed.extend(keys.cloned());
        }
    }

    pub fn is_delayed(&self, table: &TableName) -> bool {
        self.delays.get(table).is_some_and(|(due, _)| Instant::now() < *due)
    }

    pub fn end_round(&mut self) {
        self.round.clear();
    }

    fn delay(&mut self, table: &TableName, cause: &str) {
        let now = Instant::now();
        let (due, since) = self.delays.entry(table.clone()).or_insert((now, now));
        *due = now + (now - *since).clamp(RETRY_DELAY, Duration::from_secs(1));
        if now - *since >= WARN_AFTER {
            *since = now;
            warn!("the copy of {table} waits for {cause}");
        }
    }
}

impl PostgresStream<'_> {
    /// Is called whenever a table gets a snapshot to do.
    pub(super) fn begin_snapshot(&mut self, name: &TableName) {
        self.snapshot_state.writers.remove(name);
        self.snapshot_state.round.remove(name);
        self.resolved.clear();
    }

    pub(super) fn current_view(&mut self) -> Result<Visibility> {
        let view: Visibility =
            self.session.row("SELECT pg_current_snapshot()").and_then(|[view]| view.parse())?;
        self.unseen.retain(|xid| !view.sees(*xid));
        Ok(view)
    }

    pub(super) fn open_round(
        &mut self,
        tables: &[TableName],
        is_preload: bool,
        sessions: &mut Vec<Session>,
    ) -> Result<Vec<Option<Chunk>>> {
        while sessions.len() < tables.len() {
            sessions.push(Session::open(&self.settings, &self.shutdown)?);
        }
        let are_ready = tables
            .iter()
            .map(|name| self.have_writers_ended(name, is_preload))
            .collect::<Result<Vec<_>>>()?;
        self.set_snapshot_origin()?;
        let publication = Publication::read(&mut self.session, &self.settings.publication)?;
        let mut views = Vec::new();
        for ((name, session), is_ready) in tables.iter().zip(&mut *sessions).zip(are_ready) {
            let view = if is_ready { self.open_view(name, session, &publication)? } else { None };
            if let Some((view, _)) = &view {
                truncate_if_pending(self, name)?;
                self.snapshot_state.round.insert(name.clone(), (view.clone(), HashSet::new()));
            }
            views.push(view);
        }
        let (_, end) = self.end_of_wal()?;
        if !is_preload && views.iter().flatten().any(|(_, definition)| !definition.key.is_empty()) {
            self.stream_to(end)?;
        }
        let mut chunks = Vec::new();
        for ((name, session), view) in tables.iter().zip(sessions).zip(views) {
            let (Some((_, definition)), round) = (view, self.snapshot_state.round.remove(name))
            else {
                chunks.push(None);
                continue;
            };
            let state = self
                .emitter
                .tables
                .get(name)
                .filter(|state| state.definition == definition && !state.has_missed_changes);
            let round = round.filter(|(_, changed)| changed.len() <= MAX_CHANGED_KEYS);
            chunks.push(match state.and_then(|state| state.snapshot.as_ref()).zip(round) {
                Some((progress, (view, changed_keys))) => Some(Chunk {
                    table: RowEncoder::new(&self.settings.server.database, name, &definition)?,
                    last_key: progress.last_key.clone(),
                    rows: self.settings.snapshot_limits.chunk_rows,
                    changed_keys,
                    view: (view, end),
                }),
                None => session.run("ROLLBACK").map(|()| None)?,
            });
        }
        self.set_snapshot_origin().map(|()| chunks)
    }

    /// A transaction that wrote to the table before it was published, or that committed before the
    /// stream began, is not in the stream. So a view must see it.
    fn have_writers_ended(&mut self, name: &TableName, is_preload: bool) -> Result<bool> {
        let known = self.snapshot_state.writers.get(name);
        let Some(state) = self
            .emitter
            .tables
            .get(name)
            .filter(|_| known.is_none_or(|writers| !writers.is_empty()))
        else {
            return Ok(true);
        };
        let entries =
            oid_array(state.definition.leaves.values().flat_map(|leaf| &leaf.published_by));
        let may_reconnect =
            !is_preload && matches!(self.access, Access::Deliver | Access::Backfill);
        let query = format!(
            "SELECT DISTINCT concat(virtualtransaction, ' (process ' || pid || ')') FROM pg_locks \
             WHERE relation = ANY({}) AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) \
             AND granted AND mode NOT IN ('AccessShareLock', 'RowShareLock', 'ShareUpdateExclusiveLock')",
            oid_array(state.definition.leaves.keys())
        );
        let mut writers =
            Vec::from_iter(self.session.rows(&query)?.into_iter().flatten().flatten());
        // A transaction that is prepared meanwhile loses its process.
        let id = |writer: &String| writer.split(' ').next().map(String::from);
        writers.retain(|writer| {
            known.is_none_or(|known| {
                known.iter().any(|earlier| id(earlier) == id(writer)) || !writer.contains(' ')
            })
        });
        let oldest = writers.first().cloned();
        self.snapshot_state.writers.insert(name.clone(), writers);
        if let Some(writer) = oldest {
            self.snapshot_state
                .delay(name, &format!("the open transaction {writer}, which has written to it"));
            return Ok(false);
        }
        // Servers from before May 2025 go on leaving the table out, once they have decoded a
        // transaction that was open when it was published.
        if may_reconnect && self.is_newly_published(&entries)? {
            self.end_of_wal().and_then(|(_, end)| self.stream_to(end))?;
            self.reader = None;
        }
        Ok(true)
    }

    /// Whether the slot has yet to pass the making of one of these entries of the publication.
    fn is_newly_published(&mut self, entries: &str) -> Result<bool> {
        let query = format!(
            "SELECT 1 FROM pg_publication_rel entry, pg_replication_slots WHERE entry.oid = ANY({entries}) \
             AND slot_name = '{}' AND age(entry.xmin) <= age(catalog_xmin)",
            self.settings.slot
        );
        Ok(!self.session.rows(&query)?.is_empty())
    }

    /// Leaves the session in the view's transaction, unless it gives None.
    fn open_view(
        &mut self,
        name: &TableName,
        session: &mut Session,
        publication: &Publication,
    ) -> Result<Option<(Visibility, TableDefinition)>> {
        let Some(definition) = self
            .emitter
            .tables
            .get(name)
            .filter(|state| state.snapshot.is_some())
            .map(|state| state.definition.clone())
        else {
            return Ok(None);
        };
        // A keyless table's copy cannot go on from where it was cut off. The lock comes before the
        // view, which would find a table empty that is rewritten between them.
        let timeouts = if definition.key.is_empty() { "" } else { SHORT_TIMEOUTS };
        let begin = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ; {timeouts} LOCK {} IN ACCESS SHARE MODE; SELECT pg_current_snapshot()",
            definition.sql_name(name)
        );
        let cause = match session.row(&begin) {
            Err(error) if client::error_code(&error) == Some(LOCK_NOT_AVAILABLE) => {
                "a lock that DDL holds"
            }
            Err(error)
                if client::error_code(&error).is_some_and(|code| MISSING_TABLE.contains(&code)) =>
            {
                "its new definition"
            }
            row => {
                let view: Visibility = row
                    .and_then(|[view]| view.parse())
                    .with_context(|| format!("cannot copy {name}"))?;
                let described =
                    catalog::describe(session, &[definition.oid], &self.settings, publication)?;
                if described.get(name).is_none_or(|table| table.definition != definition) {
                    "its new definition"
                } else if !self.unseen.iter().all(|xid| view.sees(*xid)) {
                    "a commit to become visible, as when that waits for a standby"
                } else {
                    self.snapshot_state.delays.remove(name);
                    return Ok(Some((view, definition)));
                }
            }
        };
        self.snapshot_state.delay(name, cause);
        (self.catalog_due, self.snapshot_state.catalog_view) = (Instant::now(), None);
        session.run("ROLLBACK").map(|()| None)
    }

    /// A row that the cache has was sent before, and so is an update.
    pub(super) fn send_chunk_rows(&mut self, table: &RowEncoder, rows: &[&str]) -> Result<()> {
        let state = self.emitter.tables.edit(&table.name)?;
        state.is_unsent = false;
        let is_silent = state.snapshot.as_ref().is_some_and(|progress| progress.silent);
        let (is_cached, is_hidden) =
            (state.cache.has_rows(), is_silent && state.cache == CacheState::LoadedRows);
        for row in rows {
            if is_cached {
                let parsed = Row::parse(row)?;
                let cell = |(_, value): (_, &'_ plugin_sdk::Value)| {
                    if value.is_null() {
                        Cell::Null
                    } else {
                        Cell::Json(value.json().to_owned().into())
                    }
                };
                let cells = Vec::from_iter(parsed.iter().map(cell));
                let (key, mut cache) = (
                    table.key_of(&cells)?,
                    CachedRows { cache: &mut self.emitter.batcher.row_cache, table },
                );
                let before = cache.get(&key)?;
                cache.put(&key, &cells)?;
                if is_hidden || before.is_some() {
                    if !is_hidden && before.as_ref() != Some(&cells) {
                        self.send_event(table, before.as_deref(), Some(&cells))?;
                    }
                    continue;
                }
            }
            self.emitter.batcher.push_change(self.writer.snapshot_row(&table.names, row)?)?;
        }
        Ok(())
    }
}
