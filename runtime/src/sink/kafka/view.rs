//! A topic's rows: the last message of each key.

use std::path::Path;

use anyhow::{Context, Result};
use async_trait::async_trait;
use plugin_sdk::{Event, Op, Row, Shape, Value};
use rdkafka::Message;

use super::topic::key_of;
use super::{READER, judge};
use crate::kafka::{Cluster, Digest, Entry, Fetcher, message};
use crate::sink::view::canonical_json;
use crate::sink::{Image, View};

pub struct TopicView {
    pub cluster: Cluster,
    pub topic: String,
    pub entry: Entry,
    /// As the pipeline has it now.
    pub shape: Shape,
}

impl TopicView {
    fn image_of(&self, row: &Row) -> Result<Image> {
        let mut image = Row::new();
        for column in self.shape.columns.iter().filter(|own| !own.volatile) {
            let json = canonical_json(row.exact(&column.name).map_or("null", Value::json));
            image.set_exact(&column.name, Value::parse(&json)?.into_owned());
        }
        Ok(Image { key: key_of(&self.entry.shape, row)?, row: image.to_json() })
    }

    /// By key, each row's JSON; nothing for a deleted one.
    fn fold(&self, scratch: &Path) -> Result<Digest> {
        let Self { cluster, topic, entry, .. } = self;
        let starts = cluster.starts((0..entry.partitions).map(|number| (topic.clone(), number)))?;
        let starts = starts.into_iter().map(|((_, number), start)| (number, start)).collect();
        let (mut rows, routing, mut line) =
            (Digest::new(scratch), message::routing(&entry.shape)?, String::new());
        Fetcher::new(&cluster.access, READER)?.read(cluster, topic, starts, |own| {
            let mut take = || {
                let Some(value) = own.payload() else {
                    let key = message::text(own.key().unwrap_or_default())?;
                    return rows
                        .put(key_of(&entry.shape, &message::unwrap(&key, entry)?)?, String::new());
                };
                message::read(own, value, (entry, &routing), &mut line)?;
                let Event { op, before, after, .. } = Event::parse(&line)?;
                let Some(mut row) = after.or(before) else { return Ok(()) };
                let key = key_of(&entry.shape, &row)?;
                let is_partial = op == Op::Update && entry.shape.first_absent(&row).is_some();
                let earlier =
                    if is_partial { rows.get(&key)?.filter(|own| !own.is_empty()) } else { None };
                row.fill_from(
                    &earlier
                        .as_deref()
                        .map(Row::parse)
                        .transpose()?
                        .unwrap_or_default()
                        .into_owned(),
                );
                rows.put(key, if op == Op::Delete { String::new() } else { row.to_json() })
            };
            take().with_context(|| {
                format!("offset {} of {topic}/{}", own.offset(), own.partition())
            })?;
            Ok(true)
        })?;
        Ok(rows)
    }
}

#[async_trait(?Send)]
impl View for TopicView {
    fn image(&self, row: &Row) -> Image {
        self.image_of(row).unwrap_or_else(|_| Image { key: String::new(), row: row.to_json() })
    }

    fn writers(&self) -> &[String] {
        std::slice::from_ref(&self.entry.pipeline)
    }

    async fn scan(
        &mut self,
        scratch: &Path,
        take: &mut dyn FnMut(Image) -> Result<()>,
    ) -> Result<()> {
        self.fold(scratch).map_err(judge)?.each(|row| {
            if !row.is_empty() {
                take(self.image_of(&Row::parse(row)?)?)?;
            }
            Ok(true)
        })
    }
}
