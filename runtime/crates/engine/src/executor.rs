//! Runs the sinks' futures for threads that block.

use std::sync::Arc;

use anyhow::Result;
use cdc_core::RunContext;
use tokio::runtime::{Builder, Runtime};

/// Its last clone shuts the runtime down, and joins that one's thread.
#[derive(Clone)]
pub struct Executor {
    runtime: Arc<Runtime>,
    pub run: RunContext,
}

impl Executor {
    pub fn new(run: RunContext) -> Result<Self> {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        Ok(Self { runtime: Arc::new(runtime), run })
    }

    /// The same runtime, for another run.
    pub fn for_run(&self, run: RunContext) -> Self {
        Self { runtime: self.runtime.clone(), run }
    }

    /// It gives the work up at the run's shutdown.
    pub fn block_on<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.runtime.block_on(self.run.shutdown.interruptible(work))?
    }

    /// Tries for as long as the sink's errors are transient.
    pub fn retry<T>(&self, sink: &str, attempt: impl FnMut() -> Result<T>) -> Result<T> {
        cdc_sink_kit::retry_transient(&self.run, sink, attempt)
    }
}
