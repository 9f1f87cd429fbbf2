//! Tracks the position: where mining starts again, and which commits from there on were delivered.

use std::collections::{BTreeMap, VecDeque};

use anyhow::Result;
use cdc_core::event::Position;
use cdc_source_kit::snapshot::LogPosition;
use serde::{Deserialize, Serialize};

use super::connection::Incarnation;
use super::cursor::RedoCursor;
use super::fetched_row::FetchedRow;

/// The stored form. A later release may add fields that have a default, and nothing else.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RedoPosition {
    /// No transaction that is yet to be delivered has redo below this.
    pub start: u64,
    pub incarnation: Incarnation,
    /// Every commit that one of these covers was delivered. They cannot be merged into one.
    #[serde(rename = "marks")]
    pub delivered_cursors: Vec<RedoCursor>,
    /// Further delivered commits, as SCN and XID.
    #[serde(rename = "also", default, skip_serializing_if = "Vec::is_empty")]
    pub delivered_commits: Vec<(u64, String)>,
    /// By XID, the transactions that were delivered in part.
    #[serde(rename = "within", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub partial_transactions: BTreeMap<String, PartialTransaction>,
    /// The latest transactions that were given up as ended with no commit.
    #[serde(default, skip_serializing_if = "VecDeque::is_empty")]
    pub orphans: VecDeque<String>,
    /// The SCN of the latest change to an object that is gone, and that no captured table had.
    #[serde(rename = "nameless", default)]
    pub last_unnamed_change: u64,
    /// With a `start` in the past, a commit up to this SCN may end a transaction from before it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partial_until: Option<u64>,
    /// With such a `start`, the lowest SCN from which mining has begun.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mined_from: Option<u64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PartialTransaction {
    /// The source's `tables` at the time.
    pub tables: String,
    /// How many changes of each table are processed, by object id.
    pub counts: BTreeMap<u64, u64>,
}

pub struct PositionTracker {
    pub stored: RedoPosition,
    pass: Option<PassProgress>,
}

struct PassProgress {
    /// The cursor as it will be after the pass.
    cursor: RedoCursor,
    /// As in `PassRows`, without the commits that are done.
    lowest_commits: VecDeque<(u64, u64)>,
    /// The commits that are done, but whose SCN is not below all remaining ones.
    delivered: Vec<(u64, String)>,
}

/// Describes a position for people. Returns `None` for another source's position.
pub fn describe(position: &Position) -> Option<String> {
    let position = RedoPosition::deserialize(position).ok()?;
    Some(format!("SCN {}, with redo needed from {}", position.highest_scn(), position.start))
}

impl RedoPosition {
    pub fn highest_scn(&self) -> u64 {
        self.delivered_cursors.iter().map(|cursor| cursor.scn).fold(self.start, u64::max)
    }

    pub fn has_delivered(&self, commit: &FetchedRow) -> bool {
        let covers = |cursor: &RedoCursor| cursor.covers(commit.scn, commit.thread, commit.rs_id);
        self.delivered_cursors.iter().any(covers)
            || self
                .delivered_commits
                .iter()
                .any(|(scn, xid)| *scn == commit.scn && xid == commit.xid)
    }
}

impl LogPosition for PositionTracker {
    /// While the tables are idle, only a new start SCN is worth a write.
    type Milestone = u64;

    fn milestone(&self) -> u64 {
        self.stored.start
    }

    fn is_mid_transaction(&self) -> bool {
        !self.stored.partial_transactions.is_empty()
    }

    fn to_json(&self) -> Result<Position> {
        Ok(serde_json::to_value(self.current())?)
    }
}

impl PositionTracker {
    pub fn new(stored: RedoPosition) -> Self {
        Self { stored, pass: None }
    }

    pub fn begin_pass(&mut self, cursor: RedoCursor, lowest_commits: Vec<(u64, u64)>) {
        let (lowest_commits, delivered) = (lowest_commits.into(), Vec::new());
        self.pass = Some(PassProgress { cursor, lowest_commits, delivered });
    }

    /// `number` is the row's index within the pass.
    pub fn commit_done(&mut self, number: u64, commit: &FetchedRow) {
        self.stored.partial_transactions.remove(commit.xid);
        let Some(pass) = &mut self.pass else { return };
        let moved = pass.lowest_commits.pop_front_if(|(row, _)| *row == number).is_some();
        let lowest = pass.lowest_commits.front().map_or(u64::MAX, |(_, scn)| *scn);
        if moved {
            pass.delivered.retain(|(scn, _)| *scn >= lowest);
        }
        pass.delivered.extend((commit.scn >= lowest).then(|| (commit.scn, commit.xid.into())));
    }

    /// Every commit up to `end` has now been read again, so the pass's cursor replaces the older
    /// ones.
    pub fn end_pass(&mut self, end: u64, start: u64) {
        let RedoPosition { delivered_cursors, delivered_commits, .. } = &mut self.stored;
        delivered_cursors.retain(|cursor| cursor.scn > end);
        delivered_commits.retain(|(scn, _)| *scn > end);
        delivered_cursors.extend(self.pass.take().map(|pass| pass.cursor));
        self.stored.start = self.stored.start.max(start);
    }

    /// Abandons the pass, and moves the start of mining back. Delivered commits stay delivered.
    pub fn go_back_to(&mut self, start: u64) {
        self.stored = RedoPosition { start, mined_from: Some(start), ..self.current() };
        self.pass = None;
    }

    fn current(&self) -> RedoPosition {
        let mut stored = self.stored.clone();
        if let Some(PassProgress { cursor, lowest_commits, delivered }) = &self.pass {
            let below = lowest_commits.front().map_or(u64::MAX, |(_, scn)| scn.saturating_sub(1));
            stored
                .delivered_cursors
                .push(RedoCursor { scn: cursor.scn.min(below), ..cursor.clone() });
            stored.delivered_commits.extend(delivered.iter().cloned());
        }
        stored
    }
}
