//! The status in words.

use std::fmt;

use cdc_core::observer::BackfillStage;
use jiff::{SignedDuration, Timestamp};

use crate::status::{BackfillStatus, OpenTransaction, Phase, Progress, Status, TransformStatus};

const MINUTE: i64 = 60;
const HOUR: i64 = 60 * MINUTE;

impl Status {
    /// On one line.
    pub fn summary(&self) -> String {
        let copied = self.copies.values().filter(|copy| copy.is_done).count();
        let parts = [
            Some(self.phase_in_words()),
            (self.phase == Phase::Snapshot)
                .then(|| format!("{copied} of {} tables", self.copies.len())),
            Some(format!("{} changes, {:.0}/s", self.changes_read, self.changes_per_second)),
            self.lag_seconds
                .filter(|_| self.phase != Phase::Snapshot)
                .map(|lag| format!("lag {}", format_duration(lag))),
            self.backfill.as_ref().map(|backfill| format!("backfill {}", backfill.in_words())),
            (self.dead_letters > 0).then(|| format!("{} dead letters", self.dead_letters)),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
    }

    fn phase_in_words(&self) -> String {
        let mut words = self.phase.words().to_owned();
        words.extend(self.progress.map(Progress::in_words));
        words.extend(
            self.not_ready_reason()
                .filter(|_| !self.waits_for.is_empty())
                .map(|cause| format!(", {cause}")),
        );
        words
    }
}

impl Progress {
    /// It begins with a comma.
    fn in_words(self) -> String {
        let left =
            self.seconds_left.map(|seconds| format!(", about {} left", format_duration(seconds)));
        format!(", {:.0}%{}", (self.done * 100.0).floor(), left.unwrap_or_default())
    }
}

impl BackfillStatus {
    fn in_words(&self) -> String {
        let (stage, rows) = match self.stage {
            BackfillStage::Reading => ("reading", "read"),
            BackfillStage::Repairing => ("repairing", "written"),
        };
        let progress = self.progress.map(Progress::in_words).unwrap_or_default();
        format!("{stage}{progress}, {} rows {rows}", self.rows)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut row = |name: &str, value: Option<String>| {
            let printable = value.map(|value| value.replace(char::is_control, " "));
            printable.iter().try_for_each(|value| writeln!(f, "{name:<20}{value}"))
        };
        row("pipeline", Some(self.pipeline.clone()))?;
        row("phase", Some(self.phase_in_words()))?;
        row("last stop", self.last_stop.clone())?;
        if self.phase == Phase::NeverRun {
            return Ok(());
        }
        let is_running = Phase::RUNNING.contains(&self.phase);
        row("last seen running", self.updated_at.filter(|_| !is_running).map(format_time))?;
        let refusal = "the pipeline runs as it was before; the log has the cause";
        row("edit refused", (is_running && self.is_edit_refused).then(|| refusal.into()))?;
        row("position", self.position.clone())?;
        let partitions = self.partitions.as_ref().filter(|_| is_running);
        row(
            "partitions",
            partitions.map(|names| if names.is_empty() { "none".into() } else { names.join(", ") }),
        )?;
        row(
            "unread messages",
            self.unread_messages.filter(|_| is_running).map(|count| count.to_string()),
        )?;
        row("lag", self.lag_seconds.map(format_duration))?;
        row("log headroom", self.headroom_seconds.map(headroom))?;
        row("WAL held", self.retained_log_bytes.map(|bytes| format!("{} MiB", bytes >> 20)))?;
        let open = |OpenTransaction { id, position, seen_at }: &OpenTransaction| {
            format!("{id}, from {position}, open since before {}", format_time(*seen_at))
        };
        row(
            "oldest transaction",
            Some(self.oldest_transaction.as_ref().map_or("none".into(), open)),
        )?;
        let rate = is_running.then(|| format!(", {:.0}/s", self.changes_per_second));
        row("changes read", Some(format!("{}{}", self.changes_read, rate.unwrap_or_default())))?;
        for (name, copy) in self.copies.iter().filter(|(_, copy)| !copy.is_done && copy.rows > 0) {
            let estimate =
                copy.estimate.map(|rows| format!(" of about {rows}")).unwrap_or_default();
            row("copying", Some(format!("{name}: {}{estimate} rows", copy.rows)))?;
        }
        let backfill = self.backfill.as_ref().filter(|_| is_running);
        row(
            "backfill",
            backfill
                .map(|backfill| format!("{}: {}", backfill.in_words(), backfill.tables.join(", "))),
        )?;
        for TransformStatus { name, version, events, seconds } in &self.transforms {
            let cost =
                (*events > 0).then(|| format!(", {:.1} µs each", seconds * 1e6 / *events as f64));
            row(
                "transform",
                Some(format!("{name} ({version}): {events} events{}", cost.unwrap_or_default())),
            )?;
        }
        for sink in &self.sinks {
            row("sink", Some(format!("{}: {} changes", sink.name, sink.changes)))?;
        }
        row("dead letters", Some(self.dead_letters.to_string()))?;
        for table in &self.frozen_tables {
            row(
                "frozen",
                Some(format!("{table} is gone from the source; its targets keep their rows")),
            )?;
        }
        for table in &self.unreadable_tables {
            row(
                "left out",
                Some(format!("{table}, which the user may not read or cannot capture")),
            )?;
        }
        row("stale", Some(self.stale_tables.join(", ")).filter(|names| !names.is_empty()))
    }
}

fn headroom(seconds: f64) -> String {
    if seconds > 0.0 {
        format_duration(seconds)
    } else {
        "none: the logs that it needs may be gone".into()
    }
}

fn format_time(time: Timestamp) -> String {
    format!("{time:.0}")
}

/// As exact as is of use.
fn format_duration(seconds: f64) -> String {
    let whole = seconds as i64;
    let unit = match whole {
        ..10 => return format!("{seconds:.1}s"),
        10..HOUR => 1,
        _ => MINUTE,
    };
    format!("{:#}", SignedDuration::from_secs(whole / unit * unit))
}
