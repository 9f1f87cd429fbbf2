//! Sends a committed transaction's rows. At every point the position says how many have gone.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use anyhow::{Error, Result, anyhow, ensure};
use cdc_core::{RESYNC, Stopped};
use cdc_source_kit::snapshot::resync_table_remedy;
use plugin_sdk::TableName;

use super::{Stream, passes};
use crate::binlog::{Ending, Entry, Layout, Query, Rows, TableMap, Transaction};
use crate::events::Cause;
use crate::note::record_bad_dates;
use crate::place::{Location, Within};
use crate::sql::Statement;

struct Delivery<'d> {
    name: String,
    start: &'d Location,
    /// What an earlier try has sent, less the rows that have been passed over since.
    sent: Option<Within>,
    /// By table id.
    layouts: HashMap<u64, Option<Rc<Layout>>>,
    /// The tables that statements have written to.
    rewritten: BTreeSet<TableName>,
}

impl Stream<'_> {
    pub(super) fn take(&mut self, mut transaction: Transaction, end: &Location) -> Result<()> {
        let (gtid, gone_by) = (transaction.gtid.clone(), self.out.position.gtids.as_ref());
        if gone_by.zip(gtid.as_ref()).is_some_and(|(set, gtid)| set.surely_has(gtid)) {
            return Ok(());
        }
        if let Some(within) = &self.out.position.within {
            ensure!(
                within.transaction == transaction.name(),
                "the transaction {} is half delivered, and this server has {} before it. Go back \
                 to the last server until it is done, or {RESYNC}",
                within.transaction,
                transaction.name()
            );
        }
        if let Some(history) = &mut self.history {
            history.begin_transaction(end, matches!(transaction.ending, Ending::CommitPrepared(_)));
        }
        match transaction.ending.clone() {
            Ending::Commit => self.deliver(&transaction)?,
            Ending::Prepare(xid) => _ = self.prepared.insert(xid, transaction),
            Ending::RollBackPrepared(xid) => _ = self.prepared.remove(&xid),
            Ending::CommitPrepared(xid) => {
                transaction.entries = self.take_prepared(&xid, &transaction.start)?;
                self.deliver(&transaction)?;
            }
        }
        let place = &mut self.out.position;
        place.within = None;
        match (&mut place.gtids, &gtid) {
            (Some(set), Some(gtid)) => set.add(gtid),
            (set, _) => *set = None,
        }
        Ok(())
    }

    fn deliver(&mut self, transaction: &Transaction) -> Result<()> {
        let name = transaction.name();
        let Transaction { gtid, start, millis, entries, .. } = transaction;
        if entries.size() == 0 {
            return Ok(());
        }
        let cause = Cause::Transaction { name: &name, gtid: gtid.as_ref(), millis: *millis };
        self.writer.set_cause(cause, start)?;
        let (sent, (layouts, rewritten)) = (self.out.position.within.clone(), Default::default());
        let mut delivery = Delivery { name, start, sent, layouts, rewritten };
        entries.each(|entry, kind, data| match entry {
            Entry::Query | Entry::PrivateQuery => {
                let statement = match (entry, self.read_statement(&Query::parse(kind, data)?)?) {
                    (Entry::PrivateQuery, Statement::Truncate(table)) => {
                        Statement::MayTruncate(table)
                    }
                    (_, statement) => statement,
                };
                self.take_statement(statement, &mut delivery)
            }
            Entry::Rows => self.send_changes(kind, data, &mut delivery),
            Entry::TableMap => {
                let map = TableMap::parse(data)?;
                let layout = self.layout(&map, delivery.start)?;
                delivery.layouts.insert(map.id, layout);
                Ok(())
            }
        })?;
        delivery.rewritten.iter().try_for_each(|name| self.replace(name))
    }

    fn take_statement(&mut self, statement: Statement, delivery: &mut Delivery) -> Result<()> {
        match statement {
            Statement::Write { table, schemas } => {
                delivery.rewritten.extend(self.written_to(table, schemas, delivery.start)?);
            }
            // DDL comes before any rows, so an earlier try has followed it.
            _ if delivery.sent.is_some() => {}
            statement => {
                self.follow(statement)?;
                delivery.within(&mut self.out.position.within);
            }
        }
        Ok(())
    }

    fn send_changes(&mut self, kind: u8, data: &[u8], delivery: &mut Delivery) -> Result<()> {
        let Some(Some(layout)) = delivery.layouts.get(&Rows::table_id(data)?).cloned() else {
            return Ok(());
        };
        let (table, start) = (&layout.table, delivery.start);
        let locate = |error| undeliverable(error, &table.name, start);
        let mut history = self.history.as_mut().and_then(|own| own.touch(&table.name));
        // Until such a table is copied, its changes have no rows to go by.
        let awaits_cut = table.definition.key.is_empty()
            && self.out.tables.get(&table.name).is_some_and(|note| note.copy.is_some());
        let mut rows = Rows::parse(kind, data, &layout).map_err(locate)?;
        while !rows.is_done() {
            let mut keys = history.is_some().then(Vec::new);
            let (op, images) = (rows.op, |line: &mut String| rows.write_next(line, keys.as_mut()));
            let line = self.writer.change(op, &table.names, images).map_err(locate)?;
            history.iter_mut().for_each(|own| own.note(keys.take().unwrap_or_default()));
            if let Some(left @ 1..) = delivery.sent.as_mut().map(|own| own.count(&table.name)) {
                *left -= 1;
                continue;
            }
            if !awaits_cut {
                self.out.batcher.change(line)?;
            }
            *delivery.within(&mut self.out.position.within).count(&table.name) += 1;
            self.out.flush_if_full(false)?;
        }
        record_bad_dates(&mut self.out.tables, table)
    }
}

impl Delivery<'_> {
    fn within<'w>(&self, within: &'w mut Option<Within>) -> &'w mut Within {
        within.get_or_insert_with(|| Within { transaction: self.name.clone(), rows: Vec::new() })
    }
}

/// For a change that cannot be read.
pub fn undeliverable(error: Error, table: &TableName, at: &Location) -> Error {
    if passes(&error) || error.is::<Stopped>() {
        error
    } else {
        anyhow!("{table}, binlog {at}: {error:#}. {}", resync_table_remedy(table))
    }
}
