//! Runs a transform over JSON Lines, the same way in WebAssembly and in the harness.

use std::cell::Cell;

use anyhow::{Result, anyhow};

use crate::compact::lines;
use crate::host::Host;
use crate::{Event, Output, Setup, State, Traits, Transform};

thread_local! {
    /// The input line at hand, for the message of an error or a panic.
    pub(crate) static LINE: Cell<Option<u32>> = const { Cell::new(None) };
}

/// A configured transform of any type.
pub(crate) trait Driver {
    fn process(&mut self, events: &str, host: &dyn Host) -> Result<()>;
}

struct Running<T> {
    transform: T,
    piece: String,
}

pub(crate) fn configure<T: Transform>(
    config: &str,
    files: Vec<(String, Vec<u8>)>,
    tables: &str,
    tables_complete: bool,
) -> Result<(Box<dyn Driver>, Traits)> {
    let config = serde_json::from_str(config).map_err(|error| {
        // The user wrote TOML, so a place in the JSON would mislead.
        let place = format!(" at line {} column {}", error.line(), error.column());
        anyhow!("config: {}", error.to_string().trim_end_matches(&place))
    })?;
    let tables = tables.lines().map(|line| Event::parse(line)?.shape()).collect::<Result<_>>()?;
    let transform = T::new(config, &Setup { files, tables, tables_complete })?;
    let traits = transform.traits();
    Ok((Box::new(Running { transform, piece: String::new() }), traits))
}

impl<T: Transform> Driver for Running<T> {
    fn process(&mut self, events: &str, host: &dyn Host) -> Result<()> {
        self.piece.clear();
        let mut out = Output { host, piece: &mut self.piece };
        let mut state = State::new(host);
        for (index, line) in (0..).zip(lines(events)) {
            LINE.set(Some(index));
            if line.is_empty() {
                // A bookmark: the host puts other tables' events here.
                out.piece.push('\n');
            } else {
                self.transform.event(Event::parse_checked(line)?, &mut out, &mut state)?;
            }
        }
        LINE.set(None);
        state.flush();
        out.flush();
        Ok(())
    }
}
