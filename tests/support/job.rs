//! Runs the binary on a pipeline file in a temporary folder, and checks how it ends.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use tempfile::{NamedTempFile, TempDir};

use super::{Capture, POLL, is_overdue, wait_until};

const SOURCE: &str = "[source]\ntype = \"oracle\"\ntables = [\"*.*\"]\n";

pub struct Job {
    folder: TempDir,
    variables: Vec<(String, String)>,
}

pub struct Running {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Job {
    /// A pipeline with these transforms and sinks, and a source that takes every table.
    pub fn new(sections: &str) -> Self {
        Self::from_file(format!("{SOURCE}{sections}"))
    }

    pub fn from_file(pipeline: impl AsRef<[u8]>) -> Self {
        let job = Self { folder: TempDir::new().unwrap(), variables: Vec::new() };
        job.write("job.toml", pipeline);
        job
    }

    /// Sets an environment variable for every run.
    pub fn set(mut self, variable: &str, value: &str) -> Self {
        self.variables.push((variable.into(), value.into()));
        self
    }

    /// Gives the pipeline a name other than that of its file.
    pub fn set_name(&self, name: &str) {
        self.edit("[source]", &format!("name = \"{name}\"\n[source]"));
    }

    /// Makes edits apply to later changes only.
    pub fn without_backfills(self) -> Self {
        self.edit("[source]", "backfill = false\n[source]");
        self
    }

    /// The text of the pipeline file.
    pub fn pipeline(&self) -> String {
        fs::read_to_string(self.path("job.toml")).unwrap()
    }

    /// Replaces the first `old` in the pipeline file.
    pub fn edit(&self, old: &str, new: &str) {
        let pipeline = self.pipeline();
        assert!(pipeline.contains(old), "the pipeline has no {old}");
        self.write("job.toml", pipeline.replacen(old, new, 1));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// Copies the replay state. Restoring the copy simulates a crash before the later checkpoints.
    pub fn state(&self) -> Vec<u8> {
        fs::read(self.path(".cdc/job/replay/state.redb")).unwrap()
    }

    pub fn restore(&self, state: &[u8]) {
        self.write(".cdc/job/replay/state.redb", state);
    }

    pub fn run(&self, capture: &Capture) -> Outcome {
        self.start(capture).wait()
    }

    pub fn start(&self, capture: &Capture) -> Running {
        self.write("capture.jsonl", &capture.text);
        self.spawn(&["--replay", "capture.jsonl"])
    }

    /// Replays a capture as a dry run, which prints rows such as `+I T  ID=1`.
    pub fn print(&self, capture: &Capture) -> Outcome {
        self.write("capture.jsonl", &capture.text);
        self.spawn(&["--replay", "capture.jsonl", "--print=table"]).wait()
    }

    /// Starts a run that reads what [`Running::feed`] gives it.
    pub fn start_piped(&self) -> Running {
        self.spawn(&["--replay", "/dev/stdin"])
    }

    /// Runs against the live source until everything committed so far is delivered.
    pub fn once(&self) -> Outcome {
        self.spawn(&["--once"]).wait()
    }

    pub fn spawn(&self, arguments: &[&str]) -> Running {
        self.command(&[&["job.toml"], arguments].concat())
    }

    /// Runs a command such as `verify`; `arguments` follow the pipeline file.
    pub fn call(&self, command: &str, arguments: &[&str]) -> Outcome {
        self.command(&[&[command, "job.toml"], arguments].concat()).wait()
    }

    /// Runs a command such as `verify` on a capture.
    pub fn call_on(&self, command: &str, capture: &Capture) -> Outcome {
        self.write("capture.jsonl", &capture.text);
        self.call(command, &["--replay", "capture.jsonl"])
    }

    pub fn check(&self) -> Outcome {
        self.command(&["check", "job.toml"]).wait()
    }

    pub fn command(&self, arguments: &[&str]) -> Running {
        self.crash_at("", arguments)
    }

    /// Starts a process that is killed at a named crash point, such as `read:3`.
    pub fn crash_at(&self, point: &str, arguments: &[&str]) -> Running {
        Running::of(
            Command::new(env!("CARGO_BIN_EXE_cdc-run"))
                .args(arguments)
                .current_dir(self.folder.path())
                .env_clear()
                // The cache of compiled plugins is under `HOME`.
                .env("HOME", env!("CARGO_TARGET_TMPDIR"))
                .env("CDC_CRASH_AT", point)
                .envs(self.variables.iter().cloned()),
        )
    }
}

impl Running {
    pub fn of(command: &mut Command) -> Self {
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());
        Self { child: command.stdin(Stdio::piped()).spawn().unwrap(), stdout, stderr }
    }

