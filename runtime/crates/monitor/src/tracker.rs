//! Works out a run's status from what its stages report.

use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cdc_core::observer::{self, BackfillProgress, TransformVersion};
use jiff::{SignedDuration, Timestamp};
use plugin_sdk::TableName;
use serde::Serialize;

use crate::status::{
    BackfillStatus, Incident, OpenTransaction, Phase, Progress, SinkStatus, Status,
};

/// A source with no changes says so at least this often.
const SILENCE: SignedDuration = SignedDuration::from_secs(3);
/// With more lag it is catching up.
const BEHIND_SECONDS: f64 = 10.0;
const SAMPLES: usize = 300;
/// Rates and estimates go by so many samples.
const RECENT_SAMPLES: usize = 10;
const INCIDENTS: usize = 20;

pub struct Tracker {
    status: Status,
    folder: PathBuf,
    /// The changes of a file or a capture are of any age, so those have no lag.
    is_live: bool,
    /// Each batch that some sink lacks, with the time of its first change.
    pending: VecDeque<(u64, Timestamp)>,
    /// For each sink, its last batch.
    acknowledged: Vec<u64>,
    read_until: Option<Timestamp>,
    latest_delivered: Option<Timestamp>,
    retention: Option<SignedDuration>,
    /// The tables whose size has been asked for.
    estimated: BTreeSet<TableName>,
    /// The greatest lag since the run last kept up.
    worst_lag: f64,
    /// The part done of the backfill's stage, at recent times that lie a second apart.
    backfill_samples: VecDeque<(Timestamp, f64)>,
    pub(super) samples: VecDeque<Sample>,
}

#[derive(Clone, Copy, Serialize)]
pub(super) struct Sample {
    millis: i64,
    changes_read: u64,
    lag_seconds: Option<f64>,
}

/// Reports of the engine.
impl Tracker {
    pub fn started(&mut self, is_live: bool) {
        (self.status.phase, self.is_live) = (Phase::Streaming, is_live);
    }

    pub fn batch_read(&mut self, sequence: u64, changes: u64, first_millis: Option<i64>) {
        self.status.changes_read += changes;
        let first = first_millis.and_then(|millis| Timestamp::from_millisecond(millis).ok());
        self.pending.extend(first.map(|first| (sequence, first)));
    }

    pub fn transforms_started(&mut self, transforms: &[TransformVersion]) {
        self.status.set_transforms(transforms);
    }

    /// Takes each transform's events and time since it was last told.
    pub fn transformed(&mut self, usage: &[(u64, Duration)]) {
        for (transform, (events, time)) in self.status.transforms.iter_mut().zip(usage) {
            transform.events += events;
            transform.seconds += time.as_secs_f64();
        }
    }

    pub fn batch_delivered(&mut self, sink: usize, sequence: u64, changes: u64) {
        self.status.sinks.get_mut(sink).into_iter().for_each(|sink| sink.changes += changes);
        self.acknowledged
            .get_mut(sink)
            .into_iter()
            .for_each(|acknowledged| *acknowledged = sequence);
        let by_all = self.acknowledged.iter().min().copied().unwrap_or(sequence);
        while let Some((_, time)) = self.pending.pop_front_if(|(pending, _)| *pending <= by_all) {
            self.latest_delivered = Some(time);
        }
    }

    pub fn checkpointed(&mut self, position: Option<String>, stale_tables: &BTreeSet<TableName>) {
        self.status.set_checkpoint(position, stale_tables);
    }

    /// `stage` is `SOURCE`, or "sink" and a name.
    pub fn waiting_for(&mut self, stage: &str, waits: bool) {
        match waits {
            true if self.status.waits_for.insert(stage.into()) => {
                self.add_incident(true, format!("waiting for {stage}"))
            }
            false if self.status.waits_for.remove(stage) => {
                self.add_incident(false, format!("{stage} is back"))
            }
            _ => {}
        }
    }

    pub fn dead_letters_found(&mut self, count: u64) {
        self.status.dead_letters = count;
    }

