//! Replays a capture as a source. The capture is always read from its first line, which rebuilds
//! the open transactions; what the position covers is not decoded or sent again.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use cdc_core::RESYNC;
use cdc_core::config::TableSelector;
use cdc_core::event::{Position, unite};
use cdc_source_kit::lines::LineReader;
use cdc_source_kit::{BadInput, Batcher, Source, SourceContext, SourceOptions};
use plugin_sdk::{Row, Shape, TableName};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::capture;
use crate::capture::{CaptureHeader, CaptureLine, Cut, SnapshotRow};
use crate::catalog::DefinitionChange;
use crate::decoder::RedoDecoder;
use crate::delivery::ChangeConsumer;
use crate::recorded_reads::RecordedReads;
use crate::reread::{RereadRequest, RereadResult, Rereader};
use crate::table::CapturedTable;

/// The stored form of a position.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct ReplayPosition {
    /// How many lines are completely processed, not counting blank ones.
    lines: u64,
    /// The hash of those lines, so that another capture is noticed.
    digest: u64,
    /// How many events of the next line, a commit, are processed, and under which `tables`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    within: Option<(usize, String)>,
    /// Those events were counted with the transaction cut into pieces, which gives another order.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    in_pieces: bool,
}

pub struct ReplaySource {
    file: String,
    reader: LineReader,
    /// The lines that were read from a pipe to learn its tables, with their numbers.
    read_ahead: VecDeque<(u64, Vec<u8>)>,
    summary: CaptureSummary,
    playback: Playback,
}

/// What the header and the TABLE lines say, read before the run.
#[derive(Default)]
struct CaptureSummary {
    header: CaptureHeader,
    /// Each table as it first is, with the columns that it gets later.
    shapes: BTreeMap<TableName, Shape>,
}

struct Playback {
    decoder: RedoDecoder,
    header: CaptureHeader,
    /// For some tables, the SCN up to which a snapshot stands for the commits.
    cuts: BTreeMap<TableName, u64>,
    /// The tables in `cuts` that have had a TABLE line since. A further row of a keyless one begins
    /// a new snapshot.
    redefined: BTreeSet<TableName>,
    /// The recorded reads for the next commit.
    reads: RecordedReads,
    progress: ReplayProgress,
}

struct ReplayProgress {
    /// The source's `tables`.
    tables: String,
    position: ReplayPosition,
    /// Where the latest batch of this run ended.
    sent: Option<ReplayPosition>,
}

/// Sends one commit's changes to the batcher, and counts them in the position.
struct ReplayConsumer<'l> {
    scn: u64,
    count: usize,
    in_pieces: bool,
    cuts: &'l BTreeMap<TableName, u64>,
    reads: &'l RecordedReads,
    progress: &'l mut ReplayProgress,
    batcher: &'l mut Batcher,
}

impl ReplaySource {
    pub fn open(
        path: &Path,
        pipeline: &str,
        mut tables: TableSelector,
        SourceContext { folder, run, .. }: SourceContext,
    ) -> Result<Self> {
        let (file, mut reader) =
            (path.display().to_string(), LineReader::open(path, &run.shutdown)?);
        let (mut summary, mut read_ahead) = (CaptureSummary::default(), VecDeque::new());
        let outcome = summary.read(&mut reader, &mut read_ahead);
        outcome.with_context(|| format!("{file}:{}", reader.number)).map_err(BadInput::wrap)?;
        if reader.is_file {
            reader = LineReader::open(path, &run.shutdown)?;
        }
        tables.bind(&summary.shapes.keys().collect::<Vec<_>>(), reader.is_file)?;
        summary.shapes.retain(|name, _| tables.takes(&name.schema, &name.table));
        let playback = Playback::new(pipeline, tables, &summary.header, folder)
            .with_context(|| file.clone())
            .map_err(BadInput)?;
        Ok(Self { file, reader, read_ahead, summary, playback })
    }

    /// Plays one line, and says whether there was one. With no batcher, its events are dropped.
    fn step(&mut self, batcher: Option<&mut Batcher>) -> Result<bool> {
        let (number, played) = match self.read_ahead.pop_front() {
            Some((number, line)) => (number, self.playback.play(&line, batcher).map(|()| true)),
            None => {
                let played = match self.reader.advance() {
                    Ok(true) => self.playback.play(self.reader.line(), batcher).map(|()| true),
                    ended => ended,
                };
                (self.reader.number, played)
            }
        };
        played.with_context(|| format!("{}:{number}", self.file))
    }

    fn play_to_end(&mut self, batcher: &mut Batcher) -> Result<()> {
        while self.step(Some(batcher))? {
            let has_output = batcher.has_events() || batcher.split;
            let idle = self.read_ahead.is_empty() && has_output && self.reader.may_wait();
            self.playback.progress.end_batch_if(idle || batcher.is_full(true), batcher)?;
        }
        self.playback
            .decoder
            .assembler
            .check_finished()
            .with_context(|| format!("{}:{}", self.file, self.reader.number))?;
        ensure!(batcher.next_boundary().is_none(), different_capture_error(&self.file));
        Ok(())
    }
}

