//! Resolves an expression's names against a table and checks its types, so that a mistake stops
//! the pipeline at start instead of passing the wrong rows.

use std::cmp::Ordering;

use plugin_sdk::{Context, Result, Shape, bail, ensure};
use sqlparser::ast::{
    BinaryOperator as Operator, CeilFloorKind, DataType, DateTimeField, Expr, Function,
    FunctionArg, FunctionArgExpr, FunctionArguments, InTarget, TrimWhereField, UnaryOperator,
    Value,
};

use crate::datum::{Datum, Sort};
use crate::eval::Node;
use crate::functions;
use crate::like::Pattern;

pub struct Binder<'t>(pub &'t Shape);

#[derive(Clone)]
struct Typed {
    node: Node,
    sort: Sort,
    /// A CHAR column, whose trailing blanks do not count in a comparison.
    padded: bool,
}

fn typed(node: Node, sort: Sort) -> Typed {
    Typed { node, sort, padded: false }
}

impl Binder<'_> {
    pub fn condition(&self, expr: &Expr) -> Result<Node> {
        let not = |node, negated: bool| if negated { Node::Not(Box::new(node)) } else { node };
        let is = |inner, truth| {
            Ok::<_, plugin_sdk::Error>(Node::Is(Box::new(self.condition(inner)?), truth))
        };
        Ok(match expr {
            Expr::UnaryOp { op: UnaryOperator::Not, expr } => not(self.condition(expr)?, true),
            Expr::BinaryOp { op: op @ (Operator::And | Operator::Or), .. } => {
                self.junction(expr, op)?
            }
            Expr::BinaryOp { left, op, right } if let Some(holds) = comparison(op) => {
                Node::Compare(self.sides(left, right)?, holds)
            }
            Expr::IsNull(inner) | Expr::IsNotNull(inner) => not(
                Node::Is(Box::new(self.value(inner)?.node), None),
                matches!(expr, Expr::IsNotNull(_)),
            ),
            Expr::IsTrue(inner) => is(inner, Some(true))?,
            Expr::IsFalse(inner) => is(inner, Some(false))?,
            Expr::IsUnknown(inner) => is(inner, None)?,
            Expr::IsNotTrue(inner) => not(is(inner, Some(true))?, true),
            Expr::IsNotFalse(inner) => not(is(inner, Some(false))?, true),
            Expr::IsNotUnknown(inner) => not(is(inner, None)?, true),
            Expr::IsDistinctFrom(a, b) => Node::Distinct(self.sides(a, b)?),
            Expr::IsNotDistinctFrom(a, b) => not(Node::Distinct(self.sides(a, b)?), true),
            Expr::In { expr, target: InTarget::List(list), negated, .. } => {
                let equal = |item| Ok(Node::Compare(self.sides(expr, item)?, Ordering::is_eq));
                let terms = list.iter().map(equal).collect::<Result<_>>()?;
                not(Node::Junction { decider: true, terms }, *negated)
            }
            Expr::Between { expr, negated, low, high } => {
                let terms = vec![
                    Node::Compare(self.sides(expr, low)?, Ordering::is_ge),
                    Node::Compare(self.sides(expr, high)?, Ordering::is_le),
                ];
                not(Node::Junction { decider: false, terms }, *negated)
            }
            Expr::Like { negated, any: false, expr: text, pattern, escape_char }
            | Expr::ILike { negated, any: false, expr: text, pattern, escape_char } => {
                let any_case = matches!(expr, Expr::ILike { .. });
                not(self.like(text, pattern, escape_char.as_deref(), any_case)?, *negated)
            }
            _ => match self.operand(expr)? {
                Some(operand) => {
                    convert(operand, Sort::Bool).with_context(|| format!("in `{expr}`"))?
                }
                None => bail!("`{expr}` is not supported"),
            },
        })
    }

    /// Flattens `a AND b AND c`, so that a long chain needs no deep stack.
    fn junction(&self, mut expr: &Expr, operator: &Operator) -> Result<Node> {
        let mut terms = Vec::new();
        while let Expr::BinaryOp { left, op, right } = expr
            && op == operator
        {
            terms.push(self.condition(right)?);
            expr = left;
        }
        terms.push(self.condition(expr)?);
        terms.reverse();
        Ok(Node::Junction { decider: *operator == Operator::Or, terms })
    }

    fn like(
        &self,
        text: &Expr,
        pattern: &Expr,
        escape: Option<&Expr>,
        any_case: bool,
    ) -> Result<Node> {
        let literal = |expr: &Expr| match self.value(expr)?.node {
            Node::Literal(Datum::Text(text)) => Ok(text),
            _ => bail!("LIKE takes text in single quotes, not `{expr}`"),
        };
        let fold = |text: &str| if any_case { text.to_lowercase() } else { text.to_owned() };
        let escape = escape.map(|escape| fold(&literal(escape)?).parse().context("in ESCAPE"));
        let pattern = Pattern::parse(&fold(&literal(pattern)?), escape.transpose()?)?;
        let text = if any_case { self.call("LOWER", &[text])? } else { self.value(text)? };
        Ok(Node::Like(Box::new(convert(text, Sort::Text).context("in LIKE")?), pattern))
    }

    fn value(&self, expr: &Expr) -> Result<Typed> {
        match self.operand(expr)? {
            Some(operand) => Ok(operand),
            None => Ok(typed(self.condition(expr)?, Sort::Bool)),
        }
    }

    /// `None` for what can only be a condition.
    fn operand(&self, expr: &Expr) -> Result<Option<Typed>> {
        use CeilFloorKind::DateTimeField as Unit;
        Ok(Some(match expr {
            Expr::Nested(inner) => self.value(inner)?,
            Expr::Identifier(name) => self.column(&name.value)?,
            Expr::Value(value) => literal(&value.value)?,
            Expr::TypedString(literal_of_type) => {
                let sort = match literal_of_type.data_type {
                    DataType::Date | DataType::Datetime(_) | DataType::Timestamp(..) => Sort::Date,
                    DataType::Time(..) => Sort::Time,
                    _ => return Ok(None),
                };
                typed(convert(literal(&literal_of_type.value.value)?, sort)?, sort)
            }
            Expr::UnaryOp { op: op @ (UnaryOperator::Minus | UnaryOperator::Plus), expr } => {
                let zero = typed(Node::Literal(Datum::Int(0)), Sort::Number);
                apply(&op.to_string(), vec![zero, self.value(expr)?])?
            }
            Expr::BinaryOp { left, op, right } if is_arithmetic(op) => self
                .call(&op.to_string(), &[left, right])
                .with_context(|| format!("in `{expr}`"))?,
            Expr::Function(function) => self.function(function)?,
            Expr::Substring { expr, substring_from: Some(from), substring_for, .. } => {
                let arguments = [Some(expr), Some(from), substring_for.as_ref()];
                self.call(
                    "SUBSTR",
                    &arguments.into_iter().flatten().map(|e| &**e).collect::<Vec<_>>(),
                )?
            }
            Expr::Trim { expr, trim_where, trim_what, trim_characters: None } => {
                let name = match trim_where {
                    Some(TrimWhereField::Leading) => "LTRIM",
                    Some(TrimWhereField::Trailing) => "RTRIM",
                    Some(TrimWhereField::Both) | None => "TRIM",
                };
                self.call(
                    name,
                    &[&**expr].into_iter().chain(trim_what.as_deref()).collect::<Vec<_>>(),
                )?
            }
            Expr::Position { expr, r#in } => self.call("INSTR", &[r#in, expr])?,
            Expr::Extract { field, expr, .. } => self.call(&field.to_string(), &[expr])?,
            Expr::Ceil { expr, field: Unit(DateTimeField::NoDateTime) } => {
                self.call("CEIL", &[expr])?
            }
            Expr::Floor { expr, field: Unit(DateTimeField::NoDateTime) } => {
                self.call("FLOOR", &[expr])?
            }
            _ => return Ok(None),
        }))
    }

    fn column(&self, name: &str) -> Result<Typed> {
        let column = self.0.stable_column(name)?;
        let sort = if column.untyped { Sort::Null } else { Sort::of(column.kind) };
        Ok(Typed { node: Node::Column(column.name.clone(), sort), sort, padded: column.padded })
    }

    fn function(&self, function: &Function) -> Result<Typed> {
        let name = function.name.to_string().to_uppercase();
        let arguments: Option<Vec<&Expr>> = match &function.args {
            FunctionArguments::List(list) if function.over.is_none() => (list.args.iter())
                .map(|argument| match argument {
                    FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
                    _ => None,
                })
                .collect(),
            // A bare word such as USER, which is also a common name for a column.
            FunctionArguments::None if self.0.find(&name)?.is_some() => return self.column(&name),
            _ => None,
        };
        let arguments = arguments.with_context(|| format!("`{function}` is not supported"))?;
        self.call(&name, &arguments).with_context(|| format!("in `{function}`"))
    }

    fn call(&self, name: &str, arguments: &[&Expr]) -> Result<Typed> {
        apply(name, arguments.iter().map(|argument| self.value(argument)).collect::<Result<_>>()?)
    }

    /// Two values brought to one sort.
    fn sides(&self, a: &Expr, b: &Expr) -> Result<Box<[Node; 2]>> {
        let sides = [self.value(a)?, self.value(b)?];
        let sort = common_sort(&sides);
        let context = || format!("`{a}` cannot be compared with `{b}`");
        ensure!(sort != Sort::Opaque, "{}: {sort} can only be tested with IS NULL", context());
        let padded = sides.iter().any(|side| side.padded)
            && sides.iter().all(|side| side.padded || matches!(side.node, Node::Literal(_)));
        let [a, b] = sides.map(|side| {
            let side = if padded { apply("RTRIM", vec![side])? } else { side };
            convert(side, sort).with_context(context)
        });
        Ok(Box::new([a?, b?]))
    }
}

