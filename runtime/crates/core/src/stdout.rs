//! Writes to stdout, where `print!` would panic on a closed pipe.

use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};

/// Whoever read stdout, `head` perhaps, has closed it.
#[derive(Debug, thiserror::Error)]
#[error("stdout was closed")]
pub struct StdoutClosed;

pub fn write(text: &str) -> Result<()> {
    match io::stdout().lock().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(StdoutClosed.into()),
        written => written.context("cannot write to stdout"),
    }
}
