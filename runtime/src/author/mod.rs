//! `cdc-run plugin`: what a plugin's author runs. None of it reaches a target or a state folder.

mod build;
mod diff;
mod new;
mod offline;
mod targets;
mod test;

use cdc_engine::Failure;
use clap::Subcommand;

pub use self::offline::Offline;

#[derive(Subcommand)]
pub enum Command {
    /// Make a crate for a plugin, with an example and its test
    New(new::Arguments),
    /// Compile a plugin's crate to NAME.wasm in its folder
    Build(build::Arguments),
    /// Run a plugin over sample events, and print or compare what it gives
    Test(test::Arguments),
    /// Show which target rows a new plugin would change; exits 1 if any
    Diff(diff::Arguments),
}

impl Command {
    pub fn run(self) -> Result<(), Failure> {
        match self {
            Self::New(arguments) => new::run(&arguments).map_err(Failure::Config),
            Self::Build(arguments) => build::run(&arguments),
            Self::Test(arguments) => test::run(&arguments),
            Self::Diff(arguments) => diff::run(&arguments),
        }
    }
}
