//! Records how a table's columns have changed. A row is stored with its schema version, which is the
//! number of migrations so far, and gets the later ones when it is read. So DDL rewrites no rows.

use std::collections::BTreeMap;

use plugin_sdk::names::same_but_for_case;
use plugin_sdk::{Column, Context, Decimal, Kind, Result, Row, Shape, Type, Value};
use serde::{Deserialize, Serialize};

/// The fields with a serde default, here and in [`Migration`], are missing from an older release's state.
#[derive(Default, Serialize, Deserialize)]
pub struct SchemaHistory {
    /// The columns that rows are stored under.
    pub key: Vec<String>,
    pub columns: Vec<String>,
    /// The type of each of `columns`.
    #[serde(default)]
    pub kinds: Vec<Type>,
    pub migrations: Vec<Migration>,
    /// How plugins made the columns that rows are found by.
    pub made_by: Option<Vec<Option<String>>>,
    /// The columns that the config names, by those names.
    #[serde(default, rename = "named")]
    pub resolved: BTreeMap<String, ResolvedColumn>,
}

/// The column that a name in the config stands for: the column of that name or, while there is
/// none, the one that last had it.
#[derive(Clone, Serialize, Deserialize)]
pub struct ResolvedColumn {
    pub column: Column,
    pub is_dropped: bool,
}

/// The change from one schema version to the next.
#[derive(Default, Serialize, Deserialize)]
pub struct Migration {
    /// The table's columns before this migration.
    earlier: Vec<String>,
    dropped: Vec<String>,
    renamed: Vec<(String, String)>,
    /// New columns that are NULL in older rows. One whose values are not known stays absent.
    added: Vec<String>,
    /// The columns that have another type, with the old one and the new.
    #[serde(default)]
    retyped: Vec<(String, Type, Type)>,
}

impl ResolvedColumn {
    /// The column's current name, unless it is dropped.
    pub fn name(&self) -> Option<&String> {
        (!self.is_dropped).then_some(&self.column.name)
    }
}

impl SchemaHistory {
    /// Records the table's next shape. Returns the columns whose values may not convert to their new
    /// type. Such a value is absent from the decoded row.
    pub fn migrate(&mut self, shape: &Shape, is_ddl: bool) -> Vec<String> {
        let migration = Migration::between(self, shape, is_ddl);
        let may_fail =
            migration.retyped.iter().filter(|(_, from, to)| !always_converts(*from, *to));
        let retyped = may_fail.map(|(name, ..)| name.clone()).collect();
        let columns: Vec<String> = shape.column_names().map(str::to_owned).collect();
        if !self.columns.is_empty() && (self.columns != columns || migration.changes_values()) {
            self.key =
                self.key.iter().map(|name| migration.follow(name).unwrap_or_default()).collect();
            for resolved in self.resolved.values_mut() {
                match resolved.name().and_then(|name| migration.follow(name)) {
                    Some(name) => resolved.column.name = name,
                    None => resolved.is_dropped = true,
                }
            }
            self.migrations.push(migration);
        }
        (self.columns, self.kinds) =
            (columns, shape.columns.iter().map(|column| column.kind).collect());
        retyped
    }

    pub fn resolve(&self, name: &str, shape: &Shape) -> Result<ResolvedColumn> {
        let present =
            |column: &Column| ResolvedColumn { column: column.clone(), is_dropped: false };
        Ok(match self.resolved.get(name) {
            Some(earlier) if shape.find(name)?.is_none() => {
                let renamed = earlier.name().and_then(|name| shape.exact(name));
                renamed
                    .map_or_else(|| ResolvedColumn { is_dropped: true, ..earlier.clone() }, present)
            }
            _ => present(shape.column(name)?),
        })
    }

    /// What a column of that version is called now, if it still has the same values.
    pub fn follow(&self, name: &str, version: usize) -> Option<String> {
        self.migrations.iter().skip(version).try_fold(name.to_owned(), |name, migration| {
            migration
                .follow(&name)
                .filter(|name| migration.retyped.iter().all(|(retyped, ..)| retyped != name))
        })
    }

    /// A row that has just the table's columns is stored as a JSON array, and any other as an object.
    pub fn encode(&self, row: &Row) -> String {
        let mut stored = String::with_capacity(512);
        stored.push_str(Value::from(self.migrations.len()).json());
        match row.has_names(self.columns.iter().map(String::as_str)) {
            true => row.write_values(&mut stored),
            false => row.write(&mut stored),
        }
        stored
    }

