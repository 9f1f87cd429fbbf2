//! Reads a round's chunks side by side, and hands their rows to the one thread that sends events.

use std::ops::ControlFlow;
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use anyhow::{Context, Result};

/// A reader hands its rows over in groups of this size.
const GROUP_BYTES: usize = 256 << 10;

pub enum Message {
    /// JSON objects, with the key that the chunk has got to.
    Rows(Vec<String>, Vec<String>),
    /// Says whether the table has no more rows.
    End(Result<bool>),
}

/// Takes one chunk's rows.
pub struct Groups {
    index: usize,
    out: SyncSender<(usize, Message)>,
    rows: Vec<String>,
    key: Vec<String>,
    bytes: usize,
    count: u64,
}

impl Groups {
    /// `key` is empty in a keyless table. `row` is none for one that was read, and is not sent.
    pub fn push(&mut self, row: Option<String>, key: Vec<String>) -> Result<()> {
        self.bytes += row.as_ref().map_or(1, String::len);
        self.rows.extend(row);
        (self.key, self.count) = (key, self.count + 1);
        if self.bytes >= GROUP_BYTES { self.send() } else { Ok(()) }
    }

    fn send(&mut self) -> Result<()> {
        if std::mem::take(&mut self.bytes) == 0 {
            return Ok(());
        }
        let message = Message::Rows(std::mem::take(&mut self.rows), self.key.clone());
        self.out.send((self.index, message)).ok().context("the run has ended")
    }
}

/// Runs `read` for each chunk, with a session of its own. It gives `chunk_rows` rows unless the
/// table ends, and all rows of a keyless table. `take` gets each message with its chunk's index.
pub fn read_chunks<C: Sync, S: Send>(
    (chunks, sessions): (&[C], &mut [S]),
    chunk_rows: u32,
    read: impl Fn(&C, &mut S, &mut Groups) -> Result<()> + Sync,
    mut take: impl FnMut(usize, Message) -> Result<ControlFlow<()>>,
) -> Result<()> {
    thread::scope(|scope| {
        let (sender, messages) = mpsc::sync_channel(chunks.len());
        for (index, (chunk, session)) in chunks.iter().zip(sessions).enumerate() {
            let (out, read, (rows, key)) = (sender.clone(), &read, Default::default());
            let mut groups = Groups { index, out, rows, key, bytes: 0, count: 0 };
            thread::Builder::new().spawn_scoped(scope, move || {
                // Rows go out even before a fault, so that the next try begins behind them.
                let outcome = read(chunk, session, &mut groups).and(groups.send());
                let is_last = groups.key.is_empty() || groups.count < chunk_rows.into();
                // Nobody listens once the run has failed.
                drop(groups.out.send((index, Message::End(outcome.map(|()| is_last)))));
            })?;
        }
        drop(sender);
        for (index, message) in messages {
            if take(index, message)?.is_break() {
                break;
            }
        }
        Ok(())
    })
}
