//! Tests the command line: the examples, bad input, monitoring, and what is installed.

mod bad_input;
pub mod examples;
mod installed;
pub mod monitoring;
