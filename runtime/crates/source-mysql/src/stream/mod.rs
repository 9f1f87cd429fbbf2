//! The loop. One thread sends all events, and the binlog waits while a chunk is copied, so no row
//! in a target is ever older than the position.

mod copy;
mod define;
mod deliver;
mod follow;
mod history;
mod looks;
mod prepared;
mod select;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result};
use cdc_core::observer::{OpenTransaction, SOURCE};
use cdc_core::retry::Retry;
use cdc_mysql_client as mysql_client;
use cdc_source_kit::Batcher;
use cdc_source_kit::snapshot::{self, Emitter, Readiness, RoundOutcome, SnapshotSource};
use jiff::Timestamp;
use plugin_sdk::TableName;
use tracing::info;

use self::copy::Copier;
use self::history::History;
use self::looks::Looks;
use self::select::Chunk;
use crate::Mysql;
use crate::binlog::{Item, Layout, Reader, Transaction};
use crate::events::EventWriter;
use crate::link::Link;
use crate::note::{Note, record_bad_dates};
use crate::place::{Location, Place};
use crate::server::{Server, Session, catalog};

/// After a fault, the binlog is read for this long before any table is, as DDL may be holding one.
const RESPITE: Duration = Duration::from_secs(2);
const CATCH_UP_TRIES: usize = 10;
/// The stream has caught up once doing so takes no longer than this.
const CAUGHT_UP_WITHIN: Duration = Duration::from_millis(200);
const RETENTION_INTERVAL: Duration = Duration::from_secs(60);
const TABLE_WAS_REBUILT: u16 = 1412;

pub struct Stream<'o> {
    link: Link,
    writer: EventWriter,
    out: Emitter<'o, Place, Note>,
    reader: Option<Reader>,
    /// By a table map's contents, once those have been compared with its table's note. None for a
    /// table that is left out.
    layouts: HashMap<Vec<u8>, Option<Rc<Layout>>>,
    looks: Looks,
    /// How often each table's definition has changed with no DDL to say why.
    surprises: BTreeMap<TableName, u32>,
    /// The tables that match a pattern, and that the user could not see when the run began.
    denied: BTreeSet<TableName>,
    /// XA transactions that await their outcome, by id.
    prepared: HashMap<String, Transaction>,
    copier: Copier,
    /// A copy becomes due only with a look at its table.
    may_copy: bool,
    /// During a round of the snapshot.
    history: Option<History>,
    /// With `--once`.
    goal: Option<Location>,
    started_at: Timestamp,
    is_finished: bool,
    tables_wait_until: Instant,
    /// Whether the present step began between transactions, and after `tables_wait_until`.
    can_read_tables: bool,
    /// When the server is next asked how long it keeps its files.
    retention_due: Instant,
}

impl<'o> Stream<'o> {
    pub(super) fn new(source: Mysql, batcher: &'o mut Batcher, once: bool) -> Self {
        let Mysql { link, writer, ledger, present, opened_at, place, .. } = source;
        let (reader, layouts, surprises, prepared, copier, history) = Default::default();
        Self {
            out: Emitter::new(batcher, place, ledger, link.settings.tables.clone()),
            link,
            writer,
            reader,
            layouts,
            goal: once.then(|| opened_at.clone()),
            looks: Looks::new(present, opened_at),
            surprises,
            denied: BTreeSet::new(),
            prepared,
            copier,
            may_copy: true,
            history,
            started_at: Timestamp::now(),
            is_finished: false,
            tables_wait_until: Instant::now(),
            can_read_tables: false,
            retention_due: Instant::now(),
        }
    }

    pub fn run(mut self) -> Result<()> {
        self.forget_another_servers_location();
        self.out.flush()?;
        let limits = self.link.settings.copy;
        snapshot::run(&mut self, limits)
    }

    fn reconnect(&mut self) -> Result<()> {
        self.link.reopen()?;
        self.out.batcher.run().observer.waiting_for(SOURCE, false);
        self.tables_wait_until = Instant::now() + RESPITE;
        self.looks.again();
        if self.goal.is_some() {
            self.goal = Some(self.link.end_of_log()?);
        }
        self.forget_another_servers_location();
        Ok(())
    }

    /// With no GTIDs it stays, and the server is refused.
    fn forget_another_servers_location(&mut self) {
        let (place, server) = (&mut self.out.position, &self.link.server);
        if place.server != server.log_owner() && place.gtids.is_some() && server.has_gtids() {
            info!("the source is now the server {}", server.log_owner());
            (place.server, place.location) = (server.log_owner(), None);
        }
    }

    fn has_reached(&self, goal: &Location) -> bool {
        let location = self.out.position.location.as_ref().filter(|_| self.reader.is_some());
        location.is_some_and(|location| location.has_reached(goal))
    }

    fn stream_to(&mut self, goal: &Location) -> Result<()> {
        while !self.has_reached(goal) {
            self.step()?;
        }
        Ok(())
    }

