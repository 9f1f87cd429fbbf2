//! Fills the row cache, in chunks between the binlog's changes and parents before their children.
//!
//! A cascade through a row that is not cached yet goes unseen. So tables whose keys lead back to
//! themselves are read in one view, and so are a table with no key and one whose load keeps starting again.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cdc_source_kit::snapshot::SnapshotSource;
use plugin_sdk::TableName;
use serde_json::value::RawValue;
use tracing::{info, warn};

use super::MysqlStream;
use super::cascades::Outcome;
use super::round_changes::RoundChanges;
use super::snapshot::{RETRY_DELAY, VIEW_TRIES, open_view};
use crate::cascade::{LoadStage, Reference, Refresh, TablePlan};
use crate::schema::{RowEncoder, split_values};
use crate::server::table_query::{BufferedRows, TableQuery};
use crate::server::{Session, catalog};

/// How many rows are throttled, and have their texts weighed, at once.
const PAGE_ROWS: usize = 1_000;
const MAX_ABANDONED_LOADS: u32 = 3;
const WARN_AFTER: Duration = Duration::from_secs(10);

type Throttle<'t> = &'t mut dyn FnMut(usize) -> Result<()>;
/// By index and matcher's key, what the deletes of parents have done. A view may lack them.
type RecentDeletes = HashMap<(usize, Vec<u8>), Outcome>;

/// The tables of the round that is under way.
pub struct CacheLoad(BTreeMap<TableName, RecentDeletes>);

