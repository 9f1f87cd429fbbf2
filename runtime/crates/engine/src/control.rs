//! Lets other commands inspect, copy or take a state folder that a run may have open.
//!
//! A run answers on a socket there. Asked to pause, it stops as for SIGTERM. It is then opened
//! again, and waits for the folder's lock, which the other command holds.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc::Sender;
use std::time::Duration;
use std::{net, thread};

use anyhow::{Context, Result, bail, ensure};
use cdc_core::{RunContext, Shutdown};
use cdc_store::{Checkpoint, Store, create_folder};
use tracing::{info, warn};

use crate::transformer::Input;

const SOCKET: &str = "control.sock";
const COMMAND_LOCK: &str = "gate.lock";
/// The folder that a copy goes to.
pub const COPY_FOLDER: &str = "copy";
const POLL: Duration = Duration::from_millis(50);
/// For a request to arrive, and for the answer to one for the status.
const TIMEOUT: Duration = Duration::from_secs(5);

/// The requests, a line each. A run may be of another release than the command that asks.
const STATUS: &str = "status";
const COPY: &str = "copy";
const PAUSE: &str = "make way";
const DONE: &str = "ok";

/// Ends a run that has been asked to pause.
#[derive(Debug, thiserror::Error)]
#[error("the run has paused for another command")]
pub struct PauseRequested;

/// A state folder that no run can open until this is dropped.
pub struct ExclusiveFolder {
    /// An error if it is damaged.
    pub store: Result<Store>,
    lock: File,
}

impl ExclusiveFolder {
    /// Lends the store to `work`, and opens it again, as a failed write leaves it unusable.
    pub fn lend<T>(self, folder: &Path, work: impl FnOnce(Result<Store>) -> T) -> (Self, T) {
        let outcome = work(self.store);
        (Self { store: Store::open(folder), lock: self.lock }, outcome)
    }
}

/// Waits while another command has the folder.
pub fn open_for_run(folder: &Path, shutdown: &Shutdown) -> Result<Store> {
    let command_lock = lock_file(folder, COMMAND_LOCK)?;
    if try_lock(&command_lock)? {
        return Store::open(folder);
    }
    info!("waiting until another command is done with {}", folder.display());
    let mut tries = 100;
    loop {
        shutdown.sleep(POLL)?;
        match try_lock(&command_lock)?.then(|| Store::open(folder)) {
            // A process that ends may let go of the lock first.
            Some(Err(error)) if Store::is_in_use(&error) && tries > 0 => tries -= 1,
            Some(opened) => return opened,
            None => {}
        }
    }
}

/// Answers requests until the run's shutdown. A replay cannot pause, and has no `input`.
pub fn serve(store: &Store, input: Option<&Sender<Input>>, run: &RunContext) -> Result<()> {
    drop(fs::remove_file(store.folder().join(SOCKET)));
    let listener = match at_socket(store.folder(), UnixListener::bind) {
        Ok(listener) => listener,
        Err(error) => {
            warn!("verify and resync must wait for this run to end, as it has no socket: {error}");
            return Ok(());
        }
    };
    // Shutting a listening socket down fails its `accept`, and std offers that only on a stream.
    let socket = UnixStream::from(OwnedFd::from(listener.try_clone()?));
    let _hook = run.shutdown.on_request(move || drop(socket.shutdown(net::Shutdown::Both)));
    for mut peer in listener.incoming().take_while(|_| !run.shutdown.is_requested()).flatten() {
        let answer = answer(&peer, store, input, run);
        drop(writeln!(peer, "{}", answer.unwrap_or_else(|error| format!("{error:#}"))));
    }
    Ok(())
}

fn answer(
    peer: &UnixStream,
    store: &Store,
    input: Option<&Sender<Input>>,
    run: &RunContext,
) -> Result<String> {
    peer.set_read_timeout(Some(TIMEOUT))?;
    match &*read_line(peer)? {
        STATUS => return run.observer.status_json().context("it keeps no status"),
        COPY => copy(store)?,
        PAUSE => {
            let input = input.context("a replay cannot pause")?;
            input.send(Input::End(Err(PauseRequested.into()))).ok().context("it is ending")?;
        }
        _ => bail!("it does not know that request, and may be of an older release"),
    }
    Ok(DONE.into())
}

