//! Holds changes and their row images, whose values are JSON in one buffer for each transaction.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use plugin_sdk::compact::append;
use serde::{Deserialize, Serialize};

use crate::mined_row::RowId;
use crate::raw::{StorageFormat, Unreadable};
use crate::redo::{Literal, Pairs};
use crate::table::{CapturedTable, ColumnRef};
use crate::{raw, value};

/// One entry for each of the table's fields; `None` where the redo does not carry it.
pub type RowImage = Vec<Option<Range<usize>>>;

/// A change with neither image is a truncate.
#[derive(Clone)]
pub struct RowChange {
    pub table: Arc<CapturedTable>,
    pub before: Option<RowImage>,
    pub after: Option<RowImage>,
    pub scn: u64,
    pub row_id: Option<RowId>,
    pub reread_need: RereadNeed,
}

/// Whether a new image's LOBs, and the values that it lacks, are to be read again.
#[derive(Clone, Default, Serialize, Deserialize)]
pub enum RereadNeed {
    #[default]
    None,
    /// Read them again if possible. Otherwise the redo's values are used.
    IfPossible,
    /// The change cannot be delivered without reading them again, for this reason.
    Required(String),
}

impl RereadNeed {
    /// Keeps the stronger of the two needs, or else the earlier.
    pub fn raise(&mut self, other: Self) {
        if !matches!((&*self, &other), (Self::Required(_), _) | (_, Self::None)) {
            *self = other;
        }
    }

    pub fn is_needed(&self) -> bool {
        !matches!(self, Self::None)
    }

    pub fn required_cause(&self) -> Option<&str> {
        if let Self::Required(cause) = self { Some(cause) } else { None }
    }
}

impl RowChange {
    /// Whether the change gives its row another key.
    pub fn changes_key(&self, values: &ValueBuffer) -> bool {
        self.before.as_ref().zip(self.after.as_ref()).is_some_and(|(before, after)| {
            self.table
                .key
                .iter()
                .any(|index| values.get(before, *index) != values.get(after, *index))
        })
    }

    /// Whether a value that the new image lacks is still what an earlier change of the row left.
    pub fn keeps_earlier_value(&self, index: usize) -> bool {
        !self.reread_need.is_needed() || self.table.fields[index].out_of_line
    }
}

#[derive(Default)]
pub struct ValueBuffer {
    json: String,
}

impl ValueBuffer {
    pub fn for_rows(count: usize) -> Self {
        Self { json: String::with_capacity(count * 128) }
    }

    #[inline]
    pub fn get(&self, image: &RowImage, index: usize) -> Option<&str> {
        image.get(index)?.clone().map(|range| &self.json[range])
    }

    #[inline]
    pub fn add(&mut self, write: impl FnOnce(&mut String) -> Result<()>) -> Result<Range<usize>> {
        let start = self.json.len();
        write(&mut self.json).map(|()| start..self.json.len())
    }

    #[inline]
    pub fn add_json(&mut self, json: &str) -> Range<usize> {
        append(&mut self.json, json);
        self.json.len() - json.len()..self.json.len()
    }

    pub fn len(&self) -> usize {
        self.json.len()
    }

    /// Drops what was added since the buffer had this length.
    pub fn truncate(&mut self, length: usize) {
        self.json.truncate(length);
    }

    /// The image of the row that a `where` clause names.
    pub fn conditions(
        &mut self,
        table: &CapturedTable,
        mut pairs: Pairs,
        storage: &StorageFormat,
    ) -> Result<RowImage> {
        pairs.retain(|(name, literal)| match literal {
            // Here it only stands in for a LOB that the redo does not carry.
            Literal::Empty => false,
            Literal::Null => !table.field(name).is_some_and(|field| field.hides_default),
            _ => true,
        });
        let mut image = vec![None; table.fields.len()];
        self.assign(table, &mut image, &pairs, storage).map(|_| image)
    }

    /// Sets values in an image. One that the redo does not give is left absent, to be read again.
    pub fn assign(
        &mut self,
        table: &CapturedTable,
        image: &mut RowImage,
        pairs: &Pairs,
        storage: &StorageFormat,
    ) -> Result<RereadNeed> {
        let (mut guess, mut reread_need) = (0, RereadNeed::None);
        for (name, literal) in pairs {
            let Some(named) = table.find(name, guess)? else {
                // An object's attributes are hidden columns.
                if table.fields.iter().any(|field| field.unsupported) {
                    reread_need.raise(RereadNeed::IfPossible);
                }
                continue;
            };
            let (index, column) = (named.index, table.column_name(named.index));
            (image[index], guess) = (None, index + 1);
            if table.is_raw_lob(&named, literal) {
                continue;
            }
            match self.add(|out| write(table, &named, literal, storage, out)) {
                Ok(json) => image[index] = Some(json),
                Err(error) if !error.is::<Unreadable>() || table.key.contains(&index) => {
                    return Err(error).with_context(|| format!("column {column}"));
                }
                Err(_) if table.fields[index].unsupported => {
                    reread_need.raise(RereadNeed::IfPossible)
                }
                Err(error) => {
                    reread_need.raise(RereadNeed::Required(format!("column {column}: {error}")))
                }
            }
        }
        Ok(reread_need)
    }

    /// Fails if a change does not identify its row.
    pub fn check_change_identifies_row(
        &self,
        table: &CapturedTable,
        before: &Option<RowImage>,
        after: &Option<RowImage>,
    ) -> Result<()> {
        let mut images = before.iter().chain(after.iter().filter(|_| !table.key.is_empty()));
        images.try_for_each(|image| self.check_identifies_row(table, image))
    }

    /// Fails if an image does not identify its row.
    pub fn check_identifies_row(&self, table: &CapturedTable, image: &RowImage) -> Result<()> {
        let lacks = |index: &usize| image[*index].is_none();
        let is_logged =
            |index: &usize| table.fields[*index].is_scalar() && !table.fields[*index].hides_default;
        let missing_column = match table.key.is_empty() {
            true => (0..image.len()).filter(is_logged).find(lacks),
            false => table.key.iter().copied().find(lacks),
        };
        let name = &table.shape.name;
        ensure!(
            missing_column.is_none(),
            "the redo lacks the column {}, so it does not say which row changed. For later changes, \
             run ALTER TABLE \"{}\".\"{}\" ADD SUPPLEMENTAL LOG DATA (ALL) COLUMNS",
            table.column_name(missing_column.unwrap_or_default()),
            name.schema,
            name.table
        );
        Ok(())
    }

    /// The key's values as text. For a keyless table, all values that the redo always carries.
    pub fn identity(&self, table: &CapturedTable, image: &RowImage) -> String {
        let identifies = |index: &usize| {
            if table.key.is_empty() {
                table.fields[*index].is_scalar()
            } else {
                table.key.contains(index)
            }
        };
        (0..image.len())
            .filter(identifies)
            .flat_map(|index| [self.get(image, index).unwrap_or("null"), ","])
            .collect()
    }
}

fn write(
    table: &CapturedTable,
    named: &ColumnRef,
    literal: &Literal,
    storage: &StorageFormat,
    out: &mut String,
) -> Result<()> {
    let field = &table.fields[named.index];
    match literal {
        Literal::Unknown => bail!(Unreadable("its value".into())),
        Literal::Bytes(bytes) if named.raw => return raw::write(field.kind, bytes, storage, out),
        Literal::Bytes(bytes) if !field.is_binary() => storage.check_is_utf8(bytes)?,
        _ => {}
    }
    value::write(field.kind, literal, out)
}