impl Source for ReplaySource {
    fn identity(&self) -> String {
        format!(
            "a capture of {}",
            self.summary.header.db.as_deref().unwrap_or("an unnamed database")
        )
    }

    fn tables(&self) -> (Vec<Shape>, bool) {
        (self.summary.shapes.values().cloned().collect(), self.reader.is_file)
    }

    fn is_replayable(&self) -> bool {
        true
    }

    fn can_reopen(&self) -> bool {
        self.reader.is_file
    }

    fn seek(&mut self, stored: &Position) -> Result<Vec<Shape>> {
        let ReplayPosition { lines, digest, within, in_pieces } =
            ReplayPosition::deserialize(stored)?;
        while self.playback.progress.position.lines < lines && self.step(None)? {}
        ensure!(
            self.playback.progress.position
                == ReplayPosition { lines, digest, ..ReplayPosition::default() },
            different_capture_error(&self.file)
        );
        ensure!(
            within.as_ref().is_none_or(|(_, tables)| *tables == self.playback.progress.tables),
            "the last run ended within a transaction; run once more with the source's `tables` as they were"
        );
        self.playback.progress.position = ReplayPosition { lines, digest, within, in_pieces };
        Ok(self.playback.decoder.assembler.catalog.shapes())
    }

    fn run(mut self: Box<Self>, batcher: &mut Batcher, _: &SourceOptions) -> Result<()> {
        let outcome = self.play_to_end(batcher);
        // What came before a bad line is valid, and is delivered.
        let progress = &mut self.playback.progress;
        if progress.sent.as_ref() != Some(&progress.position) && batcher.next_boundary().is_none() {
            progress.end_batch_if(true, batcher)?;
        }
        outcome
    }
}

fn different_capture_error(file: &str) -> anyhow::Error {
    anyhow!(
        "{file} does not begin with the lines that this pipeline has already replayed. Give it \
         that capture, with any new lines at its end, or {RESYNC}"
    )
}

impl CaptureSummary {
    /// Reads all of a file, and of a pipe the lines before its first row, which go to `kept`.
    fn read(&mut self, reader: &mut LineReader, kept: &mut VecDeque<(u64, Vec<u8>)>) -> Result<()> {
        for count in 0.. {
            if !reader.advance()? {
                break;
            }
            let describes = matches!(capture::tag(reader.line()), Some("CAPTURE" | "TABLE"));
            // The first line shows whether this is a capture at all.
            match (describes || count == 0).then(|| capture::parse(reader.line())).transpose()? {
                Some(CaptureLine::Header(header)) if count == 0 => self.header = header,
                Some(CaptureLine::Table(definition)) => {
                    unite(&mut self.shapes, CapturedTable::new(definition)?.shape)
                }
                _ => {}
            }
            if !reader.is_file && !describes {
                reader.step_back();
                break;
            }
            kept.extend((!reader.is_file).then(|| (reader.number, reader.line().to_vec())));
        }
        Ok(())
    }
}

impl Playback {
    fn new(
        pipeline: &str,
        tables: TableSelector,
        header: &CaptureHeader,
        folder: Arc<Path>,
    ) -> Result<Self> {
        let progress = ReplayProgress {
            tables: tables.text.clone(),
            position: ReplayPosition::default(),
            sent: None,
        };
        let (cuts, redefined, reads) = Default::default();
        let decoder = RedoDecoder::new(pipeline, tables, header, folder)?;
        Ok(Self { decoder, header: header.clone(), cuts, redefined, reads, progress })
    }

    fn play(&mut self, line: &[u8], batcher: Option<&mut Batcher>) -> Result<()> {
        match capture::parse(line)? {
            CaptureLine::Header(header) => ensure!(
                header == self.header,
                "this CAPTURE line differs from the file's first line"
            ),
            CaptureLine::Table(definition) => {
                let name = definition.name();
                self.redefined.extend(self.cuts.contains_key(&name).then_some(name));
                let defined = self.decoder.assembler.catalog.define(definition)?;
                batcher.map(|batcher| self.send_shape(defined, batcher)).transpose()?;
            }
            CaptureLine::Row(row) => self.snapshot_row(&row, batcher)?,
            CaptureLine::Cut(cut) => self.cut(&cut, batcher)?,
            CaptureLine::Read(when, row) => self.reads.add(when, row),
            CaptureLine::Mined(row) => {
                let commit = self.decoder.assembler.feed(row)?;
                let reads = commit.as_ref().map(|_| std::mem::take(&mut self.reads));
                let correction = self.decoder.assembler.catalog.correction.take();
                if let Some(batcher) = batcher {
                    correction
                        .map(|shape| self.send_shape(DefinitionChange::Altered(shape), batcher))
                        .transpose()?;
                    if let Some((commit, reads)) = commit.zip(reads.as_ref()) {
                        let Self { decoder, cuts, progress, .. } = self;
                        let (scn, in_pieces) = (commit.scn, progress.counts_in_pieces(batcher)?);
                        let mut consumer = ReplayConsumer {
                            scn,
                            count: 0,
                            in_pieces,
                            cuts,
                            reads,
                            progress,
                            batcher,
                        };
                        decoder.deliver(&commit, &mut consumer)?;
                    }
                }
            }
        }
        let ReplayPosition { lines, digest, .. } = self.progress.position;
        self.progress.position = ReplayPosition {
            lines: lines + 1,
            digest: xxh3_64_with_seed(line, digest),
            ..ReplayPosition::default()
        };
        Ok(())
    }

