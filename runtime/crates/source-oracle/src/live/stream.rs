//! The loop: rounds of copying and passes of mining, in turn. One thread sends all events, so a
//! chunk that is read at a fresh SCN is never older than a change that went before it.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow, ensure};
use cdc_core::RESYNC;
use cdc_core::observer::OpenTransaction;
use cdc_source_kit::FullRowTables;
use cdc_source_kit::snapshot::{self, Emitter, RoundOutcome, resync_table_remedy};
use jiff::Timestamp;
use jiff::fmt::temporal::DateTimeParser;
use plugin_sdk::TableName;
use tracing::warn;

use super::copy::Copier;
use super::courier::Courier;
use super::cursor::Cursor;
use super::miner::{Pass, Request};
use super::note::{Note, is_after_cut};
use super::orphans::Orphans;
use super::progress::Progress;
use super::recorder::Recorder;
use super::review::Review;
use super::staged::Fetched;
use super::{Parts, layout, logs};
use crate::decoder::Committed;
use crate::row::{Operation, Xid};
use crate::stop::Undeliverable;
use crate::transaction::Transaction;

/// Between passes, while changes come and while none do.
const BUSY_PAUSE: Duration = Duration::from_millis(20);
const IDLE_PAUSE: Duration = Duration::from_millis(500);
/// After a slow pass, so that the server has time for its own work.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const HEADROOM_INTERVAL: Duration = Duration::from_secs(60);

/// When the stream ends.
#[derive(Clone, Copy)]
pub enum End {
    Never,
    /// Once the tables are copied, and all that was committed by this SCN or by then is sent.
    Settled(u64),
    /// At this SCN, beyond which nothing is mined.
    At(u64),
}

pub struct Stream<'o> {
    pub(super) parts: Parts,
    pub(super) out: Emitter<'o, Progress, Note>,
    pub(super) recorder: &'o mut Recorder,
    pub(super) copier: Copier,
    pub(super) review: Review,
    whole: FullRowTables,
    /// What has been read since mining last began at the start SCN.
    cursor: Cursor,
    /// Where the last pass ended; `None` before the first.
    pub(super) reached: Option<u64>,
    /// DDL rows, packed, until their commit says that they are new.
    held: HashMap<Xid, Vec<Vec<u8>>>,
    orphans: Orphans,
    /// The XIDs that the tables' notes list as such.
    pub(super) unmined: HashSet<String>,
    end: End,
    pub(super) has_reached_end: bool,
    pause: Duration,
    next_pass: Instant,
    /// When the headroom is next asked for.
    headroom_due: Instant,
}

impl<'o> Stream<'o> {
    pub(super) fn new(
        parts: Parts,
        out: Emitter<'o, Progress, Note>,
        recorder: &'o mut Recorder,
        review: Review,
        whole: FullRowTables,
        end: End,
    ) -> Self {
        let (copier, cursor, held, orphans) = Default::default();
        let unmined =
            out.tables.captured().values().flat_map(|note| note.unmined.clone()).collect();
        Self {
            unmined,
            parts,
            out,
            recorder,
            end,
            has_reached_end: false,
            next_pass: Instant::now(),
            copier,
            review,
            whole,
            cursor,
            reached: None,
            held,
            orphans,
            pause: BUSY_PAUSE,
            headroom_due: Instant::now(),
        }
    }

    pub fn run(mut self) -> Result<()> {
        let limits = self.parts.settings.copy;
        snapshot::run(&mut self, limits).map_err(with_narrower_remedy)
    }

    /// Mines one pass when it is due. Until then, a snapshot goes on with its next round.
    pub(super) fn mine_when_due(&mut self, round: RoundOutcome) -> Result<()> {
        if round == RoundOutcome::ChunksRead && Instant::now() < self.next_pass {
            return Ok(());
        }
        self.out.flush()?;
        let shutdown = &self.out.batcher.run().shutdown;
        shutdown.sleep(self.next_pass.saturating_duration_since(Instant::now()))?;
        let (began, limit) =
            (Instant::now(), if let End::At(scn) = self.end { scn } else { u64::MAX });
        let is_behind = self.pass(limit)?;
        let pause = self.pause.max((began.elapsed() / 2).min(LONGEST_PAUSE));
        self.next_pass = Instant::now() + if is_behind { Duration::ZERO } else { pause };
        self.review_tables(began)?;
        self.out.flush()?;
        self.show_standing((!is_behind).then_some(began));
        let goal = match self.end {
            End::Never => return Ok(()),
            End::Settled(scn) => scn.max(self.copier.latest_scn),
            End::At(scn) => scn,
        };
        let is_there =
            self.reached.is_some_and(|scn| scn >= goal) || self.out.position.place.start > limit;
        self.has_reached_end = is_there && !self.out.tables.is_snapshotting();
        Ok(())
    }

