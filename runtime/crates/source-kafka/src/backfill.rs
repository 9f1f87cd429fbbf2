//! Sends a partition's rows again after an edit of the pipeline, while the others are streamed.
//!
//! A partition is streamed until its turn comes. Those changes may miss rows that the earlier
//! transforms wrote, which its backfill then puts right. Each one's progress is committed when it
//! is done, so a crash or a rebalance repeats only the partition that was under way.

use std::rc::Rc;
use std::sync::mpsc::Receiver;

use anyhow::Result;
use cdc_core::event::Partition;
use cdc_kafka_client::Fetcher;
use cdc_source_kit::WorkerPlan;
use tracing::info;

use crate::cursor::CursorContext;
use crate::group::Claim;
use crate::progress::PartitionProgress;
use crate::reader::{KafkaReader, StopReason};
use crate::snapshot::{NextOffsets, SnapshotKind};
use crate::topics::TopicTracker;

/// Refuses an edit whose backfill is impossible. This comes before the claim, after which a return
/// to the earlier pipeline would need a backfill too.
pub fn check_topics(topics: &TopicTracker, plan: &WorkerPlan) -> Result<()> {
    let mut lows = topics.cluster.start_offsets(topics.partitions())?;
    lows.retain(|_, low| *low > 0 || topics.ignores_new_partitions);
    if lows.is_empty() {
        return Ok(());
    }
    let committed = topics.cluster.committed(&topics.selector.group, lows.keys().cloned())?;
    for (partition, (offset, metadata)) in &committed {
        let topic = topics.discovered.topics.get(&partition.0);
        let Some((topic, low)) = topic.zip(lows.get(partition)) else { continue };
        let stored = PartitionProgress::parse(*offset, metadata)?;
        CursorContext::new(topic, topics, plan).check_can_backfill(partition, &stored, *low)?;
    }
    Ok(())
}

impl KafkaReader<'_> {
    /// Picks the partition to backfill next, and reports the tables that are left.
    pub fn next_backfill(&mut self) -> Option<Partition> {
        let (mut pending, mut tables) = (Vec::new(), Vec::new());
        for (name, cursors) in &self.emitter.cursors {
            let topic = self.topics.discovered.topics.get(name);
            for (number, cursor) in cursors.iter().filter(|(_, cursor)| cursor.backfill.is_some()) {
                // One that cannot be streamed meanwhile goes first.
                pending.push((!cursor.needs_snapshot, name, *number));
                tables.extend(topic.map(|topic| &topic.table.shape.name));
            }
        }
        tables.dedup();
        self.emitter.batcher.run().observer.snapshot_pending(&tables);
        if pending.is_empty() && self.backfill_fetcher.take().is_some() {
            info!("this worker has no partition left to backfill");
        }
        pending.into_iter().min().map(|(_, name, number)| (name.clone(), number))
    }

    pub fn backfill(
        &mut self,
        (name, number): &Partition,
        claims: Option<&Receiver<Result<Claim>>>,
    ) -> Result<StopReason> {
        if let Some(claim) = claims.and_then(|claims| claims.try_recv().ok()) {
            return claim.map(StopReason::Claim);
        }
        let fetcher = match self.backfill_fetcher.take() {
            Some(fetcher) => fetcher,
            None => Rc::new(Fetcher::new(&self.topics.cluster, &self.topics.selector.group)?),
        };
        self.backfill_fetcher = Some(fetcher.clone());
        info!("backfilling {name}/{number}, as its table has other transforms or a new target");
        let cursor = self.emitter.cursor(name, *number)?;
        cursor.begin_backfill();
        let starts = NextOffsets::from([(*number, (cursor.progress.offset, false))]);
        self.assign_streamed()?;
        self.stream_waiting()?;
        while self.emitter.cursor(name, *number)?.needs_snapshot {
            if self.emitter.is_lease_lost() {
                return Ok(StopReason::LeaseLost);
            }
            self.send_latest_rows(&fetcher, name, &starts, SnapshotKind::Backfill)?;
        }
        self.stream_fetched()?;
        Ok(StopReason::NeedsSnapshot)
    }
}
