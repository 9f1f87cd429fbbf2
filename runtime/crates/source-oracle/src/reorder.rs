//! Oracle checks a key at the end of a statement, so `SET id = id + 1` may log 10→11 before
//! 11→12. This puts a transaction in an order in which each key is given up before it is taken.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, anyhow};
use plugin_sdk::TableName;

use crate::image::{Change, Doubt, Image, Values};
use crate::stop::stop;

pub const SWAPPED: &str = "rows swapped keys, and the redo does not carry all their columns";

pub fn reorder(mut changes: Vec<Change>, values: &Values) -> Result<Vec<Change>> {
    let suspects = changes.iter().filter(|change| may_clash(change, values));
    let suspects: BTreeSet<TableName> =
        suspects.map(|change| change.table.shape.name.clone()).collect();
    for name in suspects {
        let is_own = |change: &Change| change.table.shape.name == name;
        if let Some(rows) = net_changes(changes.iter().filter(|change| is_own(change)), values)? {
            changes.retain(|change| !is_own(change));
            changes.extend(in_order(rows, values));
        }
    }
    Ok(changes)
}

/// Whether the change may take a key that another row still has.
pub fn may_clash(change: &Change, values: &Values) -> bool {
    let is_truncate = change.before.is_none() && change.after.is_none();
    change.moves(values) || (change.table.definition.key_deferrable && !is_truncate)
}

fn key(change: &Change, image: &Option<Image>, values: &Values) -> Option<String> {
    image.as_ref().map(|image| values.identity(&change.table, image))
}

/// One change for each row, from how it began to how it ended; `None` if no key had two holders.
fn net_changes<'c>(
    changes: impl Iterator<Item = &'c Change>,
    values: &Values,
) -> Result<Option<Vec<Change>>> {
    let (mut rows, mut holders, mut clashed) =
        (Vec::<Change>::new(), HashMap::<String, Vec<usize>>::new(), false);
    for change in changes {
        let mut earlier = None;
        if let Some(holders) =
            key(change, &change.before, values).and_then(|key| holders.get_mut(&key))
        {
            for (place, row) in holders.iter().enumerate() {
                earlier = earlier.or(same_row(&rows[*row], change, values)?.then_some(place));
            }
            clashed |= earlier.is_none() && !holders.is_empty();
            // A row that holds a deferrable key only for a while may hide its lasting holder.
            clashed |= change.table.definition.key_deferrable
                && earlier.is_some()
                && key(change, &change.before, values) != key(change, &change.after, values);
            earlier = earlier.map(|place| holders.remove(place));
        }
        let index = earlier.unwrap_or(rows.len());
        match rows.get_mut(index) {
            Some(row) => {
                let fill = |(index, (new, old)): (usize, (&Option<_>, &Option<_>))| {
                    new.clone().or(old.clone().filter(|_| change.keeps(index)))
                };
                let images = change.after.as_ref().zip(row.after.as_ref());
                let after =
                    images.map(|(new, old)| new.iter().zip(old).enumerate().map(fill).collect());
                let mut doubt = std::mem::take(&mut row.doubt);
                doubt.raise(change.doubt.clone());
                *row = Change { before: row.before.take(), after, doubt, ..change.clone() };
            }
            None => rows.push(change.clone()),
        }
        if let Some(key) = key(change, &change.after, values) {
            let holders = holders.entry(key).or_default();
            clashed |= !holders.is_empty();
            holders.push(index);
        }
    }
    rows.retain(|row| row.before.is_some() || row.after.is_some());
    Ok(clashed.then_some(rows))
}

/// Whether `next` changes the row that `earlier` left under the same key.
pub fn same_row(earlier: &Change, next: &Change, values: &Values) -> Result<bool> {
    let (Some(left), Some(found)) = (&earlier.after, &next.before) else { return Ok(false) };
    let pairs =
        || (0..found.len()).map(|index| (values.get(left, index), values.get(found, index)));
    let differ = pairs().any(|pair| matches!(pair, (Some(left), Some(found)) if left != found));
    match earlier.row_id.zip(next.row_id) {
        Some((one, other)) if one == other => Ok(true),
        Some((one, other)) if one.same_segment(other) => Ok(false),
        // A row that moves to another partition gets a new ROWID. Of two equal rows, either will do.
        Some(_) if !differ && pairs().any(|(_, found)| found.is_none()) => Err(stop(
            &next.table,
            next.scn,
            &anyhow!("the redo does not say which of two rows with one key changed"),
        )),
        _ => Ok(!differ),
    }
}

fn in_order(rows: Vec<Change>, values: &Values) -> Vec<Change> {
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
        // A ring is broken by deleting one row first, and inserting it last.
        if let Some(row) = chain.first_mut().filter(|_| next == Some(first)) {
            if row.after.iter().flatten().any(Option::is_none) {
                row.doubt.raise(Doubt::Gap(SWAPPED.into()));
            }
            ordered.push(Change { before: row.before.take(), after: None, ..row.clone() });
        }
        ordered.extend(chain.into_iter().rev());
    }
    ordered
}