    pub fn dead_letters_added(&mut self, count: u64, by: &str) {
        self.status.dead_letters += count;
        self.add_incident(true, format!("{by} made dead letters: {count}"));
    }

    pub fn transforms_swapped(&mut self, transforms: &[TransformVersion]) {
        self.status.swaps += 1;
        self.transforms_started(transforms);
        self.add_incident(false, "the transforms were swapped".into());
    }

    pub fn pipeline_edited(&mut self) {
        self.status.swaps += 1;
        self.add_incident(false, "the edited pipeline took over".into());
    }

    /// A sink that stays keeps its count.
    pub fn set_sinks(&mut self, names: Vec<String>) {
        let earlier = std::mem::take(&mut self.status.sinks);
        let changes = |name: &String| {
            earlier.iter().find(|sink| sink.name == *name).map_or(0, |sink| sink.changes)
        };
        self.acknowledged = vec![0; names.len()];
        self.status.waits_for.clear();
        self.status.sinks =
            names.into_iter().map(|name| SinkStatus { changes: changes(&name), name }).collect();
    }

    pub fn backfilling(&mut self, report: Option<BackfillProgress>) {
        let (earlier, now) =
            (self.status.backfill.take().map(|backfill| backfill.stage), Timestamp::now());
        match (earlier, &report) {
            (None, Some(_)) => self.add_incident(false, "a backfill began".into()),
            (Some(_), None) => self.add_incident(false, "the backfill ended".into()),
            _ => {}
        }
        let Some(BackfillProgress { stage, tables, done, rows }) = report else { return };
        let samples = &mut self.backfill_samples;
        let has_begun_again = |(_, latest): &(_, f64)| done.is_none_or(|done| done < *latest);
        if earlier != Some(stage) || samples.back().is_some_and(has_begun_again) {
            samples.clear();
        }
        let progress = done.map(|done| {
            if samples.back().is_none_or(|(at, _)| now.duration_since(*at).as_secs() >= 1) {
                samples.push_back((now, done));
            }
            // Writing is much slower than comparing, so only the recent pace tells.
            samples.drain(..samples.len().saturating_sub(RECENT_SAMPLES));
            let (since, first) = samples.front().copied().unwrap_or((now, done));
            let seconds = now.duration_since(since).as_secs_f64();
            let seconds_left =
                (done > first && seconds >= 1.0).then(|| (1.0 - done) * seconds / (done - first));
            Progress { done, seconds_left }
        });
        self.status.backfill = Some(BackfillStatus { stage, tables, rows, progress });
    }

    pub fn edit_reviewed(&mut self, is_refused: bool) {
        self.status.is_edit_refused = is_refused;
        if is_refused {
            self.status.refused_swaps += 1;
            self.add_incident(true, "an edit of the pipeline was refused".into());
        }
    }
}

/// Reports of a live source.
impl Tracker {
    /// It has read all that was committed before this.
    pub fn read_until(&mut self, time: Timestamp) {
        self.read_until = Some(time);
    }

    pub fn partitions_assigned(&mut self, partitions: Vec<String>) {
        self.status.partitions = Some(partitions);
    }

    pub fn unread_messages(&mut self, messages: u64) {
        self.status.unread_messages = Some(messages);
    }

    pub fn frozen_tables(&mut self, tables: &[&TableName]) {
        self.status.frozen_tables = tables.iter().map(ToString::to_string).collect();
    }

    pub fn table_unreadable(&mut self, table: &TableName) {
        self.status.unreadable_tables.insert(table.to_string());
    }

    /// The server keeps each log for this long.
    pub fn log_retention(&mut self, seconds: Option<i64>) {
        (self.retention, self.status.logs_expire_at) =
            (seconds.map(SignedDuration::from_secs), None);
    }

    pub fn logs_expire_at(&mut self, time: Option<Timestamp>) {
        self.status.logs_expire_at = time;
    }

    pub fn retained_log_bytes(&mut self, bytes: u64) {
        self.status.retained_log_bytes = Some(bytes);
    }

