//! Holds an open sink's topics, and keeps their entries in the shapes topic up to date.

use anyhow::{Context, Result};
use cdc_kafka_client::{Cluster, ShapeCatalog, ShapeEntry, message};
use cdc_sink_kit::SinkStartState;
use plugin_sdk::{Head, Row, TableMap, TableName};

use crate::evolution::RECREATED_FAULT;
use crate::producer::{Producer, Record};
use crate::topic_writer::TopicWriter;
use crate::{READER_GROUP, evolution, rows, topic_end_offsets};

pub struct SinkSession {
    pub start_state: SinkStartState,
    pub producer: Producer,
    pub catalog: ShapeCatalog,
    pub topics: TableMap<TopicWriter>,
}

impl SinkSession {
    pub fn topic(&self, schema: &str, table: &str) -> Result<&TopicWriter> {
        self.topics.get(schema, table).with_context(|| format!("{table} came before its shape"))
    }

    pub fn send(&mut self, line: &str) -> Result<()> {
        let Head { schema, table, .. } = Head::parse(line)?;
        let topic = self.topics.get_mut(&schema, &table);
        topic.with_context(|| format!("{table} came before its shape"))?.send(&self.producer, line)
    }

    /// Sends a delete. `members` are the event's other members, each after a comma.
    pub fn delete(&mut self, table: &TableName, row: &str, members: &str) -> Result<()> {
        let routing = message::routing_json(&self.topic(&table.schema, &table.table)?.entry.shape)?;
        self.send(&format!(r#"{{"op":"d"{routing},"before":{row},"after":null{members}}}"#))
    }

    /// Deletes the rows one by one, because a single message has no order relative to other
    /// partitions.
    pub fn truncate(&mut self, cluster: &Cluster, table: &TableName, event: &str) -> Result<()> {
        self.flush(cluster)?;
        self.catalog.update(cluster, READER_GROUP)?;
        let TopicWriter { name, entry, .. } = self.topic(&table.schema, &table.table)?;
        let (name, entry, mut members) = (name.clone(), entry.clone(), String::new());
        self.check_owner(&name)?;
        let starts =
            cluster.start_offsets((0..entry.partitions).map(|number| (name.clone(), number)))?;
        let has_expired =
            starts.iter().any(|((_, number), start)| *start > entry.first_row_offset(*number));
        message::write_other_members(&Row::parse(event)?, &mut members);
        let scratch = self.start_state.journal.folder().to_owned();
        rows::for_each(cluster, (&name, &entry), &scratch, |row| {
            self.delete(table, row, &members)
        })?;
        self.flush(cluster)?;
        let ends = topic_end_offsets(cluster, &name, entry.partitions)?;
        self.update_entry(cluster, table, |entry| {
            entry.emptied_at = ends;
            if has_expired {
                entry.fault =
                    Some(format!("{table} was truncated after some of its messages had expired"));
            }
        })
    }

    /// Waits for the brokers. If a partition gets offset 0 a second time, the topic was recreated.
    pub fn flush(&mut self, cluster: &Cluster) -> Result<()> {
        self.producer.flush()?;
        let mut first_writes = self.producer.take_first_writes();
        first_writes.remove(&cluster.connection.shapes_topic);
        if !first_writes.is_empty() {
            self.catalog.update(cluster, READER_GROUP)?;
        }
        for (name, numbers) in first_writes {
            let topic = self.topics.values().find(|topic| topic.name == name);
            let Some(table) = topic.map(|topic| topic.entry.shape.name.clone()) else { continue };
            self.check_owner(&name)?;
            self.update_entry(cluster, &table, |entry| {
                if !entry.nonempty_partitions.is_disjoint(&numbers) {
                    (entry.nonempty_partitions, entry.barriers, entry.emptied_at) =
                        Default::default();
                    entry.fault = Some(RECREATED_FAULT.into());
                }
                entry.nonempty_partitions.extend(numbers);
            })?;
        }
        Ok(())
    }

    /// Two pipelines that start at once can both find a topic free.
    fn check_owner(&self, name: &str) -> Result<()> {
        let mut entry = self.catalog.entries.get(name).into_iter();
        entry
            .try_for_each(|entry| evolution::check_owner(entry, &self.start_state))
            .with_context(|| format!("topic {name}"))
    }

    pub fn update_entry(
        &mut self,
        cluster: &Cluster,
        table: &TableName,
        change: impl FnOnce(&mut ShapeEntry),
    ) -> Result<()> {
        let TopicWriter { name, entry, max_message_bytes, .. } =
            self.topic(&table.schema, &table.table)?;
        let (name, mut entry, max_message_bytes) =
            (name.clone(), entry.clone(), *max_message_bytes);
        change(&mut entry);
        entry.version = evolution::next_version(Some(&entry));
        self.open_topic(cluster, name, entry, max_message_bytes)
    }

    /// Publishes the entry, and only then fails if it has a fault, so that the workers see the
    /// fault too.
    pub fn open_topic(
        &mut self,
        cluster: &Cluster,
        name: String,
        entry: ShapeEntry,
        max_message_bytes: usize,
    ) -> Result<()> {
        let entry = self.publish(cluster, &name, entry)?;
        let is_unrepaired = self.start_state.is_unrepaired(&entry.shape.name);
        if !is_unrepaired {
            evolution::check_fault(&entry).with_context(|| format!("topic {name}"))?;
        }
        let table = entry.shape.name.clone();
        self.topics.insert(&table, TopicWriter::new(name, entry, is_unrepaired, max_message_bytes));
        Ok(())
    }

    /// Writes the entry to the shapes topic before any message refers to it. Returns it as it is
    /// stored.
    pub fn publish(
        &mut self,
        cluster: &Cluster,
        name: &str,
        mut entry: ShapeEntry,
    ) -> Result<ShapeEntry> {
        entry.format = entry.oldest_format();
        match self.catalog.entries.get(name) {
            Some(same) if *same == (ShapeEntry { version: same.version, ..entry.clone() }) => {
                entry.version = same.version
            }
            _ => {
                let ((shapes, number), json) =
                    (ShapeCatalog::partition(cluster), serde_json::to_string(&entry)?);
                self.producer
                    .send(Record::to(&shapes).partition(number).key(name).payload(&json))?;
                self.producer.flush()?;
                self.catalog.entries.insert(name.into(), entry.clone());
            }
        }
        Ok(entry)
    }
}
