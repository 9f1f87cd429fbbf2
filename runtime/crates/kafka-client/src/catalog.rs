//! The shapes topic. Under each topic's name it has what a worker must know to read that.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use cdc_core::event::Partition;
use plugin_sdk::Shape;
use rdkafka::Message;
use serde::{Deserialize, Serialize};

use crate::{Barrier, Cluster, Fetcher};

/// Stored as JSON. A later release may add fields that have a default, and nothing else.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub format: u32,
    /// Each message names the one that it was written under. It only grows.
    pub version: i64,
    pub pipeline: String,
    pub lineage: String,
    /// Keys are spread over the first so many.
    pub partitions: i32,
    /// Where keys and values have the schema wrapper, that of the keys.
    pub key_schema: Option<String>,
    pub shape: Shape,
    /// The version that brought each column, also those that have been dropped since.
    pub since: BTreeMap<String, i64>,
    /// Why the topic's last messages are no longer the table's rows, until a resync.
    pub fault: Option<String>,
    /// The version at which a resync last cured a fault.
    pub mended: i64,
    /// What keys call their columns, where one has been renamed since. A key's bytes must not change.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub key_names: Vec<String>,
    /// The oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub barriers: Vec<Barrier>,
    /// The partitions that are known to have had a message.
    #[serde(default)]
    pub filled: BTreeSet<i32>,
    /// By partition, its end when the last truncate had deleted every row.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub emptied_at: Vec<i64>,
}

#[derive(Default)]
pub struct Catalog {
    /// By topic.
    pub entries: BTreeMap<String, Entry>,
    /// The offset up to which they were read.
    pub next: i64,
}

#[derive(Deserialize)]
struct Format {
    format: u32,
}

impl Entry {
    const FORMAT: u32 = 2;

    /// A reader of the first format would pass over a barrier, and write wrong rows.
    pub fn oldest_format(&self) -> u32 {
        if self.barriers.is_empty() && self.key_names.is_empty() { 1 } else { Self::FORMAT }
    }

    /// No present row has a message in the partition before this offset. A worker may yet need the
    /// deletes there, so it begins at [`Self::first_offset`].
    pub fn first_row_offset(&self, partition: i32) -> i64 {
        let emptied_at =
            usize::try_from(partition).ok().and_then(|index| self.emptied_at.get(index));
        emptied_at.copied().unwrap_or(0).max(self.first_offset(partition))
    }

    pub fn key_names(&self) -> &[String] {
        if self.key_names.is_empty() { &self.shape.key } else { &self.key_names }
    }

    fn parse(json: &[u8]) -> Result<Self> {
        let Format { format } = serde_json::from_slice(json)?;
        ensure!(
            format <= Self::FORMAT,
            "it has format {format}, from a newer cdc-run; run that release"
        );
        Ok(serde_json::from_slice(json)?)
    }
}

impl Catalog {
    /// All entries are in this one, in their order.
    pub fn partition(cluster: &Cluster) -> Partition {
        (cluster.access.shapes_topic.clone(), 0)
    }

    /// Reads the entries that have come since. The shapes topic must exist.
    pub fn update(&mut self, cluster: &Cluster, group: &str) -> Result<()> {
        let partition @ (topic, number) = &Self::partition(cluster);
        let start = cluster.starts([partition.clone()])?.into_values().fold(self.next, i64::max);
        let end = cluster.ends([partition.clone()])?.into_values().fold(0, i64::max);
        if start < end {
            Fetcher::new(cluster, group)?.read(
                cluster,
                topic,
                [(*number, start)].into(),
                |message| {
                    let place =
                        || format!("offset {} of the shapes topic {topic}", message.offset());
                    let name =
                        String::from_utf8_lossy(message.key().unwrap_or_default()).into_owned();
                    match message.payload() {
                        Some(json) => {
                            self.entries.insert(name, Entry::parse(json).with_context(place)?)
                        }
                        None => self.entries.remove(&name),
                    };
                    self.next = message.offset() + 1;
                    Ok(true)
                },
            )?;
        }
        self.next = self.next.max(end);
        Ok(())
    }
}
