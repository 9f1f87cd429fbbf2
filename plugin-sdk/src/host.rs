//! Defines the calls that the SDK makes to its host: `cdc-run` in WebAssembly, the test harness natively.

pub(crate) type Entry = (Vec<u8>, Vec<u8>);

/// The `host` interface of `wit/plugin.wit`, which states each call's contract.
pub(crate) trait Host {
    fn event_index(&self) -> Vec<u32>;
    fn emit(&self, text: &str, edits: &[u32]);
    fn get(&self, key: &[u8]) -> Option<Vec<u8>>;
    fn get_many(&self, keys: &[Vec<u8>]) -> Vec<Option<Vec<u8>>>;
    fn write(&self, packed: &[u8]);
    fn scan(&self, start: &[u8], end: Option<&[u8]>, limit: u32) -> Vec<Entry>;
    fn clear(&self, start: &[u8], end: Option<&[u8]>);
}

/// How much a [`log`] line matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// Shown only with `--verbose`.
    Debug,
    /// Worth knowing.
    Info,
    /// Probably a mistake.
    Warn,
    /// Certainly one.
    Error,
}

/// Writes a line to the log of `cdc-run`, under the transform's name.
pub fn log(level: Level, message: &str) {
    #[cfg(target_arch = "wasm32")]
    crate::guest::log(level, message);
    #[cfg(not(target_arch = "wasm32"))]
    eprintln!("{level:?}: {message}");
}
