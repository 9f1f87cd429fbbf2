//! Reads JSON Lines from a file or a pipe.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cdc_core::Shutdown;
use cdc_core::event::MAX_EVENT_BYTES;
use memchr::memchr;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags, open};

pub const MAX_LINE_BYTES: usize = MAX_EVENT_BYTES + (1 << 20);
/// How often a wait for a silent pipe checks for a shutdown.
const POLL_MILLIS: i32 = 100;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Gives the lines that are not blank.
pub struct LineReader {
    input: BufReader<File>,
    buffer: Vec<u8>,
    /// The number of the latest line, from 1.
    pub number: u64,
    /// False for a pipe, which can be read only once and may keep its reader waiting.
    pub is_file: bool,
    /// The latest line is to be given again.
    repeat: bool,
    shutdown: Shutdown,
}

impl LineReader {
    pub fn open(path: &Path, shutdown: &Shutdown) -> Result<Self> {
        // Else opening a named pipe would wait for its writer, even through a shutdown.
        let file = open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty());
        let file =
            file.map(File::from).with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(!file.metadata()?.is_dir(), "{} is a folder, not a file", path.display());
        Self::new(file, shutdown)
    }

    pub fn new(file: File, shutdown: &Shutdown) -> Result<Self> {
        let is_file = file.metadata()?.is_file();
        let input = BufReader::with_capacity(256 << 10, file);
        Ok(Self {
            input,
            buffer: Vec::new(),
            number: 0,
            is_file,
            repeat: false,
            shutdown: shutdown.clone(),
        })
    }

    /// Moves to the next line, and says whether there is one. A shutdown ends the wait for it.
    pub fn advance(&mut self) -> Result<bool> {
        while !std::mem::take(&mut self.repeat) {
            if !self.read_line()? {
                return Ok(false);
            }
            self.number += 1;
            ensure!(
                self.buffer.len() <= MAX_LINE_BYTES,
                "the line is longer than {} MiB",
                MAX_LINE_BYTES >> 20
            );
            self.repeat = !self.line().is_empty();
        }
        Ok(true)
    }

    /// Stops reading a line once it is too long.
    fn read_line(&mut self) -> Result<bool> {
        self.buffer.clear();
        // `read_until` searches a word at a time.
        while self.buffer.len() <= MAX_LINE_BYTES && self.buffer.last() != Some(&b'\n') {
            if self.input.buffer().is_empty() {
                self.shutdown.check()?;
                if !self.is_file && !self.has_input_within(POLL_MILLIS) {
                    continue;
                }
            }
            let arrived = match self.input.fill_buf() {
                Err(error)
                    if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) =>
                {
                    continue;
                }
                Ok([]) => break,
                arrived => arrived?,
            };
            let length = memchr(b'\n', arrived).map_or(arrived.len(), |end| end + 1);
            self.buffer.extend_from_slice(&arrived[..length]);
            self.input.consume(length);
        }
        Ok(!self.buffer.is_empty())
    }

    pub fn line(&self) -> &[u8] {
        self.buffer.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.buffer).trim_ascii()
    }

    pub fn step_back(&mut self) {
        self.repeat = true;
    }

    /// Whether the next line has yet to arrive.
    pub fn may_wait(&self) -> bool {
        !self.is_file && !self.repeat && !self.input.buffer().trim_ascii_start().contains(&b'\n')
    }

    /// Whether the next line has yet to arrive, and the pipe stays silent for this long.
    pub fn is_silent(&self, millis: i32) -> bool {
        self.may_wait() && !self.has_input_within(millis)
    }

    fn has_input_within(&self, millis: i32) -> bool {
        let timeout = Timespec::try_from(Duration::from_millis(millis.unsigned_abs().into())).ok();
        let mut pipe = [PollFd::new(self.input.get_ref(), PollFlags::IN)];
        poll(&mut pipe, timeout.as_ref()).is_ok_and(|ready| ready > 0)
    }
}
