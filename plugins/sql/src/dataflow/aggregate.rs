//! Keeps groups and their aggregates.
//!
//! Under 0 and its key, a group has its [`Totals`] and the row that it last gave, as the two parts of an
//! [`Entry`]. A transaction's changes to the totals are pending under the same key. An aggregate that needs
//! the values themselves has them in a [`Bucket`], under its own number and the group's key.

use std::collections::BTreeSet;

use plugin_sdk::compact::{append_bytes, same};
use plugin_sdk::{Context, Result, State, Type, Value};
use sql_expr::{Datum, write_json};

use super::bucket::Bucket;
use super::multiset::Entry;
use super::sum::ExactSum;
use super::totals::Totals;
use super::{Registers, Run};
use crate::plan::{Aggregate, AggregateCall, AggregateFunction, NodeId};

impl<'r> Run<'r, '_> {
    pub(super) fn touch_only_group(&mut self, node: NodeId) {
        self.state.update_pending(self.key_of(node, 0), |_| ());
    }

    pub(super) fn aggregate_change(
        &mut self,
        node: NodeId,
        aggregate: &'r Aggregate,
        weight: i64,
    ) -> Result<()> {
        let (step, mut key) = (&self.flow.steps[node], self.key_of(node, 0));
        self.row.write_key(&aggregate.grouping, &mut key)?;
        let (plan, row) = (&self.flow.plan, &*self.row);
        let name = |call: &AggregateCall| plan.names([&call.column]);
        let mut added = Vec::with_capacity(step.slots);
        for (index, slot) in step.calls.iter().copied() {
            let call = &aggregate.calls[index];
            let value = add_value((index, call), (row, self.state), &key, weight);
            added.extend(slot.zip(value.with_context(|| name(call))?).map(|value| (call, value)));
        }
        self.state.update_pending(key, |bytes| {
            let mut change = Totals::new(bytes, step.slots);
            change.add_spelling(&row.store(&step.stored[0]), weight)?;
            for (call, (slot, (value, weight))) in added {
                let add = |sum: &mut ExactSum| match call.function {
                    AggregateFunction::Count => Ok(()),
                    _ => sum
                        .add(value.json(), weight)
                        .context("there is no sum of NaN or an infinity"),
                };
                change.add(slot, weight, add).with_context(|| name(call))?;
            }
            Ok(())
        })
    }

    pub(super) fn flush_groups(&mut self, node: NodeId, aggregate: &'r Aggregate) -> Result<()> {
        let step = &self.flow.steps[node];
        while let Some(page) = self.state.take_pending(&[step.prefix]) {
            for (key, mut change) in page {
                let stored = self.state.get(&key);
                let old =
                    stored.as_deref().map(|mut stored| Entry::take(&mut stored)).transpose()?;
                let mut bytes = Vec::with_capacity(change.len() + 32);
                append_bytes(&mut bytes, old.map_or(&[], |old| old.sort_key));
                let mut totals = Totals::new(&mut bytes, step.slots);
                totals.add_all(&Totals::new(&mut change, step.slots))?;
                let exists = aggregate.grouping.is_empty() || totals.spelling()?.is_some();
                let row =
                    exists.then(|| self.group_row(node, aggregate, &key, &totals)).transpose()?;
                change.clear();
                row.iter()
                    .for_each(|row| Entry { sort_key: &bytes, row, count: 1 }.write(&mut change));
                self.state.write(&key, exists.then_some(&*change));
                if row.as_ref().zip(old).is_some_and(|(row, old)| same(row, old.row)) {
                    continue;
                }
                if exists {
                    self.emit(node, 1)?;
                }
                if let Some(old) = old {
                    self.row.load(&step.stored[1], old.row)?;
                    self.emit(node, -1)?;
                }
            }
        }
        Ok(())
    }

    /// Leaves the row in the registers too.
    fn group_row(
        &mut self,
        node: NodeId,
        aggregate: &'r Aggregate,
        key: &[u8],
        totals: &Totals,
    ) -> Result<Vec<u8>> {
        let step = &self.flow.steps[node];
        if let Some(spelling) = totals.spelling()? {
            self.row.load(&step.stored[0], spelling)?;
        }
        for (index, slot) in step.calls.iter().copied() {
            let call = &aggregate.calls[index];
            let value = match slot {
                Some(slot) => {
                    total(call, totals.get(slot)?, self.flow.plan.columns[call.column].column.kind)?
                }
                None => self
                    .collected(call, &bucket_key(key, index))?
                    .map_or(Value::NULL, Value::from_valid_json),
            };
            self.row.set(call.column, value.json());
        }
        Ok(self.row.store(&step.stored[1]))
    }

    /// The result of an aggregate that keeps its values, as JSON.
    fn collected(&mut self, call: &AggregateCall, key: &[u8]) -> Result<Option<String>> {
        let values = Bucket::open(key, self.state);
        if call.function == AggregateFunction::First || values.size()? == 0 {
            let mut first = values.first(self.state)?;
            return first
                .next(self.state)?
                .map(|entry| Ok(read_value(entry.row)?.1.into()))
                .transpose();
        }
        let separator = if let AggregateFunction::List { separator } = &call.function {
            separator
        } else {
            ","
        };
        let (mut entries, mut seen, mut text) =
            (values.entries(u64::MAX)?, BTreeSet::new(), String::new());
        while let Some(Entry { row, count, .. }) = entries.next(self.state)? {
            let (distinct, json) = read_value(row)?;
            for _ in
                0..if distinct.is_empty() { count } else { seen.insert(distinct.to_vec()).into() }
            {
                write_item(call, json, &mut text)?;
                text += separator;
            }
        }
        let text = text.strip_suffix(separator).unwrap_or(&text);
        Ok(Some(match call.function {
            AggregateFunction::JsonArray => format!("[{text}]"),
            AggregateFunction::JsonObject => format!("{{{text}}}"),
            _ => Value::from(text).json().into(),
        }))
    }
}

