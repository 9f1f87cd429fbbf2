//! How other commands get at a state folder while a run may have it.
//!
//! A run answers on a socket there. Asked to make way, it stops as for SIGTERM, and starts anew in
//! the same process, where it waits at the folder's gate.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::Sender;
use std::time::Duration;
use std::{env, fmt, thread};

use anyhow::{Context, Error, Result, anyhow, ensure};
use tracing::{info, warn};

use super::transformer::Input;
use crate::checkpoint::{Checkpoint, Store, create_folder};
use crate::monitor;

const SOCKET: &str = "control.sock";
const GATE: &str = "gate.lock";
/// The folder that a copy goes to.
pub const COPY: &str = "copy";
/// Set for a run that the holder of the gate has started.
const PASSES_GATE: &str = "CDC_PASSES_GATE";
const POLL: Duration = Duration::from_millis(50);
/// For the status.
const PATIENCE: Duration = Duration::from_secs(5);

/// The outcome of a run that has made way.
#[derive(Debug)]
pub struct MadeWay;

impl fmt::Display for MadeWay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the run has made way for another command")
    }
}

impl std::error::Error for MadeWay {}

/// A state folder that no run can have until this is dropped.
pub struct Held {
    /// An error if it is damaged.
    pub store: Result<Store>,
    _gate: File,
}

impl Held {
    /// Lets a process of its own deliver all that is committed, since a run that fails leaves
    /// threads that go on writing. Gives that one's outcome.
    pub fn deliver(
        self,
        pipeline: &Path,
        replay: Option<&Path>,
        folder: &Path,
    ) -> Result<(Self, Result<()>)> {
        let Self { store, _gate } = self;
        let has_run = store
            .and_then(|own| own.checkpoint())
            .is_ok_and(|own| own.is_some_and(|own| own.mark.is_some()));
        let mut outcome = Err(anyhow!("it has no checkpoint"));
        if has_run {
            info!("delivering the changes since the checkpoint");
            let mut run = Command::new("/proc/self/exe");
            run.arg("--once")
                .args(replay.into_iter().flat_map(|own| ["--replay".as_ref(), own]))
                .arg("--")
                .arg(pipeline);
            let output = run
                .env(PASSES_GATE, "1")
                .env_remove("CDC_CRASH_AT")
                .stdout(Stdio::inherit())
                .output()?;
            let log = String::from_utf8_lossy(&output.stderr);
            let cause = log.rsplit_once("error: ").map_or("it was killed", |(_, own)| own.trim());
            outcome = if output.status.success() { Ok(()) } else { Err(anyhow!("{cause}")) };
        }
        Ok((Self { store: Store::open(folder), _gate }, outcome))
    }
}

/// Opens the store for a run.
pub fn enter(folder: &Path) -> Result<Store> {
    let gate = lock_file(folder, GATE)?;
    if try_lock(&gate)? || env::var_os(PASSES_GATE).is_some() {
        return Store::open(folder);
    }
    info!("waiting until another command is done with {}", folder.display());
    let mut tries = 100;
    loop {
        thread::sleep(POLL);
        match try_lock(&gate)?.then(|| Store::open(folder)) {
            // A process that ends may let go of the gate first.
            Some(Err(error)) if Store::is_in_use(&error) && tries > 0 => tries -= 1,
            Some(opened) => return opened,
            None => {}
        }
    }
}

/// Answers requests for as long as the process lives. A replay cannot start anew, and has no `input`.
pub fn serve(store: &Store, input: Option<&Sender<Input>>) -> Result<()> {
    drop(fs::remove_file(store.folder().join(SOCKET)));
    let listener = match at_socket(store.folder(), UnixListener::bind) {
        Ok(listener) => listener,
        Err(error) => {
            warn!("verify and resync must wait for this run to end, as it has no socket: {error}");
            return Ok(());
        }
    };
    for mut peer in listener.incoming().flatten() {
        let done = |()| "ok".to_owned();
        let answer = match (read_line(&peer).as_deref(), input) {
            (Ok("status"), _) => serde_json::to_string(&monitor::status()).map_err(Error::from),
            (Ok("copy"), _) => copy(store).map(done),
            (Ok("make way"), Some(input)) => {
                input.send(Input::End(Err(MadeWay.into()))).ok().context("it is ending").map(done)
            }
            _ => Ok(done(())),
        };
        drop(writeln!(peer, "{}", answer.unwrap_or_else(|error| format!("{error:#}"))));
    }
    Ok(())
}

