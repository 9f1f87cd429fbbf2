//! Finds the rows of an XA transaction, which are logged at its prepare and sent at its commit.

use anyhow::{Result, bail};
use cdc_core::RESYNC;
use tracing::info;

use super::MysqlStream;
use crate::binlog::{BinlogItem, DumpRequest, TransactionEnd, TransactionEvents};
use crate::position::FileOffset;
use crate::server::files;

impl MysqlStream<'_> {
    /// A transaction that was prepared before this run, or before `start`, is sought in the
    /// server's files.
    pub(super) fn take_prepared(
        &mut self,
        xid: &str,
        commit: &FileOffset,
    ) -> Result<TransactionEvents> {
        if let Some(transaction) = self.prepared.remove(xid) {
            return Ok(transaction.events);
        }
        info!("looking for the rows of the XA transaction {xid}");
        let wanted = TransactionEnd::Prepare(xid.into());
        for end in files(&mut self.client.session)?.iter().rev() {
            let start = FileOffset::new(&end.file, FileOffset::START);
            if !commit.has_reached(&start) {
                continue;
            }
            let end = if end.file == commit.file { commit } else { end };
            let (mut reader, mut latest) =
                (self.client.reader(&DumpRequest::At(start), &self.parents)?, None);
            while !reader.location().has_reached(end) {
                if let Some(BinlogItem::Transaction(transaction)) = reader.next(true)?
                    && transaction.ending == wanted
                {
                    latest = Some(transaction.events);
                }
            }
            if let Some(events) = latest {
                return Ok(events);
            }
        }
        bail!(
            "the XA transaction {xid} commits at {commit}, and the server has purged the part of \
             its binlog that had its rows; {RESYNC}"
        )
    }
}
