//! Tells a run's threads to return, so that they can be joined.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio_util::sync::CancellationToken;

/// Whatever can wait for long must wait through this, or look at it between short waits.
#[derive(Clone, Default)]
pub struct Shutdown(Arc<Shared>);

#[derive(Default)]
struct Shared {
    token: CancellationToken,
    hooks: Mutex<Hooks>,
    requested: Condvar,
    /// Passes a parent's request on.
    _parent: Option<ShutdownHook>,
}

#[derive(Default)]
struct Hooks {
    by_id: BTreeMap<u64, Box<dyn FnOnce() + Send>>,
    next_id: u64,
}

/// Removes its hook when it is dropped.
#[must_use]
pub struct ShutdownHook {
    shutdown: Shutdown,
    id: u64,
}

/// The error of work that was cut short by a shutdown. It must never be retried.
#[derive(Debug, thiserror::Error)]
#[error("the run has ended")]
pub struct Stopped;

impl Shutdown {
    /// One that is requested with this one, and can also be requested alone.
    pub fn child(&self) -> Self {
        let child = Self(Arc::new_cyclic(|child: &Weak<Shared>| {
            let child = child.clone();
            let pass_on =
                move || child.upgrade().into_iter().for_each(|child| Self(child).request());
            Shared { _parent: Some(self.on_request(pass_on)), ..Shared::default() }
        }));
        // The hook may have run before the child existed.
        if self.is_requested() {
            child.request();
        }
        child
    }

    pub fn request(&self) {
        self.0.token.cancel();
        let hooks = std::mem::take(&mut self.0.hooks.lock().by_id);
        self.0.requested.notify_all();
        hooks.into_values().for_each(|hook| hook());
    }

    pub fn is_requested(&self) -> bool {
        self.0.token.is_cancelled()
    }

    pub fn check(&self) -> Result<(), Stopped> {
        if self.is_requested() { Err(Stopped) } else { Ok(()) }
    }

    pub fn sleep(&self, duration: Duration) -> Result<(), Stopped> {
        self.0.requested.wait_while_for(
            &mut self.0.hooks.lock(),
            |_| !self.is_requested(),
            duration,
        );
        self.check()
    }

    /// Drops the future at a shutdown, which leaves its server as a crash would.
    pub async fn interruptible<T>(&self, work: impl Future<Output = T>) -> Result<T, Stopped> {
        self.0.token.run_until_cancelled(work).await.ok_or(Stopped)
    }

    /// Runs `hook` on the thread that requests the shutdown, or at once if that has happened. It
    /// is for breaking a blocking call, and must not block itself.
    pub fn on_request(&self, hook: impl FnOnce() + Send + 'static) -> ShutdownHook {
        let mut hooks = self.0.hooks.lock();
        hooks.next_id += 1;
        let id = hooks.next_id;
        if self.is_requested() {
            drop(hooks);
            hook();
        } else {
            hooks.by_id.insert(id, Box::new(hook));
        }
        ShutdownHook { shutdown: self.clone(), id }
    }
}

impl Drop for ShutdownHook {
    fn drop(&mut self) {
        let hook = self.shutdown.0.hooks.lock().by_id.remove(&self.id);
        // Outside the lock, as what it owns may hold another hook.
        drop(hook);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use super::*;

    #[test]
    fn a_request_ends_sleeps_and_runs_the_hooks_that_are_still_held() {
        let (shutdown, (sender, called)) = (Shutdown::default(), mpsc::channel());
        let hook = |name: &'static str| {
            let sender = sender.clone();
            shutdown.on_request(move || sender.send(name).unwrap())
        };
        let _held = hook("held");
        drop(hook("dropped"));
        assert!(shutdown.sleep(Duration::from_millis(1)).is_ok());
        thread::scope(|scope| {
            let sleeper = scope.spawn(|| shutdown.sleep(Duration::from_secs(3600)));
            shutdown.request();
            assert!(sleeper.join().unwrap().is_err());
        });
        let _late = hook("late");
        assert_eq!(called.try_iter().collect::<Vec<_>>(), ["held", "late"]);
    }
}
