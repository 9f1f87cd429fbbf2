//! Bounds a queue in bytes.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

/// Each costs a sink a commit, however small it is. A source that waits makes larger ones.
const MAX_BATCHES: usize = 32;

#[derive(Clone)]
pub struct Budget(Arc<Shared>);

struct Shared {
    limit: usize,
    used: Mutex<usize>,
    released: Condvar,
}

/// Gives its bytes back when it is dropped.
#[derive(Default)]
pub struct Permit(Option<(Budget, usize)>);

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Shared { limit, used: Mutex::new(0), released: Condvar::new() }))
    }

    /// Waits for room. What is larger than the whole budget waits until it is alone.
    pub fn take(&self, bytes: usize) -> Permit {
        let bytes = bytes.max(self.0.limit / MAX_BATCHES);
        *self.wait(|used| used == 0 || used + bytes <= self.0.limit) += bytes;
        Permit(Some((self.clone(), bytes)))
    }

    pub fn wait_until_unused(&self) {
        drop(self.wait(|used| used == 0));
    }

    fn wait(&self, ready: impl Fn(usize) -> bool) -> MutexGuard<'_, usize> {
        let used = self.0.used.lock().unwrap_or_else(PoisonError::into_inner);
        self.0
            .released
            .wait_while(used, |used| !ready(*used))
            .unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some((budget, bytes)) = &self.0 {
            *budget.wait(|_| true) -= bytes;
            budget.0.released.notify_all();
        }
    }
}
