//! A row image: names and values that still point into the batch.

use std::borrow::Cow;
use std::fmt;

use anyhow::{Context, Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::names::same_but_for_case;
use crate::scan::{Scanner, write_string};
use crate::{FromValue, Value};

/// One image of a row. Only the values that are asked for get decoded.
///
/// Names match in any letter case, an exact spelling first. A column that the source's log did
/// not carry is *absent*, which is not NULL: sinks keep the value that they have.
///
/// ```
/// # use plugin_sdk::{Absent, Row};
/// let mut row = Row::parse(r#"{"ID":7,"NAME":"pot","NOTE":null}"#)?;
/// assert_eq!(row.get::<i64>("id")?, 7);
/// assert_eq!(row.get::<Option<String>>("NOTE")?, None);
/// assert!(row.get::<Option<String>>("PHOTO").unwrap_err().is::<Absent>());
/// row.set("NAME", row.get::<String>("NAME")?.to_uppercase());
/// row.remove("NOTE");
/// assert_eq!(row.to_json(), r#"{"ID":7,"NAME":"POT"}"#);
/// # Ok::<(), plugin_sdk::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Row<'a> {
    fields: Vec<(Cow<'a, str>, Value<'a>)>,
    /// The row's JSON, for as long as nothing has changed.
    unchanged: Option<&'a str>,
}

/// The error of reading a column that the row does not carry.
#[derive(Debug)]
pub struct Absent(String);

impl fmt::Display for Absent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the row does not carry column {}. If the table has it, have the source log whole rows \
             (in Oracle: ALTER TABLE … ADD SUPPLEMENTAL LOG DATA (ALL) COLUMNS); an unchanged LOB \
             is never logged",
            self.0
        )
    }
}

impl std::error::Error for Absent {}

impl<'a> Row<'a> {
    /// A row with no columns.
    pub fn new() -> Self {
        Self::default()
    }

    /// Checks and indexes a JSON object on one line.
    pub fn parse(json: &'a str) -> Result<Self> {
        let mut scanner = Scanner::new(json);
        let row = Self::scan(&mut scanner)?;
        scanner.end()?;
        Ok(row)
    }

    pub(crate) fn scan(scanner: &mut Scanner<'a>) -> Result<Self> {
        let start = scanner.position();
        let mut fields = Vec::with_capacity(12);
        scanner.object(|scanner, name| {
            fields.push((name, Value::checked(scanner.value()?)));
            Ok(())
        })?;
        Ok(Self { fields, unchanged: Some(scanner.since(start)) })
    }