    pub fn feed(&mut self, lines: &str) {
        let fed = self.child.stdin.as_mut().unwrap().write_all(lines.as_bytes());
        assert!(fed.is_ok(), "it has exited: {}", self.log());
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    pub fn printed(&self) -> String {
        fs::read_to_string(&self.stdout).unwrap()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn assert_is_running(&mut self) {
        assert!(self.is_running(), "it has exited: {}", self.log());
    }

    /// Waits until `done`, and fails at once if the process exits first.
    #[track_caller]
    pub fn until(&mut self, what: &str, mut done: impl FnMut(&Self) -> bool) {
        let began = Instant::now();
        wait_until(what, || {
            let exited = self.child.try_wait().unwrap().is_some();
            let is_done = done(self);
            assert!(is_done || !is_overdue(began), "gave up waiting until {what}: {}", self.log());
            assert!(is_done || !exited, "it exited before {what}: {}", self.log());
            is_done
        });
    }

    #[track_caller]
    pub fn until_printed(&mut self, text: &str) {
        self.until(&format!("it prints {text}"), |run| run.printed().contains(text));
    }

    #[track_caller]
    pub fn until_logged(&mut self, text: &str) {
        self.until(&format!("it logs {text}"), |run| run.log().contains(text));
    }

    /// Makes an edit, and waits until its backfill is done. Returns the log from the edit on.
    #[track_caller]
    pub fn until_backfilled(&mut self, edit: impl FnOnce()) -> String {
        self.until_logged_after(edit, "the backfill is done")
    }

    /// Does something, and returns the log from there up to and past `text`.
    #[track_caller]
    pub fn until_logged_after(&mut self, action: impl FnOnce(), text: &str) -> String {
        let earlier = self.log().len();
        action();
        self.until(text, |run| run.log()[earlier..].contains(text));
        self.log().split_off(earlier)
    }

    /// Sends SIGTERM, and waits for the exit.
    pub fn stop(self) -> Outcome {
        self.signal("TERM");
        self.exit()
    }

    /// Sends a signal such as `TERM`.
    pub fn signal(&self, name: &str) {
        super::signal(&self.child, name);
    }

    /// Closes the standard input, and waits for the exit.
    pub fn wait(mut self) -> Outcome {
        drop(self.child.stdin.take());
        self.exit()
    }

    pub fn exit(mut self) -> Outcome {
        let began = Instant::now();
        while self.child.try_wait().unwrap().is_none() {
            assert!(!is_overdue(began), "gave up waiting until cdc-run exits: {}", self.log());
            std::thread::sleep(POLL);
        }
        let status = self.child.wait().unwrap().code();
        let outcome = Outcome { status, stdout: self.printed(), stderr: self.log() };
        assert!(!outcome.stderr.contains("\nnote: run with `RUST_BACKTRACE"), "{}", outcome.stderr);
        outcome
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        drop(self.child.kill());
        drop(self.child.wait());
    }
}

impl Outcome {
    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        self
    }

    /// Asserts that the run failed (status 1), with all these words in its error message.
    #[track_caller]
    pub fn stops(self, words: &[&str]) -> Self {
        self.fails(1, words)
    }

    /// Asserts that the configuration was refused (status 2), with all these words in the message.
    #[track_caller]
    pub fn refuses(self, words: &[&str]) -> Self {
        self.fails(2, words)
    }

    #[track_caller]
    pub fn prints(self, rows: &[&str]) {
        assert_eq!(self.succeeds().stdout.lines().collect::<Vec<_>>(), rows);
    }

    #[track_caller]
    fn fails(self, status: i32, words: &[&str]) -> Self {
        assert_eq!(self.status, Some(status), "{}", self.stderr);
        let message = self.stderr.split_once("error: ").map_or("", |(_, message)| message);
        for word in words {
            assert!(message.contains(word), "no {word:?} in: {}", self.stderr);
        }
        self
    }
}
