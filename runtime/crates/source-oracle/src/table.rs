//! Holds one version of a table's definition, with the lookups that decoding needs.

use std::collections::HashMap;
use std::sync::Once;

use anyhow::{Context, Result, ensure};
use plugin_sdk::{Event, Shape, TableName, Value};
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::column::{ColumnDefinition, OracleType};
use crate::redo::Literal;

/// The memory that a change takes besides its columns.
const CHANGE_BYTES: usize = 300;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub struct TableDefinition {
    pub owner: String,
    pub table_name: String,
    pub object_id: Option<u64>,
    /// The ids of its partitions, and of an index-organized table's index.
    #[serde(default)]
    pub partition_ids: Vec<u64>,
    #[serde(default)]
    pub primary_key: Vec<String>,
    /// Whether two rows may share a key until the commit.
    #[serde(default)]
    pub key_deferrable: bool,
    /// Older redo may be from before an `ALTER TABLE`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since_scn: Option<u64>,
    pub columns: Vec<ColumnDefinition>,
}

impl TableDefinition {
    pub fn name(&self) -> TableName {
        TableName::new(&self.owner, &self.table_name)
    }

    /// Every id under which the redo may name it.
    pub fn ids(&self) -> impl Iterator<Item = u64> {
        self.object_id.iter().chain(&self.partition_ids).copied()
    }

    /// Whether the column may have been added with a default that only the dictionary holds.
    fn may_hide_default(&self, column: &ColumnDefinition) -> bool {
        let mut earlier = self.columns.iter().take_while(|other| *other != column);
        column.default_length.is_some()
            && (column.nullable.as_deref() != Some("Y")
                || earlier.any(ColumnDefinition::is_default_guard))
    }
}

pub struct CapturedTable {
    pub definition: TableDefinition,
    pub shape: Shape,
    /// One for each of the shape's columns.
    pub fields: Vec<Field>,
    pub key: Vec<usize>,
    /// About the most bytes that one change takes while it is decoded, LOBs aside.
    pub width: usize,
    /// `,"schema":…,"table":…,"key":[…]`
    pub routing_json: String,
    /// `,"schema":…,"table":…`
    pub source_json: String,
    /// `("A","B") values (`, as in the redo of an INSERT.
    pub redo_columns: String,
    has_lobs: bool,
    /// `None` for a column that events leave out.
    by_name: HashMap<String, Option<usize>>,
    by_segment_position: HashMap<usize, Option<usize>>,
}

pub struct Field {
    pub kind: OracleType,
    pub out_of_line: bool,
    pub extended: bool,
    /// LogMiner gives `Unsupported Type` for its values.
    pub unsupported: bool,
    /// Rows from before it was added read as its default, and are `IS NULL` in the redo.
    pub hides_default: bool,
    /// `"NAME":`
    pub member_json: String,
    /// The name in double quotes.
    pub redo_name: String,
    warned: Once,
}

impl Field {
    /// Whether an old image should have this column.
    pub fn is_scalar(&self) -> bool {
        !self.out_of_line && !self.unsupported
    }

    pub fn is_binary(&self) -> bool {
        matches!(self.kind, OracleType::Blob | OracleType::Raw)
    }
}

/// The column that a name in the redo refers to.
pub struct ColumnRef {
    pub index: usize,
    /// The name was `COL n`, so the value is in Oracle's internal form.
    pub raw: bool,
}