    /// Takes the next item of the binlog.
    fn step(&mut self) -> Result<()> {
        let mut reader = self.reader.take().map_or_else(|| self.open_reader(), Ok)?;
        let mut arrived = reader.next(false)?;
        if arrived.is_none() && self.out.batcher.has_events() {
            self.out.batcher.wait_for_capacity();
            arrived = reader.next(false)?;
        }
        let item = match arrived {
            Some(item) => item,
            None => {
                self.out.flush_if_due(true)?;
                reader.next(true)?.context("the binlog has ended")?
            }
        };
        let end = reader.location().clone();
        let time = match &item {
            Item::Transaction(own) => time_of(own),
            // A heartbeat.
            Item::Nothing if self.out.position.location.as_ref() == Some(&end) => {
                Some(Timestamp::now())
            }
            _ => None,
        };
        match item {
            Item::Transaction(transaction) => self.take(transaction, &end)?,
            // A run that began at a file's position can follow a failover from here on.
            Item::Earlier(set) if self.link.server.has_gtids() && set != Default::default() => {
                self.out.position.gtids.get_or_insert(set);
            }
            Item::Earlier(_) | Item::Nothing => {}
        }
        (self.out.position.location, self.reader) = (Some(end), Some(reader));
        let prepared = self.prepared.iter().min_by_key(|(_, own)| own.millis);
        let observer = &self.out.batcher.run().observer;
        time.into_iter().for_each(|time| observer.read_until(time));
        observer.oldest_transaction(prepared.and_then(|(xid, transaction)| {
            let (position, seen_at) = (transaction.start.to_string(), time_of(transaction)?);
            Some(OpenTransaction { id: xid.clone(), position, seen_at })
        }));
        self.out.flush_if_due(false)
    }

    fn open_reader(&mut self) -> Result<Reader> {
        let request = self.link.request(&self.out.position)?;
        self.link.reader(&request)
    }
}

impl<'o> SnapshotSource<'o> for Stream<'o> {
    type Position = Place;
    type TableState = Note;
    type Chunk = Chunk;

    const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);

    fn emitter(&mut self) -> &mut Emitter<'o, Place, Note> {
        &mut self.out
    }

    fn is_finished(&self) -> bool {
        self.is_finished
    }

    fn prepare_round(&mut self) -> Result<bool> {
        if Instant::now() >= self.retention_due {
            self.retention_due = Instant::now() + RETENTION_INTERVAL;
            let session = &mut self.link.session;
            let retention = Server::read(session)?.retention(session)?;
            self.out.batcher.run().observer.log_retention(retention.seconds());
        }
        if self.out.tables.is_preloading() {
            return Ok(true);
        }
        self.can_read_tables =
            self.out.position.within.is_none() && Instant::now() >= self.tables_wait_until;
        if self.can_read_tables {
            self.may_copy |= !self.looks.is_empty();
            self.look()?;
        }
        Ok(self.can_read_tables && self.may_copy)
    }

    fn estimate_rows(&mut self, table: &TableName) -> Option<u64> {
        catalog::estimate_rows(&mut self.link.session, table).ok()
    }

    fn readiness(&self, table: &TableName, is_preload: bool) -> Readiness {
        match self.out.tables.get(table).and_then(|note| note.definition.as_ref()) {
            None => Readiness::NotReady,
            Some(_) if !is_preload && self.looks.has(table) => Readiness::NotReady,
            // The stream must stand exactly at a keyless table's read view.
            Some(definition) if definition.key.is_empty() => Readiness::ReadyAlone,
            Some(_) => Readiness::Ready,
        }
    }

    /// This keeps read views open for little longer than their chunks take.
    fn catch_up(&mut self) -> Result<()> {
        for _ in 0..CATCH_UP_TRIES {
            let (began, end) = (Instant::now(), self.link.end_of_log()?);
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
        self.set_snapshot_cause().map(|()| chunks)
    }

    fn send_truncate(&mut self, table: &TableName) -> Result<()> {
        self.layouts.clear();
        self.empty(table, true).map(drop)
    }

    fn send_rows(&mut self, Chunk { table, .. }: &Chunk, rows: &[String]) -> Result<()> {
        record_bad_dates(&mut self.out.tables, table)?;
        rows.iter()
            .try_for_each(|row| self.out.batcher.change(self.writer.copied(&table.names, row)?))
    }

    fn chunk_failed(&mut self, chunk: &Chunk, _: &mut Session, error: Error) -> Result<()> {
        Err(error.context(format!("cannot copy {}", chunk.table.name)))
    }

    fn read_log(&mut self, round: RoundOutcome) -> Result<()> {
        // The next round reads the binlog itself.
        if round != RoundOutcome::Idle {
            return self.out.flush();
        }
        if self.can_read_tables {
            (self.may_copy, self.copier) = (false, Copier::default());
            if self.goal.as_ref().is_some_and(|goal| self.has_reached(goal))
                && self.looks.is_empty()
            {
                self.out.batcher.run().observer.read_until(self.started_at);
                self.is_finished = true;
                return Ok(());
            }
        }
        self.step()
    }

    fn recover(&mut self, mut error: Error, retry: &mut Retry) -> Result<()> {
        (self.reader, self.history, self.copier) = Default::default();
        while passes(&error) {
            self.out.flush()?;
            retry.wait(format_args!("{error:#}"))?;
            match self.reconnect() {
                Ok(()) => return Ok(()),
                Err(next) => error = next,
            }
        }
        Err(error)
    }
}

fn time_of(transaction: &Transaction) -> Option<Timestamp> {
    Timestamp::from_millisecond(transaction.millis.cast_signed()).ok()
}

fn passes(error: &Error) -> bool {
    mysql_client::passes(error) || mysql_client::code(error) == Some(TABLE_WAS_REBUILT)
}
