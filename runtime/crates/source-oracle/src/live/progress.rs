//! The position: where mining starts again, and which commits from there on were delivered.

use std::collections::{BTreeMap, VecDeque};

use anyhow::Result;
use cdc_core::event::Position;
use cdc_source_kit::snapshot::LogPosition;
use serde::{Deserialize, Serialize};

use super::cursor::Cursor;
use super::link::Incarnation;
use super::staged::Fetched;

/// The stored form. A later release may add fields that have a default, and nothing else.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Place {
    /// No transaction that is yet to be delivered has redo below this.
    pub start: u64,
    pub incarnation: Incarnation,
    /// Every commit that one of these covers was delivered. They cannot be merged into one.
    pub marks: Vec<Cursor>,
    /// So were these, given as SCN and XID.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub also: Vec<(u64, String)>,
    /// By XID, the transactions that were delivered in part.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub within: BTreeMap<String, Within>,
    /// The latest transactions that were given up as ended with no commit.
    #[serde(default, skip_serializing_if = "VecDeque::is_empty")]
    pub orphans: VecDeque<String>,
    /// The SCN of the latest change to an object that is gone, and that no captured table had.
    #[serde(default)]
    pub nameless: u64,
    /// With a `start` in the past, a commit up to this SCN may end a transaction from before it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partial_until: Option<u64>,
    /// With such a `start`, the lowest SCN from which mining has begun.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mined_from: Option<u64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Within {
    /// The source's `tables` at the time.
    pub tables: String,
    /// How many changes of each table have gone by, by object id.
    pub counts: BTreeMap<u64, u64>,
}

pub struct Progress {
    pub place: Place,
    pass: Option<PassProgress>,
}

struct PassProgress {
    /// As it will be after the pass.
    cursor: Cursor,
    /// As in `Sifted`, less those that are done.
    lowest_commits: VecDeque<(u64, u64)>,
    /// The commits that are done, and not below all that are left.
    delivered: Vec<(u64, String)>,
}

/// None for another source's position.
pub fn describe(position: &Position) -> Option<String> {
    let Place { start, marks, .. } = Place::deserialize(position).ok()?;
    let reached = marks.iter().map(|mark| mark.scn).fold(start, u64::max);
    Some(format!("SCN {reached}, with redo needed from {start}"))
}

impl LogPosition for Progress {
    /// While the tables are idle, only a new start SCN is worth a write.
    type Milestone = u64;

    fn milestone(&self) -> u64 {
        self.place.start
    }

    fn is_mid_transaction(&self) -> bool {
        !self.place.within.is_empty()
    }

    fn to_json(&self) -> Result<Position> {
        Ok(serde_json::to_value(self.present_place())?)
    }
}

impl Progress {
    pub fn new(place: Place) -> Self {
        Self { place, pass: None }
    }

    pub fn has_delivered(&self, commit: &Fetched) -> bool {
        let Place { marks, also, .. } = &self.place;
        marks.iter().any(|mark| mark.covers(commit.scn, commit.thread, commit.rs_id))
            || also.iter().any(|(scn, xid)| *scn == commit.scn && xid == commit.xid)
    }

    pub fn begin_pass(&mut self, cursor: Cursor, lowest_commits: Vec<(u64, u64)>) {
        let (lowest_commits, delivered) = (lowest_commits.into(), Vec::new());
        self.pass = Some(PassProgress { cursor, lowest_commits, delivered });
    }

    /// `number` is the row's within the pass.
    pub fn commit_done(&mut self, number: u64, commit: &Fetched) {
        self.place.within.remove(commit.xid);
        let Some(pass) = &mut self.pass else { return };
        let moved = pass.lowest_commits.pop_front_if(|(own, _)| *own == number).is_some();
        let lowest = pass.lowest_commits.front().map_or(u64::MAX, |(_, scn)| *scn);
        if moved {
            pass.delivered.retain(|(scn, _)| *scn >= lowest);
        }
        pass.delivered.extend((commit.scn >= lowest).then(|| (commit.scn, commit.xid.into())));
    }

    /// Every commit up to `end` has now come again, so the pass's cursor stands for older marks.
    pub fn end_pass(&mut self, end: u64, start: u64) {
        let Place { marks, also, .. } = &mut self.place;
        marks.retain(|mark| mark.scn > end);
        also.retain(|(scn, _)| *scn > end);
        marks.extend(self.pass.take().map(|pass| pass.cursor));
        self.place.start = self.place.start.max(start);
    }

    /// Gives up the pass, and has mining begin at an earlier SCN. What was delivered stays so.
    pub fn go_back_to(&mut self, start: u64) {
        self.place = Place { start, mined_from: Some(start), ..self.present_place() };
        self.pass = None;
    }

    fn present_place(&self) -> Place {
        let mut place = self.place.clone();
        if let Some(PassProgress { cursor, lowest_commits, delivered }) = &self.pass {
            let below = lowest_commits.front().map_or(u64::MAX, |(_, scn)| scn.saturating_sub(1));
            place.marks.push(Cursor { scn: cursor.scn.min(below), ..cursor.clone() });
            place.also.extend(delivered.iter().cloned());
        }
        place
    }
}
