//! What a worker's reader and the thread of its [member](super::member) tell each other.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use cdc_core::Shutdown;
use cdc_core::event::{Assignment, Partition};
use cdc_kafka_client::POLL;
use parking_lot::{Mutex, MutexGuard};

use crate::progress::Progress;

pub type Standings = BTreeMap<Partition, Progress>;

pub struct Term {
    pub assignment: Arc<Assignment>,
    /// Those that the worker does not go on with from the claim before.
    pub gained: Standings,
}

pub struct Group {
    ledger: Mutex<Ledger>,
    pub is_rebalancing: AtomicBool,
    is_leaving: AtomicBool,
    shutdown: Shutdown,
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
    pub fn new(shutdown: Shutdown) -> Self {
        let (ledger, is_rebalancing, is_leaving, thread) = Default::default();
        Self { ledger, is_rebalancing, is_leaving, shutdown, thread }
    }

    pub fn is_leaving(&self) -> bool {
        self.is_leaving.load(SeqCst) || self.shutdown.is_requested()
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock()
    }

    pub fn is_served_by(&self, thread: JoinHandle<()>) {
        *self.thread.lock() = Some(thread);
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

    /// Commits what the sinks have, and lets the other workers take over at once. The process may
    /// exit next, so this waits for the member's thread, but no longer than `timeout`.
    pub fn leave(&self, timeout: Duration) {
        // Held throughout, so that `join_if_leaving` cannot take the thread and cut this wait short.
        let (mut member, began) = (self.thread.lock(), Instant::now());
        self.is_leaving.store(true, SeqCst);
        while member.is_some() && began.elapsed() < timeout {
            match member.take_if(|member| member.is_finished()) {
                Some(finished) => drop(finished.join()),
                None => thread::sleep(POLL / 10),
            }
        }
    }

    /// Joins a member's thread that `leave` has not. Before that call the member must run on, as it
    /// has yet to commit the last batches.
    pub fn join_if_leaving(&self) {
        if self.is_leaving() {
            let member = self.thread.lock().take();
            drop(member.map(JoinHandle::join));
        }
    }
}
