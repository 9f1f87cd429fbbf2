//! The join's config, resolved against the two tables' present shapes.

use plugin_sdk::{Column, Result, Shape, ensure};
use stored_rows::{JoinColumns, declare, move_into};

use super::Join;
use crate::extras::Extras;

#[derive(Default)]
pub struct Plan {
    pub left_on: JoinColumns,
    pub right_on: JoinColumns,
    /// For each of the join's `columns`, the right column as its table spells it.
    pub copied: Vec<String>,
    pub output: Option<Shape>,
}

impl Plan {
    pub fn new(join: &Join, extras: &Extras) -> Result<Self> {
        let left = join.left.as_ref().map(|side| &side.shape);
        let right = join.right.as_ref().map(|side| &side.shape).or(join.expected_right.as_ref());
        let mut plan = Self {
            left_on: JoinColumns::of(left, join.on.iter().map(|(left, _)| left))?,
            right_on: JoinColumns::of(right, join.on.iter().map(|(_, right)| right))?,
            ..Self::default()
        };
        if let Some(right) = right {
            let covered = |key: &String| plan.right_on.0.iter().any(|column| column.name == *key);
            ensure!(
                right.key.iter().all(covered),
                "`on` must cover the key of {} ({}), so that a row joins at most one other",
                right.name,
                right.key.join(", ")
            );
        }
        plan.left_on.check_comparable(&plan.right_on)?;
        let copied =
            right.iter().flat_map(|right| join.columns.iter().map(|(_, from)| right.column(from)));
        let copied: Vec<&Column> = copied.collect::<Result<_>>()?;
        plan.copied = copied.iter().map(|column| column.name.clone()).collect();
        if let Some(left) = left {
            let mut output = left.clone();
            move_into(&mut output, join.into.as_deref());
            for ((name, _), from) in join.columns.iter().zip(&copied) {
                declare(&mut output, from.copy_as(name))?;
            }
            extras.declare_constants(&mut output)?;
            plan.output = Some(output);
        }
        Ok(plan)
    }
}
