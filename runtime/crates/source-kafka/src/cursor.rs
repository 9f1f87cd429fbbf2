//! Where a worker stands in a partition, and whether it can trust the next message.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use cdc_core::event::Partition;
use cdc_source_kit::TablesChanged;
use jiff::Timestamp;

use crate::Start;
use crate::barrier::has_reached;
use crate::progress::Progress;
use crate::survey::Topic;

/// So soon after a partition's end was reached, a gap in its offsets is a transaction's marker.
const TOO_SOON_TO_COMPACT: Duration = Duration::from_secs(5);
pub const RESYNC: &str = "stop the workers, and run `cdc-run resync` on their pipeline file";

pub struct Cursor {
    /// Its offset is the next to read.
    pub progress: Progress,
    /// The batch at hand has moved it.
    pub has_moved: bool,
    /// Whether the targets may have any version of each row from here on.
    pub is_in_doubt: bool,
    /// This run has sent some of its rows.
    pub has_sent: bool,
    /// Of the first message that can be of a present row.
    first: i64,
    /// Where the group stood: the targets have all before this.
    delivered: Option<(i64, Option<i64>)>,
    /// An end of the partition, and when it was that.
    goal: Option<(i64, Timestamp, Instant)>,
    at_end: Option<Instant>,
}

/// What a partition is to be read for.
pub struct Purpose<'p> {
    pub topic: &'p Topic,
    pub start: Start,
    pub targets: &'p [String],
    pub is_stored: bool,
    pub ignores_expired: bool,
    pub ignores_new_partitions: bool,
}

impl Purpose<'_> {
    /// Compaction never moves a partition's start, so only the user can say that a compacted topic
    /// has a later message for each one that it has lost.
    fn needs_first_messages(&self) -> bool {
        !(self.ignores_expired && self.topic.retention.keeps_every_key())
    }
}

impl Cursor {
    /// `edges` are the partition's start and end.
    pub fn new(
        partition @ (name, number): &Partition,
        mut stored: Progress,
        (low, high): (i64, i64),
        purpose: &Purpose,
    ) -> Result<Self> {
        let Purpose { topic, start, targets, is_stored, .. } = *purpose;
        let barriers = topic.table.entry().map_or(&[][..], |entry| &entry.barriers);
        let barrier = topic.table.entry().map_or(0, |entry| entry.last_barrier());
        // Not by its last barrier, as the entry of a topic that was made anew has lost them all.
        let is_behind = topic.table.entry().is_some_and(|entry| entry.version < stored.barrier);
        if stored.is_claimed() && (is_behind || !has_reached(&stored, *number, barriers)) {
            bail!(TablesChanged);
        }
        let first = topic.table.first_offset(*number);
        let (low, has_all) = (low.max(first), low <= first);
        stored.offset = stored.offset.max(first);
        check_partitions(name, &stored, purpose)?;
        let is_whole = has_all || !purpose.needs_first_messages();
        let has_lost = format!("{name}/{number} has lost its first {low} messages");
        ensure!(
            is_whole || !is_stored,
            "{has_lost}, so a join cannot be rebuilt from it. Run the join before Kafka; or make \
             the topic compact, have the table copied into it again, and set on_expired = \"ignore\""
        );
        let mended = topic.table.entry().map_or(0, |own| own.mended);
        let (mut progress, mut is_in_doubt, mut delivered) = (stored.clone(), false, None);
        if stored.is_owed {
            ensure!(has_all || purpose.ignores_expired, cannot_resync(partition, low));
            (progress.offset, progress.caught_up, is_in_doubt) = (low, None, true);
        } else if stored.is_new {
            ensure!(
                is_whole || start != Start::Snapshot,
                "{has_lost}, so the targets would lack rows. Have the table copied into a new topic, \
                 or set start = \"earliest\" to take what there is"
            );
            progress.offset = if start == Start::Latest { high } else { low };
        } else {
            check_follows(name, *number, &stored, (low, high), purpose)?;
            delivered = Some((stored.offset, stored.caught_up));
            // Compaction may have taken a change before the barrier in favour of one behind it.
            is_in_doubt = stored.offset < low || stored.barrier < barrier;
            // The topic's rows have changed with no message for some.
            if stored.targets.is_some() && stored.mended < mended {
                ensure!(has_all || purpose.ignores_expired, cannot_resync(partition, low));
                (progress.offset, is_in_doubt) = (low, true);
            }
        }
        // Up to a barrier it is read in one go, and not streamed.
        is_in_doubt |= topic.table.ahead.is_some();
        (progress.is_new, progress.is_owed, progress.barrier) = (false, false, barrier);
        (progress.partitions, progress.mended) = (Some(topic.partitions), mended);
        progress.targets = Some(targets.into());
        progress.caught_up.get_or_insert(Timestamp::now().as_millisecond());
        let (has_sent, goal, at_end) = Default::default();
        Ok(Self {
            progress,
            has_moved: true,
            is_in_doubt,
            has_sent,
            first,
            delivered,
            goal,
            at_end,
        })
    }

