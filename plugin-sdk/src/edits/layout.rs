//! The fixed text of one table's events, between which their values go.

use anyhow::{Context, Result};

use crate::bytes::after;
use crate::index::{Image, Line, SCHEMA_START, pack, unpack};
use crate::{Event, Value};

#[derive(Clone)]
pub struct Layout {
    /// From the quote after the op to the colon after `before`.
    pub routing: String,
    /// What comes before each value of a row.
    pub members: Vec<String>,
    /// The end of the schema, and a record's word for the ends of the table and the key. None if a
    /// name has an escape, which a line with a record must not.
    pub(super) ends: Option<(usize, u32)>,
}

impl Layout {
    pub fn new<'n>(
        (schema, table): (&str, &str),
        key: impl Iterator<Item = &'n str>,
        columns: impl Iterator<Item = &'n str>,
    ) -> Self {
        let json = |text: &str| Value::from(text).json().to_owned();
        let (schema, table, key) =
            (json(schema), json(table), key.map(json).collect::<Vec<_>>().join(","));
        let routing = format!(r#"","schema":{schema},"table":{table},"key":[{key}],"before":"#);
        let member =
            |(index, name)| format!("{}{}:", if index == 0 { '{' } else { ',' }, json(name));
        let members: Vec<String> = columns.enumerate().map(member).collect();
        let schema_end = SCHEMA_START + schema.len() - 2;
        let table_end = schema_end + r#"","table":""#.len() + table.len() - 2;
        let key_end = table_end + r#"","key":[]"#.len() + key.len();
        let is_plain = members.iter().chain([&routing]).all(|text| !text.contains('\\'));
        Self { ends: is_plain.then(|| (schema_end, pack(table_end, key_end))), routing, members }
    }

    /// That of an example, which is a line of JSON.
    pub fn of_example(line: &str) -> Result<Self> {
        let event = Event::parse(line)?;
        let row = event.after.as_ref().or(event.before.as_ref()).filter(|row| !row.is_empty());
        let columns = row.context("its example has no columns")?.iter().map(|(name, _)| name);
        Ok(Self::new(
            (&event.schema, &event.table),
            event.key().iter().map(|name| &**name),
            columns,
        ))
    }

    /// Whether the line has a record and this layout, and is NULL in the columns of these indexes.
    #[inline]
    pub fn fits(&self, line: Line, nulls: &[usize]) -> bool {
        let (bytes, Some(parts)) = (line.text.as_bytes(), line.parts()) else { return false };
        let fits = |Image { range, values }: Image| {
            let mut at = range.start;
            let is_next = |(member, word): (&String, &u32)| {
                let (start, end) = unpack(*word);
                after(bytes, std::mem::replace(&mut at, end), member) == Some(start)
            };
            let is_null = |column: &usize| bytes.get(unpack(values[*column]).0) == Some(&b'n');
            values.is_empty()
                || (values.len() == self.members.len()
                    && self.members.iter().zip(values).all(is_next)
                    && nulls.iter().all(is_null))
        };
        after(bytes, r#"{"op":"c"#.len(), &self.routing) == Some(parts.before.range.start)
            && fits(parts.before)
            && fits(parts.after)
    }
}
