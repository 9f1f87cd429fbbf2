//! A MySQL or MariaDB server as a source. It takes no lock, and writes nothing.

mod binlog;
mod events;
#[doc(hidden)]
pub mod fuzz;
mod gtid;
mod link;
mod note;
mod open;
mod place;
mod schema;
mod server;
mod settings;
mod shadow;
mod sql;
mod stream;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use cdc_core::RESYNC;
use cdc_core::config::Section;
use cdc_core::event::{Position, unite};
use cdc_core::findings::Findings;
use cdc_source_kit::{Batcher, CapturedTables, OpenSource, Source, SourceOptions};
use cdc_source_kit::{SourceConnector, SourceSetup};
use plugin_sdk::{Shape, TableName};
use serde::Deserialize;

use self::events::EventWriter;
use self::link::Link;
use self::note::TableStates;
use self::place::{Location, Place};
use self::server::catalog::Description;
use self::server::checks;
pub use self::settings::Keys;
use self::settings::{Settings, Start};
use self::stream::Stream;

pub const CONNECTOR: SourceConnector = SourceConnector {
    name: "mysql",
    schema: |schema| schema.with::<Keys>(),
    configure,
    describe_position: describe,
    is_shared: false,
    replays_captures: false,
};

fn configure(section: Section, &SourceSetup { pipeline, .. }: &SourceSetup) -> Result<OpenSource> {
    let (settings, writer) = (Settings::read(section)?, EventWriter::new(pipeline));
    Ok(Box::new(move |memory, findings| {
        Ok(Box::new(Mysql::open(settings, writer, memory, findings)?))
    }))
}

/// None for another source's position.
pub fn describe(position: &Position) -> Option<String> {
    let Place { location, gtids, .. } = Place::deserialize(position).ok()?;
    let parts = location
        .map(|own| own.to_string())
        .into_iter()
        .chain(gtids.map(|own| format!("GTIDs {own}")));
    Some(parts.collect::<Vec<_>>().join(", "))
}

struct Mysql {
    link: Link,
    writer: EventWriter,
    ledger: TableStates,
    /// Each captured table as the catalog had it at the opening, if it did.
    present: BTreeMap<TableName, Option<Description>>,
    /// Where the binlog ended after that.
    opened_at: Location,
    /// Where a first run begins, until `seek` says otherwise.
    place: Place,
    is_first_run: bool,
}

impl Source for Mysql {
    /// A failover brings another server, so each position says for itself where it holds.
    fn identity(&self) -> String {
        "MySQL".into()
    }

    /// The rest of the pipeline file may already name what DDL is yet to bring.
    fn tables(&self) -> (Vec<Shape>, bool) {
        let present = self.present.iter();
        let present = present.filter_map(|(name, own)| Some(own.as_ref()?.definition.shape(name)));
        let mut shapes = BTreeMap::new();
        note::shapes(&self.ledger).chain(present).for_each(|shape| unite(&mut shapes, shape));
        (shapes.into_values().collect(), true)
    }

    fn is_replayable(&self) -> bool {
        false
    }

    fn seek(&mut self, position: &Position) -> Result<Vec<Shape>> {
        let place = Place::deserialize(position);
        self.place = place.with_context(|| format!("the position is damaged; {RESYNC}"))?;
        self.is_first_run = false;
        Ok(note::shapes(&self.ledger).collect())
    }

    fn check(&mut self, findings: &mut Findings) -> Result<()> {
        let request = self.link.request(&self.place);
        match request.and_then(|own| self.link.reader(&own)?.next(true).map(|_| own)) {
            Err(error) if checks::is_denied(&error) => {
                checks::deny_binlog(&mut self.link.session, findings)
            }
            outcome => outcome.map(|own| findings.passed(format!("the binlog can be read {own}"))),
        }
    }

    fn captured(&self) -> Option<CapturedTables> {
        let (server, tables) =
            (self.link.server.identity.clone(), self.link.settings.tables.clone());
        Some(CapturedTables { server, tables })
    }

    fn run(
        mut self: Box<Self>,
        batcher: &mut Batcher,
        source_options: &SourceOptions,
    ) -> Result<()> {
        if self.is_first_run {
            self.begin(batcher, source_options)?;
        }
        self.ledger.check_were_read(&source_options.preloaded)?;
        Stream::new(*self, batcher, source_options.once).run()
    }
}

impl Mysql {
    fn begin(&mut self, batcher: &mut Batcher, source_options: &SourceOptions) -> Result<()> {
        let start = &self.link.settings.start;
        for (name, present) in &self.present {
            let is_preloaded = source_options.preloaded.contains(name);
            let Some(Description { definition, .. }) = present else {
                bail!("{name} was dropped a moment ago; run again")
            };
            if !matches!(start, Start::Snapshot) {
                ensure!(
                    !is_preloaded || !definition.key.is_empty(),
                    "a transform needs all of {name}, which has no key, and so cannot be loaded as \
                     of `start`. Give it a key, or set start = \"snapshot\""
                );
                let note = self.ledger.skip_snapshot(name, is_preloaded)?;
                note.has_bad_dates = is_preloaded.then_some(false);
            }
            // At an earlier start it may have had other columns, which its first rows will tell.
            if is_preloaded || matches!(start, Start::Snapshot | Start::Latest) {
                batcher.new_table(&definition.shape(name))?;
                self.ledger.edit(name)?.definition = Some(definition.clone());
            }
        }
        Ok(())
    }
}
