//! A join's ON clause.

use sqlparser::ast::{BinaryOperator, Expr};

use crate::expression::{Reader, Scope};
use crate::query::Input;
use crate::{Outcome, refuse};

/// Columns that must be equal.
pub struct Pair {
    /// As the joined row so far has it.
    pub earlier: String,
    pub own: String,
}

/// What the table of this number is joined on.
pub fn pairs(index: usize, scope: &Scope) -> Outcome<Vec<Pair>> {
    let Input { line, table, join, .. } = &scope.inputs[index];
    let Some(join) = join else { return Ok(Vec::new()) };
    let (reader, mut waiting, mut pairs) =
        (Reader { scope, line: *line }, vec![&join.on], Vec::<Pair>::new());
    while let Some(expr) = waiting.pop() {
        let mut sides = match expr {
            Expr::Nested(inner) => {
                waiting.push(inner);
                continue;
            }
            Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
                waiting.extend([&**right, left]);
                continue;
            }
            Expr::BinaryOp { left, op: BinaryOperator::Eq, right } => {
                [reader.read(left)?.column, reader.read(right)?.column]
            }
            _ => [None, None],
        };
        sides.sort();
        let pair = match sides {
            [Some((input, earlier)), Some((last, own))] if input < last && last == index => {
                Some(Pair { earlier: scope.joined_name(input, &earlier), own })
            }
            _ => None,
        };
        match pair.filter(|new| pairs.iter().all(|old| old.earlier != new.earlier)) {
            Some(pair) => pairs.push(pair),
            None => {
                let rule =
                    "ON can only pair columns of the joined table with columns of earlier ones";
                return refuse(*line, format!("`{expr}` cannot be carried over; {rule}"));
            }
        }
    }
    if let Some(missing) = table.key.iter().find(|name| pairs.iter().all(|pair| pair.own != **name))
    {
        let remedy = "name the table with many rows first, or use the nest plugin";
        return refuse(
            *line,
            format!(
                "a join must be on the key of {}, and this one leaves out {missing}; {remedy}",
                table.name
            ),
        );
    }
    Ok(pairs)
}
