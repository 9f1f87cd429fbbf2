//! Flink's expressions as the plugins' own. Where the two would differ, it is spelt out or refused.

use std::cell::RefCell;
use std::collections::BTreeSet;

use sqlparser::ast::{
    BinaryOperator as Operator, CaseWhen, DataType, Expr, InTarget, UnaryOperator, Value,
};

use crate::query::Input;
use crate::table::Column;
use crate::types::Type;
use crate::{Outcome, named, refuse};

/// What the plugins take. Some functions repeat their argument, so nested ones soon get there.
const MOST_BYTES: usize = 256 << 10;

/// The tables of a query.
pub struct Scope<'q> {
    pub inputs: &'q [Input],
    /// The columns that have been named, each after the number of its table.
    pub used: RefCell<BTreeSet<(usize, String)>>,
}

#[derive(Clone)]
pub struct Term {
    pub sql: String,
    pub kind: Type,
    /// Where it is just a column: the number of its table, and its name there.
    pub column: Option<(usize, String)>,
}

/// Translates the expression of one line.
#[derive(Clone, Copy)]
pub struct Reader<'r> {
    pub scope: &'r Scope<'r>,
    pub line: u64,
}

impl Term {
    pub fn new(sql: String, kind: Type) -> Self {
        Self { sql, kind, column: None }
    }
}

impl Scope<'_> {
    /// A column's name in the joined row.
    pub fn joined_name(&self, input: usize, column: &str) -> String {
        if input == 0 { column.into() } else { format!("{}.{column}", self.inputs[input].alias) }
    }

    pub fn term(&self, input: usize, column: &Column) -> Outcome<Term> {
        let (sql, place) =
            (quoted(&self.joined_name(input, &column.name)), (input, column.name.clone()));
        self.used.borrow_mut().insert(place.clone());
        Ok(Term { sql, kind: column.kind()?, column: Some(place) })
    }

    pub fn input(&self, alias: &str, line: u64) -> Outcome<usize> {
        let found = self.inputs.iter().position(|own| own.alias.eq_ignore_ascii_case(alias));
        found.map_or_else(|| refuse(line, format!("the query has no table `{alias}`")), Ok)
    }
}

