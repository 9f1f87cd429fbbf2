//! A file or a pipe of Debezium's messages as a source. It is always read from its first line;
//! what the position covers is not sent again.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use cdc_core::config::{Section, TableSelector};
use cdc_core::event::{Position, TableShapes, unite};
use cdc_core::{RESYNC, Shutdown};
use cdc_debezium::{Decoded, Decoder, Keys, Outlook, Settings, WrongKeys};
use cdc_source_kit::lines::Reader;
use cdc_source_kit::{BadInput, Batcher, OpenSource, Source, SourceOptions};
use cdc_source_kit::{SourceConnector, SourceSetup};
use plugin_sdk::{Event, Shape, TableName};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// How much is read before the run, to learn the tables from.
const SURVEY_BYTES: usize = 8 << 20;
/// A pipe that is silent for this long has given what it has.
const SURVEY_SILENCE_MILLIS: i32 = 200;
/// How often a wait for a silent pipe checks for a shutdown.
const POLL_MILLIS: i32 = 100;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Given {
    /// Debezium's messages as JSON Lines; by default stdin.
    path: Option<PathBuf>,
    /// The table of events that name none.
    table: Option<String>,
    #[serde(default)]
    keys: BTreeMap<String, Vec<String>>,
    replica_identity: Option<ReplicaIdentity>,
}

#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ReplicaIdentity {
    Default,
    Full,
}

/// The stored form of a position.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Place {
    /// How many lines have gone by, not counting blank ones.
    lines: u64,
    /// Of those lines, so that another file is noticed.
    digest: u64,
}

struct File {
    name: String,
    reader: Reader,
    /// The lines that the survey has read, with their numbers.
    read_ahead: VecDeque<(u64, Vec<u8>)>,
    tables: (Vec<Shape>, bool),
    playback: Playback,
    shutdown: Shutdown,
}

struct Playback {
    decoder: Decoder,
    place: Place,
    /// Where the latest batch of this run ended.
    sent: Option<Place>,
}

pub const CONNECTOR: SourceConnector = SourceConnector {
    name: "file",
    schema: |schema| schema.with::<Given>(),
    configure,
    describe_position: |position| Some(format!("line {}", position.get("lines")?)),
    is_shared: false,
    replays_captures: false,
};

fn configure(
    mut section: Section,
    &SourceSetup { folder, .. }: &SourceSetup,
) -> Result<OpenSource> {
    section.expand_variables(|_| true)?;
    let (place, tables) = (section.location().clone(), TableSelector::take_from(&mut section)?);
    let Given { path, table, keys, replica_identity } = section.read()?;
    let unnamed = table.map(|text| match text.split_once('.') {
        Some((schema, table)) => TableName::new(schema.trim(), table.trim()),
        None => TableName::new("", text.trim()),
    });
    let is_named = unnamed.as_ref().is_none_or(|name| !name.table.is_empty());
    ensure!(is_named, "{}: `table` is `table` or `schema.table`", place.of("table"));
    let postgres_logs_whole_rows = replica_identity == Some(ReplicaIdentity::Full);
    let settings =
        Settings { tables, keys: Keys::new(keys, &place)?, unnamed, postgres_logs_whole_rows };
    let path = path.filter(|path| path != Path::new("-")).map(|path| folder.join(path));
    Ok(Box::new(move |context, _| {
        let (name, reader) = match path {
            Some(path) => (path.display().to_string(), Reader::open(&path)),
            None => ("stdin".into(), standard_input()),
        };
        let reader = reader.with_context(|| place.of("path"))?;
        Ok(Box::new(File::open(name, reader, settings, context.run.shutdown)?))
    }))
}

