//! Transactions whose end the redo never shows, which would hold the start SCN for ever.

use std::collections::{HashMap, HashSet, VecDeque};

use anyhow::Result;
use tracing::info;

use super::link::Link;
use crate::decoder::Decoder;
use crate::row::Xid;

const REMEMBERED: usize = 100;

#[derive(Default)]
pub struct Orphans {
    /// Each with an SCN by which it had ended.
    ended_by: HashMap<Xid, u64>,
    /// Of the latest look, so that there is one for each log switch.
    floor: u64,
}

impl Orphans {
    pub fn is_due(&self, decoder: &Decoder, floor: u64) -> bool {
        floor > self.floor && decoder.open_transactions().any(|(_, own)| own.first_scn < floor)
    }

    /// Absence alone proves nothing: the commit may be yet to be mined.
    pub fn look(&mut self, link: &Link, decoder: &Decoder, floor: u64) -> Result<()> {
        let open = link.rows::<String>("SELECT RAWTOHEX(XID) FROM GV$TRANSACTION")?;
        let open: HashSet<Xid> = open.iter().map(|xid| Xid::parse(xid)).collect::<Result<_>>()?;
        let now = link.now()?.0;
        let absent =
            decoder.open_transactions().map(|(xid, _)| xid).filter(|xid| !open.contains(xid));
        let since = |xid: &Xid| (*xid, self.ended_by.get(xid).copied().unwrap_or(now));
        (self.ended_by, self.floor) = (absent.map(since).collect(), floor);
        Ok(())
    }

    /// Drops those whose commit would have been mined by now, and adds them to `dropped`.
    pub fn sweep(&mut self, decoder: &mut Decoder, floor: u64, dropped: &mut VecDeque<String>) {
        let over: HashMap<Xid, u64> = self.ended_by.extract_if(|_, scn| *scn < floor).collect();
        if over.is_empty() {
            return;
        }
        decoder.retain(|xid, transaction| {
            if over.contains_key(&xid) && !transaction.entries.is_empty() {
                info!(
                    "the transaction {} has ended with no commit, so it was rolled back",
                    xid.to_hex()
                );
                dropped.push_back(xid.to_hex());
            }
            !over.contains_key(&xid)
        });
        dropped.drain(..dropped.len().saturating_sub(REMEMBERED));
    }
}
