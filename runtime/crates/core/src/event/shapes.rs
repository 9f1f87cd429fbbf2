//! Keeps each table's latest shape (its columns and key), and merges shapes.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use plugin_sdk::{Column, Event, Row, Shape, TableName, Type};

/// Each table's present shape, for a plugin that starts in the middle of a run.
#[derive(Clone, Default, PartialEq)]
pub struct TableShapes(IndexMap<TableName, Shape>);

impl TableShapes {
    /// The shape without its record of the latest DDL, which must be acted on only once.
    pub fn without_ddl_marks(shape: &Shape) -> Shape {
        let mut shape = shape.clone();
        shape.clear_ddl_marks();
        shape
    }

    pub fn insert(&mut self, shape: &Shape) {
        if let Some(old) = &shape.renamed_from {
            self.0.shift_remove(&TableName::new(&shape.name.schema, old));
        }
        self.0.insert(shape.name.clone(), Self::without_ddl_marks(shape));
    }

    pub fn get(&self, name: &TableName) -> Option<&Shape> {
        self.0.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Shape> {
        self.0.values()
    }
}

impl<'s> FromIterator<&'s Shape> for TableShapes {
    fn from_iter<I: IntoIterator<Item = &'s Shape>>(shapes: I) -> Self {
        let mut all = Self::default();
        shapes.into_iter().for_each(|shape| all.insert(shape));
        all
    }
}

/// Adds a table, or the columns that its first shape lacks.
pub fn unite(shapes: &mut BTreeMap<TableName, Shape>, mut shape: Shape) {
    let first = shapes.entry(shape.name.clone()).or_insert_with(|| shape.clone());
    shape.columns.retain(|column| first.exact(&column.name).is_none());
    first.columns.append(&mut shape.columns);
}

/// Gives `shape` each column of the event's rows, with a wide type from its first value that is
/// not NULL.
pub fn widen(shape: &mut Shape, event: &Event, inferred: bool) {
    for (name, value) in [&event.after, &event.before].into_iter().flatten().flat_map(Row::iter) {
        let mut column = Column::new(name, Type::of(value).unwrap_or(Type::Text));
        (column.inferred, column.untyped) = (inferred, value.is_null());
        match shape.columns.iter_mut().find(|known| known.name == name) {
            Some(known) if known.untyped => *known = column,
            Some(_) => {}
            None => shape.columns.push(column),
        }
    }
}
