//! Implements the host calls that a plugin may make, and enforces the limits on each.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Error};
use cdc_store::PluginState;
use plugin_sdk::edits::EditReader;
use plugin_sdk::index;
use plugin_sdk::packed_writes::{self, Write};
use wasmtime::{ResourceLimiter, Result, UpdateDeadline, ensure, format_err};

use self::cdc_run::plugin::host::Host;
pub use self::cdc_run::plugin::host::Level;
use crate::limits::{Limits, raise_limit_hint};
use crate::log::PluginLog;
use crate::output::PluginOutput;
use crate::state_overlay::StateOverlay;
use crate::wasi::Wasi;

wasmtime::component::bindgen!({
    path: "../../../plugin-sdk/wit",
    world: "transform",
    imports: { default: trappable },
});

/// Each memory reserves gigabytes of addresses, however small it is.
const MAX_MEMORIES: usize = 16;
/// So much new state restarts the deadline.
const PROGRESS_BYTES: usize = 4 << 20;
/// As many as the SDK writes in one call.
const PREFETCHED_KEYS: usize = 256;

pub struct Sandbox {
    /// `None` drops the plugin's lines.
    pub log: Option<PluginLog>,
    pub limits: Limits,
    pub output: PluginOutput,
    pub state: Option<PluginState>,
    /// What a shard has in place of the state.
    pub overlay: Option<StateOverlay>,
    pub wasi: Wasi,
    pub call: CallState,
    pub memory_used: u64,
    table_used: u64,
}

pub struct CallState {
    /// The events that the plugin was given, and their index.
    input: Arc<String>,
    index: Vec<u32>,
    /// When the call began, or last made progress. The deadline counts from here.
    last_progress: Instant,
    emitted: u64,
    /// The greatest key that a scan has given since the call began or last emitted output.
    scanned_to: Vec<u8>,
    /// The size of the batch's state writes when they last counted as progress.
    written: usize,
    pub panic: Option<Failure>,
    /// The call failed in the host, through no fault of the plugin or the event.
    pub host_failed: bool,
}

impl CallState {
    pub fn begin(input: Arc<String>, index: Vec<u32>) -> Self {
        Self {
            input,
            index,
            last_progress: Instant::now(),
            emitted: 0,
            scanned_to: Vec::new(),
            written: 0,
            panic: None,
            host_failed: false,
        }
    }

    pub fn end(&mut self) {
        (self.input, self.index) = Default::default();
    }
}

impl Sandbox {
    pub fn new(limits: Limits, log: Option<PluginLog>, output: PluginOutput) -> Self {
        let (wasi, call) = (Wasi::default(), CallState::begin(Arc::default(), Vec::new()));
        Self {
            log,
            limits,
            output,
            state: None,
            overlay: None,
            wasi,
            call,
            memory_used: 0,
            table_used: 0,
        }
    }

    pub fn check_deadline(&self) -> Result<UpdateDeadline> {
        let deadline = self.limits.deadline;
        ensure!(
            self.call.last_progress.elapsed() <= deadline,
            "it ran past its deadline of {deadline:?}; if it is only slow, raise limits.deadline"
        );
        Ok(UpdateDeadline::Continue(1))
    }

    fn state(&mut self) -> Result<&mut PluginState> {
        let state = self.state.as_mut();
        state.ok_or_else(|| format_err!("it used state, but its traits say that it keeps none"))
    }

    /// A state that cannot be read is no fault of the plugin's.
    fn read_state<T>(
        &mut self,
        read: impl FnOnce(&mut PluginState) -> anyhow::Result<T>,
    ) -> Result<T> {
        read(self.state()?).map_err(|error| {
            self.call.host_failed = true;
            trap(error)
        })
    }

    /// Applies the writes in order, and prefetches their keys in groups.
    pub fn write_state<'w>(&mut self, mut writes: impl Iterator<Item = Write<'w>>) -> Result<()> {
        let (limit, mut group) = (self.limits.state_value, Vec::with_capacity(PREFETCHED_KEYS));
        while let Some(first) = writes.next() {
            group.clear();
            group.extend([first].into_iter().chain(writes.by_ref()).take(PREFETCHED_KEYS));
            let size = |(key, value): &Write| key.len() + value.map_or(0, <[u8]>::len);
            ensure!(
                group.iter().all(|write| size(write) as u64 <= limit.as_u64()),
                "it stored a value of more than {limit}; {}",
                raise_limit_hint("state_value")
            );
            match &mut self.overlay {
                Some(overlay) => {
                    group.iter().try_for_each(|write| overlay.write(*write)).map_err(trap)?
                }
                None => self.state()?.set_all(&group),
            }
        }
        if self.overlay.is_some() { Ok(()) } else { self.check_state_writes() }
    }

    fn check_state_writes(&mut self) -> Result<()> {
        let (limit, written) = (self.limits.state_writes, self.state()?.batch_bytes());
        // A plugin that follows transactions emits nothing until one ends. The limit ends this too.
        if written >= self.call.written + PROGRESS_BYTES {
            (self.call.last_progress, self.call.written) = (Instant::now(), written);
        }
        ensure!(
            written as u64 <= limit.as_u64(),
            "it wrote more than {limit} of state for one batch; {}",
            raise_limit_hint("state_writes")
        );
        Ok(())
    }
}

