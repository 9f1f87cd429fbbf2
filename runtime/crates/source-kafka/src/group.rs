//! What a worker's reader and the thread of its [member](super::member) tell each other.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use cdc_core::event::{Assignment, Partition};
use cdc_kafka_client::POLL;

use crate::progress::Progress;

pub type Standings = BTreeMap<Partition, Progress>;

pub struct Term {
    pub assignment: Arc<Assignment>,
    /// Those that the worker does not go on with from the claim before.
    pub gained: Standings,
}

#[derive(Default)]
pub struct Group {
    ledger: Mutex<Ledger>,
    pub is_rebalancing: AtomicBool,
    pub is_leaving: AtomicBool,
    thread: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
pub struct Ledger {
    pub assignment: Option<Arc<Assignment>>,
    /// What the sinks have.
    pub standings: Standings,
    /// Some of that is not committed.
    pub is_ahead: bool,
    /// By sequence, the batches that the sinks may lack.
    pub pending: VecDeque<(u64, Standings)>,
}

impl Group {
    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.ledger)
    }

    pub fn is_served_by(&self, thread: JoinHandle<()>) {
        *lock(&self.thread) = Some(thread);
    }

    /// Has the standings committed once the batch is checkpointed.
    pub fn note(&self, assignment: &Assignment, sequence: u64, standings: Standings) {
        let mut ledger = self.ledger();
        if !assignment.lease.is_lost() {
            ledger.pending.push_back((sequence, standings));
        }
    }

    /// Whether all that was noted is committed.
    pub fn is_settled(&self) -> bool {
        let ledger = self.ledger();
        ledger.pending.is_empty() && !ledger.is_ahead
    }

    /// Commits what the sinks have, and lets the others take over at once.
    pub fn leave(&self, patience: Duration) {
        self.is_leaving.store(true, SeqCst);
        let (thread, began) = (lock(&self.thread).take(), Instant::now());
        while thread.as_ref().is_some_and(|own| !own.is_finished()) && began.elapsed() < patience {
            thread::sleep(POLL / 10);
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
