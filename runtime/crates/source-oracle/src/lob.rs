//! Rebuilds a LOB's value, as far as a transaction's writes determine it.

use anyhow::{Context, Result, bail, ensure};
use cdc_core::event::MAX_ROW_BYTES;
use plugin_sdk::{Bytes, Value};

use crate::redo::Literal;
use crate::value::write_bytes;

/// Marks a unit that still has its old, unknown value.
const UNKNOWN: u32 = u32::MAX;

#[derive(Clone)]
pub struct Lob {
    binary: bool,
    /// Bytes or code points.
    units: Vec<u32>,
    /// False while more of the old value may follow.
    ends_here: bool,
}

impl Lob {
    /// `json` is the value before the writes, where the transaction shows it.
    pub fn new(binary: bool, json: Option<&str>) -> Result<Self> {
        let units = match json.map(Value::parse).transpose()?.filter(|value| !value.is_null()) {
            None => Vec::new(),
            Some(value) if binary => value.get::<Bytes>()?.0.into_iter().map(u32::from).collect(),
            Some(value) => value.text().chars().map(u32::from).collect(),
        };
        Ok(Self { binary, units, ends_here: json.is_some() })
    }

    pub fn write(&mut self, length: usize, offset: usize, data: &Literal) -> Result<()> {
        let units: Vec<u32> = match data {
            Literal::Bytes(bytes) if self.binary => {
                bytes.iter().take(length).map(|byte| u32::from(*byte)).collect()
            }
            Literal::Text(text) if !self.binary => {
                text.chars().take(length).map(u32::from).collect()
            }
            Literal::Bytes(bytes) => {
                str::from_utf8(bytes).unwrap_or_default().chars().map(u32::from).collect()
            }
            _ => bail!("a LOB write holds data of another type"),
        };
        ensure!(
            units.len() == length,
            "a LOB write of length {length} holds data of length {}",
            units.len()
        );
        self.span(length, offset)?.copy_from_slice(&units);
        Ok(())
    }

    pub fn erase(&mut self, length: usize, offset: usize) -> Result<()> {
        let left =
            if self.ends_here { (self.units.len() + 1).saturating_sub(offset) } else { length };
        let blank = self.blank();
        if left > 0 {
            self.span(length.min(left), offset)?.fill(blank);
        }
        Ok(())
    }

    pub fn trim(&mut self, length: usize) -> Result<()> {
        check_size(length)?;
        self.units.resize(length, UNKNOWN);
        self.ends_here = true;
        Ok(())
    }

    pub fn is_whole(&self) -> bool {
        self.ends_here && !self.units.contains(&UNKNOWN)
    }

    /// Appends the value, which must be whole.
    pub fn write_json(&self, out: &mut String) {
        if self.binary {
            write_bytes(&self.units.iter().map(|unit| *unit as u8).collect::<Vec<_>>(), out);
        } else {
            Value::write_text(
                &self.units.iter().copied().filter_map(char::from_u32).collect::<String>(),
                out,
            );
        }
    }

    fn span(&mut self, length: usize, offset: usize) -> Result<&mut [u32]> {
        let start = offset.checked_sub(1).context("a LOB offset is 0")?;
        let end = start.saturating_add(length);
        check_size(end)?;
        if end > self.units.len() {
            self.units.resize(end, if self.ends_here { self.blank() } else { UNKNOWN });
        }
        Ok(&mut self.units[start..end])
    }

    fn blank(&self) -> u32 {
        if self.binary { 0 } else { ' '.into() }
    }
}

pub fn check_size(length: usize) -> Result<()> {
    ensure!(length <= MAX_ROW_BYTES, "a LOB is larger than the 32 MiB that an event can hold");
    Ok(())
}
