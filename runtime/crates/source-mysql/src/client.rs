//! Holds the source's main connection, and opens further sessions and binlog readers to the same
//! server.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use cdc_core::Shutdown;
use cdc_core::findings::Findings;
use plugin_sdk::TableName;

use crate::binlog::{BinlogItem, BinlogReader, DumpRequest, EventRole, QueryEvent, TableFilter};
use crate::history::LoggedStatement;
use crate::position::{BinlogPosition, FileOffset};
use crate::schema::charset::{CharsetCache, CharsetLoader};
use crate::server::catalog::{self, CatalogTable};
use crate::server::table_checks::TableFaults;
use crate::server::{BinlogFilter, Server, Session, checks, resume};
use crate::settings::{MysqlSettings, can_be_captured};
use crate::sql::{Statement, StatementContext, table_name};

pub type SharedTables = Rc<RefCell<BTreeSet<TableName>>>;

pub struct SourceClient {
    pub settings: MysqlSettings,
    pub server: Server,
    /// For short queries.
    pub session: Session,
    charsets: CharsetCache,
    pub filter: BinlogFilter,
    pub folder: Arc<Path>,
    pub shutdown: Shutdown,
}

impl SourceClient {
    /// `folder` is for transactions that do not fit in memory.
    pub fn open(settings: MysqlSettings, folder: Arc<Path>, shutdown: Shutdown) -> Result<Self> {
        let mut session = Session::open(&settings.login, &shutdown)?;
        let server = Server::read(&mut session)?;
        Ok(Self {
            settings,
            server,
            session,
            charsets: CharsetCache::default(),
            filter: BinlogFilter::default(),
            folder,
            shutdown,
        })
    }

    /// Connects again, perhaps to another server, and refuses one that fails the checks.
    pub fn reopen(&mut self) -> Result<()> {
        self.session = Session::open(&self.settings.login, &self.shutdown)?;
        self.server = Server::read(&mut self.session)?;
        let mut findings = Findings::default();
        self.check(&mut findings).and_then(|_| findings.enforce())
    }

    /// Says whether there is a binlog that the user may ask about.
    pub fn check(&mut self, findings: &mut Findings) -> Result<bool> {
        if !checks::check_settings(&self.server, findings) {
            return Ok(false);
        }
        let filter = checks::check_coverage(&self.server, &mut self.session, findings)?;
        Ok(filter.map(|filter| self.filter = filter).is_some())
    }

    pub fn new_session(&self) -> Result<Session> {
        let session = Session::open(&self.settings.login, &self.shutdown)?;
        if session.identity != self.server.identity {
            let fault = io::Error::other("the source's `url` has led to another server");
            return Err(mysql_async::Error::from(fault).into());
        }
        Ok(session)
    }

    /// Checks that the server can go on from the position, and says how to ask for that.
    pub fn request(&mut self, position: &BinlogPosition) -> Result<DumpRequest> {
        let request = resume::request(position, &self.server, &mut self.session)?;
        let set = position.gtids.as_ref().filter(|_| self.server.is_mariadb);
        let (DumpRequest::At(location), Some(set)) = (&request, set) else { return Ok(request) };
        // MariaDB alone can tell which of a file's transactions a set has. So the location only
        // shows that the file is still the same, and that `start` is between transactions.
        let mut reader = self.statement_reader(&request)?;
        reader.next(true)?;
        let is_start = location.created == 0 && *location != self.end_of_log()?;
        if is_start {
            reader.next(true)?;
        }
        Ok(DumpRequest::After(set.clone()))
    }

    /// It keeps the rows of the tables that `tables` takes, and of those that are in `parents` when
    /// they come.
    pub fn reader(&self, request: &DumpRequest, parents: &SharedTables) -> Result<BinlogReader> {
        let (tables, parents) = (self.settings.tables.clone(), parents.clone());
        let ignores_case = self.server.ignores_name_case();
        self.open_reader(
            request,
            Box::new(move |name| {
                (can_be_captured(name) && tables.has(name))
                    || parents.borrow().contains(&table_name(
                        &name.schema,
                        &name.table,
                        ignores_case,
                    ))
            }),
        )
    }

    /// It keeps no rows.
    pub fn statement_reader(&self, request: &DumpRequest) -> Result<BinlogReader> {
        self.open_reader(request, Box::new(|_| false))
    }

    fn open_reader(&self, request: &DumpRequest, wanted: TableFilter) -> Result<BinlogReader> {
        BinlogReader::open(
            (self.new_session()?, &self.server),
            request,
            wanted,
            self.folder.clone(),
        )
    }

    /// The DDL from `request` up to `end`, each statement with the end of its transaction.
    pub fn ddl_until(
        &mut self,
        request: &DumpRequest,
        end: &FileOffset,
    ) -> Result<Vec<(FileOffset, LoggedStatement)>> {
        let mut all = Vec::new();
        if matches!(request, DumpRequest::At(start) if start.has_reached(end)) {
            return Ok(all);
        }
        let mut reader = self.statement_reader(request)?;
        while !reader.location().has_reached(end) {
            let Some(BinlogItem::Transaction(transaction)) = reader.next(true)? else { continue };
            transaction.events.for_each(|role, kind, data| {
                let logged = self.parse_statement(role, &QueryEvent::parse(kind, data)?)?;
                if !matches!(logged.statement, Statement::NoTableChange | Statement::Write { .. }) {
                    all.push((reader.location().clone(), logged));
                }
                Ok(())
            })?;
        }
        Ok(all)
    }

    pub fn parse_statement(
        &mut self,
        role: EventRole,
        query: &QueryEvent,
    ) -> Result<LoggedStatement> {
        let mut charsets = self.charsets();
        let charset = match query.collation.filter(|_| !query.text.is_ascii()) {
            Some(collation) => charsets.server.charset(collation)?,
            None => "utf8mb4",
        };
        let text = charsets.get(charset)?.decode_statement(&query.text);
        let &QueryEvent { schema, sql_mode, server_collation, .. } = query;
        let context =
            StatementContext { schema, sql_mode, ignores_case: self.server.ignores_name_case() };
        let is_thread_specific = matches!(role, EventRole::ThreadSpecificQuery);
        let statement = match Statement::parse(&text, context) {
            Statement::Truncate(table) if is_thread_specific => Statement::MayTruncate(table),
            statement => statement,
        };
        Ok(LoggedStatement {
            statement,
            default_schema: schema.into(),
            sql_mode,
            server_collation,
            is_thread_specific,
        })
    }

    pub fn look_up(&mut self, name: &TableName) -> Result<Option<CatalogTable>> {
        catalog::look_up(&self.server, &mut self.session, name)
    }

    pub fn report(&mut self, faults: TableFaults, findings: &mut Findings) -> Result<()> {
        faults.report((&self.server, &self.filter), &mut self.session, findings)
    }

    /// Makes an error of the faults, if there are any.
    pub fn enforce(&mut self, faults: TableFaults) -> Result<()> {
        let mut findings = Findings::default();
        self.report(faults, &mut findings).and_then(|()| findings.enforce())
    }

    pub fn end_of_log(&mut self) -> Result<FileOffset> {
        self.server.end_of_log(&mut self.session)
    }

    pub fn charsets(&mut self) -> CharsetLoader<'_> {
        CharsetLoader {
            loaded: &mut self.charsets,
            server: &self.server,
            session: Some(&mut self.session),
        }
    }
}
