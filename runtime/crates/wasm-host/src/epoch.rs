//! Advances an engine's epoch on a thread, which makes running plugins check their deadlines.

use std::io;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use wasmtime::Engine;

const TICK: Duration = Duration::from_millis(100);

/// Dropping it stops and joins the thread. After that nothing would interrupt an endless loop, so
/// everything that can run a plugin holds the ticker of its engine.
pub struct EpochTicker {
    pub engine: Engine,
    stop: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl EpochTicker {
    pub fn start(engine: Engine) -> io::Result<Self> {
        let ((stop, stopped), ticked) = (channel(), engine.clone());
        let thread = thread::Builder::new().name("deadlines".into()).spawn(move || {
            while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                ticked.increment_epoch();
            }
        })?;
        Ok(Self { engine, stop, thread: Some(thread) })
    }
}

impl Drop for EpochTicker {
    fn drop(&mut self) {
        _ = self.stop.send(());
        _ = self.thread.take().map(JoinHandle::join);
    }
}
