//! Tests the command line: the examples, bad input, monitoring, and what is installed.

mod bad_input;
mod captures;
mod examples;
mod installed;
mod monitoring;
