//! Stands in for `cdc-run` in the test harness. It passes events and state in the same forms.

use std::cell::RefCell;
use std::collections::BTreeMap;

use anyhow::{Context, Result};

use crate::driver::Driver;
use crate::edits::{Edit, EditReader, Layout, LineBuffer};
use crate::host::{Entry, Host};
use crate::index::{self, Line};
use crate::packed_writes;

#[derive(Default)]
pub(crate) struct MemoryHost {
    index: Vec<u32>,
    /// The text and the edits of each piece.
    emitted: RefCell<Vec<(String, Vec<u32>)>>,
    pub state: RefCell<BTreeMap<Vec<u8>, Vec<u8>>>,
}

impl MemoryHost {
    /// Takes valid events, and returns the plugin's output, both as JSON Lines.
    pub fn call(&mut self, driver: &mut dyn Driver, events: &str) -> Result<String> {
        self.index = index::complete(events, &[]);
        let (outcome, emitted) = (driver.process(events, self), self.emitted.take());
        outcome?;
        let expand = |(text, edits): &(String, Vec<u32>)| {
            expand(text, edits, index::lines(events, &self.index))
        };
        emitted.iter().map(expand).collect()
    }
}

pub(crate) fn expand<'e>(
    text: &'e str,
    edits: &'e [u32],
    input: impl Iterator<Item = Line<'e>>,
) -> Result<String> {
    let (mut reader, mut buffer) = (EditReader::new(text, edits, input), LineBuffer::default());
    let (mut lines, mut layouts) = (String::new(), Vec::new());
    while let Some(edit) = reader.next_edit()? {
        match edit {
            Edit::Lines(text) => lines.push_str(text),
            Edit::Example(line) => {
                layouts.push(Layout::of_example(line)?);
                lines.extend([line, "\n"]);
            }
            Edit::Unchanged(line) => lines.extend([line.text, "\n"]),
            Edit::Change(change) => {
                let layout = layouts.get(change.example).context("an edit has no example")?;
                lines
                    .extend([reader.write(&change, (layout, usize::MAX), &mut buffer)?.text, "\n"]);
            }
        }
    }
    Ok(lines)
}

impl Host for MemoryHost {
    fn event_index(&self) -> Vec<u32> {
        self.index.clone()
    }

    fn emit(&self, text: &str, edits: &[u32]) {
        self.emitted.borrow_mut().push((text.into(), edits.into()));
    }

    fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        self.state.borrow().get(key).cloned()
    }

    fn get_many(&self, keys: &[Vec<u8>]) -> Vec<Option<Vec<u8>>> {
        keys.iter().map(|key| self.get(key)).collect()
    }

    fn write(&self, mut packed: &[u8]) {
        let mut state = self.state.borrow_mut();
        while let Some((key, value)) = packed_writes::take(&mut packed) {
            match value {
                Some(value) => state.insert(key.into(), value.into()),
                None => state.remove(key),
            };
        }
    }

    fn scan(&self, start: &[u8], end: Option<&[u8]>, limit: u32) -> Vec<Entry> {
        let state = self.state.borrow();
        let entries = state.range(start.to_vec()..).take_while(|(key, _)| is_before(key, end));
        entries.take(limit as usize).map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    fn clear(&self, start: &[u8], end: Option<&[u8]>) {
        self.state.borrow_mut().retain(|key, _| key.as_slice() < start || !is_before(key, end));
    }
}

fn is_before(key: &[u8], end: Option<&[u8]>) -> bool {
    end.is_none_or(|end| key < end)
}