/// Takes the folder, and has a run that is using it pause.
pub fn take_from_run(folder: &Path) -> Result<ExclusiveFolder> {
    let command_lock = lock_file(folder, COMMAND_LOCK)?;
    command_lock.lock()?;
    let mut is_first = true;
    loop {
        match Store::open(folder) {
            Err(error) if Store::is_in_use(&error) => drop(ask(folder, PAUSE, None)),
            Err(error) if !Store::is_unreadable(&error) => return Err(error),
            store => return Ok(ExclusiveFolder { store, lock: command_lock }),
        }
        if std::mem::take(&mut is_first) {
            info!(
                "waiting until the running pipeline has delivered what it has read. If it waits for a sink that will not come back, end it with two signals"
            );
        }
        thread::sleep(POLL);
    }
}

/// A copy of the folder's store as it is now, in its folder [`COPY_FOLDER`], and whether a run has it.
pub fn copy_store(folder: &Path) -> Result<(Store, bool)> {
    let is_running = loop {
        let command_lock = lock_file(folder, COMMAND_LOCK)?;
        command_lock.lock()?;
        match Store::open(folder) {
            Err(error) if Store::is_in_use(&error) => drop(command_lock),
            store => break copy(&store?).map(|()| false)?,
        }
        match ask(folder, COPY, None) {
            Ok(answer) if answer == DONE => break true,
            Ok(answer) => ensure!(answer.is_empty(), "the running pipeline says: {answer}"),
            // It is starting or ending.
            Err(_) => thread::sleep(POLL),
        }
    };
    Ok((Store::open(&folder.join(COPY_FOLDER))?, is_running))
}

/// Who has a state folder.
pub enum FolderState {
    /// With its status as JSON.
    Running(String),
    /// A run has the folder, and does not answer yet.
    Starting,
    /// A run is suspended, or busy with another request.
    NotAnswering,
    /// By a command.
    Held,
    Stopped(Option<Box<Checkpoint>>),
}

/// Disturbs no run: one that starts meanwhile waits for the lock.
pub fn inspect(folder: &Path) -> Result<FolderState> {
    match ask(folder, STATUS, Some(TIMEOUT)) {
        Ok(json) if json.starts_with('{') => return Ok(FolderState::Running(json)),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            return Ok(FolderState::NotAnswering);
        }
        _ => {}
    }
    let command_lock = lock_file(folder, COMMAND_LOCK)?;
    // A starting run, or another inspection, has it for a moment.
    let mut pauses = 0..10;
    while !try_lock(&command_lock)? {
        let Some(_) = pauses.next() else { return Ok(FolderState::Held) };
        thread::sleep(POLL);
    }
    match Store::open_existing(folder) {
        Err(error) if Store::is_in_use(&error) => Ok(FolderState::Starting),
        store => Ok(FolderState::Stopped(
            store?.map(|store| store.checkpoint()).transpose()?.flatten().map(Box::new),
        )),
    }
}

pub fn lock_file(folder: &Path, name: &str) -> Result<File> {
    create_folder(folder)?;
    let path = folder.join(name);
    File::create(&path).with_context(|| format!("cannot write {}", path.display()))
}

/// Says whether it has the lock.
pub fn try_lock(file: &File) -> Result<bool> {
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Ok(false),
        outcome => Ok(outcome.map(|()| true)?),
    }
}

fn copy(store: &Store) -> Result<()> {
    let folder = store.folder().join(COPY_FOLDER);
    drop(fs::remove_dir_all(&folder));
    store.copy_to(&Store::open(&folder)?)
}

fn ask(folder: &Path, request: &str, timeout: Option<Duration>) -> io::Result<String> {
    let mut peer = at_socket(folder, UnixStream::connect)?;
    peer.set_read_timeout(timeout)?;
    writeln!(peer, "{request}")?;
    read_line(&peer)
}

fn read_line(peer: &UnixStream) -> io::Result<String> {
    BufReader::new(peer).lines().next().unwrap_or(Ok(String::new()))
}

/// A socket's path holds about 100 bytes, so it goes by the open folder.
fn at_socket<T>(folder: &Path, action: fn(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(folder)?;
    action(format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()).into())
}
