//! Flink's functions and casts, as far as the plugins' give the same.

use sqlparser::ast::{
    CastKind, CeilFloorKind, DataType, DateTimeField, Expr, Function, FunctionArg, FunctionArgExpr,
    FunctionArguments, TrimWhereField,
};

use crate::expression::{Reader, Term, common_kind, joined};
use crate::spelling::{as_text, formatted, parted_by};
use crate::types::Type;
use crate::{Outcome, refuse};

const OF_TEXT: [&str; 11] = [
    "CONCAT",
    "LEFT",
    "LOWER",
    "LTRIM",
    "REPLACE",
    "RIGHT",
    "RTRIM",
    "SUBSTR",
    "SUBSTRING",
    "TRIM",
    "UPPER",
];
const OF_NUMBERS: [&str; 7] = ["ABS", "CEIL", "CEILING", "FLOOR", "MOD", "ROUND", "TRUNCATE"];

impl Reader<'_> {
    pub fn call_of(self, expr: &Expr) -> Outcome<Term> {
        const PLAIN: CeilFloorKind = CeilFloorKind::DateTimeField(DateTimeField::NoDateTime);
        match expr {
            Expr::Function(function) => self.function(function),
            Expr::Cast {
                kind: kind @ (CastKind::Cast | CastKind::TryCast),
                expr: inner,
                data_type,
                format: None,
            } => {
                let cast = cast(&self.read(inner)?, data_type, *kind == CastKind::TryCast);
                cast.map_or_else(|| self.unsupported(expr), Ok)
            }
            Expr::Substring { expr, substring_from: Some(from), substring_for, .. } => {
                self.call("SUBSTR", [&**expr, from].into_iter().chain(substring_for.as_deref()))
            }
            Expr::Trim { expr, trim_where, trim_what, trim_characters: None } => {
                let name = match trim_where {
                    Some(TrimWhereField::Leading) => "LTRIM",
                    Some(TrimWhereField::Trailing) => "RTRIM",
                    Some(TrimWhereField::Both) | None => {
                        let (text, what) =
                            (self.sql(expr)?, trim_what.as_deref().map(|own| self.sql(own)));
                        let what = what.transpose()?.map(|own| format!("BOTH {own} FROM "));
                        return Ok(Term::new(
                            format!("TRIM({}{text})", what.unwrap_or_default()),
                            Type::Text,
                        ));
                    }
                };
                self.call(name, [&**expr].into_iter().chain(trim_what.as_deref()))
            }
            Expr::Position { expr, r#in } => self.call("INSTR", [&**r#in, expr]),
            Expr::Extract { field, expr, .. } => self.call(&field.to_string(), [&**expr]),
            Expr::Ceil { expr, field: PLAIN } => self.call("CEIL", [&**expr]),
            Expr::Floor { expr, field: PLAIN } => self.call("FLOOR", [&**expr]),
            _ => self.unsupported(expr),
        }
    }

    fn function(self, function: &Function) -> Outcome<Term> {
        let name = function.name.to_string().to_uppercase();
        let arguments = match &function.args {
            FunctionArguments::List(list)
                if function.over.is_none() && list.duplicate_treatment.is_none() =>
            {
                list.args.iter().map(plain).collect::<Option<Vec<_>>>()
            }
            _ => None,
        };
        arguments.map_or_else(|| self.lacks(&name), |own| self.call(&name, own))
    }

    fn call<'e>(self, name: &str, arguments: impl IntoIterator<Item = &'e Expr>) -> Outcome<Term> {
        let arguments: Vec<&Expr> = arguments.into_iter().collect();
        if let ("IF", [test, results @ ..]) = (name, &arguments[..])
            && results.len() == 2
        {
            let (test, results) = (self.sql(test)?, self.alike(results.iter().copied())?);
            let sql = format!("CASE WHEN {test} THEN {} END", joined(&results, " ELSE "));
            return Ok(Term::new(sql, common_kind(&results)));
        }
        let terms = self.alike(arguments)?;
        let first = terms.first().map_or(Type::Null, |own| own.kind);
        match (name, &terms[..]) {
            ("CONCAT_WS", [separator, parts @ ..]) if (1..=100).contains(&parts.len()) => {
                return Ok(Term::new(parted_by(separator, parts), Type::Text));
            }
            ("DATE_FORMAT", [time, pattern]) => {
                let limit = "DATE_FORMAT can only be carried over for a TIMESTAMP, with yyyy, MM, dd, HH, mm and ss";
                let sql = formatted(time, pattern).map_or_else(|| refuse(self.line, limit), Ok)?;
                return Ok(Term::new(sql, Type::Text));
            }
            _ => {}
        }
        let (name, kind) = match name {
            "HOUR" | "MINUTE" | "SECOND" if matches!(first, Type::Datetime(_)) => {
                (name, Type::Integer)
            }
            "COALESCE" | "IFNULL" => (name, common_kind(&terms)),
            "NULLIF" => (name, first),
            "CHAR_LENGTH" | "CHARACTER_LENGTH" | "INSTR" => (name, Type::Integer),
            "YEAR" | "MONTH" | "DAY" if matches!(first, Type::Date | Type::Datetime(_)) => {
                (name, Type::Integer)
            }
            "DAYOFMONTH" if matches!(first, Type::Date | Type::Datetime(_)) => {
                ("DAY", Type::Integer)
            }
            _ if OF_TEXT.contains(&name) => (name, Type::Text),
            _ if OF_NUMBERS.contains(&name) => (name, common_kind(&terms).or(Type::Integer)),
            _ => return self.lacks(name),
        };
        Ok(Term::new(format!("{name}({})", joined(&terms, ", ")), kind))
    }

    fn lacks<T>(self, name: &str) -> Outcome<T> {
        let remedy = "take it out, and do its work in a plugin";
        refuse(self.line, format!("the function {name} cannot be carried over; {remedy}"))
    }
}

