//! The join's config, resolved against the two tables' present shapes.

use plugin_sdk::{Column, Moment, Result, Row, Shape, Type, Value, ensure};

use super::Join;
use crate::extras::{Extras, declare};
use crate::move_into;
use crate::side::push_part;

#[derive(Default)]
pub struct Plan {
    pub left_on: JoinColumns,
    pub right_on: JoinColumns,
    /// For each of the join's `columns`, the right column as its table spells it.
    pub copied: Vec<String>,
    pub output: Option<Shape>,
}

#[derive(Default)]
pub struct JoinColumns(pub Vec<Column>);

impl JoinColumns {
    fn of<'n>(shape: Option<&Shape>, names: impl Iterator<Item = &'n String>) -> Result<Self> {
        resolve(shape, names, Shape::stable_column).map(Self)
    }

    /// The row's join key after `tag`, or `None` if a part is NULL, which matches nothing.
    pub fn key(&self, tag: u8, row: &Row) -> Result<Option<Vec<u8>>> {
        let mut key = vec![tag];
        for column in &self.0 {
            let value: &Value = row.require(&column.name)?;
            if value.is_null() {
                return Ok(None);
            }
            let text = match column.kind {
                Type::Timestamp => value.get::<Moment>()?.unix_nanos().to_string().into(),
                _ => value.canonical(),
            };
            push_part(&mut key, if column.padded { text.trim_end_matches(' ') } else { &text });
        }
        Ok(Some(key))
    }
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
        for (a, b) in plan.left_on.0.iter().zip(&plan.right_on.0) {
            ensure!(
                a.kind == b.kind || (a.kind.is_numeric() && b.kind.is_numeric()),
                "`on` pairs {} ({:?}) with {} ({:?}), whose values cannot be compared",
                a.name,
                a.kind,
                b.name,
                b.kind
            );
        }
        let copied = resolve(right, join.columns.iter().map(|(_, from)| from), Shape::column)?;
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

fn resolve<'n>(
    shape: Option<&Shape>,
    names: impl Iterator<Item = &'n String>,
    find: for<'s> fn(&'s Shape, &str) -> Result<&'s Column>,
) -> Result<Vec<Column>> {
    let Some(shape) = shape else { return Ok(Vec::new()) };
    names.map(|name| find(shape, name).cloned()).collect()
}
