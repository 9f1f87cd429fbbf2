//! Handles transactions that began before the mined redo. Any of them may have changed a table that
//! is added now, so that table is copied again if one commits. For one that was open at a `start`
//! in the past, earlier logs are mined.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use cdc_core::RESYNC;
use tracing::info;

use super::connection::OracleConnection;
use super::fetched_row::FetchedRow;
use super::stream::RedoStream;
use super::table_state::is_after_cut;
use super::{coverage, logs};
use crate::mined_row::Operation;

/// Each XID with its first SCN, which is 0 where Oracle does not know it.
#[derive(Default)]
pub struct OpenTransactions(Vec<(String, u64)>);

impl OpenTransactions {
    pub fn read(connection: &OracleConnection) -> Result<Self> {
        let list =
            || connection.rows("SELECT RAWTOHEX(XID), START_SCN FROM GV$TRANSACTION").map(Self);
        // A transaction that is just beginning shows 0 too.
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

    /// The start SCN that covers all transactions whose logs are still there; `floor` at the
    /// latest.
    pub fn earliest_minable(&self, connection: &OracleConnection, floor: u64) -> Result<u64> {
        let mut starts: Vec<u64> = self.0.iter().map(|(_, scn)| *scn).collect();
        starts.sort_unstable();
        for start in starts.into_iter().filter(|start| (1..floor).contains(start)) {
            if has_logs(connection, start, floor)? {
                return Ok(start);
            }
        }
        Ok(floor)
    }
}

impl RedoStream<'_> {
    /// Whether the row commits a transaction that counts under a `start` in the past, and whose
    /// beginning has not been mined.
    pub(super) fn lacks_beginning(&mut self, row: &FetchedRow) -> Result<bool> {
        let (table_states, tracker) = (&self.emitter.tables, &self.emitter.position);
        // LogMiner also gives commits that end nothing, with no thread or no XID.
        let is_real = || row.has_address() && row.thread != 0 && row.xid.contains(|c| c != '0');
        Ok(tracker.stored.partial_until.is_some_and(|until| row.scn <= until)
            && row.without_sql().operation == Operation::Commit
            && is_real()
            && !tracker.stored.has_delivered(row)
            && table_states.captured().keys().any(|name| is_after_cut(table_states, name, row.scn))
            && !self.components.decoder.assembler.transaction(&row.without_sql())?.started)
    }

    /// Goes about twice as far back from the commit as before.
    pub(super) fn mine_earlier_logs(&mut self, commit: &FetchedRow) -> Result<()> {
        let stored = &self.emitter.position.stored;
        let mined_from = stored.mined_from.unwrap_or(stored.start);
        let goal = mined_from.saturating_sub(commit.scn.saturating_sub(mined_from));
        let earlier = self
            .components
            .miner
            .session
            .with_retries(|connection| earlier_log(connection, mined_from, goal));
        let FetchedRow { xid, scn, .. } = commit;
        let Some(start) = earlier? else {
            bail!(
                "the transaction {xid} commits at SCN {scn}, after `start`, and may have changed a \
                 captured table in a log that is gone. Restore the logs before SCN {mined_from}, or \
                 {RESYNC}"
            );
        };
        info!("the transaction {xid} was open at `start`, so mining goes back to SCN {start}");
        self.emitter.position.go_back_to(start);
        self.rewind();
        Ok(())
    }
}

/// The first SCN of the log with `goal`, or of the oldest that leads up to `until` with no gap.
fn earlier_log(connection: &OracleConnection, until: u64, goal: u64) -> Result<Option<u64>> {
    let threads = logs::list(connection, 0)?;
    let logs = threads.iter().flat_map(|thread| thread.logs.values());
    let firsts: BTreeSet<u64> = logs.map(|log| log.first).collect();
    let mut found = None;
    for first in firsts.range(..until).rev() {
        if found.is_some_and(|found| found <= goal) || !has_logs(connection, *first, until)? {
            break;
        }
        found = Some(*first);
    }
    Ok(found)
}

fn has_logs(connection: &OracleConnection, from: u64, until: u64) -> Result<bool> {
    Ok(coverage::first_gap(&logs::list(connection, from)?, from).is_none_or(|gap| gap.scn >= until))
}
