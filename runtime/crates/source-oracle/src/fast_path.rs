//! Reads the usual redo of a table with no LOBs in one pass: Oracle's own spacing, columns in their
//! order, and simple values. Any other statement is left to the full parser, which gives the same
//! result for these.

use plugin_sdk::compact::{after, digits_end};

use crate::column::OracleType;
use crate::image::{RowImage, ValueBuffer};
use crate::mined_row::Operation;
use crate::redo::Literal;
use crate::table::CapturedTable;
use crate::value;

struct FastReader<'r> {
    sql: &'r str,
    at: usize,
    table: &'r CapturedTable,
    values: &'r mut ValueBuffer,
}

/// Returns the old and the new image, or `None` if the statement needs the full parser.
pub fn read(
    sql: &str,
    operation: Operation,
    table: &CapturedTable,
    values: &mut ValueBuffer,
) -> Option<[Option<RowImage>; 2]> {
    let length = values.len();
    let images = FastReader { sql, at: 0, table, values }.statement(operation);
    if images.is_none() {
        values.truncate(length);
    }
    images
}

impl<'r> FastReader<'r> {
    fn statement(&mut self, operation: Operation) -> Option<[Option<RowImage>; 2]> {
        let mut image = vec![None; self.table.fields.len()];
        let images = match operation {
            Operation::Insert => {
                self.begin("insert into \"")?;
                self.take(&self.table.redo_columns)?;
                for (index, value) in image.iter_mut().enumerate() {
                    if index > 0 {
                        self.take(",")?;
                    }
                    *value = Some(self.value(index)?);
                }
                self.take(")")?;
                [None, Some(image)]
            }
            Operation::Update => {
                self.begin("update \"")?;
                self.take(" set ")?;
                let mut next = 0;
                while next == 0 || self.take(", ").is_some() {
                    let index = self.column(&mut next)?;
                    self.take(" = ")?;
                    image[index] = Some(self.value(index)?);
                }
                let before = self.conditions(vec![None; image.len()])?;
                image
                    .iter_mut()
                    .zip(&before)
                    .for_each(|(new, old)| *new = new.take().or(old.clone()));
                [Some(before), Some(image)]
            }
            Operation::Delete => {
                self.begin("delete from \"")?;
                [Some(self.conditions(image)?), None]
            }
            _ => return None,
        };
        self.take(";");
        (self.at == self.sql.len()).then_some(images)
    }

    /// Skips the verb and the table's name.
    #[inline(always)]
    fn begin(&mut self, verb: &str) -> Option<()> {
        self.take(verb)?;
        self.until(b'"')?;
        self.take(".\"")?;
        self.until(b'"').map(drop)
    }

    fn conditions(&mut self, mut image: RowImage) -> Option<RowImage> {
        self.take(" where ")?;
        let mut next = 0;
        while next == 0 || self.take(" and ").is_some() {
            if self.take("ROWID = '").is_some() {
                return self.until(b'\'').map(|_| image);
            }
            let index = self.column(&mut next)?;
            image[index] = Some(match self.take(" = ") {
                Some(()) => self.value(index)?,
                None if self.table.fields[index].hides_default => return None,
                None => self.take(" IS NULL").map(|()| self.values.add_json("null"))?,
            });
        }
        Some(image)
    }

    /// Reads the name of a column at or after `next`, and returns its index.
    #[inline(always)]
    fn column(&mut self, next: &mut usize) -> Option<usize> {
        let fields = &self.table.fields;
        let index =
            (*next..fields.len()).find(|index| self.take(&fields[*index].redo_name).is_some())?;
        *next = index + 1;
        Some(index)
    }

    #[inline(always)]
    fn value(&mut self, index: usize) -> Option<std::ops::Range<usize>> {
        let kind = self.table.fields[index].kind;
        let literal = if self.take("'").is_some() {
            if kind == OracleType::Number
                && let Some(number) = self.canonical_number()
            {
                return Some(self.values.add_json(number));
            }
            Literal::Text(self.until(b'\'')?.into())
        } else if self.take("TO_DATE('").or_else(|| self.take("TO_TIMESTAMP('")).is_some() {
            let text = self.until(b'\'')?;
            if self.take(", '").is_some() {
                self.until(b'\'')?;
            }
            self.take(")").map(|()| Literal::Text(text.into()))?
        } else {
            self.take("NULL").map(|()| Literal::Null)?
        };
        self.values.add(|out| value::write(kind, &literal, out)).ok()
    }

