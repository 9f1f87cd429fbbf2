//! Encodes a partition's progress, which the group stores as a committed offset with metadata.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
/// Takes the place of a digest where the rows come from more than one version of the transforms.
const MIXED: &str = "mixed";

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
    /// The digest of the transforms that gave the targets' rows. None if an earlier release or
    /// another tool set the offset.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transforms: Option<String>,
    /// The offset at which the group began. A backfill leaves out the messages before it.
    #[serde(skip_serializing_if = "is_zero")]
    pub began_at: i64,
}

fn is_zero(number: &i64) -> bool {
    *number == 0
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

    /// Records that rows are about to be written with these transforms. It is committed before any
    /// is, so that a return to the earlier transforms also leads to a backfill.
    pub fn claim_for(&mut self, transforms: &str) {
        let digest = if self.has_other_transforms(transforms) { MIXED } else { transforms };
        self.transforms = Some(digest.into());
    }

    /// Whether these targets lack some of the rows that these transforms give.
    pub fn needs_backfill(&self, transforms: &str, targets: &[String]) -> bool {
        self.lacks_target(targets) || (!targets.is_empty() && self.has_other_transforms(transforms))
    }

    pub fn lacks_target(&self, targets: &[String]) -> bool {
        let lacks = |filled: &Vec<String>| targets.iter().any(|target| !filled.contains(target));
        self.targets.as_ref().is_some_and(lacks)
    }

    fn has_other_transforms(&self, transforms: &str) -> bool {
        self.transforms.as_ref().is_some_and(|stored| stored != transforms)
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

    #[test]
    fn metadata_with_no_digest_takes_that_of_its_first_claim() {
        let stored = r#"{"format":1,"epoch":7,"targets":["t"]}"#;
        let (mut progress, targets) = (PartitionProgress::parse(5, stored).unwrap(), ["t".into()]);
        assert!(!progress.needs_backfill("a", &targets));
        progress.claim_for("a");
        assert!(!progress.needs_backfill("a", &targets));
        assert!(progress.needs_backfill("b", &targets));
    }
}