    pub fn decode<'a>(&'a self, stored: &'a [u8], version: usize) -> Result<Row<'a>> {
        let stored = str::from_utf8(stored)?;
        let (stored_version, json) =
            stored.split_at(stored.bytes().take_while(u8::is_ascii_digit).count());
        let stored_version: usize = stored_version.parse().context("a stored row is damaged")?;
        let columns =
            self.migrations.get(stored_version).map_or(&self.columns, |next| &next.earlier);
        let mut row = match json.starts_with('[') {
            true => Row::of_values(columns, json)?,
            false => Row::parse(json)?,
        };
        for migration in self.migrations.iter().take(version).skip(stored_version) {
            migration.apply(&mut row);
        }
        Ok(row)
    }
}

impl Migration {
    fn between(history: &SchemaHistory, shape: &Shape, is_ddl: bool) -> Self {
        let old = &history.columns;
        let old_name = |column: &Column| {
            let is_free = column.stale || !old.contains(&column.name);
            // A source need not say that only the letter case has changed.
            let is_recased = |name: &&String| {
                same_but_for_case(name, &column.name) && shape.exact(name).is_none()
            };
            let name = column
                .renamed_from
                .as_ref()
                .or_else(|| old.iter().find(is_recased).filter(|_| !column.stale));
            name.filter(|name| is_free && old.contains(name)).cloned()
        };
        let renamed = shape
            .columns
            .iter()
            .filter_map(|column| Some((old_name(column)?, column.name.clone())));
        let mut migration =
            Self { earlier: old.clone(), renamed: renamed.collect(), ..Self::default() };
        let is_renamed = |name: &String| migration.renamed.iter().any(|(from, _)| from == name);
        let is_kept = |name: &String| shape.exact(name).is_some_and(|column| !column.stale);
        migration.dropped =
            old.iter().filter(|name| !is_renamed(name) && !is_kept(name)).cloned().collect();

        for column in &shape.columns {
            let origin =
                old.iter().position(|name| migration.follow(name).as_ref() == Some(&column.name));
            let name = column.name.clone();
            match origin.map(|index| history.kinds.get(index).filter(|_| is_ddl)) {
                None if migration.begins_as_null(column, history, is_ddl) => {
                    migration.added.push(name)
                }
                None | Some(None) => {}
                Some(Some(kind)) if *kind == column.kind => {}
                Some(Some(kind)) if kind.is_numeric() && column.kind.is_numeric() => {}
                Some(Some(kind)) => migration.retyped.push((name, *kind, column.kind)),
            }
        }
        migration
    }

    fn begins_as_null(&self, column: &Column, history: &SchemaHistory, is_ddl: bool) -> bool {
        let name = &column.name;
        // The source has learnt, too late, that the column it just announced already had values.
        let is_correction = self.dropped.contains(name)
            && history.migrations.last().is_some_and(|last| last.added.contains(name));
        // An earlier transform that renames a column, or stops dropping one, looks the same.
        let may_be_old = !self.dropped.is_empty()
            || history.migrations.iter().any(|earlier| earlier.dropped.contains(name));
        !column.backfilled && !is_correction && (is_ddl || !may_be_old)
    }

    fn changes_values(&self) -> bool {
        !(self.dropped.is_empty() && self.renamed.is_empty() && self.retyped.is_empty())
    }

    /// A column's next name, unless it is dropped.
    fn follow(&self, name: &str) -> Option<String> {
        let renamed = self.renamed.iter().find(|(from, _)| from == name);
        let is_dropped = self.dropped.iter().any(|dropped| dropped == name);
        (!is_dropped).then(|| renamed.map_or(name, |(_, to)| to).to_owned())
    }

    fn apply(&self, row: &mut Row) {
        row.retain(|name| {
            let keep = !self.dropped.iter().any(|dropped| dropped == name);
            if let Some((_, to)) = self.renamed.iter().find(|(from, _)| from == name) {
                *name = to.clone().into();
            }
            keep
        });
        for name in &self.added {
            if row.exact(name).is_none() {
                row.set_exact(name, Value::NULL);
            }
        }
        for (name, from, to) in &self.retyped {
            let Some(value) = row.exact(name).filter(|value| !value.is_null()) else { continue };
            match convert(value, *from, *to) {
                Some(value) => row.set_exact(name, value),
                None => row.retain(|column| column != name),
            }
        }
    }
}

fn always_converts(from: Type, to: Type) -> bool {
    from != Type::Bytes && to == Type::Text
}

/// Merged tables change a column's type one at a time while they have rows, so it passes through text.
fn convert(value: &Value, from: Type, to: Type) -> Option<Value<'static>> {
    let text = value.text();
    match to {
        _ if always_converts(from, to) => Some(text.into_owned().into()),
        _ if from != Type::Text => None,
        Type::Integer => {
            Some(Value::from(text.parse::<Decimal>().ok()?).get::<i128>().ok()?.into())
        }
        _ if to.is_numeric() => Value::parse(&text)
            .ok()
            .filter(|number| number.kind() == Kind::Number)
            .map(Value::into_owned),
        _ => None,
    }
}
