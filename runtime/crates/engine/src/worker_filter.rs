//! Where workers share a source: filters the chain's output to this worker's partitions.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use cdc_core::BEFORE_KAFKA;
use cdc_core::event::{ResentKeys, Spool, TableShapes, WorkerScope, target_digest};
use cdc_source_kit::{Source, WorkerPlan};
use cdc_store::Store;
use cdc_wasm_host::{Chain, KnownTables, Partitioning};
use foldhash::HashSet;
use plugin_sdk::{Event, Row, Shape, TableMap, Value, compact};

use crate::Options;
use crate::options::Role;
use crate::router::Router;

pub struct WorkerFilter {
    partitioning: Partitioning,
    /// The source's.
    inputs: Vec<Shape>,
    outputs: TableShapes,
}

type KeyValues = Vec<String>;

impl WorkerFilter {
    /// Refuses what cannot be right across partitions, and tells the source what the rest needs.
    /// None where the source is not shared.
    pub fn plan(
        source: &mut dyn Source,
        (chain, outputs): (&Chain, &KnownTables),
        router: &Router,
        (options, role, backfills): (&Options, Role, bool),
        store: &Store,
    ) -> Result<Option<Self>> {
        if !source.is_shared() {
            return Ok(None);
        }
        if let Some(route) = router.routes().iter().find(|route| route.is_changelog) {
            bail!(
                "{}: a worker cannot write to Kafka, where nothing would keep out one that has lost \
                 its partitions. {BEFORE_KAFKA}",
                route.location
            );
        }
        let inputs = source.tables().0;
        let (partitioning, mut targets) =
            (chain.partitioning(&inputs, store)?, BTreeMap::<_, Vec<_>>::new());
        let mut guarded = BTreeMap::new();
        for shape in &outputs.shapes {
            let Some(origin) = partitioning.origins.get(&shape.name) else { continue };
            let mut routes = router.routes().iter().filter(|route| route.stores(&shape.name));
            let guard = routes.find(|route| route.policy.guards_only_against_truncates());
            guarded.extend(guard.map(|route| (origin.clone(), route.location.to_string())));
            for (sink, target) in router.targets_of(shape)? {
                targets.entry(origin.clone()).or_default().push(target_digest(sink, &target));
            }
        }
        source.set_worker_plan(WorkerPlan {
            stateful_tables: partitioning.stored.clone(),
            broadcast_tables: partitioning.broadcast.clone(),
            targets,
            transforms: chain.transform_digests(&inputs, store)?,
            backfills,
            truncate_guarded: guarded,
            joins_group: options.joins_group(role),
            resends_all: role == Role::Resend,
        })?;
        Ok(Some(Self { partitioning, inputs, outputs: TableShapes::default() }))
    }

    /// Refuses to read a topic from its beginning into a target that this pipeline has written: the broker has
    /// forgotten the group's offsets, and the topic may since have lost deletes. `writers_of` asks
    /// the sink at an index about a table's target.
    pub fn check_offsets_are_kept(
        &self,
        (pipeline, source): (&str, &dyn Source),
        (router, outputs): (&Router, &KnownTables),
        mut writers_of: impl FnMut(usize, &Shape) -> Result<Vec<String>>,
    ) -> Result<()> {
        let unread = source.unread_tables()?;
        for shape in &outputs.shapes {
            let origin = self.partitioning.origins.get(&shape.name);
            let Some(origin) = origin.filter(|origin| unread.contains(origin)) else { continue };
            let routes = router.routes().iter().enumerate();
            for (index, route) in routes.filter(|(_, route)| route.stores(&shape.name)) {
                let writers = writers_of(index, &route.policy.target_shape(shape)?)?;
                // Another new worker may have begun meanwhile. It stores offsets before it writes.
                ensure!(
                    !writers.iter().any(|writer| writer == pipeline)
                        || !source.unread_tables()?.contains(origin),
                    "sink {} has rows of {} from this pipeline, and Kafka has no offsets of the group \
                     for its topic: they have expired, the topic was made anew, or `group` has changed. \
                     So deletes may be missing. Empty the table's targets; then stop the workers, and \
                     run `cdc-run resync` on their pipeline file",
                    route.name,
                    shape.name
                );
            }
        }
        Ok(())
    }

