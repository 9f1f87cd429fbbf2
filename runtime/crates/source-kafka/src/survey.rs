//! Finds the source's topics, and the table that each one has.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use cdc_core::Stopped;
use cdc_core::config::{ConfigLocation, TableSelector};
use cdc_debezium::{Keys, Settings};
use cdc_kafka_client::{Away, Catalog, Cluster, Entry, Fetcher, Retention};
use plugin_sdk::TableName;
use plugin_sdk::names::suggest;
use rdkafka::Message;
use rdkafka::message::BorrowedMessage;
use wildmatch::WildMatch;

use crate::barrier::Stage;
use crate::table::Table;

/// So many of each partition's last messages show a table of Debezium's.
const TAIL: i64 = 200;

/// Which topics are read, and how.
pub struct Choice {
    pub group: String,
    pub patterns: Vec<String>,
    pub tables: TableSelector,
    pub postgres_logs_whole_rows: bool,
    pub place: ConfigLocation,
}

pub struct Topic {
    pub partitions: i32,
    pub retention: Retention,
    pub table: Table,
}

pub struct Survey {
    /// Those that are read.
    pub topics: BTreeMap<String, Topic>,
    /// Also of the topics that `tables` leaves out.
    pub tables: Vec<TableName>,
    /// Those that do not yet show a table.
    pub blank: Vec<String>,
    /// All that the patterns take, with their numbers of partitions.
    matching: BTreeMap<String, i32>,
    pub catalog: Catalog,
    pub has_catalog: bool,
}

impl Choice {
    fn takes(&self, topic: &str) -> bool {
        let any = |is_negated: bool| {
            let own = self.patterns.iter().filter(|own| own.starts_with('!') == is_negated);
            own.into_iter().any(|own| WildMatch::new(own.trim_start_matches('!')).matches(topic))
        };
        any(false) && !any(true) && !topic.starts_with("__")
    }

    /// Says what is wrong with each pattern that takes no topic, and whether it has a `*`.
    pub fn misses(&self, all: &BTreeMap<String, i32>) -> Vec<(String, bool)> {
        let is_idle = |own: &&String| {
            !own.starts_with('!') && !all.keys().any(|topic| WildMatch::new(own).matches(topic))
        };
        let miss = |own: &String| {
            let hint = suggest(own, all.keys().filter(|topic| !topic.starts_with("__")));
            (format!("{}: no topic matches `{own}`{hint}", self.place.of(own)), own.contains('*'))
        };
        self.patterns.iter().filter(is_idle).map(miss).collect()
    }

    fn matching(&self, cluster: &Cluster, mut all: BTreeMap<String, i32>) -> BTreeMap<String, i32> {
        all.retain(|topic, _| self.takes(topic) && *topic != cluster.access.shapes_topic);
        all
    }

    fn settings(&self, key: Vec<String>) -> Result<Settings> {
        Ok(Settings {
            tables: TableSelector::all(&self.place),
            keys: Keys::new([("*".into(), key)].into(), &self.place)?,
            unnamed: None,
            postgres_logs_whole_rows: self.postgres_logs_whole_rows,
        })
    }

    /// As its last messages show it; or if those are all tombstones, as its first other one does.
    fn table_of(&self, cluster: &Cluster, topic: &str, count: i32) -> Result<Option<Table>> {
        let partitions = || (0..count).map(|number| (topic.to_owned(), number));
        let (starts, ends) = (cluster.starts(partitions())?, cluster.ends(partitions())?);
        let filled = || starts.iter().zip(ends.values()).filter(|((_, start), end)| start < end);
        if filled().next().is_none() {
            return Ok(None);
        }
        let (fetcher, mut table, mut has_values) =
            (Fetcher::new(cluster, &self.group)?, None::<Table>, false);
        for is_tail in [true, false] {
            let start = |((own, start), end): ((&(String, i32), &i64), &i64)| {
                (own.1, if is_tail { (end - TAIL).max(*start) } else { *start })
            };
            fetcher.read(cluster, topic, filled().map(start).collect(), |message| {
                has_values |= message.payload().is_some();
                self.learn(&mut table, message).with_context(|| place_of(message))?;
                let end = ends.get(&(topic.into(), message.partition()));
                Ok(if is_tail { Some(&(message.offset() + 1)) < end } else { !has_values })
            })?;
            if has_values {
                break;
            }
        }
        Ok(table)
    }

    fn learn(&self, table: &mut Option<Table>, message: &BorrowedMessage) -> Result<()> {
        if table.is_none() {
            *table = Table::of_message(message, &|key| self.settings(key))?;
        }
        // The run delivers what comes before a bad message, and then stops at it.
        table.iter_mut().for_each(|own| drop(own.read(message)));
        Ok(())
    }
}

