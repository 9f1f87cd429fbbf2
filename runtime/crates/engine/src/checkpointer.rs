//! Stores a batch's position and plugin state once every sink has acknowledged it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result};
use cdc_core::RunContext;
use cdc_core::delta::StateDelta;
use cdc_core::event::{BatchEnd, Permit};
use cdc_store::{ChainSpec, Checkpoint, SinkRecord, Store, TransformRecord};
use parking_lot::Mutex;
use plugin_sdk::TableName;

use crate::edit::Impact;
use crate::router::DeliveredOutputs;

/// Between two checkpoints that nothing waits for. Each costs the disk a sync, which a source's
/// next batch would wait behind.
const INTERVAL: Duration = Duration::from_millis(200);

pub enum Report {
    /// Comes before any sink has the batch.
    Processed(Processed),
    /// The plugins' state up to the latest batch.
    Sealed(Seal),
    Acknowledged {
        sink: usize,
        stored: u64,
        changes: u64,
    },
    /// No batch follows. The outcome is the run's, once the earlier ones are checkpointed.
    Ended(Result<()>),
    /// The same, as a transform has failed.
    ChainFailed(Error),
    /// Nothing more can be checkpointed.
    Failed(Error),
    /// The same, through no fault: the next run is to go on as after a crash.
    Aborted(Error),
    /// No batch follows until this is stored.
    Swap(Swap),
}

pub struct Swap {
    pub pinned: ChainSpec,
    pub impact: Impact,
    /// Once it is stored, gets the time by which the earlier batches were checkpointed.
    pub reply: Sender<Instant>,
}

pub struct Processed {
    pub batch_end: BatchEnd,
    pub split: bool,
    /// A checkpoint can be made only at a batch that has one.
    pub seal: Option<Seal>,
    /// Present on a run's first batch, and where the batch has shapes.
    pub layout: Option<Box<PipelineLayout>>,
    /// The tables that were renamed, in the source or after the transforms, each with its new name.
    pub renames: Vec<(TableName, TableName)>,
    /// The source's tables that a backfill must read again.
    pub outdated: Vec<TableName>,
    /// A source that needs this stored waits for it.
    pub hold: Permit,
}

/// The state that was written since the seal before.
#[derive(Default)]
pub struct Seal {
    pub layers: Vec<Arc<StateDelta>>,
    /// Holds the chain back until they are stored.
    pub _permit: Permit,
}

pub struct PipelineLayout {
    pub source_tables: BTreeSet<TableName>,
    pub transforms: Vec<TransformRecord>,
    pub outputs: DeliveredOutputs,
}

/// By sink, the changes that it has taken.
pub type ChangeCounts = Arc<Mutex<BTreeMap<String, u64>>>;

pub struct Checkpointer {
    /// A backfill's expected rows, which no checkpoint may be ahead of. They take batches as one
    /// more sink, after those that have names.
    pub expected_rows: Option<Store>,
    pub changes: ChangeCounts,
    /// Is called once a checkpoint has more work for a backfill.
    pub on_backfill_due: Box<dyn Fn() + Send>,
    store: Store,
    checkpoint: Checkpoint,
    waiting: VecDeque<Processed>,
    sinks: Vec<SinkProgress>,
    saved_at: Option<Instant>,
    /// Tells the source the checkpoint's sequence.
    checkpointed: Arc<AtomicU64>,
    run: RunContext,
}

struct SinkProgress {
    name: Option<String>,
    /// For each waiting batch that the sink has acknowledged, what its target then stored.
    acknowledged: VecDeque<u64>,
}

impl Checkpointer {
    pub fn new(
        store: Store,
        checkpoint: Checkpoint,
        sinks: Vec<Option<String>>,
        checkpointed: Arc<AtomicU64>,
        run: RunContext,
    ) -> Self {
        let sinks =
            sinks.into_iter().map(|name| SinkProgress { name, acknowledged: VecDeque::new() });
        Self {
            expected_rows: None,
            changes: ChangeCounts::default(),
            on_backfill_due: Box::new(|| ()),
            store,
            checkpoint,
            waiting: VecDeque::new(),
            sinks: sinks.collect(),
            saved_at: None,
            checkpointed,
            run,
        }
    }

