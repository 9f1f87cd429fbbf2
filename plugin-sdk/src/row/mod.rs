//! Defines a row image, whose names and values still point into the batch.

mod read;
mod write;

use std::borrow::Cow;
use std::fmt;

use anyhow::{Context, Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bytes::same;
use crate::names::same_but_for_case;
use crate::{FromValue, Value};

type Field<'a> = (Cow<'a, str>, Value<'a>);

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
    fields: Vec<Field<'a>>,
    /// The object that it was read from, if any.
    json: &'a str,
    is_unchanged: bool,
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

    /// A row with no columns, and room for so many.
    pub fn with_capacity(columns: usize) -> Self {
        Self { fields: Vec::with_capacity(columns), ..Self::new() }
    }

    /// The object that it was read from, unless it has been changed since.
    #[inline(always)]
    pub(crate) fn unchanged_json(&self) -> Option<&'a str> {
        self.is_unchanged.then_some(self.json)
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
    #[inline]
    pub fn value(&self, name: &str) -> Option<&Value<'a>> {
        self.position(name).map(|index| &self.fields[index].1)
    }

    /// Like [`value`](Self::value), for a name spelt exactly as in the table's shape.
    #[inline(always)]
    pub fn exact(&self, name: &str) -> Option<&Value<'a>> {
        self.exact_position(name).map(|index| &self.fields[index].1)
    }

    /// Like [`exact`](Self::exact), but an absent column is an [`Absent`] error.
    #[inline]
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

    /// Adds a column that the row does not carry yet, which is quicker than [`set`](Self::set).
    #[inline]
    pub fn push(&mut self, name: &'a str, value: Value<'a>) {
        self.is_unchanged = false;
        self.fields.push((name.into(), value));
    }

    /// Takes a column out. Drop it from the table's shape too, or it only counts as absent.
    pub fn remove(&mut self, name: &str) -> Option<Value<'a>> {
        let index = self.position(name)?;
        self.is_unchanged = false;
        Some(self.fields.remove(index).1)
    }

    /// Renames a column, if the row carries it.
    pub fn rename(&mut self, name: &str, to: &str) {
        if let Some(index) = self.position(name) {
            self.is_unchanged = false;
            self.fields[index].0 = Cow::Owned(to.to_owned());
        }
    }

    /// Keeps the columns for which `keep` is true, and lets it change their names.
    pub fn retain(&mut self, mut keep: impl FnMut(&mut Cow<'a, str>) -> bool) {
        self.is_unchanged = false;
        self.fields.retain_mut(|(name, _)| keep(name));
    }

    /// Gives each listed column its new name, or drops it where there is none. It is quickest where
    /// the list is in the row's order.
    pub fn rename_each(&mut self, changes: &[(impl AsRef<str>, Option<&'a str>)]) {
        let mut next = 0;
        self.retain(|name| {
            let has_name = |(old, _): &(_, _)| same(AsRef::<str>::as_ref(old), &**name);
            let found = changes.get(next).filter(|change| has_name(change)).map(|_| next);
            let Some(index) = found.or_else(|| changes.iter().position(has_name)) else {
                return true;
            };
            next = index + 1;
            changes[index].1.map(|new| *name = new.into()).is_some()
        });
    }

    /// Adds the columns of `older` that this row does not carry.
    pub fn fill_from(&mut self, older: &Row<'a>) {
        for (index, (name, value)) in older.fields.iter().enumerate() {
            let aligned =
                self.fields.get(index).is_some_and(|(column, _)| same(&**column, &**name));
            if !aligned && self.exact(name).is_none() {
                self.is_unchanged = false;
                self.fields.insert(index.min(self.len()), (name.clone(), value.clone()));
            }
        }
    }

    /// The columns, in order.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value<'a>)> + Clone {
        self.fields.iter().map(|(name, value)| (name.as_ref(), value))
    }

    /// Whether it carries just these columns, in this order.
    #[inline]
    pub fn has_names<'n>(&self, names: impl ExactSizeIterator<Item = &'n str>) -> bool {
        names.len() == self.len()
            && names.zip(&self.fields).all(|(name, field)| same(name, &*field.0))
    }

    /// How many columns the row carries.
    #[inline]
    pub fn len(&self) -> usize {
        self.fields.len()
    }

    /// Whether the row carries no column.
    pub fn is_empty(&self) -> bool {
        self.fields.is_empty()
    }

    /// The same row, free of the batch that it came in.
    pub fn into_owned(self) -> Row<'static> {
        let to_owned =
            |(name, value): (Cow<str>, Value)| (name.into_owned().into(), value.into_owned());
        Row { fields: self.fields.into_iter().map(to_owned).collect(), ..Row::new() }
    }

    /// As [`set_exact`](Self::set_exact), for a name that lives as long as the row and is not copied.
    pub fn set_borrowed(&mut self, name: &'a str, value: impl Into<Value<'a>>) {
        self.is_unchanged = false;
        match self.exact_position(name) {
            Some(index) => self.fields[index].1 = value.into(),
            None => self.fields.push((name.into(), value.into())),
        }
    }

    fn put(&mut self, index: Option<usize>, name: &str, value: Value<'a>) {
        self.is_unchanged = false;
        match index {
            Some(index) => self.fields[index].1 = value,
            None => self.fields.push((Cow::Owned(name.to_owned()), value)),
        }
    }

    #[inline(always)]
    fn exact_position(&self, name: &str) -> Option<usize> {
        self.fields.iter().position(|(column, _)| same(&**column, name))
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
