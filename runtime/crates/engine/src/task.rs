//! A thread whose outcome the supervisor takes when it is ready.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use cdc_wasm_host::THREAD_STACK_BYTES;

/// Makes the supervisor look at its tasks again.
#[derive(Clone)]
pub struct Waker(Sender<()>);

/// Dropping it joins the thread, so its owner must first tell that to stop.
pub struct Task<T> {
    outcome: Receiver<T>,
    thread: Option<JoinHandle<()>>,
}

impl Waker {
    pub fn new() -> (Self, Receiver<()>) {
        let (sender, wakes) = mpsc::channel();
        (Self(sender), wakes)
    }

    pub fn wake(&self) {
        _ = self.0.send(());
    }
}

impl<T: Send + 'static, E: From<Error> + Send + 'static> Task<Result<T, E>> {
    /// A panic of `work` becomes its error.
    pub fn spawn(
        name: &str,
        waker: Waker,
        work: impl FnOnce() -> Result<T, E> + Send + 'static,
    ) -> Result<Self> {
        let ((sender, outcome), crashed) =
            (mpsc::channel(), anyhow!("{name} crashed, which is a bug in cdc-run"));
        let builder =
            thread::Builder::new().name(name.replace('\0', "")).stack_size(THREAD_STACK_BYTES);
        let thread = builder.spawn(move || {
            drop(sender.send(
                catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(crashed.into())),
            ));
            waker.wake();
        })?;
        Ok(Self { outcome, thread: Some(thread) })
    }
}

impl<T> Task<T> {
    /// Gives the outcome only once.
    pub fn outcome_within(&self, time: Duration) -> Option<T> {
        self.outcome.recv_timeout(time).ok()
    }

    pub fn outcome(&self) -> Option<T> {
        self.outcome.try_recv().ok()
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        drop(self.thread.take().map(JoinHandle::join));
    }
}
