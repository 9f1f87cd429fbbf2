//! One running plugin in its sandbox, and the calls that it may make.

use std::time::Instant;

use anyhow::{Error, Result, anyhow};
use plugin_sdk::Event;
use tracing::{debug, error, info, warn};
use wasmtime::{ResourceLimiter, Store, UpdateDeadline, format_err};

use self::cdc_run::plugin::host::{Host, Level};
use super::config::Limits;
use super::output::Output;
use crate::checkpoint::PluginState;

wasmtime::component::bindgen!({
    path: "../plugin-sdk/wit",
    world: "transform",
    imports: { default: trappable },
});

const MAX_TABLE_ELEMENTS: usize = 1 << 20;

pub struct Instance {
    store: Store<Sandbox>,
    exports: Transform,
}

pub struct Sandbox {
    /// What the plugin's log lines are headed with; `None` drops them.
    log_name: Option<String>,
    limits: Limits,
    memory_used: usize,
    /// When the call began, or last handed over output.
    since: Instant,
    emitted: u64,
    panic: Option<Failure>,
    pub output: Output,
    pub state: Option<PluginState>,
}

impl Instance {
    pub fn new(
        plugin: &TransformPre<Sandbox>,
        log_name: Option<&str>,
        limits: Limits,
        output: Output,
    ) -> Result<Self> {
        let sandbox = Sandbox {
            log_name: log_name.map(str::to_owned),
            limits,
            memory_used: 0,
            since: Instant::now(),
            emitted: 0,
            panic: None,
            output,
            state: None,
        };
        let mut store = Store::new(plugin.engine(), sandbox);
        store.limiter(|sandbox| sandbox);
        store.set_epoch_deadline(1);
        store.epoch_deadline_callback(|store| {
            let Sandbox { since, limits, .. } = store.data();
            if since.elapsed() <= limits.deadline {
                return Ok(UpdateDeadline::Continue(1));
            }
            Err(format_err!(
                "it ran past its deadline of {:?}; if it is only slow, raise limits.deadline",
                limits.deadline
            ))
        });
        let exports = plugin.instantiate(&mut store).map_err(|trap| cause(&trap))?;
        Ok(Self { store, exports })
    }

    pub fn sandbox(&self) -> &Sandbox {
        self.store.data()
    }

    pub fn sandbox_mut(&mut self) -> &mut Sandbox {
        self.store.data_mut()
    }

    pub fn configure(&mut self, setup: &Setup) -> Result<Traits> {
        self.begin_call();
        match self.exports.call_configure(&mut self.store, setup) {
            Ok(answer) => answer.map_err(Error::msg),
            Err(trap) => Err(Error::msg(self.explain(&trap).message)),
        }
    }

    /// After an error the instance must be thrown away, with its output and its state writes.
    pub fn process(&mut self, events: &str) -> Result<()> {
        self.begin_call();
        let Failure { message, line } =
            match self.exports.call_process(&mut self.store, events.as_bytes()) {
                Ok(Ok(())) => return self.sandbox().output.check_finished(),
                Ok(Err(failure)) => failure,
                Err(trap) => self.explain(&trap),
            };
        let line = line.and_then(|line| events.lines().nth(line as usize));
        Err(match line.and_then(|line| Event::parse(line).ok()) {
            Some(event) => anyhow!("{}: {message}", event.describe()),
            None => Error::msg(message),
        })
    }

    fn begin_call(&mut self) {
        let sandbox = self.sandbox_mut();
        (sandbox.since, sandbox.emitted) = (Instant::now(), 0);
    }

    fn explain(&mut self, trap: &wasmtime::Error) -> Failure {
        let panic = self.sandbox_mut().panic.take();
        panic.unwrap_or_else(|| Failure { message: cause(trap).to_string(), line: None })
    }
}

/// Leaves out the backtrace, which has no names in a release build.
fn cause(trap: &wasmtime::Error) -> Error {
    Error::msg(trap.root_cause().to_string())
}

fn trap(error: Error) -> wasmtime::Error {
    format_err!("{error:#}")
}

impl Sandbox {
    fn state(&mut self) -> wasmtime::Result<&mut PluginState> {
        self.state
            .as_mut()
            .ok_or_else(|| format_err!("it used state, but its traits say that it keeps none"))
    }
}

impl Host for Sandbox {
    fn log(&mut self, level: Level, message: String) -> wasmtime::Result<()> {
        if let Some(name) = &self.log_name {
            match level {
                Level::Debug => debug!("transform {name}: {message}"),
                Level::Info => info!("transform {name}: {message}"),
                Level::Warn => warn!("transform {name}: {message}"),
                Level::Error => error!("transform {name}: {message}"),
            }
        }
        Ok(())
    }

    fn emit(&mut self, events: Vec<u8>) -> wasmtime::Result<()> {
        self.emitted += events.len() as u64;
        if self.emitted > self.limits.output.as_u64() {
            let limit = self.limits.output;
            wasmtime::bail!(
                "one call emitted more than {limit}; if that is right, raise limits.output"
            );
        }
        self.output.accept(&events).map_err(trap)?;
        if !events.is_empty() {
            self.since = Instant::now();
        }
        Ok(())
    }

    fn panicked(&mut self, message: String, line: Option<u32>) -> wasmtime::Result<()> {
        self.panic = Some(Failure { message: message.replace('\n', " "), line });
        Ok(())
    }

    fn state_get(&mut self, keys: Vec<Vec<u8>>) -> wasmtime::Result<Vec<Option<Vec<u8>>>> {
        let state = self.state()?;
        keys.iter().map(|key| state.get(key).map_err(trap)).collect()
    }

    fn state_write(&mut self, writes: Vec<(Vec<u8>, Option<Vec<u8>>)>) -> wasmtime::Result<()> {
        self.state()?.write(writes);
        Ok(())
    }

    fn state_scan(
        &mut self,
        start: Vec<u8>,
        end: Option<Vec<u8>>,
        limit: u32,
    ) -> wasmtime::Result<Vec<(Vec<u8>, Vec<u8>)>> {
        self.state()?.scan(&start, end.as_deref(), limit as usize).map_err(trap)
    }

    fn state_clear(&mut self, start: Vec<u8>, end: Option<Vec<u8>>) -> wasmtime::Result<()> {
        self.state()?.clear(start, end);
        Ok(())
    }
}

impl ResourceLimiter for Sandbox {
    fn memory_growing(
        &mut self,
        current: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.memory_used = self.memory_used.saturating_add(desired - current);
        let limit = self.limits.memory;
        if self.memory_used as u64 > limit.as_u64() {
            wasmtime::bail!(
                "it needs more than its {limit} of memory; if that is right, raise limits.memory"
            );
        }
        Ok(true)
    }

    fn table_growing(
        &mut self,
        _: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        Ok(desired <= MAX_TABLE_ELEMENTS)
    }
}
