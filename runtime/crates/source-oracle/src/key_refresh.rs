//! Refreshes from the database each key that a transaction has touched, in the tables for which the
//! redo does not say which changes were rolled back.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Result, anyhow};
use plugin_sdk::TableName;

use crate::delivery::ChangeConsumer;
use crate::entries::EntryFault;
use crate::image::{RereadNeed, RowChange, ValueBuffer};
use crate::transaction::Transaction;
use crate::unreadable_change::unreadable_change;

const UNMATCHED: &str = "a change was rolled back, and the redo does not show which";

/// The tables whose changes cannot be trusted, each with the cause.
pub struct UntrustedTables(BTreeMap<TableName, &'static str>);

impl UntrustedTables {
    pub fn find(transaction: &Transaction, consumer: &impl ChangeConsumer) -> Result<Self> {
        let mut tables = BTreeMap::new();
        for undo in transaction.unmatched_undos().filter(|undo| consumer.wants(&undo.table)) {
            let can_reread = consumer.can_reread(&undo.table);
            let cause = match undo.fault {
                None if can_reread || transaction.started || consumer.is_live() => UNMATCHED,
                // The undone change came before the capture.
                None => continue,
                Some(EntryFault::LobUndone) if can_reread => EntryFault::LobUndone.cause(),
                // The entries that this undo has left stop the run, unless they were undone in
                // turn.
                Some(EntryFault::LobUndone) => continue,
                Some(fault) => {
                    return Err(unreadable_change(&undo.table, undo.scn, &anyhow!(fault.cause())));
                }
            };
            tables.insert(undo.table.shape.name.clone(), cause);
        }
        Ok(Self(tables))
    }

    pub fn has(&self, change: &RowChange) -> bool {
        self.0.contains_key(&change.table.shape.name)
    }

    /// Removes these tables' changes, and returns one change for each key, with only that key's
    /// values.
    pub fn take_refreshes(
        &self,
        changes: &mut Vec<RowChange>,
        values: &ValueBuffer,
    ) -> Vec<RowChange> {
        let (mut refreshes, mut seen) = (Vec::new(), HashSet::new());
        for RowChange { table, before, after, scn, .. } in
            changes.extract_if(.., |change| self.has(change))
        {
            for mut image in before.into_iter().chain(after) {
                if !seen.insert((table.shape.name.clone(), values.identity(&table, &image))) {
                    continue;
                }
                for (index, value) in image.iter_mut().enumerate() {
                    value.take_if(|_| !table.key.contains(&index));
                }
                let (before, after) = (Some(image.clone()), Some(image));
                let reread_need = RereadNeed::Required(self.0[&table.shape.name].into());
                refreshes.push(RowChange {
                    table: table.clone(),
                    before,
                    after,
                    scn,
                    row_id: None,
                    reread_need,
                });
            }
        }
        refreshes
    }
}