    pub fn oldest_transaction(&mut self, oldest: Option<observer::OpenTransaction>) {
        let known = self.status.oldest_transaction.take();
        self.status.oldest_transaction =
            oldest.map(|observer::OpenTransaction { id, position, seen_at: time }| {
                let seen_at =
                    known.filter(|known| known.id == id).map_or(time, |known| known.seen_at);
                OpenTransaction { id, position, seen_at }
            });
    }

    /// Takes the tables that are yet to be copied.
    pub fn snapshot_pending(&mut self, left: &[&TableName]) {
        let (copies, left) = (
            &mut self.status.copies,
            left.iter().map(ToString::to_string).collect::<BTreeSet<_>>(),
        );
        if left.is_empty() {
            self.estimated.clear();
            return copies.clear();
        }
        copies.iter_mut().for_each(|(name, copy)| copy.is_done = !left.contains(name));
        left.into_iter().for_each(|name| _ = copies.entry(name).or_default());
    }

    /// True once for each copy.
    pub fn wants_snapshot_estimate(&mut self, table: &TableName) -> bool {
        !self.estimated.contains(table) && self.estimated.insert(table.clone())
    }

    pub fn snapshot_estimate(&mut self, table: &TableName, rows: Option<u64>) {
        self.status.copies.entry(table.to_string()).or_default().estimate = rows;
    }

    pub fn snapshot_rows_read(&mut self, table: &TableName, rows: usize) {
        self.status.copies.entry(table.to_string()).or_default().rows += rows as u64;
    }
}

impl Tracker {
    pub(super) fn new(pipeline: &str, sinks: Vec<String>, folder: &Path) -> Self {
        let Status { copies, delivered_until, logs_expire_at, position, frozen_tables, .. } =
            Status::load(folder);
        let status = Status {
            pipeline: pipeline.into(),
            phase: Phase::Starting,
            started_at: Some(Timestamp::now()),
            sinks: sinks.into_iter().map(|name| SinkStatus { name, changes: 0 }).collect(),
            copies,
            delivered_until,
            logs_expire_at,
            position,
            frozen_tables,
            ..Status::default()
        };
        let acknowledged = vec![0; status.sinks.len()];
        let (is_live, pending, read_until, retention, estimated, worst_lag, samples) =
            Default::default();
        let (folder, latest_delivered) = (folder.into(), delivered_until);
        Self {
            status,
            folder,
            is_live,
            pending,
            acknowledged,
            read_until,
            latest_delivered,
            retention,
            estimated,
            worst_lag,
            backfill_samples: VecDeque::new(),
            samples,
        }
    }

    pub(super) fn status(&self, now: Timestamp) -> Status {
        let mut status = Status { updated_at: Some(now), ..self.status.clone() };
        if self.is_live {
            let read = self.read_until.max(self.latest_delivered);
            let read = read.map(|time| if now.duration_since(time) < SILENCE { now } else { time });
            status.delivered_until = self.pending.front().map(|(_, time)| *time).or(read);
        }
        if let Some((delivered, retention)) = status.delivered_until.zip(self.retention) {
            let open = status
                .oldest_transaction
                .as_ref()
                .map_or(delivered, |transaction| transaction.seen_at);
            status.logs_expire_at = delivered.min(open).checked_add(retention).ok();
        }
        status.measure(now);
        let earlier = self.samples.iter().rev().take(RECENT_SAMPLES).next_back();
        let seconds = earlier
            .map_or(0.0, |sample| (now.as_millisecond() - sample.millis) as f64 / 1e3)
            .max(1.0);
        status.changes_per_second =
            (status.changes_read - earlier.map_or(0, |sample| sample.changes_read)) as f64
                / seconds;
        if status.phase == Phase::Starting {
            return status;
        }
        if !status.copies.is_empty() {
            (status.phase, status.progress) = (Phase::Snapshot, of_snapshot(&status));
        } else if let Some(lag) = status.lag_seconds.filter(|lag| *lag > BEHIND_SECONDS) {
            let gain = earlier
                .and_then(|sample| sample.lag_seconds)
                .map(|earlier_lag| (earlier_lag - lag) / seconds);
            let seconds_left = gain.filter(|gain| *gain > 0.0).map(|gain| lag / gain);
            let done = 1.0 - lag / self.worst_lag.max(lag);
            (status.phase, status.progress) =
                (Phase::CatchingUp, Some(Progress { done, seconds_left }));
        }
        status
    }

