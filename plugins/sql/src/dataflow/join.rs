//! Joins two inputs. Each side has a [`Bucket`] of its rows for each join key, under the side's number
//! and that key. Whether a row has a match is worked out from those, and not stored.

use plugin_sdk::Result;
use plugin_sdk::compact::append_bytes;
use sql_expr::SortOrder;

use super::Run;
use super::bucket::Bucket;
use super::multiset::Entry;
use crate::plan::{Join, JoinKind, NodeId};

type Step<'j> = (NodeId, &'j Join);

impl Run<'_, '_> {
    pub(super) fn join_change(
        &mut self,
        step @ (node, join): Step,
        side: usize,
        weight: i64,
    ) -> Result<()> {
        let (stored, other_side) = (&self.flow.steps[node].stored, 1 - side);
        let Some(key) = self.join_key(step, side)? else {
            return self.emit_alone(step, side, false, weight);
        };
        let mut other_key = self.key_of(node, other_side as u8);
        append_bytes(&mut other_key, &key[2..]);
        let (row, own) = (self.row.store(&stored[side]), Bucket::open(&key, self.state));
        // The rows of this side and key, but for those of this change. Only an outer join asks.
        let siblings =
            if join.kind.preserves(other_side) { own.size()? + weight.min(0) } else { 0 };
        own.add(Entry::unsorted(&row, weight), self.state)?;

        let (is_mark, has_residual) =
            (matches!(join.kind, JoinKind::Mark(_)), !join.residual.is_empty());
        let may_flip_others = join.kind.preserves(other_side) && (siblings == 0 || has_residual);
        if is_mark && side == 1 && !may_flip_others {
            return Ok(());
        }
        let others = Bucket::open(&other_key, self.state);
        if is_mark && side == 0 && !has_residual {
            return self.emit_alone(step, side, others.size()? > 0, weight);
        }
        let (mut others, mut has_match) = (others.entries(u64::MAX)?, false);
        while let Some(other) = others.next(self.state)? {
            self.row.load(&stored[other_side], other.row)?;
            if !self.row.meets(&join.residual)? {
                continue;
            }
            has_match = true;
            if is_mark && side == 0 {
                break;
            }
            let flips = may_flip_others
                && (siblings == 0
                    || !self.has_other_match(step, side, &key, (&row, weight.max(0)))?);
            // What comes goes before what it replaces.
            for is_matched in [weight > 0, weight < 0] {
                let sign = if is_matched { weight.signum() } else { -weight.signum() };
                if is_matched && !is_mark {
                    self.row.load(&stored[side], &row)?;
                    self.emit_joined(step, [true; 2], weight * other.count)?;
                } else if flips {
                    self.emit_alone(step, other_side, is_matched, sign * other.count)?;
                }
            }
            self.row.load(&stored[side], &row)?;
        }
        if is_mark || !has_match { self.emit_alone(step, side, has_match, weight) } else { Ok(()) }
    }

    /// None if the row can match nothing, as a part is NULL.
    fn join_key(&self, (node, join): Step, side: usize) -> Result<Option<Vec<u8>>> {
        let mut key = self.key_of(node, side as u8);
        for equality in &join.equalities {
            let is_null =
                equality.sides[side].write_sort_key(self.row, SortOrder::default(), &mut key)?;
            if is_null && !equality.matches_nulls {
                return Ok(None);
            }
        }
        Ok(Some(key))
    }

    /// Whether the other side's row in the registers matches one of this side, but for so many copies of
    /// the row that has just come. It overwrites this side's registers.
    fn has_other_match(
        &mut self,
        (node, join): Step,
        side: usize,
        key: &[u8],
        (row, added): (&[u8], i64),
    ) -> Result<bool> {
        let mut siblings = Bucket::open(key, self.state).entries(8)?;
        while let Some(sibling) = siblings.next(self.state)? {
            self.row.load(&self.flow.steps[node].stored[side], sibling.row)?;
            if (sibling.row != row || sibling.count > added) && self.row.meets(&join.residual)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Emits a row of one side with no partner, or with its mark, if the join gives such rows.
    fn emit_alone(
        &mut self,
        step @ (node, join): Step,
        side: usize,
        is_matched: bool,
        weight: i64,
    ) -> Result<()> {
        match join.kind {
            kind if !kind.preserves(side) => return Ok(()),
            JoinKind::Mark(mark) => self.row.set(mark, if is_matched { "true" } else { "false" }),
            _ => self.row.set_nulls(&self.flow.steps[node].stored[1 - side]),
        }
        self.emit_joined(step, [side == 0, side == 1], weight)
    }

    fn emit_joined(
        &mut self,
        (node, join): Step,
        [has_left, has_right]: [bool; 2],
        weight: i64,
    ) -> Result<()> {
        if let JoinKind::Full(sides) = join.kind {
            self.row.set(
                sides,
                ["0", "1", "2", "3"][usize::from(has_left) + 2 * usize::from(has_right)],
            );
        }
        self.emit(node, weight)
    }
}