fn standard_input() -> Result<Reader> {
    ensure!(!io::stdin().is_terminal(), "give the source a `path`, or pipe the events in");
    Reader::new(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// Moves to the next line, and returns whether there is one. A shutdown ends the wait for it.
fn next_line(reader: &mut Reader, shutdown: &Shutdown) -> Result<bool> {
    loop {
        shutdown.check()?;
        if !reader.is_silent(POLL_MILLIS) {
            return reader.advance();
        }
    }
}

impl File {
    fn open(
        name: String,
        mut reader: Reader,
        mut settings: Settings,
        shutdown: Shutdown,
    ) -> Result<Self> {
        let (mut read_ahead, mut outlook) = (VecDeque::new(), Outlook::default());
        let surveyed = survey(&mut reader, &settings, &mut read_ahead, &mut outlook, &shutdown);
        let complete = match surveyed.with_context(|| format!("{name}:{}", reader.number)) {
            Ok(complete) => complete,
            Err(error) if error.is::<WrongKeys>() => return Err(error),
            // The run delivers what comes before a bad line, and then stops at it.
            Err(error) if error.is::<BadInput>() && !outlook.united.is_empty() => false,
            Err(error) => return Err(BadInput(error).into()),
        };
        let names: Vec<&TableName> = outlook.united.keys().collect();
        // A table that is left out, or has had no change yet, is no mistake.
        let complete = complete && !names.is_empty();
        settings.tables.bind(&names, false)?;
        settings.keys.bind(&names, complete && settings.tables.takes_all())?;
        if let Some(name) = outlook.unknown_keys.first() {
            return Err(unknown_key(name).context(settings.keys.place()));
        }
        let tables = (outlook.united.values().cloned().collect(), complete);
        let decoder = Decoder::new(settings, outlook);
        let playback = Playback { decoder, place: Place::default(), sent: None };
        Ok(Self { name, reader, read_ahead, tables, playback, shutdown })
    }

    /// Plays one line, and says whether there was one. With no outlet, its events are dropped.
    fn step(&mut self, batcher: Option<&mut Batcher>) -> Result<bool> {
        let (played, number) = match self.read_ahead.pop_front() {
            Some((number, line)) => (self.playback.play(&line, batcher), number),
            None => match next_line(&mut self.reader, &self.shutdown) {
                Ok(false) => return Ok(false),
                Ok(true) => (self.playback.play(self.reader.line(), batcher), self.reader.number),
                Err(error) => (Err(error), self.reader.number),
            },
        };
        played.map(|()| true).with_context(|| format!("{}:{number}", self.name))
    }

    fn play_to_end(&mut self, batcher: &mut Batcher) -> Result<()> {
        while self.step(Some(batcher))? {
            let is_idle = || self.read_ahead.is_empty() && self.reader.is_silent(0);
            if batcher.has_events() && is_idle() {
                let Playback { place, sent, .. } = &mut self.playback;
                end_batch_if(true, (*place, false), sent, batcher)?;
            }
        }
        Ok(())
    }

    fn another_file(&self) -> anyhow::Error {
        anyhow!(
            "{} does not begin with the lines that this pipeline has already read. Give it those, \
             with any new lines at their end; give the pipeline another `name`; or {RESYNC}",
            self.name
        )
    }
}

/// Says whether it has read all there is. A line that cannot be decoded is a `BadInput`.
fn survey(
    reader: &mut Reader,
    settings: &Settings,
    kept: &mut VecDeque<(u64, Vec<u8>)>,
    outlook: &mut Outlook,
    shutdown: &Shutdown,
) -> Result<bool> {
    let (mut decoder, mut bytes) = (Decoder::new(settings.clone(), Outlook::default()), 0);
    let mut latest = BTreeMap::new();
    while bytes < SURVEY_BYTES && (kept.is_empty() || !reader.is_silent(SURVEY_SILENCE_MILLIS)) {
        if !next_line(reader, shutdown)? {
            return Ok(true);
        }
        bytes += reader.line().len() + size_of::<(u64, Vec<u8>)>();
        kept.push_back((reader.number, reader.line().into()));
        let decoded = decoder.decode(reader.line());
        let Decoded { shape, change, is_key_unknown, .. } = decoded.map_err(|error| {
            if error.is::<WrongKeys>() { error } else { BadInput(error).into() }
        })?;
        if let Some((shape, _)) = shape {
            outlook.unknown_keys.extend(is_key_unknown.then(|| shape.name.clone()));
            if let Some(united) = outlook.united.get_mut(&shape.name) {
                united.columns.retain(|own| !own.untyped || shape.exact(&own.name).is_none());
            }
            unite(&mut outlook.united, TableShapes::without_ddl_marks(&shape));
            if !outlook.first.contains_key(&shape.name) {
                latest.insert(shape.name.clone(), shape);
            }
        }
        let change = change.filter(|_| !latest.is_empty()).map(Event::parse).transpose()?;
        if let Some(event) = change.filter(|event| event.after.is_some()) {
            outlook.first.extend(latest.remove_entry(&event.table_name()));
        }
    }
    Ok(false)
}

impl Source for File {
    fn identity(&self) -> String {
        "a file of events".into()
    }

    fn tables(&self) -> (Vec<Shape>, bool) {
        self.tables.clone()
    }

    fn is_replayable(&self) -> bool {
        true
    }

    fn seek(&mut self, position: &Position) -> Result<Vec<Shape>> {
        let place = Place::deserialize(position)?;
        while self.playback.place.lines < place.lines && self.step(None)? {}
        ensure!(self.playback.place == place, self.another_file());
        Ok(self.playback.decoder.shapes())
    }

    fn run(mut self: Box<Self>, batcher: &mut Batcher, _: &SourceOptions) -> Result<()> {
        let outcome = self.play_to_end(batcher);
        // What came before a bad line is sound, and is delivered.
        let Playback { place, sent, .. } = &mut self.playback;
        end_batch_if(true, (*place, false), sent, batcher)?;
        outcome?;
        ensure!(batcher.next_boundary().is_none(), self.another_file());
        Ok(())
    }
}

impl Playback {
    fn play(&mut self, line: &[u8], batcher: Option<&mut Batcher>) -> Result<()> {
        let Self { decoder, place, sent } = self;
        let Decoded { shape, change, goes_on, is_key_unknown, .. } = decoder.decode(line)?;
        if let Some(batcher) = batcher {
            // Only a change shows whether the transaction before it is over.
            let is_due = change.is_some() && batcher.is_full(!goes_on);
            end_batch_if(is_due, (*place, goes_on), sent, batcher)?;
            batcher.split = goes_on;
            match shape {
                Some((shape, _)) if is_key_unknown => return Err(unknown_key(&shape.name)),
                Some((shape, true)) => batcher.new_table(&shape)?,
                Some((shape, false)) => {
                    batcher.altered_table(&shape, serde_json::to_value(*place)?)?
                }
                None => {}
            }
            change.map(|change| batcher.change(change)).transpose()?;
        }
        let digest = xxh3_64_with_seed(&xxh3_64(line).to_le_bytes(), place.digest);
        *place = Place { lines: place.lines + 1, digest };
        Ok(())
    }
}

/// Ends the batch at a landmark, or, with none ahead, where that is `wanted`.
fn end_batch_if(
    wanted: bool,
    (place, split): (Place, bool),
    sent: &mut Option<Place>,
    batcher: &mut Batcher,
) -> Result<()> {
    let is_due = match batcher.next_boundary() {
        Some(next_boundary) => Place::deserialize(next_boundary)? == place,
        None => wanted && *sent != Some(place),
    };
    if is_due {
        (batcher.split, *sent) = (split, Some(place));
        batcher.end_batch(serde_json::to_value(place)?)?;
    }
    Ok(())
}

/// Debezium sends some changes twice after a restart, and only a key tells those from new ones.
fn unknown_key(name: &TableName) -> anyhow::Error {
    anyhow!(
        "the events do not name the key of {name}, so a change that the file repeats would count \
         twice. Give the source keys = {{ \"{0}\" = [\"…\"] }}, or if the table has none, keys = {{ \"{0}\" = [] }}",
        name.table
    )
}
