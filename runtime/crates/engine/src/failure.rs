//! Whose fault an error is, which decides the exit status.

use anyhow::Error;
use cdc_source_kit::BadInput;

#[derive(Debug)]
pub enum Failure {
    /// The pipeline file or the command line is wrong.
    Config(Error),
    Run(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Run(error)
    }
}

impl Failure {
    /// For an error from opening a source.
    pub fn of_opening(error: Error) -> Self {
        if error.is::<BadInput>() { Self::Run(error) } else { Self::Config(error) }
    }

    pub fn into_error(self) -> Error {
        let (Self::Config(error) | Self::Run(error)) = self;
        error
    }
}
