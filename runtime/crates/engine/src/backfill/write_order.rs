//! Decides in which order, and in how many writes, a table's differences reach its target.

use anyhow::{Context, Result};

use super::compare::{Difference, Differences};
use super::expected::Extent;
use super::owned::Owned;
use super::selection::{Counts, Selection};
use super::writer::RepairWriter;

/// Each extra row of a keyless table costs a scan. With more, writing all rows again is quicker.
const MAX_KEYLESS_REMOVALS: u64 = 128;

/// The extra rows go last, so that the target is never empty in between.
pub fn write_in_slices(
    writer: &mut RepairWriter,
    selection: &Selection,
    differences: &Differences,
    on_written: &dyn Fn(u64),
) -> Result<()> {
    for removes in [false, true].into_iter().take(1 + usize::from(differences.extra > 0)) {
        selection.each(differences, |digest, difference| match difference {
            Difference::Foreign(_) => Ok(()),
            _ if matches!(difference, Difference::Extra(_)) != removes => Ok(()),
            _ => {
                let earlier = writer.counts.written + writer.counts.removed;
                writer.push([writer.fix(digest, difference, false)?])?;
                on_written(writer.counts.written + writer.counts.removed - earlier);
                Ok(())
            }
        })?;
        writer.flush()?;
    }
    Ok(())
}

pub fn write_at_once(
    writer: &mut RepairWriter,
    selection: &Selection,
    differences: &Differences,
) -> Result<()> {
    let (mut slot, mut writes) = (writer.lock()?, writer.new_writes());
    selection.each(differences, |digest, difference| match difference {
        Difference::Foreign(_) => Ok(()),
        _ => writer.add(&writer.fix(digest, difference, true)?, &mut writes),
    })?;
    writer.write(&mut slot, writes)
}

/// Each extra row goes together with a missing one, so that no reader sees too few or too many.
pub fn write_keyless(
    writer: &mut RepairWriter,
    selection: &Selection,
    differences: &Differences,
    counts: &Counts,
) -> Result<()> {
    let has_many = counts.extra > MAX_KEYLESS_REMOVALS
        || writer.uncertain.len() as u64 > MAX_KEYLESS_REMOVALS * 8;
    if has_many
        && selection.table.extent == Extent::Whole
        && matches!(writer.comparison.owned, Owned::All)
    {
        (writer.counts.written, writer.counts.removed) =
            (counts.wrong - counts.extra, counts.extra);
        return writer.rewrite_all(differences.rows + differences.extra);
    }
    let mut removals = Vec::new();
    selection.each(differences, |digest, difference| {
        if matches!(difference, Difference::Extra(_)) {
            removals.push(writer.fix(digest, difference, false)?);
        }
        Ok(())
    })?;
    selection.each(differences, |digest, difference| match difference {
        Difference::Missing(_) | Difference::Different(..) => {
            writer.push(removals.pop().into_iter().chain([writer.fix(digest, difference, true)?]))
        }
        _ => Ok(()),
    })?;
    removals.into_iter().try_for_each(|removal| writer.push([removal]))?;
    writer.flush()?;
    writer.settle_uncertain().context("cannot repair the rows that changed meanwhile")
}
