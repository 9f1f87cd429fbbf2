//! Discovers the source's topics, and the table that each one holds.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use cdc_core::Stopped;
use cdc_kafka_client::{Cluster, ShapeCatalog, ShapeEntry, TopicConfig, Unavailable};
use plugin_sdk::TableName;

use crate::barrier::ShapeStage;
use crate::decoder::TableDecoder;
use crate::selector::TopicSelector;

pub struct SourceTopic {
    pub partitions: i32,
    pub config: TopicConfig,
    pub table: TableDecoder,
}

pub struct DiscoveredTopics {
    /// The topics that are read.
    pub topics: BTreeMap<String, SourceTopic>,
    /// The tables of all matching topics, including those that the `tables` setting excludes.
    pub tables: Vec<TableName>,
    /// The topics that have no change yet from which to infer a table.
    pub empty_topics: Vec<String>,
    /// All topics that match the patterns, with their partition counts.
    matching: BTreeMap<String, i32>,
    pub catalog: ShapeCatalog,
    pub has_catalog: bool,
}

impl DiscoveredTopics {
    /// `all` are the cluster's topics.
    pub fn discover(
        cluster: &Cluster,
        selector: &TopicSelector,
        all: BTreeMap<String, i32>,
    ) -> Result<Self> {
        let (has_catalog, mut catalog) =
            (all.contains_key(&cluster.connection.shapes_topic), ShapeCatalog::default());
        if has_catalog {
            catalog.update(cluster, &selector.group)?;
        }
        let (matching, mut topics, mut empty_topics) =
            (selector.matching(cluster, all), BTreeMap::<String, SourceTopic>::new(), Vec::new());
        let mut tables = Vec::new();
        let topic_configs =
            cluster.topic_configs(&matching.keys().map(String::as_str).collect::<Vec<_>>())?;
        for ((name, &partitions), config) in matching.iter().zip(topic_configs) {
            let of_entry = |entry: &ShapeEntry| {
                let stage = ShapeStage::for_group(cluster, &selector.group, (name, entry))?;
                TableDecoder::from_stage(stage).map(Some)
            };
            let table = match catalog.entries.get(name) {
                Some(entry) => of_entry(entry)?,
                None => selector.infer_table(cluster, name, partitions).or_else(|error| {
                    // The sink may have started writing this topic since the shapes topic was read.
                    let has_shapes =
                        cluster.topics()?.contains_key(&cluster.connection.shapes_topic)
                            && catalog.update(cluster, &selector.group).is_ok();
                    let entry = catalog.entries.get(name).filter(|_| has_shapes);
                    entry.map_or(Err(error), of_entry)
                })?,
            };
            let Some(table) = table else {
                empty_topics.push(name.clone());
                continue;
            };
            let table_name = &table.shape.name;
            tables.push(table_name.clone());
            if selector.tables.has(table_name) {
                let other = topics.iter().find(|(_, other)| other.table.shape.name == *table_name);
                ensure!(
                    other.is_none(),
                    "the topics {} and {name} both have {table_name}; narrow `topics`",
                    other.map_or("", |(other_name, _)| other_name)
                );
                topics.insert(name.clone(), SourceTopic { partitions, config, table });
            }
        }
        let has_catalog = has_catalog || !catalog.entries.is_empty();
        Ok(Self { topics, tables, empty_topics, matching, catalog, has_catalog })
    }

    /// Applies the shapes topic's new entries. Returns false if a table has a new name, key or
    /// barrier.
    pub fn refresh_shapes(&mut self, cluster: &Cluster, selector: &TopicSelector) -> Result<bool> {
        self.catalog.update(cluster, &selector.group)?;
        let mut is_same = true;
        for (name, SourceTopic { table, .. }) in &mut self.topics {
            let Some(entry) = self.catalog.entries.get(name) else { continue };
            let ShapeStage { entry, .. } = match table.barrier_ahead {
                Some(_) => ShapeStage::for_group(cluster, &selector.group, (name, entry))?,
                None => ShapeStage::latest(entry),
            };
            is_same &= table
                .entry()
                .is_some_and(|known| known.last_barrier() == entry.last_barrier())
                && (&entry.shape.name, &entry.shape.key) == (&table.shape.name, &table.shape.key);
            table.update_entry(&entry);
        }
        Ok(is_same)
    }

    /// Whether some topic is read only up to a barrier.
    pub fn has_barrier_ahead(&self) -> bool {
        self.topics.values().any(|topic| topic.table.barrier_ahead.is_some())
    }

    /// For a reader that is in no group, and so has no earlier rows to delete or rename.
    pub fn skip_barriers(&mut self) -> Result<()> {
        for (name, topic) in &mut self.topics {
            if let Some(entry) = self.catalog.entries.get(name) {
                topic.table = TableDecoder::from_stage(ShapeStage::latest(entry))?;
            }
        }
        Ok(())
    }

    /// Lists the topics again. Returns whether a new discovery would find the same topics and
    /// tables.
    pub fn refresh_topics(&mut self, cluster: &Cluster, selector: &TopicSelector) -> Result<bool> {
        let all = cluster.topics()?;
        self.has_catalog = all.contains_key(&cluster.connection.shapes_topic);
        if selector.matching(cluster, all) != self.matching
            || (self.has_catalog && !self.refresh_shapes(cluster, selector)?)
        {
            return Ok(false);
        }
        for name in &self.empty_topics {
            // The discovery after the restart reports any other error.
            let is_empty = |table: Result<Option<_>>| match table {
                Ok(table) => table.is_none(),
                Err(error) => error.is::<Unavailable>() || error.is::<Stopped>(),
            };
            if self.catalog.entries.contains_key(name)
                || !is_empty(selector.infer_table(cluster, name, self.matching[name]))
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn check_faults(&self) -> Result<()> {
        for (name, topic) in &self.topics {
            if let Some(fault) = topic.table.entry().and_then(|entry| entry.fault.as_ref()) {
                anyhow::bail!(
                    "the topic {name} no longer has just its table's rows, as {fault}, and workers \
                     cannot follow that across partitions. Run `cdc-run resync` on the capturing \
                     pipeline, which repairs the topic row by row, and then start the workers again"
                );
            }
        }
        Ok(())
    }
}
