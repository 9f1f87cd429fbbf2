//! Tracks a worker's offset in a partition, and whether the next message can be streamed as it is.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use cdc_core::event::Partition;
use cdc_source_kit::{TablesChanged, WorkerPlan};
use jiff::Timestamp;

use crate::barrier::has_reached;
use crate::discovery::SourceTopic;
use crate::progress::PartitionProgress;
use crate::settings::StartMode;
use crate::topics::TopicTracker;

/// A gap in the offsets this soon after reaching a partition's end is a transaction marker.
const MIN_COMPACTION_DELAY: Duration = Duration::from_secs(5);
pub const RESYNC_WORKERS: &str =
    "stop the workers, and run `cdc-run resync` on their pipeline file";

pub struct PartitionCursor {
    /// Its offset is the next to read.
    pub progress: PartitionProgress,
    /// The cursor has moved since the last batch ended.
    pub has_moved: bool,
    /// The targets may have any version of each row from here on, so streaming is not safe.
    pub needs_snapshot: bool,
    /// This run has sent some of the partition's rows.
    pub has_sent: bool,
    /// A backfill that is yet to begin. The partition is streamed until then.
    pub backfill: Option<PendingBackfill>,
    /// The offset of the first message that can belong to a current row.
    first: i64,
    /// The offset before which the targets have every message, and the `caught_up_at` of that moment.
    delivered: Option<(i64, Option<i64>)>,
    /// The end offset that the cursor is catching up with, and when it was fetched.
    target_end: Option<(i64, Timestamp, Instant)>,
    /// When the last end offset that the cursor has reached was fetched.
    at_end: Option<Instant>,
}

/// Where a backfill starts, and what the partition's progress says once it is done.
pub struct PendingBackfill {
    start: i64,
    transforms: String,
    targets: Vec<String>,
}

/// The topic, the settings and the targets that decide where a partition's cursor starts.
pub struct CursorContext<'p> {
    topic: &'p SourceTopic,
    start: StartMode,
    transforms: &'p str,
    targets: &'p [String],
    backfills: bool,
    pub is_stored: bool,
    ignores_expired: bool,
    ignores_new_partitions: bool,
}

impl<'p> CursorContext<'p> {
    pub fn new(topic: &'p SourceTopic, topics: &TopicTracker, plan: &'p WorkerPlan) -> Self {
        let TopicTracker { start, ignores_expired, ignores_new_partitions, .. } = *topics;
        let table = &topic.table.shape.name;
        Self {
            topic,
            start,
            transforms: plan.transforms.get(table).map_or("", String::as_str),
            targets: plan.targets.get(table).map_or(&[], Vec::as_slice),
            backfills: plan.backfills,
            is_stored: plan.stateful_tables.contains(table),
            ignores_expired,
            ignores_new_partitions,
        }
    }

    /// Refuses an edit of the pipeline if the partition cannot give its rows again. `low` is its
    /// start offset.
    pub fn check_can_backfill(
        &self,
        (name, number): &Partition,
        stored: &PartitionProgress,
        low: i64,
    ) -> Result<()> {
        // A join's tables and those of a resync are sent whole, under checks of their own.
        let is_sent_whole = self.is_stored || stored.needs_resend;
        let is_due = self.backfills && stored.needs_backfill(self.transforms, self.targets);
        if !is_due || is_sent_whole || stored.is_new {
            return Ok(());
        }
        let table = &self.topic.table;
        let fault = format!("{} has other transforms or a new target", table.shape.name);
        let remedy = "Change the pipeline back, or set backfill = false to change later rows only";
        ensure!(
            low <= stored.began_at.max(table.first_offset(*number)) || self.ignores_expired,
            "{fault}, and {name}/{number} has lost its first {low} messages, whose rows cannot be \
             sent again. {remedy}. Or have the table copied into the topic again, and set \
             on_expired = \"ignore\""
        );
        ensure!(
            !self.ignores_new_partitions || table.entry().is_some(),
            "{fault}, and with on_new_partitions = \"ignore\" a row's older messages in {name} could \
             overwrite its later ones. {remedy}. Or have the table copied into a new topic, and take \
             that setting out"
        );
        Ok(())
    }

    /// Compaction never moves a partition's start, so only the user can confirm that a compacted
    /// topic has a later message for each one that it has lost.
    fn needs_first_messages(&self) -> bool {
        !(self.ignores_expired && self.topic.config.keeps_every_key())
    }
}

