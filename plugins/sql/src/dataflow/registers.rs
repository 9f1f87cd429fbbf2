//! Holds the row that is passing through a query, as the JSON of each of its columns.

use plugin_sdk::compact::{append, find_ascii};
use plugin_sdk::{Column, Context, Result, Value, ensure};
use sql_expr::{ColumnRef, Node as Expr, SortOrder, Values};

use crate::plan::{ColumnId, SortKey};

/// Ends each value of a stored row. No JSON on one line holds it.
const VALUE_END: u8 = b'\n';

#[derive(Default)]
pub struct Registers(Vec<String>);

impl Values for Registers {
    #[inline]
    fn value(&self, column: &ColumnRef) -> Result<Value<'_>> {
        Ok(self.get(column.id))
    }
}

impl Registers {
    pub fn new(columns: usize) -> Self {
        Self(vec![String::new(); columns])
    }

    #[inline]
    pub fn get(&self, column: ColumnId) -> Value<'_> {
        Value::from_valid_json(&*self.0[column])
    }

    #[inline]
    pub fn set(&mut self, column: ColumnId, json: &str) {
        self.0[column].clear();
        append(&mut self.0[column], json);
    }

    pub fn set_nulls(&mut self, columns: &[ColumnId]) {
        columns.iter().for_each(|column| self.set(*column, "null"));
    }

    pub fn compute(&mut self, column: &Column, id: ColumnId, value: &Expr) -> Result<()> {
        let value = value.eval(self).and_then(|datum| datum.to_value(column.kind));
        self.set(id, value.with_context(|| column.name.clone())?.json());
        Ok(())
    }

    /// Sets a column to a value that differs wherever the number or one of the columns does.
    pub fn set_row_id(&mut self, row_id: ColumnId, number: usize, columns: &[ColumnId]) {
        let mut json = format!("[{number}");
        columns.iter().for_each(|column| json.extend([",", &self.0[*column]]));
        self.0[row_id] = json + "]";
    }

    /// The columns' values, in the form in which rows are stored.
    pub fn store(&self, columns: &[ColumnId]) -> Vec<u8> {
        let mut stored =
            String::with_capacity(columns.iter().map(|column| self.0[*column].len() + 1).sum());
        columns.iter().for_each(|column| push_value(&mut stored, &self.0[*column]));
        stored.into_bytes()
    }

    pub fn load(&mut self, columns: &[ColumnId], stored: &[u8]) -> Result<()> {
        let mut values = stored_values(stored)?;
        for column in columns {
            self.set(*column, values.next().context("a stored row lacks a column")?);
        }
        ensure!(values.next().is_none(), "a stored row has too many columns");
        Ok(())
    }

    /// Appends bytes that are the same only for rows that are equal in the values.
    pub fn write_key(&self, values: &[Expr], key: &mut Vec<u8>) -> Result<()> {
        values
            .iter()
            .try_for_each(|value| value.write_sort_key(self, SortOrder::default(), key).map(drop))
    }

    pub fn sort_key(&self, order: &[SortKey]) -> Result<Vec<u8>> {
        let mut key = Vec::with_capacity(32);
        for SortKey { value, order } in order {
            value.write_sort_key(self, *order, &mut key)?;
        }
        Ok(key)
    }

    pub fn meets(&self, conditions: &[Expr]) -> Result<bool> {
        for condition in conditions {
            if !condition.holds(self)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

#[inline]
pub fn push_value(stored: &mut String, json: &str) {
    append(stored, json);
    stored.push(VALUE_END.into());
}

/// The JSON of each value of a stored row.
#[inline]
pub fn stored_values(stored: &[u8]) -> Result<impl Iterator<Item = &str>> {
    let (text, mut at) = (str::from_utf8(stored)?, 0);
    Ok(std::iter::from_fn(move || {
        let end = (at < text.len()).then(|| find_ascii(stored, at, VALUE_END))?;
        text.get(std::mem::replace(&mut at, end + 1)..end)
    }))
}
