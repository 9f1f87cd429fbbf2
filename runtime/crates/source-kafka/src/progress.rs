//! Encodes a partition's progress, which the group stores as a committed offset with metadata.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

/// A committed offset, and its metadata as JSON. A later release may only add fields.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PartitionProgress {
    #[serde(skip)]
    pub offset: i64,
    format: u32,
    /// The epoch of the latest claim.
    pub epoch: u32,
    /// The partition has been claimed but not read, so the offset means nothing.
    pub is_new: bool,
    /// A resync has begun, so the partition's owner must send every row again.
    #[serde(rename = "is_owed")]
    pub needs_resend: bool,
    /// How many partitions the topic had.
    pub partitions: Option<i32>,
    /// In Unix milliseconds. Every earlier message about a row that a target has was read.
    #[serde(rename = "caught_up")]
    pub caught_up_at: Option<i64>,
    /// The digests of the targets that have the partition's rows. None if another tool set the
    /// offset.
    pub targets: Option<Vec<String>>,
    /// The `repaired_version` of the topic's entry when the partition was last read.
    #[serde(rename = "mended")]
    pub repaired_version: i64,
    /// The previous message was a delete, which a tombstone may follow.
    pub is_after_delete: bool,
    /// The version of the topic's last barrier that its owner has passed.
    #[serde(skip_serializing_if = "is_zero")]
    pub barrier: i64,
}

fn is_zero(version: &i64) -> bool {
    *version == 0
}

impl PartitionProgress {
    pub fn new() -> Self {
        Self { is_new: true, ..Self::default() }
    }

    pub fn at(offset: i64) -> Self {
        Self { offset, ..Self::default() }
    }

    /// Whether a worker committed it, rather than another tool or nobody.
    pub fn is_claimed(&self) -> bool {
        self.epoch > 0
    }

    pub fn parse(offset: i64, metadata: &str) -> Result<Self> {
        let is_ours = metadata.starts_with(r#"{"format":"#);
        let read = is_ours.then(|| serde_json::from_str::<Self>(metadata)).transpose();
        let progress =
            read.context("the group's offsets have damaged metadata")?.unwrap_or_default();
        ensure!(
            progress.format <= FORMAT,
            "the group's offsets have format {}, from a newer cdc-run; run that release",
            progress.format
        );
        Ok(Self { offset, ..progress })
    }

    pub fn metadata(&self, epoch: u32) -> Result<String> {
        Ok(serde_json::to_string(&Self { format: FORMAT, epoch, ..self.clone() })?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_format_is_read_and_a_newer_one_is_refused() {
        let stored = r#"{"format":1,"epoch":7,"is_new":false,"is_owed":false,"partitions":4,"caught_up":9,"targets":["00ff00ff00"],"mended":3,"is_after_delete":true}"#;
        let progress = PartitionProgress::parse(5, stored).unwrap();
        assert_eq!((progress.offset, progress.metadata(7).unwrap().as_str()), (5, stored));
        let newer = PartitionProgress::parse(5, r#"{"format":2}"#).err().unwrap();
        assert!(newer.to_string().contains("from a newer cdc-run"));
        assert!(PartitionProgress::parse(5, "set by hand").unwrap() == PartitionProgress::at(5));
    }
}