    /// A row with the fields of a serde struct.
    pub fn from_serde(value: &impl Serialize) -> Result<Row<'static>> {
        Ok(Row::parse(&serde_json::to_string(value)?)?.into_owned())
    }

    /// The row as a serde struct. Simple, but it decodes every field.
    ///
    /// ```
    /// # use plugin_sdk::Row;
    /// #[derive(serde::Serialize, serde::Deserialize)]
    /// #[serde(rename_all = "UPPERCASE")]
    /// struct Line {
    ///     qty: u32,
    /// }
    ///
    /// let line: Line = Row::parse(r#"{"QTY":2}"#)?.to_serde()?;
    /// assert_eq!(Row::from_serde(&Line { qty: line.qty + 1 })?.to_json(), r#"{"QTY":3}"#);
    /// # Ok::<(), plugin_sdk::Error>(())
    /// ```
    pub fn to_serde<T: DeserializeOwned>(&self) -> Result<T> {
        Ok(serde_json::from_str(&self.to_json())?)
    }

    /// A column as a Rust type. NULL needs an `Option`; an absent column is an [`Absent`] error.
    pub fn get<T: FromValue>(&self, name: &str) -> Result<T> {
        let value = self.value(name).ok_or_else(|| absent(name))?;
        value.get().with_context(|| format!("column {name}"))
    }

    /// A column's value, or `None` if it is absent.
    pub fn value(&self, name: &str) -> Option<&Value<'a>> {
        self.position(name).map(|index| &self.fields[index].1)
    }

    /// Like [`value`](Self::value), for a name spelt exactly as in the table's shape.
    pub fn exact(&self, name: &str) -> Option<&Value<'a>> {
        self.exact_position(name).map(|index| &self.fields[index].1)
    }

    /// Like [`exact`](Self::exact), but an absent column is an [`Absent`] error.
    pub fn require(&self, name: &str) -> Result<&Value<'a>> {
        self.exact(name).ok_or_else(|| absent(name))
    }

    /// Replaces a column's value, or adds the column.
    pub fn set(&mut self, name: &str, value: impl Into<Value<'a>>) {
        self.put(self.position(name), name, value.into());
    }

    /// Like [`set`](Self::set), for a name spelt exactly as in the table's shape.
    pub fn set_exact(&mut self, name: &str, value: impl Into<Value<'a>>) {
        self.put(self.exact_position(name), name, value.into());
    }

    /// Takes a column out. Drop it from the table's shape too, or it only counts as absent.
    pub fn remove(&mut self, name: &str) -> Option<Value<'a>> {
        let index = self.position(name)?;
        self.unchanged = None;
        Some(self.fields.remove(index).1)
    }

    /// Renames a column, if the row carries it.
    pub fn rename(&mut self, name: &str, to: &str) {
        if let Some(index) = self.position(name) {
            self.unchanged = None;
            self.fields[index].0 = Cow::Owned(to.to_owned());
        }
    }

    /// Keeps the columns for which `keep` is true, and lets it change their names.
    pub fn retain(&mut self, mut keep: impl FnMut(&mut Cow<'a, str>) -> bool) {
        self.unchanged = None;
        self.fields.retain_mut(|(name, _)| keep(name));
    }

    /// Adds the columns of `older` that this row does not carry.
    pub fn fill_from(&mut self, older: &Row<'a>) {
        for (index, (name, value)) in older.fields.iter().enumerate() {
            let aligned = self.fields.get(index).is_some_and(|(own, _)| own == name);
            if !aligned && self.exact(name).is_none() {
                self.unchanged = None;
                self.fields.insert(index.min(self.len()), (name.clone(), value.clone()));
            }
        }
    }

    /// The columns, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value<'a>)> + Clone {
        self.fields.iter().map(|(name, value)| (name.as_ref(), value))
    }

    /// How many columns the row carries.
    pub fn len(&self) -> usize {
        self.fields.len()
    }

    /// Whether the row carries no column.
    pub fn is_empty(&self) -> bool {
        self.fields.is_empty()
    }

    /// The same row, free of the batch that it came in.
    pub fn into_owned(self) -> Row<'static> {
        let own = |(name, value): (Cow<str>, Value)| (name.into_owned().into(), value.into_owned());
        Row { fields: self.fields.into_iter().map(own).collect(), unchanged: None }
    }

    /// The row as a JSON object.
    pub fn to_json(&self) -> String {
        let mut json = String::new();
        self.write(&mut json);
        json
    }

    /// Appends the row to `out` as a JSON object.
    pub fn write(&self, out: &mut String) {
        if let Some(json) = self.unchanged {
            return out.push_str(json);
        }
        out.push('{');
        self.write_members(out);
        out.push('}');
    }

    pub(crate) fn write_members(&self, out: &mut String) {
        for (index, (name, value)) in self.fields.iter().enumerate() {
            if index > 0 {
                out.push(',');
            }
            write_string(name, out);
            out.push(':');
            out.push_str(value.json());
        }
    }

    pub(crate) fn push(&mut self, name: Cow<'a, str>, value: Value<'a>) {
        self.unchanged = None;
        self.fields.push((name, value));
    }

    fn put(&mut self, index: Option<usize>, name: &str, value: Value<'a>) {
        self.unchanged = None;
        match index {
            Some(index) => self.fields[index].1 = value,
            None => self.fields.push((Cow::Owned(name.to_owned()), value)),
        }
    }

    fn exact_position(&self, name: &str) -> Option<usize> {
        self.fields.iter().position(|(own, _)| own == name)
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.exact_position(name).or_else(|| {
            let mut alike = (0..self.len()).filter(|&i| same_but_for_case(&self.fields[i].0, name));
            alike.next().filter(|_| alike.next().is_none())
        })
    }
}

fn absent(name: &str) -> Error {
    Absent(name.to_owned()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn untouched_values_keep_their_bytes() {
        let mut row = Row::parse(r#"{"A":1.10,"B":"\u00e9","C":[1, 2]}"#).unwrap();
        row.rename("b", "say \"hi\"");
        row.set("d", None::<i64>);
        assert_eq!(row.to_json(), r#"{"A":1.10,"say \"hi\"":"\u00e9","C":[1, 2],"d":null}"#);
    }

    #[test]
    fn absent_is_not_null() {
        let row = Row::parse(r#"{"A":null}"#).unwrap();
        assert_eq!(row.get::<Option<i64>>("a").unwrap(), None);
        assert!(row.get::<Option<i64>>("B").unwrap_err().is::<Absent>());
    }

    #[test]
    fn exact_spelling_decides_between_twins() {
        let row = Row::parse(r#"{"ID":1,"Id":2}"#).unwrap();
        assert_eq!(row.get::<i64>("Id").unwrap(), 2);
        assert!(row.value("id").is_none());
    }

    #[test]
    fn serde_structs_keep_exact_digits() {
        #[derive(serde::Serialize, serde::Deserialize)]
        struct Priced {
            price: crate::Decimal,
        }
        let json = r#"{"price":12345678901234567890.123456789}"#;
        let priced: Priced = Row::parse(json).unwrap().to_serde().unwrap();
        assert_eq!(Row::from_serde(&priced).unwrap().to_json(), json);
    }
}
