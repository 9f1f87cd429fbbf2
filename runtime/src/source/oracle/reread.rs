//! Completes a change whose LOBs the redo gives only in part, or not at all.

use anyhow::{Result, anyhow};

use super::image::{Change, Values};
use super::stop::stop;
use super::table::Table;

pub enum Reread {
    /// There is nowhere to read it from.
    Unknown,
    /// A later change removes the row or gives it another key.
    Gone,
    /// The JSON of each out-of-line column, by its index.
    Found(Vec<(usize, String)>),
}

/// Reads rows as they were at the commit or at some later time. Where that is later, the changes
/// up to then put right what it makes wrong.
pub trait Rereader {
    fn can_reread(&self, table: &Table) -> bool;

    /// Whether this commit's changes to the table must carry even the LOBs that they leave alone.
    fn needs_whole_rows(&self, table: &Table) -> bool;

    /// `key` is the JSON of each key column.
    fn reread(&mut self, table: &Table, key: &[&str], scn: u64) -> Result<Reread>;
}

/// `None` is an insert of a row that is gone again.
pub fn complete(
    mut change: Change,
    values: &mut Values,
    rereader: &mut impl Rereader,
) -> Result<Option<Change>> {
    let (table, moves) = (&*change.table, change.moves(values));
    let Some(after) = change.after.as_mut().filter(|_| change.gap.is_some() || table.has_lobs())
    else {
        return Ok(Some(change));
    };
    let lacks = table.fields.iter().zip(&*after).any(|(own, at)| own.out_of_line && at.is_none());
    let wanted = change.gap.is_some() || (lacks && (moves || rereader.needs_whole_rows(table)));
    let mut found = Reread::Unknown;
    if wanted && rereader.can_reread(table) {
        let key = table.key.iter().map(|index| values.get(after, *index).unwrap_or("null"));
        found = rereader.reread(table, &key.collect::<Vec<_>>(), change.scn)?;
    }
    match found {
        Reread::Gone => {
            change.after = None;
            return Ok(change.before.is_some().then_some(change));
        }
        Reread::Found(lobs) => {
            for (index, json) in lobs {
                if change.gap.is_some() || after[index].is_none() {
                    after[index] = Some(values.add_json(&json));
                }
            }
        }
        Reread::Unknown => {
            if let Some(gap) = &change.gap {
                return Err(stop(table, change.scn, &anyhow!("{gap}")));
            }
        }
    }
    Ok(Some(change))
}
