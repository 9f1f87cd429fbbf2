//! Starts one instance of a plugin, calls it, and says why a call failed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Error, Result};
use plugin_sdk::index::IndexedText;
use wasmtime::{Store, Trap};

use crate::compiler::CompiledPlugin;
use crate::epoch::EpochTicker;
use crate::limits::raise_limit_hint;
use crate::log::printable;
use crate::sandbox::{CallState, Failure, Sandbox, Setup, Traits, Transform};

pub struct Instance {
    store: Store<Sandbox>,
    exports: Transform,
    /// How many events it has processed, and the time that its calls took.
    pub usage: (u64, Duration),
    /// Keeps deadlines working after the compiler is dropped.
    _ticker: Arc<EpochTicker>,
}

pub struct CallError {
    pub cause: String,
    /// The input line (from 0), where the plugin names it.
    pub line: Option<u32>,
    /// Neither the plugin nor the event is to blame.
    pub is_host_error: bool,
}

impl Instance {
    /// Starts and configures the plugin.
    pub fn start(
        plugin: &CompiledPlugin,
        sandbox: Sandbox,
        setup: &Setup,
    ) -> Result<(Self, Traits)> {
        let mut store = Store::new(&plugin.ticker.engine, sandbox);
        store.limiter(|sandbox| sandbox);
        store.set_epoch_deadline(1);
        store.epoch_deadline_callback(|store| store.data().check_deadline());
        let started = plugin.linked.instantiate(&mut store).and_then(|exports| {
            Ok(exports.call_configure(&mut store, setup)?.map(|traits| (exports, traits)))
        });
        match started {
            Ok(Ok((exports, traits))) => Ok((
                Self { store, exports, usage: Default::default(), _ticker: plugin.ticker.clone() },
                traits,
            )),
            Ok(Err(message)) => Err(Error::msg(printable(&message))),
            Err(trap) => {
                Err(Error::msg(printable(&describe_trap(store.data_mut(), &trap).message)))
            }
        }
    }

    pub fn sandbox(&self) -> &Sandbox {
        self.store.data()
    }

    pub fn sandbox_mut(&mut self) -> &mut Sandbox {
        self.store.data_mut()
    }

    /// After an error the instance must be thrown away, with its output and its state writes.
    /// `count` is that of the events, less the bookmarks. An error comes with the input's text.
    pub fn process(
        &mut self,
        input: IndexedText,
        count: u64,
    ) -> Result<(), (CallError, Arc<String>)> {
        let (sandbox, events) = (self.sandbox_mut(), Arc::new(input.text));
        sandbox.call = CallState::begin(events.clone(), input.index);
        sandbox.wasi.recent_output.clear();
        let began = Instant::now();
        let outcome = self.exports.call_process(&mut self.store, events.as_bytes());
        self.usage = (self.usage.0 + count, self.usage.1 + began.elapsed());
        let sandbox = self.sandbox_mut();
        sandbox.call.end();
        let Failure { message, line } = match outcome {
            Ok(Ok(())) if sandbox.output.bypassed.is_empty() => return Ok(()),
            Ok(Ok(())) => Failure {
                message: "it did not emit the empty lines of its input".into(),
                line: None,
            },
            Ok(Err(failure)) => failure,
            Err(trap) => describe_trap(sandbox, &trap),
        };
        Err((
            CallError { cause: printable(&message), line, is_host_error: sandbox.call.host_failed },
            events,
        ))
    }
}

/// Leaves out the backtrace, which has no names in a release build.
fn describe_trap(sandbox: &mut Sandbox, trap: &wasmtime::Error) -> Failure {
    if let Some(panic) = sandbox.call.panic.take() {
        return panic;
    }
    let (stack, printed) = (sandbox.limits.stack, &sandbox.wasi.recent_output);
    let message = match trap.downcast_ref() {
        Some(Trap::StackOverflow) => {
            format!(
                "its calls nest deeper than its {stack} of stack; {}",
                raise_limit_hint("stack")
            )
        }
        // Rust keeps a second stack at the bottom of the plugin's memory.
        Some(Trap::MemoryOutOfBounds) => {
            "it reached outside its memory, as it does when calls nest without end".into()
        }
        Some(Trap::UnreachableCodeReached) if !printed.is_empty() => {
            format!("it crashed, after printing: {printed}")
        }
        _ => trap.root_cause().to_string(),
    };
    Failure { message, line: None }
}

impl From<Error> for CallError {
    fn from(error: Error) -> Self {
        Self { cause: format!("{error:#}"), line: None, is_host_error: true }
    }
}