    pub(super) fn sample(&mut self, now: Timestamp) -> Status {
        let status @ Status { changes_read, lag_seconds, .. } = self.status(now);
        let lag = lag_seconds.filter(|lag| *lag > BEHIND_SECONDS);
        self.worst_lag = lag.map_or(0.0, |lag| lag.max(self.worst_lag));
        self.samples.push_back(Sample { millis: now.as_millisecond(), changes_read, lag_seconds });
        self.samples.drain(..self.samples.len().saturating_sub(SAMPLES));
        status
    }

    /// What `status` is to show once the run is over. One that fails at once leaves the last one's.
    pub(super) fn final_status(&self) -> Option<(Status, PathBuf)> {
        let has_run = self.status.phase != Phase::Starting || !self.status.waits_for.is_empty();
        has_run.then(|| (self.status(Timestamp::now()), self.folder.clone()))
    }

    fn add_incident(&mut self, is_fault: bool, text: String) {
        let incidents = &mut self.status.incidents;
        incidents.push_back(Incident { at: Timestamp::now(), is_fault, text });
        incidents.drain(..incidents.len().saturating_sub(INCIDENTS));
    }
}

/// None where the server has no statistics for the tables that are left.
fn of_snapshot(Status { copies, changes_per_second, .. }: &Status) -> Option<Progress> {
    let open = copies.values().filter(|copy| !copy.is_done);
    let left =
        open.filter_map(|copy| Some(copy.estimate?.saturating_sub(copy.rows))).sum::<u64>() as f64;
    let copied = copies.values().map(|copy| copy.rows).sum::<u64>() as f64;
    let seconds_left = (*changes_per_second > 0.0).then(|| left / changes_per_second);
    (left > 0.0).then(|| Progress { done: copied / (copied + left), seconds_left })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn live() -> Tracker {
        let mut tracker =
            Tracker::new("p", vec!["a".into(), "b".into()], tempfile::tempdir().unwrap().path());
        tracker.started(true);
        tracker
    }

    #[test]
    fn lag_is_that_of_the_slowest_sink_and_grows_while_the_source_is_silent() {
        let mut tracker = live();
        tracker.log_retention(Some(1000));
        tracker.batch_read(1, 5, Some(40_000));
        tracker.read_until(at(99));
        tracker.batch_delivered(0, 1, 5);
        let figures =
            |status: Status| (status.lag_seconds.unwrap(), status.headroom_seconds.unwrap());
        assert_eq!(figures(tracker.status(at(100))), (60.0, 940.0));
        tracker.batch_delivered(1, 1, 5);
        assert_eq!(figures(tracker.status(at(100))), (0.0, 1000.0));
        assert_eq!(figures(tracker.status(at(199))), (100.0, 900.0));
        tracker.oldest_transaction(Some(observer::OpenTransaction {
            id: "x".into(),
            position: "here".into(),
            seen_at: at(9),
        }));
        assert_eq!(figures(tracker.status(at(199))), (100.0, 810.0));
    }

    #[test]
    fn estimates_go_by_the_recent_pace() {
        let mut tracker = live();
        let progress =
            |status: Status| status.progress.map(|progress| (progress.done, progress.seconds_left));
        tracker.read_until(at(0));
        tracker.sample(at(400));
        tracker.read_until(at(110));
        assert_eq!(progress(tracker.status(at(410))), Some((0.25, Some(30.0))));

        let table = TableName::new("S", "T");
        tracker.snapshot_estimate(&table, Some(1000));
        tracker.snapshot_rows_read(&table, 200);
        tracker.batch_read(1, 200, None);
        assert_eq!(progress(tracker.status(at(410))), Some((0.2, Some(40.0))));
    }
}
