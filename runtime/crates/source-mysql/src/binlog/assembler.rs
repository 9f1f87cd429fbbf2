//! Assembles binlog events into transactions. An event of a type that is not listed here stops the
//! run.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use cdc_core::RESYNC;
use mysql_async::binlog::EventFlags;
use mysql_async::binlog::events::{Event, GtidEvent, PreviousGtidsEvent};
use plugin_sdk::TableName;
use uuid::Uuid;

use super::bytes::ByteReader;
use super::dump::{BinlogDump, DumpRequest};
use super::query::{COMPRESSED_QUERY, EXECUTE_LOAD, QUERY, QueryEvent};
use super::rows::RowsEvent;
use super::table_map::TableMap;
use super::transaction::{EventRole, Transaction, TransactionEnd, TransactionEvents};
use crate::gtid::{Gtid, GtidSet, GtidSource};
use crate::position::FileOffset;
use crate::server::{Server, Session};

const XID: u8 = 16;
const TABLE_MAP: u8 = 19;
const INCIDENT: u8 = 26;
const GTID: u8 = 33;
const ANONYMOUS_GTID: u8 = 34;
const PREVIOUS_GTIDS: u8 = 35;
const XA_PREPARE: u8 = 38;
const TAGGED_GTID: u8 = 42;
const MARIADB_GTID: u8 = 162;
/// Stop, rotate, format, heartbeats and payload; MariaDB's checkpoint, GTID list and encryption.
const FRAMING: [u8; 9] = [3, 4, 15, 27, 41, 40, 161, 163, 164];
/// The variables and file blocks of a statement that follows. Only that statement is examined.
const STATEMENT_INPUTS: [u8; 6] = [5, 13, 14, 9, 11, 17];
/// The text behind row events, in both kinds of server; group replication's context and views.
const ANNOTATIONS: [u8; 4] = [29, 160, 36, 37];
/// The table id of an event that only ends a statement.
const NO_TABLE: u64 = 0xff_ffff;

/// The flags of MariaDB's GTID event, and then its further flags.
const STANDS_ALONE: u8 = 1;
const HAS_COMMIT_ID: u8 = 2;
const HAS_XID: u8 = 64 | 128;
const STARTS_OR_UNDOES_ALTER: u8 = 2 | 8;

/// Says which tables' rows to keep.
pub type TableFilter = Box<dyn Fn(&TableName) -> bool>;

pub enum BinlogItem {
    Transaction(Transaction),
    /// The set of all GTIDs before this point.
    PreviousGtids(GtidSet),
    /// A heartbeat or another event outside a transaction. At most the offset has moved.
    Other,
}

pub struct BinlogReader {
    dump: BinlogDump,
    wanted: TableFilter,
    folder: Arc<Path>,
    open: Option<OpenTransaction>,
}

struct OpenTransaction {
    transaction: Transaction,
    /// Whether BEGIN was seen. If not, the first statement is the whole transaction.
    has_begun: bool,
    /// MariaDB can log an ALTER TABLE also as it starts, and as it is rolled back.
    is_discarded: bool,
    /// Whether each table is wanted, by id.
    tables: HashMap<u64, bool>,
    /// Each savepoint's name, with the size of the events before it.
    savepoints: Vec<(String, u64)>,
    xid: String,
}

impl BinlogReader {
    pub fn open(
        (session, server): (Session, &Server),
        request: &DumpRequest,
        wanted: TableFilter,
        folder: Arc<Path>,
    ) -> Result<Self> {
        Ok(Self { dump: BinlogDump::open(session, server, request)?, wanted, folder, open: None })
    }

    /// Where the latest item ended, until the next is asked for.
    pub fn location(&self) -> &FileOffset {
        &self.dump.location
    }

    /// Unless `waits`, this gives only an item that has arrived. An idle server sends one a second.
    pub fn next(&mut self, waits: bool) -> Result<Option<BinlogItem>> {
        while let Some(event) = self.dump.next(waits)? {
            let item = self.assemble(&event);
            if let Some(item) = item.with_context(|| format!("binlog {}", self.dump.location))? {
                return Ok(Some(item));
            }
        }
        Ok(None)
    }

