//! Orders a transaction so that each key is given up before it is taken. Oracle checks a key only
//! at the end of a statement, so `SET id = id + 1` may log 10→11 before 11→12.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, anyhow};
use cdc_core::netting::{NetChanges, NettingRules, net_changes};
use plugin_sdk::TableName;

use crate::image::{RereadNeed, RowChange, RowImage, ValueBuffer};
use crate::unreadable_change::unreadable_change;

pub const SWAPPED: &str = "rows swapped keys, and the redo does not carry all their columns";

pub fn reorder(mut changes: Vec<RowChange>, values: &ValueBuffer) -> Result<Vec<RowChange>> {
    let candidates = changes.iter().filter(|change| may_conflict(change, values));
    let candidates: BTreeSet<TableName> =
        candidates.map(|change| change.table.shape.name.clone()).collect();
    for name in candidates {
        let is_of_table = |change: &RowChange| change.table.shape.name == name;
        let of_table = changes.iter().filter(|change| is_of_table(change)).cloned().map(Ok);
        let NetChanges { mut rows, has_conflict } = net_changes(&RedoRules(values), of_table)?;
        if has_conflict {
            rows.retain(|row| row.before.is_some() || row.after.is_some());
            changes.retain(|change| !is_of_table(change));
            changes.extend(release_before_acquire(rows, values));
        }
    }
    Ok(changes)
}

/// Whether the change may take a key that another row still has.
pub fn may_conflict(change: &RowChange, values: &ValueBuffer) -> bool {
    let is_truncate = change.before.is_none() && change.after.is_none();
    change.changes_key(values) || (change.table.definition.key_deferrable && !is_truncate)
}

fn key(change: &RowChange, image: &Option<RowImage>, values: &ValueBuffer) -> Option<String> {
    image.as_ref().map(|image| values.identity(&change.table, image))
}

struct RedoRules<'v>(&'v ValueBuffer);

impl NettingRules for RedoRules<'_> {
    type Change = RowChange;

    fn keys<'c>(&self, change: &'c RowChange) -> [Option<Cow<'c, str>>; 2] {
        [&change.before, &change.after].map(|image| key(change, image, self.0).map(Cow::Owned))
    }

    /// Compares every holder, so that one that cannot be told from the row is an error.
    fn find_row(
        &self,
        rows: &[RowChange],
        holders: &[usize],
        next: &RowChange,
    ) -> Result<Option<usize>> {
        holders.iter().enumerate().try_fold(None, |found, (index, row)| {
            Ok(found.or(same_row(&rows[*row], next, self.0)?.then_some(index)))
        })
    }

    fn may_hide_holder(&self, _: &RowChange, next: &RowChange) -> bool {
        next.table.definition.key_deferrable
    }

    fn merge(&self, net: &mut RowChange, next: RowChange) {
        let fill = |(index, (new, old)): (usize, (&Option<_>, &Option<_>))| {
            new.clone().or(old.clone().filter(|_| next.keeps_earlier_value(index)))
        };
        let images = next.after.as_ref().zip(net.after.as_ref());
        let after = images.map(|(new, old)| new.iter().zip(old).enumerate().map(fill).collect());
        let mut reread_need = std::mem::take(&mut net.reread_need);
        reread_need.raise(next.reread_need);
        *net = RowChange { before: net.before.take(), after, reread_need, ..next };
    }
}

/// Whether `next` changes the row that `earlier` left under the same key.
pub fn same_row(earlier: &RowChange, next: &RowChange, values: &ValueBuffer) -> Result<bool> {
    let (Some(left), Some(found)) = (&earlier.after, &next.before) else { return Ok(false) };
    let pairs =
        || (0..found.len()).map(|index| (values.get(left, index), values.get(found, index)));
    let differ = pairs().any(|pair| matches!(pair, (Some(left), Some(found)) if left != found));
    match earlier.row_id.zip(next.row_id) {
        Some((one, other)) if one == other => Ok(true),
        Some((one, other)) if one.same_segment(other) => Ok(false),
        // A row that moves to another partition gets a new ROWID. Of two equal rows, either will
        // do.
        Some(_) if !differ && pairs().any(|(_, found)| found.is_none()) => Err(unreadable_change(
            &next.table,
            next.scn,
            &anyhow!("the redo does not say which of two rows with one key changed"),
        )),
        _ => Ok(!differ),
    }
}

fn release_before_acquire(rows: Vec<RowChange>, values: &ValueBuffer) -> Vec<RowChange> {
    let leaving = rows
        .iter()
        .enumerate()
        .filter_map(|(index, row)| Some((key(row, &row.before, values)?, index)));
    let leaving: HashMap<String, usize> = leaving.collect();
    let waits_for = |index: usize| {
        leaving
            .get(&key(&rows[index], &rows[index].after, values)?)
            .copied()
            .filter(|other| *other != index)
    };
    let (mut ordered, mut placed) = (Vec::new(), vec![false; rows.len()]);
    for first in 0..rows.len() {
        // Each row of the chain waits for the next.
        let (mut chain, mut next) = (Vec::new(), Some(first));
        while let Some(index) = next.filter(|index| !placed[*index]) {
            placed[index] = true;
            chain.push(rows[index].clone());
            next = waits_for(index);
        }
        // A cycle is broken by deleting one row first, and inserting it last.
        if let Some(row) = chain.first_mut().filter(|_| next == Some(first)) {
            if row.after.iter().flatten().any(Option::is_none) {
                row.reread_need.raise(RereadNeed::Required(SWAPPED.into()));
            }
            ordered.push(RowChange { before: row.before.take(), after: None, ..row.clone() });
        }
        ordered.extend(chain.into_iter().rev());
    }
    ordered
}
