//! Checks that the pipelines which write to one target cannot delete each other's rows. Each sink
//! stores the list of writers on its target's server.

use anyhow::{Result, ensure};
use cdc_core::RESYNC;
use xxhash_rust::xxh3::xxh3_128;

use crate::Policy;

/// The scope of a sink with `exclusive`.
const WHOLE_TARGET: &str = "all";

/// A pipeline that writes to a target.
#[derive(Clone, PartialEq)]
pub struct TargetWriter {
    pub pipeline: String,
    /// Identifies the rows that the pipeline owns: `all`, a hash of its `shard`, or empty if it
    /// owns the rows that it has written.
    pub scope: String,
}

impl TargetWriter {
    pub fn new(pipeline: &str, policy: &Policy) -> Self {
        let scope = match &policy.owned_scope {
            None => String::new(),
            Some(values) if values.is_empty() => WHOLE_TARGET.into(),
            Some(values) => format!("{:032x}", xxh3_128(values.to_json().as_bytes())),
        };
        Self { pipeline: pipeline.into(), scope }
    }

    /// Whether this writer is neither `pipeline` nor one that `pipeline` has `replaced`.
    pub fn is_other_than(&self, pipeline: &str, replaced: &[String]) -> bool {
        self.pipeline != pipeline && !replaced.contains(&self.pipeline)
    }

    /// Fails if the target has this pipeline `listed` with other values of `shard`.
    pub fn check_same_shard<'w>(
        &self,
        listed: impl IntoIterator<Item = &'w Self>,
        target: &str,
    ) -> Result<()> {
        let is_shard = |writer: &Self| !writer.scope.is_empty() && writer.scope != WHOLE_TARGET;
        let has_changed =
            |old: &Self| old.pipeline == self.pipeline && is_shard(old) && old.scope != self.scope;
        ensure!(
            !is_shard(self) || !listed.into_iter().any(has_changed),
            "the sink's `shard` has changed, and the rows that it wrote to {target} have the old values. \
             Change it back; or delete those rows, and {RESYNC}"
        );
        Ok(())
    }

    /// Fails if this pipeline and one of the `others` would own the same rows.
    pub fn check_no_overlap(&self, others: &[Self], target: &str) -> Result<()> {
        for Self { pipeline, scope } in others {
            let remedy = format!(
                "If {pipeline} is no longer used, run `cdc-run resync --take-over={pipeline}` on this \
                 pipeline's file"
            );
            ensure!(
                self.scope != WHOLE_TARGET && scope != WHOLE_TARGET,
                "the pipeline {pipeline} writes to {target} too, and under `exclusive` one would \
                 remove the other's rows. Take that key out. {remedy}"
            );
            ensure!(
                self.scope.is_empty() || self.scope != *scope,
                "the pipeline {pipeline} writes to {target} with the same `shard`, so one would remove \
                 the other's rows. Give each its own value. {remedy}"
            );
        }
        Ok(())
    }
}
