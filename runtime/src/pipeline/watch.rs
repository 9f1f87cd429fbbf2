//! Waits until a pipeline's files have changed and are whole, or until SIGHUP.
//!
//! Looking at the files decides, which also works where the system tells of no change: on a network
//! file system, behind a link that was turned, in a folder that was made anew. Its notices make
//! that prompt, and tell a file that is still being written.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::runtime::Handle;
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

use crate::config::Reads;

const IDLE: Duration = Duration::from_secs(1);
/// How long the files must stay as they are.
const QUIET: Duration = Duration::from_millis(100);

pub struct Watch {
    shared: Arc<Shared>,
    wakes: Receiver<()>,
    /// The system has only so many.
    watcher: Option<RecommendedWatcher>,
}

struct Shared {
    /// For each file, whether a writer has it open.
    files: Mutex<BTreeMap<PathBuf, bool>>,
    hangup: AtomicBool,
    wake: SyncSender<()>,
}

#[derive(PartialEq)]
pub enum Cause {
    Files,
    Signal,
}

impl Watch {
    pub fn start(runtime: &Handle) -> Result<Self> {
        let (wake, wakes) = mpsc::sync_channel(1);
        let shared = Arc::new(Shared { files: Mutex::default(), hangup: false.into(), wake });
        let (for_signals, for_files, _context) = (shared.clone(), shared.clone(), runtime.enter());
        let mut hangups = signal(SignalKind::hangup())?;
        runtime.spawn(async move {
            while hangups.recv().await.is_some() {
                for_signals.hangup.store(true, Ordering::SeqCst);
                _ = for_signals.wake.try_send(());
            }
        });
        let watcher = notify::recommended_watcher(move |event: notify::Result<Event>| {
            event.iter().for_each(|event| for_files.notice(event));
        });
        Ok(Self { shared, wakes, watcher: watcher.ok() })
    }

    pub fn wait(&mut self, reads: &Reads) -> Cause {
        let (mut seen, mut has_told) = (reads.clone(), false);
        loop {
            self.follow(reads);
            let is_quiet =
                self.wakes.recv_timeout(if seen == *reads { IDLE } else { QUIET }).is_err();
            if self.shared.hangup.swap(false, Ordering::SeqCst) {
                self.shared.files().values_mut().for_each(|is_open| *is_open = false);
                return Cause::Signal;
            }
            let earlier = std::mem::replace(&mut seen, reads.now());
            if !is_quiet || seen == *reads || seen != earlier {
                continue;
            }
            match self.shared.files().iter().find(|(_, is_open)| **is_open) {
                None => return Cause::Files,
                Some(_) if has_told => {}
                Some((path, _)) => info!("waiting until {} is written and closed", path.display()),
            }
            has_told = true;
        }
    }

    /// Watches the files' folders, as a file that is replaced would take its watch with it.
    pub fn follow(&mut self, reads: &Reads) {
        let paths: Vec<PathBuf> = reads.paths().filter_map(resolve).collect();
        let mut files = self.shared.files();
        *files = paths.iter().map(|path| (path.clone(), files.get(path) == Some(&true))).collect();
        drop(files);
        for folder in paths.iter().filter_map(|path| path.parent()) {
            self.watcher
                .iter_mut()
                .for_each(|own| drop(own.watch(folder, RecursiveMode::NonRecursive)));
        }
    }
}

impl Shared {
    fn files(&self) -> MutexGuard<'_, BTreeMap<PathBuf, bool>> {
        self.files.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn notice(&self, event: &Event) {
        let is_written = match event.kind {
            EventKind::Modify(ModifyKind::Data(_)) => true,
            EventKind::Access(AccessKind::Close(AccessMode::Write))
            | EventKind::Modify(ModifyKind::Name(_))
            | EventKind::Remove(_) => false,
            _ => return,
        };
        for path in &event.paths {
            if let Some(is_open) = self.files().get_mut(path) {
                *is_open = is_written;
                _ = self.wake.try_send(());
            }
        }
    }
}

/// The path as notices spell it, also where the file is not there yet.
fn resolve(path: &Path) -> Option<PathBuf> {
    let absent = || {
        Some(std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?.join(path.file_name()?))
    };
    path.canonicalize().ok().or_else(absent)
}
