//! Gathers events into transactions. Each type of event is named here, or stops the run.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use cdc_core::RESYNC;
use mysql_async::binlog::EventFlags;
use mysql_async::binlog::events::{Event, GtidEvent, PreviousGtidsEvent};
use plugin_sdk::TableName;
use uuid::Uuid;

use super::bytes::Bytes;
use super::dump::{Dump, Request};
use super::query::{COMPRESSED_QUERY, EXECUTE_LOAD, QUERY, Query};
use super::rows::Rows;
use super::table_map::TableMap;
use super::transaction::{Ending, Entries, Entry, Transaction};
use crate::gtid::{Gtid, GtidSet, Origin};
use crate::place::Location;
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
/// The variables and file blocks of a statement that follows, which is judged itself.
const STATEMENT_INPUTS: [u8; 6] = [5, 13, 14, 9, 11, 17];
/// The text behind row events, in both kinds of server; group replication's context and views.
const REMARKS: [u8; 4] = [29, 160, 36, 37];
/// The table id of an event that only ends a statement.
const NO_TABLE: u64 = 0xff_ffff;

/// The flags of MariaDB's GTID event, and then its further flags.
const STANDS_ALONE: u8 = 1;
const HAS_COMMIT_ID: u8 = 2;
const HAS_XID: u8 = 64 | 128;
const STARTS_OR_UNDOES_ALTER: u8 = 2 | 8;

/// Says which tables' rows to keep.
type Wanted = Box<dyn Fn(&TableName) -> bool>;

pub enum Item {
    Transaction(Transaction),
    /// All GTIDs before this point.
    Earlier(GtidSet),
    /// Only the location has moved, if that.
    Nothing,
}

pub struct Reader {
    dump: Dump,
    wanted: Wanted,
    folder: Arc<Path>,
    open: Option<Open>,
}

struct Open {
    transaction: Transaction,
    /// Else its first statement is all of it.
    has_begun: bool,
    /// MariaDB can log an ALTER TABLE also as it starts, and as it is rolled back.
    is_void: bool,
    /// Whether each table is wanted, by id.
    tables: HashMap<u64, bool>,
    /// Each with the length of the entries before it.
    savepoints: Vec<(String, u64)>,
    xid: String,
}

impl Reader {
    pub fn open(
        (session, server): (Session, &Server),
        request: &Request,
        wanted: Wanted,
        folder: Arc<Path>,
    ) -> Result<Self> {
        Ok(Self { dump: Dump::open(session, server, request)?, wanted, folder, open: None })
    }

    /// Where the latest item ended, until the next is asked for.
    pub fn location(&self) -> &Location {
        &self.dump.location
    }

    /// Unless it `waits`, it gives only an item that has arrived. An idle server sends one a second.
    pub fn next(&mut self, waits: bool) -> Result<Option<Item>> {
        while let Some(event) = self.dump.next(waits)? {
            let item = self.take(&event);
            if let Some(item) = item.with_context(|| format!("binlog {}", self.dump.location))? {
                return Ok(Some(item));
            }
        }
        Ok(None)
    }

    fn take(&mut self, event: &Event) -> Result<Option<Item>> {
        let kind = event.header().event_type_raw();
        let is_part = matches!(kind, QUERY | EXECUTE_LOAD | COMPRESSED_QUERY | TABLE_MAP)
            || matches!(kind, XID | XA_PREPARE)
            || Rows::is_kind(kind);
        if is_part {
            let open = self.open.as_mut().context(
                "the position is inside a transaction; `start` must name the beginning of one",
            )?;
            let Some(ending) = open.take(event, &self.wanted)? else { return Ok(None) };
            let ended = self.open.take().map(|open| Transaction { ending, ..open.transaction });
            return Ok(ended.map(Item::Transaction));
        }
        match kind {
            GTID | ANONYMOUS_GTID | TAGGED_GTID | MARIADB_GTID => self.begin(kind, event)?,
            PREVIOUS_GTIDS => return Ok(Some(Item::Earlier(earlier(event)?))),
            INCIDENT => bail!("the server notes that changes are missing from here; {RESYNC}"),
            _ if FRAMING
                .iter()
                .chain(&STATEMENT_INPUTS)
                .chain(&REMARKS)
                .any(|own| *own == kind) => {}
            _ => ensure!(
                event.header().flags().contains(EventFlags::LOG_EVENT_IGNORABLE_F),
                "an event is of type {kind}, which is not known, and may change rows. Use a \
                 release of cdc-run that knows this server's version"
            ),
        }
        Ok(self.open.is_none().then_some(Item::Nothing))
    }

