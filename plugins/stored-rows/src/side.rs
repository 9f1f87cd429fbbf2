//! The stored rows of one side of a join, which outlive changes to their table's columns.

use plugin_sdk::{Context, Event, Result, Row, Scan, Shape, State, Value, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::index::{new_key, push_part};
use crate::{JoinColumns, is_within};

/// The first byte of an index's keys, and its columns.
type Index<'i> = (u8, &'i JoinColumns);

/// The stored rows that a change replaces, which are trusted over its `before`.
pub struct Replaced {
    /// The row under the change's old key.
    pub own: Option<Vec<u8>>,
    /// Another row under its new key, as when a change repeats after a snapshot.
    pub other: Option<Vec<u8>>,
}

pub struct Side {
    /// The first byte of this side's keys in the state.
    tag: u8,
    pub shape: Shape,
    history: History,
}

/// A row is stored with the number of migrations that it has had, and gets the rest when it is
/// read, so that DDL rewrites nothing. One that has just the table's columns is stored as a JSON
/// array, and any other as an object.
#[derive(Default, Serialize, Deserialize)]
struct History {
    key: Vec<String>,
    columns: Vec<String>,
    migrations: Vec<Migration>,
    /// How plugins made the columns that rows are found by.
    #[serde(default)]
    made_by: Option<Vec<Option<String>>>,
}

#[derive(Default, Serialize, Deserialize)]
struct Migration {
    /// The table's columns until then.
    #[serde(default)]
    earlier: Vec<String>,
    dropped: Vec<String>,
    renamed: Vec<(String, String)>,
    /// New columns that are NULL in older rows. One whose values are not known stays absent.
    added: Vec<String>,
}

impl Side {
    /// Puts into `side` the table as a shape event has it.
    pub fn reopen(
        side: &mut Option<Self>,
        tag: u8,
        event: &Event,
        state: &mut State,
    ) -> Result<()> {
        let shape = event.shape()?;
        let name = &shape.name;
        ensure!(
            !shape.key.is_empty(),
            "{name} has no key, which a join needs; give it one with extract-id"
        );
        if let Some(other) =
            side.as_ref().map(|side| &side.shape.name).filter(|other| *other != name)
        {
            bail!("one side of the join matches both {other} and {name}; merge them with rename");
        }
        *side = Some(Self::open(tag, shape, state)?);
        Ok(())
    }

    fn open(tag: u8, shape: Shape, state: &mut State) -> Result<Self> {
        let columns: Vec<String> = shape.column_names().map(str::to_owned).collect();
        let stored = state.get(&[b'H', tag]).map(|json| serde_json::from_slice(&json));
        let mut history: History = stored.transpose()?.unwrap_or_default();
        let mut reused = shape.columns.iter().filter(|column| column.stale);
        if let Some(column) = reused.find(|column| history.columns.contains(&column.name)) {
            bail!(
                "{} of {} is now another column, so the join's stored rows no longer fit; start \
                 the pipeline over, from a snapshot",
                column.name,
                shape.name
            );
        }
        if !history.columns.is_empty() && history.columns != columns {
            let migration = Migration::between(&history, &shape);
            for name in &mut history.key {
                migration.rename(name);
            }
            history.migrations.push(migration);
        }
        ensure!(
            history.key.is_empty() || history.key == shape.key,
            "the key of {} has changed, so the join's stored rows no longer fit; start the \
             pipeline over, from a snapshot",
            shape.name
        );
        (history.key, history.columns) = (shape.key.clone(), columns);
        state.put([b'H', tag], serde_json::to_vec(&history)?);
        Ok(Self { tag, shape, history })
    }

    /// Refuses a table whose key or `on` columns are now made in another way than the stored rows'.
    pub fn check_made_alike(&mut self, on: &JoinColumns, state: &mut State) -> Result<()> {
        let key = self.shape.key.iter().filter_map(|name| self.shape.exact(name));
        let made_by: Vec<_> = key.chain(&on.0).map(|column| column.made_by.clone()).collect();
        ensure!(
            self.history.made_by.replace(made_by.clone()).is_none_or(|earlier| earlier == made_by),
            "an earlier transform now gives other values in the key or `on` columns of {}, so the \
             join's stored rows no longer fit. Change it back, or start the pipeline over, from a \
             snapshot",
            self.shape.name
        );
        state.put([b'H', self.tag], serde_json::to_vec(&self.history)?);
        Ok(())
    }

    pub fn prefix(&self) -> [u8; 1] {
        [self.tag]
    }

    /// Where `row` is stored.
    pub fn state_key(&self, row: &Row) -> Result<Vec<u8>> {
        let mut key = new_key(self.tag);
        for name in &self.shape.key {
            push_part(&mut key, &row.require(name)?.canonical());
        }
        Ok(key)
    }