impl Survey {
    /// `all` are the cluster's topics.
    pub fn take(cluster: &Cluster, choice: &Choice, all: BTreeMap<String, i32>) -> Result<Self> {
        let (has_catalog, mut catalog) =
            (all.contains_key(&cluster.access.shapes_topic), Catalog::default());
        if has_catalog {
            catalog.update(cluster, &choice.group)?;
        }
        let (matching, mut topics, mut blank) =
            (choice.matching(cluster, all), BTreeMap::<String, Topic>::new(), Vec::new());
        let mut tables = Vec::new();
        let retentions =
            cluster.retentions(&matching.keys().map(String::as_str).collect::<Vec<_>>())?;
        for ((name, &partitions), retention) in matching.iter().zip(retentions) {
            let of_entry = |entry: &Entry| {
                Table::of_stage(Stage::of_group(cluster, &choice.group, (name, entry))?).map(Some)
            };
            let table = match catalog.entries.get(name) {
                Some(entry) => of_entry(entry)?,
                None => choice.table_of(cluster, name, partitions).or_else(|error| {
                    // The sink may have begun it just now.
                    let is_begun = cluster.topics()?.contains_key(&cluster.access.shapes_topic)
                        && catalog.update(cluster, &choice.group).is_ok();
                    let entry = catalog.entries.get(name).filter(|_| is_begun);
                    entry.map_or(Err(error), of_entry)
                })?,
            };
            let Some(table) = table else {
                blank.push(name.clone());
                continue;
            };
            let own = &table.shape.name;
            tables.push(own.clone());
            if choice.tables.has(own) {
                let other = topics.iter().find(|(_, other)| other.table.shape.name == *own);
                ensure!(
                    other.is_none(),
                    "the topics {} and {name} both have {own}; narrow `topics`",
                    other.map_or("", |(own, _)| own)
                );
                topics.insert(name.clone(), Topic { partitions, retention, table });
            }
        }
        let has_catalog = has_catalog || !catalog.entries.is_empty();
        Ok(Self { topics, tables, blank, matching, catalog, has_catalog })
    }

    /// Takes the new entries of the shapes topic. Says false where a table is now another.
    pub fn update(&mut self, cluster: &Cluster, choice: &Choice) -> Result<bool> {
        self.catalog.update(cluster, &choice.group)?;
        let mut is_same = true;
        for (name, Topic { table, .. }) in &mut self.topics {
            let Some(entry) = self.catalog.entries.get(name) else { continue };
            let Stage { entry, .. } = match table.ahead {
                Some(_) => Stage::of_group(cluster, &choice.group, (name, entry))?,
                None => Stage::latest(entry),
            };
            is_same &= table
                .entry()
                .is_some_and(|known| known.last_barrier() == entry.last_barrier())
                && (&entry.shape.name, &entry.shape.key) == (&table.shape.name, &table.shape.key);
            table.follow(&entry);
        }
        Ok(is_same)
    }

    /// Whether some topic is read only up to a barrier.
    pub fn has_barrier_ahead(&self) -> bool {
        self.topics.values().any(|topic| topic.table.ahead.is_some())
    }

    /// For a reader that is in no group, and so has no earlier rows to delete or rename.
    pub fn skip_barriers(&mut self) -> Result<()> {
        for (name, topic) in &mut self.topics {
            if let Some(entry) = self.catalog.entries.get(name) {
                topic.table = Table::of_stage(Stage::latest(entry))?;
            }
        }
        Ok(())
    }

    /// Whether another survey would find the same topics and tables.
    pub fn holds(&mut self, cluster: &Cluster, choice: &Choice) -> Result<bool> {
        let all = cluster.topics()?;
        self.has_catalog = all.contains_key(&cluster.access.shapes_topic);
        if choice.matching(cluster, all) != self.matching
            || (self.has_catalog && !self.update(cluster, choice)?)
        {
            return Ok(false);
        }
        for name in &self.blank {
            // The next survey reports any other error.
            let is_blank = |table: Result<Option<_>>| match table {
                Ok(table) => table.is_none(),
                Err(error) => error.is::<Away>() || error.is::<Stopped>(),
            };
            if self.catalog.entries.contains_key(name)
                || !is_blank(choice.table_of(cluster, name, self.matching[name]))
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn check_faults(&self) -> Result<()> {
        for (name, topic) in &self.topics {
            if let Some(fault) = topic.table.entry().and_then(|own| own.fault.as_ref()) {
                anyhow::bail!(
                    "the topic {name} no longer has just its table's rows, as {fault}, and workers \
                     cannot follow that across partitions. Run `cdc-run resync` on the capturing \
                     pipeline, which mends the topic row by row, and then start the workers again"
                );
            }
        }
        Ok(())
    }
}

pub fn place_of(message: &BorrowedMessage) -> String {
    format!(
        "the message at offset {} of {}/{}",
        message.offset(),
        message.topic(),
        message.partition()
    )
}