    /// `caught_up` is when the last pass began, if it read to the end of the redo.
    fn show_standing(&mut self, caught_up: Option<Instant>) {
        let oldest = self.pinning_transactions().min_by_key(|(_, own)| own.first_scn);
        let observer = self.out.batcher.run().observer.clone();
        observer.oldest_transaction(oldest.map(|(xid, transaction)| OpenTransaction {
            id: xid.to_hex(),
            position: format!("SCN {}", transaction.first_scn),
            seen_at: Timestamp::now(),
        }));
        let time = caught_up.and_then(|began| Timestamp::now().checked_sub(began.elapsed()).ok());
        time.into_iter().for_each(|time| observer.read_until(time));
        if observer.is_active() && Instant::now() >= self.headroom_due {
            self.headroom_due = Instant::now() + HEADROOM_INTERVAL;
            let start = self.out.position.place.start;
            // A fault of the connection is left for the next pass to find.
            let headroom =
                self.parts.miner.session.link().and_then(|link| logs::headroom(link, start));
            let end =
                headroom.ok().flatten().and_then(|own| Timestamp::now().checked_add(own).ok());
            observer.logs_expire_at(end);
        }
    }

    /// The open transactions that a restart must mine from their beginning.
    fn pinning_transactions(&self) -> impl Iterator<Item = &(Xid, Transaction)> {
        let partial_until = self.out.position.place.partial_until;
        self.parts.player.decoder.open_transactions().filter(move |(xid, transaction)| {
            transaction.has_changes
                || self.held.contains_key(xid)
                || partial_until.is_some_and(|until| transaction.first_scn <= until)
        })
    }

    /// Forgets the open transactions, so that they are mined again with other tables.
    pub(super) fn rewind(&mut self) {
        self.parts.player.decoder.retain(|_, _| false);
        (self.cursor, self.reached, self.held, self.orphans) = Default::default();
    }

    /// Says whether there is more to read at once.
    fn pass(&mut self, limit: u64) -> Result<bool> {
        let (start, Parts { miner, player, .. }) = (self.out.position.place.start, &mut self.parts);
        let (reached, aliases) = (self.reached.unwrap_or(start), &self.review.aliases);
        let request = Request {
            start,
            reached,
            limit,
            cursor: &self.cursor,
            decoder: &player.decoder,
            aliases,
        };
        self.pause = IDLE_PAUSE.min(self.pause * 2);
        let Some(Pass { window, rows, offset }) = miner.pass(&request)? else { return Ok(false) };
        player.writer.clock = DateTimeParser::new().parse_time_zone(offset)?;

        self.out.position.begin_pass(rows.cursor.clone(), rows.lowest_commits);
        let mut numbers = 0..;
        let is_whole = rows.staged.read(|row| {
            self.out.batcher.run().shutdown.check()?;
            if self.lacks_beginning(row)? {
                return self.mine_earlier_logs(row).map(|()| false);
            }
            self.apply(numbers.next().unwrap_or_default(), row)?;
            Ok(!self.recorder.is_full())
        })?;
        if !is_whole {
            return Ok(false);
        }
        (self.cursor, self.reached) = (rows.cursor, Some(window.end));

        let Parts { session, player, .. } = &mut self.parts;
        if !window.is_cut && self.orphans.is_due(&player.decoder, window.floor) {
            session.persist(|link| self.orphans.look(link, &player.decoder, window.floor))?;
        }
        self.orphans.sweep(&mut player.decoder, window.floor, &mut self.out.position.place.orphans);
        let open = self.pinning_transactions().map(|(_, transaction)| transaction.first_scn);
        let start = open.fold(window.floor, u64::min);
        self.out.position.end_pass(window.end, start);
        Ok(window.is_cut)
    }

