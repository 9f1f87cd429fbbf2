//! Sorts a parent's children and writes them as a JSON array.

use std::cmp::Ordering;

use plugin_sdk::{Column, Decimal, Kind, Moment, RESYNC, Result, Row, Type, Value, bail, ensure};
use serde::{Deserialize, Serialize};
use stored_rows::StoredTable;

use crate::Config;

/// The columns and the order of the elements of an array.
#[derive(Default, Serialize, Deserialize)]
pub struct ArrayLayout {
    /// The schema version of the child table that the names belong to.
    pub version: usize,
    pub columns: Vec<Column>,
    /// The sort columns, each with whether it descends. The key comes last, so that no two children tie.
    order: Vec<(Column, bool)>,
}

/// NULL comes last, as in Oracle.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum SortKey {
    Number(Decimal),
    Instant(i128),
    Text(String),
    Null,
}

impl ArrayLayout {
    /// A column that the source has dropped is left out.
    pub fn new(children: &StoredTable, config: &Config) -> Result<Self> {
        let column_of = |name: &str| {
            let resolved = children.resolved(name)?;
            Ok((!resolved.is_dropped).then(|| resolved.column.clone()))
        };
        let columns: Vec<Column> = match &config.columns {
            Some(names) => names
                .iter()
                .filter_map(|name| column_of(name).transpose())
                .collect::<Result<_>>()?,
            None => children.shape.columns.clone(),
        };
        let mut order = Vec::new();
        for (name, is_descending) in config.order_by.iter().map(|term| order_term(term)) {
            let Some(column) = column_of(name)? else { continue };
            let is_ordered =
                !matches!(column.kind, Type::Bytes | Type::Json | Type::Interval | Type::Time);
            ensure!(is_ordered, "lines cannot be ordered by `{name}`, which is {:?}", column.kind);
            order.push((column, is_descending));
        }
        let key = if children.shape.key.is_empty() { children.key() } else { &children.shape.key };
        order.extend(
            key.iter().filter_map(|name| Some((children.shape.exact(name)?.clone(), false))),
        );
        Ok(Self { version: children.version(), columns, order })
    }

    /// Whether DDL has changed the arrays from what they were under `earlier`.
    pub fn differs_from(&self, earlier: &Self, children: &StoredTable) -> bool {
        let names = |layout: &Self| -> Vec<String> {
            let ordering = layout.order.iter().map(|(column, _)| column);
            layout.columns.iter().chain(ordering).map(|column| column.name.clone()).collect()
        };
        let is_kept =
            |name: &String| children.current_name(name, earlier.version).as_ref() == Some(name);
        // A new order of the key leaves the version as it is.
        let is_ddl = self.version != earlier.version || self.columns == earlier.columns;
        is_ddl && (names(self) != names(earlier) || !names(earlier).iter().all(is_kept))
    }

    pub fn array(&self, children: &[Row]) -> Result<Value<'static>> {
        let mut sorted = Vec::new();
        for child in children {
            let keys =
                self.order.iter().map(|(column, _)| sort_key(&value(child, column)?, column.kind));
            sorted.push((keys.collect::<Result<Vec<_>>>()?, child));
        }
        sorted.sort_by(|(one, _), (other, _)| {
            let terms = one.iter().zip(other).zip(&self.order);
            let mut orders = terms.map(
                |((a, b), (_, is_descending))| if *is_descending { b.cmp(a) } else { a.cmp(b) },
            );
            orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
        });
        let mut json = String::from("[");
        for (index, (_, child)) in sorted.iter().enumerate() {
            let mut element = Row::new();
            for column in &self.columns {
                element.set_exact(&column.name, value(child, column)?);
            }
            json.extend((index > 0).then_some(','));
            element.write(&mut json);
        }
        json.push(']');
        Ok(Value::parse(&json)?.into_owned())
    }
}

/// The column of a term of `order_by`, and whether it descends.
pub fn order_term(term: &str) -> (&str, bool) {
    match term.trim().rsplit_once(' ') {
        Some((name, word)) if word.eq_ignore_ascii_case("desc") => (name.trim(), true),
        Some((name, word)) if word.eq_ignore_ascii_case("asc") => (name.trim(), false),
        _ => (term.trim(), false),
    }
}

fn value<'r>(child: &'r Row, column: &Column) -> Result<Value<'r>> {
    match child.exact(&column.name) {
        Some(value) => Ok(value.borrowed()),
        None if column.inferred => Ok(Value::NULL),
        None => bail!(
            "the source never gave the value of {} in a line. Leave it out of `columns`, or {RESYNC}",
            column.name
        ),
    }
}

fn sort_key(value: &Value, kind: Type) -> Result<SortKey> {
    Ok(match (value.kind(), kind) {
        (Kind::Null, _) => SortKey::Null,
        (Kind::Number, _) => SortKey::Number(value.get()?),
        (_, Type::Date | Type::Datetime | Type::Timestamp) => {
            SortKey::Instant(value.get::<Moment>()?.unix_nanos())
        }
        _ => SortKey::Text(value.text().into_owned()),
    })
}
