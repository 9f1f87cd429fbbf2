//! Matches topics against the `topics` patterns, and infers a Debezium topic's table from its
//! messages.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use cdc_core::config::{ConfigLocation, TableSelector};
use cdc_debezium::{ConfiguredKeys, DecoderSettings};
use cdc_kafka_client::{Cluster, Fetcher};
use plugin_sdk::names::suggest;
use rdkafka::Message;
use rdkafka::message::BorrowedMessage;
use wildmatch::WildMatch;

use crate::decoder::{TableDecoder, message_location};

/// How many of each partition's last messages are read to infer a Debezium table's shape.
const SAMPLE_MESSAGES: i64 = 200;

/// The settings that select the topics, and say how to decode them.
pub struct TopicSelector {
    pub group: String,
    pub patterns: Vec<String>,
    pub tables: TableSelector,
    pub postgres_logs_whole_rows: bool,
    pub location: ConfigLocation,
}

impl TopicSelector {
    fn matches(&self, topic: &str) -> bool {
        let any = |is_negated: bool| {
            let mut patterns =
                self.patterns.iter().filter(|pattern| pattern.starts_with('!') == is_negated);
            patterns.any(|pattern| WildMatch::new(pattern.trim_start_matches('!')).matches(topic))
        };
        any(false) && !any(true) && !topic.starts_with("__")
    }

    /// Returns a message for each pattern that matches no topic, and whether the pattern has a `*`.
    pub fn unmatched_patterns(&self, all: &BTreeMap<String, i32>) -> Vec<(String, bool)> {
        let is_unmatched = |pattern: &&String| {
            !pattern.starts_with('!')
                && !all.keys().any(|topic| WildMatch::new(pattern).matches(topic))
        };
        let problem = |pattern: &String| {
            let hint = suggest(pattern, all.keys().filter(|topic| !topic.starts_with("__")));
            (
                format!("{}: no topic matches `{pattern}`{hint}", self.location.of(pattern)),
                pattern.contains('*'),
            )
        };
        self.patterns.iter().filter(is_unmatched).map(problem).collect()
    }

    pub fn matching(
        &self,
        cluster: &Cluster,
        mut all: BTreeMap<String, i32>,
    ) -> BTreeMap<String, i32> {
        all.retain(|topic, _| self.matches(topic) && *topic != cluster.connection.shapes_topic);
        all
    }

    fn settings(&self, key: Vec<String>) -> Result<DecoderSettings> {
        Ok(DecoderSettings {
            tables: TableSelector::all(&self.location),
            keys: ConfiguredKeys::new([("*".into(), key)].into(), &self.location)?,
            default_table: None,
            postgres_logs_whole_rows: self.postgres_logs_whole_rows,
        })
    }

    /// Infers a topic's table from its last messages or, if those are all tombstones, from its
    /// first value.
    pub fn infer_table(
        &self,
        cluster: &Cluster,
        topic: &str,
        count: i32,
    ) -> Result<Option<TableDecoder>> {
        let partitions = || (0..count).map(|number| (topic.to_owned(), number));
        let (starts, ends) =
            (cluster.start_offsets(partitions())?, cluster.end_offsets(partitions())?);
        let nonempty = || starts.iter().zip(ends.values()).filter(|((_, start), end)| start < end);
        if nonempty().next().is_none() {
            return Ok(None);
        }
        let (fetcher, mut table, mut has_values) =
            (Fetcher::new(cluster, &self.group)?, None::<TableDecoder>, false);
        for is_tail in [true, false] {
            let start = |((partition, start), end): ((&(String, i32), &i64), &i64)| {
                (partition.1, if is_tail { (end - SAMPLE_MESSAGES).max(*start) } else { *start })
            };
            fetcher.read_to_end(cluster, topic, nonempty().map(start).collect(), |message| {
                has_values |= message.payload().is_some();
                self.infer_from(&mut table, message).with_context(|| message_location(message))?;
                let end = ends.get(&(topic.into(), message.partition()));
                Ok(if is_tail { Some(&(message.offset() + 1)) < end } else { !has_values })
            })?;
            if has_values {
                break;
            }
        }
        Ok(table)
    }

    fn infer_from(
        &self,
        table: &mut Option<TableDecoder>,
        message: &BorrowedMessage,
    ) -> Result<()> {
        if table.is_none() {
            *table = TableDecoder::from_message(message, &|key| self.settings(key))?;
        }
        // The run delivers what comes before a bad message, and then stops at it.
        table.iter_mut().for_each(|table| drop(table.decode(message)));
        Ok(())
    }
}
