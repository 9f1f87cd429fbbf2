//! Looks for DDL that a server with `binlog-do-db` or `binlog-ignore-db` has not logged, as its
//! session had another default database.
//!
//! The catalog shows a change of columns. A table that was truncated or replaced has lost its first
//! row, has had that row inserted again, or has another time of creation.

use std::time::{Duration, Instant};

use anyhow::Result;
use cdc_source_kit::snapshot::SnapshotSource;
use plugin_sdk::TableName;
use tracing::info;
use xxhash_rust::xxh3::xxh3_64;

use super::MysqlStream;
use crate::schema::{RowEncoder, split_values};
use crate::server::table_query::TableQuery;
use crate::server::{Session, catalog};
use crate::table_state::{DdlCount, Probe};

const COUNT_INTERVAL: Duration = Duration::from_secs(2);
/// A statement is counted when it begins, and may end much later.
const PROBE_INTERVAL: Duration = Duration::from_secs(60);
/// Probes take at most one part in this many of the time.
const IDLE_FACTOR: u32 = 20;

#[derive(Default)]
pub struct ProbeSchedule {
    next_count: Option<Instant>,
    next_probe: Option<Instant>,
}

impl MysqlStream<'_> {
    pub(super) fn probe_tables(&mut self) -> Result<()> {
        let (began, is_due) = (Instant::now(), |time: Option<Instant>| {
            time.is_none_or(|time| time <= Instant::now())
        });
        if !self.client.filter.is_set() || !is_due(self.probes.next_count) {
            return Ok(());
        }
        let ddl_count = self.ddl_count()?;
        let states = self.emitter.tables.captured().values();
        let is_current = states
            .map(|state| &state.probe)
            .all(|probe| probe.as_ref().is_some_and(|probe| probe.ddl_count == ddl_count));
        self.probes.next_count = Some(began + COUNT_INTERVAL);
        if is_current && !is_due(self.probes.next_probe) {
            return Ok(());
        }
        // Logged DDL must not be taken for other.
        self.catch_up()?;
        self.read_catalog()?;
        let (began, mut probes) = (Instant::now(), Vec::new());
        for name in self.emitter.tables.captured().keys().cloned().collect::<Vec<_>>() {
            let probe = self.probe(&name, ddl_count);
            probes.push((self.explain_denial(&name, probe)?, name));
        }
        let latest_count = self.ddl_count()?;
        for (new, name) in probes {
            let old = self.emitter.tables.get(&name).and_then(|state| state.probe.clone());
            let has_other_rows = old.as_ref().zip(new.as_ref()).is_some_and(|(old, new)| {
                (old.created_at.is_some() && old.created_at != new.created_at)
                    || (may_have_lost_rows(old, latest_count)
                        && (old.has_insert
                            || old.first_row.is_some_and(|row| new.first_row != Some(row))))
            });
            if has_other_rows {
                info!("DDL that the server has not logged may have changed the rows of {name}");
                self.drop_cached_rows(&name)?;
                self.miss_changes(&name)?;
            }
            if old != new {
                self.emitter.tables.edit(&name)?.probe = new;
            }
        }
        for name in self.emitter.tables.captured().keys().chain(self.cascades.plan.parents()) {
            self.catalog_reads.request(name);
        }
        let pause = began.elapsed() * IDLE_FACTOR;
        self.probes.next_count = Some(Instant::now() + pause.max(COUNT_INTERVAL));
        self.probes.next_probe = Some(Instant::now() + pause.max(PROBE_INTERVAL));
        Ok(())
    }

    /// Notes a row that the binlog inserts.
    pub(super) fn note_insert(&mut self, table: &RowEncoder, values: &str) -> Result<()> {
        let probe = self.emitter.tables.get(&table.name).and_then(|state| state.probe.as_ref());
        if probe.is_some_and(|probe| {
            !probe.has_insert && probe.first_row.is_none_or(|row| row == digest(table, values))
        }) {
            self.emitter
                .tables
                .edit(&table.name)?
                .probe
                .iter_mut()
                .for_each(|probe| probe.has_insert = true);
        }
        Ok(())
    }

    fn ddl_count(&mut self) -> Result<DdlCount> {
        let session = &mut self.client.session;
        let mut sum = |names: &str| -> Result<u64> {
            let counters: Vec<(String, u64)> =
                session.rows(&format!("SHOW GLOBAL STATUS WHERE Variable_name IN ({names})"))?;
            Ok(counters.into_iter().map(|(_, count)| count).sum())
        };
        Ok(DdlCount {
            changes: sum("'Com_truncate', 'Com_alter_table', 'Com_rename_table'")?,
            drops: sum("'Com_drop_table', 'Com_drop_db', 'Com_create_table'")?,
            start_minute: start_minute(session)?,
        })
    }

    /// Gives None for a table that is gone.
    fn probe(&mut self, name: &TableName, ddl_count: DdlCount) -> Result<Option<Probe>> {
        let Some(description) = self.client.look_up(name)? else { return Ok(None) };
        let table = RowEncoder::new(
            name.clone(),
            description.schema.definition,
            &mut self.client.charsets(),
        )?;
        let (query, mut first_row) = (TableQuery::new(table, description.key_order, None), None);
        let created_at = catalog::table_statistic(&mut self.client.session, name, "CREATE_TIME")?;
        let is_young = catalog::table_statistic(
            &mut self.client.session,
            name,
            "TIMESTAMPDIFF(SECOND, CREATE_TIME, NOW()) BETWEEN -1 AND 1",
        )?;
        let is_young = is_young.as_deref() == Some("1");
        self.client.session.in_transaction(|session| {
            query.run(session, (Some(1), true), |row| {
                first_row = Some(digest(&query.table, row.values));
                Ok(())
            })
        })?;
        Ok(Some(Probe { ddl_count, is_young, created_at, first_row, has_insert: false }))
    }
}

/// Temporary tables come and go all the time, so drops count only where the time of creation may
/// not show one.
fn may_have_lost_rows(old: &Probe, now: DdlCount) -> bool {
    let shows_drops = old.created_at.is_some() && !old.is_young;
    old.ddl_count != if shows_drops { DdlCount { drops: old.ddl_count.drops, ..now } } else { now }
}

fn digest(table: &RowEncoder, values: &str) -> u64 {
    xxh3_64(table.identity(split_values(values)).as_bytes())
}

/// When the server started. It may differ by one between two calls, which only costs a probe.
fn start_minute(session: &mut Session) -> Result<u64> {
    let (_, uptime): (String, u64) = session.row("SHOW GLOBAL STATUS LIKE 'Uptime'")?;
    let now: u64 = session.row("SELECT UNIX_TIMESTAMP()")?;
    Ok(now.saturating_sub(uptime) / 60)
}
