//! The loop. One thread sends all events, and the binlog waits while a chunk is copied, so no row
//! in a target is ever older than the position.

mod copy;
mod define;
mod deliver;
mod dispatch;
mod follow;
mod history;
mod looks;
mod prepared;
mod select;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result};
use cdc_core::observer::{OpenTransaction, SOURCE};
use cdc_mysql_client as mysql_client;
use cdc_source_kit::Batcher;
use jiff::Timestamp;
use plugin_sdk::TableName;
use tracing::{info, warn};

use self::copy::Copier;
use self::dispatch::Dispatch;
use self::history::History;
use self::looks::Looks;
use crate::Mysql;
use crate::binlog::{Item, Layout, Reader, Transaction};
use crate::events::EventWriter;
use crate::link::Link;
use crate::place::Location;
use crate::server::Server;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// After a fault, the binlog is read for this long before any table is, as DDL may be holding one.
const RESPITE: Duration = Duration::from_secs(2);
const RETENTION_INTERVAL: Duration = Duration::from_secs(60);
const TABLE_WAS_REBUILT: u16 = 1412;

pub struct Stream<'o> {
    link: Link,
    writer: EventWriter,
    out: Dispatch<'o>,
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
    tables_wait_until: Instant,
    /// When the server is next asked how long it keeps its files.
    retention_due: Instant,
}

impl<'o> Stream<'o> {
    pub(super) fn new(source: Mysql, batcher: &'o mut Batcher, once: bool) -> Self {
        let Mysql { link, writer, ledger, present, opened_at, place, .. } = source;
        let (reader, layouts, surprises, prepared, copier, history) = Default::default();
        Self {
            out: Dispatch::new(batcher, place, ledger, link.settings.tables.clone()),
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
            tables_wait_until: Instant::now(),
            retention_due: Instant::now(),
        }
    }

    pub fn run(mut self) -> Result<()> {
        self.forget_another_servers_location();
        let began = Timestamp::now();
        let outcome = self.out.flush().and_then(|()| self.turn_until_done());
        outcome.iter().for_each(|()| self.out.batcher.run().observer.read_until(began));
        // What came before a fault is sound, and is delivered.
        outcome.and(self.out.flush())
    }

    fn turn_until_done(&mut self) -> Result<()> {
        let mut pause = Duration::ZERO;
        loop {
            match self.turn() {
                Ok(true) => return Ok(()),
                Ok(false) => pause = Duration::ZERO,
                Err(error) => self.recover(error, &mut pause)?,
            }
        }
    }

    /// Says whether the run is over.
    fn turn(&mut self) -> Result<bool> {
        if Instant::now() >= self.retention_due {
            self.retention_due = Instant::now() + RETENTION_INTERVAL;
            let session = &mut self.link.session;
            let retention = Server::read(session)?.retention(session)?;
            self.out.batcher.run().observer.log_retention(retention.seconds());
        }
        if self.out.ledger.is_priming() {
            return self.prime_round().map(|()| false);
        }
        let is_at_commit = self.out.place.within.is_none();
        if is_at_commit && Instant::now() >= self.tables_wait_until {
            self.may_copy |= !self.looks.is_empty();
            self.look()?;
            self.may_copy = self.may_copy && self.copy_round()?;
            if self.may_copy {
                return Ok(false);
            }
            if self.goal.as_ref().is_some_and(|goal| self.has_reached(goal))
                && self.looks.is_empty()
            {
                return Ok(true);
            }
        }
        self.step().map(|()| false)
    }

    fn recover(&mut self, mut error: Error, pause: &mut Duration) -> Result<()> {
        (self.reader, self.history, self.copier) = Default::default();
        loop {
            if !passes(&error) {
                return Err(error);
            }
            self.out.flush()?;
            *pause = (*pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            warn!("source: {error:#}; trying again in {pause:?}");
            self.out.batcher.run().observer.waiting_for(SOURCE, true);
            thread::sleep(*pause);
            match self.reconnect() {
                Ok(()) => return Ok(()),
                Err(next) => error = next,
            }
        }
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
        let (place, server) = (&mut self.out.place, &self.link.server);
        if place.server != server.log_owner() && place.gtids.is_some() && server.has_gtids() {
            info!("the source is now the server {}", server.log_owner());
            (place.server, place.location) = (server.log_owner(), None);
        }
    }

    fn has_reached(&self, goal: &Location) -> bool {
        let location = self.out.place.location.as_ref().filter(|_| self.reader.is_some());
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
            Item::Nothing if self.out.place.location.as_ref() == Some(&end) => {
                Some(Timestamp::now())
            }
            _ => None,
        };
        match item {
            Item::Transaction(transaction) => self.take(transaction, &end)?,
            // A run that began at a file's position can follow a failover from here on.
            Item::Earlier(set) if self.link.server.has_gtids() && set != Default::default() => {
                self.out.place.gtids.get_or_insert(set);
            }
            Item::Earlier(_) | Item::Nothing => {}
        }
        (self.out.place.location, self.reader) = (Some(end), Some(reader));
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
        let request = self.link.request(&self.out.place)?;
        self.link.reader(&request)
    }
}

fn time_of(transaction: &Transaction) -> Option<Timestamp> {
    Timestamp::from_millisecond(transaction.millis.cast_signed()).ok()
}

fn passes(error: &Error) -> bool {
    mysql_client::passes(error) || mysql_client::code(error) == Some(TABLE_WAS_REBUILT)
}
