//! Sends a committed transaction's rows. At every point the position says how many have been sent.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use anyhow::{Error, Result, anyhow, ensure};
use cdc_core::{RESYNC, Stopped};
use cdc_source_kit::snapshot::resync_table_remedy;
use plugin_sdk::TableName;

use super::{MysqlStream, is_transient};
use crate::binlog::{
    EventRole, QueryEvent, RowLayout, RowsEvent, TableMap, Transaction, TransactionEnd,
};
use crate::events::EventOrigin;
use crate::position::{FileOffset, PartialTransaction};
use crate::sql::Statement;
use crate::table_state::record_bad_dates;

struct DeliveryState<'d> {
    name: String,
    start: &'d FileOffset,
    /// What an earlier try has sent, less the rows that have been skipped since.
    sent: Option<PartialTransaction>,
    /// By table id.
    layouts: HashMap<u64, Option<Rc<RowLayout>>>,
    /// The tables that statements have written to.
    rewritten: BTreeSet<TableName>,
}

impl MysqlStream<'_> {
    pub(super) fn process_transaction(
        &mut self,
        mut transaction: Transaction,
        end: &FileOffset,
    ) -> Result<()> {
        let (gtid, executed) = (transaction.gtid.clone(), self.emitter.position.gtids.as_ref());
        if executed.zip(gtid.as_ref()).is_some_and(|(set, gtid)| set.definitely_contains(gtid)) {
            return Ok(());
        }
        if let Some(partial) = &self.emitter.position.partial {
            ensure!(
                partial.transaction == transaction.name(),
                "the transaction {} is half delivered, and this server has {} before it. Go back \
                 to the last server until it is done, or {RESYNC}",
                partial.transaction,
                transaction.name()
            );
        }
        if let Some(round_changes) = &mut self.round_changes {
            round_changes.begin_transaction(
                end,
                matches!(transaction.ending, TransactionEnd::CommitPrepared(_)),
            );
        }
        match transaction.ending.clone() {
            TransactionEnd::Commit => self.deliver(&transaction)?,
            TransactionEnd::Prepare(xid) => _ = self.prepared.insert(xid, transaction),
            TransactionEnd::RollBackPrepared(xid) => _ = self.prepared.remove(&xid),
            TransactionEnd::CommitPrepared(xid) => {
                transaction.events = self.take_prepared(&xid, &transaction.start)?;
                self.deliver(&transaction)?;
            }
        }
        let position = &mut self.emitter.position;
        position.partial = None;
        match (&mut position.gtids, &gtid) {
            (Some(set), Some(gtid)) => set.add(gtid),
            (set, _) => *set = None,
        }
        Ok(())
    }

    fn deliver(&mut self, transaction: &Transaction) -> Result<()> {
        let name = transaction.name();
        let Transaction { gtid, start, millis, events, .. } = transaction;
        if events.size() == 0 {
            return Ok(());
        }
        let origin = EventOrigin::Transaction { name: &name, gtid: gtid.as_ref(), millis: *millis };
        self.writer.set_origin(origin, start)?;
        let (sent, (layouts, rewritten)) =
            (self.emitter.position.partial.clone(), Default::default());
        let mut delivery = DeliveryState { name, start, sent, layouts, rewritten };
        events.for_each(|role, kind, data| match role {
            EventRole::Query | EventRole::ThreadSpecificQuery => {
                let statement = match (role, self.parse_statement(&QueryEvent::parse(kind, data)?)?)
                {
                    (EventRole::ThreadSpecificQuery, Statement::Truncate(table)) => {
                        Statement::MayTruncate(table)
                    }
                    (_, statement) => statement,
                };
                self.process_statement(statement, &mut delivery)
            }
            EventRole::Rows => self.send_changes(kind, data, &mut delivery),
            EventRole::TableMap => {
                let map = TableMap::parse(data)?;
                let layout = self.layout(&map, delivery.start)?;
                delivery.layouts.insert(map.id, layout);
                Ok(())
            }
        })?;
        delivery.rewritten.iter().try_for_each(|name| self.reread_rows(name))
    }

    fn process_statement(
        &mut self,
        statement: Statement,
        delivery: &mut DeliveryState,
    ) -> Result<()> {
        match statement {
            Statement::Write { table, schemas } => {
                delivery.rewritten.extend(self.tables_written_by(
                    table,
                    schemas,
                    delivery.start,
                )?);
            }
            // DDL comes before any rows, so an earlier try has applied it.
            _ if delivery.sent.is_some() => {}
            statement => {
                self.apply_statement(statement)?;
                delivery.partial(&mut self.emitter.position.partial);
            }
        }
        Ok(())
    }

    fn send_changes(&mut self, kind: u8, data: &[u8], delivery: &mut DeliveryState) -> Result<()> {
        let Some(Some(layout)) = delivery.layouts.get(&RowsEvent::table_id(data)?).cloned() else {
            return Ok(());
        };
        let (table, start) = (&layout.table, delivery.start);
        let locate = |error| with_resync_remedy(error, &table.name, start);
        let mut round_changes =
            self.round_changes.as_mut().and_then(|changes| changes.record_change(&table.name));
        // Until a keyless table is copied, its changes have no rows to apply to.
        let awaits_snapshot = table.definition.key.is_empty()
            && self.emitter.tables.get(&table.name).is_some_and(|state| state.snapshot.is_some());
        let mut rows = RowsEvent::parse(kind, data, &layout).map_err(locate)?;
        while !rows.is_done() {
            let mut keys = round_changes.is_some().then(Vec::new);
            let (op, images) = (rows.op, |line: &mut String| rows.write_next(line, keys.as_mut()));
            let line = self.writer.change(op, &table.names, images).map_err(locate)?;
            round_changes
                .iter_mut()
                .for_each(|changes| changes.add_keys(keys.take().unwrap_or_default()));
            if let Some(left @ 1..) = delivery.sent.as_mut().map(|sent| sent.count(&table.name)) {
                *left -= 1;
                continue;
            }
            if !awaits_snapshot {
                self.emitter.batcher.push_change(line)?;
            }
            *delivery.partial(&mut self.emitter.position.partial).count(&table.name) += 1;
            self.emitter.flush_if_full(false)?;
        }
        record_bad_dates(&mut self.emitter.tables, table)
    }
}

impl DeliveryState<'_> {
    fn partial<'w>(
        &self,
        partial: &'w mut Option<PartialTransaction>,
    ) -> &'w mut PartialTransaction {
        partial.get_or_insert_with(|| PartialTransaction {
            transaction: self.name.clone(),
            rows: Vec::new(),
        })
    }
}

/// Adds the table, the offset and the remedy to the error of a change that cannot be decoded.
pub fn with_resync_remedy(error: Error, table: &TableName, at: &FileOffset) -> Error {
    if is_transient(&error) || error.is::<Stopped>() {
        error
    } else {
        anyhow!("{table}, binlog {at}: {error:#}. {}", resync_table_remedy(table))
    }
}
