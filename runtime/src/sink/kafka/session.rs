//! What an open sink knows of its topics, and their entries in the shapes topic.

use anyhow::{Context, Result};
use plugin_sdk::{Head, TableMap, TableName};
use tracing::warn;

use super::evolve;
use super::producer::{Producer, Record};
use super::topic::Topic;
use crate::RESYNC;
use crate::kafka::{Catalog, Cluster, Entry};
use crate::sink::History;

pub struct Session {
    pub history: History,
    pub producer: Producer,
    pub catalog: Catalog,
    pub topics: TableMap<Topic>,
}

impl Session {
    pub fn topic(&self, schema: &str, table: &str) -> Result<&Topic> {
        self.topics.get(schema, table).with_context(|| format!("{table} came before its shape"))
    }

    pub fn send(&mut self, line: &str) -> Result<()> {
        let Head { schema, table, .. } = Head::parse(line)?;
        let topic = self.topics.get_mut(&schema, &table);
        topic.with_context(|| format!("{table} came before its shape"))?.send(&self.producer, line)
    }

    pub fn amend(
        &mut self,
        cluster: &Cluster,
        table: &TableName,
        change: impl FnOnce(&mut Entry),
    ) -> Result<()> {
        let Topic { name, entry, .. } = self.topic(&table.schema, &table.table)?;
        let (name, mut entry) = (name.clone(), entry.clone());
        change(&mut entry);
        entry.version = evolve::version_after(Some(&entry));
        self.publish(cluster, name, entry)
    }

    /// The shapes topic has the entry before any message names it.
    pub fn publish(&mut self, cluster: &Cluster, name: String, mut entry: Entry) -> Result<()> {
        match self.catalog.entries.get(&name) {
            Some(same) if *same == (Entry { version: same.version, ..entry.clone() }) => {
                entry.version = same.version
            }
            _ => {
                let ((shapes, number), json) =
                    (Catalog::partition(cluster), serde_json::to_string(&entry)?);
                self.producer
                    .send(Record::to(&shapes).partition(number).key(&name).payload(&json))?;
                self.producer.flush()?;
                self.catalog.entries.insert(name.clone(), entry.clone());
            }
        }
        let rewrites = self.history.adopts.is_some();
        if let Some(fault) = entry.fault.as_ref().filter(|_| !rewrites) {
            warn!(
                "the topic {name} no longer has just its table's rows, as {fault}. Its workers stop until you {RESYNC}"
            );
        }
        self.topics.insert(&entry.shape.name.clone(), Topic::new(name, entry, rewrites));
        Ok(())
    }
}
