//! A running database as a source. It takes no lock, and writes nothing.

mod checks;
mod copy;
mod courier;
mod coverage;
mod cursor;
mod dictionary;
mod faults;
mod follow;
mod layout;
mod link;
mod logs;
mod miner;
mod note;
mod open;
mod orphans;
mod progress;
mod recopy;
mod record;
mod recorder;
mod review;
mod select;
mod server;
mod sift;
mod sql;
mod staged;
mod stream;
mod table_checks;
mod unmined;

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use cdc_core::RESYNC;
use cdc_core::event::Position;
use cdc_core::findings::Findings;
use cdc_source_kit::snapshot::Emitter;
use cdc_source_kit::{Batcher, Source, SourceOptions};
use plugin_sdk::{Shape, TableName};
use serde::Deserialize;
use tracing::warn;

use self::dictionary::Dictionary;
use self::link::{Session, check_incarnation};
use self::miner::Miner;
use self::note::TableStates;
pub use self::progress::describe;
use self::progress::{Place, Progress};
pub use self::record::{Recording, record};
use self::recorder::Recorder;
use self::review::Review;
use self::server::Server;
use self::stream::{End, Stream};
use self::unmined::OpenTransactions;
use crate::capture::Header;
use crate::player::Player;
use crate::settings::{Settings, Start};

pub struct Live {
    parts: Parts,
    identity: String,
    header: Header,
    ledger: TableStates,
    review: Review,
    /// The tables that the state folder does not have yet.
    fresh: BTreeSet<TableName>,
    /// As at the position, with the columns that each has got since.
    shapes: Vec<Shape>,
    /// The SCN at which it was opened.
    opened_at: u64,
    /// As listed just before that.
    open_transactions: OpenTransactions,
    /// Where a first run begins, until `seek` says otherwise.
    place: Place,
    is_first_run: bool,
}

/// What the stream works with.
struct Parts {
    settings: Settings,
    server: Server,
    dictionary: Dictionary,
    miner: Miner,
    /// Inside the captured container, for its catalog and its rows.
    session: Session,
    player: Player,
}

impl Source for Live {
    fn identity(&self) -> String {
        self.identity.clone()
    }

    fn tables(&self) -> (Vec<Shape>, bool) {
        (self.shapes.clone(), true)
    }

    fn is_replayable(&self) -> bool {
        false
    }

    fn seek(&mut self, position: &Position) -> Result<Vec<Shape>> {
        let place = Place::deserialize(position)
            .with_context(|| format!("the position is damaged; {RESYNC}"))?;
        check_incarnation(place.incarnation, self.place.incarnation)?;
        (self.place, self.is_first_run) = (place, false);
        let mut shapes = self.parts.player.decoder.catalog.shapes();
        shapes.retain(|shape| !self.fresh.contains(&shape.name));
        Ok(shapes)
    }

    fn check(&mut self, findings: &mut Findings) -> Result<()> {
        self.check_retention(findings).map_err(faults::with_remedy)
    }

    fn run(self: Box<Self>, batcher: &mut Batcher, source_options: &SourceOptions) -> Result<()> {
        let end = self.end(source_options);
        self.stream(batcher, source_options, end, &mut Recorder::default())
    }
}

impl Live {
    fn end(&self, source_options: &SourceOptions) -> End {
        if source_options.once { End::Settled(self.opened_at) } else { End::Never }
    }

    fn stream(
        mut self,
        batcher: &mut Batcher,
        source_options: &SourceOptions,
        end: End,
        recorder: &mut Recorder,
    ) -> Result<()> {
        if self.is_first_run {
            self.begin_without_snapshot(source_options)?;
        }
        // A capture cannot take back the rows of its open transactions, so it mines nothing twice.
        if recorder.is_enabled() && self.place.partial_until.take().is_some() {
            warn!("the capture lacks what open transactions did before SCN {}", self.place.start);
        }
        for name in &self.fresh {
            self.ledger.edit(name)?.unmined = self.open_transactions.begun_before(self.place.start);
        }
        self.ledger.check_were_read(&source_options.preloaded)?;
        let Self { mut parts, ledger, review, fresh, place, .. } = self;
        (parts.session.under_way, parts.miner.session.under_way) = (true, true);
        for table in
            parts.player.decoder.catalog.tables().filter(|own| fresh.contains(&own.shape.name))
        {
            batcher.new_table(&table.shape)?;
        }
        if recorder.is_enabled() {
            for (name, note) in ledger.captured() {
                recorder
                    .table(&note.definition)
                    .and_then(|()| recorder.cut(name, note.cut, false))?;
            }
        }
        let (progress, tables) = (Progress::new(place), parts.settings.tables.clone());
        let mut out = Emitter::new(batcher, progress, ledger, tables);
        out.flush()?;
        let mut stream =
            Stream::new(parts, out, recorder, review, source_options.full_rows.clone(), end);
        stream.look_at_catalog()?;
        stream.run()
    }

    fn begin_without_snapshot(&mut self, source_options: &SourceOptions) -> Result<()> {
        let cut = match self.parts.settings.start {
            Start::Snapshot => return Ok(()),
            Start::Latest => self.opened_at,
            Start::Scn(scn) => {
                self.place.partial_until = Some(self.opened_at);
                self.place.mined_from = Some(self.place.start);
                scn
            }
        };
        for name in &self.fresh {
            let note = self.ledger.skip_snapshot(name, source_options.preloaded.contains(name))?;
            // The targets may lack any row.
            (note.cut, note.whole_until) = (Some(cut), u64::MAX);
            if cut < self.opened_at {
                note.definition.since_scn = Some(self.opened_at);
                self.parts.player.decoder.catalog.define(note.definition.clone())?;
            }
        }
        Ok(())
    }
}
