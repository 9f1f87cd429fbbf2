//! Infers the types of literals, function calls and choices such as CASE.

use plugin_sdk::{Column, Result, Type, Zone, bail, ensure};
use sqlparser::ast::Value;

use crate::cast::common_column;
use crate::datum::{Category, Datum};
use crate::eval::Node;
use crate::functions;

/// The functions that return an integer if their arguments are integers.
const KEEP_INTEGERS: [&str; 12] =
    ["+", "-", "*", "%", "MOD", "ABS", "FLOOR", "CEIL", "CEILING", "ROUND", "TRUNCATE", "TRUNC"];

#[derive(Clone)]
pub struct TypedExpr {
    pub node: Node,
    pub category: Category,
    /// A column that can hold it.
    pub column: Column,
}

impl TypedExpr {
    pub fn new(node: Node, category: Category) -> Self {
        let column = match (&node, category) {
            (Node::Literal(datum), _) => column_of(datum),
            (_, Category::Bool) => Column::new("", Type::Boolean),
            (_, Category::Number) => Column::new("", Type::Decimal),
            _ => Column::new("", Type::Text),
        };
        Self { node, category, column }
    }

    pub fn literal(value: &Value) -> Result<Self> {
        let (datum, category) = match value {
            Value::Null => (Datum::Null, Category::Null),
            Value::Boolean(truth) => (Datum::Bool(*truth), Category::Bool),
            Value::Number(digits, _) => (Datum::number(digits)?, Category::Number),
            Value::SingleQuotedString(text) | Value::NationalStringLiteral(text) => {
                (text.clone().into(), Category::Text)
            }
            _ => bail!("`{value}` is not supported"),
        };
        Ok(Self::new(Node::Literal(datum), category))
    }

    pub fn convert(self, category: Category) -> Result<Self> {
        if self.category == category || self.category == Category::Null {
            return Ok(self);
        }
        let datum = match (&self.node, category) {
            (Node::Literal(Datum::Text(text)), Category::Number) => Datum::number(text.trim())?,
            (Node::Literal(Datum::Text(text)), Category::Date) => Datum::date(text)?,
            (Node::Literal(Datum::Text(text)), Category::Time) => Datum::time(text)?,
            (Node::Literal(Datum::Bool(truth)), Category::Number) => Datum::Int((*truth).into()),
            (Node::Literal(Datum::Int(bit @ (0 | 1))), Category::Bool) => Datum::Bool(*bit == 1),
            _ => bail!("expected {category}, found {}", self.category),
        };
        Ok(Self::new(Node::Literal(datum), category))
    }

    /// An expression whose value is one of `choices`. `combine` gets them converted to one category.
    pub fn one_of(choices: Vec<Self>, combine: impl FnOnce(Vec<Node>) -> Node) -> Result<Self> {
        let category = common_category(&choices);
        let choices: Vec<Self> =
            choices.into_iter().map(|choice| choice.convert(category)).collect::<Result<_>>()?;
        let mut columns = choices
            .iter()
            .filter(|choice| choice.category != Category::Null)
            .map(|choice| &choice.column);
        let first = columns.next().cloned().unwrap_or_else(|| Column::new("", Type::Text));
        let column = columns.try_fold(first, common_column)?;
        Ok(Self {
            node: combine(choices.into_iter().map(|choice| choice.node).collect()),
            category,
            column,
        })
    }

    pub fn call(name: &str, mut arguments: Vec<Self>) -> Result<Self> {
        match name {
            "COALESCE" | "NVL" | "IFNULL" => return Self::one_of(arguments, Node::Coalesce),
            "CONCAT" => {
                let empty = Self::new(Node::Literal(String::new().into()), Category::Text);
                return arguments
                    .into_iter()
                    .try_fold(empty, |all, part| Self::call("||", vec![all, part]));
            }
            "||" => {
                for number in
                    arguments.iter_mut().filter(|argument| argument.category == Category::Number)
                {
                    number.category = Category::Text;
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
        let arguments: Vec<Self> = arguments
            .map(|(argument, category)| argument.convert(*category))
            .collect::<Result<_>>()?;
        let kinds = || arguments.iter().map(|argument| argument.column.kind);
        let kind = match function.returns {
            Category::Text => Type::Text,
            // A length, a position or a part of a date.
            _ if function.parameters[0] != Category::Number => Type::Integer,
            _ if kinds().any(|kind| matches!(kind, Type::Float | Type::Double)) => Type::Double,
            _ if KEEP_INTEGERS.contains(&name) && kinds().all(|kind| kind == Type::Integer) => {
                Type::Integer
            }
            _ => Type::Decimal,
        };
        let node = Node::Call(
            function.apply,
            arguments.into_iter().map(|argument| argument.node).collect(),
        );
        Ok(Self { node, category: function.returns, column: Column::new("", kind) })
    }
}

/// Literals adapt to the other values, so the first value that is not a literal decides.
pub fn common_category(values: &[TypedExpr]) -> Category {
    let priority = |value: &&TypedExpr| match (&value.node, value.category) {
        (_, Category::Null) => 0,
        (Node::Literal(_), Category::Text) => 1,
        (Node::Literal(_), _) => 2,
        _ => 3,
    };
    values.iter().rev().max_by_key(priority).map_or(Category::Null, |value| value.category)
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
