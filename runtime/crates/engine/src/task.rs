//! A thread whose outcome the supervisor takes when it is ready.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use cdc_wasm_host::THREAD_STACK_BYTES;

const LOW_PRIORITY_NICENESS: i32 = 10;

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

/// For work that is to yield the processor to the live run, and so must hold none of its locks.
///
/// On Linux a priority is a thread's own, and that of the threads which it starts. It cannot be
/// raised again.
pub fn with_low_priority<T: Send, E: From<Error> + Send>(
    work: impl FnOnce() -> Result<T, E> + Send,
) -> Result<T, E> {
    thread::scope(|scope| {
        let builder = thread::Builder::new().stack_size(THREAD_STACK_BYTES);
        let lowered = builder.spawn_scoped(scope, || {
            _ = rustix::process::nice(LOW_PRIORITY_NICENESS);
            work()
        });
        lowered.map_err(Error::from)?.join().unwrap_or_else(|panic| resume_unwind(panic))
    })
}
