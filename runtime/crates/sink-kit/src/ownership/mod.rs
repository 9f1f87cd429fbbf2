//! Which rows of a target are the pipeline's own. It removes no others.
//!
//! With `shard` they are the rows that have those values, and with `exclusive` all. By default
//! they are the rows that the sink has written, whose keys are kept for that. The keys follow the
//! batches as a target does, so a replay after a crash brings both to the same rows.

mod keys;
mod writers;

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, bail, ensure};
use cdc_core::RESYNC;
use cdc_core::event::Batch;
use cdc_store::{Backlog, Store};
use plugin_sdk::{Event, Head, Op, Row, Shape, TableMap, TableName, compact};

pub use self::keys::{KeyList, WrittenKeys};
use self::keys::{PAGE_KEYS, fits};
pub use self::writers::TargetWriter;
use crate::{Policy, describe_row};

/// One sink's.
pub struct Ownership {
    sink: String,
    policy: Policy,
    store: Store,
    targets: Mutex<TableMap<Option<Tracked>>>,
    /// Some target has other writers. It can be read while `targets` is busy recording keys.
    is_guarding: AtomicBool,
    /// Batches that the sink has written, each with the events that it set aside. Their keys are
    /// recorded while it writes the next.
    unrecorded: Mutex<VecDeque<(Arc<Batch>, HashSet<String>)>>,
}

/// What a sink has found out about a table's target.
pub struct FoundTarget<'t> {
    pub shape: &'t Shape,
    /// As the route names it.
    pub name: &'t str,
    /// Where the table has been renamed.
    pub old_name: Option<&'t str>,
    pub others: &'t [TargetWriter],
    /// It lists this pipeline as a writer, perhaps from a state folder that is lost.
    pub is_listed: bool,
}

#[derive(Clone)]
struct Tracked {
    name: String,
    keys: WrittenKeys,
    others: Vec<String>,
    /// An earlier run may have written the batches before this one, and lost their keys in a crash.
    first_unwritten: u64,
}

impl Ownership {
    pub fn new(sink: &str, policy: &Policy, store: &Store) -> Self {
        let (targets, is_guarding, unrecorded) = Default::default();
        Self {
            sink: sink.into(),
            policy: policy.clone(),
            store: store.clone(),
            targets,
            is_guarding,
            unrecorded,
        }
    }

    /// A sink calls this for each shape, before it writes the table's rows.
    pub async fn track(
        &self,
        target: FoundTarget<'_>,
        has_rows: impl AsyncFnOnce() -> Result<bool>,
    ) -> Result<()> {
        let FoundTarget { shape, name, old_name, others, is_listed } = target;
        let (store, sink) = (&self.store, &self.sink);
        self.settled()?.insert(&shape.name, None);
        let mut found = WrittenKeys::find(store, sink, name)?;
        if let (None, Some(old_name)) = (&found, old_name) {
            found = WrittenKeys::find(store, sink, old_name)?;
            found.iter_mut().try_for_each(|keys| keys.move_to(sink, name))?;
        }
        if self.policy.scope.is_some() || shape.key.is_empty() {
            return found.map_or(Ok(()), WrittenKeys::delete);
        }
        let is_new = found.is_none();
        let mut keys = found.map_or_else(|| WrittenKeys::new(store, sink, name, shape), Ok)?;
        let has_changed = keys.follow(shape)?;
        if is_new {
            let joins_others = !others.is_empty() && !is_listed && !self.has_filled(name)?;
            keys.record.is_complete = joins_others || !has_rows().await?;
        }
        let backlog = if is_new { Vec::new() } else { Backlog(store.clone()).batches()? };
        let first_unwritten = backlog.last().map_or(0, |batch| batch.watermark.sequence + 1);
        let mut tracked = Tracked { name: name.into(), keys, others: Vec::new(), first_unwritten };
        if self.set_others(&mut tracked, others, 0) || has_changed || is_new {
            tracked.keys.save()?;
        }
        self.settled()?.insert(&shape.name, Some(tracked));
        Ok(())
    }

    /// A sink calls this before it writes `batch`, where pipelines have joined a table's target
    /// since it was tracked. It says whether they are the first.
    pub fn note_others(
        &self,
        table: &TableName,
        others: &[TargetWriter],
        batch: &Batch,
    ) -> Result<bool> {
        let mut targets = self.settled()?;
        if let Some(Some(tracked)) = targets.get_mut(&table.schema, &table.table)
            && self.set_others(tracked, others, batch.watermark.sequence)
        {
            return tracked.keys.save().map(|()| true);
        }
        Ok(false)
    }

    /// Says whether the keys' record has changed. `sequence` is the first batch to guard.
    fn set_others(&self, tracked: &mut Tracked, others: &[TargetWriter], sequence: u64) -> bool {
        tracked.others = others.iter().map(|writer| writer.pipeline.clone()).collect();
        self.is_guarding.fetch_or(!others.is_empty(), Ordering::Relaxed);
        let guarded_from = &mut tracked.keys.record.guarded_from;
        let has_changed = others.is_empty() != guarded_from.is_none();
        if has_changed {
            *guarded_from = (!others.is_empty()).then_some(sequence.max(tracked.first_unwritten));
        }
        has_changed
    }