    /// Has the partition read from its start, for the plugins' state.
    pub fn rewind(&mut self) {
        (self.progress.offset, self.is_in_doubt, self.goal) = (self.first, true, None);
    }

    /// Whether compaction may have removed the offsets before this one, from `next` on. A later
    /// message's `before` may then be a row that no target has had.
    pub fn has_missed(&self, (next, offset): (i64, i64), topic: &Topic) -> Result<bool> {
        let is_marker = topic.table.entry().is_none()
            && self.at_end.is_some_and(|own| {
                own.elapsed() < TOO_SOON_TO_COMPACT.max(topic.retention.untouched)
            });
        if offset <= next || !topic.retention.may_compact() || is_marker {
            return Ok(false);
        }
        let since = self.delivered.map_or(self.progress.caught_up, |(_, since)| since);
        let since = since.filter(|_| self.is_undelivered(offset));
        let age = since.map_or(0, |own| Timestamp::now().as_millisecond().saturating_sub(own));
        ensure!(
            i128::from(age) < topic.retention.tombstones.as_millis().cast_signed(),
            "the workers are further behind than the topic's delete.retention.ms, so compaction may \
             have removed deletes that they have not read. Keep that well above their lag. Empty the \
             table's targets; then {RESYNC}"
        );
        Ok(true)
    }

    /// Whether the targets may lack messages just before this offset.
    pub fn is_undelivered(&self, offset: i64) -> bool {
        self.delivered.is_none_or(|(delivered, _)| offset > delivered)
    }

    /// `end` was the partition's at `time`, and `position` is past any markers.
    pub fn aim_at(&mut self, end: i64, time: (Timestamp, Instant), position: i64) {
        // Where the last goal is reached, the new one may be too.
        for _ in 0..2 {
            let (goal, time, instant) = *self.goal.get_or_insert((end, time.0, time.1));
            if self.progress.offset.max(position) >= goal {
                self.reach_end_at((time, instant));
            }
        }
    }

    /// It has read all that was there at that time.
    pub fn reach_end_at(&mut self, (time, instant): (Timestamp, Instant)) {
        self.progress.caught_up = Some(time.as_millisecond());
        (self.goal, self.at_end) = (None, Some(instant));
        self.delivered = Some((self.progress.offset, self.progress.caught_up));
    }
}

fn check_follows(
    name: &str,
    number: i32,
    stored: &Progress,
    (low, high): (i64, i64),
    purpose: &Purpose,
) -> Result<()> {
    let Purpose { topic, targets, .. } = purpose;
    ensure!(
        stored.offset <= high,
        "the group is at offset {} of {name}/{number}, which ends at {high}, so the topic was made \
         anew or has lost messages. Empty the table's targets; then {RESYNC}",
        stored.offset
    );
    ensure!(
        stored.offset >= low || !purpose.needs_first_messages(),
        "the offsets {} to {} of {name}/{number} were deleted before they were read. Have the table \
         copied into the topic again, empty its targets, and set on_expired = \"ignore\"; then {RESYNC}",
        stored.offset,
        low - 1
    );
    ensure!(
        stored.targets.as_ref().is_none_or(|filled| targets.iter().all(|own| filled.contains(own))),
        "{} has a new sink or target, whose earlier rows have gone by. To fill it, {RESYNC}",
        topic.table.shape.name
    );
    Ok(())
}

/// Debezium spreads keys over all partitions, where the sink keeps each key where it was.
fn check_partitions(name: &str, stored: &Progress, purpose: &Purpose) -> Result<()> {
    let Purpose { topic, is_stored, ignores_new_partitions, .. } = *purpose;
    let has_grown = stored.partitions.is_some_and(|count| count != topic.partitions);
    if !has_grown || topic.table.entry().is_some() {
        return Ok(());
    }
    let fault = format!(
        "{name} has got more partitions, so that a row's older messages are in another one, and \
         could overwrite its later ones. Have the table copied into a new topic"
    );
    ensure!(!is_stored, fault);
    ensure!(
        ignores_new_partitions,
        "{fault}. Or if the workers had read every message by then, and will never be resynced from \
         this topic, set on_new_partitions = \"ignore\""
    );
    Ok(())
}

pub fn cannot_resync((name, number): &Partition, low: i64) -> String {
    format!(
        "{name}/{number} has lost its first {low} messages, whose rows cannot be sent again, and \
         would stay in the targets as they are. Have the table copied into the topic again, and \
         empty its targets; then set on_expired = \"ignore\", and {RESYNC}"
    )
}