pub fn quoted(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

impl Reader<'_> {
    pub fn read(self, expr: &Expr) -> Outcome<Term> {
        let term = self.translate(expr)?;
        if term.sql.len() > MOST_BYTES {
            refuse(self.line, "the expression is too long")
        } else {
            Ok(term)
        }
    }

    fn translate(self, expr: &Expr) -> Outcome<Term> {
        let test =
            |inner: &Expr, words: &str| Ok(condition(format!("{} {words}", self.sql(inner)?)));
        let not = |negated: &bool| if *negated { "NOT " } else { "" };
        match expr {
            Expr::Identifier(name) if name.quote_style == Some('"') => {
                refuse(self.line, "Flink quotes names in backquotes, and text in single quotes")
            }
            Expr::Identifier(name) => self.column(&name.value),
            Expr::CompoundIdentifier(parts) if let [alias, name] = &parts[..] => {
                let input = self.scope.input(&alias.value, self.line)?;
                self.scope
                    .term(input, self.scope.inputs[input].table.column(&name.value, self.line)?)
            }
            Expr::Nested(inner) => {
                self.read(inner).map(|own| Term { sql: format!("({})", own.sql), ..own })
            }
            Expr::Value(literal) => self.literal(&literal.value),
            Expr::TypedString(literal) => {
                let text = self.literal(&literal.value.value)?.sql;
                let digits = text.split_once('.').map_or(0, |(_, own)| own.len() as u32 - 1);
                let (word, kind) = match literal.data_type {
                    DataType::Date => ("DATE", Type::Date),
                    DataType::Time(..) => ("TIME", Type::Time),
                    DataType::Timestamp(..) => ("TIMESTAMP", Type::Datetime(digits)),
                    _ => return self.unsupported(expr),
                };
                Ok(Term::new(format!("{word} {text}"), kind))
            }
            Expr::UnaryOp {
                op: op @ (UnaryOperator::Not | UnaryOperator::Minus | UnaryOperator::Plus),
                expr,
            } => self.read(expr).map(|own| Term::new(format!("{op} {}", own.sql), own.kind)),
            Expr::BinaryOp { left, op, right } => self.binary(left, op, right),
            Expr::IsNull(inner) => test(inner, "IS NULL"),
            Expr::IsNotNull(inner) => test(inner, "IS NOT NULL"),
            Expr::IsTrue(inner) => test(inner, "IS TRUE"),
            Expr::IsNotTrue(inner) => test(inner, "IS NOT TRUE"),
            Expr::IsFalse(inner) => test(inner, "IS FALSE"),
            Expr::IsNotFalse(inner) => test(inner, "IS NOT FALSE"),
            Expr::IsUnknown(inner) => test(inner, "IS UNKNOWN"),
            Expr::IsNotUnknown(inner) => test(inner, "IS NOT UNKNOWN"),
            Expr::IsDistinctFrom(one, other) => {
                test(one, &format!("IS DISTINCT FROM {}", self.sql(other)?))
            }
            Expr::IsNotDistinctFrom(one, other) => {
                test(one, &format!("IS NOT DISTINCT FROM {}", self.sql(other)?))
            }
            Expr::In { expr, target: InTarget::List(list), negated, .. } => {
                let all = self.alike([&**expr].into_iter().chain(list))?;
                Ok(condition(format!(
                    "{} {}IN ({})",
                    all[0].sql,
                    not(negated),
                    joined(&all[1..], ", ")
                )))
            }
            Expr::Between { expr, negated, low, high } => {
                let all = self.alike([&**expr, low, high])?;
                Ok(condition(format!(
                    "{} {}BETWEEN {}",
                    all[0].sql,
                    not(negated),
                    joined(&all[1..], " AND ")
                )))
            }
            Expr::Like { negated, any: false, expr, pattern, escape_char } => {
                let pattern = self.sql(pattern)?;
                let escape = escape_char.as_deref().map(|own| self.sql(own)).transpose()?;
                if escape.is_none() && pattern.contains('\\') {
                    return refuse(
                        self.line,
                        "Flink's releases differ on a backslash in LIKE; add ESCAPE",
                    );
                }
                let escape = escape.map(|own| format!(" ESCAPE {own}")).unwrap_or_default();
                test(expr, &format!("{}LIKE {pattern}{escape}", not(negated)))
            }
            Expr::Case { operand, conditions, else_result, .. } => {
                self.case(operand.as_deref(), conditions, else_result.as_deref())
            }
            _ => self.call_of(expr),
        }
    }

    pub fn sql(self, expr: &Expr) -> Outcome<String> {
        self.read(expr).map(|own| own.sql)
    }

    pub fn unsupported<T>(self, expr: &Expr) -> Outcome<T> {
        refuse(self.line, format!("`{expr}` cannot be carried over"))
    }

    /// Values that meet.
    pub fn alike<'e>(self, all: impl IntoIterator<Item = &'e Expr>) -> Outcome<Vec<Term>> {
        let all: Vec<Term> = all.into_iter().map(|own| self.read(own)).collect::<Outcome<_>>()?;
        self.check_alike(&all).map(|()| all)
    }

    /// Flink would read a zoneless time beside an instant in the session's zone.
    fn check_alike(self, all: &[Term]) -> Outcome<()> {
        let is_instant = |own: &Term| matches!(own.kind, Type::Instant(_));
        if all.iter().any(is_instant)
            && !all.iter().all(|own| is_instant(own) || own.kind == Type::Null)
        {
            return refuse(
                self.line,
                "a TIMESTAMP_LTZ beside a value with no zone cannot be carried over; declare the column as TIMESTAMP",
            );
        }
        Ok(())
    }

    fn column(self, name: &str) -> Outcome<Term> {
        let inputs = self.scope.inputs.iter().enumerate();
        let mut found = inputs.filter_map(|(index, own)| {
            Some((index, named(name, &own.table.columns, |own| &own.name)?))
        });
        match (found.next(), found.next()) {
            (Some((input, column)), None) => self.scope.term(input, column),
            (Some(_), Some(_)) => refuse(
                self.line,
                format!("two tables have a column {name}; put an alias before it"),
            ),
            (None, _) => self.scope.term(0, self.scope.inputs[0].table.column(name, self.line)?),
        }
    }

    fn literal(self, value: &Value) -> Outcome<Term> {
        let kind = match value {
            Value::Null => Type::Null,
            Value::Boolean(_) => Type::Boolean,
            Value::Number(digits, _) if digits.contains(['e', 'E']) => Type::Double,
            Value::Number(digits, _) if digits.parse::<i64>().is_ok() => Type::Integer,
            Value::Number(..) => Type::Decimal(None),
            // The library's own spelling takes two quotes in a row for one that is escaped.
            Value::SingleQuotedString(text) => {
                return Ok(Term::new(format!("'{}'", text.replace('\'', "''")), Type::Text));
            }
            _ => return refuse(self.line, format!("{value} cannot be carried over")),
        };
        Ok(Term::new(value.to_string(), kind))
    }

    fn binary(self, left: &Expr, op: &Operator, right: &Expr) -> Outcome<Term> {
        let both = self.alike([left, right])?;
        let (sql, kind) = (joined(&both, &format!(" {op} ")), both[0].kind.or(both[1].kind));
        let kind = if let Type::Decimal(_) = kind { Type::Decimal(None) } else { kind };
        Ok(match op {
            Operator::And | Operator::Or | Operator::Eq | Operator::NotEq => condition(sql),
            Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq => condition(sql),
            Operator::StringConcat => Term::new(sql, Type::Text),
            Operator::Divide if kind == Type::Integer => whole(&sql),
            Operator::Plus
            | Operator::Minus
            | Operator::Multiply
            | Operator::Divide
            | Operator::Modulo
                if kind.is_numeric() =>
            {
                Term::new(sql, kind)
            }
            _ => return refuse(self.line, format!("`{left} {op} {right}` cannot be carried over")),
        })
    }

    fn case(
        self,
        operand: Option<&Expr>,
        arms: &[CaseWhen],
        otherwise: Option<&Expr>,
    ) -> Outcome<Term> {
        let results = self.alike(arms.iter().map(|arm| &arm.result).chain(otherwise))?;
        let operand = operand.map(|own| self.read(own)).transpose()?;
        let mut sql = operand.as_ref().map_or("CASE".into(), |own| format!("CASE {}", own.sql));
        for (index, result) in results.iter().enumerate() {
            sql += &match arms.get(index).map(|arm| self.read(&arm.condition)).transpose()? {
                Some(test) => {
                    self.check_alike(&Vec::from_iter(operand.iter().chain([&test]).cloned()))?;
                    format!(" WHEN {} THEN {}", test.sql, result.sql)
                }
                None => format!(" ELSE {}", result.sql),
            };
        }
        Ok(Term::new(sql + " END", common_kind(&results)))
    }
}

fn condition(sql: String) -> Term {
    Term::new(sql, Type::Boolean)
}

/// Flink cuts a fraction off, where the plugins' CAST rounds.
fn whole(number: &str) -> Term {
    Term::new(format!("CAST(TRUNCATE({number}) AS BIGINT)"), Type::Integer)
}

pub fn joined(terms: &[Term], separator: &str) -> String {
    terms.iter().map(|own| &*own.sql).collect::<Vec<_>>().join(separator)
}

pub fn common_kind(terms: &[Term]) -> Type {
    terms.iter().fold(Type::Null, |kind, own| kind.or(own.kind))
}