    pub fn run(mut self, reports: &Receiver<Report>) -> Result<()> {
        let (mut outcome, mut swap, mut chain_failed) = (None, None, false);
        while outcome.is_none() || !self.waiting.is_empty() {
            let first = match self.saved_at.filter(|_| self.ready() > 0) {
                Some(at) => reports.recv_timeout(INTERVAL.saturating_sub(at.elapsed())).ok(),
                None => Some(reports.recv().context("the pipeline's threads have ended")?),
            };
            for report in first.into_iter().chain(reports.try_iter()) {
                match report {
                    Report::Processed(batch) => self.waiting.push_back(batch),
                    Report::Sealed(seal) => {
                        self.waiting.back_mut().context("state has come with no batch")?.seal =
                            Some(seal)
                    }
                    Report::Acknowledged { sink, stored, changes } => {
                        self.sinks[sink].acknowledged.push_back(stored);
                        if let Some(name) = &self.sinks[sink].name {
                            *self.changes.lock().entry(name.clone()).or_default() += changes;
                        }
                    }
                    Report::Ended(end) => outcome = outcome.or(Some(end)),
                    Report::ChainFailed(error) => {
                        (outcome, chain_failed) = (Some(Err(error)), true)
                    }
                    Report::Failed(error) => {
                        let saved = self.save();
                        drop(self.unpin());
                        return saved.and(Err(error));
                    }
                    Report::Aborted(error) => return self.save().and(Err(error)),
                    Report::Swap(next) => swap = Some(next),
                }
            }
            if outcome.is_some() || swap.is_some() || self.is_due() {
                self.save()?;
            }
            if let Some(Swap { pinned, impact, reply }) = swap.take_if(|_| self.waiting.is_empty())
            {
                let drained = Instant::now();
                (self.checkpoint.pinned, self.checkpoint.applied) =
                    (Some(pinned.clone()), Some(pinned));
                impact.record(&mut self.checkpoint);
                self.store.save(&self.checkpoint, &[])?;
                self.run
                    .observer
                    .checkpointed(self.checkpoint.position(), &self.checkpoint.stale_tables());
                _ = reply.send(drained);
            }
        }

        let has_work_left = self.checkpoint.split && !chain_failed;
        outcome.unwrap_or(Ok(())).and(if has_work_left { Ok(()) } else { self.unpin() })
    }

    /// Frees the next run to start with other transforms, which may be the cure for a fault.
    fn unpin(&self) -> Result<()> {
        // What a failed write has left in memory must not be stored without its state.
        let stored = self.store.checkpoint()?.unwrap_or_default();
        self.store.save(&Checkpoint { pinned: None, ..stored }, &[])
    }

    /// How many of the waiting batches a checkpoint could cover.
    fn ready(&self) -> usize {
        let acknowledged = self.sinks.iter().map(|sink| sink.acknowledged.len()).min().unwrap_or(0);
        let last = self.waiting.range(..acknowledged).rposition(|batch| batch.seal.is_some());
        last.map_or(0, |last| last + 1)
    }

    fn is_due(&self) -> bool {
        self.saved_at.is_none_or(|at| at.elapsed() >= INTERVAL)
            || self.waiting.front().is_some_and(|batch| batch.hold.is_awaited())
    }

    fn save(&mut self) -> Result<()> {
        let count = self.ready();
        if count == 0 {
            return Ok(());
        }
        let mut batches: Vec<Processed> = self.waiting.drain(..count).collect();
        let (mut layers, mut is_backfill_due) = (Vec::new(), false);
        for batch in &mut batches {
            is_backfill_due |= !batch.outdated.is_empty();
            self.checkpoint.backfill.outdated.extend(batch.outdated.drain(..));
            batch.renames.iter().for_each(|(old, new)| self.checkpoint.follow_rename(old, new));
            layers.extend(batch.seal.iter().flat_map(|seal| seal.layers.clone()));
            (self.checkpoint.batch_end, self.checkpoint.split) =
                (Some(batch.batch_end.clone()), batch.split);
            if let Some(layout) = batch.layout.take() {
                let PipelineLayout { source_tables, transforms, outputs } = *layout;
                let record = |(name, targets)| (name, SinkRecord { stored: 0, targets });
                self.checkpoint.sinks = outputs.targets.into_iter().map(record).collect();
                self.checkpoint.output_tables = outputs.tables;
                self.checkpoint.source_tables = source_tables;
                self.checkpoint.transforms = transforms;
            }
        }
        for sink in &mut self.sinks {
            let stored = sink.acknowledged.drain(..count).next_back().unwrap_or(0);
            if let Some(name) = &sink.name {
                self.checkpoint.sinks.entry(name.clone()).or_default().stored = stored;
            }
        }
        self.saved_at = Some(Instant::now());
        self.run.crash_points.reach("acknowledged");
        self.expected_rows.iter().try_for_each(Store::sync)?;
        self.store.save(&self.checkpoint, &layers)?;
        self.run.crash_points.reach("checkpointed");
        self.checkpointed.store(self.checkpoint.sequence(), Ordering::SeqCst);
        self.run.observer.checkpointed(self.checkpoint.position(), &self.checkpoint.stale_tables());
        if is_backfill_due {
            (self.on_backfill_due)();
        }
        Ok(())
    }
}
