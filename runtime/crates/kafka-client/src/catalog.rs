//! Reads the shapes topic, which holds, under each topic's name, what a worker needs to decode it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use cdc_core::event::Partition;
use plugin_sdk::Shape;
use rdkafka::Message;
use serde::{Deserialize, Serialize};

use crate::{Barrier, Cluster, Fetcher};

/// One topic's entry, stored as JSON. A later release may only add fields that have a default.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ShapeEntry {
    pub format: u32,
    /// Only ever increases. Each message names the version that it was written under.
    pub version: i64,
    pub pipeline: String,
    pub lineage: String,
    /// Keys are spread over this many of the topic's partitions, from 0.
    pub partitions: i32,
    /// The keys' Kafka Connect schema, if keys and values have the schema wrapper.
    pub key_schema: Option<String>,
    pub shape: Shape,
    /// The version that added each column, including columns that were dropped later.
    #[serde(rename = "since")]
    pub column_versions: BTreeMap<String, i64>,
    /// Why the topic's latest messages no longer match the table's rows. A resync clears it.
    pub fault: Option<String>,
    /// The version at which a resync last cleared a fault.
    #[serde(rename = "mended")]
    pub repaired_version: i64,
    /// The column names in message keys, if a key column has been renamed. A key's bytes must not
    /// change.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub key_names: Vec<String>,
    /// Oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub barriers: Vec<Barrier>,
    /// The partitions that are known to have had a message.
    #[serde(default, rename = "filled")]
    pub nonempty_partitions: BTreeSet<i32>,
    /// Each partition's end offset just after the last truncate had deleted every row.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub emptied_at: Vec<i64>,
}

#[derive(Default)]
pub struct ShapeCatalog {
    /// By topic.
    pub entries: BTreeMap<String, ShapeEntry>,
    /// The offset of the next entry to read.
    pub next_offset: i64,
}

#[derive(Deserialize)]
struct FormatHeader {
    format: u32,
}

impl ShapeEntry {
    const FORMAT: u32 = 2;

    /// The oldest format that can hold this entry. A reader of format 1 would ignore a barrier, and
    /// write wrong rows.
    pub fn oldest_format(&self) -> u32 {
        if self.barriers.is_empty() && self.key_names.is_empty() { 1 } else { Self::FORMAT }
    }

    /// No current row has a message in the partition before this offset. A worker may still need
    /// the deletes there, so it starts at [`Self::first_offset`].
    pub fn first_row_offset(&self, partition: i32) -> i64 {
        let emptied_at =
            usize::try_from(partition).ok().and_then(|index| self.emptied_at.get(index));
        emptied_at.copied().unwrap_or(0).max(self.first_offset(partition))
    }

    pub fn key_names(&self) -> &[String] {
        if self.key_names.is_empty() { &self.shape.key } else { &self.key_names }
    }

    fn parse(json: &[u8]) -> Result<Self> {
        let FormatHeader { format } = serde_json::from_slice(json)?;
        ensure!(
            format <= Self::FORMAT,
            "it has format {format}, from a newer cdc-run; run that release"
        );
        Ok(serde_json::from_slice(json)?)
    }
}

impl ShapeCatalog {
    /// The one partition that holds all entries, so that they stay in order.
    pub fn partition(cluster: &Cluster) -> Partition {
        (cluster.connection.shapes_topic.clone(), 0)
    }

    /// Reads the entries written since the last call. The shapes topic must exist.
    pub fn update(&mut self, cluster: &Cluster, group: &str) -> Result<()> {
        let partition @ (topic, number) = &Self::partition(cluster);
        let start = cluster
            .start_offsets([partition.clone()])?
            .into_values()
            .fold(self.next_offset, i64::max);
        let end = cluster.end_offsets([partition.clone()])?.into_values().fold(0, i64::max);
        if start < end {
            Fetcher::new(cluster, group)?.read_to_end(
                cluster,
                topic,
                [(*number, start)].into(),
                |message| {
                    let location =
                        || format!("offset {} of the shapes topic {topic}", message.offset());
                    let name =
                        String::from_utf8_lossy(message.key().unwrap_or_default()).into_owned();
                    match message.payload() {
                        Some(json) => self
                            .entries
                            .insert(name, ShapeEntry::parse(json).with_context(location)?),
                        None => self.entries.remove(&name),
                    };
                    self.next_offset = message.offset() + 1;
                    Ok(true)
                },
            )?;
        }
        self.next_offset = self.next_offset.max(end);
        Ok(())
    }
}
