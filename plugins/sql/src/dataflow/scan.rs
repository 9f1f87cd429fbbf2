//! Turns a table's events into changes. It stores each row's needed columns, because events may repeat
//! and their old images may lack columns.
//!
//! A row's key in the state has the values of the table's key. A keyless table is one [`Bucket`].

use plugin_sdk::compact::{append_bytes, same};
use plugin_sdk::{Context, Event, Result, Row, Scan as StateScan, Value};

use super::Run;
use super::bucket::Bucket;
use super::multiset::Entry;
use super::registers::{push_value, stored_values};
use crate::plan::{NodeId, Scan};

/// Ends each part of a key. The byte never occurs in UTF-8.
const PART_END: u8 = 0xFF;

impl Run<'_, '_> {
    pub(super) fn scan_change(&mut self, node: NodeId, scan: &Scan, event: &Event) -> Result<()> {
        if scan.row_id.is_some() {
            for (image, weight) in [(&event.after, 1), (&event.before, -1)] {
                let row =
                    image.as_ref().map(|image| self.project(node, image, None)).transpose()?;
                row.map(|row| self.add_keyless(node, scan, &row, weight)).transpose()?;
            }
            return Ok(());
        }
        let [old_key, new_key] = [&event.before, &event.after]
            .map(|image| image.as_ref().map(|row| self.row_key(node, scan, row)).transpose());
        let (old_key, new_key) = (old_key?, new_key?);
        let old_key = old_key.filter(|old| !new_key.as_ref().is_some_and(|new| same(old, new)));
        let [moved, replaced] =
            [&old_key, &new_key].map(|key| key.as_ref().and_then(|key| self.state.get(key)));
        old_key.iter().filter(|_| moved.is_some()).for_each(|key| self.state.write(key, None));
        let mut gone = [moved, replaced];
        if let Some((key, image)) = new_key.zip(event.after.as_ref()) {
            let row =
                self.project(node, image, gone.iter().flatten().next().map(|row| &row[..]))?;
            let is_same = |old: &Option<Vec<u8>>| old.as_ref().is_some_and(|old| same(old, &row));
            if !is_same(&gone[1]) {
                self.state.write(&key, Some(&row));
            }
            match gone.iter_mut().rev().find(|old| is_same(old)) {
                Some(unchanged) => *unchanged = None,
                None => self.emit_stored(node, &row, 1)?,
            }
        }
        gone.iter().flatten().try_for_each(|row| self.emit_stored(node, row, -1))
    }

    pub fn has_rows(&mut self, node: NodeId) -> bool {
        self.state.next_page(&mut StateScan::prefix(&self.key_of(node, 0)).page_size(1)).is_some()
    }

    /// Removes the table's rows, or those with the values in `scope`.
    pub fn truncate(&mut self, node: NodeId, scan: &Scan, scope: Option<&Row>) -> Result<()> {
        let (prefix, is_keyless) = (self.key_of(node, 0), scan.row_id.is_some());
        if is_keyless {
            let mut entries = Bucket::open(&prefix, self.state).entries(u64::MAX)?;
            while let Some(Entry { row, count, .. }) = entries.next(self.state)? {
                let count =
                    if self.is_in_scope(node, scan, (&[], row), scope)? { count } else { 0 };
                (0..count).try_for_each(|_| self.add_keyless(node, scan, row, -1))?;
            }
            return Ok(());
        }
        let mut rows = StateScan::prefix(&prefix);
        while let Some(page) = self.state.next_page(&mut rows) {
            for (key, row) in page {
                if self.is_in_scope(node, scan, (&key[prefix.len()..], &row), scope)? {
                    scope.iter().for_each(|_| self.state.write(&key, None));
                    self.emit_stored(node, &row, -1)?;
                }
            }
        }
        if scope.is_none() {
            self.state.clear(&prefix);
        }
        Ok(())
    }

    fn is_in_scope(
        &self,
        node: NodeId,
        scan: &Scan,
        (key, row): (&[u8], &[u8]),
        scope: Option<&Row>,
    ) -> Result<bool> {
        for (name, wanted) in scope.iter().flat_map(|scope| scope.iter()) {
            let mut in_key = scan.table.key.iter().zip(key.split(|byte| *byte == PART_END));
            let names = self.flow.steps[node].stored[0]
                .iter()
                .map(|id| &self.flow.plan.columns[*id].column.name);
            let is_equal = match in_key.find(|(other, _)| *other == name) {
                Some((_, part)) => part == wanted.canonical().as_bytes(),
                None => {
                    let (_, json) = names.zip(stored_values(row)?).find(|(other, _)| *other == name).with_context(|| {
                        format!("the truncate is limited by {name}, which is neither in the table's key nor in the query; select it")
                    })?;
                    Value::parse(json)?.canonical() == wanted.canonical()
                }
            };
            if !is_equal {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn add_keyless(&mut self, node: NodeId, scan: &Scan, row: &[u8], weight: i64) -> Result<()> {
        let (step, key) = (&self.flow.steps[node], self.key_of(node, 0));
        let bucket = Bucket::open(&key, self.state);
        self.row.load(&step.stored[0], row)?;
        let Some(count) = bucket.try_add(Entry::unsorted(row, weight), self.state)? else {
            return Ok(());
        };
        if let Some(row_id) = scan.row_id.filter(|row_id| step.needed.contains(row_id)) {
            self.row.set_row_id(row_id, count.max(count - weight).try_into()?, &step.stored[0]);
        }
        self.emit(node, weight)
    }

    fn row_key(&self, node: NodeId, scan: &Scan, row: &Row) -> Result<Vec<u8>> {
        let mut key = self.key_of(node, 0);
        for name in &scan.table.key {
            append_bytes(&mut key, row.require(name)?.canonical().as_bytes());
            key.push(PART_END);
        }
        Ok(key)
    }

    /// The needed columns of an image. Those that it does not carry are as in the `earlier` row.
    fn project(&self, node: NodeId, image: &Row, earlier: Option<&[u8]>) -> Result<Vec<u8>> {
        let mut row = String::with_capacity(earlier.map_or(64, |earlier| earlier.len() + 8));
        for (index, id) in self.flow.steps[node].stored[0].iter().enumerate() {
            let column = &self.flow.plan.columns[*id].column;
            let json = match (image.exact(&column.name), earlier) {
                (Some(value), _) => value.json(),
                _ if column.inferred => "null",
                (None, Some(earlier)) if let Some(json) = stored_values(earlier)?.nth(index) => {
                    json
                }
                _ => image.require(&column.name)?.json(),
            };
            push_value(&mut row, json);
        }
        Ok(row.into_bytes())
    }

    fn emit_stored(&mut self, node: NodeId, row: &[u8], weight: i64) -> Result<()> {
        self.row.load(&self.flow.steps[node].stored[0], row)?;
        self.emit(node, weight)
    }
}
