//! What `reorder` does, for a transaction that does not fit in memory: where two rows have had one
//! key, each key gets one change, from what it held before to what it holds after.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use redb::backends::FileBackend;
use redb::{Database, Durability, ReadableDatabase, ReadableTable, TableDefinition};
use serde::{Deserialize, Serialize};

use crate::image::{Change, Doubt, Image, Values};
use crate::reorder::{SWAPPED, same_row};
use crate::row::RowId;
use crate::table::Table;

const CACHE_BYTES: usize = 16 << 20;
/// By the table's number and the row's key.
const KEYS: TableDefinition<(u32, &str), &[u8]> = TableDefinition::new("keys");

pub struct NetChanges {
    scratch: Database,
    /// Each with whether a key of it has had two holders.
    tables: Vec<(Arc<Table>, bool)>,
}

#[derive(Default, Serialize, Deserialize)]
struct Key {
    /// The row that had the key when the transaction began, once a change has named it.
    first: Option<Vec<Option<String>>>,
    holders: Vec<Holder>,
    scn: u64,
}

#[derive(Serialize, Deserialize)]
struct Holder {
    row: Vec<Option<String>>,
    row_id: Option<RowId>,
    doubt: Doubt,
    /// It came to this key within the transaction.
    is_newcomer: bool,
}

impl NetChanges {
    pub fn new(folder: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(folder).context("cannot create a scratch file")?;
        let scratch = Database::builder()
            .set_cache_size(CACHE_BYTES)
            .create_with_backend(FileBackend::new(file))?;
        Ok(Self { scratch, tables: Vec::new() })
    }

    pub fn add<'c>(
        &mut self,
        changes: impl Iterator<Item = &'c Change>,
        values: &mut Values,
    ) -> Result<()> {
        let mut transaction = self.scratch.begin_write()?;
        transaction.set_durability(Durability::None)?;
        let mut keys = transaction.open_table(KEYS)?;
        for change in changes {
            let known = self.tables.iter().position(|(own, _)| own.is(&change.table));
            let number = known.unwrap_or_else(|| {
                self.tables.push((change.table.clone(), false));
                self.tables.len() - 1
            });
            self.tables[number].1 |= apply(&mut keys, number.try_into()?, change, values)?;
        }
        drop(keys);
        Ok(transaction.commit()?)
    }

    /// Whether the table's changes come from here.
    pub fn replaces(&self, table: &Table) -> bool {
        self.tables.iter().any(|(own, clashed)| *clashed && own.is(table))
    }

    pub fn for_each(self, mut take: impl FnMut(Change, &mut Values) -> Result<()>) -> Result<()> {
        let mut values = Values::default();
        for entry in self.scratch.begin_read()?.open_table(KEYS)?.iter()? {
            let (name, stored) = entry?;
            let (table, clashed) = &self.tables[name.value().0 as usize];
            let Key { first, mut holders, scn } = postcard::from_bytes(stored.value())?;
            let holder = holders.pop();
            if !clashed || (first.is_none() && holder.is_none()) {
                continue;
            }
            values.truncate(0);
            let doubt = holder.as_ref().map(|holder| holder.doubt.clone()).unwrap_or_default();
            let before = first.map(|row| image(&row, &mut values));
            let after = holder.map(|holder| image(&holder.row, &mut values));
            let change = Change { table: table.clone(), before, after, scn, row_id: None, doubt };
            take(change, &mut values)?;
        }
        Ok(())
    }
}

/// Says whether the change shows a key with two holders.
fn apply(
    keys: &mut redb::Table<(u32, &str), &[u8]>,
    number: u32,
    change: &Change,
    values: &mut Values,
) -> Result<bool> {
    let table = &change.table;
    let name = |image: &Option<Image>| image.as_ref().map(|image| values.identity(table, image));
    let (old, new, length) = (name(&change.before), name(&change.after), values.len());
    let (mut clashed, mut earlier) = (false, None);
    let mut edit = |name: &str, edit: &mut dyn FnMut(&mut Key) -> Result<()>| {
        let stored = keys.get((number, name))?.map(|stored| postcard::from_bytes(stored.value()));
        let mut key: Key = stored.transpose()?.unwrap_or_default();
        key.scn = change.scn;
        edit(&mut key)?;
        keys.insert((number, name), &postcard::to_stdvec(&key)?[..])?;
        anyhow::Ok(())
    };
    if let Some((name, before)) = old.as_ref().zip(change.before.as_ref()) {
        edit(name, &mut |key| {
            for (place, Holder { row, row_id, .. }) in key.holders.iter().enumerate() {
                let left =
                    Change { after: Some(image(row, values)), row_id: *row_id, ..change.clone() };
                if same_row(&left, change, values)? {
                    clashed |= table.definition.key_deferrable && old != new;
                    earlier = Some(key.holders.remove(place));
                    return Ok(());
                }
            }
            clashed |= !key.holders.is_empty();
            key.first = key.first.take().or_else(|| Some(owned(before, values)));
            Ok(())
        })?;
    }
    if let Some((name, after)) = new.as_ref().zip(change.after.as_ref()) {
        let mut row = owned(after, values);
        let older = earlier.iter().flat_map(|holder| &holder.row);
        for (index, (value, older)) in row.iter_mut().zip(older).enumerate() {
            *value = value.take().or_else(|| older.clone().filter(|_| change.keeps(index)));
        }
        let is_newcomer = old != new || earlier.as_ref().is_some_and(|holder| holder.is_newcomer);
        let mut doubt = earlier.map(|holder| holder.doubt).unwrap_or_default();
        doubt.raise(change.doubt.clone());
        // What it lacks is not what the targets have under this key.
        for (field, _) in
            table.fields.iter().zip(&row).filter(|(_, value)| is_newcomer && value.is_none())
        {
            doubt.raise(if field.withheld { Doubt::Suspect } else { Doubt::Gap(SWAPPED.into()) });
        }
        let mut holder = Some(Holder { row, row_id: change.row_id, doubt, is_newcomer });
        edit(name, &mut |key| {
            clashed |= !key.holders.is_empty();
            key.holders.extend(holder.take());
            Ok(())
        })?;
    }
    values.truncate(length);
    Ok(clashed)
}

fn owned(image: &Image, values: &Values) -> Vec<Option<String>> {
    (0..image.len()).map(|index| values.get(image, index).map(str::to_owned)).collect()
}

fn image(row: &[Option<String>], values: &mut Values) -> Image {
    row.iter().map(|json| json.as_ref().map(|json| values.add_json(json))).collect()
}
