//! Collects the results of the checks before a run: passes, warnings and faults with their fixes.

use std::fmt;

use anyhow::{Error, Result, ensure};
use tracing::warn;

use crate::message;

/// Of the warnings that [`Findings::enforce`] logs.
pub const LOG_TARGET: &str = module_path!();

#[derive(Default)]
pub struct Findings {
    all: Vec<Finding>,
    /// Whether anyone will read what has passed. If not, a check need not work out figures.
    pub is_shown: bool,
}

pub struct Finding {
    severity: Severity,
    text: String,
    /// Statements, ready to be pasted.
    fix: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Severity {
    Passed,
    Warning,
    Fault,
}

impl Findings {
    pub fn passed(&mut self, text: impl Into<String>) {
        self.add(Severity::Passed, text.into(), "");
    }

    pub fn warning(&mut self, text: impl Into<String>, fix: &str) {
        self.add(Severity::Warning, text.into(), fix);
    }

    pub fn fault(&mut self, text: impl Into<String>, fix: &str) {
        self.add(Severity::Fault, text.into(), fix);
    }

    pub fn append(&mut self, mut later: Self) {
        self.all.append(&mut later.all);
    }

    /// Puts `subject` before all that `check` finds.
    pub fn about<T>(&mut self, subject: &str, check: impl FnOnce(&mut Self) -> T) -> T {
        let mut own = Self { all: Vec::new(), is_shown: self.is_shown };
        let outcome = check(&mut own);
        own.all.iter_mut().for_each(|finding| finding.text.insert_str(0, &format!("{subject}: ")));
        self.append(own);
        outcome
    }

    /// Turns an error into a fault.
    pub fn fault_if_error<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error: Error| self.fault(message::describe(&error), "")).ok()
    }

    pub fn faults(&self) -> impl Iterator<Item = &Finding> {
        self.all.iter().filter(|finding| finding.severity == Severity::Fault)
    }

    /// Logs the warnings, and makes one error of the faults.
    pub fn enforce(&mut self) -> Result<()> {
        for warning in self.all.iter().filter(|finding| finding.severity == Severity::Warning) {
            warn!("{warning}");
        }
        let faults: Vec<String> = self.faults().map(Finding::to_string).collect();
        self.all.clear();
        ensure!(faults.is_empty(), "{}", faults.join("\n"));
        Ok(())
    }

    fn add(&mut self, severity: Severity, text: String, fix: &str) {
        self.all.push(Finding { severity, text, fix: fix.into() });
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)?;
        self.fix.lines().try_for_each(|line| write!(f, "\n           {line}"))
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for finding in &self.all {
            let severity = match finding.severity {
                Severity::Passed => "ok",
                Severity::Warning => "warning",
                Severity::Fault => "FAULT",
            };
            writeln!(f, "{severity:<9}{finding}")?;
        }
        Ok(())
    }
}
