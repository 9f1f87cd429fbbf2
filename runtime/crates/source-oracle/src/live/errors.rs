//! Classifies Oracle's errors, and gives each its retry policy and remedy. No error ever moves the
//! position.

use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use cdc_core::observer::SOURCE;
use cdc_core::retry::Retry;
use cdc_core::{RESYNC, RunContext};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// About six seconds of pauses.
const TRIES: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorAction {
    Stop,
    /// Retry a few times, from a fresh list of logs or a fresh SCN.
    Retry,
    /// Retry a few times, in a new session and with a smaller window.
    Shrink,
    /// Retry for as long as it takes.
    Wait,
    /// Retry in a new session, for as long as it takes.
    Reconnect,
}

/// An error that Oracle did not report, and that a retry may get past. Its text includes the
/// remedy.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
pub struct TransientError(pub ErrorAction, pub String);

pub const LOST_LOG: &str = "Restore that archived log (after deleting files by hand, run RMAN's \
    CROSSCHECK ARCHIVELOG ALL) and keep logs for longer, or {resync}";

/// The first rule that has any of a message's codes applies. `DPI-n` counts as 100,000 + n.
const RULES: &[(&[u32], ErrorAction, &str)] = &[
    (
        &[101_047, 101_050, 101_072],
        ErrorAction::Stop,
        "Install Oracle Instant Client (Basic 19, and libaio), and put its folder in \
         LD_LIBRARY_PATH. To work with no Oracle, read a capture with --replay FILE",
    ),
    (
        &[12734, 12735, 12736, 12737],
        ErrorAction::Stop,
        "Install the Basic package of Oracle Instant Client in place of Basic Light",
    ),
    (&[3134], ErrorAction::Stop, "Install Oracle Instant Client 19; later ones do not reach 11g"),
    // Trying again would lock the account.
    (&[1017, 1005], ErrorAction::Stop, "Correct the source's `user` and `password`"),
    (
        &[28000, 28001],
        ErrorAction::Stop,
        "Unlock the account or renew its password, with ALTER USER",
    ),
    (&[1045], ErrorAction::Stop, "Grant the user CREATE SESSION"),
    (&[12162], ErrorAction::Stop, "Write the source's `connect` as host:port/service"),
    // A name that a run has once resolved will resolve again.
    (
        &[12154, 12262],
        ErrorAction::Reconnect,
        "Write the source's `connect` as host:port/service, with a host that can be looked up",
    ),
    (&[65011], ErrorAction::Stop, "Correct the source's `pdb`"),
    (
        &[65040],
        ErrorAction::Stop,
        "Before 19.10 a PDB cannot be mined from inside: connect to the root as a common user, \
         and name the PDB in `pdb`",
    ),
    (&[1300], ErrorAction::Stop, "Connect to the primary database; a standby cannot be mined"),
    (&[1325], ErrorAction::Stop, "Run ALTER DATABASE ADD SUPPLEMENTAL LOG DATA"),
    (
        &[1287, 1295, 1324],
        ErrorAction::Stop,
        "The logs are of another database or incarnation; {resync}",
    ),
    (
        &[101_067, 3156, 1013],
        ErrorAction::Shrink,
        "Raise the source's `timeout`, or make the redo logs smaller",
    ),
    (
        &[4030, 4036],
        ErrorAction::Shrink,
        "Raise PGA_AGGREGATE_LIMIT, or make the redo logs smaller",
    ),
    (&[1289, 1281, 1283, 1306, 1001], ErrorAction::Shrink, "This is a fault of cdc-run; report it"),
    (
        &[
            101_080, 101_010, 28, 1012, 1089, 1092, 2396, 3113, 3114, 3135, 12537, 12547, 12570,
            12543, 12545, 12170, 12514, 12516, 12518, 12519, 12520, 12528, 12541, 12560, 1033,
            1034, 1109, 257, 18, 20, 2391, 65024, 1090, 1035, 12505, 12521, 12526, 12527, 12535,
            12571, 25408,
        ],
        ErrorAction::Reconnect,
        "Check that the database and its listener are up, and the source's `connect`",
    ),
    (&[16331], ErrorAction::Reconnect, "Open every PDB, and keep it so with SAVE STATE"),
    (&[310, 334, 1368], ErrorAction::Retry, "Add redo log groups, or make them larger"),
    (&[1291, 1292, 1284, 1285, 308, 38500], ErrorAction::Retry, LOST_LOG),
    (&[1343, 353, 354], ErrorAction::Retry, "Restore a sound copy of that log, or {resync}"),
    (
        &[1327, 1333, 1371],
        ErrorAction::Retry,
        "Wait until the LogMiner dictionary's build has ended",
    ),
    (
        &[1555, 8180, 8181, 30052],
        ErrorAction::Retry,
        "Raise UNDO_RETENTION. A table with no primary key is read in one go, so give it a key",
    ),
    (&[1466, 8103], ErrorAction::Wait, "Run no DDL on a table while it is copied"),
    (
        &[942, 1031, 1435, 6550, 41900],
        ErrorAction::Stop,
        "`cdc-run check` prints the grants that are missing",
    ),
];
/// Internal errors of LogMiner that a new session gets past.
const TRANSIENT_BUGS: [&str; 3] = ["krvrdGetUID", "krvrdccs10", "krvrdccs30"];

