//! Kafka's topics as a source that the workers of one consumer group share.
//!
//! ```text
//! member ─ claims ──► reader ─┬─► stream: each message as a change ──┬─► courier ─► outlet
//!   ▲                         └─► restate: each key's last message ──┘      │
//!   └───────────────── offsets, once their batch is checkpointed ───────────┘
//! ```

mod barrier;
mod courier;
mod cursor;
mod group;
mod member;
mod progress;
mod reader;
mod restate;
mod stream;
mod survey;
mod table;
mod topics;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use cdc_core::BEFORE_KAFKA;
use cdc_core::config::{Section, TableSelector};
use cdc_core::event::Position;
use cdc_core::findings::Findings;
use cdc_kafka_client as kafka;
use cdc_kafka_client::{Cluster, Fetcher, Offsets};
use cdc_source_file::ReplicaIdentity;
use cdc_source_kit::{BadInput, Batcher, OpenSource, Source, SourceOptions, WorkerPlan};
use cdc_source_kit::{SourceConnector, SourceSetup};
use jiff::Timestamp;
use plugin_sdk::{Shape, TableName};
use schemars::JsonSchema;
use serde::Deserialize;
use tracing::warn;

use self::courier::{Courier, Past, Place};
use self::group::Group;
use self::member::Subscription;
use self::progress::Progress;
use self::reader::Reader;
use self::survey::{Choice, Survey, Topic};
use self::table::Keyless;
use self::topics::Topics;

const TRUNCATED: &str = "it is a truncate, which has no place among the other partitions' messages. \
    Delete the topic, have Debezium copy the table again, empty its targets, and run `cdc-run resync`; \
    or keep their rows, with on_truncate = \"ignore\" in the source";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Keys {
    /// Names, or patterns such as `shop.*` or `!shop.tmp_*`.
    topics: Vec<String>,
    /// By default the pipeline's name.
    group: Option<String>,
    start: Option<Start>,
    /// Of a truncate that Debezium has written.
    on_truncate: Option<Reaction>,
    /// Of a topic that has lost its first messages.
    on_expired: Option<Reaction>,
    /// Of a topic of Debezium's that has got more partitions.
    on_new_partitions: Option<Reaction>,
    replica_identity: Option<ReplicaIdentity>,
}

/// Where a group begins.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Start {
    Snapshot,
    Earliest,
    Latest,
}

#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Reaction {
    Stop,
    Ignore,
}

struct Kafka {
    topics: Topics,
    /// Whether the patterns can take no other tables.
    is_complete: bool,
    plan: WorkerPlan,
    group: Arc<Group>,
    resumed: Option<Offsets>,
    /// None on the first run of this worker in its group.
    past: Option<Past>,
    folder: Arc<Path>,
}

pub const CONNECTOR: SourceConnector = SourceConnector {
    name: "kafka",
    schema: |schema| schema.with::<Keys>().with::<cdc_kafka_client::Keys>(),
    configure,
    describe_position: describe,
    is_shared: true,
    replays_captures: false,
};

fn configure(
    mut section: Section,
    &SourceSetup { pipeline, .. }: &SourceSetup,
) -> Result<OpenSource> {
    section.expand_variables(|_| true)?;
    let (place, tables) = (section.location().clone(), TableSelector::take_from(&mut section)?);
    let access = kafka::Keys::take_from(&mut section)?;
    let Keys { topics, group, start, on_truncate, on_expired, on_new_partitions, replica_identity } =
        section.read()?;
    let access = access.resolve().map_err(|error| place.locate(error))?;
    let patterns: Vec<String> = topics.iter().map(|own| own.trim().into()).collect();
    ensure!(
        patterns.iter().any(|own| !own.starts_with('!')),
        "{}: `topics` takes no topic",
        place.of("topics")
    );
    let group = group.unwrap_or_else(|| pipeline.into());
    ensure!(
        (1..=200).contains(&group.len()) && !group.contains('\0'),
        "{}: `group` must have 1 to 200 bytes",
        place.of("group")
    );
    let postgres_logs_whole_rows = replica_identity == Some(ReplicaIdentity::Full);
    let mut choice = Choice { group, patterns, tables, postgres_logs_whole_rows, place };
    Ok(Box::new(move |context, findings| {
        let shutdown = context.run.shutdown;
        let cluster =
            Arc::new(Cluster::new(&access, &shutdown).map_err(|error| choice.place.locate(error))?);
        let (survey, is_complete) = survey(&cluster, &mut choice, findings)?;
        let start = start.unwrap_or(Start::Snapshot);
        let [ignores_truncates, ignores_expired, ignores_new_partitions] =
            [on_truncate, on_expired, on_new_partitions].map(|own| own == Some(Reaction::Ignore));
        let topics = Topics {
            cluster,
            choice,
            survey,
            start,
            ignores_truncates,
            ignores_expired,
            ignores_new_partitions,
        };
        let (plan, resumed, past) = Default::default();
        Ok(Box::new(Kafka {
            topics,
            is_complete,
            plan,
            group: Arc::new(Group::new(shutdown)),
            resumed,
            past,
            folder: context.folder,
        }))
    }))
}

