//! Completes a change whose redo is partial or uncertain, by reading its row again.

use anyhow::{Result, anyhow};
use plugin_sdk::Value;

use crate::image::{RereadNeed, RowChange, RowImage, ValueBuffer};
use crate::sent_rows::SentRows;
use crate::table::{CapturedTable, Field};
use crate::unreadable_change::unreadable_change;

#[derive(Clone)]
pub enum RereadResult {
    /// The row cannot be read.
    Unknown,
    /// No row has the key at that time.
    Gone,
    /// The JSON of some columns, by their index.
    Found(Vec<(usize, String)>),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReadTime {
    /// Exactly as the transaction found the row.
    BeforeCommit,
    /// At the commit or later. The changes up to that time correct any value that is too new.
    AfterCommit,
}

pub struct RereadRequest<'r> {
    pub table: &'r CapturedTable,
    /// The JSON of each key column; in a keyless table, of the ROWID.
    pub key: &'r [String],
    pub columns: &'r [usize],
    pub when: ReadTime,
    /// The SCN of the change.
    pub scn: u64,
}

pub trait Rereader {
    /// Whether the table's rows can be read by their primary key.
    fn can_reread(&self, table: &CapturedTable) -> bool;

    /// Whether this commit's changes to the table must carry even the LOBs that they leave alone.
    fn needs_whole_rows(&self, table: &CapturedTable) -> bool;

    fn reread(&mut self, request: &RereadRequest) -> Result<RereadResult>;

    /// False for a capture, which has only what was read when it was recorded.
    fn is_live(&self) -> bool {
        false
    }

    /// Schedules a truncate and a new snapshot in place of the table's further changes. Returns
    /// false if that is not possible.
    fn copy_again(&mut self, _: &CapturedTable) -> Result<bool> {
        Ok(false)
    }
}

/// Completes one transaction's changes, in the order in which they are sent.
pub struct ChangeCompleter<'c, R> {
    pub rereader: &'c mut R,
    pub sent: &'c mut SentRows,
    pub values: &'c mut ValueBuffer,
    /// The change gives only a key, under which there may have been no row.
    pub is_refresh: bool,
}

/// The key by which to read a row. `None` in a keyless table if the ROWID is a placeholder.
pub fn row_key(change: &RowChange, image: &RowImage, values: &ValueBuffer) -> Option<Vec<String>> {
    if change.table.key.is_empty() {
        return Some(vec![Value::from(change.row_id?.as_str()).json().into()]);
    }
    let json = |index: &usize| values.get(image, *index).unwrap_or("null").to_owned();
    Some(change.table.key.iter().map(json).collect())
}

fn columns(table: &CapturedTable, wanted: impl Fn(usize, &Field) -> bool) -> Vec<usize> {
    (0..table.fields.len()).filter(|index| wanted(*index, &table.fields[*index])).collect()
}

