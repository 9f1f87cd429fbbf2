//! Compares the captured tables with the catalog now and then. That finds new tables, new
//! partitions, and what has changed with no DDL in the redo.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use cdc_core::config::TableSelector;
use cdc_core::findings::Findings;
use cdc_source_kit::snapshot::LogPosition;
use plugin_sdk::TableName;
use tracing::{info, warn};

use super::dictionary::Stamp;
use super::note::{Note, TableStates, record_segments};
use super::stream::Stream;
use super::unmined::OpenTransactions;
use super::{Parts, layout};
use crate::table::TableDefinition;

const INTERVAL: Duration = Duration::from_secs(60);
/// The catalog shows DDL a moment before the log has its commit.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Review {
    /// With none, the next look is due at once.
    looked: Option<Instant>,
    /// The SCN of the latest look.
    looked_at: u64,
    seen: BTreeMap<TableName, Stamp>,
    /// The tables' segments as of the latest look, and when that was.
    segments: Option<(BTreeMap<u64, u64>, Instant)>,
    /// Since when each new table has failed a check.
    faulty: BTreeMap<TableName, Instant>,
    expected: BTreeMap<TableName, Expected>,
    /// The names that renamed tables have in the catalog, under which LogMiner gives their rows.
    pub aliases: BTreeSet<String>,
}

/// A table that the catalog has otherwise than the stream has so far.
struct Expected {
    present: Option<TableDefinition>,
    /// Another table has its name.
    is_replaced: bool,
    /// The stream should meet the DDL by this SCN.
    scn: u64,
    since: Instant,
}

impl Review {
    pub fn saw(&mut self, name: &TableName, stamp: &Stamp) {
        self.seen.insert(name.clone(), stamp.clone());
    }

    pub fn look_soon_at(&mut self, name: &TableName) {
        self.seen.remove(name);
        self.looked = None;
    }

    pub fn forget(&mut self, name: &TableName) {
        self.expected.remove(name);
    }

    /// Whether its present rows would not fit the shape that the stream has reached.
    pub fn awaits_ddl(&self, name: &TableName) -> bool {
        self.expected.contains_key(name)
    }
}

/// The listed tables that `tables` takes, less those that are captured under any name.
pub fn newcomers<'l>(
    listing: &'l BTreeMap<TableName, Stamp>,
    tables: &TableSelector,
    ledger: &TableStates,
) -> Vec<&'l TableName> {
    let ids: BTreeSet<u64> =
        ledger.captured().values().flat_map(|own| own.definition.object_id).collect();
    let is_new = |(name, (id, _)): &(&TableName, &Stamp)| {
        tables.takes(&name.schema, &name.table) && !ledger.contains(name) && !ids.contains(id)
    };
    listing.iter().filter(is_new).map(|(name, _)| name).collect()
}