    fn send_shape(&mut self, defined: DefinitionChange, batcher: &mut Batcher) -> Result<()> {
        batcher.split = self.progress.position.within.is_some();
        self.decoder.send_shape(defined, serde_json::to_value(&self.progress.position)?, batcher)
    }

    fn cut(&mut self, cut: &Cut, batcher: Option<&mut Batcher>) -> Result<()> {
        let RedoDecoder { assembler, writer, .. } = &mut self.decoder;
        let Some(table) = assembler.catalog.get(&cut.owner, &cut.table_name) else { return Ok(()) };
        self.cuts.insert(table.shape.name.clone(), cut.scn.unwrap_or(u64::MAX));
        self.redefined.remove(&table.shape.name);
        let emptied = batcher.filter(|_| cut.empties);
        emptied.map_or(Ok(()), |batcher| batcher.push_change(writer.snapshot_truncate(table)?))
    }

    fn snapshot_row(&mut self, row: &SnapshotRow, batcher: Option<&mut Batcher>) -> Result<()> {
        let RedoDecoder { assembler, writer, .. } = &mut self.decoder;
        let Some(table) = assembler.catalog.get(&row.owner, &row.table_name) else {
            return Ok(());
        };
        if table.key.is_empty() {
            self.cuts.insert(table.shape.name.clone(), row.scn);
        }
        let restarts = self.redefined.remove(&table.shape.name) && table.key.is_empty();
        let Some(batcher) = batcher else { return Ok(()) };
        let values = Row::parse(row.values.get()).context("VALUES must be a JSON object")?;
        if restarts {
            batcher.push_change(writer.snapshot_truncate(table)?)?;
        }
        let time = row.timestamp.as_deref().unwrap_or_default();
        let event = writer.snapshot_row(table, &values, row.scn, time);
        batcher.push_change(event.with_context(|| table.shape.name.clone())?)
    }
}

impl ReplayProgress {
    /// False if the position or a sink is within the next commit, as counted in one piece.
    fn counts_in_pieces(&self, batcher: &Batcher) -> Result<bool> {
        let next_boundary = batcher.next_boundary().map(ReplayPosition::deserialize).transpose()?;
        let mut positions = next_boundary.iter().chain([&self.position]);
        Ok(!positions
            .any(|at| at.lines == self.position.lines && at.within.is_some() && !at.in_pieces))
    }

    /// Ends the batch at the next boundary. If there is none ahead, ends it if that is `wanted`.
    fn end_batch_if(&mut self, wanted: bool, batcher: &mut Batcher) -> Result<()> {
        let ends = batcher.next_boundary().map_or(Ok(wanted), |next_boundary| {
            ReplayPosition::deserialize(next_boundary).map(|at| at == self.position)
        })?;
        if ends {
            batcher.split = self.position.within.is_some();
            batcher.end_batch(serde_json::to_value(&self.position)?)?;
            self.sent = Some(self.position.clone());
        }
        Ok(())
    }
}

impl ChangeConsumer for ReplayConsumer<'_> {
    fn wants(&self, table: &CapturedTable) -> bool {
        self.cuts.get(&table.shape.name).is_none_or(|cut| self.scn > *cut)
    }

    fn accepts_pieces(&self) -> bool {
        self.in_pieces
    }

    fn was_sent(&mut self, _: &CapturedTable) -> Result<bool> {
        let already_sent = self.progress.position.within.as_ref().map_or(0, |(events, _)| *events);
        self.count += 1;
        if self.count > already_sent && already_sent > 0 {
            self.progress.end_batch_if(self.batcher.is_full(false), self.batcher)?;
        }
        Ok(self.count <= already_sent)
    }

    fn send(&mut self, _: &CapturedTable, event: Option<&str>) -> Result<()> {
        event.map(|event| self.batcher.push_change(event)).transpose()?;
        self.progress.position.in_pieces = self.in_pieces;
        match &mut self.progress.position.within {
            Some((events, _)) => *events = self.count,
            none => *none = Some((self.count, self.progress.tables.clone())),
        }
        Ok(())
    }
}

impl Rereader for ReplayConsumer<'_> {
    fn can_reread(&self, table: &CapturedTable) -> bool {
        self.reads.has(&table.shape.name)
    }

    fn needs_whole_rows(&self, _: &CapturedTable) -> bool {
        true
    }

    fn reread(&mut self, request: &RereadRequest) -> Result<RereadResult> {
        self.reads.get(request)
    }
}
