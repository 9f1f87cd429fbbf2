//! Where changes go.

mod delivery;
mod discard;
mod elasticsearch;
mod fold;
mod mysql;
mod options;
pub mod print;

use std::fmt;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use plugin_sdk::{Shape, TableName};
use serde::Deserialize;

pub use self::delivery::Delivery;
pub use self::fold::describe as describe_row;
use self::print::{Format, Print};
use crate::checkpoint::{Journal, SinkRecord};
use crate::config::{Place, Section, Selector};
use crate::event::Mark;

/// Gets batches one at a time and in order. A table's shape comes before its rows, on every run.
///
/// After a crash the batches since the checkpoint come again, perhaps cut at other places, and
/// the target must end up as if each change had come once.
#[async_trait(?Send)]
pub trait Sink: Send {
    /// Tests what `open` would, and changes nothing. There is no history while the pipeline runs.
    async fn check(&mut self, _history: Option<&History>) -> Result<()> {
        Ok(())
    }

    /// Names its server, if that is of a kind that a source can capture.
    async fn server(&mut self) -> Result<Option<String>> {
        Ok(None)
    }

    /// Connects, and refuses a target that does not fit `history`. Returns a mark that it may have
    /// reached in an earlier run: a batch will end exactly there, with that sequence.
    async fn open(&mut self, _history: History) -> Result<Option<Mark>> {
        Ok(None)
    }

    /// Returns the number of changes that it took, once they are durable. After a [`Transient`]
    /// error it is called again with the same batch.
    async fn write(&mut self, delivery: &Delivery) -> Result<u64>;

    /// The sequence of the last mark that the target itself holds; 0 for none.
    fn stored(&self) -> u64 {
        0
    }
}

/// What the state folder knows of a sink.
pub struct History {
    pub pipeline: String,
    /// `live` or `replay`.
    pub mode: &'static str,
    pub sink: String,
    pub lineage: String,
    pub record: SinkRecord,
    pub journal: Journal,
}

/// A fault that waiting may cure.
#[derive(Debug)]
pub struct Transient(String);

impl fmt::Display for Transient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Transient {}

/// A table or an index.
pub struct Target {
    pub server: String,
    pub name: String,
}

/// Names a table's target, or says why the sink cannot take the table.
pub type TargetOf = Box<dyn Fn(&Shape) -> Result<Target> + Send>;

/// Which tables a sink takes, and where it puts them.
pub struct Route {
    /// Names the sink in messages, in the checkpoint and in the position table.
    pub name: String,
    pub place: Place,
    pub tables: Selector,
    /// The names in its `types`.
    pub typed_columns: Vec<String>,
    /// None where the sink keeps no rows.
    pub target_of: Option<TargetOf>,
}

impl Route {
    pub fn takes(&self, table: &TableName) -> bool {
        self.tables.takes(&table.schema, &table.table)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Mysql,
    Elasticsearch,
    Print,
    Discard,
}

type Built = (Box<dyn Sink>, Option<TargetOf>);
type Build = Box<dyn FnOnce() -> Result<Built>>;

/// Reads the `[[sink]]` sections. A `dry_run` checks their keys, and prints in their place.
pub fn read_all(
    sections: Vec<Section>,
    dry_run: Option<Format>,
    file: &Place,
) -> Result<Vec<(Route, Box<dyn Sink>)>> {
    let (mut sinks, mut kinds) = (Vec::<(Route, Box<dyn Sink>)>::new(), Vec::new());
    for mut section in sections {
        section.expand_variables(|_| dry_run.is_none())?;
        let (place, kind) = (section.place().clone(), section.take_type::<Kind>()?);
        kinds.push(kind);
        let name = section.take("name")?.unwrap_or_else(|| default_name(kind, &kinds));
        let tables = Selector::take_from(&mut section)?;
        let (typed_columns, build) = read_keys(kind, section)?;
        if dry_run.is_none() {
            ensure!(
                (1..=200).contains(&name.len()),
                "{}: `name` must have 1 to 200 bytes",
                place.of("name")
            );
            ensure!(
                sinks.iter().all(|(other, _)| other.name != name),
                "{place}: two sinks are called {name}"
            );
            let (sink, target_of) = build().map_err(|error| place.blame(error))?;
            sinks.push((Route { name, place, tables, typed_columns, target_of }, sink));
        }
    }
    if let Some(format) = dry_run {
        let route = Route {
            name: "print".into(),
            place: file.clone(),
            tables: Selector::all(file),
            typed_columns: Vec::new(),
            target_of: None,
        };
        sinks.push((route, Box::new(Print { format })));
    }
    Ok(sinks)
}

fn read_keys(kind: Kind, mut section: Section) -> Result<(Vec<String>, Build)> {
    Ok(match kind {
        Kind::Mysql => {
            let (options, keys) = (options::Keys::take_from(&mut section)?, section.read()?);
            (options.typed_columns(), Box::new(|| mysql::build(keys, options.resolve()?)))
        }
        Kind::Elasticsearch => {
            let (options, keys) = (options::Keys::take_from(&mut section)?, section.read()?);
            (options.typed_columns(), Box::new(|| elasticsearch::build(keys, options.resolve()?)))
        }
        Kind::Print => {
            let sink: Print = section.read()?;
            (Vec::new(), Box::new(|| Ok((Box::new(sink), None))))
        }
        Kind::Discard => {
            let sink: discard::Discard = section.read()?;
            (Vec::new(), Box::new(|| Ok((Box::new(sink), None))))
        }
    })
}

/// `mysql`, then `mysql-2`.
fn default_name(kind: Kind, so_far: &[Kind]) -> String {
    let name = format!("{kind:?}").to_lowercase();
    match so_far.iter().filter(|other| **other == kind).count() {
        1 => name,
        ordinal => format!("{name}-{ordinal}"),
    }
}
