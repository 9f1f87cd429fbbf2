//! An XA transaction's rows are logged when it is prepared, and count only once it is committed.

use anyhow::{Result, bail};
use cdc_core::RESYNC;
use tracing::info;

use super::Stream;
use crate::binlog::{Ending, Entries, Item, Request};
use crate::place::Location;
use crate::server::files;

impl Stream<'_> {
    /// One that was prepared before this run, or before `start`, is sought in the server's files.
    pub(super) fn take_prepared(&mut self, xid: &str, commit: &Location) -> Result<Entries> {
        if let Some(transaction) = self.prepared.remove(xid) {
            return Ok(transaction.entries);
        }
        info!("looking for the rows of the XA transaction {xid}");
        let wanted = Ending::Prepare(xid.into());
        for end in files(&mut self.link.session)?.iter().rev() {
            let start = Location::new(&end.file, Location::START);
            if !commit.has_reached(&start) {
                continue;
            }
            let end = if end.file == commit.file { commit } else { end };
            let (mut reader, mut latest) = (self.link.reader(&Request::At(start))?, None);
            while !reader.location().has_reached(end) {
                if let Some(Item::Transaction(transaction)) = reader.next(true)?
                    && transaction.ending == wanted
                {
                    latest = Some(transaction.entries);
                }
            }
            if let Some(entries) = latest {
                return Ok(entries);
            }
        }
        bail!(
            "the XA transaction {xid} commits at {commit}, and the server has purged the part of \
             its binlog that had its rows; {RESYNC}"
        )
    }
}
