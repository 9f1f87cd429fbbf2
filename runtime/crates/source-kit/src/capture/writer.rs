//! Writes a source's batches to a capture.

use std::fs::File;
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use cdc_core::config::TableSelector;
use cdc_core::event::Batch;
use plugin_sdk::{Event, Head, Op};

use super::{Header, Marker, VERSION};
use crate::Source;

const CANNOT_WRITE: &str = "cannot write the capture";

pub struct CaptureWriter {
    file: BufWriter<File>,
    bytes: u64,
    /// The length of the file before the transaction that is open.
    committed_bytes: u64,
    is_preload: bool,
    /// How many more snapshot rows and changes it takes.
    rows_left: u64,
    /// The transaction in which `rows_left` ran out.
    last_transaction: Option<String>,
}

impl CaptureWriter {
    /// `tables` is the source's setting.
    pub fn create(
        path: &Path,
        source: &dyn Source,
        tables: &TableSelector,
        rows: Option<u64>,
    ) -> Result<Self> {
        let file = create_file(path)?;
        let mut writer = Self {
            file: BufWriter::new(file),
            bytes: 0,
            committed_bytes: 0,
            is_preload: false,
            rows_left: rows.unwrap_or(u64::MAX),
            last_transaction: None,
        };
        let (shapes, complete) = source.tables();
        let (source, tables) = (source.identity(), tables.text.lines().map(Into::into).collect());
        let header = Header { version: VERSION, source, tables, shapes, complete };
        writer.write_marker(&Marker::Capture(header))?;
        writer.committed_bytes = writer.bytes;
        writer.file.flush().context(CANNOT_WRITE).map(|()| writer)
    }

    /// Writes the batch, or what the limit on rows leaves of it. Says whether more may follow.
    pub fn write(&mut self, batch: &Batch) -> Result<bool> {
        if self.is_preload != batch.silent {
            self.is_preload = batch.silent;
            self.write_marker(&Marker::Preload(batch.silent))?;
        }
        let is_whole = self.write_events(batch)?;
        let continues = is_whole && batch.split;
        if !continues && self.bytes > self.committed_bytes {
            self.write_marker(&Marker::Commit {})?;
            self.committed_bytes = self.bytes;
        }
        self.file.flush().context(CANNOT_WRITE)?;
        Ok(continues || self.rows_left > 0)
    }

    /// Takes back a transaction that is not complete.
    pub fn close(mut self) -> Result<()> {
        if self.bytes > self.committed_bytes {
            self.file.flush().context(CANNOT_WRITE)?;
            let (file, length) = (self.file.get_mut(), self.committed_bytes);
            let cut = file.set_len(length).and_then(|()| file.seek(SeekFrom::Start(length)));
            cut.context("the capture ends within a transaction, where a replay will stop")?;
        }
        self.write_marker(&Marker::End {})?;
        self.file.flush().context(CANNOT_WRITE)
    }

    /// Says whether all were written.
    fn write_events(&mut self, batch: &Batch) -> Result<bool> {
        for piece in batch.events.pieces() {
            for line in piece?.lines() {
                let is_counted = !batch.silent && Head::parse(line)?.op != Op::Shape;
                if is_counted && !self.count_row(line)? {
                    return Ok(false);
                }
                self.write_line(line)?;
            }
        }
        Ok(true)
    }

    /// Says whether the row is within the limit, or in the transaction that reached it.
    fn count_row(&mut self, line: &str) -> Result<bool> {
        match self.rows_left {
            0 => {
                let transaction = transaction_of(line)?;
                return Ok(transaction.is_some() && transaction == self.last_transaction);
            }
            1 => self.last_transaction = transaction_of(line)?,
            _ => {}
        }
        self.rows_left -= 1;
        Ok(true)
    }

    fn write_marker(&mut self, marker: &Marker) -> Result<()> {
        self.write_line(&serde_json::to_string(marker)?)
    }

    fn write_line(&mut self, line: &str) -> Result<()> {
        self.bytes += line.len() as u64 + 1;
        writeln!(self.file, "{line}").context(CANNOT_WRITE)
    }
}

/// None for a snapshot's row.
fn transaction_of(line: &str) -> Result<Option<String>> {
    let event = Event::parse(line)?;
    let source = event.source()?;
    let id = source.exact("txId").filter(|id| !id.is_null() && event.op != Op::Read);
    Ok(id.map(|id| id.json().to_owned()))
}

/// Creates a capture of either format. Only its owner may read it, as it holds the tables' rows.
pub fn create_file(path: &Path) -> Result<File> {
    // A mistyped command could name the very file that the source reads.
    let mut start = Vec::new();
    let has_data = path.is_file()
        && File::open(path).and_then(|file| file.take(64).read_to_end(&mut start)).is_ok()
        && !start.is_empty();
    ensure!(
        !has_data || super::has_header(&start.to_ascii_lowercase()),
        "{} is already there, and is no capture; delete it, or name another file",
        path.display()
    );
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
    file.with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use cdc_core::config::ConfigLocation;
    use cdc_core::event::{BatchEnd, Position, Spool};
    use cdc_core::spill::scratch_folder;
    use plugin_sdk::Shape;

    use super::*;
    use crate::{Batcher, SourceOptions};

    struct NoSource;

    impl Source for NoSource {
        fn identity(&self) -> String {
            "nothing".into()
        }

        fn tables(&self) -> (Vec<Shape>, bool) {
            (Vec::new(), false)
        }

        fn is_replayable(&self) -> bool {
            false
        }

        fn seek(&mut self, _: &Position) -> Result<Vec<Shape>> {
            Ok(Vec::new())
        }

        fn run(self: Box<Self>, _: &mut Batcher, _: &SourceOptions) -> Result<()> {
            Ok(())
        }
    }

    #[test]
    fn a_transaction_that_is_written_in_part_is_taken_back() {
        let folder = scratch_folder().unwrap();
        let (path, tables) =
            (folder.path().join("capture"), TableSelector::all(&ConfigLocation::of_arguments()));
        let mut writer = CaptureWriter::create(&path, &NoSource, &tables, None).unwrap();
        let (whole, part) = (r#"{"op":"t","table":"a"}"#, r#"{"op":"t","table":"b"}"#);
        for (line, split) in [(whole, false), (part, true)] {
            let mut events = Spool::new(folder.path().into());
            events.push_line(line).unwrap();
            let batch_end = BatchEnd { sequence: 1, position: Position::Null };
            let (silent, notes, outdated, worker_scope, permit) = Default::default();
            let batch = Batch {
                batch_end,
                events,
                silent,
                split,
                is_loading: false,
                notes,
                cache_writes: None,
                outdated,
                worker_scope,
                backlog_write: Default::default(),
                permit,
            };
            writer.write(&batch).unwrap();
        }
        writer.close().unwrap();
        let text = std::fs::read_to_string(path).unwrap();
        let lines: Vec<_> = text.lines().skip(1).collect();
        assert_eq!(lines, [whole, r#"{"commit":{}}"#, r#"{"end":{}}"#]);
    }
}
