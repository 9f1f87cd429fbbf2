//! Picks the differences that lie within a table's extent, and so are a repair's to write.

use anyhow::Result;
use cdc_core::spill::SpillMap;

use super::compare::{Comparison, Difference, Differences, digest};
use super::expected::{Extent, TableSnapshot};
use super::touched::TouchedRows;

#[derive(Default)]
pub struct Counts {
    pub wrong: u64,
    pub extra: u64,
    pub foreign: u64,
}

pub struct Selection<'s> {
    pub table: &'s TableSnapshot,
    /// The digests of the keys that were asked for.
    asked: SpillMap,
}

impl<'s> Selection<'s> {
    pub fn new(comparison: &Comparison<'s>) -> Result<Self> {
        let (table, mut asked) = (comparison.table, SpillMap::new(&comparison.table.folder));
        if table.extent != Extent::Whole {
            table.each_asked(|event| {
                comparison.keys(event, &mut |key| asked.put(format!("{:x}", digest(key)), []))
            })?;
        }
        Ok(Self { table, asked })
    }

    pub fn each(
        &self,
        differences: &Differences,
        mut visit: impl FnMut(u128, Difference) -> Result<()>,
    ) -> Result<()> {
        differences.each(|digest, difference| {
            let is_selected = match (self.table.extent, &difference) {
                (Extent::Asked, _) | (Extent::Existing, Difference::Missing(_)) => {
                    self.asked.get(&format!("{digest:x}"))?.is_some()
                }
                _ => true,
            };
            if is_selected { visit(digest, difference) } else { Ok(()) }
        })
    }

    /// Leaves out the rows that have changed during the comparison.
    pub fn count(&self, differences: &Differences, touched: &TouchedRows) -> Result<Counts> {
        let mut counts = Counts::default();
        self.each(differences, |digest, difference| {
            if touched.get(digest)?.is_none() {
                counts.extra += u64::from(matches!(difference, Difference::Extra(_)));
                *(if matches!(difference, Difference::Foreign(_)) {
                    &mut counts.foreign
                } else {
                    &mut counts.wrong
                }) += 1;
            }
            Ok(())
        })?;
        Ok(counts)
    }
}