    fn assemble(&mut self, event: &Event) -> Result<Option<BinlogItem>> {
        let kind = event.header().event_type_raw();
        let is_in_transaction = matches!(kind, QUERY | EXECUTE_LOAD | COMPRESSED_QUERY | TABLE_MAP)
            || matches!(kind, XID | XA_PREPARE)
            || RowsEvent::is_kind(kind);
        if is_in_transaction {
            let open = self.open.as_mut().context(
                "the position is inside a transaction; `start` must name the beginning of one",
            )?;
            let Some(ending) = open.add_event(event, &self.wanted)? else { return Ok(None) };
            let ended = self.open.take().map(|open| Transaction { ending, ..open.transaction });
            return Ok(ended.map(BinlogItem::Transaction));
        }
        match kind {
            GTID | ANONYMOUS_GTID | TAGGED_GTID | MARIADB_GTID => self.begin(kind, event)?,
            PREVIOUS_GTIDS => return Ok(Some(BinlogItem::PreviousGtids(previous_gtids(event)?))),
            INCIDENT => bail!("the server notes that changes are missing from here; {RESYNC}"),
            _ if FRAMING
                .iter()
                .chain(&STATEMENT_INPUTS)
                .chain(&ANNOTATIONS)
                .any(|ignored| *ignored == kind) => {}
            _ => ensure!(
                event.header().flags().contains(EventFlags::LOG_EVENT_IGNORABLE_F),
                "an event is of type {kind}, which is not known, and may change rows. Use a \
                 release of cdc-run that knows this server's version"
            ),
        }
        Ok(self.open.is_none().then_some(BinlogItem::Other))
    }

    fn begin(&mut self, kind: u8, event: &Event) -> Result<()> {
        ensure!(self.open.is_none(), "the transaction before has no end; {RESYNC}");
        let header = event.header();
        let mut millis = u64::from(header.timestamp()) * 1000;
        let mut is_discarded = false;
        let (gtid, has_begun) = if kind == MARIADB_GTID {
            let mut data = ByteReader(event.data());
            let (number, domain) = (data.little_endian(8)?, data.little_endian(4)?.try_into()?);
            let flags = data.byte()?;
            let stands_alone = flags & STANDS_ALONE != 0;
            data.take(if flags & HAS_COMMIT_ID != 0 { 8 } else { 0 })?;
            is_discarded = stands_alone
                && flags & HAS_XID == 0
                && data.byte().unwrap_or(0) & STARTS_OR_UNDOES_ALTER != 0;
            (Some(Gtid::Mariadb { domain, server: header.server_id(), number }), !stands_alone)
        } else {
            let gtid_event: GtidEvent = event.read_event()?;
            if gtid_event.original_commit_timestamp() > 0 {
                millis = gtid_event.original_commit_timestamp() / 1000;
            }
            let source = gtid_source(gtid_event.sid(), gtid_event.tag().map(|tag| tag.as_str()));
            ((kind != ANONYMOUS_GTID).then(|| Gtid::Mysql(source, gtid_event.gno())), false)
        };
        let mut start = self.dump.location.clone();
        start.offset = start.offset.saturating_sub(header.event_size().into());
        let (ending, events) = (TransactionEnd::Commit, TransactionEvents::new(&self.folder));
        let transaction = Transaction { gtid, start, millis, ending, events };
        let (tables, savepoints, xid) = Default::default();
        self.open =
            Some(OpenTransaction { transaction, has_begun, is_discarded, tables, savepoints, xid });
        Ok(())
    }
}

