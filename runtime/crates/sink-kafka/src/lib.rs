//! A sink for Kafka: a compacted topic for each table, with Debezium's messages.
//!
//! A replay sends a run of each row's changes again, in order, so its last message is right.
//! The calls here block, as each sink has a thread to itself.

mod evolve;
mod prepare;
mod producer;
mod rows;
mod schema;
mod session;
mod topic;
mod view;

use std::collections::BTreeMap;

use anyhow::{Context, Error, Result, bail, ensure};
use async_trait::async_trait;
use cdc_core::RESYNC;
use cdc_core::RunContext;
use cdc_core::event::Watermark;
use cdc_kafka_client::{Access, Away, Catalog, Cluster, Retention};
use cdc_sink_kit::{BuiltSink, Delivery, Sink, SinkHistory, Target, TargetReader, TransientError};
use cdc_sink_kit::{SinkConfig, SinkConnector};
use plugin_sdk::{Head, Op, Shape, TableMap, TableName};
use schemars::JsonSchema;
use serde::Deserialize;

use self::producer::Producer;
use self::session::Session;
use self::view::TopicView;

/// It divides evenly among 2, 3, 4 and 6 workers.
const PARTITIONS: i32 = 12;
const MOST_PARTITIONS: i32 = 10_000;
/// The group that its reads name, and do not join.
const READER: &str = "cdc-run";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Keys {
    /// It may hold `{schema}` and `{table}`; by default `{schema}.{table}`.
    topic: Option<String>,
    /// Of a topic that the sink creates.
    partitions: Option<i32>,
    /// Puts Kafka Connect's schema wrapper round keys and values.
    #[serde(default)]
    schemas: bool,
    /// Takes a topic whose `cleanup.policy` lets the last message of a row expire.
    #[serde(default)]
    allow_expiry: bool,
}

struct Kafka {
    run: RunContext,
    cluster: Cluster,
    template: String,
    partitions: i32,
    has_schemas: bool,
    allows_expiry: bool,
    session: Option<Session>,
}

pub const CONNECTOR: SinkConnector = SinkConnector {
    name: "kafka",
    schema: |schema| schema.with::<Keys>().with::<cdc_kafka_client::Keys>(),
    configure: |mut section| {
        let (access, keys) = (cdc_kafka_client::Keys::take_from(&mut section)?, section.read()?);
        let mut config = SinkConfig::new(|run| build(keys, access.resolve()?, run));
        config.is_changelog = true;
        Ok(config)
    },
};

fn build(
    Keys { topic, partitions, schemas, allow_expiry }: Keys,
    access: Access,
    run: &RunContext,
) -> Result<BuiltSink> {
    let template = topic.unwrap_or_else(|| "{schema}.{table}".into());
    TableName::check_template(&template).context("`topic`")?;
    Access::check_topic(&TableName::new("s", "t").fill(&template)).context("`topic`")?;
    let partitions = partitions.unwrap_or(PARTITIONS);
    ensure!(
        (1..=MOST_PARTITIONS).contains(&partitions),
        "`partitions` must be from 1 to {MOST_PARTITIONS}"
    );
    let (naming, cluster) = (template.clone(), Cluster::new(&access, &run.shutdown)?);
    let target_of = move |shape: &Shape| {
        ensure!(
            !shape.key.is_empty(),
            "{} has no key, so a message that comes twice would count twice; give it one with the \
             extract-id plugin",
            shape.name
        );
        let name = name_of(&naming, &shape.name);
        Access::check_topic(&name)?;
        ensure!(
            name != access.shapes_topic,
            "{} would land in {name}, which holds the shapes",
            shape.name
        );
        Ok(Target { server: access.brokers.clone(), name })
    };
    let sink = Kafka {
        run: run.clone(),
        cluster,
        template,
        partitions,
        has_schemas: schemas,
        allows_expiry: allow_expiry,
        session: None,
    };
    Ok((Box::new(sink), Some(Box::new(target_of))))
}

/// As in Debezium, a character that no topic can have becomes an underscore.
fn name_of(template: &str, table: &TableName) -> String {
    table.fill(template).trim_start_matches('.').replace(|own| !Access::fits_topic(own), "_")
}

/// By partition.
fn ends_of(cluster: &Cluster, topic: &str, partitions: i32) -> Result<Vec<i64>> {
    let ends = cluster.ends((0..partitions).map(|number| (topic.to_owned(), number)))?;
    Ok(ends.into_values().collect())
}

fn judge(error: Error) -> Error {
    if error.is::<Away>() { TransientError(format!("{error:#}")).into() } else { error }
}

