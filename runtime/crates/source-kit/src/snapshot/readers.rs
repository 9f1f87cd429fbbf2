//! Reads a round's chunks in parallel, and hands their rows to the one thread that sends events.

use std::ops::{ControlFlow, Range};
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use anyhow::{Error, Result};
use cdc_core::Stopped;
use plugin_sdk::TableName;

use super::SnapshotLimits;

/// A reader hands its rows over in messages of this size.
const MESSAGE_BYTES: usize = 256 << 10;

/// The query for one chunk of a table. It runs on a thread and a connection of its own.
pub trait ChunkReader: Sync {
    type Connection: Send;

    fn table(&self) -> &TableName;

    /// Pushes the next `chunk_rows` rows in key order, and fewer only where the table ends. For a
    /// keyless table it pushes all rows.
    fn read(&self, connection: &mut Self::Connection, rows: &mut RowSender) -> Result<()>;
}

pub(super) enum ChunkMessage {
    Rows {
        rows: RowBuffer,
        last_key: Vec<String>,
    },
    /// With `is_last`, the table has no more rows.
    End {
        is_last: bool,
    },
    Failed(Error),
}

/// JSON objects, one after another.
#[derive(Default)]
pub(super) struct RowBuffer {
    text: String,
    ranges: Vec<Range<usize>>,
}

impl RowBuffer {
    pub fn rows(&self) -> Vec<&str> {
        self.ranges.iter().map(|range| &self.text[range.clone()]).collect()
    }
}

/// Collects one chunk's rows, and passes them on.
pub struct RowSender {
    chunk_index: usize,
    channel: SyncSender<(usize, ChunkMessage)>,
    rows: RowBuffer,
    last_key: Vec<String>,
    bytes: usize,
    count: u64,
    /// Under a rate limit, a keyless table is slowed between messages, so those must be short.
    message_rows: usize,
}

impl RowSender {
    /// `key` is empty in a keyless table. `row` is none for a row that was read but is left out.
    pub fn push<'k>(
        &mut self,
        row: Option<&str>,
        key: impl Iterator<Item = &'k str>,
    ) -> Result<()> {
        let RowBuffer { text, ranges } = &mut self.rows;
        if let Some(row) = row {
            ranges.push(text.len()..text.len() + row.len());
            text.push_str(row);
        }
        let mut parts = 0;
        for part in key {
            match self.last_key.get_mut(parts) {
                Some(last) => part.clone_into(last),
                None => self.last_key.push(part.into()),
            }
            parts += 1;
        }
        self.last_key.truncate(parts);
        (self.bytes, self.count) = (self.bytes + row.map_or(1, str::len), self.count + 1);
        let is_full = self.bytes >= MESSAGE_BYTES || ranges.len() >= self.message_rows;
        if is_full { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        if std::mem::take(&mut self.bytes) == 0 {
            return Ok(());
        }
        let (rows, last_key) = (std::mem::take(&mut self.rows), self.last_key.clone());
        Ok(self.send(ChunkMessage::Rows { rows, last_key })?)
    }

    fn send(&self, message: ChunkMessage) -> Result<(), Stopped> {
        self.channel.send((self.chunk_index, message)).map_err(|_| Stopped)
    }
}

/// `on_message` runs on the calling thread, and gets each message with its chunk and index.
pub(super) fn read_in_parallel<C: ChunkReader>(
    readers: &mut [(&C, &mut C::Connection)],
    SnapshotLimits { chunk_rows, rows_per_second, .. }: SnapshotLimits,
    mut on_message: impl FnMut(usize, &C, ChunkMessage) -> Result<ControlFlow<()>>,
) -> Result<()> {
    let chunks: Vec<&C> = readers.iter().map(|(chunk, _)| *chunk).collect();
    let message_rows = rows_per_second.map_or(usize::MAX, |_| chunk_rows as usize);
    thread::scope(|scope| {
        let (channel, messages) = mpsc::sync_channel(chunks.len());
        for (chunk_index, (chunk, connection)) in readers.iter_mut().enumerate() {
            let (channel, (rows, last_key)) = (channel.clone(), Default::default());
            let mut sender = RowSender {
                chunk_index,
                channel,
                rows,
                last_key,
                bytes: 0,
                count: 0,
                message_rows,
            };
            thread::Builder::new().spawn_scoped(scope, move || {
                // The rows before an error go out too, so that the next try begins after them.
                let outcome = chunk.read(connection, &mut sender).and(sender.flush());
                let is_last = sender.last_key.is_empty() || sender.count < chunk_rows.into();
                let end =
                    outcome.map_or_else(ChunkMessage::Failed, |()| ChunkMessage::End { is_last });
                // Nobody listens once the run has failed.
                _ = sender.send(end);
            })?;
        }
        drop(channel);
        for (index, message) in messages {
            if on_message(index, chunks[index], message)?.is_break() {
                break;
            }
        }
        Ok(())
    })
}
