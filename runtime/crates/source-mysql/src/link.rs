//! One server, and the connections to it.

use std::io;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use cdc_core::Shutdown;
use cdc_core::findings::Findings;

use crate::binlog::{Reader, Request};
use crate::place::{Location, Place};
use crate::schema::charset::{Charsets, Loaded};
use crate::server::{Server, Session, checks, resume};
use crate::settings::{Settings, can_be_captured};

pub struct Link {
    pub settings: Settings,
    pub server: Server,
    /// For short queries.
    pub session: Session,
    charsets: Loaded,
    folder: Arc<Path>,
    pub shutdown: Shutdown,
}

impl Link {
    /// `folder` takes what does not fit in memory.
    pub fn open(settings: Settings, folder: Arc<Path>, shutdown: Shutdown) -> Result<Self> {
        let mut session = Session::open(&settings.login, &shutdown)?;
        let server = Server::read(&mut session)?;
        Ok(Self { settings, server, session, charsets: Loaded::default(), folder, shutdown })
    }

    /// Connects again, perhaps to another server, and refuses one that is unfit.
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

    pub fn another_session(&self) -> Result<Session> {
        let session = Session::open(&self.settings.login, &self.shutdown)?;
        if session.identity != self.server.identity {
            let fault = io::Error::other("the source's `url` has led to another server");
            return Err(mysql_async::Error::from(fault).into());
        }
        Ok(session)
    }

    pub fn request(&mut self, place: &Place) -> Result<Request> {
        let request = resume::request(place, &self.server, &mut self.session)?;
        let set = place.gtids.as_ref().filter(|_| self.server.is_mariadb);
        let (Request::At(location), Some(set)) = (&request, set) else { return Ok(request) };
        // MariaDB alone can tell which of a file's transactions a set has. So the location only
        // shows that the file is still the same, and that `start` is between transactions.
        let mut reader = self.reader(&request)?;
        reader.next(true)?;
        let is_start = location.created == 0 && *location != self.end_of_log()?;
        if is_start {
            reader.next(true)?;
        }
        Ok(Request::After(set.clone()))
    }

    pub fn reader(&self, request: &Request) -> Result<Reader> {
        let tables = self.settings.tables.clone();
        let wanted = Box::new(move |name: &_| can_be_captured(name) && tables.has(name));
        Reader::open((self.another_session()?, &self.server), request, wanted, self.folder.clone())
    }

    pub fn end_of_log(&mut self) -> Result<Location> {
        self.server.end_of_log(&mut self.session)
    }

    pub fn charsets(&mut self) -> Charsets<'_> {
        Charsets {
            loaded: &mut self.charsets,
            server: &self.server,
            session: Some(&mut self.session),
        }
    }
}