impl MysqlStream<'_> {
    /// The tables to load next, and whether they must be read whole. There are none until the
    /// catalog has confirmed the foreign keys.
    pub(super) fn tables_to_cache(&self) -> Option<(Vec<TableName>, bool)> {
        let unloaded =
            self.cascades.tables().filter(|(_, table)| table.stage != LoadStage::Complete);
        let unloaded: Vec<_> = unloaded.map(|(name, _)| name).collect();
        let plan = &self.cascades.plan;
        let (tables, is_cycle) = plan.next_to_load(&unloaded)?;
        let is_unconfirmed = |name: &TableName| self.catalog_reads.contains(name);
        let is_unknown =
            |name: &TableName| is_unconfirmed(name) && self.history.get(name).is_none();
        if tables.iter().copied().any(is_unconfirmed) || plan.parents().any(is_unknown) {
            return None;
        }
        let never_ends = |name: &TableName| {
            self.cascades
                .table(name)
                .is_some_and(|table| table.abandoned_loads >= MAX_ABANDONED_LOADS)
        };
        let is_whole =
            is_cycle || tables.iter().any(|name| is_keyless(plan.table(name)) || never_ends(name));
        Some((tables.into_iter().cloned().collect(), is_whole))
    }

    /// A run that copies nothing cannot make up for a missed cascade, so it begins at one view of
    /// all cached tables.
    pub(super) fn load_cache_at_start(&mut self) -> Result<()> {
        let mut limit = self.client.settings.snapshot_limits.throttle(self.client.shutdown.clone());
        while self.is_before_start {
            let tables: Vec<_> = self.cascades.tables().map(|(name, _)| name.clone()).collect();
            if tables.is_empty() || self.load_cache(&tables, true, &mut limit)? {
                self.is_before_start = false;
            }
        }
        Ok(())
    }

    /// Says whether it has read anything.
    pub(super) fn load_cache(
        &mut self,
        tables: &[TableName],
        is_whole: bool,
        throttle: Throttle,
    ) -> Result<bool> {
        let mut session = self.client.new_session()?;
        self.catch_up()?;
        for name in tables {
            if is_whole
                || self.cascades.table(name).is_some_and(|table| table.stage == LoadStage::Waiting)
            {
                self.cascades.clear(name, LoadStage::Loading(None), self.emitter.batcher)?;
            }
        }
        let start = self.emitter.position.location.clone().unwrap_or_default();
        self.round_changes = Some(RoundChanges::new(start, tables.iter()));
        self.cache_load = Some(CacheLoad(
            tables.iter().map(|name| (name.clone(), RecentDeletes::new())).collect(),
        ));
        let has_view = self.open_cache_view(tables, &mut session);
        let (changes, load) = (self.round_changes.take(), self.cache_load.take());
        let Some((mut changes, CacheLoad(mut deletes))) =
            changes.zip(load).filter(|_| matches!(has_view, Ok(true)))
        else {
            return has_view;
        };
        let mut chunks = Vec::new();
        for name in tables {
            let Some(rows) = self.read_rows_to_cache(name, is_whole, &mut session, throttle)?
            else {
                return Ok(false);
            };
            chunks.push(rows);
        }
        drop(session);
        let chunk_rows = u64::from(self.client.settings.snapshot_limits.chunk_rows);
        for (name, rows) in tables.iter().zip(&chunks) {
            self.store_rows(
                name,
                rows,
                &changes.take_keys(name),
                &deletes.remove(name).unwrap_or_default(),
            )?;
        }
        for (name, rows) in tables.iter().zip(chunks) {
            let is_last = is_whole || rows.count < chunk_rows;
            self.cascades.edit(name, self.emitter.batcher, |table| {
                table.stage =
                    if is_last { LoadStage::Complete } else { LoadStage::Loading(rows.last_key) };
            })?;
            if is_last {
                info!("{name} is cached, so that the changes which cascade to it can be followed");
            }
            if !is_whole {
                throttle(rows.count.try_into()?)?;
            }
        }
        Ok(true)
    }

    /// Leaves the stream at the view's end. Says whether all that the view may lack is known.
    fn open_cache_view(&mut self, tables: &[TableName], session: &mut Session) -> Result<bool> {
        let plan = self.cascades.plan.clone();
        for _ in 0..VIEW_TRIES {
            let wants_exact = tables.iter().any(|name| is_keyless(plan.table(name)));
            let bounds = open_view(&self.client.server, session, wants_exact)?;
            self.stream_to(&bounds.high)?;
            let changes = self.round_changes.as_ref().context("no round is under way")?;
            if tables
                .iter()
                .all(|name| changes.can_use_view(name, is_keyless(plan.table(name)), &bounds))
            {
                self.snapshot_state.waits_since = None;
                return Ok(true);
            }
            session.end_view()?;
            self.client.shutdown.sleep(RETRY_DELAY)?;
        }
        let since = self.snapshot_state.waits_since.get_or_insert_with(Instant::now);
        if let Some(name) = tables.first().filter(|_| since.elapsed() >= WARN_AFTER) {
            *since = Instant::now();
            warn!("the cache of {name} waits for a moment at which no change is cascading to it");
        }
        Ok(false)
    }

    /// Gives None where DDL has come between the view and the stream.
    fn read_rows_to_cache(
        &mut self,
        name: &TableName,
        is_whole: bool,
        session: &mut Session,
        throttle: Throttle,
    ) -> Result<Option<BufferedRows>> {
        let description = catalog::describe(&self.client.server, session, name);
        let description = self.explain_denial(name, description)?;
        let (plan, stage) = (
            self.cascades.plan.clone(),
            self.cascades.table(name).map(|table| table.stage.clone()),
        );
        let (Some(table), Some(LoadStage::Loading(last_key))) = (plan.table(name), stage) else {
            return Ok(None);
        };
        let is_current = |listed: &catalog::CatalogTable| {
            self.history
                .get(name)
                .is_some_and(|own| own.definition.matches_structure(&listed.schema.definition))
        };
        let Some(description) = description.filter(is_current) else {
            // A run that has yet to start reads no catalog, so it gives up its one view.
            self.is_before_start = false;
            self.catalog_reads.request(name);
            return Ok(None);
        };
        let encoder =
            RowEncoder::new(name.clone(), table.definition.clone(), &mut self.client.charsets())?;
        let query = TableQuery::new(encoder, description.key_order, last_key.as_ref());
        let (mut rows, limit) = (
            BufferedRows::new(&self.client.folder),
            self.client.settings.snapshot_limits.chunk_rows,
        );
        let read = query.run(session, ((!is_whole).then_some(limit), true), |row| {
            rows.push(row)?;
            if is_whole && rows.count.is_multiple_of(PAGE_ROWS as u64) {
                throttle(PAGE_ROWS)
            } else {
                Ok(())
            }
        });
        read.and_then(|()| session.run("SET NAMES utf8mb4"))
            .with_context(|| format!("cannot cache {name}"))?;
        Ok(Some(rows))
    }

    fn store_rows(
        &mut self,
        name: &TableName,
        rows: &BufferedRows,
        changed_keys: &HashSet<String>,
        deletes: &RecentDeletes,
    ) -> Result<()> {
        let plan = self.cascades.plan.clone();
        let table = plan.table(name).context("the table is not cached")?;
        if table.definition.key.is_empty() {
            self.cascades.clear(name, LoadStage::Loading(None), self.emitter.batcher)?;
        }
        let mut store_page = |page: &mut Vec<String>| {
            let rows = page.iter().map(|values| split_values(values).collect::<Vec<_>>());
            let is_unchanged = |row: &Vec<&str>| {
                table.definition.key.is_empty()
                    || changed_keys.is_empty()
                    || !changed_keys.contains(&table.identity(row))
            };
            self.put_rows(name, rows.filter(is_unchanged).collect(), deletes)?;
            page.clear();
            self.emitter.flush_if_full(true)
        };
        let mut page = Vec::new();
        rows.for_each(|values, _| {
            page.push(values.to_owned());
            if page.len() < PAGE_ROWS { Ok(()) } else { store_page(&mut page) }
        })?;
        store_page(&mut page)
    }

    fn put_rows<'r>(
        &mut self,
        name: &TableName,
        rows: Vec<Vec<&'r str>>,
        deletes: &'r RecentDeletes,
    ) -> Result<()> {
        let Some(mut cached) = self.cached_rows(name) else { return Ok(()) };
        let table = cached.plan;
        for at in table.indexes.iter().flatten() {
            cached
                .matcher
                .prepare(&table.definition.columns[*at], rows.iter().map(|row| row[*at]))?;
        }
        for row in rows {
            let mut row = Some(row);
            for (index, positions) in
                table.indexes.iter().enumerate().filter(|_| !deletes.is_empty())
            {
                let Some(values) = &row else { break };
                if let Some(outcome) =
                    cached.match_key(index, values)?.and_then(|key| deletes.get(&(index, key)))
                {
                    row = outcome.apply(values, positions);
                }
            }
            cached.change(None, row.as_deref())?;
        }
        Ok(())
    }

    /// A parent's delete can be applied to a view's rows whether or not the view has it. After any
    /// other cascade, only a view that surely has it will do.
    pub(super) fn note_cascade_during_load(
        &mut self,
        Reference { child, index, .. }: &Reference,
        matched: &[u8],
        outcome: &Outcome,
        is_delete: bool,
    ) {
        let deletes = self.cache_load.as_mut().and_then(|load| load.0.get_mut(child));
        let Some((deletes, changes)) = deletes.zip(self.round_changes.as_mut()) else { return };
        changes.record_change(child);
        if is_delete && !matches!(outcome, Outcome::Unknown) {
            deletes.insert((*index, matched.into()), outcome.clone());
        } else {
            deletes.clear();
            changes.require_latest(child);
        }
    }

    /// For a table whose cached rows may have become wrong.
    pub(super) fn drop_cached_rows(&mut self, name: &TableName) -> Result<()> {
        self.may_have_snapshot = true;
        let deletes = self.cache_load.as_mut().and_then(|load| load.0.get_mut(name));
        let stage = match deletes.zip(self.round_changes.as_mut()) {
            Some((deletes, changes)) => {
                deletes.clear();
                changes.require_latest(name).into_iter().for_each(|changes| changes.clear_keys());
                LoadStage::Loading(None)
            }
            None => LoadStage::Waiting,
        };
        self.cascades.clear(name, stage, self.emitter.batcher)
    }

    /// Rewrites the cached rows that a snapshot is sending, which are JSON objects.
    pub(super) fn refresh_cached_rows(&mut self, name: &TableName, rows: &[&str]) -> Result<()> {
        let plan = self.cascades.plan.clone();
        let is_refreshing = self
            .cascades
            .table(name)
            .is_some_and(|table| matches!(table.refresh, Some(Refresh::Reading(_))));
        let Some(table) = plan.table(name).filter(|_| is_refreshing) else { return Ok(()) };
        let mut all = Vec::new();
        for json in rows {
            let members: HashMap<String, &RawValue> = serde_json::from_str(json)?;
            let values = table
                .definition
                .columns
                .iter()
                .map(|column| members.get(&column.name).map(|value| value.get()));
            all.push(values.collect::<Option<_>>().context("a copied row lacks a column")?);
        }
        self.put_rows(name, all, &RecentDeletes::new())
    }

    /// Removes the cached rows that a finished snapshot has not met.
    pub(super) fn prune_cached_rows(&mut self) -> Result<()> {
        let due = self.cascades.tables().filter_map(|(name, table)| match table.refresh? {
            Refresh::Pruning(version) => Some((name.clone(), version)),
            Refresh::Reading(_) => None,
        });
        for (name, version) in due.collect::<Vec<_>>() {
            let mut last = None;
            while let Some(mut rows) = self.cached_rows(&name)
                && let Some(next) = rows.prune(version, last.as_deref())?
            {
                last = Some(next);
                self.emitter.flush_if_due(false)?;
            }
            self.cascades.edit(&name, self.emitter.batcher, |table| table.refresh = None)?;
        }
        Ok(())
    }
}

fn is_keyless(table: Option<&TablePlan>) -> bool {
    table.is_some_and(|table| table.definition.key.is_empty())
}
