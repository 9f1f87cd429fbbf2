//! Evaluates a type-checked expression for a row.

use std::cmp::Ordering;

use plugin_sdk::{Context, Result, Row};

use crate::cast::Cast;
use crate::datum::{Category, Datum};
use crate::fixed_point;
use crate::functions::Apply;
use crate::like::LikePattern;

#[derive(Clone)]
pub enum Node {
    Literal(Datum<'static>),
    Column(String, Category),
    Not(Box<Node>),
    /// AND or OR. The first term whose truth equals `is_or` decides it.
    Junction {
        is_or: bool,
        terms: Vec<Node>,
    },
    /// `IS NULL`, `IS TRUE` or `IS FALSE`.
    Is(Box<Node>, Option<bool>),
    Compare(Box<[Node; 2]>, fn(Ordering) -> bool),
    /// Compares a column with a [`fixed_point`] literal. The last node is the general comparison, for
    /// values that do not fit.
    CompareFixedPoint(String, i64, fn(Ordering) -> bool, Box<Node>),
    Distinct(Box<[Node; 2]>),
    Like(Box<Node>, LikePattern),
    Coalesce(Vec<Node>),
    /// A result beyond the last test is the ELSE.
    Case {
        tests: Vec<Node>,
        results: Vec<Node>,
    },
    Cast(Box<(Node, Cast)>),
    /// NULL if any argument is.
    Call(Apply, Vec<Node>),
}

impl Node {
    pub fn compare(operands: Box<[Self; 2]>, accepts: fn(Ordering) -> bool) -> Self {
        if let [Self::Column(name, Category::Number), Self::Literal(number)] = &*operands
            && matches!(number, Datum::Int(_) | Datum::Number(_))
            && let Some(number) = fixed_point::parse(&number.text())
        {
            return Self::CompareFixedPoint(
                name.clone(),
                number,
                accepts,
                Self::Compare(operands, accepts).into(),
            );
        }
        Self::Compare(operands, accepts)
    }

    pub fn eval<'a>(&'a self, row: &'a Row) -> Result<Datum<'a>> {
        Ok(match self {
            Self::Literal(datum) => datum.borrowed(),
            Self::Column(name, category) => Datum::read(row.require(name)?, *category)
                .with_context(|| format!("column {name}"))?,
            Self::Not(inner) => inner.eval(row)?.truth().map(|truth| !truth).into(),
            Self::Junction { is_or, terms } => {
                let mut outcome = Some(!is_or);
                for term in terms {
                    match term.eval(row)?.truth() {
                        Some(truth) if truth == *is_or => return Ok(Datum::Bool(truth)),
                        Some(_) => {}
                        None => outcome = None,
                    }
                }
                outcome.into()
            }
            Self::Is(inner, None) => Datum::Bool(inner.eval(row)?.is_null()),
            Self::Is(inner, truth) => Datum::Bool(inner.eval(row)?.truth() == *truth),
            Self::Compare(operands, accepts) => {
                operands[0].eval(row)?.compare(&operands[1].eval(row)?)?.map(accepts).into()
            }
            Self::CompareFixedPoint(name, number, accepts, general) => {
                match fixed_point::parse(row.require(name)?.json()) {
                    Some(value) => Datum::Bool(accepts(value.cmp(number))),
                    None => general.eval(row)?,
                }
            }
            Self::Distinct(operands) => {
                let (a, b) = (operands[0].eval(row)?, operands[1].eval(row)?);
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