#[async_trait(?Send)]
impl Sink for Kafka {
    async fn check(&mut self, history: Option<&SinkHistory>, shapes: &[Shape]) -> Result<()> {
        let (topics, catalog) = self.look()?;
        let names = shapes.iter().map(|shape| name_of(&self.template, &shape.name));
        let names: Vec<String> = names.filter(|name| topics.contains_key(name)).collect();
        let retentions =
            self.cluster.retentions(&names.iter().map(String::as_str).collect::<Vec<_>>())?;
        for (name, retention) in names.iter().zip(retentions) {
            let check = || {
                if let Some((entry, history)) = catalog.entries.get(name).zip(history) {
                    evolve::check_pipeline(entry, history)?;
                    evolve::check_fault(entry)?;
                }
                self.check_retention(&retention)
            };
            check().with_context(|| format!("topic {name}"))?;
        }
        let Some(history) = history else { return Ok(()) };
        for name in &history.record.targets {
            ensure!(topics.contains_key(name), "the topic {name} is gone; {RESYNC}");
            evolve::require_entry(catalog.entries.get(name))
                .and_then(|own| evolve::check_owner(own, history))
                .with_context(|| format!("topic {name}"))?;
        }
        Ok(())
    }

    async fn open(&mut self, history: SinkHistory) -> Result<Option<Watermark>> {
        let (cluster, shapes) = (&self.cluster, &*self.cluster.access.shapes_topic);
        let open = || {
            let (topics, catalog) = self.look()?;
            if !topics.contains_key(shapes) {
                cluster.create(shapes, 1)?;
            }
            let is_lasting = cluster
                .retentions(&[shapes])?
                .iter()
                .all(|own| own.policy.is_none() || own.keeps_every_key());
            ensure!(
                is_lasting,
                "the topic {shapes} would lose the shapes in time; set its cleanup.policy to compact"
            );
            Ok(catalog)
        };
        let (catalog, producer) =
            (open().map_err(judge)?, Producer::new(cluster, &history.sink, &self.run)?);
        self.session = Some(Session { history, producer, catalog, topics: TableMap::default() });
        Ok(None)
    }

    async fn write(&mut self, delivery: &Delivery) -> Result<u64> {
        let mut session = self.session.take().context("the sink was not opened")?;
        let outcome = self.write_in(&mut session, delivery);
        self.session = Some(session);
        outcome.map_err(judge)
    }

    async fn view(&self, shape: &Shape) -> Result<Option<Box<dyn TargetReader>>> {
        let (topic, (topics, mut catalog)) =
            (name_of(&self.template, &shape.name), self.look().map_err(judge)?);
        let Some(partitions) = topics.get(&topic) else { return Ok(None) };
        let entry = catalog.entries.remove(&topic);
        let ends = ends_of(&self.cluster, &topic, *partitions).map_err(judge)?;
        if ends.iter().all(|end| *end == 0) {
            return Ok(None);
        }
        let context = || format!("topic {topic}");
        let entry = evolve::require_entry(entry).with_context(context)?;
        match evolve::check_key(&entry, (&topic, shape), self.has_schemas) {
            Err(_) if evolve::is_emptied(&entry, &ends) => return Ok(None),
            checked => checked.with_context(context)?,
        }
        let cluster = Cluster::new(&self.cluster.access, &self.run.shutdown)?;
        Ok(Some(Box::new(TopicView { cluster, topic, entry, shape: shape.clone() })))
    }

    async fn repaired(&mut self, table: &TableName) -> Result<()> {
        let session = self.session.as_mut().context("the sink was not opened")?;
        session.amend(&self.cluster, table, |entry| {
            if entry.fault.take().is_some() {
                entry.mended = evolve::version_after(Some(entry));
            }
        })
    }
}

impl Kafka {
    fn look(&self) -> Result<(BTreeMap<String, i32>, Catalog)> {
        let (topics, mut catalog) = (self.cluster.topics()?, Catalog::default());
        if topics.contains_key(&self.cluster.access.shapes_topic) {
            catalog.update(&self.cluster, READER)?;
        }
        Ok((topics, catalog))
    }

    fn check_retention(&self, retention: &Retention) -> Result<()> {
        match &retention.policy {
            Some(policy) if !retention.keeps_every_key() && !self.allows_expiry => bail!(
                "its cleanup.policy is {policy}, so it would lose in time each row that does not \
                 change. Set that to compact; or if its readers need only recent changes, set \
                 allow_expiry = true"
            ),
            _ => Ok(()),
        }
    }

    fn write_in(&self, session: &mut Session, delivery: &Delivery) -> Result<u64> {
        self.take_shapes(session, &delivery.shapes()?)?;
        let mut changes = 0;
        for extra_rows in delivery.extra_rows() {
            let (name, images) = extra_rows?;
            images.iter().try_for_each(|image| session.delete(name, &image.row, ""))?;
        }
        for portion in delivery.portions() {
            for line in portion?.changes()? {
                match Head::parse(line)? {
                    Head { op: Op::Truncate, schema, table, .. } => {
                        session.truncate(&self.cluster, &TableName::new(&schema, &table), line)?
                    }
                    _ => session.send(line)?,
                }
                changes += 1;
            }
        }
        session.flush(&self.cluster)?;
        Ok(changes)
    }
}
