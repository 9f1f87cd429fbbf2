//! Shows a run to people: on the terminal, in the log, through `status` and over HTTP.

mod http;
mod metrics;
mod observer;
mod progress;
mod status;
mod text;
mod tracker;

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::Result;
use cdc_core::Shutdown;
use cdc_core::event::Position;
use cdc_core::observer::Observer;

pub use self::http::Http;
use self::observer::StatusObserver;
pub use self::progress::Terminal;
pub use self::status::{Phase, Status};

/// Puts a source's position into words.
pub type DescribePosition = fn(&Position) -> String;

/// Shows one run. Dropping it joins its threads, and leaves the last status in the state folder.
pub struct Monitor {
    observer: Arc<StatusObserver>,
    shutdown: Shutdown,
    threads: Vec<JoinHandle<()>>,
}

impl Monitor {
    pub fn new(describe_position: DescribePosition) -> Self {
        let observer = Arc::new(StatusObserver::new(describe_position));
        Self { observer, shutdown: Shutdown::default(), threads: Vec::new() }
    }

    /// For the run to report to.
    pub fn observer(&self) -> Arc<dyn Observer> {
        self.observer.clone()
    }

    pub fn serve(&mut self, http: &Http) -> Result<()> {
        let server = http.bind(self.observer.clone(), self.shutdown.clone())?;
        self.spawn("http", server)
    }

    /// Draws a bar on the terminal if there is one, and otherwise logs a line now and then.
    pub fn report_progress(&mut self, terminal: Option<Terminal>) -> Result<()> {
        let reporter = progress::reporter(self.observer.clone(), terminal, self.shutdown.clone())?;
        self.spawn("progress", reporter)
    }

    fn spawn(&mut self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        self.threads.push(thread::Builder::new().name(name.into()).spawn(work)?);
        Ok(())
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.shutdown.request();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
        self.observer.save_status();
    }
}