    /// Reads a number that is already spelt as in events, and skips its closing quote.
    #[inline(always)]
    fn canonical_number(&mut self) -> Option<&'r str> {
        let (bytes, start) = (self.sql.as_bytes(), self.at);
        let first = start + usize::from(bytes.get(start) == Some(&b'-'));
        let whole = digits_end(bytes, first);
        let end =
            if bytes.get(whole) == Some(&b'.') { digits_end(bytes, whole + 1) } else { whole };
        let is_significant = |at: usize| matches!(bytes.get(at), Some(b'1'..=b'9'));
        let is_canonical = is_significant(first) && (end == whole || is_significant(end - 1));
        let number = self.sql.get(start..end).filter(|number| is_canonical || *number == "0")?;
        self.at = after(bytes, end, "'")?;
        Some(number)
    }

    #[inline(always)]
    fn take(&mut self, text: &str) -> Option<()> {
        after(self.sql.as_bytes(), self.at, text).map(|end| self.at = end)
    }

    /// Reads the text up to `end`, and skips `end`. A doubled `end` matches nothing that can
    /// follow, so such a statement goes to the full parser.
    #[inline(always)]
    fn until(&mut self, end: u8) -> Option<&'r str> {
        let start = self.at;
        self.at = plugin_sdk::compact::find_ascii(self.sql.as_bytes(), start, end) + 1;
        self.sql.get(start..self.at - 1).filter(|_| self.at <= self.sql.len())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::raw::StorageFormat;
    use crate::redo::dml;
    use crate::redo::dml::Dml;

    #[test]
    fn whatever_it_reads_the_parser_reads_alike() {
        let columns = [("K", "NUMBER"), ("D", "DATE"), ("T", "VARCHAR2")];
        let columns = columns.map(|(name, kind)| json!({"COLUMN_NAME": name, "DATA_TYPE": kind}));
        let table = json!({"OWNER": "S", "TABLE_NAME": "T", "COLUMNS": columns});
        let table = CapturedTable::new(serde_json::from_value(table).unwrap()).unwrap();
        let [charset, national_charset, time_zone] = Default::default();
        let storage = StorageFormat { charset, national_charset, time_zone };
        let texts = |values: &ValueBuffer, image: &RowImage| {
            (0..3).map(|index| values.get(image, index).map(str::to_owned)).collect::<Vec<_>>()
        };
        let date = "TO_DATE('2020-07-30 15:22:00', 'YYYY-MM-DD HH24:MI:SS')";
        for (operation, valid) in [
            (
                Operation::Insert,
                format!(r#"insert into "S"."T"("K","D","T") values ('.5',{date},NULL);"#),
            ),
            (
                Operation::Update,
                format!(
                    r#"update "S"."T" set "K" = '-2.5', "T" = 'a, b' where "K" = '1' and "D" = {date}"#
                ),
            ),
            (
                Operation::Delete,
                r#"delete from "S"."T" where "K" = '1' and "T" IS NULL and ROWID = 'x';"#.into(),
            ),
        ] {
            assert!(read(&valid, operation, &table, &mut ValueBuffer::default()).is_some());
            for (at, new) in (0..valid.len()).flat_map(|at| {
                ["", "'", "''", "\"", " ", "9", "0", "-", ".", "x", "'||'", "é"]
                    .map(|new| (at, new))
            }) {
                for sql in [at, at + 1].map(|kept| [&valid[..at], new, &valid[kept..]].concat()) {
                    let (mut values, mut expected) =
                        (ValueBuffer::default(), ValueBuffer::default());
                    let Some([before, after]) = read(&sql, operation, &table, &mut values) else {
                        continue;
                    };
                    let Dml { assigned, conditions, .. } = dml::parse(&sql, &|_| false).unwrap();
                    let mut image = expected.conditions(&table, conditions, &storage).unwrap();
                    assert!(
                        before.is_none_or(|fast| texts(&values, &fast) == texts(&expected, &image)),
                        "{sql}"
                    );
                    expected.assign(&table, &mut image, &assigned, &storage).unwrap();
                    assert!(
                        after.is_none_or(|fast| texts(&values, &fast) == texts(&expected, &image)),
                        "{sql}"
                    );
                }
            }
        }
    }
}