fn trap(error: Error) -> wasmtime::Error {
    format_err!("{error:#}")
}

impl Host for Sandbox {
    fn log(&mut self, level: Level, message: String) -> Result<()> {
        self.log.iter().for_each(|log| log.write(level, &message));
        Ok(())
    }

    fn emit(&mut self, events: Vec<u8>) -> Result<()> {
        self.emit_edits(events, Vec::new())
    }

    fn event_index(&mut self) -> Result<Vec<u32>> {
        self.call.index = index::complete(&self.call.input, &self.call.index);
        Ok(self.call.index.clone())
    }

    fn emit_edits(&mut self, text: Vec<u8>, edits: Vec<u32>) -> Result<()> {
        let Self { output, limits: Limits { output: limit, .. }, call, .. } = self;
        let (earlier, CallState { input, index, emitted, .. }) = (call.emitted, &mut *call);
        let count = |bytes: usize| {
            *emitted += bytes as u64;
            anyhow::ensure!(
                *emitted <= limit.as_u64(),
                "one call emitted more than {limit}; {}",
                raise_limit_hint("output")
            );
            Ok(())
        };
        output.reserve(if edits.is_empty() { text.len() } else { text.len() + input.len() });
        let text = str::from_utf8(&text).context("it emitted text that is not UTF-8");
        let edits = text.map(|text| EditReader::new(text, &edits, index::lines(input, index)));
        if let Err(error) = edits.and_then(|edits| output.push_emitted(edits, count)) {
            call.host_failed = error.root_cause().is::<std::io::Error>();
            return Err(trap(error));
        }
        if call.emitted > earlier {
            (call.last_progress, call.scanned_to) = (Instant::now(), Vec::new());
        }
        Ok(())
    }

    fn panicked(&mut self, message: String, line: Option<u32>) -> Result<()> {
        self.call.panic = Some(Failure { message, line });
        Ok(())
    }

    fn state_get(&mut self, keys: Vec<Vec<u8>>) -> Result<Vec<Option<Vec<u8>>>> {
        let (limit, mut bytes) = (self.limits.memory, 0);
        if let Some(state) = &self.state {
            state.prefetch(keys.iter().take(PREFETCHED_KEYS).map(Vec::as_slice));
        }
        let get = |key: Vec<u8>| {
            let value = self.state_get_one(key)?;
            bytes += value.as_ref().map_or(0, Vec::len) as u64;
            ensure!(
                bytes <= limit.as_u64(),
                "it asked for more state at once than fits its {limit} of memory; {}",
                raise_limit_hint("memory")
            );
            Ok(value)
        };
        keys.into_iter().map(get).collect()
    }

    fn state_get_one(&mut self, key: Vec<u8>) -> Result<Option<Vec<u8>>> {
        match &mut self.overlay {
            Some(overlay) => overlay.get(&key).map_err(trap),
            None => self.read_state(|state| state.get(&key)),
        }
    }

    fn state_write(&mut self, writes: Vec<(Vec<u8>, Option<Vec<u8>>)>) -> Result<()> {
        self.write_state(writes.iter().map(|(key, value)| (&key[..], value.as_deref())))
    }

    fn state_write_packed(&mut self, writes: Vec<u8>) -> Result<()> {
        let mut rest = &writes[..];
        self.write_state(std::iter::from_fn(|| packed_writes::take(&mut rest)))?;
        ensure!(rest.is_empty(), "its packed writes to state are cut short");
        Ok(())
    }

    fn state_scan(
        &mut self,
        start: Vec<u8>,
        end: Option<Vec<u8>>,
        limit: u32,
    ) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let page = self.read_state(|state| state.scan(&start, end.as_deref(), limit as usize))?;
        // After DDL a join may read any amount of state and emit nothing, so a scan that
        // advances counts as progress. The state is finite, so that cannot go on for ever.
        if let Some((last, _)) = page.last().filter(|(last, _)| *last > self.call.scanned_to) {
            (self.call.last_progress, self.call.scanned_to) = (Instant::now(), last.clone());
        }
        Ok(page)
    }

    fn state_clear(&mut self, start: Vec<u8>, end: Option<Vec<u8>>) -> Result<()> {
        self.state()?.clear(&start, end.as_deref());
        self.check_state_writes()
    }
}

impl ResourceLimiter for Sandbox {
    fn memory_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> Result<bool> {
        self.memory_used = self.memory_used.saturating_add((desired - current) as u64);
        let limit = self.limits.memory;
        ensure!(
            self.memory_used <= limit.as_u64(),
            "it needs more than its {limit} of memory; {}",
            raise_limit_hint("memory")
        );
        Ok(true)
    }

    fn table_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> Result<bool> {
        self.table_used = self.table_used.saturating_add((desired - current) as u64);
        let limit = self.limits.table;
        ensure!(
            self.table_used <= limit,
            "it needs more than its {limit} table entries; {}",
            raise_limit_hint("table")
        );
        Ok(true)
    }

    fn memories(&self) -> usize {
        MAX_MEMORIES
    }
}