impl PartitionCursor {
    /// `low` and `high` are the partition's start and end offsets.
    pub fn new(
        partition @ (name, number): &Partition,
        mut stored: PartitionProgress,
        (low, high): (i64, i64),
        context: &CursorContext,
    ) -> Result<Self> {
        let CursorContext { topic, start, transforms, targets, is_stored, .. } = *context;
        let barriers = topic.table.entry().map_or(&[][..], |entry| &entry.barriers);
        let barrier = topic.table.entry().map_or(0, |entry| entry.last_barrier());
        // Compare with the version, not the last barrier: a recreated topic's entry has no
        // barriers.
        let is_outdated = topic.table.entry().is_some_and(|entry| entry.version < stored.barrier);
        if stored.is_claimed() && (is_outdated || !has_reached(&stored, *number, barriers)) {
            bail!(TablesChanged);
        }
        context.check_can_backfill(partition, &stored, low)?;
        let first = topic.table.first_offset(*number);
        let (low, has_all) = (low.max(first), low <= first);
        stored.offset = stored.offset.max(first);
        check_partitions(name, &stored, context)?;
        let is_whole = has_all || !context.needs_first_messages();
        let has_lost = format!("{name}/{number} has lost its first {low} messages");
        ensure!(
            is_whole || !is_stored,
            "{has_lost}, so a join cannot be rebuilt from it. Run the join before Kafka; or make \
             the topic compact, have the table copied into it again, and set on_expired = \"ignore\""
        );
        let repaired_version = topic.table.entry().map_or(0, |entry| entry.repaired_version);
        let (mut progress, mut needs_snapshot, mut delivered) = (stored.clone(), false, None);
        let mut is_sent_whole = is_stored || stored.needs_resend;
        if stored.needs_resend {
            ensure!(has_all || context.ignores_expired, cannot_resync_error(partition, low));
            (progress.offset, progress.caught_up_at, needs_snapshot) = (low, None, true);
        } else if stored.is_new {
            ensure!(
                is_whole || start != StartMode::Snapshot,
                "{has_lost}, so the targets would lack rows. Have the table copied into a new topic, \
                 or set start = \"earliest\" to take what there is"
            );
            progress.offset = if start == StartMode::Latest { high } else { low };
            progress.began_at = progress.offset;
        } else {
            check_can_resume(name, *number, &stored, (low, high), context)?;
            delivered = Some((stored.offset, stored.caught_up_at));
            // Compaction may have removed a change before the barrier in favour of one after it.
            needs_snapshot = stored.offset < low || stored.barrier < barrier;
            // A resync has repaired the topic, and some rows changed without a message.
            if stored.targets.is_some() && stored.repaired_version < repaired_version {
                ensure!(has_all || context.ignores_expired, cannot_resync_error(partition, low));
                (progress.offset, needs_snapshot, is_sent_whole) = (low, true, true);
            }
        }
        // The messages before a barrier are sent as one snapshot, not streamed.
        needs_snapshot |= topic.table.barrier_ahead.is_some();
        (progress.is_new, progress.needs_resend, progress.barrier) = (false, false, barrier);
        (progress.partitions, progress.repaired_version) =
            (Some(topic.partitions), repaired_version);
        progress.targets = Some(targets.into());
        let mut backfill = None;
        if is_sent_whole {
            (progress.transforms, progress.began_at) = (Some(transforms.into()), 0);
        } else if stored.needs_backfill(transforms, targets) {
            // A new target counts as filled only once the backfill is done.
            if let Some((targets, filled)) = progress.targets.as_mut().zip(stored.targets) {
                targets.retain(|target| filled.contains(target));
            }
            // Other workers pass a barrier once this offset is there, and then alter the targets.
            // So the backfill waits for the restart that follows.
            let can_begin = context.backfills && topic.table.barrier_ahead.is_none();
            backfill = can_begin.then(|| PendingBackfill {
                start: progress.began_at.max(low),
                transforms: transforms.into(),
                targets: targets.into(),
            });
        }
        progress.caught_up_at.get_or_insert(Timestamp::now().as_millisecond());
        let (has_sent, target_end, at_end) = Default::default();
        Ok(Self {
            progress,
            has_moved: true,
            needs_snapshot,
            has_sent,
            backfill,
            first,
            delivered,
            target_end,
            at_end,
        })
    }

    /// Makes the partition be read again from its start, to rebuild the plugins' state.
    pub fn rewind(&mut self) {
        (self.progress.offset, self.needs_snapshot, self.target_end) = (self.first, true, None);
    }

