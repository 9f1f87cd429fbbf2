//! Makes each table's topic, and its entry in the shapes topic, ready for rows of a shape.

use anyhow::{Context, Result, ensure};
use cdc_core::RESYNC;
use cdc_kafka_client::Entry;
use plugin_sdk::{Shape, TableName};

use crate::session::Session;
use crate::{Kafka, READER, ends_of, evolve, name_of, schema};

impl Kafka {
    pub(super) fn take_shapes(&self, session: &mut Session, shapes: &[Shape]) -> Result<()> {
        if shapes.is_empty() {
            return Ok(());
        }
        // What an earlier try has sent must count in the topics' ends.
        session.flush(&self.cluster)?;
        let mut topics = self.cluster.topics()?;
        session.catalog.update(&self.cluster, READER)?;
        let names: Vec<String> =
            shapes.iter().map(|shape| name_of(&self.template, &shape.name)).collect();
        for (name, shape) in names.iter().zip(shapes) {
            if topics.contains_key(name) {
                continue;
            }
            let is_known = session.topics.get(&shape.name.schema, &shape.name.table).is_some();
            ensure!(
                !is_known && !session.history.record.targets.contains(name),
                "topic {name}: it is gone, and with it the rows written so far; {RESYNC}"
            );
            topics.insert(name.clone(), self.cluster.create(name, self.partitions)?);
            // An entry that a deleted topic has left is no one's.
            if let Some(left) = session.catalog.entries.get_mut(name) {
                (left.pipeline, left.lineage) = (session.history.pipeline.clone(), String::new());
            }
        }
        let retentions =
            self.cluster.retentions(&names.iter().map(String::as_str).collect::<Vec<_>>())?;
        let limit = self.cluster.access.property("message.max.bytes");
        let limit = limit.and_then(|bytes| bytes.parse().ok()).unwrap_or(usize::MAX);
        for ((name, shape), retention) in names.into_iter().zip(shapes).zip(retentions) {
            let left = self.topic_left_by(shape);
            if let Some((old, entry)) =
                left.and_then(|old| session.catalog.entries.remove_entry(&old))
            {
                let fault = Some(format!(
                    "its table now goes to {name} (so take this one out of the workers' `topics`)"
                ));
                let entry = Entry { fault, version: evolve::version_after(Some(&entry)), ..entry };
                session.publish(&self.cluster, &old, entry)?;
            }
            let entry = self.prepare(session, (&name, topics[&name]), shape);
            let entry = entry.and_then(|entry| self.check_retention(&retention).map(|()| entry));
            let entry = entry.with_context(|| format!("topic {name}"))?;
            session.open_topic(&self.cluster, name, entry, retention.message_bytes.min(limit))?;
        }
        Ok(())
    }

    /// The entry under which the shape's rows can be written.
    fn prepare(
        &self,
        session: &Session,
        (name, partitions): (&str, i32),
        shape: &Shape,
    ) -> Result<Entry> {
        let (history, earlier) = (&session.history, session.catalog.entries.get(name));
        let ends = ends_of(&self.cluster, name, partitions)?;
        let key_schema = self.has_schemas.then(|| schema::of_key(name, shape, &shape.key));
        let mut entry =
            evolve::first(shape, history, (evolve::version_after(earlier), partitions), key_schema);
        entry.filled =
            (0..).zip(&ends).filter(|(_, end)| **end > 0).map(|(number, _)| number).collect();
        let is_made_anew = earlier.is_some_and(|earlier| evolve::is_made_anew(earlier, &ends));
        if !entry.filled.is_empty() {
            let earlier = evolve::require_entry(earlier)?;
            evolve::check_owner(earlier, history)?;
            evolve::follow(earlier, (name, shape), &ends, &mut entry)?;
        } else if let Some(earlier) = earlier {
            // Its pipeline may be running, with a table that has no rows yet.
            if history.takes_over_at.is_none() {
                evolve::check_pipeline(earlier, history)?;
            }
            entry.fault = earlier.fault.clone().filter(|_| earlier.lineage == history.lineage);
        }
        if is_made_anew {
            (entry.barriers, entry.emptied_at) = Default::default();
            if earlier.is_some_and(|earlier| earlier.lineage == history.lineage) {
                entry.fault = Some(evolve::MADE_ANEW.into());
            }
        }
        if let Some(old) = self.topic_left_by(shape) {
            entry.fault = Some(format!("its table's older rows are in the topic {old}"));
        }
        Ok(entry)
    }

    /// The topic that a renamed table had, if that is another.
    fn topic_left_by(&self, Shape { name, renamed_from, .. }: &Shape) -> Option<String> {
        let old = name_of(&self.template, &TableName::new(&name.schema, renamed_from.as_ref()?));
        (old != name_of(&self.template, name)).then_some(old)
    }
}
