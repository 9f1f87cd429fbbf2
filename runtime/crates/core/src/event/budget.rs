//! Bounds a queue by the bytes in it, so that a slow sink holds the source back.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};

/// Each batch costs a sink a commit, however small it is. A source that waits makes larger ones.
const MAX_BATCHES: usize = 32;

#[derive(Clone)]
pub struct MemoryBudget(Arc<Shared>);

struct Shared {
    limit: usize,
    used: Mutex<Usage>,
    released: Condvar,
}

#[derive(Default)]
struct Usage {
    bytes: usize,
    batches: usize,
    /// Permits with no bytes.
    holds: usize,
    is_awaited: bool,
}

/// Gives its bytes back when it is dropped, to each budget that they are from.
#[derive(Default)]
pub struct Permit(Vec<(MemoryBudget, usize)>);

impl MemoryBudget {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Shared { limit, used: Mutex::default(), released: Condvar::new() }))
    }

    /// Waits for room. What is larger than the whole budget waits until it is alone.
    pub fn take(&self, bytes: usize) -> Permit {
        let bytes = bytes.max(self.0.limit / MAX_BATCHES);
        let mut used = self.wait(|used| used.bytes == 0 || used.bytes + bytes <= self.0.limit);
        (used.bytes, used.batches) = (used.bytes + bytes, used.batches + 1);
        Permit(vec![(self.clone(), bytes)])
    }

    pub fn batches(&self) -> usize {
        self.lock().batches
    }

    pub fn wait_for_fewer_batches(&self, than: usize) {
        drop(self.wait(|used| used.batches < than));
    }

    /// Waits until every permit is dropped, those from [`Permit::hold`] too.
    pub fn wait_until_unused(&self) {
        self.lock().is_awaited = true;
        self.wait(|used| used.batches + used.holds == 0).is_awaited = false;
    }

    fn lock(&self) -> MutexGuard<'_, Usage> {
        self.0.used.lock()
    }

    fn wait(&self, ready: impl Fn(&Usage) -> bool) -> MutexGuard<'_, Usage> {
        let mut used = self.lock();
        self.0.released.wait_while(&mut used, |used| !ready(used));
        used
    }
}

impl Permit {
    pub fn and(mut self, mut other: Self) -> Self {
        self.0.append(&mut other.0);
        self
    }

    /// A permit that takes no room, and only keeps the budget from being unused.
    pub fn hold(&self) -> Self {
        self.0.iter().for_each(|(budget, _)| budget.lock().holds += 1);
        Self(self.0.iter().map(|(budget, _)| (budget.clone(), 0)).collect())
    }

    /// Whether someone waits for it to be dropped.
    pub fn is_awaited(&self) -> bool {
        self.0.iter().any(|(budget, _)| budget.lock().is_awaited)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        for (budget, bytes) in &self.0 {
            let mut used = budget.lock();
            used.bytes -= bytes;
            *(if *bytes == 0 { &mut used.holds } else { &mut used.batches }) -= 1;
            budget.0.released.notify_all();
        }
    }
}
