//! A checked expression, and its value for a row.

use std::cmp::Ordering;

use plugin_sdk::{Context, Result, Row};

use crate::cast::Cast;
use crate::datum::{Datum, Sort};
use crate::functions::Apply;
use crate::like::Pattern;
use crate::millionths;

#[derive(Clone)]
pub enum Node {
    Literal(Datum<'static>),
    Column(String, Sort),
    Not(Box<Node>),
    /// AND if `decider` is false, OR if it is true.
    Junction {
        decider: bool,
        terms: Vec<Node>,
    },
    /// `IS NULL`, `IS TRUE` or `IS FALSE`.
    Is(Box<Node>, Option<bool>),
    Compare(Box<[Node; 2]>, fn(Ordering) -> bool),
    /// A comparison of a column with so many [`millionths`], and the same for any value.
    CompareQuickly(String, i64, fn(Ordering) -> bool, Box<Node>),
    Distinct(Box<[Node; 2]>),
    Like(Box<Node>, Pattern),
    Coalesce(Vec<Node>),
    /// The result after the last test's is that of ELSE.
    Case {
        tests: Vec<Node>,
        results: Vec<Node>,
    },
    Cast(Box<(Node, Cast)>),
    /// NULL if any argument is.
    Call(Apply, Vec<Node>),
}

impl Node {
    pub fn compare(sides: Box<[Self; 2]>, holds: fn(Ordering) -> bool) -> Self {
        if let [Self::Column(name, Sort::Number), Self::Literal(number)] = &*sides
            && matches!(number, Datum::Int(_) | Datum::Number(_))
            && let Some(number) = millionths::of(&number.text())
        {
            return Self::CompareQuickly(
                name.clone(),
                number,
                holds,
                Self::Compare(sides, holds).into(),
            );
        }
        Self::Compare(sides, holds)
    }

    pub fn eval<'a>(&'a self, row: &'a Row) -> Result<Datum<'a>> {
        Ok(match self {
            Self::Literal(datum) => datum.borrowed(),
            Self::Column(name, sort) => {
                Datum::read(row.require(name)?, *sort).with_context(|| format!("column {name}"))?
            }
            Self::Not(inner) => inner.eval(row)?.truth().map(|truth| !truth).into(),
            Self::Junction { decider, terms } => {
                let mut outcome = Some(!decider);
                for term in terms {
                    match term.eval(row)?.truth() {
                        Some(truth) if truth == *decider => return Ok(Datum::Bool(truth)),
                        Some(_) => {}
                        None => outcome = None,
                    }
                }
                outcome.into()
            }
            Self::Is(inner, None) => Datum::Bool(inner.eval(row)?.is_null()),
            Self::Is(inner, truth) => Datum::Bool(inner.eval(row)?.truth() == *truth),
            Self::Compare(sides, holds) => {
                sides[0].eval(row)?.compare(&sides[1].eval(row)?)?.map(holds).into()
            }
            Self::CompareQuickly(name, number, holds, general) => {
                match millionths::of(row.require(name)?.json()) {
                    Some(own) => Datum::Bool(holds(own.cmp(number))),
                    None => general.eval(row)?,
                }
            }
            Self::Distinct(sides) => {
                let (a, b) = (sides[0].eval(row)?, sides[1].eval(row)?);
                Datum::Bool(a.compare(&b)?.map_or(a.is_null() != b.is_null(), Ordering::is_ne))
            }
            Self::Like(text, pattern) => match text.eval(row)? {
                Datum::Null => Datum::Null,
                text => Datum::Bool(pattern.matches(&text.text())),
            },
            Self::Coalesce(choices) => {
                let mut values = choices.iter().map(|choice| choice.eval(row));
                values.find(|value| !matches!(value, Ok(Datum::Null))).unwrap_or(Ok(Datum::Null))?
            }
            Self::Case { tests, results } => {
                let mut passed = 0;
                while passed < tests.len() && tests[passed].eval(row)?.truth() != Some(true) {
                    passed += 1;
                }
                results.get(passed).map_or(Ok(Datum::Null), |result| result.eval(row))?
            }
            Self::Cast(cast) => cast.1.apply(&cast.0.eval(row)?)?,
            Self::Call(apply, arguments) => {
                let values: Vec<Datum> =
                    arguments.iter().map(|argument| argument.eval(row)).collect::<Result<_>>()?;
                if values.iter().any(Datum::is_null) { Datum::Null } else { apply(&values)? }
            }
        })
    }
}