/// Also says whether it has every table.
fn survey(
    cluster: &Cluster,
    choice: &mut Choice,
    findings: &mut Findings,
) -> Result<(Survey, bool)> {
    let all = cluster.topics().map_err(BadInput)?;
    findings.passed(format!("Kafka answers at {}", cluster.access.brokers));
    let misses = choice.misses(&all);
    for (miss, is_wild) in &misses {
        ensure!(is_wild, "{miss}");
        findings.warning(miss, "");
    }
    let survey = Survey::take(cluster, choice, all);
    let survey = survey
        .map_err(|error| if error.is::<Keyless>() { error } else { BadInput(error).into() })?;
    for (name, Topic { partitions, table, .. }) in &survey.topics {
        findings.passed(format!(
            "the topic {name} has {} in {partitions} partitions",
            table.shape.name
        ));
    }
    for name in &survey.blank {
        findings
            .warning(format!("the topic {name} has no change yet, and is read once it has"), "");
    }
    for (name, _) in survey.topics.iter().filter(|(_, topic)| topic.table.ahead.is_some()) {
        findings.passed(format!(
            "the schema change in {name} applies once every worker has reached it"
        ));
    }
    findings.note(survey.check_faults());
    let is_complete = misses.is_empty() && survey.blank.is_empty();
    choice.tables.clone().bind(&survey.tables.iter().collect::<Vec<_>>(), is_complete)?;
    Ok((survey, is_complete))
}

pub fn describe(position: &Position) -> Option<String> {
    let Place { offsets, .. } = Place::deserialize(position).ok()?;
    let of_topic = |(topic, all): (String, std::collections::BTreeMap<i32, i64>)| {
        let all: Vec<String> =
            all.iter().map(|(number, offset)| format!("{number}:{offset}")).collect();
        format!("{topic} {}", all.join(" "))
    };
    let topics: Vec<String> = offsets.into_iter().map(of_topic).collect();
    Some(if topics.is_empty() { "no partition".into() } else { topics.join("; ") })
}

impl Source for Kafka {
    fn identity(&self) -> String {
        "Kafka's topics".into()
    }

    fn tables(&self) -> (Vec<Shape>, bool) {
        (
            self.topics.survey.topics.values().map(|own| own.table.shape.clone()).collect(),
            self.is_complete,
        )
    }

    /// The topics are its backlog, and no sink stores its marks.
    fn is_replayable(&self) -> bool {
        true
    }

    fn seek(&mut self, position: &Position) -> Result<Vec<Shape>> {
        let Place { offsets, past } = Place::deserialize(position)?;
        self.past = Some(past).filter(|own| own.group == self.topics.choice.group);
        let offsets = offsets.into_iter().flat_map(|(topic, all)| {
            all.into_iter().map(move |(number, own)| ((topic.clone(), number), own))
        });
        self.resumed = Some(offsets.collect());
        Ok(Vec::new())
    }

