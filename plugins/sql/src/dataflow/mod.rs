//! Runs a plan over changes. A change is a row with a weight: 1 where it comes and -1 where it goes.
//!
//! One [`Registers`] holds the row throughout: each operator sets its own columns, and passes the weight
//! to the operator above. Those that put rows in groups or in order hold their changes back until the
//! transaction ends, and so does the output. A new row goes before the old one that it replaces, so
//! that an outer join sees no gap between them.
//!
//! A key of the state begins with a byte that stands for its operator; see each one for the rest.

mod aggregate;
mod bucket;
mod join;
mod layout;
mod multiset;
mod output;
mod rank;
mod registers;
mod scan;
mod sum;
mod totals;

use plugin_sdk::{Event, Output, Result, State};

pub use self::layout::Dataflow;
pub use self::registers::Registers;
use crate::plan::{NodeId, Operator, Union};

/// The first byte of the pending changes of the result. Those of the operators follow it.
const OUTPUT: u8 = 1;

pub struct Run<'r, 's> {
    pub flow: &'r Dataflow,
    pub row: &'r mut Registers,
    pub state: &'r mut State<'s>,
}

impl Run<'_, '_> {
    /// Takes a change of a row in one of the query's tables.
    pub fn change(&mut self, event: &Event) -> Result<()> {
        let flow = self.flow;
        flow.scans_of(event).try_for_each(|(node, scan)| self.scan_change(node, scan, event))
    }

    /// Gives the groups that exist even with no rows their first ones.
    pub fn start(&mut self) {
        let flow = self.flow;
        flow.ungrouped_aggregates().for_each(|node| self.touch_only_group(node));
    }

    /// Emits the net changes of the result.
    pub fn end_transaction(&mut self, cause: &Event, out: &mut Output) -> Result<()> {
        let flow = self.flow;
        for node in flow.order.iter().copied() {
            match &flow.plan.nodes[node] {
                Operator::Aggregate(aggregate) => self.flush_groups(node, aggregate)?,
                Operator::Rank(rank) => self.flush_partitions(node, rank)?,
                _ => {}
            }
        }
        self.flush_output(cause, out)
    }

    /// Forgets all rows, and all pending changes.
    pub fn clear(&mut self) {
        let stateful =
            self.flow.order.iter().filter(|node| self.flow.plan.nodes[**node].keeps_state());
        for prefix in stateful.map(|node| self.flow.steps[*node].prefix).chain([OUTPUT]) {
            self.state.clear(&[prefix]);
            while self.state.take_pending(&[prefix]).is_some() {}
        }
    }

    /// Passes on the row that `node` has left in the registers.
    fn emit(&mut self, mut node: NodeId, weight: i64) -> Result<()> {
        let flow = self.flow;
        while let Some((parent, side)) = flow.steps[node].parent {
            let needed = &flow.steps[parent].needed;
            match &flow.plan.nodes[parent] {
                Operator::Filter { condition, .. } if !condition.holds(self.row)? => return Ok(()),
                Operator::Compute { .. } => {
                    for (column, value) in &flow.steps[parent].computed {
                        self.row.compute(&flow.plan.columns[*column].column, *column, value)?;
                    }
                }
                Operator::Union(Union { inputs, row_id, .. }) if needed.contains(row_id) => {
                    self.row.set_row_id(*row_id, side, &inputs[side].1)
                }
                Operator::Join(join) => return self.join_change((parent, join), side, weight),
                Operator::Aggregate(aggregate) => {
                    return self.aggregate_change(parent, aggregate, weight);
                }
                Operator::Rank(rank) => return self.rank_change(parent, rank, weight),
                Operator::Scan(_) | Operator::Filter { .. } | Operator::Union(_) => {}
            }
            node = parent;
        }
        self.output_change(weight)
    }

    /// Starts a key of the operator's.
    fn key_of(&self, node: NodeId, part: u8) -> Vec<u8> {
        let mut key = Vec::with_capacity(48);
        key.extend([self.flow.steps[node].prefix, part]);
        key
    }
}
