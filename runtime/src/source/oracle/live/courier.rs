//! Takes one live commit's changes to the outlet, and reads LOBs again for them.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};

use super::dispatch::Dispatch;
use super::faults::{brief, has_code};
use super::link::Session;
use super::progress::Within;
use super::select::Selection;
use super::staged::Fetched;
use crate::config::Selector;
use crate::source::oracle::column::ColumnDefinition;
use crate::source::oracle::commit::Recipient;
use crate::source::oracle::reread::{Reread, Rereader};
use crate::source::oracle::stop::stop;
use crate::source::oracle::table::Table;

/// The undo is gone, or the table was altered since.
const NO_FLASHBACK: [u32; 8] = [1555, 1466, 1410, 8103, 8180, 8181, 22924, 30052];
/// The column or the table is gone.
const NO_COLUMN: [u32; 2] = [904, 942];

pub struct Courier<'c, 'o> {
    commit: &'c Fetched<'c>,
    out: &'c mut Dispatch<'o>,
    session: &'c mut Session,
    tables: &'c str,
    whole: &'c [Selector],
    /// What an earlier run sent of this transaction.
    earlier: Within,
    /// How many changes have gone by, for each table by its object id.
    counts: BTreeMap<u64, u64>,
}

impl<'c, 'o> Courier<'c, 'o> {
    /// `tables` is the text of the source's `tables`.
    pub fn new(
        commit: &'c Fetched<'c>,
        out: &'c mut Dispatch<'o>,
        session: &'c mut Session,
        (tables, whole): (&'c str, &'c [Selector]),
    ) -> Self {
        let earlier = out.progress.place.within.get(commit.xid).cloned().unwrap_or_default();
        Self { commit, out, session, tables, whole, earlier, counts: BTreeMap::new() }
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
        self.out.progress.place.within.insert(self.commit.xid.into(), within);
    }

    fn is_keyless(&self, id: u64) -> bool {
        let mut definitions = self.out.ledger.notes().values().map(|note| &note.definition);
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
        self.out.ledger.counts(&table.shape.name, self.commit.scn)
    }

    fn has(&mut self, table: &Table) -> Result<bool> {
        if self.out.outlet.is_full(false) {
            self.note_progress();
            self.out.flush()?;
        }
        let sent = self.earlier.counts.get(&id(table)).filter(|_| !self.is_repeating(table));
        let count = self.counts.entry(id(table)).or_default();
        let has = sent.is_some_and(|sent| *count < *sent);
        *count += u64::from(has);
        Ok(has)
    }

    fn send(&mut self, table: &Table, event: Option<&str>) -> Result<()> {
        event.map(|event| self.out.outlet.change(event)).transpose()?;
        *self.counts.entry(id(table)).or_default() += 1;
        self.out.recorder.iter_mut().for_each(|recorder| recorder.count_row());
        Ok(())
    }
}

impl Rereader for Courier<'_, '_> {
    fn can_reread(&self, table: &Table) -> bool {
        !table.key.is_empty() && table.has_lobs()
    }

    fn needs_whole_rows(&self, table: &Table) -> bool {
        let name = &table.shape.name;
        let note = self.out.ledger.notes().get(name);
        note.is_some_and(|note| note.copy.is_some() || self.commit.scn <= note.whole_until)
            || self.whole.iter().any(|tables| tables.takes(&name.schema, &name.table))
            || self.is_repeating(table)
    }

    fn reread(&mut self, table: &Table, key: &[&str], scn: u64) -> Result<Reread> {
        let selection = Selection::new(table, ColumnDefinition::is_out_of_line);
        let (found, read_at) = self.session.persist(|link| {
            let read = |scn: Option<u64>| {
                let mut found = None;
                selection.read(link, &selection.row(scn, key)?, |values| {
                    found = Some(values.clone());
                    Ok(())
                })?;
                let is_dated = found.is_some() || scn.is_some();
                anyhow::Ok((found, if is_dated { self.commit.scn } else { link.now()?.0 }))
            };
            let outcome = match read(Some(self.commit.scn)) {
                Err(error) if has_code(&error, &NO_FLASHBACK) => read(None),
                outcome => outcome,
            };
            outcome.map_err(|error| {
                match has_code(&error, &NO_COLUMN) || !error.is::<oracle::Error>() {
                    true => {
                        stop(table, scn, &anyhow!("cannot read a LOB again: {}", brief(&error)))
                    }
                    false => error,
                }
            })
        })?;
        self.out.record(|recorder| recorder.lobs(table, key, found.as_ref()))?;
        if found.is_none() {
            let note = self.out.ledger.edit(&table.shape.name)?;
            note.whole_until = note.whole_until.max(read_at);
        }
        Ok(found.map_or(Reread::Gone, Reread::Found))
    }
}
