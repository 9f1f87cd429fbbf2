//! Drops transactions whose end the redo never shows, which would hold back the start SCN for ever.

use std::collections::{HashMap, HashSet, VecDeque};

use anyhow::Result;
use tracing::info;

use super::connection::OracleConnection;
use crate::assembler::TransactionAssembler;
use crate::mined_row::Xid;

const REMEMBERED: usize = 100;

#[derive(Default)]
pub struct Orphans {
    /// The transactions that the server no longer lists, each with an SCN by which it had ended.
    ended_by: HashMap<Xid, u64>,
    /// The floor at the latest poll, so that there is one poll for each log switch.
    floor: u64,
}

impl Orphans {
    pub fn is_due(&self, assembler: &TransactionAssembler, floor: u64) -> bool {
        floor > self.floor && assembler.open_transactions().any(|(_, open)| open.first_scn < floor)
    }

    /// Records which transactions the server no longer lists. Absence alone proves nothing: the
    /// commit may be yet to be mined.
    pub fn poll(
        &mut self,
        connection: &OracleConnection,
        assembler: &TransactionAssembler,
        floor: u64,
    ) -> Result<()> {
        let open = connection.rows::<String>("SELECT RAWTOHEX(XID) FROM GV$TRANSACTION")?;
        let open: HashSet<Xid> = open.iter().map(|xid| Xid::parse(xid)).collect::<Result<_>>()?;
        let now = connection.now()?.0;
        let absent =
            assembler.open_transactions().map(|(xid, _)| xid).filter(|xid| !open.contains(xid));
        let since = |xid: &Xid| (*xid, self.ended_by.get(xid).copied().unwrap_or(now));
        (self.ended_by, self.floor) = (absent.map(since).collect(), floor);
        Ok(())
    }

    /// Drops the transactions whose commit would have been mined by now, and adds them to
    /// `dropped`.
    pub fn drop_ended(
        &mut self,
        assembler: &mut TransactionAssembler,
        floor: u64,
        dropped: &mut VecDeque<String>,
    ) {
        let ended: HashMap<Xid, u64> = self.ended_by.extract_if(|_, scn| *scn < floor).collect();
        if ended.is_empty() {
            return;
        }
        assembler.retain(|xid, transaction| {
            if ended.contains_key(&xid) && !transaction.entries.is_empty() {
                info!(
                    "the transaction {} has ended with no commit, so it was rolled back",
                    xid.to_hex()
                );
                dropped.push_back(xid.to_hex());
            }
            !ended.contains_key(&xid)
        });
        dropped.drain(..dropped.len().saturating_sub(REMEMBERED));
    }
}
