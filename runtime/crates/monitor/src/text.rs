//! The status in words.

use std::fmt;

use jiff::{SignedDuration, Timestamp};

use crate::status::{OpenTransaction, Phase, Progress, Status, Transform};

const MINUTE: i64 = 60;
const HOUR: i64 = 60 * MINUTE;

impl Status {
    /// On one line.
    pub fn summary(&self) -> String {
        let copied = self.copies.values().filter(|own| own.is_done).count();
        let parts = [
            Some(self.phase_in_words()),
            (self.phase == Phase::Snapshot)
                .then(|| format!("{copied} of {} tables", self.copies.len())),
            Some(format!("{} changes, {:.0}/s", self.changes_read, self.changes_per_second)),
            self.lag_seconds
                .filter(|_| self.phase != Phase::Snapshot)
                .map(|own| format!("lag {}", span(own))),
            (self.dead_letters > 0).then(|| format!("{} dead letters", self.dead_letters)),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
    }

    fn phase_in_words(&self) -> String {
        let mut words = self.phase.words().to_owned();
        if let Some(Progress { done, seconds_left }) = self.progress {
            words += &format!(", {:.0}%", (done * 100.0).floor());
            words.extend(seconds_left.map(|own| format!(", about {} left", span(own))));
        }
        words.extend(
            self.hindrance().filter(|_| !self.waits_for.is_empty()).map(|own| format!(", {own}")),
        );
        words
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut row = |name: &str, value: Option<String>| {
            value.iter().try_for_each(|value| writeln!(f, "{name:<20}{}", value.escape_debug()))
        };
        row("pipeline", Some(self.pipeline.clone()))?;
        row("phase", Some(self.phase_in_words()))?;
        if self.phase == Phase::NeverRun {
            return Ok(());
        }
        let is_running = Phase::RUNNING.contains(&self.phase);
        row("last seen running", self.updated_at.filter(|_| !is_running).map(second))?;
        row("position", self.position.clone())?;
        let partitions = self.partitions.as_ref().filter(|_| is_running);
        row(
            "partitions",
            partitions.map(|own| if own.is_empty() { "none".into() } else { own.join(", ") }),
        )?;
        row(
            "unread messages",
            self.unread_messages.filter(|_| is_running).map(|own| own.to_string()),
        )?;
        row("lag", self.lag_seconds.map(span))?;
        row("log headroom", self.headroom_seconds.map(headroom))?;
        let open = |OpenTransaction { id, position, seen_at }: &OpenTransaction| {
            format!("{id}, from {position}, open since before {}", second(*seen_at))
        };
        row(
            "oldest transaction",
            Some(self.oldest_transaction.as_ref().map_or("none".into(), open)),
        )?;
        let rate = is_running.then(|| format!(", {:.0}/s", self.changes_per_second));
        row("changes read", Some(format!("{}{}", self.changes_read, rate.unwrap_or_default())))?;
        for (name, copy) in self.copies.iter().filter(|(_, own)| !own.is_done && own.rows > 0) {
            let estimate = copy.estimate.map(|own| format!(" of about {own}")).unwrap_or_default();
            row("copying", Some(format!("{name}: {}{estimate} rows", copy.rows)))?;
        }
        for Transform { name, version, events, seconds } in &self.transforms {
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
            row("left out", Some(format!("{table}, which the user may not read")))?;
        }
        row("stale until resync", Some(self.stale_tables.join(", ")).filter(|own| !own.is_empty()))
    }
}

fn headroom(seconds: f64) -> String {
    if seconds > 0.0 { span(seconds) } else { "none: the logs that it needs may be gone".into() }
}

fn second(time: Timestamp) -> String {
    format!("{time:.0}")
}

/// As exact as is of use.
fn span(seconds: f64) -> String {
    let whole = seconds as i64;
    let unit = match whole {
        ..10 => return format!("{seconds:.1}s"),
        10..HOUR => 1,
        _ => MINUTE,
    };
    format!("{:#}", SignedDuration::from_secs(whole / unit * unit))
}