impl Stream<'_> {
    /// `began` is when the latest pass did.
    pub(super) fn review_tables(&mut self, began: Instant) -> Result<()> {
        let is_overdue = |_: &TableName, own: &mut Expected| {
            self.reached.is_some_and(|scn| scn >= own.scn) && began >= own.since + GRACE
        };
        for (name, expected) in self.review.expected.extract_if(.., is_overdue).collect::<Vec<_>>()
        {
            match expected.present.filter(|present| present.name() == name) {
                Some(present) => self.redefine(&name, present)?,
                None if expected.is_replaced => {
                    warn!(
                        "another table has taken the place of {name}, as online redefinition does"
                    );
                    self.depart(&name)?;
                }
                None => bail!(
                    "{name} is no longer in the catalog, and the redo has no DDL that says why. \
                     Grant SELECT on it again, or take it out of `tables`"
                ),
            }
        }
        if self.review.looked.is_none_or(|looked| looked.elapsed() >= INTERVAL)
            || self.has_waited_for_faulty_table()
        {
            self.look_at_catalog()?;
        }
        Ok(())
    }

    pub(super) fn look_at_catalog(&mut self) -> Result<()> {
        let Parts { session, dictionary, .. } = &mut self.parts;
        let notes = self.out.tables.captured().values();
        let ids: Vec<u64> = notes.filter_map(|note| note.definition.object_id).collect();
        let (segments, scn, listing) = session.persist(|link| {
            Ok((dictionary.segments(link, &ids)?, link.now()?.0, dictionary.list(link)?))
        })?;
        let earlier_segments = self.review.segments.replace((segments, Instant::now()));
        self.review.looked = Some(Instant::now());
        let earlier = std::mem::replace(&mut self.review.looked_at, scn);
        if self.reached.is_some_and(|reached| reached >= earlier) {
            self.clear_of_nameless_rows(&listing)?;
            if let Some((segments, _)) = earlier_segments.filter(|(_, at)| at.elapsed() >= GRACE) {
                record_segments(&mut self.out.tables, &segments)?;
            }
        }
        let has_changed = |name: &&TableName| {
            !self.review.awaits_ddl(name)
                && listing.get(*name).is_none_or(|stamp| self.review.seen.get(*name) != Some(stamp))
        };
        for name in
            self.out.tables.captured().keys().filter(has_changed).cloned().collect::<Vec<_>>()
        {
            self.compare(&name, listing.get(&name))?;
        }
        // A capture cannot mine its open transactions again.
        if !self.recorder.is_enabled() {
            self.admit_newcomers(&listing, scn)?;
        }
        Ok(())
    }

    /// A table with no DDL since the last look, which the stream has passed, has lost no partition.
    fn clear_of_nameless_rows(&mut self, listing: &BTreeMap<TableName, Stamp>) -> Result<()> {
        let nameless = self.out.position.place.nameless;
        let is_cleared = |(name, note): &(&TableName, &Note)| {
            !note.definition.partition_ids.is_empty()
                && note.partitions_at < nameless
                && listing
                    .get(*name)
                    .is_some_and(|stamp| self.review.seen.get(*name) == Some(stamp))
        };
        let cleared =
            self.out.tables.captured().iter().filter(is_cleared).map(|(name, _)| name.clone());
        for name in cleared.collect::<Vec<_>>() {
            self.out.tables.edit(&name)?.partitions_at = nameless;
        }
        Ok(())
    }

    fn compare(&mut self, name: &TableName, stamp: Option<&Stamp>) -> Result<()> {
        let Some(note) = self.out.tables.get(name) else { return Ok(()) };
        let (known, Parts { session, dictionary, .. }) = (note.definition.clone(), &mut self.parts);
        let id = known.object_id.unwrap_or(0);
        let (present, scn) =
            session.persist(|link| Ok((dictionary.find(link, id)?, link.now()?.0)))?;
        self.review.seen.extend(stamp.map(|stamp| (name.clone(), stamp.clone())));
        let present = present.map(|present| layout::with_ids(present, &known));
        if let Some(present) = &present {
            self.review
                .aliases
                .extend((present.name() != *name).then(|| present.table_name.clone()));
            if present.partition_ids != known.partition_ids {
                self.redefine(name, layout::with_ids(known.clone(), present))?;
            }
        }
        if !present.as_ref().is_some_and(|present| layout::is_same(present, &known)) {
            let is_replaced = stamp.is_some_and(|(own, _)| *own != id);
            let expected = Expected { present, is_replaced, scn, since: Instant::now() };
            self.review.expected.insert(name.clone(), expected);
        }
        Ok(())
    }

    fn has_waited_for_faulty_table(&self) -> bool {
        self.review
            .faulty
            .values()
            .any(|since| since.elapsed() >= self.parts.settings.login.timeout)
    }

    /// `scn` is from before the listing.
    fn admit_newcomers(&mut self, listing: &BTreeMap<TableName, Stamp>, scn: u64) -> Result<()> {
        let Parts { session, dictionary, settings, server, .. } = &mut self.parts;
        let names = newcomers(listing, &settings.tables, &self.out.tables);
        self.review.faulty.retain(|name, _| names.contains(&name));
        if names.is_empty() {
            return Ok(());
        }
        let (definitions, faulty, mut findings, open) = session.persist(|link| {
            let (definitions, mut findings) =
                (dictionary.describe(link, names.iter().copied())?, Findings::default());
            let faulty = server.check_tables(link, &definitions, &mut findings)?;
            Ok((definitions, faulty, findings, OpenTransactions::read(link)?))
        })?;
        let since =
            |name: &TableName| self.review.faulty.get(name).copied().unwrap_or_else(Instant::now);
        self.review.faulty = faulty.iter().map(|name| (name.clone(), since(name))).collect();
        // The statement that makes it fit often follows its CREATE, and a later copy loses nothing.
        if let Err(faults) = findings.enforce() {
            ensure!(
                !self.has_waited_for_faulty_table(),
                "a new table cannot be captured: {faults}"
            );
            warn!(
                "a new table is left out, and stops the run unless this is mended in time: {faults}"
            );
        }
        for definition in definitions.into_iter().filter(|own| !faulty.contains(&own.name())) {
            info!("{} is new, and will be copied", definition.name());
            let defined = self.parts.player.decoder.catalog.define(definition.clone())?;
            self.truncate_former_table(&definition.name())?;
            self.parts.player.send_shape(
                defined,
                self.out.position.to_json()?,
                self.out.batcher,
            )?;
            let (name, unmined) =
                (definition.name(), open.begun_before(self.out.position.place.start));
            self.out.tables.add(&name, Note::new(definition, scn));
            self.unmined.extend(unmined.iter().cloned());
            self.out.tables.edit(&name)?.unmined = unmined;
            self.rewind();
        }
        Ok(())
    }
}
