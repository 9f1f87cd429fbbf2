//! What an open sink knows of its topics, and their entries in the shapes topic.

use anyhow::{Context, Result};
use cdc_kafka_client::{Catalog, Cluster, Entry, message};
use cdc_sink_kit::SinkHistory;
use plugin_sdk::{Head, Row, TableMap, TableName};

use crate::evolve::MADE_ANEW;
use crate::producer::{Producer, Record};
use crate::topic::Topic;
use crate::{READER, ends_of, evolve, rows};

pub struct Session {
    pub history: SinkHistory,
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

    /// `members` are the event's others, each behind a comma.
    pub fn delete(&mut self, table: &TableName, row: &str, members: &str) -> Result<()> {
        let routing = message::routing(&self.topic(&table.schema, &table.table)?.entry.shape)?;
        self.send(&format!(r#"{{"op":"d"{routing},"before":{row},"after":null{members}}}"#))
    }

    /// Deletes the rows one by one, as a single message has no place among other partitions'.
    pub fn truncate(&mut self, cluster: &Cluster, table: &TableName, event: &str) -> Result<()> {
        self.flush(cluster)?;
        self.catalog.update(cluster, READER)?;
        let Topic { name, entry, .. } = self.topic(&table.schema, &table.table)?;
        let (name, entry, mut members) = (name.clone(), entry.clone(), String::new());
        self.check_is_own(&name)?;
        let starts = cluster.starts((0..entry.partitions).map(|number| (name.clone(), number)))?;
        let has_expired =
            starts.iter().any(|((_, number), start)| *start > entry.first_row_offset(*number));
        message::write_other_members(&Row::parse(event)?, &mut members);
        let scratch = self.history.journal.folder().to_owned();
        rows::each(cluster, (&name, &entry), &scratch, |row| self.delete(table, row, &members))?;
        self.flush(cluster)?;
        let ends = ends_of(cluster, &name, entry.partitions)?;
        self.amend(cluster, table, |entry| {
            entry.emptied_at = ends;
            if has_expired {
                entry.fault =
                    Some(format!("{table} was truncated after some of its messages had expired"));
            }
        })
    }

    /// Waits for the brokers. A partition that gets its first message twice shows a new topic.
    pub fn flush(&mut self, cluster: &Cluster) -> Result<()> {
        self.producer.flush()?;
        let mut begun = self.producer.take_begun();
        begun.remove(&cluster.access.shapes_topic);
        if !begun.is_empty() {
            self.catalog.update(cluster, READER)?;
        }
        for (name, numbers) in begun {
            let topic = self.topics.values().find(|topic| topic.name == name);
            let Some(table) = topic.map(|topic| topic.entry.shape.name.clone()) else { continue };
            self.check_is_own(&name)?;
            self.amend(cluster, &table, |entry| {
                if !entry.filled.is_disjoint(&numbers) {
                    (entry.filled, entry.barriers, entry.emptied_at) = Default::default();
                    entry.fault = Some(MADE_ANEW.into());
                }
                entry.filled.extend(numbers);
            })?;
        }
        Ok(())
    }

    /// Two pipelines that start at once can both find a topic free.
    fn check_is_own(&self, name: &str) -> Result<()> {
        let mut entry = self.catalog.entries.get(name).into_iter();
        entry
            .try_for_each(|entry| evolve::check_owner(entry, &self.history))
            .with_context(|| format!("topic {name}"))
    }

    pub fn amend(
        &mut self,
        cluster: &Cluster,
        table: &TableName,
        change: impl FnOnce(&mut Entry),
    ) -> Result<()> {
        let Topic { name, entry, message_bytes, .. } = self.topic(&table.schema, &table.table)?;
        let (name, mut entry, message_bytes) = (name.clone(), entry.clone(), *message_bytes);
        change(&mut entry);
        entry.version = evolve::version_after(Some(&entry));
        self.open_topic(cluster, name, entry, message_bytes)
    }

    /// It stops at the entry's fault, once the workers can know of that.
    pub fn open_topic(
        &mut self,
        cluster: &Cluster,
        name: String,
        entry: Entry,
        message_bytes: usize,
    ) -> Result<()> {
        let (entry, rewrites) =
            (self.publish(cluster, &name, entry)?, self.history.takes_over_at.is_some());
        if !rewrites {
            evolve::check_fault(&entry).with_context(|| format!("topic {name}"))?;
        }
        let table = entry.shape.name.clone();
        self.topics.insert(&table, Topic::new(name, entry, rewrites, message_bytes));
        Ok(())
    }

    /// The shapes topic has the entry before any message names it. Returns it as it is there.
    pub fn publish(&mut self, cluster: &Cluster, name: &str, mut entry: Entry) -> Result<Entry> {
        entry.format = entry.oldest_format();
        match self.catalog.entries.get(name) {
            Some(same) if *same == (Entry { version: same.version, ..entry.clone() }) => {
                entry.version = same.version
            }
            _ => {
                let ((shapes, number), json) =
                    (Catalog::partition(cluster), serde_json::to_string(&entry)?);
                self.producer
                    .send(Record::to(&shapes).partition(number).key(name).payload(&json))?;
                self.producer.flush()?;
                self.catalog.entries.insert(name.into(), entry.clone());
            }
        }
        Ok(entry)
    }
}