fn plain(argument: &FunctionArg) -> Option<&Expr> {
    if let FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) = argument { Some(expr) } else { None }
}

/// None where Flink's result is spelt in its own way, or depends on the session.
fn cast(
    term @ Term { sql, kind: from, .. }: &Term,
    to: &DataType,
    is_lenient: bool,
) -> Option<Term> {
    let declared = to.to_string().to_uppercase();
    let mut parts = declared.split(['(', ',', ')']).map(str::trim).filter(|own| !own.is_empty());
    let (name, sizes) =
        (parts.next()?, parts.map(|own| own.parse().ok()).collect::<Option<Vec<u32>>>()?);
    let (to, word) = (Type::of(name, &sizes, false)?, if is_lenient { "TRY_CAST" } else { "CAST" });
    let sql = match (*from, to) {
        (Type::Null, _) => format!("CAST(NULL AS {to})"),
        (_, Type::Text) if name == "CHAR" => return None,
        (_, Type::Text) => match sizes.first() {
            Some(length) => format!("LEFT({}, {length})", as_text(term)?),
            None => as_text(term)?,
        },
        (Type::Integer | Type::Boolean, Type::Integer) => format!("CAST({sql} AS BIGINT)"),
        (Type::Text, Type::Integer) => {
            format!("{word}(TRUNCATE({word}({sql} AS DECIMAL)) AS BIGINT)")
        }
        (_, Type::Integer) if from.is_numeric() => format!("{word}(TRUNCATE({sql}) AS BIGINT)"),
        (Type::Text | Type::Integer | Type::Boolean, Type::Boolean)
        | (Type::Text | Type::Date | Type::Datetime(_), Type::Date | Type::Datetime(_))
        | (Type::Text, Type::Decimal(_) | Type::Float | Type::Double) => {
            format!("{word}({sql} AS {to})")
        }
        _ if from.is_numeric() && to.is_numeric() => format!("{word}({sql} AS {to})"),
        _ => return None,
    };
    Some(Term::new(sql, to))
}