    /// Refuses a chain that is to take over, unless the source can serve it as it does this one.
    pub fn check_swap(&self, chain: &Chain, store: &Store) -> Result<()> {
        ensure!(
            chain.partitioning(&self.inputs, store)? == self.partitioning,
            "it would read or write other tables; restart the workers for that"
        );
        Ok(())
    }

    pub fn filter(&mut self, mut events: Spool, scope: &WorkerScope) -> Result<Spool> {
        let mut is_foreign = TableMap::default();
        for shape in events.shapes() {
            ensure!(
                self.partitioning.origins.contains_key(&shape.name),
                "a plugin gives rows of {}, and did not declare that table at start, so their \
                 partition is unknown. Have it emit the table's shape with its input's. Or else: \
                 {BEFORE_KAFKA}",
                shape.name
            );
            self.outputs.insert(shape);
        }
        for (name, _) in
            self.partitioning.origins.iter().filter(|(_, origin)| scope.foreign.contains(origin))
        {
            is_foreign.insert(name, ());
        }
        if !is_foreign.is_empty() {
            // Their shapes go too, as their targets are another worker's.
            events.retain_tables(|schema, table| is_foreign.get(schema, table).is_none())?;
        }
        match &scope.resent_keys {
            Some(resent_keys) if !scope.foreign.contains(&resent_keys.table) => {
                self.delete_missing(&mut events, resent_keys)?
            }
            _ => {}
        }
        Ok(events)
    }

    /// Deletes each resent row from every output table that it has not come out in.
    fn delete_missing(
        &self,
        events: &mut Spool,
        ResentKeys { table, keys }: &ResentKeys,
    ) -> Result<()> {
        let is_from_table =
            |shape: &&Shape| self.partitioning.origins.get(&shape.name) == Some(table);
        let (asked, mut given): (HashSet<KeyValues>, _) =
            (keys.iter().map(key_of).collect(), TableMap::default());
        self.outputs
            .iter()
            .filter(is_from_table)
            .for_each(|shape| _ = given.insert(&shape.name, HashSet::default()));
        for piece in events.pieces() {
            for line in compact::lines(&piece?) {
                let event = Event::parse_checked(line)?;
                let keys = given.get_mut(&event.schema, &event.table);
                let row = event.after.as_ref().or(event.before.as_ref());
                let Some((keys, row)) = keys.zip(row) else { continue };
                let values: Result<Vec<_>> =
                    event.key().iter().map(|name| row.require(name)).collect();
                let key = key_of(values?);
                // In a join with itself, one row changes others.
                ensure!(
                    asked.contains(&key) || self.partitioning.broadcast.contains(table),
                    "a plugin has given {} another key than it came with. {BEFORE_KAFKA}",
                    event.describe()
                );
                keys.insert(key);
            }
        }
        let mut line = String::new();
        for shape in self.outputs.iter().filter(is_from_table) {
            let (cause, given) =
                (Event::of_shape(shape)?, given.get(&shape.name.schema, &shape.name.table));
            for values in
                keys.iter().filter(|key| given.is_none_or(|keys| !keys.contains(&key_of(*key))))
            {
                let mut row = Row::new();
                shape
                    .key
                    .iter()
                    .zip(values)
                    .for_each(|(name, value)| row.set_exact(name, value.borrowed()));
                line.clear();
                cause.derive(shape, Some(row), None).context("no row")?.write_line(&mut line);
                events.push_line(line.trim_end())?;
            }
        }
        Ok(())
    }
}

fn key_of<'v>(values: impl IntoIterator<Item = &'v Value<'v>>) -> KeyValues {
    values.into_iter().map(|value| value.canonical().into()).collect()
}
