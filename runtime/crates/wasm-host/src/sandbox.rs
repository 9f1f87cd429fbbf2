//! Implements the host calls that a plugin may make, and enforces the limits on each.

use std::time::Instant;

use anyhow::Error;
use cdc_store::PluginState;
use wasmtime::{ResourceLimiter, Result, UpdateDeadline, ensure, format_err};

use self::cdc_run::plugin::host::Host;
pub use self::cdc_run::plugin::host::Level;
use crate::limits::{Limits, raise_limit_hint};
use crate::log::PluginLog;
use crate::output::PluginOutput;
use crate::wasi::Wasi;

wasmtime::component::bindgen!({
    path: "../../../plugin-sdk/wit",
    world: "transform",
    imports: { default: trappable },
});

/// Each memory reserves gigabytes of addresses, however small it is.
const MAX_MEMORIES: usize = 16;

pub struct Sandbox {
    /// `None` drops the plugin's lines.
    pub log: Option<PluginLog>,
    pub limits: Limits,
    pub output: PluginOutput,
    pub state: Option<PluginState>,
    pub wasi: Wasi,
    pub call: CallState,
    memory_used: u64,
    table_used: u64,
}

pub struct CallState {
    /// When the call began, or last made progress. The deadline counts from here.
    last_progress: Instant,
    emitted: u64,
    /// The greatest key that a scan has given since the call began or last emitted output.
    scanned_to: Vec<u8>,
    pub panic: Option<Failure>,
    /// The call failed in the host, through no fault of the plugin or the event.
    pub host_failed: bool,
}

impl CallState {
    pub fn begin() -> Self {
        Self {
            last_progress: Instant::now(),
            emitted: 0,
            scanned_to: Vec::new(),
            panic: None,
            host_failed: false,
        }
    }
}

impl Sandbox {
    pub fn new(limits: Limits, log: Option<PluginLog>, output: PluginOutput) -> Self {
        let (wasi, call) = (Wasi::default(), CallState::begin());
        Self { log, limits, output, state: None, wasi, call, memory_used: 0, table_used: 0 }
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

    fn check_state_writes(&mut self) -> Result<()> {
        let limit = self.limits.state_writes;
        ensure!(
            self.state()?.batch_bytes() as u64 <= limit.as_u64(),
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
        self.log.iter_mut().for_each(|log| log.write(level, &message));
        Ok(())
    }

    fn emit(&mut self, events: Vec<u8>) -> Result<()> {
        self.call.emitted += events.len() as u64;
        let limit = self.limits.output;
        ensure!(
            self.call.emitted <= limit.as_u64(),
            "one call emitted more than {limit}; {}",
            raise_limit_hint("output")
        );
        if let Err(error) = self.output.push_emitted(&events) {
            self.call.host_failed = error.root_cause().is::<std::io::Error>();
            return Err(trap(error));
        }
        if !events.is_empty() {
            (self.call.last_progress, self.call.scanned_to) = (Instant::now(), Vec::new());
        }
        Ok(())
    }

    fn panicked(&mut self, message: String, line: Option<u32>) -> Result<()> {
        self.call.panic = Some(Failure { message, line });
        Ok(())
    }

    fn state_get(&mut self, keys: Vec<Vec<u8>>) -> Result<Vec<Option<Vec<u8>>>> {
        let (limit, mut bytes) = (self.limits.memory, 0);
        let state = self.state()?;
        let get = |key: &Vec<u8>| {
            let value = state.get(key).map_err(trap)?;
            bytes += value.as_ref().map_or(0, Vec::len) as u64;
            ensure!(
                bytes <= limit.as_u64(),
                "it asked for more state at once than fits its {limit} of memory; {}",
                raise_limit_hint("memory")
            );
            Ok(value)
        };
        keys.iter().map(get).collect()
    }

    fn state_write(&mut self, writes: Vec<(Vec<u8>, Option<Vec<u8>>)>) -> Result<()> {
        let limit = self.limits.state_value;
        for (key, value) in &writes {
            ensure!(
                (key.len() + value.as_ref().map_or(0, Vec::len)) as u64 <= limit.as_u64(),
                "it stored a value of more than {limit}; {}",
                raise_limit_hint("state_value")
            );
        }
        self.state()?.write(writes);
        self.check_state_writes()
    }

    fn state_scan(
        &mut self,
        start: Vec<u8>,
        end: Option<Vec<u8>>,
        limit: u32,
    ) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let page = self.state()?.scan(&start, end.as_deref(), limit as usize).map_err(trap)?;
        // After DDL a join may read any amount of state and emit nothing, so a scan that
        // advances counts as progress. The state is finite, so that cannot go on for ever.
        if let Some((last, _)) = page.last().filter(|(last, _)| *last > self.call.scanned_to) {
            (self.call.last_progress, self.call.scanned_to) = (Instant::now(), last.clone());
        }
        Ok(page)
    }

    fn state_clear(&mut self, start: Vec<u8>, end: Option<Vec<u8>>) -> Result<()> {
        self.state()?.clear(start, end);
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
