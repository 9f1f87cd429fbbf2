//! The source's topics, kept up to date while it runs.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use cdc_core::RunContext;
use cdc_core::event::Partition;
use cdc_core::observer::SOURCE;
use cdc_core::retry::Retry;
use cdc_kafka_client::{Away, Cluster};
use cdc_source_kit::TablesChanged;
use tracing::info;

use crate::Start;
use crate::survey::{Choice, Survey, Topic};

pub struct Topics {
    pub cluster: Arc<Cluster>,
    pub choice: Choice,
    pub survey: Survey,
    pub start: Start,
    pub ignores_truncates: bool,
    pub ignores_expired: bool,
    pub ignores_new_partitions: bool,
}

/// Tries for as long as the cluster is [`Away`], if it `is_patient`.
pub fn persist<T>(
    run: &RunContext,
    is_patient: bool,
    attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    Retry::new(run, SOURCE).run(|error| is_patient && error.is::<Away>(), attempt)
}

impl Topics {
    pub fn get(&mut self, name: &str) -> Result<&mut Topic> {
        self.survey.topics.get_mut(name).with_context(|| format!("the topic {name} is unknown"))
    }

    pub fn partitions(&self) -> impl Iterator<Item = Partition> {
        let topics = self.survey.topics.iter();
        topics.flat_map(|(name, own)| (0..own.partitions).map(|number| (name.clone(), number)))
    }

    /// Reads the entry that a message of this topic names.
    pub fn catch_up(&mut self, name: &str) -> Result<()> {
        let version =
            |own: &mut Self| anyhow::Ok(own.get(name)?.table.entry().map(|own| own.version));
        let known = version(self)?;
        self.follow(Survey::update)?;
        ensure!(
            version(self)? > known,
            "a message of {name} has a shape that the shapes topic lacks; check `shapes_topic`"
        );
        Ok(())
    }

    /// Ends the run unless `update` says that the tables are still the same.
    pub fn follow(
        &mut self,
        update: fn(&mut Survey, &Cluster, &Choice) -> Result<bool>,
    ) -> Result<()> {
        let mends = |survey: &Survey| -> Vec<_> {
            survey.topics.values().map(|own| own.table.entry().map(|own| own.mended)).collect()
        };
        let earlier = mends(&self.survey);
        let is_same = update(&mut self.survey, &self.cluster, &self.choice)?;
        self.survey.check_faults()?;
        if !is_same || mends(&self.survey) != earlier {
            info!("the topics have changed, so the run starts anew");
            bail!(TablesChanged);
        }
        Ok(())
    }
}