    /// Turns the pending backfill into a snapshot. No progress is committed until that is sent.
    pub fn begin_backfill(&mut self) {
        let Some(PendingBackfill { start, transforms, targets }) = self.backfill.take() else {
            return;
        };
        let progress = &mut self.progress;
        self.delivered = Some((progress.offset, progress.caught_up_at));
        (progress.transforms, progress.targets) = (Some(transforms), Some(targets));
        (progress.offset, progress.is_after_delete) = (start.min(progress.offset), false);
        (self.needs_snapshot, self.target_end) = (true, None);
    }

    /// Whether compaction may have removed the messages from `next` up to `offset`. A later
    /// message's `before` may then be a row that no target has had.
    pub fn has_gap(&self, (next, offset): (i64, i64), topic: &SourceTopic) -> Result<bool> {
        let is_marker = topic.table.entry().is_none()
            && self.at_end.is_some_and(|instant| {
                instant.elapsed() < MIN_COMPACTION_DELAY.max(topic.config.min_compaction_lag)
            });
        if offset <= next || !topic.config.may_compact() || is_marker {
            return Ok(false);
        }
        let since = self.delivered.map_or(self.progress.caught_up_at, |(_, since)| since);
        let since = since.filter(|_| self.is_undelivered(offset));
        let age =
            since.map_or(0, |millis| Timestamp::now().as_millisecond().saturating_sub(millis));
        ensure!(
            i128::from(age) < topic.config.tombstone_retention.as_millis().cast_signed(),
            "the workers are further behind than the topic's delete.retention.ms, so compaction may \
             have removed deletes that they have not read. Keep that well above their lag. Empty the \
             table's targets; then {RESYNC_WORKERS}"
        );
        Ok(true)
    }

    /// Whether the targets may lack messages just before this offset.
    pub fn is_undelivered(&self, offset: i64) -> bool {
        self.delivered.is_none_or(|(delivered, _)| offset > delivered)
    }

    /// Records that the partition ended at `end` at `time`. `position` is the fetcher's, which is
    /// past any transaction markers.
    pub fn observe_end(&mut self, end: i64, time: (Timestamp, Instant), position: i64) {
        // If the previous end has been reached, the new one may have been too.
        for _ in 0..2 {
            let (target_end, time, instant) = *self.target_end.get_or_insert((end, time.0, time.1));
            if self.progress.offset.max(position) >= target_end {
                self.mark_caught_up((time, instant));
            }
        }
    }

    /// Records that every message that existed at this time has been read.
    pub fn mark_caught_up(&mut self, (time, instant): (Timestamp, Instant)) {
        self.progress.caught_up_at = Some(time.as_millisecond());
        (self.target_end, self.at_end) = (None, Some(instant));
        self.delivered = Some((self.progress.offset, self.progress.caught_up_at));
    }
}

fn check_can_resume(
    name: &str,
    number: i32,
    stored: &PartitionProgress,
    (low, high): (i64, i64),
    context: &CursorContext,
) -> Result<()> {
    let CursorContext { topic, targets, .. } = context;
    ensure!(
        stored.offset <= high,
        "the group is at offset {} of {name}/{number}, which ends at {high}, so the topic was \
         recreated or has lost messages. Empty the table's targets; then {RESYNC_WORKERS}",
        stored.offset
    );
    ensure!(
        stored.offset >= low || !context.needs_first_messages(),
        "the offsets {} to {} of {name}/{number} were deleted before they were read. Have the table \
         copied into the topic again, empty its targets, and set on_expired = \"ignore\"; then {RESYNC_WORKERS}",
        stored.offset,
        low - 1
    );
    ensure!(
        context.backfills || !stored.lacks_target(targets),
        "{} has a new sink or target, whose earlier rows have gone by. To fill it, take out \
         backfill = false; or {RESYNC_WORKERS}",
        topic.table.shape.name
    );
    Ok(())
}

/// Debezium spreads keys over all partitions, where the sink keeps each key where it was.
fn check_partitions(name: &str, stored: &PartitionProgress, context: &CursorContext) -> Result<()> {
    let CursorContext { topic, is_stored, ignores_new_partitions, .. } = *context;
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

pub fn cannot_resync_error((name, number): &Partition, low: i64) -> String {
    format!(
        "{name}/{number} has lost its first {low} messages, whose rows cannot be sent again, and \
         would stay in the targets as they are. Have the table copied into the topic again, and \
         empty its targets; then set on_expired = \"ignore\", and {RESYNC_WORKERS}"
    )
}
