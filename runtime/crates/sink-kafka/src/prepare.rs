//! Creates or checks each table's topic, and publishes its entry, before rows of a shape are
//! written.

use anyhow::{Context, Result, ensure};
use cdc_core::RESYNC;
use cdc_kafka_client::ShapeEntry;
use plugin_sdk::{Shape, TableName};

use crate::session::SinkSession;
use crate::{KafkaSink, READER_GROUP, connect_schema, evolution, topic_end_offsets, topic_name};

impl KafkaSink {
    pub(super) fn prepare_topics(&self, session: &mut SinkSession, shapes: &[Shape]) -> Result<()> {
        if shapes.is_empty() {
            return Ok(());
        }
        // The topics' end offsets must include what an earlier attempt sent.
        session.flush(&self.cluster)?;
        let mut topics = self.cluster.topics()?;
        session.catalog.update(&self.cluster, READER_GROUP)?;
        let names: Vec<String> =
            shapes.iter().map(|shape| topic_name(&self.template, &shape.name)).collect();
        for (name, shape) in names.iter().zip(shapes) {
            if topics.contains_key(name) {
                continue;
            }
            let is_known = session.topics.get(&shape.name.schema, &shape.name.table).is_some();
            ensure!(
                !is_known
                    && (!session.start_state.record.targets.contains(name)
                        || session.start_state.is_unrepaired(&shape.name)),
                "topic {name}: it is gone, and with it the rows written so far; {RESYNC}"
            );
            topics.insert(name.clone(), self.cluster.create_topic(name, self.partitions)?);
            // The entry of a deleted topic has no owner.
            if let Some(orphan) = session.catalog.entries.get_mut(name) {
                (orphan.pipeline, orphan.lineage) =
                    (session.start_state.pipeline.clone(), String::new());
            }
        }
        let topic_configs =
            self.cluster.topic_configs(&names.iter().map(String::as_str).collect::<Vec<_>>())?;
        let limit = self.cluster.connection.property("message.max.bytes");
        let limit = limit.and_then(|bytes| bytes.parse().ok()).unwrap_or(usize::MAX);
        for ((name, shape), config) in names.into_iter().zip(shapes).zip(topic_configs) {
            let previous = self.previous_topic(shape);
            if let Some((old, entry)) =
                previous.and_then(|old| session.catalog.entries.remove_entry(&old))
            {
                let fault = Some(format!(
                    "its table now goes to {name} (so take this one out of the workers' `topics`)"
                ));
                let entry =
                    ShapeEntry { fault, version: evolution::next_version(Some(&entry)), ..entry };
                session.publish(&self.cluster, &old, entry)?;
            }
            let entry = self.next_entry(session, (&name, topics[&name]), shape);
            let entry = entry.and_then(|entry| self.check_retention(&config).map(|()| entry));
            let entry = entry.with_context(|| format!("topic {name}"))?;
            session.open_topic(&self.cluster, name, entry, config.max_message_bytes.min(limit))?;
        }
        Ok(())
    }

    /// Builds the entry under which the shape's rows can be written.
    fn next_entry(
        &self,
        session: &SinkSession,
        (name, partitions): (&str, i32),
        shape: &Shape,
    ) -> Result<ShapeEntry> {
        let (start_state, earlier) = (&session.start_state, session.catalog.entries.get(name));
        let ends = topic_end_offsets(&self.cluster, name, partitions)?;
        let key_schema = self.has_schemas.then(|| connect_schema::for_key(name, shape, &shape.key));
        let mut entry = evolution::initial_entry(
            shape,
            start_state,
            (evolution::next_version(earlier), partitions),
            key_schema,
        );
        entry.nonempty_partitions =
            (0..).zip(&ends).filter(|(_, end)| **end > 0).map(|(number, _)| number).collect();
        let is_recreated = earlier.is_some_and(|earlier| evolution::is_recreated(earlier, &ends));
        if !entry.nonempty_partitions.is_empty() {
            let earlier = evolution::require_entry(earlier)?;
            evolution::check_owner(earlier, start_state)?;
            evolution::inherit(earlier, (name, shape), &ends, &mut entry)?;
        } else if let Some(earlier) = earlier {
            // Its pipeline may be running, with a table that has no rows yet.
            if start_state.take_over.is_none() {
                evolution::check_pipeline(earlier, start_state)?;
            }
            entry.fault = earlier.fault.clone().filter(|_| earlier.lineage == start_state.lineage);
        }
        if is_recreated {
            (entry.barriers, entry.emptied_at) = Default::default();
            if earlier.is_some_and(|earlier| earlier.lineage == start_state.lineage) {
                entry.fault = Some(evolution::RECREATED_FAULT.into());
            }
        }
        if let Some(old) = self.previous_topic(shape) {
            entry.fault = Some(format!("its table's older rows are in the topic {old}"));
        }
        Ok(entry)
    }

    /// The topic that a renamed table had before, if it differs from the current one.
    fn previous_topic(&self, Shape { name, renamed_from, .. }: &Shape) -> Option<String> {
        let old = topic_name(&self.template, &TableName::new(&name.schema, renamed_from.as_ref()?));
        (old != topic_name(&self.template, name)).then_some(old)
    }
}
