//! A capture as a source. It is always read from its first line, which rebuilds the open
//! transactions; what the position covers is not decoded or sent again.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use jiff::fmt::temporal::DateTimeParser;
use plugin_sdk::{Row, Shape, TableName};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::capture::{self, Header, Line, Reader, SnapshotRow};
use super::catalog::{Catalog, Defined};
use super::changes::{self, stop};
use super::decoder::{Committed, Decoder};
use super::events::EventWriter;
use super::raw::Storage;
use super::reorder::reorder;
use super::table::Table;
use crate::START_OVER;
use crate::config::Selector;
use crate::event::Position;
use crate::source::{BadInput, Outlet, Source};

/// The stored form of a position.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Place {
    /// How many lines have gone by whole, not counting blank ones.
    lines: u64,
    /// Of those lines, so that another capture is noticed.
    digest: u64,
    /// How many events of the next line, a commit, have gone by, and under which `tables`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    within: Option<(usize, String)>,
}

pub struct Replay {
    file: String,
    reader: Reader,
    /// The lines that were read from a pipe to learn its tables, with their numbers.
    read_ahead: VecDeque<(u64, Vec<u8>)>,
    survey: Survey,
    player: Player,
}

/// What the header and the TABLE lines say, read before the run.
#[derive(Default)]
struct Survey {
    header: Header,
    /// Each table as it first is, with the columns that it gets later.
    shapes: BTreeMap<TableName, Shape>,
}

struct Player {
    tables: Selector,
    decoder: Decoder,
    writer: EventWriter,
    storage: Storage,
    header: Header,
    /// The SCN of each keyless table's snapshot, which holds all that was committed by then.
    snapshots: BTreeMap<TableName, u64>,
    /// Those of them that have had a TABLE line since, so that a further row begins a new snapshot.
    redefined: BTreeSet<TableName>,
    place: Place,
    /// Where the latest batch of this run ended.
    sent: Option<Place>,
}

impl Replay {
    pub fn open(path: &Path, pipeline: &str, mut tables: Selector) -> Result<Self> {
        let (file, mut reader) = (path.display().to_string(), Reader::open(path)?);
        let (mut survey, mut read_ahead) = (Survey::default(), VecDeque::new());
        let surveyed = survey.read(&mut reader, &mut read_ahead);
        surveyed.with_context(|| format!("{file}:{}", reader.number)).map_err(BadInput)?;
        if reader.is_file {
            reader = Reader::open(path)?;
        }
        tables.bind(&survey.shapes.keys().collect::<Vec<_>>(), reader.is_file)?;
        survey.shapes.retain(|name, _| tables.takes(&name.schema, &name.table));
        let player = Player::new(pipeline, tables, &survey.header)
            .with_context(|| file.clone())
            .map_err(BadInput)?;
        Ok(Self { file, reader, read_ahead, survey, player })
    }

    /// Plays one line, and says whether there was one. With no outlet, its events are dropped.
    fn step(&mut self, outlet: Option<&mut Outlet>) -> Result<bool> {
        let (number, played) = match self.read_ahead.pop_front() {
            Some((number, line)) => (number, self.player.play(&line, outlet).map(|()| true)),
            None => {
                let played = match self.reader.advance() {
                    Ok(true) => self.player.play(self.reader.line(), outlet).map(|()| true),
                    ended => ended,
                };
                (self.reader.number, played)
            }
        };
        played.with_context(|| format!("{}:{number}", self.file))
    }

    fn play_to_end(&mut self, outlet: &mut Outlet) -> Result<()> {
        while self.step(Some(outlet))? {
            let idle = self.read_ahead.is_empty() && outlet.has_events() && self.reader.may_wait();
            self.player.end_batch_if(idle || outlet.is_full(true), outlet)?;
        }
        self.player
            .decoder
            .check_finished()
            .with_context(|| format!("{}:{}", self.file, self.reader.number))?;
        ensure!(outlet.landmark().is_none(), another_capture(&self.file));
        Ok(())
    }
}

