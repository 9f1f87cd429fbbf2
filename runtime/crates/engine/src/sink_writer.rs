//! A sink's thread: it writes each batch, and acknowledges it.

use std::collections::BTreeSet;
use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, Weak};
use std::time::Instant;

use anyhow::{Context, Result};
use cdc_core::event::{Batch, BatchEnd, Fenced, Spool};
use cdc_sink_kit::{Delivery, Sink, SinkContext};
use parking_lot::Mutex;
use plugin_sdk::{Event, Head, Shape, TableName, compact};
use tracing::warn;

use crate::checkpointer::Report;
use crate::executor::Executor;
use crate::reservation::Reservation;

/// A sink that a backfill's repair can write through between two batches.
pub type SharedSink = Arc<Mutex<SinkSlot>>;

pub struct SinkSlot {
    pub sink: Box<dyn Sink>,
    /// Of the latest batch in this run.
    pub batch_end: Option<BatchEnd>,
    /// When it last wrote a change.
    pub written_at: Option<Instant>,
    /// The rows that a repair is writing beside the sink, if it is.
    pub reservation: Weak<Reservation>,
    shaped: BTreeSet<TableName>,
    watched: Option<WatchedTable>,
}

/// One table's events in the batches after a given one.
struct WatchedTable {
    name: TableName,
    after: u64,
    events: Spool,
}

impl SinkSlot {
    pub fn shared(sink: Box<dyn Sink>) -> SharedSink {
        let (batch_end, written_at, reservation, shaped, watched) = Default::default();
        Arc::new(Mutex::new(Self { sink, batch_end, written_at, reservation, shaped, watched }))
    }

    pub fn sequence(&self) -> u64 {
        self.batch_end.as_ref().map_or(0, |batch_end| batch_end.sequence)
    }

    pub fn has_had_shape(&self, table: &TableName) -> bool {
        self.shaped.contains(table)
    }

    /// Keeps the table's events of the batches after `sequence`, in `events`.
    pub fn watch(&mut self, table: &TableName, sequence: u64, events: Spool) {
        self.watched = Some(WatchedTable { name: table.clone(), after: sequence, events });
    }

    pub fn stop_watching(&mut self) {
        self.watched = None;
    }

    /// The watched table's events since the last call.
    pub fn take_watched(&mut self) -> Result<Spool> {
        Ok(self.watched.as_mut().context("no table is watched")?.events.take())
    }

    fn record(&mut self, batch: &Batch, changes: u64) -> Result<()> {
        self.batch_end = Some(batch.batch_end.clone());
        self.written_at = (changes > 0).then(Instant::now).or(self.written_at);
        self.shaped.extend(batch.events.shapes().iter().map(|shape| shape.name.clone()));
        let is_later = |watched: &&mut WatchedTable| batch.batch_end.sequence > watched.after;
        let Some(WatchedTable { name, events, .. }) = self.watched.as_mut().filter(is_later) else {
            return Ok(());
        };
        let is_renamed = |shape: &&Shape| shape.renamed_from.as_ref() == Some(&name.table);
        for shape in batch.events.shapes().iter().filter(is_renamed) {
            events.push_shape(&Event::of_shape(shape)?)?;
        }
        for piece in batch.events.pieces() {
            for line in compact::lines(&piece?) {
                let head = Head::parse(line)?;
                if head.schema == name.schema && head.table == name.table {
                    events.push_line(line)?;
                }
            }
        }
        Ok(())
    }
}

pub struct SinkWriter {
    pub sink_index: usize,
    pub context: SinkContext,
    pub sink: SharedSink,
    pub executor: Executor,
    /// Leads to a thread that stores the keys of the rows which the sink has written, and then
    /// forwards each report to the checkpointer.
    pub reports: Sender<Report>,
}

impl SinkWriter {
    pub fn run(mut self, batches: &Receiver<Arc<Batch>>) -> Result<()> {
        // The error takes the same queue as the acknowledgements, so that the batches before it
        // are checkpointed first.
        if let Err(error) = batches.iter().try_for_each(|batch| self.write(&batch)) {
            drop(self.reports.send(Report::Failed(error)));
        }
        Ok(())
    }

    fn write(&mut self, batch: &Arc<Batch>) -> Result<()> {
        let Self { sink_index, context, sink, executor, reports } = self;
        executor.run.shutdown.check()?;
        let (delivery, name) = (Delivery::new(batch, context, None), &context.name);
        let lease = delivery.assignment().map(|assignment| &assignment.lease);
        let mut slot = sink.lock();
        slot.reservation.upgrade().map(|reserved| reserved.wait_before(batch)).transpose()?;
        let changes = executor.retry(name, || {
            // This Kafka worker has lost its partitions, whose next owner sends the rows again.
            if lease.is_some_and(|lease| lease.is_lost()) {
                return Ok(0);
            }
            match (executor.block_on(write_durable(&mut *slot.sink, &delivery)), lease) {
                (Err(error), Some(lease)) if error.is::<Fenced>() => {
                    warn!("sink {name}: {Fenced}, so it drops what it has read");
                    lease.lose();
                    Ok(0)
                }
                (outcome, _) => outcome,
            }
        })?;
        executor.run.observer.batch_delivered(*sink_index, batch.batch_end.sequence, changes);
        delivery.finish();
        slot.record(batch, changes)?;
        drop(reports.send(Report::Acknowledged {
            sink: *sink_index,
            stored: slot.sink.stored_sequence(),
            changes,
        }));
        Ok(())
    }
}

/// Lets the sink finish a batch only once the backlog has it.
async fn write_durable(sink: &mut dyn Sink, delivery: &Delivery<'_>) -> Result<u64> {
    let backlog_write = &delivery.batch.backlog_write;
    if !sink.can_write_early(delivery) {
        backlog_write.durable().await;
    }
    let changes = sink.write(delivery).await?;
    backlog_write.durable().await;
    Ok(changes)
}