/// Returns only on a fault.
#[expect(unsafe_code, reason = "std cannot mark the descriptors of Oracle's client")]
pub fn start_anew() -> Error {
    drop(io::stdout().flush());
    for entry in fs::read_dir("/proc/self/fd").into_iter().flatten().flatten() {
        if let Ok(descriptor @ 3..) = entry.file_name().to_string_lossy().parse() {
            // SAFETY: this sets a flag, and touches no memory.
            unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    let mut arguments = env::args_os();
    // The same program, even if its file has been replaced.
    let error = Command::new("/proc/self/exe")
        .arg0(arguments.next().unwrap_or_default())
        .args(arguments)
        .exec();
    Error::from(error).context("cannot start anew; run it again")
}

/// Takes the folder, and has a run that is using it make way.
pub fn hold(folder: &Path) -> Result<Held> {
    let gate = lock_file(folder, GATE)?;
    gate.lock()?;
    let mut is_first = true;
    loop {
        match Store::open(folder) {
            Err(error) if Store::is_in_use(&error) => drop(ask(folder, "make way", None)),
            Err(error) if !Store::is_damaged(&error) => return Err(error),
            store => return Ok(Held { store, _gate: gate }),
        }
        if std::mem::take(&mut is_first) {
            info!(
                "waiting until the running pipeline has delivered what it has read. If it waits for a sink that will not come back, end it with two signals"
            );
        }
        thread::sleep(POLL);
    }
}

/// A copy of the folder's store as it is now, in its folder [`COPY`], and whether a run has it.
pub fn fork(folder: &Path) -> Result<(Store, bool)> {
    let is_running = loop {
        let gate = lock_file(folder, GATE)?;
        gate.lock()?;
        match Store::open(folder) {
            Err(error) if Store::is_in_use(&error) => drop(gate),
            store => break copy(&store?).map(|()| false)?,
        }
        match ask(folder, "copy", None) {
            Ok(answer) if answer == "ok" => break true,
            Ok(answer) => ensure!(answer.is_empty(), "the running pipeline says: {answer}"),
            // It is starting or ending.
            Err(_) => thread::sleep(POLL),
        }
    };
    Ok((Store::open(&folder.join(COPY))?, is_running))
}

pub enum Look {
    /// With its status as JSON.
    Running(String),
    /// A run has the folder, and does not answer yet.
    Starting,
    /// A run is suspended, or busy with another request.
    Silent,
    /// By a command.
    Held,
    Stopped(Option<Box<Checkpoint>>),
}

/// Disturbs no run: one that starts meanwhile waits at the gate.
pub fn look(folder: &Path) -> Result<Look> {
    match ask(folder, "status", Some(PATIENCE)) {
        Ok(json) if json.starts_with('{') => return Ok(Look::Running(json)),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(Look::Silent),
        _ => {}
    }
    let gate = lock_file(folder, GATE)?;
    // A starting run, or another look, has it for a moment.
    let mut pauses = 0..10;
    while !try_lock(&gate)? {
        let Some(_) = pauses.next() else { return Ok(Look::Held) };
        thread::sleep(POLL);
    }
    match Store::open_existing(folder) {
        Err(error) if Store::is_in_use(&error) => Ok(Look::Starting),
        store => Ok(Look::Stopped(
            store?.map(|own| own.checkpoint()).transpose()?.flatten().map(Box::new),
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
    let folder = store.folder().join(COPY);
    drop(fs::remove_dir_all(&folder));
    store.copy_to(&Store::open(&folder)?)
}

fn ask(folder: &Path, request: &str, patience: Option<Duration>) -> io::Result<String> {
    let mut peer = at_socket(folder, UnixStream::connect)?;
    peer.set_read_timeout(patience)?;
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
