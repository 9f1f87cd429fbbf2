//! Finds where a target differs from the mirror. All that grows with the table is on disk.

use std::path::Path;

use anyhow::Result;
use plugin_sdk::{Event, Row};
use redb::{ReadableTable, TableDefinition};
use tempfile::TempDir;
use tokio::runtime::Runtime;
use xxhash_rust::xxh3::xxh3_128;

use super::mirror::{Mirror, Table};
use crate::checkpoint::Store;
use crate::sink::{Image, Policy, View};

/// By its key's slot and its name in the mirror, the digest of each row that is yet to be met.
const AWAITED: TableDefinition<(&[u8], &str), u128> = TableDefinition::new("awaited");
/// By its key's slot and a number, each `Difference` as JSON.
type List = TableDefinition<'static, (&'static [u8], u64), &'static str>;
const FOUND: List = TableDefinition::new("found");
const PICKED: List = TableDefinition::new("picked");
/// How much of a key orders it. That of a keyless table is its whole row.
const ORDERED_BYTES: usize = 64;

#[derive(serde::Serialize, serde::Deserialize)]
pub enum Difference {
    /// With the row's name in the mirror.
    Missing(String),
    Different(String, Image),
    Extra(Image),
}

pub struct Differences {
    store: Store,
    list: List,
    pub count: u64,
    /// How many rows the target should have.
    pub rows: u64,
    _folder: TempDir,
}

/// One table of one sink.
pub struct Subject<'s> {
    pub mirror: &'s Mirror,
    pub table: &'s Table,
    pub policy: &'s Policy,
    /// None where the target is missing.
    pub view: Option<Box<dyn View>>,
}

impl Subject<'_> {
    pub fn image(&self, json: &str) -> Result<Image> {
        let mut row = Row::parse(json)?;
        self.policy.unmark(&mut row);
        Ok(match &self.view {
            Some(view) => view.image(&row),
            None => {
                let key = &self.table.shape.key;
                let parts = row
                    .iter()
                    .filter(|(name, _)| key.is_empty() || key.iter().any(|own| own == name));
                let parts: Vec<_> =
                    parts.map(|(name, value)| format!("{name}={}", value.json())).collect();
                Image { key: parts.join(", "), row: String::new() }
            }
        })
    }

    /// Gives the key of each of the event's rows.
    pub fn keys(&self, event: &Event, take: &mut dyn FnMut(&str) -> Result<()>) -> Result<()> {
        [&event.before, &event.after]
            .into_iter()
            .flatten()
            .try_for_each(|row| take(&self.image(&row.to_json())?.key))
    }

    /// `scratch` takes the files.
    pub fn compare(&mut self, scratch: &Path, runtime: &Runtime) -> Result<Differences> {
        let folder = tempfile::tempdir_in(scratch)?;
        let (store, marks, (mut count, mut rows)) =
            (Store::open(folder.path())?, self.marks()?, (0, 0));
        store.write_lazily(|transaction| {
            let (mut awaited, mut found) =
                (transaction.open_table(AWAITED)?, transaction.open_table(FOUND)?);
            self.mirror.each(self.table, |name, json| {
                let Image { key, row } = self.image(json)?;
                rows += 1;
                Ok(awaited.insert((&*slot(&key), name), digest(&row)).map(drop)?)
            })?;
            let mut note = |key: &[u8], difference: Difference| {
                count += 1;
                anyhow::Ok(
                    found.insert((key, count), &*serde_json::to_string(&difference)?).map(drop)?,
                )
            };
            let keeps_rows = self.policy.keeps_unmarked_rows();
            let mut meet = |held: Image| {
                let key = &*slot(&held.key);
                let first = awaited.range((key, "")..)?.next().transpose()?;
                let first = first.filter(|(own, _)| own.value().0 == key);
                let Some((name, row)) =
                    first.map(|(own, row)| (own.value().1.to_owned(), row.value()))
                else {
                    let is_kept = keeps_rows || is_marked(&held, &marks);
                    return if is_kept { Ok(()) } else { note(key, Difference::Extra(held)) };
                };
                awaited.remove((key, &*name))?;
                if row == digest(&held.row) {
                    Ok(())
                } else {
                    note(key, Difference::Different(name, held))
                }
            };
            if let Some(view) = &mut self.view {
                runtime.block_on(view.scan(folder.path(), &mut meet))?;
            }
            awaited.iter()?.try_for_each(|entry| {
                let (own, _) = entry?;
                note(own.value().0, Difference::Missing(own.value().1.into()))
            })
        })?;
        Ok(Differences { store, list: FOUND, count, rows, _folder: folder })
    }

    /// As the target holds them.
    fn marks(&self) -> Result<Row<'static>> {
        let Some(view) = &self.view else { return Ok(Row::new()) };
        let (shape, mut row) = (self.policy.shape(&self.table.shape)?, Row::new());
        for (name, mark) in self.policy.marks.iter() {
            row.set_exact(&shape.column(name)?.name, mark.borrowed());
        }
        let mut marks = Row::parse(&view.image(&row).row)?.into_owned();
        marks.retain(|name| row.exact(name).is_some());
        Ok(marks)
    }
}

impl Differences {
    pub fn each(&self, mut take: impl FnMut(Difference) -> Result<()>) -> Result<()> {
        let Some(found) = self.store.table(self.list)? else { return Ok(()) };
        found.iter()?.try_for_each(|entry| take(serde_json::from_str(entry?.1.value())?))
    }

    /// Takes out those under the keys that `list` gives. With `keeps_those`, it drops the others.
    pub fn pick(
        &mut self,
        keeps_those: bool,
        list: impl FnOnce(&mut dyn FnMut(&str) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let mut count = 0;
        self.store.write_lazily(|transaction| {
            let (mut found, mut picked) =
                (transaction.open_table(FOUND)?, transaction.open_table(PICKED)?);
            list(&mut |key| {
                let key = &*slot(key);
                let range = (key, 0)..=(key, u64::MAX);
                for entry in found.range(range.clone())? {
                    let (key, difference) = entry?;
                    picked.insert(key.value(), difference.value())?;
                    count += 1;
                }
                Ok(found.retain_in(range, |_, _| false)?)
            })
        })?;
        (self.list, self.count) =
            if keeps_those { (PICKED, count) } else { (FOUND, self.count - count) };
        Ok(())
    }
}

fn is_marked(held: &Image, marks: &Row) -> bool {
    let has_all = |row: Row| marks.iter().all(|(name, mark)| row.exact(name) == Some(mark));
    !marks.is_empty() && Row::parse(&held.row).is_ok_and(has_all)
}

/// Stands for a key, and keeps near keys together: in random order, a table that outgrows the
/// target's cache, or ours, costs a page read for each row.
fn slot(key: &str) -> Vec<u8> {
    [&key.as_bytes()[..key.len().min(ORDERED_BYTES)], &digest(key).to_be_bytes()].concat()
}

fn digest(text: &str) -> u128 {
    xxh3_128(text.as_bytes())
}
