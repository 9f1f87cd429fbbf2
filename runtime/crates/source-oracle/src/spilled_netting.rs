//! Nets a transaction that does not fit in memory. In a table with a key conflict, each key gets
//! one change, from the row that it had before the transaction to the row that it has after.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use cdc_core::netting::ConflictDetector;
use cdc_core::spill::SpillMap;
use serde::{Deserialize, Serialize};

use crate::image::{RereadNeed, RowChange, RowImage, ValueBuffer};
use crate::mined_row::RowId;
use crate::reorder::{SWAPPED, same_row};
use crate::table::CapturedTable;

/// The hex digits of a table's number. The width is fixed, so that entries sort by it.
const NUMBER_DIGITS: usize = 8;

pub struct SpilledNetting {
    /// A `KeyState` under each table's number followed by each key.
    keys: SpillMap,
    tables: Vec<(Arc<CapturedTable>, ConflictDetector)>,
}

#[derive(Default, Serialize, Deserialize)]
struct KeyState {
    /// The row that had the key when the transaction began, once a change has named it.
    original: Option<Vec<Option<String>>>,
    holders: Vec<Holder>,
    scn: u64,
}

#[derive(Serialize, Deserialize)]
struct Holder {
    row: Vec<Option<String>>,
    row_id: Option<RowId>,
    reread_need: RereadNeed,
    /// The row got this key within the transaction.
    has_new_key: bool,
}

impl SpilledNetting {
    pub fn new(folder: &Path) -> Self {
        Self { keys: SpillMap::new(folder), tables: Vec::new() }
    }

    pub fn add(&mut self, change: &RowChange, values: &mut ValueBuffer) -> Result<()> {
        let Self { keys, tables } = self;
        let table = &change.table;
        let number = tables.iter().position(|(known, _)| known.is(table)).unwrap_or_else(|| {
            tables.push((table.clone(), ConflictDetector::default()));
            tables.len() - 1
        });
        let detector = &mut tables[number].1;
        let [old_key, new_key] = [&change.before, &change.after].map(|image| {
            Some(format!("{number:0NUMBER_DIGITS$x}{}", values.identity(table, image.as_ref()?)))
        });
        let (changes_key, mut earlier) = (old_key != new_key, None);
        if let Some((key, before)) = old_key.zip(change.before.as_ref()) {
            let mut state = KeyState::load(keys, &key)?;
            let found = find_row(&state.holders, change, values)?;
            let may_hide_holder = |_: &Holder| changes_key && table.definition.key_deferrable;
            earlier = detector.release(&mut state.holders, found, may_hide_holder);
            if earlier.is_none() {
                state.original.get_or_insert_with(|| to_owned_row(before, values));
            }
            state.store(keys, key, change.scn)?;
        }
        if let Some((key, after)) = new_key.zip(change.after.as_ref()) {
            let holder = Holder::new(change, to_owned_row(after, values), earlier, changes_key);
            let mut state = KeyState::load(keys, &key)?;
            detector.acquire(&mut state.holders, holder);
            state.store(keys, key, change.scn)?;
        }
        Ok(())
    }

    /// Whether the net changes replace the table's original ones.
    pub fn replaces(&self, table: &CapturedTable) -> bool {
        self.tables.iter().any(|(known, detector)| detector.has_conflict && known.is(table))
    }

    /// Visits the net changes, ordered by table number and then by key.
    pub fn for_each(
        self,
        mut visit: impl FnMut(RowChange, &mut ValueBuffer) -> Result<()>,
    ) -> Result<()> {
        let mut values = ValueBuffer::default();
        self.keys.for_each(|key, stored| {
            let (table, detector) = &self.tables[usize::from_str_radix(&key[..NUMBER_DIGITS], 16)?];
            let KeyState { original, mut holders, scn } = postcard::from_bytes(stored)?;
            let holder = holders.pop();
            if detector.has_conflict && (original.is_some() || holder.is_some()) {
                values.truncate(0);
                let reread_need =
                    holder.as_ref().map(|holder| holder.reread_need.clone()).unwrap_or_default();
                let before = original.map(|row| to_image(&row, &mut values));
                let after = holder.map(|holder| to_image(&holder.row, &mut values));
                let table = table.clone();
                visit(
                    RowChange { table, before, after, scn, row_id: None, reread_need },
                    &mut values,
                )?;
            }
            Ok(ControlFlow::Continue(()))
        })
    }
}

impl KeyState {
    fn load(keys: &SpillMap, key: &str) -> Result<Self> {
        Ok(keys
            .get(key)?
            .map(|bytes| postcard::from_bytes(&bytes))
            .transpose()?
            .unwrap_or_default())
    }

    fn store(self, keys: &mut SpillMap, key: String, scn: u64) -> Result<()> {
        keys.put(key, postcard::to_stdvec(&Self { scn, ..self })?)
    }
}

impl Holder {
    /// `row` is the change's new image, and `earlier` what the row's previous change left.
    fn new(
        change: &RowChange,
        mut row: Vec<Option<String>>,
        earlier: Option<Self>,
        changes_key: bool,
    ) -> Self {
        let older = earlier.iter().flat_map(|holder| &holder.row);
        for (index, (value, older)) in row.iter_mut().zip(older).enumerate() {
            *value = value
                .take()
                .or_else(|| older.clone().filter(|_| change.keeps_earlier_value(index)));
        }
        let has_new_key = changes_key || earlier.as_ref().is_some_and(|holder| holder.has_new_key);
        let mut reread_need = earlier.map(|holder| holder.reread_need).unwrap_or_default();
        reread_need.raise(change.reread_need.clone());
        // Under a new key, the targets have another row's values where this one has none.
        let fields = change.table.fields.iter().zip(&row);
        for (field, _) in fields.filter(|(_, value)| has_new_key && value.is_none()) {
            reread_need.raise(if field.unsupported {
                RereadNeed::IfPossible
            } else {
                RereadNeed::Required(SWAPPED.into())
            });
        }
        Self { row, row_id: change.row_id, reread_need, has_new_key }
    }
}

/// The index of the first holder that is the row of `change`.
fn find_row(
    holders: &[Holder],
    change: &RowChange,
    values: &mut ValueBuffer,
) -> Result<Option<usize>> {
    let length = values.len();
    for (index, Holder { row, row_id, .. }) in holders.iter().enumerate() {
        let earlier =
            RowChange { after: Some(to_image(row, values)), row_id: *row_id, ..change.clone() };
        let is_same = same_row(&earlier, change, values)?;
        values.truncate(length);
        if is_same {
            return Ok(Some(index));
        }
    }
    Ok(None)
}

fn to_owned_row(image: &RowImage, values: &ValueBuffer) -> Vec<Option<String>> {
    (0..image.len()).map(|index| values.get(image, index).map(str::to_owned)).collect()
}

fn to_image(row: &[Option<String>], values: &mut ValueBuffer) -> RowImage {
    row.iter().map(|json| json.as_ref().map(|json| values.add_json(json))).collect()
}