impl Source for Replay {
    fn identity(&self) -> String {
        format!(
            "a capture of {}",
            self.survey.header.db.as_deref().unwrap_or("an unnamed database")
        )
    }

    fn tables(&self) -> (Vec<Shape>, bool) {
        (self.survey.shapes.values().cloned().collect(), self.reader.is_file)
    }

    fn seek(&mut self, position: &Position) -> Result<Vec<Shape>> {
        let Place { lines, digest, within } = Place::deserialize(position)?;
        while self.player.place.lines < lines && self.step(None)? {}
        ensure!(
            self.player.place == Place { lines, digest, within: None },
            another_capture(&self.file)
        );
        ensure!(
            within.as_ref().is_none_or(|(_, tables)| *tables == self.player.tables.text),
            "the last run ended within a transaction; run once more with the source's `tables` as they were"
        );
        self.player.place.within = within;
        Ok(self.player.decoder.catalog.shapes())
    }

    fn run(&mut self, outlet: &mut Outlet) -> Result<()> {
        let outcome = self.play_to_end(outlet);
        // What came before a bad line is sound, and is delivered.
        let unsent = self.player.sent.as_ref() != Some(&self.player.place);
        if unsent && outlet.landmark().is_none() {
            outlet.end_batch(serde_json::to_value(&self.player.place)?)?;
        }
        outcome
    }
}

fn another_capture(file: &str) -> anyhow::Error {
    anyhow!(
        "{file} does not begin with the lines that this pipeline has already replayed. Give it \
         that capture, with any new lines at its end, or {START_OVER}"
    )
}

