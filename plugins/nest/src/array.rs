//! How lines become an array.

use std::cmp::Ordering;

use plugin_sdk::{Column, Decimal, Kind, Moment, Result, Row, Shape, Type, Value, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::Config;

#[derive(Default, Serialize, Deserialize)]
pub struct Layout {
    /// The version of the lines' table whose names these are.
    pub version: usize,
    pub columns: Vec<Column>,
    /// Each with whether it descends. The key comes last, so that no two lines tie.
    order: Vec<(Column, bool)>,
}

/// NULL comes last, as in Oracle.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Number(Decimal),
    Instant(i128),
    Text(String),
    Null,
}

impl Layout {
    pub fn new(shape: &Shape, version: usize, config: &Config) -> Result<Self> {
        let columns: Vec<Column> = match &config.columns {
            Some(names) => {
                names.iter().map(|name| shape.column(name).cloned()).collect::<Result<_>>()?
            }
            None => shape.columns.clone(),
        };
        let mut order = Vec::new();
        for term in &config.order_by {
            let (name, descends) = match term.trim().rsplit_once(' ') {
                Some((name, word)) if word.eq_ignore_ascii_case("desc") => (name, true),
                Some((name, word)) if word.eq_ignore_ascii_case("asc") => (name, false),
                _ => (term.as_str(), false),
            };
            let column = shape.column(name.trim())?;
            let is_ordered =
                !matches!(column.kind, Type::Bytes | Type::Json | Type::Interval | Type::Time);
            ensure!(is_ordered, "lines cannot be ordered by `{name}`, which is {:?}", column.kind);
            order.push((column.clone(), descends));
        }
        order.extend(shape.key.iter().filter_map(|name| Some((shape.exact(name)?.clone(), false))));
        Ok(Self { version, columns, order })
    }

    pub fn array(&self, lines: &[Row]) -> Result<Value<'static>> {
        let mut ranked = Vec::new();
        for line in lines {
            let ranks =
                self.order.iter().map(|(column, _)| rank(&value(line, column)?, column.kind));
            ranked.push((ranks.collect::<Result<Vec<_>>>()?, line));
        }
        ranked.sort_by(|(one, _), (other, _)| {
            let terms = one.iter().zip(other).zip(&self.order);
            let mut orders =
                terms.map(|((a, b), (_, descends))| if *descends { b.cmp(a) } else { a.cmp(b) });
            orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
        });
        let mut json = String::from("[");
        for (index, (_, line)) in ranked.iter().enumerate() {
            let mut element = Row::new();
            for column in &self.columns {
                element.set_exact(&column.name, value(line, column)?);
            }
            json.extend((index > 0).then_some(','));
            element.write(&mut json);
        }
        json.push(']');
        Ok(Value::parse(&json)?.into_owned())
    }
}

fn value<'r>(line: &'r Row, column: &Column) -> Result<Value<'r>> {
    match line.exact(&column.name) {
        Some(value) => Ok(value.borrowed()),
        None if column.inferred => Ok(Value::NULL),
        None => bail!(
            "the log never gave the column {} of a line. Leave it out of `columns`, or start the \
             pipeline over, from a snapshot",
            column.name
        ),
    }
}

fn rank(value: &Value, kind: Type) -> Result<Rank> {
    Ok(match (value.kind(), kind) {
        (Kind::Null, _) => Rank::Null,
        (Kind::Number, _) => Rank::Number(value.get()?),
        (_, Type::Date | Type::Datetime | Type::Timestamp) => {
            Rank::Instant(value.get::<Moment>()?.unix_nanos())
        }
        _ => Rank::Text(value.text().into_owned()),
    })
}