    /// Stops before the batch changes a row of another pipeline's that has the same key.
    /// `first_held` gives the place of the first of some keys that the table's target has.
    pub async fn check_new_keys(
        &self,
        batch: &Batch,
        mut first_held: impl AsyncFnMut(&TableName, &[Row<'static>]) -> Result<Option<usize>>,
    ) -> Result<()> {
        let is_guarded = |tracked: &&Tracked| {
            let record = &tracked.keys.record;
            record.is_complete
                && record.guarded_from.is_some_and(|first| batch.watermark.sequence >= first)
        };
        if !self.is_guarding.load(Ordering::Relaxed) {
            return Ok(());
        }
        let guarded: Vec<Tracked> =
            self.settled()?.values().flatten().filter(is_guarded).cloned().collect();
        for Tracked { name, keys, others, .. } in guarded {
            let (shape, new_keys) = (&keys.record.current.shape, self.new_keys(batch, &keys)?);
            let rows = new_keys.keys().map(|key| Ok(Row::of_values(&shape.key, key)?.into_owned()));
            for page in rows.collect::<Result<Vec<_>>>()?.chunks(PAGE_KEYS) {
                let Some(index) = first_held(&shape.name, page).await? else { continue };
                let (row, others) = (describe_row(shape, &page[index]), others.join(","));
                bail!(
                    "{name} already has a row with the key of {row}, and the pipeline {others} writes \
                     there too. Give the sink of each pipeline its own `shard`, and a new target. If \
                     {others} is no longer used, run `cdc-run resync --take-over={others}` on this \
                     pipeline's file. If an earlier job wrote that row, empty the target and resync \
                     each pipeline"
                );
            }
            if !new_keys.is_empty() {
                // First, or after a crash the sink's own rows would look like another's.
                keys.apply(&new_keys)?;
                keys.save()?;
            }
        }
        Ok(())
    }

    /// The keys of the rows that a truncate in `batch` may remove, in pages. Of its `scope`, only
    /// the key's columns are heeded. None where no keys are kept for the table.
    pub fn keys_in(
        &self,
        batch: &Batch,
        table: &TableName,
        scope: &Row,
    ) -> Result<Option<impl Iterator<Item = Result<Vec<Row<'static>>>> + use<>>> {
        let Some(Tracked { keys, .. }) = self.tracked(table)? else { return Ok(None) };
        // Those that the batch writes after the truncate are overwritten anyway.
        keys.apply(&self.new_keys(batch, &keys)?)?;
        let scope = scope.clone().into_owned();
        let in_scope = move |mut page: Vec<Row<'static>>| {
            page.retain(|key| fits(key, &scope));
            page
        };
        let pages = keys.pages(&keys.record.current).map(move |page| page.map(&in_scope));
        Ok(Some(pages.filter(|page| !matches!(page.as_deref(), Ok([])))))
    }

    /// After a truncate has removed the pipeline's rows. It stops if others are left that may be
    /// copies of the source's too. `count_left` counts those in the truncate's scope.
    pub async fn check_truncated(
        &self,
        table: &TableName,
        count_left: impl AsyncFnOnce() -> Result<u64>,
    ) -> Result<()> {
        let Some(Tracked { name, keys, others, .. }) = self.tracked(table)? else { return Ok(()) };
        let count = if keys.record.is_complete { 0 } else { count_left().await? };
        ensure!(
            count == 0 || others.is_empty(),
            "{table} was truncated or is copied again, and this pipeline cannot tell whether {count} of \
             the rows in {name} are its own or those of {}, so it leaves them; {RESYNC}",
            others.join(", ")
        );
        check_none_unknown(table, &name, count)
    }

    /// Whether the table's target may have rows of the pipeline's that it has no record of.
    pub fn may_lack_keys(&self, table: &TableName) -> Result<bool> {
        Ok(self.tracked(table)?.is_some_and(|tracked| !tracked.keys.record.is_complete))
    }

    /// Takes a batch that the sink has written. Its keys are recorded by `settle`.
    pub fn note_written(&self, batch: Arc<Batch>, set_aside: HashSet<String>) {
        lock(&self.unrecorded).push_back((batch, set_aside));
    }

    /// Records the keys of all written batches. They are durable with the next checkpoint.
    pub fn store_written_keys(&self) -> Result<()> {
        self.settled().map(drop)
    }

