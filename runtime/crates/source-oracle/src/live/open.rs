//! Connects, checks, and finds the tables and the place to start from.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Error, Result, anyhow, ensure};
use cdc_core::event::unite;
use cdc_core::findings::Findings;
use cdc_source_kit::{BadInput, SourceContext};
use plugin_sdk::{Shape, TableName};

use super::checks::NOT_GRANTED;
use super::dictionary::{Dictionary, Stamp};
use super::faults::{Doubt, has_code, with_remedy};
use super::link::{Link, Session};
use super::miner::{Miner, lost};
use super::note::{Note, TableStates};
use super::progress::Place;
use super::review::{Review, newcomers};
use super::server::{Container, Server};
use super::sql::Sql;
use super::unmined::OpenTransactions;
use super::{Live, Parts, coverage, layout, logs};
use crate::player::Player;
use crate::settings::{Settings, Start};
use crate::table::Table;

fn of_server(error: Error) -> Error {
    BadInput::wrap(with_remedy(error))
}

/// Runs checks that may be tried again, and keeps the findings of the last try.
fn examine<T>(
    session: &mut Session,
    findings: &mut Findings,
    mut check: impl FnMut(&Link, &mut Findings) -> Result<T>,
) -> Result<T> {
    let outcome = session.persist(|link| {
        let mut own = Findings::default();
        Ok((check(link, &mut own)?, own))
    });
    let (done, own) = outcome.map_err(of_server)?;
    findings.append(own);
    Ok(done)
}

impl Live {
    pub fn open(
        mut settings: Settings,
        pipeline: &str,
        memory: SourceContext,
        findings: &mut Findings,
    ) -> Result<Self> {
        let mut root = Session::new(settings.login.clone(), memory.run.clone());
        root.link().map_err(of_server)?;
        let pdb = settings.login.pdb.as_deref();
        let server = root.persist(|link| Server::read(link, pdb)).map_err(of_server)??;
        findings.passed(format!("{} connects to {}", server.user, describe(&server.container)));
        if !examine(&mut root, findings, |link, findings| server.check_views(link, findings))? {
            return Err(of_server(anyhow!("the database cannot be checked without those views")));
        }
        let (mut session, dictionary) =
            (root.sibling(server.tenant()), Dictionary::new(&server.container));
        session.in_pdb = server.has_pdb();
        let database = session.persist(|link| server.database(link)).map_err(of_server)?;
        root.hold_to(database.incarnation);
        let can_mine =
            examine(&mut root, findings, |link, findings| server.check_database(link, findings))?;
        let mut miner = Miner::new(root, server.container.clone(), memory.folder.clone());
        if can_mine {
            try_mining(&mut miner, &server, findings);
        }

        let mut ledger = TableStates::load(&memory.notes).map_err(of_server)?;
        // In this order: what is open at `opened_at` began after the floor, or is among those listed.
        let (open_transactions, start, opened_at, listing) = (session.persist(|link| {
            let floor = logs::floor(link, link.now()?.0)?;
            let open = OpenTransactions::read(link)?;
            let start = match memory.notes.is_empty() {
                true => open.earliest_minable(link, floor)?,
                false => floor,
            };
            let start = first_scn(link, settings.start)?.min(start);
            Ok((open, start, link.now()?.0, dictionary.list(link)?))
        }))
        .map_err(of_server)?;
        let known: BTreeSet<&TableName> =
            listing.keys().chain(ledger.captured().keys()).chain(ledger.removed()).collect();
        settings.tables.bind(&Vec::from_iter(known), true).map_err(|error| {
            anyhow!(
                "{error:#} ({} sees only the tables that it has the grant SELECT on)",
                server.user
            )
        })?;
        let left_out = ledger.captured().iter().filter(|(name, _)| !settings.tables.has(name));
        for definition in left_out.map(|(_, note)| note.definition.clone()).collect::<Vec<_>>() {
            ledger.set_former_shape(Table::new(definition).map_err(of_server)?.shape);
        }
        ledger.retain(&settings.tables);

        let player =
            Player::new(pipeline, settings.tables.clone(), &database.header, memory.folder);
        let player = player.map_err(of_server)?;
        let place = Place { start, incarnation: database.incarnation, ..Place::default() };
        let mut live = Self {
            parts: Parts { settings, server, dictionary, miner, session, player },
            identity: database.identity,
            header: database.header,
            ledger,
            review: Review::default(),
            fresh: BTreeSet::new(),
            shapes: Vec::new(),
            opened_at,
            open_transactions,
            place,
            is_first_run: true,
        };
        live.load_tables(&listing, findings).map(|()| live)
    }

