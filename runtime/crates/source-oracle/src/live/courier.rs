//! Takes one live commit's changes to the outlet, and reads rows again for them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow};
use cdc_core::config::TableSelector;
use cdc_source_kit::snapshot::Emitter;
use tracing::info;

use super::dictionary::Dictionary;
use super::faults::{Action, action, brief, has_code};
use super::layout;
use super::link::{Link, Session};
use super::note::{Note, is_after_cut};
use super::progress::{Progress, Within};
use super::recorder::Recorder;
use super::select::{Selection, Values};
use super::staged::Fetched;
use crate::commit::Recipient;
use crate::reread::{Request, Reread, Rereader, When};
use crate::stop::stop;
use crate::table::Table;

/// The undo is gone, or the table was altered since.
const NO_FLASHBACK: [u32; 8] = [1555, 1466, 1410, 8103, 8180, 8181, 22924, 30052];

pub struct Courier<'c, 'o> {
    commit: &'c Fetched<'c>,
    out: &'c mut Emitter<'o, Progress, Note>,
    recorder: &'c mut Recorder,
    session: &'c mut Session,
    dictionary: Dictionary,
    tables: &'c str,
    whole: &'c [TableSelector],
    /// What an earlier run sent of this transaction.
    earlier: Within,
    /// How many changes have gone by, for each table by its object id.
    counts: BTreeMap<u64, u64>,
    /// The object ids of the tables that were found under their names after a read.
    named: BTreeSet<u64>,
}

impl<'c, 'o> Courier<'c, 'o> {
    /// `tables` is the text of the source's `tables`.
    pub fn new(
        commit: &'c Fetched<'c>,
        out: &'c mut Emitter<'o, Progress, Note>,
        recorder: &'c mut Recorder,
        (session, dictionary): (&'c mut Session, Dictionary),
        (tables, whole): (&'c str, &'c [TableSelector]),
    ) -> Self {
        let earlier = out.position.place.within.get(commit.xid).cloned().unwrap_or_default();
        let (counts, named) = Default::default();
        Self { commit, out, recorder, session, dictionary, tables, whole, earlier, counts, named }
    }

    /// Makes the position say how far the transaction has got.
    pub fn note_progress(&mut self) {
        let mut counts = self.counts.clone();
        let is_kept = |id: &u64| self.earlier.tables == self.tables || self.is_keyless(*id);
        for (id, earlier) in self.earlier.counts.iter().filter(|(id, _)| is_kept(id)) {
            let count = counts.entry(*id).or_default();
            *count = (*count).max(*earlier);
        }
        let within = Within { tables: self.tables.into(), counts };
        self.out.position.place.within.insert(self.commit.xid.into(), within);
    }

    fn is_keyless(&self, id: u64) -> bool {
        let mut definitions = self.out.tables.captured().values().map(|note| &note.definition);
        definitions.any(|own| own.object_id == Some(id) && own.primary_key.is_empty())
    }

    /// With other tables the pieces are cut elsewhere, which may merge changes in other ways. A
    /// table with a key can take them all again.
    fn is_repeating(&self, table: &Table) -> bool {
        !self.earlier.counts.is_empty()
            && self.earlier.tables != self.tables
            && !table.key.is_empty()
    }
}

fn id(table: &Table) -> u64 {
    table.definition.object_id.unwrap_or(0)
}

impl Recipient for Courier<'_, '_> {
    fn takes(&self, table: &Table) -> bool {
        is_after_cut(&self.out.tables, &table.shape.name, self.commit.scn)
    }

    fn has(&mut self, table: &Table) -> Result<bool> {
        if self.out.batcher.is_full(false) {
            self.note_progress();
            self.out.flush()?;
        }
        let sent = self.earlier.counts.get(&id(table)).filter(|_| !self.is_repeating(table));
        let count = self.counts.entry(id(table)).or_default();
        let has = sent.is_some_and(|sent| *count < *sent)
            || self.out.tables.awaits_truncate(&table.shape.name);
        *count += u64::from(has);
        Ok(has)
    }

    fn send(&mut self, table: &Table, event: Option<&str>) -> Result<()> {
        event.map(|event| self.out.batcher.change(event)).transpose()?;
        *self.counts.entry(id(table)).or_default() += 1;
        self.recorder.count_row();
        Ok(())
    }
}

impl Rereader for Courier<'_, '_> {
    fn can_reread(&self, table: &Table) -> bool {
        !table.key.is_empty()
    }

    fn needs_whole_rows(&self, table: &Table) -> bool {
        let name = &table.shape.name;
        let note = self.out.tables.get(name);
        note.is_some_and(|note| note.copy.is_some() || self.commit.scn <= note.whole_until)
            || self.whole.iter().any(|tables| tables.takes(&name.schema, &name.table))
            || self.is_repeating(table)
    }

    fn reread(&mut self, request: &Request) -> Result<Reread> {
        let (table, commit_scn, dictionary) = (request.table, self.commit.scn, self.dictionary);
        let outcome = self.session.persist(|link| match read(link, request, commit_scn) {
            Err(error) if action(&error) == Action::Stop => {
                let present = dictionary.find(link, id(table))?;
                if !present.is_some_and(|present| layout::is_same(&present, &table.definition)) {
                    return Ok(None);
                }
                Err(stop(
                    table,
                    request.scn,
                    &anyhow!("cannot read a row again: {}", brief(&error)),
                ))
            }
            outcome => outcome,
        })?;
        let Some((found, read_at)) = outcome else { return Ok(Reread::Unknown) };
        // The query goes by name, which another table may have taken since the commit.
        if !self.named.contains(&id(table)) {
            let holder =
                self.session.persist(|link| dictionary.object_id(link, &table.shape.name))?;
            if holder != table.definition.object_id {
                return Ok(Reread::Unknown);
            }
            self.named.insert(id(table));
        }
        self.recorder.read(request, found.as_ref())?;
        if found.is_none() && request.when == When::AfterCommit {
            let note = self.out.tables.edit(&table.shape.name)?;
            note.whole_until = note.whole_until.max(read_at);
        }
        Ok(found.map_or(Reread::Gone, Reread::Found))
    }

    fn is_live(&self) -> bool {
        true
    }

    fn copy_again(&mut self, table: &Table) -> Result<bool> {
        let name = &table.shape.name;
        info!("{name} will be copied again, as a row of SCN {} cannot be read", self.commit.scn);
        self.out.tables.restart_snapshot(name)?;
        Ok(true)
    }
}

/// The row if there is one, and an SCN by which it was read. `None` where that time is out of reach.
fn read(link: &Link, request: &Request, commit_scn: u64) -> Result<Option<(Option<Values>, u64)>> {
    let selection = Selection::new(request.table, |index| request.columns.contains(&index));
    let read_as_of = |scn: Option<u64>| {
        let mut found = None;
        selection.read(link, &selection.row(scn, request.key)?, |values| {
            found = Some(values.clone());
            Ok(())
        })?;
        let is_dated = found.is_some() || scn.is_some();
        Ok(Some((found, if is_dated { commit_scn } else { link.now()?.0 })))
    };
    let is_old = request.when == When::BeforeCommit;
    // Later, another row may have the ROWID.
    let is_exact = is_old || request.table.key.is_empty();
    match read_as_of(Some(commit_scn - u64::from(is_old))) {
        Err(error) if has_code(&error, &NO_FLASHBACK) && is_exact => Ok(None),
        Err(error) if has_code(&error, &NO_FLASHBACK) => read_as_of(None),
        outcome => outcome,
    }
}