    fn begin(&mut self, kind: u8, event: &Event) -> Result<()> {
        ensure!(self.open.is_none(), "the transaction before has no end; {RESYNC}");
        let header = event.header();
        let mut millis = u64::from(header.timestamp()) * 1000;
        let mut is_void = false;
        let (gtid, has_begun) = if kind == MARIADB_GTID {
            let mut data = Bytes(event.data());
            let (number, domain) = (data.little(8)?, data.little(4)?.try_into()?);
            let flags = data.byte()?;
            let stands_alone = flags & STANDS_ALONE != 0;
            data.take(if flags & HAS_COMMIT_ID != 0 { 8 } else { 0 })?;
            is_void = stands_alone
                && flags & HAS_XID == 0
                && data.byte().unwrap_or(0) & STARTS_OR_UNDOES_ALTER != 0;
            (Some(Gtid::Mariadb { domain, server: header.server_id(), number }), !stands_alone)
        } else {
            let own: GtidEvent = event.read_event()?;
            if own.original_commit_timestamp() > 0 {
                millis = own.original_commit_timestamp() / 1000;
            }
            let origin = origin(own.sid(), own.tag().map(|tag| tag.as_str()));
            ((kind != ANONYMOUS_GTID).then(|| Gtid::Mysql(origin, own.gno())), false)
        };
        let mut start = self.dump.location.clone();
        start.offset = start.offset.saturating_sub(header.event_size().into());
        let (ending, entries) = (Ending::Commit, Entries::new(&self.folder));
        let transaction = Transaction { gtid, start, millis, ending, entries };
        let (tables, savepoints, xid) = Default::default();
        self.open = Some(Open { transaction, has_begun, is_void, tables, savepoints, xid });
        Ok(())
    }
}

impl Open {
    /// Says how the transaction ends, if this event ends it.
    fn take(&mut self, event: &Event, wanted: &Wanted) -> Result<Option<Ending>> {
        let (kind, data) = (event.header().event_type_raw(), event.data());
        let entries = &mut self.transaction.entries;
        match kind {
            XID => return Ok(Some(Ending::Commit)),
            XA_PREPARE if Bytes(data).byte()? == 1 => return Ok(Some(Ending::Commit)),
            XA_PREPARE => return Ok(Some(Ending::Prepare(std::mem::take(&mut self.xid)))),
            QUERY | EXECUTE_LOAD | COMPRESSED_QUERY => return self.take_query(event),
            TABLE_MAP => {
                let map = TableMap::parse(data)?;
                let is_wanted = wanted(&map.name);
                self.tables.insert(map.id, is_wanted);
                if is_wanted {
                    entries.push(Entry::TableMap, kind, data)?;
                }
            }
            _ => match Rows::table_id(data).map(|id| (id, self.tables.get(&id)))? {
                (_, Some(true)) => entries.push(Entry::Rows, kind, data)?,
                (_, Some(false)) => {}
                (id, None) => ensure!(id & NO_TABLE == NO_TABLE, "rows come with no table map"),
            },
        }
        Ok(None)
    }

    /// The server writes the statements that steer a transaction itself, in one spelling.
    fn take_query(&mut self, event: &Event) -> Result<Option<Ending>> {
        let (kind, data) = (event.header().event_type_raw(), event.data());
        let (query, entries) = (Query::parse(kind, data)?, &mut self.transaction.entries);
        let text = String::from_utf8_lossy(&query.text);
        let savepoint = |name: &str| name.trim_matches(['`', '"']).to_lowercase();
        if text == "BEGIN" || text.starts_with("XA START ") {
            self.has_begun = true;
        } else if text == "COMMIT" {
            return Ok(Some(Ending::Commit));
        } else if text == "ROLLBACK" || self.is_void {
            return entries.truncate(0).map(|()| Some(Ending::Commit));
        } else if let Some(name) = text.strip_prefix("SAVEPOINT ") {
            self.savepoints.push((savepoint(name), entries.size()));
        } else if let Some(name) = text.strip_prefix("ROLLBACK TO ").map(savepoint) {
            let index = self.savepoints.iter().rposition(|(own, _)| *own == name);
            let index = index.with_context(|| format!("no savepoint is {name}; {RESYNC}"))?;
            self.savepoints.truncate(index + 1);
            entries.truncate(self.savepoints[index].1)?;
        } else if let Some(xid) = text.strip_prefix("XA END ") {
            self.xid = xid.into();
        } else if let Some(xid) = text.strip_prefix("XA COMMIT ") {
            return Ok(Some(Ending::CommitPrepared(xid.into())));
        } else if let Some(xid) = text.strip_prefix("XA ROLLBACK ") {
            return Ok(Some(Ending::RollBackPrepared(xid.into())));
        } else {
            let is_private =
                event.header().flags().contains(EventFlags::LOG_EVENT_THREAD_SPECIFIC_F);
            entries.push(
                if is_private { Entry::PrivateQuery } else { Entry::Query },
                kind,
                data,
            )?;
            return Ok((!self.has_begun).then_some(Ending::Commit));
        }
        Ok(None)
    }
}

fn origin(uuid: [u8; 16], tag: Option<&str>) -> Origin {
    Origin(Uuid::from_bytes(uuid), tag.unwrap_or_default().into())
}

fn earlier(event: &Event) -> Result<GtidSet> {
    let mut set = GtidSet::default();
    for sid in event.read_event::<PreviousGtidsEvent>()?.sids() {
        let origin = origin(sid.uuid(), sid.tag().map(|tag| tag.as_str()));
        for interval in sid.intervals() {
            set.add_interval(&origin, (interval.start(), interval.end().saturating_sub(1)));
        }
    }
    Ok(set)
}