    fn apply(&mut self, number: u64, row: &Fetched) -> Result<()> {
        let (mined, decoder) = (row.mined(), &mut self.parts.player.decoder);
        match mined.operation {
            Operation::Commit if row.has_address() => return self.commit(number, row),
            Operation::Ddl => {
                decoder.transaction(&mined)?;
                self.held.entry(mined.xid()?).or_default().push(row.pack()?);
                return Ok(());
            }
            Operation::Rollback | Operation::Commit => _ = self.held.remove(&mined.xid()?),
            Operation::Start | Operation::ReplicationMarker => {}
            _ if decoder.catalog.table_of(&mined).is_some() => self.pause = BUSY_PAUSE,
            _ => {
                if matches!(row.seg_owner, "" | "UNKNOWN") || row.table_name.is_empty() {
                    self.out.position.place.nameless =
                        self.out.position.place.nameless.max(row.scn);
                }
                return Ok(());
            }
        }
        self.recorder.mined(row)?;
        decoder.feed(mined).map(drop)
    }

    fn commit(&mut self, number: u64, row: &Fetched) -> Result<()> {
        let xid = Xid::parse(row.xid)?;
        let held = self.held.remove(&xid).unwrap_or_default();
        if self.out.position.has_delivered(row) {
            self.parts.player.decoder.feed(row.heading())?;
            self.out.position.commit_done(number, row);
            return Ok(());
        }
        ensure!(
            !self.out.position.place.orphans.contains(&xid.to_hex()),
            "the transaction {} commits at SCN {}, after Oracle had shown it as ended; {RESYNC}",
            xid.to_hex(),
            row.scn
        );
        self.follow_unmined(row)?;
        let mut statements = Vec::new();
        for ddl in &held {
            statements.extend(self.take_ddl(&Fetched::unpack(ddl)?, row.scn)?);
        }
        let commit = self.parts.player.decoder.feed(row.heading())?;
        let outcome =
            commit.map_or(Ok(()), |commit| self.deliver(row, &commit, !statements.is_empty()));
        match outcome {
            // That is what a report of the fault needs.
            Err(error) if self.recorder.is_enabled() && error.is::<Undeliverable>() => {
                self.out.batcher.run().shutdown.check()?;
                warn!("a replay will stop here: {error:#}");
            }
            outcome => outcome?,
        }
        self.recorder.mined(row)?;
        statements.iter().try_for_each(|statement| self.follow_ddl(statement, row.scn))?;
        self.out.position.commit_done(number, row);
        self.out.flush_if_full(true)
    }

    fn deliver(&mut self, row: &Fetched, commit: &Committed, has_ddl: bool) -> Result<()> {
        let outcome = {
            let Parts { player, session, dictionary, settings, .. } = &mut self.parts;
            let whole = self.whole.selectors();
            let tables = (&*settings.tables.text, whole.as_slice());
            let mut courier =
                Courier::new(row, &mut self.out, self.recorder, (session, *dictionary), tables);
            let outcome = player.deliver(commit, &mut courier);
            // Either may end the batch before the commit is done.
            if outcome.is_err() || has_ddl {
                courier.note_progress();
            }
            outcome
        };
        let Err(error) = outcome else { return Ok(()) };
        let lacks_layout = |name: &&TableName| {
            let note = self.out.tables.get(name);
            is_after_cut(&self.out.tables, name, row.scn)
                && note.is_some_and(|note| layout::has_unknown_position(&note.definition))
        };
        let table = error.downcast_ref::<Undeliverable>().map(|fault| &fault.table);
        let Some(name) = table.filter(lacks_layout) else { return Err(error) };
        self.copy_again_after(
            name,
            row.scn,
            "its columns between two DDL statements are not known",
        )?;
        // The rest goes with other tables than what was sent.
        if let Some(within) = self.out.position.place.within.get_mut(row.xid) {
            within.tables.clear();
        }
        self.deliver(row, commit, has_ddl)
    }
}

/// A live source can copy one table again.
fn with_narrower_remedy(error: Error) -> Error {
    match error.downcast_ref() {
        Some(Undeliverable { table, cause }) => anyhow!("{cause}. {}", resync_table_remedy(table)),
        None => error,
    }
}