/// Puts the row's value into the aggregate's bucket, if that has one. Returns the value and the weight
/// that a count or a sum is to take.
fn add_value<'v>(
    (index, call): (usize, &AggregateCall),
    (row, state): (&'v Registers, &mut State),
    group: &[u8],
    weight: i64,
) -> Result<Option<(Value<'v>, i64)>> {
    if !row.meets(&call.filter)? {
        return Ok(None);
    }
    let value = match call.value.node.as_column() {
        Some(column) => row.get(column),
        None => call.value.node.eval(row)?.to_value(call.value.column.kind)?,
    };
    if value.is_null() && call.function != AggregateFunction::JsonArray {
        return Ok(None);
    }
    let mut distinct = Vec::new();
    row.write_key(&call.distinct, &mut distinct)?;
    if !call.function.is_total() {
        let (sort_key, mut stored) = (row.sort_key(&call.order)?, Vec::new());
        Entry { sort_key: &distinct, row: value.json().as_bytes(), count: 0 }.write(&mut stored);
        let entry = Entry { sort_key: &sort_key, row: &stored, count: weight };
        return Bucket::open(&bucket_key(group, index), state).add(entry, state).map(|_| None);
    }
    if distinct.is_empty() {
        return Ok(Some((value, weight)));
    }
    let count = Bucket::open(&bucket_key(group, index), state)
        .add(Entry::unsorted(&distinct, weight), state)?;
    Ok(Some((value, count.signum() - (count - weight).signum())))
}

/// What makes a bucket's value distinct, if that counts, and its JSON.
fn read_value(mut stored: &[u8]) -> Result<(&[u8], &str)> {
    let Entry { sort_key: distinct, row: json, .. } = Entry::take(&mut stored)?;
    Ok((distinct, str::from_utf8(json)?))
}

fn bucket_key(group: &[u8], index: usize) -> Vec<u8> {
    let mut key = Vec::new();
    append_bytes(&mut key, group);
    key[1] = 1 + index as u8;
    key
}

fn total(
    call: &AggregateCall,
    (count, sum): (i64, ExactSum),
    kind: Type,
) -> Result<Value<'static>> {
    let total = match call.function {
        AggregateFunction::Count => return Ok(count.into()),
        _ if count == 0 => return Ok(Value::NULL),
        AggregateFunction::Average => {
            sum.to_decimal()?.checked_div(&count.into()).unwrap_or_default()
        }
        _ => sum.to_decimal()?,
    };
    Ok(if kind == Type::Double { total.to_string().parse::<f64>()?.into() } else { total.into() })
}

fn write_item(call: &AggregateCall, json: &str, text: &mut String) -> Result<()> {
    match call.function {
        AggregateFunction::JsonObject => *text += json.get(1..json.len() - 1).unwrap_or_default(),
        AggregateFunction::JsonArray
            if call.value.column.kind != Type::Json || !json.starts_with('"') =>
        {
            *text += json
        }
        AggregateFunction::JsonArray => {
            write_json(&Datum::Opaque(Value::parse(json)?), Type::Json, text)?
        }
        _ => *text += &Value::parse(json)?.text(),
    }
    Ok(())
}