impl Survey {
    /// Reads all of a file, and of a pipe the lines before its first row, which go to `kept`.
    fn read(&mut self, reader: &mut Reader, kept: &mut VecDeque<(u64, Vec<u8>)>) -> Result<()> {
        for count in 0.. {
            if !reader.advance()? {
                break;
            }
            let describes = matches!(capture::tag(reader.line()), Some("CAPTURE" | "TABLE"));
            // The first line shows whether this is a capture at all.
            match (describes || count == 0).then(|| capture::parse(reader.line())).transpose()? {
                Some(Line::Header(header)) if count == 0 => self.header = header,
                Some(Line::Table(definition)) => self.add(Table::new(definition)?.shape),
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

    fn add(&mut self, shape: Shape) {
        let first = self.shapes.entry(shape.name.clone()).or_insert_with(|| shape.clone());
        let later: Vec<_> = shape
            .columns
            .into_iter()
            .filter(|column| first.exact(&column.name).is_none())
            .collect();
        first.columns.extend(later);
    }
}

impl Player {
    fn new(pipeline: &str, tables: Selector, header: &Header) -> Result<Self> {
        let or =
            |value: &Option<String>, default: &str| value.clone().unwrap_or_else(|| default.into());
        let clock = DateTimeParser::new().parse_time_zone(or(&header.server_time_zone, "UTC"));
        Ok(Self {
            decoder: Decoder::new(Catalog::new(tables.clone())),
            writer: EventWriter::new(
                pipeline,
                header.db.as_deref(),
                clock.context("SERVER_TIME_ZONE")?,
            ),
            storage: Storage {
                charset: or(&header.characterset, "AL32UTF8"),
                national_charset: or(&header.nchar_characterset, "AL16UTF16"),
                time_zone: or(&header.db_time_zone, "UTC"),
            },
            header: header.clone(),
            tables,
            snapshots: BTreeMap::new(),
            redefined: BTreeSet::new(),
            place: Place::default(),
            sent: None,
        })
    }

    fn play(&mut self, line: &[u8], outlet: Option<&mut Outlet>) -> Result<()> {
        match capture::parse(line)? {
            Line::Header(header) => ensure!(
                header == self.header,
                "this CAPTURE line differs from the file's first line"
            ),
            Line::Table(definition) => {
                let name = TableName::new(&definition.owner, &definition.table_name);
                self.redefined.extend(self.snapshots.contains_key(&name).then_some(name));
                let defined = self.decoder.catalog.define(definition)?;
                outlet.map(|outlet| self.send_shape(defined, outlet)).transpose()?;
            }
            Line::Row(row) => self.snapshot_row(&row, outlet)?,
            Line::Mined(row) => {
                let commit = self.decoder.feed(row)?;
                let correction = self.decoder.catalog.correction.take();
                if let Some(outlet) = outlet {
                    correction
                        .map(|shape| self.send_shape(Defined::Altered(shape), outlet))
                        .transpose()?;
                    commit.map(|commit| self.commit(commit, outlet)).transpose()?;
                }
            }
        }
        self.place = Place {
            lines: self.place.lines + 1,
            digest: xxh3_64_with_seed(line, self.place.digest),
            within: None,
        };
        Ok(())
    }

    fn send_shape(&mut self, defined: Defined, outlet: &mut Outlet) -> Result<()> {
        let before = serde_json::to_value(&self.place)?;
        match defined {
            Defined::Nothing => Ok(()),
            Defined::New(shape) => outlet.new_table(&shape),
            Defined::Altered(shape) => outlet.altered_table(&shape, before),
            Defined::Recreated(table) => {
                outlet.altered_table(&table.shape, before)?;
                outlet.change(self.writer.emptied(&table)?)
            }
        }
    }

    fn snapshot_row(&mut self, row: &SnapshotRow, outlet: Option<&mut Outlet>) -> Result<()> {
        let Some(table) = self.decoder.catalog.get(&row.owner, &row.table_name) else {
            return Ok(());
        };
        if table.key.is_empty() {
            self.snapshots.insert(table.shape.name.clone(), row.scn);
        }
        let restarts = self.redefined.remove(&table.shape.name) && table.key.is_empty();
        let Some(outlet) = outlet else { return Ok(()) };
        let values = Row::parse(row.values.get()).context("VALUES must be a JSON object")?;
        if restarts {
            outlet.change(self.writer.emptied(table)?)?;
        }
        let event = self.writer.snapshot_row(
            table,
            &values,
            row.scn,
            row.timestamp.as_deref().unwrap_or_default(),
        );
        outlet.change(event.with_context(|| table.shape.name.clone())?)
    }

    fn commit(&mut self, mut commit: Committed, outlet: &mut Outlet) -> Result<()> {
        let in_snapshot = |table: &Table| {
            self.snapshots.get(&table.shape.name).is_some_and(|scn| commit.scn <= *scn)
        };
        commit.transaction.entries.retain(|entry| !in_snapshot(&entry.table));
        let (changes, values) = changes::decode(&commit.transaction, &self.storage)?;
        let changes = reorder(changes, &values)?;
        if !changes.is_empty() {
            self.writer.begin_transaction(&commit)?;
        }
        let gone_by = self.place.within.as_ref().map_or(0, |(events, _)| *events);
        for (index, change) in changes.iter().enumerate().skip(gone_by) {
            let event = self
                .writer
                .change(change, &values)
                .map_err(|error| stop(&change.table, change.scn, &error))?;
            outlet.change(event)?;
            match &mut self.place.within {
                Some((events, _)) => *events = index + 1,
                none => *none = Some((index + 1, self.tables.text.clone())),
            }
            if index + 1 < changes.len() {
                self.end_batch_if(outlet.is_full(false), outlet)?;
            }
        }
        Ok(())
    }

    /// Ends the batch at a landmark, or, with none ahead, where that is `wanted`.
    fn end_batch_if(&mut self, wanted: bool, outlet: &mut Outlet) -> Result<()> {
        let ends = outlet.landmark().map_or(Ok(wanted), |landmark| {
            Place::deserialize(landmark).map(|at| at == self.place)
        })?;
        if ends {
            outlet.end_batch(serde_json::to_value(&self.place)?)?;
            self.sent = Some(self.place.clone());
        }
        Ok(())
    }
}
