//! Holds the source's main connection, and opens further sessions and binlog readers to the same
//! server.

use std::io;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use cdc_core::Shutdown;
use cdc_core::findings::Findings;

use crate::binlog::{BinlogReader, DumpRequest};
use crate::position::{BinlogPosition, FileOffset};
use crate::schema::charset::{CharsetCache, CharsetLoader};
use crate::server::{Server, Session, checks, resume};
use crate::settings::{MysqlSettings, can_be_captured};

pub struct SourceClient {
    pub settings: MysqlSettings,
    pub server: Server,
    /// For short queries.
    pub session: Session,
    charsets: CharsetCache,
    folder: Arc<Path>,
    pub shutdown: Shutdown,
}

impl SourceClient {
    /// `folder` is for transactions that do not fit in memory.
    pub fn open(settings: MysqlSettings, folder: Arc<Path>, shutdown: Shutdown) -> Result<Self> {
        let mut session = Session::open(&settings.login, &shutdown)?;
        let server = Server::read(&mut session)?;
        Ok(Self { settings, server, session, charsets: CharsetCache::default(), folder, shutdown })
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
        Ok(checks::check_settings(&self.server, findings)
            && checks::check_coverage(&self.server, &mut self.session, findings)?)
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
        let mut reader = self.reader(&request)?;
        reader.next(true)?;
        let is_start = location.created == 0 && *location != self.end_of_log()?;
        if is_start {
            reader.next(true)?;
        }
        Ok(DumpRequest::After(set.clone()))
    }

    pub fn reader(&self, request: &DumpRequest) -> Result<BinlogReader> {
        let tables = self.settings.tables.clone();
        let wanted = Box::new(move |name: &_| can_be_captured(name) && tables.has(name));
        BinlogReader::open(
            (self.new_session()?, &self.server),
            request,
            wanted,
            self.folder.clone(),
        )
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
