//! Merges runs, the large merges on threads of their own.

use std::collections::VecDeque;
use std::io::Write;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use anyhow::{Error, Result, ensure};
use cdc_core::Stopped;
use parking_lot::Mutex;

use super::HashedKey;
use super::catalog::ListedRun;
use super::merge::merge;
use super::ranges::KeyRanges;
use super::run_writer::RunWriter;
use crate::database::{Durability, StoreFile};

/// Enough that the small merges go on beside a few long ones.
const MAX_THREADS: usize = 4;

/// Neighbouring runs of one map. No other merge takes them while this exists.
pub struct Merge {
    pub(super) map: String,
    /// Oldest first.
    pub(super) inputs: Vec<ListedRun>,
    /// No run is older, so removals have nothing left to hide.
    has_oldest: bool,
}

/// Dropping it abandons the merges under way, which a later write to their maps takes up again.
#[derive(Default)]
pub struct Merger {
    threads: Mutex<Vec<JoinHandle<()>>>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    is_stopped: AtomicBool,
    failure: Mutex<Option<Error>>,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    merges: VecDeque<Merge>,
    /// How many threads take from it. One ends when it finds none.
    threads: usize,
}

impl Merge {
    pub(super) fn new(map: &str, inputs: Vec<ListedRun>, has_oldest: bool) -> Self {
        inputs.iter().for_each(|input| input.stored.is_being_merged.store(true, Ordering::SeqCst));
        Self { map: map.into(), inputs, has_oldest }
    }

    pub(super) fn input_bytes(&self) -> u64 {
        self.inputs.iter().map(|input| input.stored.run.contents.length).sum()
    }

    pub(super) fn cleared_entries(&self) -> u64 {
        self.inputs.iter().filter(|_| !self.has_oldest).map(|input| input.cleared_entries).sum()
    }

    pub(super) fn begins_with(&self, run: &ListedRun) -> bool {
        self.inputs.first().is_some_and(|first| first.stored.id == run.stored.id)
    }

    pub(super) fn write<W: Write>(&self, out: W, is_stopped: &AtomicBool) -> Result<W> {
        let runs = || self.inputs.iter().rev().map(|input| &input.stored.run);
        let mut writer = RunWriter::new(out, runs().map(|run| run.summary.entries).sum());
        let layers = runs().map(|run| run.layer(&[], None)).collect::<Result<_>>()?;
        merge(layers, None, |(key, value)| {
            ensure!(!is_stopped.load(Ordering::Relaxed), Stopped);
            if value.is_some() || !self.has_oldest {
                writer.push(HashedKey::new(key), value)?;
            }
            Ok(ControlFlow::Continue(()))
        })?;
        let mut cleared = KeyRanges::default();
        let ranges = runs().filter(|_| !self.has_oldest).flat_map(|run| run.summary.cleared.iter());
        ranges.for_each(|(start, end)| cleared.insert(start, end));
        writer.finish(cleared)
    }

    /// Returns the merges that are due after this one.
    fn run(self, file: &StoreFile, is_stopped: &AtomicBool) -> Result<Vec<Self>> {
        ensure!(!is_stopped.load(Ordering::Relaxed), Stopped);
        let output = file.catalog.store_in_file(|out| self.write(out, is_stopped).map(drop));
        let output = output.map_err(|error| file.explain("write", error))?;
        file.write(Durability::Synced, |transaction| transaction.install(self, output))
    }
}

impl Drop for Merge {
    fn drop(&mut self) {
        self.inputs
            .iter()
            .for_each(|input| input.stored.is_being_merged.store(false, Ordering::SeqCst));
    }
}

impl Merger {
    pub fn start(&self, file: &Arc<StoreFile>, merge: Merge) -> Result<()> {
        let mut queue = self.shared.queue.lock();
        queue.merges.push_back(merge);
        if queue.threads == MAX_THREADS {
            return Ok(());
        }
        let (file, shared) = (file.clone(), self.shared.clone());
        let thread =
            thread::Builder::new().name("state merge".into()).spawn(move || shared.work(&file))?;
        queue.threads += 1;
        drop(queue);
        let mut threads = self.threads.lock();
        threads
            .extract_if(.., |thread| thread.is_finished())
            .for_each(|thread| drop(thread.join()));
        threads.push(thread);
        Ok(())
    }

    /// Reports, once, a merge that has failed. The maps are as they were before it.
    pub fn check(&self) -> Result<()> {
        self.shared.failure.lock().take().map_or(Ok(()), Err)
    }

    pub fn is_idle(&self) -> bool {
        self.threads.lock().iter().all(JoinHandle::is_finished)
    }

    /// For good.
    pub fn stop(&self) {
        self.shared.is_stopped.store(true, Ordering::Relaxed);
        self.threads.lock().drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Shared {
    fn work(&self, file: &StoreFile) {
        loop {
            let mut queue = self.queue.lock();
            let Some(merge) = queue.merges.pop_front() else {
                queue.threads -= 1;
                return;
            };
            drop(queue);
            match merge.run(file, &self.is_stopped) {
                Ok(merges) => self.queue.lock().merges.extend(merges),
                Err(error) if error.is::<Stopped>() => {}
                Err(error) => *self.failure.lock() = Some(error),
            }
        }
    }
}

impl Drop for Merger {
    fn drop(&mut self) {
        self.stop();
    }
}
