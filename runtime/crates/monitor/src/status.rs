//! A pipeline's status. It holds no row data and no secret, as anyone who can reach the port may
//! read it. This is also the form of `status --json`, so a later release may only add to it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::Path;

use anyhow::Result;
use cdc_core::observer::{BackfillStage, STATUS_FILE, TransformVersion};
use jiff::Timestamp;
use plugin_sdk::TableName;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub pipeline: String,
    pub phase: Phase,
    /// The source, and the sinks, that cannot be reached.
    pub waits_for: BTreeSet<String>,
    pub started_at: Option<Timestamp>,
    /// When the run last gave its figures.
    pub updated_at: Option<Timestamp>,
    /// How the last run ended. An error may quote a row, so a running pipeline never gives this.
    pub last_stop: Option<String>,
    /// The checkpoint's position, in words.
    pub position: Option<String>,
    /// The targets have all that was committed before this.
    pub delivered_until: Option<Timestamp>,
    /// A snapshot's rows count from when they are read. A file and a replay have no lag.
    pub lag_seconds: Option<f64>,
    /// When the source may delete a log that the position needs.
    pub logs_expire_at: Option<Timestamp>,
    pub headroom_seconds: Option<f64>,
    /// The WAL that a PostgreSQL source keeps for the pipeline's slot.
    pub retained_log_bytes: Option<u64>,
    pub oldest_transaction: Option<OpenTransaction>,
    /// A worker's, as `topic/number`.
    pub partitions: Option<Vec<String>>,
    /// How many messages of those partitions the worker has yet to read.
    pub unread_messages: Option<u64>,
    pub changes_read: u64,
    pub changes_per_second: f64,
    /// The tables of the snapshot that is under way.
    pub copies: BTreeMap<String, TableSnapshot>,
    /// Of a snapshot or a catch-up.
    pub progress: Option<Progress>,
    pub backfill: Option<BackfillStatus>,
    pub transforms: Vec<TransformStatus>,
    pub sinks: Vec<SinkStatus>,
    pub dead_letters: u64,
    pub stale_tables: Vec<String>,
    /// The source's tables that were dropped or renamed, and whose targets keep their last rows.
    pub frozen_tables: BTreeSet<String>,
    /// The tables that `tables` takes and that have changed, but that the user may not read.
    pub unreadable_tables: BTreeSet<String>,
    pub swaps: u64,
    pub refused_swaps: u64,
    /// The pipeline's files have an edit that the run has not taken up.
    pub is_edit_refused: bool,
    /// The latest last.
    pub incidents: VecDeque<Incident>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    NeverRun,
    Starting,
    Snapshot,
    CatchingUp,
    Streaming,
    NotAnswering,
    /// A command such as `resync` has the state folder.
    Held,
    Stopped,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct OpenTransaction {
    pub id: String,
    pub position: String,
    /// It has been open since then, or for longer.
    pub seen_at: Timestamp,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TableSnapshot {
    pub rows: u64,
    /// From the server's statistics.
    pub estimate: Option<u64>,
    pub is_done: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Progress {
    /// From 0 to 1.
    pub done: f64,
    pub seconds_left: Option<f64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct BackfillStatus {
    pub stage: BackfillStage,
    pub tables: Vec<String>,
    /// The rows that this stage has read or written.
    pub rows: u64,
    /// Of this stage.
    pub progress: Option<Progress>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TransformStatus {
    pub name: String,
    /// A stock plugin's name, or else its file's SHA-256.
    pub version: String,
    pub events: u64,
    pub seconds: f64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SinkStatus {
    pub name: String,
    pub changes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Incident {
    pub at: Timestamp,
    pub is_fault: bool,
    pub text: String,
}

impl Phase {
    pub const RUNNING: [Self; 4] =
        [Self::Starting, Self::Snapshot, Self::CatchingUp, Self::Streaming];

    pub fn words(self) -> &'static str {
        match self {
            Self::NeverRun => "never run",
            Self::Starting => "starting",
            Self::Snapshot => "snapshot",
            Self::CatchingUp => "catching up",
            Self::Streaming => "streaming",
            Self::NotAnswering => "running, and not answering",
            Self::Held => "held by another command",
            Self::Stopped => "stopped",
        }
    }
}

impl Status {
    /// What a run last left in a state folder. Nothing depends on it, so it may be missing.
    pub fn load(folder: &Path) -> Self {
        let json = fs::read(folder.join(STATUS_FILE)).unwrap_or_default();
        serde_json::from_slice(&json).unwrap_or_default()
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        let draft = folder.join(STATUS_FILE).with_extension("new");
        fs::write(&draft, serde_json::to_vec(self)?)?;
        Ok(fs::rename(draft, folder.join(STATUS_FILE))?)
    }

    pub fn set_checkpoint(&mut self, position: Option<String>, stale_tables: &BTreeSet<TableName>) {
        self.position = position;
        self.stale_tables = stale_tables.iter().map(ToString::to_string).collect();
    }

    /// A transform that stays as it was keeps its counts.
    pub fn set_transforms(&mut self, transforms: &[TransformVersion]) {
        let mut earlier = std::mem::take(&mut self.transforms);
        for TransformVersion { name, version } in transforms {
            let same =
                earlier.extract_if(.., |old| old.name == *name && old.version == *version).next();
            self.transforms.push(same.unwrap_or(TransformStatus {
                name: name.clone(),
                version: version.clone(),
                events: 0,
                seconds: 0.0,
            }));
        }
    }

    /// Works out what follows from the time.
    pub fn measure(&mut self, now: Timestamp) {
        let seconds =
            |from: Timestamp, to: Timestamp| to.duration_since(from).as_millis() as f64 / 1e3;
        self.lag_seconds = self.delivered_until.map(|time| seconds(time, now).max(0.0));
        self.headroom_seconds = self.logs_expire_at.map(|time| seconds(now, time));
    }

    /// Why it does not deliver, if it does not.
    pub fn not_ready_reason(&self) -> Option<String> {
        let awaited: Vec<&str> = self.waits_for.iter().map(String::as_str).collect();
        match awaited.is_empty() {
            true => (self.phase == Phase::Starting).then(|| "starting".into()),
            false => Some(format!("waiting for {}", awaited.join(", "))),
        }
    }
}
