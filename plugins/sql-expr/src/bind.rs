//! Resolves an expression's names against a table and checks its types, so that a mistake stops
//! the pipeline at start instead of passing the wrong rows.

use std::cell::RefCell;
use std::cmp::Ordering;

use plugin_sdk::{Column, Context, Result, Shape, Type, bail, ensure};
use sqlparser::ast::{
    BinaryOperator as Operator, CaseWhen, CastKind, CeilFloorKind, DataType, DateTimeField, Expr,
    Function, FunctionArg, FunctionArgExpr, FunctionArguments, InTarget, TrimWhereField,
    UnaryOperator,
};

use crate::cast::Cast;
use crate::datum::{Category, Datum};
use crate::eval::Node;
use crate::like::LikePattern;
use crate::typed::{TypedExpr, common_category};

#[derive(Default)]
pub struct Binder<'t> {
    /// Without a table, every name is an untyped column.
    table: Option<&'t Shape>,
    /// The columns that the expression reads.
    pub inputs: RefCell<Vec<Column>>,
}

impl<'t> Binder<'t> {
    pub fn new(table: &'t Shape) -> Self {
        Self { table: Some(table), ..Self::default() }
    }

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
            Expr::BinaryOp { left, op, right } if let Some(accepts) = comparison(op) => {
                Node::compare(self.operands(left, right)?, accepts)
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
            Expr::IsDistinctFrom(a, b) => Node::Distinct(self.operands(a, b)?),
            Expr::IsNotDistinctFrom(a, b) => not(Node::Distinct(self.operands(a, b)?), true),
            Expr::In { expr, target: InTarget::List(list), negated, .. } => {
                let equal = |item| Ok(Node::compare(self.operands(expr, item)?, Ordering::is_eq));
                let terms = list.iter().map(equal).collect::<Result<_>>()?;
                not(Node::Junction { is_or: true, terms }, *negated)
            }
            Expr::Between { expr, negated, low, high } => {
                let terms = vec![
                    Node::compare(self.operands(expr, low)?, Ordering::is_ge),
                    Node::compare(self.operands(expr, high)?, Ordering::is_le),
                ];
                not(Node::Junction { is_or: false, terms }, *negated)
            }
            Expr::Like { negated, any: false, expr: text, pattern, escape_char }
            | Expr::ILike { negated, any: false, expr: text, pattern, escape_char } => {
                let ignores_case = matches!(expr, Expr::ILike { .. });
                not(self.like(text, pattern, escape_char.as_deref(), ignores_case)?, *negated)
            }
            _ => match self.operand(expr)? {
                Some(operand) => {
                    operand.convert(Category::Bool).with_context(|| format!("in `{expr}`"))?.node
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
        Ok(Node::Junction { is_or: *operator == Operator::Or, terms })
    }

    fn like(
        &self,
        text: &Expr,
        pattern: &Expr,
        escape: Option<&Expr>,
        ignores_case: bool,
    ) -> Result<Node> {
        let literal = |expr: &Expr| match self.value(expr)?.node {
            Node::Literal(Datum::Text(text)) => Ok(text),
            _ => bail!("LIKE takes text in single quotes, not `{expr}`"),
        };
        let fold = |text: &str| if ignores_case { text.to_lowercase() } else { text.to_owned() };
        let escape = escape.map(|escape| fold(&literal(escape)?).parse().context("in ESCAPE"));
        let pattern = LikePattern::parse(&fold(&literal(pattern)?), escape.transpose()?)?;
        let text = if ignores_case { self.call("LOWER", &[text])? } else { self.value(text)? };
        Ok(Node::Like(Box::new(text.convert(Category::Text).context("in LIKE")?.node), pattern))
    }

    pub fn value(&self, expr: &Expr) -> Result<TypedExpr> {
        match self.operand(expr)? {
            Some(operand) => Ok(operand),
            None => Ok(TypedExpr::new(self.condition(expr)?, Category::Bool)),
        }
    }

    /// `None` for what can only be a condition.
    fn operand(&self, expr: &Expr) -> Result<Option<TypedExpr>> {
        use CeilFloorKind::DateTimeField as Unit;
        Ok(Some(match expr {
            Expr::Nested(inner) => self.value(inner)?,
            Expr::Identifier(name) => self.column(&name.value)?,
            Expr::Value(value) => TypedExpr::literal(&value.value)?,
            Expr::TypedString(literal_of_type) => {
                let category = match literal_of_type.data_type {
                    DataType::Date | DataType::Datetime(_) | DataType::Timestamp(..) => {
                        Category::Date
                    }
                    DataType::Time(..) => Category::Time,
                    _ => return Ok(None),
                };
                let mut literal =
                    TypedExpr::literal(&literal_of_type.value.value)?.convert(category)?;
                if literal.column.kind == Type::Date && literal_of_type.data_type != DataType::Date
                {
                    literal.column.kind = Type::Datetime;
                }
                literal
            }
            Expr::UnaryOp { op: op @ (UnaryOperator::Minus | UnaryOperator::Plus), expr } => {
                let zero = TypedExpr::new(Node::Literal(Datum::Int(0)), Category::Number);
                TypedExpr::call(&op.to_string(), vec![zero, self.value(expr)?])?
            }
            Expr::BinaryOp { left, op, right } if is_arithmetic(op) => self
                .call(&op.to_string(), &[left, right])
                .with_context(|| format!("in `{expr}`"))?,
            Expr::Case { operand, conditions, else_result, .. } => self
                .case(operand.as_deref(), conditions, else_result.as_deref())
                .context("in CASE")?,
            Expr::Cast { kind, expr: inner, data_type, format: None } => {
                let TypedExpr { node, category, column } = self.value(inner)?;
                let cast = Cast::new(
                    &column,
                    category,
                    data_type,
                    matches!(kind, CastKind::TryCast | CastKind::SafeCast),
                );
                let cast = cast.with_context(|| format!("in `{expr}`"))?;
                let (category, column) = (Category::of(cast.to.kind), cast.to.clone());
                TypedExpr { node: Node::Cast(Box::new((node, cast))), category, column }
            }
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

    fn column(&self, name: &str) -> Result<TypedExpr> {
        let mut unknown = Column::new(name, Type::Text);
        unknown.untyped = true;
        let column = self.table.map_or(Ok(&unknown), |table| table.column(name))?;
        self.inputs.borrow_mut().push(column.clone());
        let category = if column.untyped { Category::Null } else { Category::of(column.kind) };
        Ok(TypedExpr {
            node: Node::Column(column.name.clone(), category),
            category,
            column: column.clone(),
        })
    }

    fn case(
        &self,
        operand: Option<&Expr>,
        arms: &[CaseWhen],
        otherwise: Option<&Expr>,
    ) -> Result<TypedExpr> {
        let test = |arm: &CaseWhen| match operand {
            Some(operand) => {
                Ok(Node::compare(self.operands(operand, &arm.condition)?, Ordering::is_eq))
            }
            None => self.condition(&arm.condition),
        };
        let tests = arms.iter().map(test).collect::<Result<_>>()?;
        let results = arms.iter().map(|arm| &arm.result).chain(otherwise);
        let results = results.map(|result| self.value(result)).collect::<Result<_>>()?;
        TypedExpr::one_of(results, |results| Node::Case { tests, results })
    }

    fn function(&self, function: &Function) -> Result<TypedExpr> {
        let name = function.name.to_string().to_uppercase();
        let arguments: Option<Vec<&Expr>> = match &function.args {
            FunctionArguments::List(list) if function.over.is_none() => (list.args.iter())
                .map(|argument| match argument {
                    FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
                    _ => None,
                })
                .collect(),
            // A bare word such as USER, which is also a common name for a column.
            FunctionArguments::None
                if self.table.map_or(Ok(None), |table| table.find(&name))?.is_some() =>
            {
                return self.column(&name);
            }
            _ => None,
        };
        let arguments = arguments.with_context(|| format!("`{function}` is not supported"))?;
        self.call(&name, &arguments).with_context(|| format!("in `{function}`"))
    }

    fn call(&self, name: &str, arguments: &[&Expr]) -> Result<TypedExpr> {
        if name == "NULLIF" {
            let [value, unwanted] = arguments else { bail!("NULLIF takes two arguments") };
            let tests = vec![Node::Distinct(self.operands(value, unwanted)?)];
            return TypedExpr::one_of(vec![self.value(value)?], |results| Node::Case {
                tests,
                results,
            });
        }
        TypedExpr::call(
            name,
            arguments.iter().map(|argument| self.value(argument)).collect::<Result<_>>()?,
        )
    }

    /// The operands of a comparison, converted to one category.
    fn operands(&self, a: &Expr, b: &Expr) -> Result<Box<[Node; 2]>> {
        let operands = [self.value(a)?, self.value(b)?];
        let category = common_category(&operands);
        let context = || format!("`{a}` cannot be compared with `{b}`");
        ensure!(
            category != Category::Opaque,
            "{}: {category} can only be tested with IS NULL",
            context()
        );
        let padded = operands.iter().any(|operand| operand.column.padded)
            && operands
                .iter()
                .all(|operand| operand.column.padded || matches!(operand.node, Node::Literal(_)));
        let [a, b] = operands.map(|operand| {
            let operand = if padded { TypedExpr::call("RTRIM", vec![operand])? } else { operand };
            operand.convert(category).map(|operand| operand.node).with_context(context)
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