fn comparison(operator: &Operator) -> Option<fn(Ordering) -> bool> {
    Some(match operator {
        Operator::Eq => Ordering::is_eq,
        Operator::NotEq => Ordering::is_ne,
        Operator::Lt => Ordering::is_lt,
        Operator::LtEq => Ordering::is_le,
        Operator::Gt => Ordering::is_gt,
        Operator::GtEq => Ordering::is_ge,
        _ => return None,
    })
}

fn is_arithmetic(operator: &Operator) -> bool {
    use Operator::{Divide, Minus, Modulo, Multiply, Plus, StringConcat};
    matches!(operator, Plus | Minus | Multiply | Divide | Modulo | StringConcat)
}

fn literal(value: &Value) -> Result<Typed> {
    let (datum, sort) = match value {
        Value::Null => (Datum::Null, Sort::Null),
        Value::Boolean(truth) => (Datum::Bool(*truth), Sort::Bool),
        Value::Number(digits, _) => (Datum::number(digits)?, Sort::Number),
        Value::SingleQuotedString(text) | Value::NationalStringLiteral(text) => {
            (text.clone().into(), Sort::Text)
        }
        _ => bail!("`{value}` is not supported"),
    };
    Ok(typed(Node::Literal(datum), sort))
}

fn apply(name: &str, mut arguments: Vec<Typed>) -> Result<Typed> {
    match name {
        "COALESCE" | "NVL" | "IFNULL" => {
            let sort = common_sort(&arguments);
            let choices = arguments.into_iter().map(|choice| convert(choice, sort));
            return Ok(typed(Node::Coalesce(choices.collect::<Result<_>>()?), sort));
        }
        "CONCAT" => {
            let empty = typed(Node::Literal(String::new().into()), Sort::Text);
            return arguments.into_iter().try_fold(empty, |all, part| apply("||", vec![all, part]));
        }
        "||" => {
            for number in arguments.iter_mut().filter(|argument| argument.sort == Sort::Number) {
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
    let nodes =
        arguments.map(|(argument, sort)| convert(argument, *sort)).collect::<Result<_>>()?;
    Ok(typed(Node::Call(function.apply, nodes), function.gives))
}

/// Literals adapt to what they meet, so the first value that is none decides.
fn common_sort(values: &[Typed]) -> Sort {
    let firmness = |value: &&Typed| match (&value.node, value.sort) {
        (Node::Literal(_), Sort::Null) => 0,
        (Node::Literal(_), Sort::Text) => 1,
        (Node::Literal(_), _) => 2,
        _ => 3,
    };
    values.iter().rev().max_by_key(firmness).map_or(Sort::Null, |value| value.sort)
}

fn convert(value: Typed, sort: Sort) -> Result<Node> {
    if value.sort == sort || value.sort == Sort::Null {
        return Ok(value.node);
    }
    Ok(Node::Literal(match (&value.node, sort) {
        (Node::Literal(Datum::Text(text)), Sort::Number) => Datum::number(text.trim())?,
        (Node::Literal(Datum::Text(text)), Sort::Date) => Datum::date(text)?,
        (Node::Literal(Datum::Text(text)), Sort::Time) => Datum::time(text)?,
        (Node::Literal(Datum::Bool(truth)), Sort::Number) => Datum::Int((*truth).into()),
        (Node::Literal(Datum::Int(bit @ (0 | 1))), Sort::Bool) => Datum::Bool(*bit == 1),
        _ => bail!("expected {sort}, found {}", value.sort),
    }))
}