impl<R: Rereader> ChangeCompleter<'_, R> {
    /// Returns `None` if the change needs no event.
    pub fn complete(&mut self, mut change: RowChange) -> Result<Option<RowChange>> {
        let lacks = |image: &Option<RowImage>| image.iter().flatten().any(Option::is_none);
        if change.reread_need.is_needed() || lacks(&change.before) || lacks(&change.after) {
            let is_kept = self.complete_old(&mut change)? && self.complete_new(&mut change)?;
            if !is_kept || (change.before.is_none() && change.after.is_none()) {
                return Ok(None);
            }
        }
        self.record_sent(&change);
        Ok(Some(change))
    }

    /// Remembers a change that has been sent.
    pub fn record_sent(&mut self, change: &RowChange) {
        if self.is_refresh || change.table.hides_defaults() {
            let kept = columns(&change.table, |_, field| self.reads_old(field));
            self.sent.record(change, &kept, self.values);
        }
    }

    fn reads_old(&self, field: &Field) -> bool {
        field.is_scalar() && (self.is_refresh || field.hides_default)
    }

    /// Returns false if a new snapshot replaces the change.
    fn complete_old(&mut self, change: &mut RowChange) -> Result<bool> {
        let (table, scn) = (change.table.clone(), change.scn);
        let Some(before) = &change.before else { return Ok(true) };
        let is_missing =
            |index: usize, field: &Field| self.reads_old(field) && before[index].is_none();
        let mut missing = columns(&table, is_missing);
        if missing.is_empty() {
            return Ok(true);
        }
        let mut found = RereadResult::Unknown;
        if let Some(key) = &row_key(change, before, self.values) {
            let request = RereadRequest {
                table: &table,
                key,
                columns: &missing,
                when: ReadTime::BeforeCommit,
                scn,
            };
            let sent = self.sent.get(&table.shape.name, key);
            found = sent.map_or_else(|| self.rereader.reread(&request), Ok)?;
        }
        match found {
            RereadResult::Gone if self.is_refresh => change.before = None,
            RereadResult::Gone | RereadResult::Unknown => {}
            RereadResult::Found(cells) => {
                for (index, json) in cells {
                    let Some(position) = missing.iter().position(|column| *column == index) else {
                        continue;
                    };
                    missing.swap_remove(position);
                    let value = Some(self.values.add_json(&json));
                    let after = change.after.as_mut().filter(|_| !change.reread_need.is_needed());
                    for image in change.before.iter_mut().chain(after) {
                        image[index] = image[index].take().or(value.clone());
                    }
                }
            }
        }
        // With a key, an old image may go without them.
        match missing.first().filter(|_| table.key.is_empty()) {
            None => Ok(true),
            Some(_) if self.rereader.copy_again(&table)? => Ok(false),
            Some(index) => {
                let column = table.column_name(*index);
                let cause =
                    anyhow!("the redo does not say whether {column} was NULL or its default");
                Err(unreadable_change(&table, scn, &cause))
            }
        }
    }

    /// Returns false if a new snapshot replaces the change.
    fn complete_new(&mut self, change: &mut RowChange) -> Result<bool> {
        let (table, scn) = (change.table.clone(), change.scn);
        let Some(after) = &change.after else { return Ok(true) };
        let is_uncertain = change.reread_need.is_needed();
        let missing = columns(&table, |index, field| {
            after[index].is_none() || (is_uncertain && field.out_of_line)
        });
        let is_wanted = is_uncertain
            || missing.iter().any(|index| table.fields[*index].is_scalar())
            || (!missing.is_empty()
                && (change.changes_key(self.values) || self.rereader.needs_whole_rows(&table)));
        let key = row_key(change, after, self.values);
        let mut found = RereadResult::Unknown;
        let by_row_id = table.key.is_empty()
            && matches!(change.reread_need, RereadNeed::IfPossible)
            && !table.fields.iter().any(|field| field.unsupported);
        if by_row_id || (is_wanted && self.rereader.can_reread(&table)) {
            // A keyless row is known by its scalars, which the commit may have left otherwise.
            let is_readable =
                !by_row_id || missing.iter().all(|index| table.fields[*index].out_of_line);
            if let Some(key) = key.as_deref().filter(|_| is_readable) {
                let (columns, when) = (&missing[..], ReadTime::AfterCommit);
                found = self.rereader.reread(&RereadRequest {
                    table: &table,
                    key,
                    columns,
                    when,
                    scn,
                })?;
            }
            // No later change would put back a keyless row that was only moved.
            if by_row_id && matches!(found, RereadResult::Gone) {
                found = RereadResult::Unknown;
            }
            if matches!(found, RereadResult::Unknown) && self.rereader.copy_again(&table)? {
                return Ok(false);
            }
        }
        let mut unread = missing;
        match (found, &mut change.after) {
            (RereadResult::Gone, after) => (*after, unread) = (None, Vec::new()),
            (RereadResult::Found(cells), Some(after)) => {
                for (index, json) in cells {
                    if let Some(position) = unread.iter().position(|column| *column == index) {
                        after[unread.swap_remove(position)] = Some(self.values.add_json(&json));
                    }
                }
            }
            _ => {}
        }
        self.check_unread_columns(change, &unread).map(|()| true)
    }

    /// Fails if the change cannot be delivered without the columns that could not be read.
    fn check_unread_columns(
        &self,
        RowChange { table, reread_need, scn, .. }: &RowChange,
        unread: &[usize],
    ) -> Result<()> {
        for index in unread {
            let cause = match (reread_need, table.fields[*index].unsupported) {
                (RereadNeed::Required(cause), false) => anyhow!("{cause}"),
                (RereadNeed::None, _) | (_, false) => continue,
                (_, true) if self.rereader.is_live() => anyhow!(
                    "LogMiner does not give the values of {}, and reading them takes a primary key",
                    table.column_name(*index)
                ),
                (_, true) => {
                    table.warn_unsupported(*index);
                    continue;
                }
            };
            return Err(unreadable_change(table, *scn, &cause));
        }
        Ok(())
    }
}
