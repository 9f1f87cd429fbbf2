//! Works out which columns each operator of a plan must give and store.

use plugin_sdk::{Context, Event, Result, bail};
use sql_expr::Node as Expr;

use super::OUTPUT;
use crate::plan::{Aggregate, ColumnId, ColumnSet, JoinKind, NodeId, Operator, Plan, Scan};
use crate::planner::Output;

/// Each has a byte of its own in the state's keys.
const MAX_STATEFUL_OPERATORS: usize = 250;

pub struct Dataflow {
    pub plan: Plan,
    pub output: Output,
    /// The operators that the output depends on, each after its inputs.
    pub order: Vec<NodeId>,
    /// By operator.
    pub(super) steps: Vec<Step>,
    /// What the output's rows are equal in if they have one key.
    pub(super) output_key: Vec<Expr>,
}

#[derive(Clone, Default)]
pub struct Step {
    /// The operator above it, and which of that one's inputs it is.
    pub parent: Option<(NodeId, usize)>,
    /// The first byte of its keys, if it keeps state.
    pub prefix: u8,
    /// Its columns that are read above it.
    pub needed: ColumnSet,
    /// The columns of the rows that it stores. A join has a list for each side, and a group one for its
    /// carried columns and one for its result.
    pub stored: [Vec<ColumnId>; 2],
    /// The values that it must compute.
    pub computed: Vec<(ColumnId, Expr)>,
    /// The index of each aggregate that is needed, with its slot in a group's totals if it has one.
    pub calls: Vec<(usize, Option<usize>)>,
    pub slots: usize,
}

impl Dataflow {
    pub fn new(plan: Plan, output: Output) -> Result<Self> {
        let (order, mut steps) =
            (plan.post_order(output.node), vec![Step::default(); plan.nodes.len()]);
        steps[output.node].needed = output.columns.iter().chain(&output.key).copied().collect();
        let mut prefixes = (OUTPUT + 1..).take(MAX_STATEFUL_OPERATORS);
        for node in order.iter().filter(|node| plan.nodes[**node].keeps_state()) {
            steps[*node].prefix = prefixes.next().with_context(|| {
                format!("the query has more than {MAX_STATEFUL_OPERATORS} steps that store rows; split it into two transforms")
            })?;
        }
        for node in order.iter().copied().rev() {
            let (inputs, needed) =
                (plan.nodes[node].inputs(), lay_out(&plan, node, &mut steps[node])?);
            for (side, input) in inputs.into_iter().enumerate() {
                (steps[input].parent, steps[input].needed) =
                    (Some((node, side)), &needed & &plan.offered(input));
            }
        }
        let output_key =
            output.key.iter().map(|id| plan.columns[*id].clone().comparable()).collect();
        Ok(Self { plan, output, order, steps, output_key })
    }

    pub fn scans(&self) -> impl Iterator<Item = (NodeId, &Scan)> + Clone {
        self.order.iter().filter_map(|node| match &self.plan.nodes[*node] {
            Operator::Scan(scan) => Some((*node, scan)),
            _ => None,
        })
    }

    pub fn scans_of<'f>(&'f self, event: &'f Event) -> impl Iterator<Item = (NodeId, &'f Scan)> {
        self.scans().filter(|(_, scan)| {
            scan.table.name.table == event.table && scan.table.name.schema == event.schema
        })
    }

    pub fn ungrouped_aggregates(&self) -> impl Iterator<Item = NodeId> {
        self.order.iter().copied().filter(|node| {
            matches!(&self.plan.nodes[*node], Operator::Aggregate(Aggregate { grouping, .. }) if grouping.is_empty())
        })
    }

    pub fn stored_columns(&self, node: NodeId) -> &[Vec<ColumnId>; 2] {
        &self.steps[node].stored
    }
}

/// Fills in the step from what is `needed` of it, and returns what it needs of its inputs.
fn lay_out(plan: &Plan, node: NodeId, step: &mut Step) -> Result<ColumnSet> {
    let mut needed = step.needed.clone();
    let within =
        |needed: &ColumnSet, node: NodeId| (needed & &plan.offered(node)).into_iter().collect();
    // Such a column's values differ in a backfill, which must give the same rows.
    let deciding = |values: &mut dyn Iterator<Item = &Expr>| -> Result<ColumnSet> {
        let columns: ColumnSet = values.flat_map(Expr::columns).collect();
        match columns.iter().find(|id| plan.columns[**id].column.volatile) {
            Some(id) => bail!(
                "{} is made from event metadata, so it cannot be part of a condition, a group or an order",
                plan.names([id])
            ),
            None => Ok(columns),
        }
    };
    match &plan.nodes[node] {
        Operator::Scan(scan) => {
            let is_stored = |id: &ColumnId| needed.contains(id);
            step.stored[0] = scan.columns.iter().copied().filter(is_stored).collect();
        }
        Operator::Filter { condition, .. } => {
            needed.extend(deciding(&mut [condition].into_iter())?)
        }
        Operator::Compute { values, .. } => {
            for (column, value) in values.iter().rev() {
                if needed.remove(column) {
                    needed.extend(value.columns());
                    step.computed.insert(0, (*column, value.clone()));
                }
            }
        }
        Operator::Join(join) => {
            needed.extend(deciding(&mut join.residual.iter())?);
            step.stored = join.inputs.map(|input| within(&needed, input));
            needed.extend(deciding(
                &mut join.equalities.iter().flat_map(|equality| &equality.sides),
            )?);
            if let JoinKind::Mark(own) | JoinKind::Full(own) = join.kind {
                needed.remove(&own);
            }
        }
        Operator::Aggregate(aggregate) => {
            step.stored = [
                (&needed & &aggregate.carried).into_iter().collect(),
                needed.iter().copied().collect(),
            ];
            for (index, call) in aggregate.calls.iter().enumerate() {
                if step.needed.contains(&call.column) {
                    step.calls.push((index, call.function.is_total().then_some(step.slots)));
                    step.slots += usize::from(call.function.is_total());
                    needed.extend(call.expressions().flat_map(Expr::columns));
                }
            }
            needed.extend(deciding(&mut aggregate.grouping.iter())?);
        }
        Operator::Rank(rank) => {
            step.stored[0] = within(&needed, rank.input);
            needed.extend(deciding(
                &mut rank.partition.iter().chain(rank.order.iter().map(|key| &key.value)),
            )?);
        }
        Operator::Union(union) if needed.contains(&union.row_id) => {
            needed.extend(union.inputs.iter().flat_map(|(_, key)| key))
        }
        Operator::Union(_) => {}
    }
    Ok(needed)
}
