//! Keeps the source's topics and their shapes up to date while it runs.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use cdc_core::RunContext;
use cdc_core::event::Partition;
use cdc_core::observer::SOURCE;
use cdc_core::retry::{FIRST_DELAY, Retry};
use cdc_kafka_client::{Cluster, Unavailable};
use cdc_source_kit::TablesChanged;
use tracing::info;

use crate::discovery::{DiscoveredTopics, SourceTopic};
use crate::selector::TopicSelector;
use crate::settings::StartMode;

pub struct TopicTracker {
    pub cluster: Arc<Cluster>,
    pub selector: TopicSelector,
    pub discovered: DiscoveredTopics,
    pub start: StartMode,
    pub ignores_truncates: bool,
    pub ignores_expired: bool,
    pub ignores_new_partitions: bool,
}

/// Retries for as long as the cluster is [`Unavailable`], if `waits_for_cluster` is set.
pub fn retry_unavailable<T>(
    run: &RunContext,
    waits_for_cluster: bool,
    attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    // Each try has already waited for `timeout`.
    let retry = Retry::new(run, SOURCE).with_delays(FIRST_DELAY, FIRST_DELAY);
    retry.run(|error| waits_for_cluster && error.is::<Unavailable>(), attempt)
}

impl TopicTracker {
    pub fn get(&mut self, name: &str) -> Result<&mut SourceTopic> {
        self.discovered.topics.get_mut(name).with_context(|| format!("the topic {name} is unknown"))
    }

    pub fn partitions(&self) -> impl Iterator<Item = Partition> {
        let topics = self.discovered.topics.iter();
        topics.flat_map(|(name, topic)| (0..topic.partitions).map(|number| (name.clone(), number)))
    }

    /// Reads the newer entry that a message of this topic refers to.
    pub fn catch_up(&mut self, name: &str) -> Result<()> {
        let version = |tracker: &mut Self| {
            anyhow::Ok(tracker.get(name)?.table.entry().map(|entry| entry.version))
        };
        let known = version(self)?;
        self.refresh_with(DiscoveredTopics::refresh_shapes)?;
        ensure!(
            version(self)? > known,
            "a message of {name} has a shape that the shapes topic lacks; check `shapes_topic`"
        );
        Ok(())
    }

    /// Calls `refresh`, and ends the run with [`TablesChanged`] if the tables are no longer the
    /// same.
    pub fn refresh_with(
        &mut self,
        refresh: fn(&mut DiscoveredTopics, &Cluster, &TopicSelector) -> Result<bool>,
    ) -> Result<()> {
        let repaired_versions = |discovered: &DiscoveredTopics| -> Vec<_> {
            discovered
                .topics
                .values()
                .map(|topic| topic.table.entry().map(|entry| entry.repaired_version))
                .collect()
        };
        let earlier = repaired_versions(&self.discovered);
        let is_same = refresh(&mut self.discovered, &self.cluster, &self.selector)?;
        self.discovered.check_faults()?;
        if !is_same || repaired_versions(&self.discovered) != earlier {
            info!("the topics have changed, so the run starts anew");
            bail!(TablesChanged);
        }
        Ok(())
    }
}