    pub fn replaced(&self, change: &Event, state: &mut State) -> Result<Replaced> {
        let key = |image: &Option<Row>| image.as_ref().map(|row| self.state_key(row)).transpose();
        Ok(match (key(&change.before)?, key(&change.after)?) {
            (Some(old), Some(new)) if old != new => {
                Replaced { own: state.get(&old), other: state.get(&new) }
            }
            (old, new) => {
                Replaced { own: old.or(new).and_then(|key| state.get(&key)), other: None }
            }
        })
    }

    /// Puts `new` in the place of the stored row `old`, in the index too.
    pub fn store(
        &self,
        (tag, on): Index,
        old: Option<&Row>,
        new: Option<&Row>,
        state: &mut State,
    ) -> Result<()> {
        let keys = |row: &Row| -> Result<_> {
            let key = self.state_key(row)?;
            let mut index = on.key(tag, row)?;
            index.iter_mut().for_each(|index| index.extend_from_slice(&key));
            Ok((index, key))
        };
        let (old_keys, new_keys) = (old.map(keys).transpose()?, new.map(keys).transpose()?);
        let moved = old_keys != new_keys;
        if let Some((index, key)) = old_keys.filter(|_| moved) {
            index.into_iter().chain([key]).for_each(|key| state.delete(key));
        }
        if let Some(((index, key), row)) = new_keys.zip(new) {
            state.put(key, self.encode(row));
            if let Some(index) = index.filter(|_| moved) {
                state.put(index, []);
            }
        }
        Ok(())
    }

    /// Removes the rows within `scope`; with none, all.
    pub fn truncate(&self, index: Index, scope: Option<&Row>, state: &mut State) -> Result<()> {
        let Some(scope) = scope else {
            [self.tag, index.0].iter().for_each(|tag| state.clear(&[*tag]));
            return Ok(());
        };
        let mut scan = Scan::prefix(&self.prefix());
        while let Some(page) = state.next_page(&mut scan) {
            for (_, stored) in &page {
                let row = self.decode(stored)?;
                if is_within(scope, &row)? {
                    self.store(index, Some(&row), None, state)?;
                }
            }
        }
        Ok(())
    }

    /// How often the table's columns have changed.
    pub fn version(&self) -> usize {
        self.history.migrations.len()
    }

    pub fn encode(&self, row: &Row) -> String {
        let mut stored = String::with_capacity(512);
        stored.push_str(Value::from(self.version()).json());
        match row.has_names(self.history.columns.iter().map(String::as_str)) {
            true => row.write_values(&mut stored),
            false => row.write(&mut stored),
        }
        stored
    }

    pub fn decode<'a>(&'a self, stored: &'a [u8]) -> Result<Row<'a>> {
        self.decode_as(stored, self.version())
    }

    /// The row with the columns of a version that is no older than it.
    pub fn decode_as<'a>(&'a self, stored: &'a [u8], version: usize) -> Result<Row<'a>> {
        let stored = str::from_utf8(stored)?;
        let (had, json) = stored.split_at(stored.bytes().take_while(u8::is_ascii_digit).count());
        let had: usize = had.parse().context("a stored row is damaged")?;
        let later = self.history.migrations.get(had);
        let mut row = match json.starts_with('[') {
            true => Row::of_values(later.map_or(&self.history.columns, |own| &own.earlier), json)?,
            false => Row::parse(json)?,
        };
        for migration in self.history.migrations.iter().take(version).skip(had) {
            migration.apply(&mut row);
        }
        Ok(row)
    }

    pub fn decode_any<'a>(&'a self, stored: &'a Option<Vec<u8>>) -> Result<Option<Row<'a>>> {
        stored.as_deref().map(|stored| self.decode(stored)).transpose()
    }
}

impl Migration {
    fn between(history: &History, shape: &Shape) -> Self {
        let old = &history.columns;
        let mut migration = Self { earlier: old.clone(), ..Self::default() };
        for column in shape.columns.iter().filter(|column| !old.contains(&column.name)) {
            match column.renamed_from.as_ref().filter(|name| old.contains(name)) {
                Some(name) => migration.renamed.push((name.clone(), column.name.clone())),
                None if column.backfilled => {}
                None => migration.added.push(column.name.clone()),
            }
        }
        let renamed = |name: &String| migration.renamed.iter().any(|(from, _)| from == name);
        let gone = old.iter().filter(|name| shape.exact(name).is_none() && !renamed(name));
        migration.dropped = gone.cloned().collect();
        // So it looks when an earlier transform renames a column, or lets one through again.
        let was_dropped =
            |name: &String| history.migrations.iter().any(|own| own.dropped.contains(name));
        migration.added.retain(|name| migration.dropped.is_empty() && !was_dropped(name));
        migration
    }

    fn rename(&self, name: &mut String) {
        if let Some((_, to)) = self.renamed.iter().find(|(from, _)| from == name) {
            name.clone_from(to);
        }
    }

    fn apply(&self, row: &mut Row) {
        row.retain(|name| {
            let keep = !self.dropped.iter().any(|dropped| dropped == name);
            self.rename(name.to_mut());
            keep
        });
        for name in &self.added {
            if row.exact(name).is_none() {
                row.set_exact(name, Value::NULL);
            }
        }
    }
}