    fn check(&mut self, findings: &mut Findings) -> Result<()> {
        let Self { topics, past, .. } = self;
        if topics.start != Start::Latest && past.as_ref().is_none_or(|own| own.claimed.is_empty()) {
            return Ok(());
        }
        let committed = topics.cluster.committed(&topics.choice.group, topics.partitions())?;
        let has_read = |(offset, metadata): &(i64, String)| {
            !Progress::read(*offset, metadata).is_ok_and(|own| own.is_new)
        };
        // A topic or a partition that comes later has nothing from before the group's start.
        if topics.start == Start::Latest && (past.is_some() || committed.values().any(has_read)) {
            topics.start = Start::Earliest;
        }
        let is_forgotten = |name: &&String| {
            topics.survey.topics.contains_key(*name)
                && committed.keys().all(|(own, _)| own != *name)
        };
        for name in past.iter().flat_map(|own| &own.claimed).filter(is_forgotten) {
            let fault = format!(
                "Kafka no longer has the group's offsets for {name}: they have expired, or the topic \
                 was made anew, so deletes may be missing. Empty the table's targets; then {}",
                cursor::RESYNC
            );
            findings.fault(fault, "");
        }
        Ok(())
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn set_worker_plan(&mut self, plan: WorkerPlan) -> Result<()> {
        let topics = self.topics.survey.topics.iter();
        for (name, topic) in topics.filter(|(_, own)| plan.stored.contains(&own.table.shape.name)) {
            match &topic.retention.policy {
                _ if topic.retention.keeps_every_key() => {}
                Some(policy) => bail!(
                    "{}: a join is rebuilt from {name}, which is not compacted, as its cleanup.policy \
                     is {policy}. Set that to compact, before any message has expired. Or else: {BEFORE_KAFKA}",
                    self.topics.choice.place.of("topics")
                ),
                None => warn!(
                    "the broker does not say whether {name} is compacted; the join stops once that has lost a message"
                ),
            }
        }
        for (name, topic) in &self.topics.survey.topics {
            if let Some((sink, _)) =
                plan.guarded.get(&topic.table.shape.name).zip(topic.table.entry())
            {
                bail!(
                    "{sink}: `on_truncate` cannot keep any rows, as {name} has a truncate as a delete \
                     for each row. Take it out; or to keep every row, set on_delete = \"ignore\" too"
                );
            }
        }
        // Before its claim marks the partitions, which every worker would then have to send again.
        if plan.resends_all && !self.topics.ignores_expired {
            for (partition, low) in self.topics.cluster.starts(self.topics.partitions())? {
                let first = self.topics.get(&partition.0)?.table.first_offset(partition.1);
                ensure!(low <= first, cursor::cannot_resync(&partition, low));
            }
        }
        self.plan = plan;
        Ok(())
    }

    fn unread_tables(&self) -> Result<BTreeSet<TableName>> {
        let Topics { cluster, choice, survey, .. } = &self.topics;
        let committed = cluster.committed(&choice.group, self.topics.partitions())?;
        let read: BTreeSet<&String> = committed.keys().map(|(name, _)| name).collect();
        let unread = survey.topics.iter().filter(|(name, _)| !read.contains(name));
        Ok(unread.map(|(_, topic)| topic.table.shape.name.clone()).collect())
    }

    fn shutdown_hook(&mut self) -> Box<dyn FnOnce()> {
        let (group, patience) = (self.group.clone(), self.topics.cluster.access.timeout);
        Box::new(move || group.leave(patience))
    }

    fn run(self: Box<Self>, batcher: &mut Batcher, source_options: &SourceOptions) -> Result<()> {
        let Self { mut topics, plan, group, resumed, past, folder, .. } = *self;
        if !plan.joins_group {
            topics.survey.skip_barriers()?;
        }
        // At a barrier it waits for the other workers, and then starts anew.
        let ends_by_itself = source_options.once && !topics.survey.has_barrier_ahead();
        let barriers =
            topics.survey.topics.iter().filter_map(|(name, topic)| {
                Some((name.clone(), topic.table.entry()?.last_barrier()))
            });
        let past = past.unwrap_or_else(|| Past {
            group: topics.choice.group.clone(),
            claimed: Default::default(),
        });
        let (cluster, time) = (topics.cluster.clone(), (Timestamp::now(), Instant::now()));
        let whole = topics
            .survey
            .topics
            .iter()
            .filter(|(_, own)| plan.whole.contains(&own.table.shape.name));
        let subscription = Subscription {
            group: topics.choice.group.clone(),
            topics: topics.survey.topics.keys().cloned().collect(),
            whole: whole.map(|(name, own)| (name.clone(), own.partitions)).collect(),
            barriers: barriers.collect(),
            resends_all: plan.resends_all,
            checkpointed: source_options.checkpointed.clone(),
        };
        let mut reader = Reader {
            fetcher: Fetcher::new(&cluster, &topics.choice.group)?,
            ends: ends_by_itself
                .then(|| topics.cluster.ends(topics.partitions()))
                .transpose()?
                .map(|own| (own, time)),
            courier: Courier::new(batcher, past),
            is_patient: !source_options.once,
            retracts: plan.joins_group || resumed.is_some(),
            ticks: 0,
            topics,
            plan,
            folder,
        };
        let outcome = match reader.plan.joins_group {
            _ if subscription.topics.is_empty() => reader.await_topics(),
            true => {
                let terms = member::join(&group, &cluster, subscription)?;
                let outcome = reader.run_in_group(&group, &terms);
                group.join_if_leaving();
                outcome
            }
            false => reader.run_alone(resumed),
        };
        // What came before a bad message is sound, and is delivered.
        if reader.courier.has_news() {
            reader.courier.end_batch(None)?;
        }
        outcome
    }
}