    /// After a resync: the rows that `list` gives are the pipeline's, and so are those it keeps.
    pub fn adopt(
        &self,
        shape: &Shape,
        list: impl FnOnce(&mut dyn FnMut(&Row) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        match self.settled()?.get_mut(&shape.name.schema, &shape.name.table) {
            Some(Some(tracked)) => tracked.keys.replace((shape, self.policy.keeps_rows()), list),
            _ => Ok(()),
        }
    }

    /// Whether the sink has written the row's key to the table's target.
    pub fn has_written(&self, table: &TableName, row: &Row) -> Result<bool> {
        let Some(Tracked { keys, .. }) = self.tracked(table)? else { return Ok(false) };
        keys.lookup()?.has(&encode(&keys, row)?)
    }

    fn has_filled(&self, target: &str) -> Result<bool> {
        let sinks = self.store.checkpoint()?.map(|checkpoint| checkpoint.sinks).unwrap_or_default();
        Ok(sinks.get(&self.sink).is_some_and(|record| record.targets.contains(target)))
    }

    fn tracked(&self, table: &TableName) -> Result<Option<Tracked>> {
        Ok(self.settled()?.get(&table.schema, &table.table).cloned().flatten())
    }

    fn settled(&self) -> Result<MutexGuard<'_, TableMap<Option<Tracked>>>> {
        let targets = lock(&self.targets);
        loop {
            let Some((batch, set_aside)) = lock(&self.unrecorded).pop_front() else {
                return Ok(targets);
            };
            if targets.values().any(Option::is_some) {
                self.record(&targets, &batch, &set_aside)?;
            }
        }
    }

    fn record(
        &self,
        targets: &TableMap<Option<Tracked>>,
        batch: &Batch,
        set_aside: &HashSet<String>,
    ) -> Result<()> {
        let (mut tables, mut key) = (TableMap::default(), String::new());
        let keys_of = |head: &Head| Some(&targets.get(&head.schema, &head.table)?.as_ref()?.keys);
        self.each_change(batch, set_aside, keys_of, |keys, event| {
            if tables.get(&event.schema, &event.table).is_none() {
                tables.insert(&event.table_name(), (keys, keys.lookup()?, BTreeMap::new()));
            }
            let Some((_, lookup, changes)) = tables.get_mut(&event.schema, &event.table) else {
                return Ok(());
            };
            if event.op == Op::Truncate {
                keys.apply(&std::mem::take(changes))?;
                keys.truncate(&event.scope()?.unwrap_or_default())?;
                *lookup = keys.lookup()?;
                return Ok(());
            }
            let old_key = event.before.as_ref().map(|row| encode(keys, row)).transpose()?;
            key.clear();
            event.after.iter().try_for_each(|row| keys.encode(row, &mut key))?;
            // Most updates leave the keys as they are, and so cost no write.
            if old_key.as_ref() == Some(&key) && !changes.contains_key(&key) && lookup.has(&key)? {
                return Ok(());
            }
            changes.extend(old_key.map(|old_key| (old_key, false)));
            changes.extend(event.after.is_some().then(|| (key.clone(), true)));
            Ok(())
        })?;
        tables.values().try_for_each(|(keys, _, changes)| keys.apply(changes))
    }

    /// The keys that the batch names in one table, and that the sink has not written before.
    fn new_keys(&self, batch: &Batch, keys: &WrittenKeys) -> Result<BTreeMap<String, bool>> {
        let (name, lookup, mut new) =
            (&keys.record.current.shape.name, keys.lookup()?, BTreeMap::new());
        let keys_of =
            |head: &Head| (head.schema == name.schema && head.table == name.table).then_some(keys);
        self.each_change(batch, &HashSet::new(), keys_of, |_, event| {
            // A row with no key is refused when it is written.
            for key in event.before.iter().chain(&event.after).flat_map(|row| encode(keys, row)) {
                if !lookup.has(&key)? {
                    new.insert(key, true);
                }
            }
            Ok(())
        })?;
        Ok(new)
    }

    /// Gives each change as the target gets it, if `keys_of` has a list for its table.
    fn each_change<'k>(
        &self,
        batch: &Batch,
        set_aside: &HashSet<String>,
        keys_of: impl Fn(&Head) -> Option<&'k WrittenKeys>,
        mut take: impl FnMut(&'k WrittenKeys, Event) -> Result<()>,
    ) -> Result<()> {
        for piece in batch.events.pieces() {
            for line in compact::lines(&piece?) {
                let head = Head::parse(line)?;
                if let Some(keys) = keys_of(&head).filter(|_| head.op != Op::Shape)
                    && (set_aside.is_empty() || !set_aside.contains(line))
                    // What the policy stops at has not been written.
                    && let Ok(Some(event)) = self.policy.apply(Event::parse_checked(line)?)
                {
                    take(keys, event)?;
                }
            }
        }
        Ok(())
    }
}

/// Stops a truncate of a target that has `count` rows of which the pipeline cannot tell the writer.
pub fn check_none_unknown(table: &TableName, target: &str, count: u64) -> Result<()> {
    ensure!(
        count == 0,
        "{table} was truncated or is copied again, and this pipeline has no record of writing {count} \
         of the rows in {target}, so it leaves them. If every row there is this pipeline's to remove, \
         as after an earlier job or release, set exclusive = true on the sink and run again. To keep \
         those rows, run `cdc-run resync` on the pipeline file"
    );
    Ok(())
}

fn encode(keys: &WrittenKeys, row: &Row) -> Result<String> {
    let mut key = String::new();
    keys.encode(row, &mut key).map(|()| key)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