impl OpenTransaction {
    /// Says how the transaction ends, if this event ends it.
    fn add_event(&mut self, event: &Event, wanted: &TableFilter) -> Result<Option<TransactionEnd>> {
        let (kind, data) = (event.header().event_type_raw(), event.data());
        let events = &mut self.transaction.events;
        match kind {
            XID => return Ok(Some(TransactionEnd::Commit)),
            XA_PREPARE if ByteReader(data).byte()? == 1 => return Ok(Some(TransactionEnd::Commit)),
            XA_PREPARE => return Ok(Some(TransactionEnd::Prepare(std::mem::take(&mut self.xid)))),
            QUERY | EXECUTE_LOAD | COMPRESSED_QUERY => return self.add_query(event),
            TABLE_MAP => {
                let map = TableMap::parse(data)?;
                let is_wanted = wanted(&map.name);
                self.tables.insert(map.id, is_wanted);
                if is_wanted {
                    events.push(EventRole::TableMap, kind, data)?;
                }
            }
            _ => match RowsEvent::table_id(data).map(|id| (id, self.tables.get(&id)))? {
                (_, Some(true)) => events.push(EventRole::Rows, kind, data)?,
                (_, Some(false)) => {}
                (id, None) => ensure!(id & NO_TABLE == NO_TABLE, "rows come with no table map"),
            },
        }
        Ok(None)
    }

    /// The server generates transaction control statements itself, so their spelling is fixed.
    fn add_query(&mut self, event: &Event) -> Result<Option<TransactionEnd>> {
        let (kind, data) = (event.header().event_type_raw(), event.data());
        let (query, events) = (QueryEvent::parse(kind, data)?, &mut self.transaction.events);
        let text = String::from_utf8_lossy(&query.text);
        let savepoint = |name: &str| name.trim_matches(['`', '"']).to_lowercase();
        if text == "BEGIN" || text.starts_with("XA START ") {
            self.has_begun = true;
        } else if text == "COMMIT" {
            return Ok(Some(TransactionEnd::Commit));
        } else if text == "ROLLBACK" || self.is_discarded {
            return events.truncate(0).map(|()| Some(TransactionEnd::Commit));
        } else if let Some(name) = text.strip_prefix("SAVEPOINT ") {
            self.savepoints.push((savepoint(name), events.size()));
        } else if let Some(name) = text.strip_prefix("ROLLBACK TO ").map(savepoint) {
            let index = self.savepoints.iter().rposition(|(savepoint, _)| *savepoint == name);
            let index = index.with_context(|| format!("no savepoint is {name}; {RESYNC}"))?;
            self.savepoints.truncate(index + 1);
            events.truncate(self.savepoints[index].1)?;
        } else if let Some(xid) = text.strip_prefix("XA END ") {
            self.xid = xid.into();
        } else if let Some(xid) = text.strip_prefix("XA COMMIT ") {
            return Ok(Some(TransactionEnd::CommitPrepared(xid.into())));
        } else if let Some(xid) = text.strip_prefix("XA ROLLBACK ") {
            return Ok(Some(TransactionEnd::RollBackPrepared(xid.into())));
        } else {
            let is_thread_specific =
                event.header().flags().contains(EventFlags::LOG_EVENT_THREAD_SPECIFIC_F);
            events.push(
                if is_thread_specific { EventRole::ThreadSpecificQuery } else { EventRole::Query },
                kind,
                data,
            )?;
            return Ok((!self.has_begun).then_some(TransactionEnd::Commit));
        }
        Ok(None)
    }
}

fn gtid_source(uuid: [u8; 16], tag: Option<&str>) -> GtidSource {
    GtidSource(Uuid::from_bytes(uuid), tag.unwrap_or_default().into())
}

fn previous_gtids(event: &Event) -> Result<GtidSet> {
    let mut set = GtidSet::default();
    for sid in event.read_event::<PreviousGtidsEvent>()?.sids() {
        let source = gtid_source(sid.uuid(), sid.tag().map(|tag| tag.as_str()));
        for interval in sid.intervals() {
            set.add_interval(&source, (interval.start(), interval.end().saturating_sub(1)));
        }
    }
    Ok(set)
}