impl CapturedTable {
    pub fn new(definition: TableDefinition) -> Result<Self> {
        ensure!(!definition.table_name.is_empty(), "TABLE_NAME is empty");
        let captured = || definition.columns.iter().filter(|column| column.is_captured());
        let name = definition.name();
        ensure!(captured().next().is_some(), "{name} has no columns");
        let columns = captured().map(ColumnDefinition::column).collect();
        let shape = Shape::new(name, definition.primary_key.clone(), columns);
        Event::of_shape(&shape)?;

        let index_of = |name: &str| shape.column_names().position(|column| column == name);
        let entry =
            |column: &ColumnDefinition| (column.column_name.clone(), index_of(&column.column_name));
        let by_name: HashMap<_, _> = definition.columns.iter().map(entry).collect();
        let numbered = definition.columns.iter().any(|column| column.segment_column_id.is_some());
        let stored = definition.columns.iter().filter(|column| !column.is_virtual()).zip(1..);
        let by_segment_position = stored.filter_map(|(column, count)| {
            Some((
                if numbered { column.segment_column_id? } else { count },
                *by_name.get(&column.column_name)?,
            ))
        });
        let fields = captured().map(|column| Field {
            kind: column.kind(),
            out_of_line: column.is_out_of_line(),
            extended: column.is_extended(),
            unsupported: column.is_unsupported(),
            hides_default: definition.may_hide_default(column),
            warned: Once::new(),
            redo_name: format!("\"{}\"", column.column_name),
            member_json: format!("{}:", Value::from(column.column_name.as_str()).json()),
        });
        let (schema, table) =
            (Value::from(shape.name.schema.as_str()), Value::from(shape.name.table.as_str()));
        let source_json = format!(",\"schema\":{},\"table\":{}", schema.json(), table.json());
        let fields: Vec<Field> = fields.collect();
        let names: Vec<&str> = fields.iter().map(|field| &*field.redo_name).collect();
        Ok(Self {
            redo_columns: format!("({}) values (", names.join(",")),
            has_lobs: fields.iter().any(|field| field.out_of_line),
            fields,
            width: CHANGE_BYTES + captured().map(ColumnDefinition::width).sum::<usize>(),
            key: shape.key.iter().filter_map(|name| index_of(name)).collect(),
            routing_json: format!("{source_json},\"key\":{}", serde_json::to_string(&shape.key)?),
            source_json,
            by_segment_position: by_segment_position.collect(),
            by_name,
            shape,
            definition,
        })
    }

    /// Finds a column of the redo, which is most often the one at `guess`. `None` is a column that
    /// events leave out.
    pub fn find(&self, name: &str, guess: usize) -> Result<Option<ColumnRef>> {
        if self.shape.columns.get(guess).is_some_and(|column| column.name == name) {
            return Ok(Some(ColumnRef { index: guess, raw: false }));
        }
        let numbered = || {
            Some((self.by_segment_position.get(&name.strip_prefix("COL ")?.parse().ok()?)?, true))
        };
        let (index, raw) = (self.by_name.get(name).map(|index| (index, false)).or_else(numbered))
            .with_context(|| {
            format!("the redo names the column {name}, which the table's definition lacks")
        })?;
        Ok(index.map(|index| ColumnRef { index, raw }))
    }

    /// The field that a name in the redo stands for.
    pub fn field(&self, name: &str) -> Option<&Field> {
        Some(&self.fields[self.find(name, 0).ok()??.index])
    }

    pub fn column_name(&self, index: usize) -> &str {
        &self.shape.columns[index].name
    }

    pub fn warn_unsupported(&self, index: usize) {
        self.fields[index].warned.call_once(|| {
            warn!(
                "the capture lacks the values of {} in {}, so events leave them out; record it \
                 again to have them",
                self.column_name(index),
                self.shape.name
            )
        });
    }

    pub fn hides_defaults(&self) -> bool {
        self.fields.iter().any(|field| field.hides_default)
    }

    /// Whether both have the same shape. A definition is also renewed for changes that leave its
    /// columns alone, such as a new partition.
    pub fn is(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || self.shape == other.shape
    }

    /// Whether the value is a LOB in Oracle's internal form, which may be no more than its locator.
    pub fn is_raw_lob(&self, named: &ColumnRef, literal: &Literal) -> bool {
        let Field { kind, extended, .. } = self.fields[named.index];
        named.raw && (extended || kind.is_lob()) && matches!(literal, Literal::Bytes(_))
    }

    pub fn has_lobs(&self) -> bool {
        self.has_lobs
    }
}