    fn load_tables(
        &mut self,
        listing: &BTreeMap<TableName, Stamp>,
        findings: &mut Findings,
    ) -> Result<()> {
        let Parts { settings, server, dictionary, session, player, .. } = &mut self.parts;
        let taken =
            || listing.keys().filter(|name| settings.tables.takes(&name.schema, &name.table));
        let present = examine(session, findings, |link, findings| {
            let present = dictionary.describe(link, taken())?;
            match (server.check_tables(link, &present, findings)?.len(), present.len()) {
                (0, 1) => findings.passed("its table can be read, and logs whole rows"),
                (0, count) => {
                    findings.passed(format!("{count} tables can be read, and log whole rows"))
                }
                _ => {}
            }
            Ok(present)
        })?;
        let present: BTreeMap<TableName, _> =
            present.into_iter().map(|own| (own.name(), own)).collect();
        for name in newcomers(listing, &settings.tables, &self.ledger) {
            // The stream takes up one whose targets must first be emptied under their old shape.
            if let (Some(definition), None) = (present.get(name), self.ledger.former_shape(name)) {
                self.ledger.add(name, Note::new(definition.clone(), self.opened_at));
                self.fresh.insert(name.clone());
            }
        }
        for (name, present) in &present {
            let Some(note) = self.ledger.get(name) else { continue };
            let definition = layout::with_defaults(note.definition.clone(), present);
            if definition != note.definition {
                self.ledger.edit(name)?.definition = definition;
            }
        }
        let catalog = &mut player.decoder.catalog;
        for (name, note) in self.ledger.captured() {
            catalog.define(note.definition.clone()).map_err(of_server)?;
            catalog.pasts.insert(name.clone(), note.past.clone());
            if let Some((own, stamp)) = present.get(name).zip(listing.get(name))
                && layout::is_same(own, &note.definition)
                && own.partition_ids.is_empty()
            {
                self.review.saw(name, stamp);
            }
        }
        // The rest of the pipeline file may already name what DDL is yet to bring.
        let mut shapes: BTreeMap<TableName, Shape> = BTreeMap::new();
        let present = present.into_values().map(|own| Ok(Table::new(own)?.shape));
        for shape in catalog.shapes().into_iter().map(Ok).chain(present) {
            unite(&mut shapes, shape.map_err(of_server)?);
        }
        self.shapes = shapes.into_values().collect();
        Ok(())
    }

    pub(super) fn check_retention(&mut self, findings: &mut Findings) -> Result<()> {
        let Parts { miner, server, settings, .. } = &mut self.parts;
        if let (Start::Scn(scn), true) = (settings.start, self.is_first_run) {
            ensure!(
                scn <= self.opened_at,
                "`start` names SCN {scn}, and the database is only at {}",
                self.opened_at
            );
        }
        let start = self.place.start;
        let covered = miner.session.persist(|link| {
            let threads = logs::list(link, start)?;
            if let Some(hole) =
                coverage::first_hole(&threads, start).filter(|hole| hole.scn <= self.opened_at)
            {
                return Err(lost(&hole).into());
            }
            let mut firsts = threads.iter().filter_map(|thread| thread.logs.values().next());
            let older: u64 = link.row(Sql::build(|sql| {
                format!(
                    "SELECT COUNT(*) FROM V$ARCHIVED_LOG WHERE STATUS = 'A' AND NEXT_CHANGE# <= {}",
                    sql.bind(start)
                )
            }))?;
            Ok(older == 0 && firsts.any(|log| log.online.is_none()))
        });
        match covered {
            Ok(false) => findings.passed(format!("the logs hold all redo from SCN {start} on")),
            Ok(true) => findings.warning(
                format!("SCN {start}, where mining begins, is in the oldest log that is left; keep logs for longer"),
                server.retention_fix(),
            ),
            Err(error) if error.is::<Doubt>() && self.is_first_run => findings.fault(
                format!(
                    "mining must begin at SCN {start}, and {}. Restore that log, or change `start`",
                    error.to_string().split(". ").next().unwrap_or_default()
                ),
                server.retention_fix(),
            ),
            Err(error) if error.is::<Doubt>() => findings.fault(error.to_string(), server.retention_fix()),
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

fn describe(container: &Container) -> String {
    match container {
        Container::Before12 | Container::NonCdb => "a database with no containers".into(),
        Container::Root(pdb) => format!("the root, and mines the PDB {pdb} from there"),
        Container::Pdb(pdb) => format!("the PDB {pdb}, and mines from inside it"),
    }
}

fn try_mining(miner: &mut Miner, server: &Server, findings: &mut Findings) {
    let faults = findings.faults().count();
    let tried = miner.try_out(|error| {
        let is_known = has_code(error, &NOT_GRANTED);
        if is_known {
            server.mining_not_granted(error, findings);
        }
        is_known
    });
    if findings.note(tried).is_some() && findings.faults().count() == faults {
        findings.passed("LogMiner runs");
    }
}

/// Where mining must begin for a `start` in the past. The server reads a log from its beginning
/// anyway, and that may hold the rest of a transaction which was open then.
fn first_scn(link: &Link, start: Start) -> Result<u64> {
    let Start::Scn(scn) = start else { return Ok(u64::MAX) };
    let threads = logs::list(link, scn)?;
    let firsts = threads.iter().filter_map(|thread| Some(thread.logs.values().next()?.first));
    Ok(firsts.max().map_or(scn, |first| first.min(scn)))
}
