//! What a group has stored for a partition, and how a worker may go on from there.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

/// The committed offset, and its metadata as JSON. A later release may add fields, and nothing else.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    #[serde(skip)]
    pub offset: i64,
    format: u32,
    /// Of the latest claim.
    pub epoch: u32,
    /// It is only claimed, and the offset means nothing.
    pub is_new: bool,
    /// A resync has begun, so its owner must send every row again.
    pub is_owed: bool,
    /// How many the topic had.
    pub partitions: Option<i32>,
    /// In Unix milliseconds. No message before that is yet to be read, of a row that a target has.
    pub caught_up: Option<i64>,
    /// The digests of the targets that have its rows. None after an offset was set by another tool.
    pub targets: Option<Vec<String>>,
    /// As the topic's entry had it.
    pub mended: i64,
    /// The message before was a delete, which a tombstone may follow.
    pub is_after_delete: bool,
    /// The version of the topic's last barrier that its owner has passed.
    #[serde(skip_serializing_if = "is_zero")]
    pub barrier: i64,
}

fn is_zero(version: &i64) -> bool {
    *version == 0
}

impl Progress {
    pub fn new() -> Self {
        Self { is_new: true, ..Self::default() }
    }

    pub fn at(offset: i64) -> Self {
        Self { offset, ..Self::default() }
    }

    /// Whether a worker has stored it, and not another tool or nobody.
    pub fn is_claimed(&self) -> bool {
        self.epoch > 0
    }

    pub fn read(offset: i64, metadata: &str) -> Result<Self> {
        let is_own = metadata.starts_with(r#"{"format":"#);
        let read = is_own.then(|| serde_json::from_str::<Self>(metadata)).transpose();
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
        let progress = Progress::read(5, stored).unwrap();
        assert_eq!((progress.offset, progress.metadata(7).unwrap().as_str()), (5, stored));
        let newer = Progress::read(5, r#"{"format":2}"#).err().unwrap();
        assert!(newer.to_string().contains("from a newer cdc-run"));
        assert!(Progress::read(5, "set by hand").unwrap() == Progress::at(5));
    }
}
