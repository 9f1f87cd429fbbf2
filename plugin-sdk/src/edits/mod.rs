//! Hands events to the host as edits of the input, so that what a plugin has left alone is neither
//! written nor checked again. `emit-edits` in `wit/plugin.wit` states the format.
//!
//! This is for the SDK and its host, and may change in any release.
#![allow(missing_docs)]

mod layout;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

pub use self::layout::Layout;
pub use self::reader::{Change, Edit, EditReader, LineBuffer};
pub(crate) use self::writer::EditWriter;

// The lowest byte of an edit's first word is one of these, or the letter of an op.
const LINES: u8 = 0;
const EXAMPLE: u8 = 1;
const UNCHANGED: u8 = 2;
/// Stands for a value that is the next in the text.
const NEW_VALUE: u32 = 0;
