//! Waits until a pipeline's files have changed and are whole, or until a reload is requested.
//!
//! It polls the files' metadata, which also works where the system reports no change: on a network
//! file system, behind a changed symlink, or in a re-created folder. File notifications only make
//! that prompt, and show which file is still being written.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use cdc_core::config::WatchedFiles;
use cdc_core::{Shutdown, Stopped};
use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::{Mutex, MutexGuard};
use tracing::info;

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
    is_requested: AtomicBool,
    wake: SyncSender<()>,
}

#[derive(Clone)]
pub struct ReloadTrigger(Arc<Shared>);

#[derive(PartialEq)]
pub enum Cause {
    Files,
    Request,
}

impl Watch {
    pub fn new() -> Self {
        let (wake, wakes) = mpsc::sync_channel(1);
        let shared = Arc::new(Shared { files: Mutex::default(), is_requested: false.into(), wake });
        let for_files = shared.clone();
        let watcher = notify::recommended_watcher(move |event: notify::Result<Event>| {
            event.iter().for_each(|event| for_files.notice(event));
        });
        Self { shared, wakes, watcher: watcher.ok() }
    }

    pub fn trigger(&self) -> ReloadTrigger {
        ReloadTrigger(self.shared.clone())
    }

    pub fn wait(&mut self, watched: &WatchedFiles, shutdown: &Shutdown) -> Result<Cause, Stopped> {
        let wake = self.shared.wake.clone();
        let _hook = shutdown.on_request(move || _ = wake.try_send(()));
        let (mut seen, mut has_told) = (watched.clone(), false);
        loop {
            self.follow(watched);
            let is_quiet =
                self.wakes.recv_timeout(if seen == *watched { IDLE } else { QUIET }).is_err();
            shutdown.check()?;
            if self.shared.is_requested.swap(false, Ordering::SeqCst) {
                self.shared.files().values_mut().for_each(|is_open| *is_open = false);
                return Ok(Cause::Request);
            }
            let earlier = std::mem::replace(&mut seen, watched.now());
            if !is_quiet || seen == *watched || seen != earlier {
                continue;
            }
            match self.shared.files().iter().find(|(_, is_open)| **is_open) {
                None => return Ok(Cause::Files),
                Some(_) if has_told => {}
                Some((path, _)) => info!("waiting until {} is written and closed", path.display()),
            }
            has_told = true;
        }
    }

    /// Watches the files' folders, as a file that is replaced would take its watch with it.
    pub fn follow(&mut self, watched: &WatchedFiles) {
        let paths: Vec<PathBuf> = watched.paths().filter_map(resolve).collect();
        let mut files = self.shared.files();
        *files = paths.iter().map(|path| (path.clone(), files.get(path) == Some(&true))).collect();
        drop(files);
        for folder in paths.iter().filter_map(|path| path.parent()) {
            self.watcher
                .iter_mut()
                .for_each(|watcher| drop(watcher.watch(folder, RecursiveMode::NonRecursive)));
        }
    }
}

impl ReloadTrigger {
    pub fn request(&self) {
        self.0.is_requested.store(true, Ordering::SeqCst);
        _ = self.0.wake.try_send(());
    }
}

impl Shared {
    fn files(&self) -> MutexGuard<'_, BTreeMap<PathBuf, bool>> {
        self.files.lock()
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
