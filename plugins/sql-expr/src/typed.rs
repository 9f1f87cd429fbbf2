//! A part of an expression with its type, and how parts combine.

use plugin_sdk::{Column, Result, Type, Zone, bail, ensure};
use sqlparser::ast::Value;

use crate::cast::widest;
use crate::datum::{Datum, Sort};
use crate::eval::Node;
use crate::functions;

/// They give a whole number for whole numbers.
const KEEP_INTEGERS: [&str; 12] =
    ["+", "-", "*", "%", "MOD", "ABS", "FLOOR", "CEIL", "CEILING", "ROUND", "TRUNCATE", "TRUNC"];

#[derive(Clone)]
pub struct Typed {
    pub node: Node,
    pub sort: Sort,
    /// A column that can hold it.
    pub column: Column,
}

impl Typed {
    pub fn new(node: Node, sort: Sort) -> Self {
        let column = match (&node, sort) {
            (Node::Literal(datum), _) => column_of(datum),
            (_, Sort::Bool) => Column::new("", Type::Boolean),
            (_, Sort::Number) => Column::new("", Type::Decimal),
            _ => Column::new("", Type::Text),
        };
        Self { node, sort, column }
    }

    pub fn literal(value: &Value) -> Result<Self> {
        let (datum, sort) = match value {
            Value::Null => (Datum::Null, Sort::Null),
            Value::Boolean(truth) => (Datum::Bool(*truth), Sort::Bool),
            Value::Number(digits, _) => (Datum::number(digits)?, Sort::Number),
            Value::SingleQuotedString(text) | Value::NationalStringLiteral(text) => {
                (text.clone().into(), Sort::Text)
            }
            _ => bail!("`{value}` is not supported"),
        };
        Ok(Self::new(Node::Literal(datum), sort))
    }

    pub fn convert(self, sort: Sort) -> Result<Self> {
        if self.sort == sort || self.sort == Sort::Null {
            return Ok(self);
        }
        let datum = match (&self.node, sort) {
            (Node::Literal(Datum::Text(text)), Sort::Number) => Datum::number(text.trim())?,
            (Node::Literal(Datum::Text(text)), Sort::Date) => Datum::date(text)?,
            (Node::Literal(Datum::Text(text)), Sort::Time) => Datum::time(text)?,
            (Node::Literal(Datum::Bool(truth)), Sort::Number) => Datum::Int((*truth).into()),
            (Node::Literal(Datum::Int(bit @ (0 | 1))), Sort::Bool) => Datum::Bool(*bit == 1),
            _ => bail!("expected {sort}, found {}", self.sort),
        };
        Ok(Self::new(Node::Literal(datum), sort))
    }

    /// Its value is that of one of `choices`, which `combine` gets in one sort.
    pub fn one_of(choices: Vec<Self>, combine: impl FnOnce(Vec<Node>) -> Node) -> Result<Self> {
        let sort = common_sort(&choices);
        let choices: Vec<Self> =
            choices.into_iter().map(|own| own.convert(sort)).collect::<Result<_>>()?;
        let mut columns =
            choices.iter().filter(|own| own.sort != Sort::Null).map(|own| &own.column);
        let first = columns.next().cloned().unwrap_or_else(|| Column::new("", Type::Text));
        let column = columns.try_fold(first, widest)?;
        Ok(Self { node: combine(choices.into_iter().map(|own| own.node).collect()), sort, column })
    }

    pub fn call(name: &str, mut arguments: Vec<Self>) -> Result<Self> {
        match name {
            "COALESCE" | "NVL" | "IFNULL" => return Self::one_of(arguments, Node::Coalesce),
            "CONCAT" => {
                let empty = Self::new(Node::Literal(String::new().into()), Sort::Text);
                return arguments
                    .into_iter()
                    .try_fold(empty, |all, part| Self::call("||", vec![all, part]));
            }
            "||" => {
                for number in arguments.iter_mut().filter(|argument| argument.sort == Sort::Number)
                {
                    number.sort = Sort::Text;
                }
            }
            _ => {}
        }
        let function = functions::find(name)?;
        let allowed = function.required..=function.parameters.len();
        ensure!(
            allowed.contains(&arguments.len()),
            "{name} does not take {} arguments",
            arguments.len()
        );
        let arguments = arguments.into_iter().zip(function.parameters);
        let arguments: Vec<Self> =
            arguments.map(|(own, sort)| own.convert(*sort)).collect::<Result<_>>()?;
        let kinds = || arguments.iter().map(|own| own.column.kind);
        let kind = match function.gives {
            Sort::Text => Type::Text,
            // A length, a place or a part of a date.
            _ if function.parameters[0] != Sort::Number => Type::Integer,
            _ if kinds().any(|own| matches!(own, Type::Float | Type::Double)) => Type::Double,
            _ if KEEP_INTEGERS.contains(&name) && kinds().all(|own| own == Type::Integer) => {
                Type::Integer
            }
            _ => Type::Decimal,
        };
        let node = Node::Call(function.apply, arguments.into_iter().map(|own| own.node).collect());
        Ok(Self { node, sort: function.gives, column: Column::new("", kind) })
    }
}

/// Literals adapt to what they meet, so the first value that is none decides.
pub fn common_sort(values: &[Typed]) -> Sort {
    let firmness = |value: &&Typed| match (&value.node, value.sort) {
        (_, Sort::Null) => 0,
        (Node::Literal(_), Sort::Text) => 1,
        (Node::Literal(_), _) => 2,
        _ => 3,
    };
    values.iter().rev().max_by_key(firmness).map_or(Sort::Null, |value| value.sort)
}

/// Text gets no length, so that a longer one in the next version needs no change of the targets.
fn column_of(literal: &Datum) -> Column {
    let kind = match literal {
        Datum::Bool(_) => Type::Boolean,
        Datum::Int(_) => Type::Integer,
        Datum::Number(_) => Type::Decimal,
        Datum::Date(moment) if moment.zone != Zone::None => Type::Timestamp,
        Datum::Date(moment) if moment.unix_nanos() % 86_400_000_000_000 == 0 => Type::Date,
        Datum::Date(_) => Type::Datetime,
        Datum::Time(_) => Type::Time,
        _ => Type::Text,
    };
    Column::new("", kind)
}
