//! Row images, whose values are JSON in one buffer for each transaction.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::raw::{self, Storage};
use super::redo::{Literal, Pairs};
use super::row::RowId;
use super::table::Table;
use super::value;

/// One entry for each of the table's fields; `None` where the redo does not carry it.
pub type Image = Vec<Option<Range<usize>>>;

/// With neither image it is a truncate.
#[derive(Clone)]
pub struct Change {
    pub table: Arc<Table>,
    pub before: Option<Image>,
    pub after: Option<Image>,
    pub scn: u64,
    pub row_id: Option<RowId>,
    /// Why its LOBs must be read again.
    pub gap: Option<Arc<str>>,
}

impl Change {
    /// Whether it gives a row another key.
    pub fn moves(&self, values: &Values) -> bool {
        self.before.as_ref().zip(self.after.as_ref()).is_some_and(|(before, after)| {
            self.table
                .key
                .iter()
                .any(|index| values.get(before, *index) != values.get(after, *index))
        })
    }
}

#[derive(Default)]
pub struct Values {
    json: String,
}

impl Values {
    pub fn for_rows(count: usize) -> Self {
        Self { json: String::with_capacity(count * 128) }
    }

    #[inline]
    pub fn get(&self, image: &Image, index: usize) -> Option<&str> {
        image.get(index)?.clone().map(|range| &self.json[range])
    }

    #[inline]
    pub fn add(&mut self, write: impl FnOnce(&mut String) -> Result<()>) -> Result<Range<usize>> {
        let start = self.json.len();
        write(&mut self.json).map(|()| start..self.json.len())
    }

    pub fn add_json(&mut self, json: &str) -> Range<usize> {
        self.json.push_str(json);
        self.json.len() - json.len()..self.json.len()
    }

    pub fn len(&self) -> usize {
        self.json.len()
    }

    /// Forgets what was added since it had this length.
    pub fn truncate(&mut self, length: usize) {
        self.json.truncate(length);
    }

    /// The row that a `where` names.
    pub fn conditions(
        &mut self,
        table: &Table,
        mut pairs: Pairs,
        storage: &Storage,
    ) -> Result<Image> {
        // Here it only stands in for a LOB that the redo does not carry.
        pairs.retain(|(_, literal)| *literal != Literal::Empty);
        let mut image = vec![None; table.fields.len()];
        self.assign(table, &mut image, &pairs, storage).map(|()| image)
    }

    pub fn assign(
        &mut self,
        table: &Table,
        image: &mut Image,
        pairs: &Pairs,
        storage: &Storage,
    ) -> Result<()> {
        let mut guess = 0;
        for (name, literal) in pairs {
            let Some(named) = table.find(name, guess)? else { continue };
            let kind = table.fields[named.index].kind;
            let written = match literal {
                Literal::Unknown => {
                    table.warn_unsupported(named.index);
                    None
                }
                _ if table.is_raw_lob(&named, literal) => None,
                Literal::Bytes(bytes) if named.raw => {
                    Some(self.add(|out| raw::write(kind, bytes, storage, out)))
                }
                literal => Some(self.add(|out| value::write(kind, literal, out))),
            };
            image[named.index] = written
                .transpose()
                .with_context(|| format!("column {}", table.column_name(named.index)))?;
            guess = named.index + 1;
        }
        Ok(())
    }

    /// Refuses a change that does not say which row it is of.
    pub fn check_identify(
        &self,
        table: &Table,
        before: &Option<Image>,
        after: &Option<Image>,
    ) -> Result<()> {
        let mut images = before.iter().chain(after.iter().filter(|_| !table.key.is_empty()));
        images.try_for_each(|image| self.check_identifies(table, image))
    }

    /// Refuses an image that does not say which row it is.
    pub fn check_identifies(&self, table: &Table, image: &Image) -> Result<()> {
        let lacks = |index: &usize| image[*index].is_none();
        let unsaid = match table.key.is_empty() {
            true => (0..image.len()).filter(|index| !table.fields[*index].out_of_line).find(lacks),
            false => table.key.iter().copied().find(lacks),
        };
        let name = &table.shape.name;
        ensure!(
            unsaid.is_none(),
            "the redo lacks the column {}, so it does not say which row changed. For later changes, \
             run ALTER TABLE \"{}\".\"{}\" ADD SUPPLEMENTAL LOG DATA (ALL) COLUMNS",
            table.column_name(unsaid.unwrap_or_default()),
            name.schema,
            name.table
        );
        Ok(())
    }

    /// The key's values; for a keyless table, all that the redo always carries.
    pub fn identity(&self, table: &Table, image: &Image) -> String {
        let identifies = |index: &usize| {
            if table.key.is_empty() {
                !table.fields[*index].out_of_line
            } else {
                table.key.contains(index)
            }
        };
        (0..image.len())
            .filter(identifies)
            .flat_map(|index| [self.get(image, index).unwrap_or_default(), ","])
            .collect()
    }
}