fn message(error: &Error) -> String {
    error
        .downcast_ref::<oracle::Error>()
        .map(|cause| one_line(&cause.to_string()))
        .unwrap_or_default()
}

fn one_line(text: &str) -> String {
    let mut lines: Vec<&str> = text.lines().filter(|line| !line.starts_with("Help: ")).collect();
    // ODPI-C 5.4 ends the next line of these two with stray bytes of its heap.
    let wrapper = lines.iter().position(|line| names_code(line, &[101_067, 101_080]));
    lines.truncate(wrapper.map_or(usize::MAX, |last| last + 1));
    lines.join("; ")
}

/// Whether Oracle's message has one of these codes; the cause may be nested under another.
pub fn has_code(error: &Error, wanted: &[u32]) -> bool {
    names_code(&message(error), wanted)
}

fn names_code(message: &str, wanted: &[u32]) -> bool {
    wanted.iter().any(|code| match code.checked_sub(100_000) {
        Some(code) => message.contains(&format!("DPI-{code}")),
        None => message.contains(&format!("ORA-{code:05}")),
    })
}

fn rule(message: &str) -> (ErrorAction, &'static str) {
    match RULES.iter().find(|(codes, ..)| names_code(message, codes)) {
        Some((_, action, remedy)) => (*action, remedy),
        None if TRANSIENT_BUGS.iter().any(|bug| message.contains(bug)) => {
            (ErrorAction::Shrink, "Ask Oracle's support")
        }
        None => (ErrorAction::Stop, ""),
    }
}

pub fn action(error: &Error) -> ErrorAction {
    error.downcast_ref::<TransientError>().map_or_else(|| rule(&message(error)).0, |doubt| doubt.0)
}

pub fn expand_remedy(remedy: &str) -> String {
    remedy.replace("{resync}", RESYNC)
}

/// Adds the remedy to an error that ends the run.
pub fn with_remedy(error: Error) -> Error {
    match rule(&message(&error)).1 {
        "" => error,
        remedy => anyhow!("{}. {}", short_message(&error), expand_remedy(remedy)),
    }
}

/// The error and its causes on one line, without the client's prefixes.
pub fn short_message(error: &Error) -> String {
    one_line(&format!("{error:#}")).replace("OCI Error: ", "").replace("DPI Error: ", "")
}

/// Retries one piece of work as its errors call for.
pub struct OracleRetry {
    retry: Retry,
    /// Counts only the failures that cannot go on for ever.
    failures: u32,
}

impl OracleRetry {
    pub fn new(run: &RunContext) -> Self {
        Self { retry: Retry::new(run, SOURCE).with_delays(FIRST_PAUSE, LONGEST_PAUSE), failures: 0 }
    }

    /// Waits before the next try, or gives up. An outage counts as a failure unless
    /// `waits_out_outages`.
    pub fn wait(&mut self, error: Error, waits_out_outages: bool) -> Result<ErrorAction> {
        let action = action(&error);
        self.failures += u32::from(
            !(waits_out_outages && matches!(action, ErrorAction::Wait | ErrorAction::Reconnect)),
        );
        if action == ErrorAction::Stop || self.failures >= TRIES {
            return Err(with_remedy(error));
        }
        let cause = short_message(&error);
        let cause =
            if error.is::<TransientError>() { cause.split(". ").next() } else { Some(&*cause) };
        self.retry.wait(cause.unwrap_or_default())?;
        Ok(action)
    }

    pub fn succeeded(mut self) {
        self.retry.succeeded();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_decides_wherever_it_stands_in_the_message() {
        for (message, expected) in [
            (
                "ORA-00604: error at recursive SQL level 1\nORA-01555: snapshot too old",
                ErrorAction::Retry,
            ),
            ("DPI-1080: connection was closed by ORA-03113", ErrorAction::Reconnect),
            ("DPI-1067: call timeout of 5 ms exceeded with ORA-03156", ErrorAction::Shrink),
            ("ORA-00600: internal error code, arguments: [krvrdccs10]", ErrorAction::Shrink),
            ("ORA-00600: internal error code, arguments: [kdsgrp1]", ErrorAction::Stop),
            ("ORA-28000: the account is locked", ErrorAction::Stop),
            ("ORA-99999: not yet invented", ErrorAction::Stop),
        ] {
            assert_eq!(rule(message).0, expected, "{message}");
        }
    }
}
