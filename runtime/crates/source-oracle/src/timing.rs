//! Times the decoding of LogMiner's rows apart from their reading, for the benchmark.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use cdc_core::config::{ConfigLocation, TableSelector};

use crate::capture;
use crate::capture::{CaptureHeader, CaptureLine};
use crate::decoder::RedoDecoder;
use crate::delivery::ChangeConsumer;
use crate::reread::{RereadRequest, RereadResult, Rereader};
use crate::table::CapturedTable;

/// As in a live source's fetch, only a few rows are parsed ahead.
const ROWS_AT_ONCE: usize = 1000;

struct EventCallback<'l>(&'l mut dyn FnMut(&str));

/// Passes the events of a capture's TABLE lines and mined rows to `on_event`. `folder` is for
/// spilling.
pub fn time_decoding(
    capture: &str,
    folder: &Path,
    on_event: &mut dyn FnMut(&str),
) -> Result<Duration> {
    let tables = TableSelector::all(&ConfigLocation::of_arguments());
    let mut decoder = RedoDecoder::new("orders", tables, &CaptureHeader::default(), folder.into())?;
    let (mut consumer, mut time) = (EventCallback(on_event), Duration::ZERO);
    for texts in capture.lines().collect::<Vec<_>>().chunks(ROWS_AT_ONCE) {
        let lines = texts.iter().map(|text| capture::parse(text.as_bytes()));
        let (lines, began) = (lines.collect::<Result<Vec<_>>>()?, Instant::now());
        for line in lines {
            let commit = match line {
                CaptureLine::Table(table) => {
                    decoder.assembler.catalog.define(table).map(|_| None)?
                }
                CaptureLine::Mined(row) => decoder.assembler.feed(row)?,
                _ => None,
            };
            commit.map(|commit| decoder.deliver(&commit, &mut consumer)).transpose()?;
        }
        time += began.elapsed();
    }
    Ok(time)
}

impl ChangeConsumer for EventCallback<'_> {
    fn wants(&self, _: &CapturedTable) -> bool {
        true
    }

    fn was_sent(&mut self, _: &CapturedTable) -> Result<bool> {
        Ok(false)
    }

    fn send(&mut self, _: &CapturedTable, event: Option<&str>) -> Result<()> {
        event.into_iter().for_each(&mut self.0);
        Ok(())
    }
}

impl Rereader for EventCallback<'_> {
    fn can_reread(&self, _: &CapturedTable) -> bool {
        false
    }

    fn needs_whole_rows(&self, _: &CapturedTable) -> bool {
        false
    }

    fn reread(&mut self, _: &RereadRequest) -> Result<RereadResult> {
        Ok(RereadResult::Unknown)
    }
}
