//! Transactions that began before the redo that is mined. Any of them may have changed a table that
//! is added now, so that table is copied again if one commits. One that was open at a `start` in the
//! past has earlier logs mined.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use cdc_core::RESYNC;
use tracing::info;

use super::link::Link;
use super::note::is_after_cut;
use super::staged::Fetched;
use super::stream::Stream;
use super::{coverage, logs};
use crate::row::Operation;

/// Each XID with its first SCN, which is 0 where Oracle does not know it.
#[derive(Default)]
pub struct OpenTransactions(Vec<(String, u64)>);

impl OpenTransactions {
    pub fn read(link: &Link) -> Result<Self> {
        let list = || link.rows("SELECT RAWTOHEX(XID), START_SCN FROM GV$TRANSACTION").map(Self);
        // One that is just beginning shows 0 too.
        for _ in 0..5 {
            match list()? {
                open if open.0.iter().all(|(_, scn)| *scn > 0) => return Ok(open),
                _ => thread::sleep(Duration::from_millis(10)),
            }
        }
        list()
    }

    pub fn begun_before(&self, start: u64) -> Vec<String> {
        self.0.iter().filter(|(_, scn)| *scn < start).map(|(xid, _)| xid.clone()).collect()
    }

    /// Where to begin so as to mine all those whose logs are still there; `floor` at the latest.
    pub fn earliest_minable(&self, link: &Link, floor: u64) -> Result<u64> {
        let mut starts: Vec<u64> = self.0.iter().map(|(_, scn)| *scn).collect();
        starts.sort_unstable();
        for start in starts.into_iter().filter(|start| (1..floor).contains(start)) {
            if has_logs(link, start, floor)? {
                return Ok(start);
            }
        }
        Ok(floor)
    }
}

impl Stream<'_> {
    /// Whether the row commits a transaction that counts under a `start` in the past, and whose
    /// beginning has not been mined.
    pub(super) fn lacks_beginning(&mut self, row: &Fetched) -> Result<bool> {
        let (ledger, progress) = (&self.out.tables, &self.out.position);
        // LogMiner also gives commits that end nothing, with no thread or no XID.
        let is_real = || row.has_address() && row.thread != 0 && row.xid.contains(|c| c != '0');
        Ok(progress.place.partial_until.is_some_and(|until| row.scn <= until)
            && row.heading().operation == Operation::Commit
            && is_real()
            && !progress.has_delivered(row)
            && ledger.captured().keys().any(|name| is_after_cut(ledger, name, row.scn))
            && !self.parts.player.decoder.transaction(&row.heading())?.started)
    }

    /// Goes about twice as far back from the commit as before.
    pub(super) fn mine_earlier_logs(&mut self, commit: &Fetched) -> Result<()> {
        let place = &self.out.position.place;
        let mined_from = place.mined_from.unwrap_or(place.start);
        let goal = mined_from.saturating_sub(commit.scn.saturating_sub(mined_from));
        let earlier = self.parts.miner.session.persist(|link| earlier_log(link, mined_from, goal));
        let Fetched { xid, scn, .. } = commit;
        let Some(start) = earlier? else {
            bail!(
                "the transaction {xid} commits at SCN {scn}, after `start`, and may have changed a \
                 captured table in a log that is gone. Restore the logs before SCN {mined_from}, or \
                 {RESYNC}"
            );
        };
        info!("the transaction {xid} was open at `start`, so mining goes back to SCN {start}");
        self.out.position.go_back_to(start);
        self.rewind();
        Ok(())
    }
}

/// The first SCN of the log with `goal`, or of the oldest that leads up to `until` with no hole.
fn earlier_log(link: &Link, until: u64, goal: u64) -> Result<Option<u64>> {
    let threads = logs::list(link, 0)?;
    let logs = threads.iter().flat_map(|thread| thread.logs.values());
    let firsts: BTreeSet<u64> = logs.map(|log| log.first).collect();
    let mut found = None;
    for first in firsts.range(..until).rev() {
        if found.is_some_and(|found| found <= goal) || !has_logs(link, *first, until)? {
            break;
        }
        found = Some(*first);
    }
    Ok(found)
}

fn has_logs(link: &Link, from: u64, until: u64) -> Result<bool> {
    Ok(coverage::first_hole(&logs::list(link, from)?, from).is_none_or(|hole| hole.scn >= until))
}
