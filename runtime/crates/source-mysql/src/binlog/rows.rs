//! Parses rows events, and writes their before and after images as JSON.

use std::borrow::Cow;

use anyhow::{Result, ensure};

use super::bytes::{ByteReader, has_bit};
use super::json::JsonStyle;
use super::{json_diff, value};
use crate::schema::{ColumnType, RowEncoder};

const PARTIAL_UPDATE: u8 = 39;
const NO_FOREIGN_KEY_CHECKS: u64 = 2;

/// A table's columns as one table map describes them.
pub struct RowLayout {
    pub table: RowEncoder,
    pub sizes: Vec<usize>,
    /// If not, the table map has no names, and the columns are those of the schema history.
    pub is_logged: bool,
    pub json_style: JsonStyle,
}

pub struct RowsEvent<'r> {
    /// `c`, `u` or `d`
    pub op: &'static str,
    layout: &'r RowLayout,
    /// For each image, how many of the hidden columns it has.
    hidden: [usize; 2],
    may_have_diffs: bool,
    data: Cow<'r, [u8]>,
    offset: usize,
}

impl<'r> RowsEvent<'r> {
    pub fn is_kind(kind: u8) -> bool {
        matches!(kind, 23..=25 | 30..=32 | PARTIAL_UPDATE | 166..=171)
    }

    pub fn table_id(data: &[u8]) -> Result<u64> {
        ByteReader(data).little_endian(6)
    }

    /// Whether foreign keys may have passed the event's changes on to other rows.
    pub fn may_cascade(kind: u8, data: &[u8]) -> Result<bool> {
        let flags = ByteReader(data).little_endian(8)? >> 48;
        Ok(Self::op(kind) != "c" && flags & NO_FOREIGN_KEY_CHECKS == 0)
    }

    fn op(kind: u8) -> &'static str {
        match kind {
            23 | 30 | 166 | 169 => "c",
            25 | 32 | 168 | 171 => "d",
            _ => "u",
        }
    }

    pub fn parse(kind: u8, data: &'r [u8], layout: &'r RowLayout) -> Result<Self> {
        let (op, mut data) = (Self::op(kind), ByteReader(data));
        data.take(8)?;
        if !matches!(kind, 23..=25 | 166..=168) {
            let extra = data.little_endian(2)?.saturating_sub(2);
            data.take(extra.try_into()?)?;
        }
        let (count, visible) = (data.packed_integer()?, layout.table.fields.len());
        ensure!(count == layout.sizes.len(), "the rows have other columns than their table map");
        let mut hidden = [0; 2];
        for hidden in hidden.iter_mut().take(if op == "u" { 2 } else { 1 }) {
            let present = data.take(count.div_ceil(8))?;
            ensure!(
                (0..visible).all(|index| has_bit(present, index)),
                "a change was logged without some columns, by a session whose binlog_row_image is \
                 not FULL; fix that client"
            );
            *hidden = (visible..count).filter(|index| has_bit(present, *index)).count();
        }
        let data = if kind >= 166 { data.inflate()?.into() } else { data.0.into() };
        Ok(Self { op, layout, hidden, may_have_diffs: kind == PARTIAL_UPDATE, data, offset: 0 })
    }

    pub fn is_done(&self) -> bool {
        self.offset >= self.data.len()
    }

    /// Appends the next row's `,"before":…,"after":…`. `values` gets the values of the two images,
    /// and is left empty for one that the row lacks.
    pub fn write_next(&mut self, out: &mut String, values: Option<&mut [String; 2]>) -> Result<()> {
        let mut images = RowImages {
            layout: self.layout,
            data: ByteReader(&self.data[self.offset..]),
            documents: self.may_have_diffs.then(Vec::new),
            diffs: &[],
        };
        let mut hidden = self.hidden.into_iter();
        let mut values = values.into_iter().flatten();
        for (member, op_without_image) in [(",\"before\":", "c"), (",\"after\":", "d")] {
            let mut values = values.next();
            values.iter_mut().for_each(|values| values.clear());
            out.push_str(member);
            if self.op == op_without_image {
                out.push_str("null");
                continue;
            }
            if op_without_image == "d" {
                images.read_options()?;
            }
            images.write(hidden.next().unwrap_or(0), out, values)?;
        }
        self.offset = self.data.len() - images.data.0.len();
        Ok(())
    }
}

struct RowImages<'i> {
    layout: &'i RowLayout,
    data: ByteReader<'i>,
    /// In a partial update, the JSON values that have been read.
    documents: Option<Vec<&'i [u8]>>,
    /// A bit for each JSON column that has only its changes.
    diffs: &'i [u8],
}

impl RowImages<'_> {
    fn read_options(&mut self) -> Result<()> {
        let Some(documents) = &self.documents else { return Ok(()) };
        let options = self.data.packed_integer()?;
        ensure!(options <= 1, "the rows have options, {options}, that are not known");
        self.diffs = self.data.take(documents.len().div_ceil(8) * options)?;
        Ok(())
    }

    fn write(
        &mut self,
        hidden: usize,
        out: &mut String,
        values: Option<&mut String>,
    ) -> Result<()> {
        let Self { layout: RowLayout { table, sizes, json_style, .. }, data, documents, diffs } =
            self;
        let (visible, mut json_columns) = (table.fields.len(), 0..);
        let nulls = data.take((visible + hidden).div_ceil(8))?;
        table.write_row(out, values, |index, field, out| {
            let is_null = has_bit(nulls, index);
            if let Some(documents) = documents.as_mut().filter(|_| field.kind == ColumnType::Json) {
                let (mut ahead, number) = (*data, json_columns.next().unwrap_or(0));
                let stored = if is_null { &[] } else { ahead.prefixed_bytes(sizes[index])? };
                documents.push(stored);
                if !is_null && has_bit(diffs, number) {
                    *data = ahead;
                    return json_diff::write(documents[number], stored, out);
                }
            }
            if is_null {
                out.push_str("null");
                return Ok(());
            }
            value::write(field, sizes[index], *json_style, data, out)
        })?;
        let hashes = (visible..visible + hidden).filter(|index| !has_bit(nulls, *index)).count();
        data.take(hashes * 8).map(drop)
    }
}
