//! Reads a topic's rows, so that they can be compared with the pipeline's.

use std::path::Path;

use anyhow::Result;
use async_trait::async_trait;
use cdc_kafka_client::{Cluster, ShapeEntry};
use cdc_sink_kit::ownership::TargetWriter;
use cdc_sink_kit::reader::canonical_json;
use cdc_sink_kit::{ComparableRow, TargetReader};
use plugin_sdk::{Row, Shape, Value};

use crate::topic_writer::encode_key;
use crate::{mark_transient, rows};

pub struct TopicView {
    pub cluster: Cluster,
    pub topic: String,
    pub entry: ShapeEntry,
    /// The table's current shape in the pipeline.
    pub shape: Shape,
}

impl TopicView {
    fn image_of(&self, row: &Row) -> Result<ComparableRow> {
        let mut image = Row::new();
        for column in self.shape.columns.iter().filter(|column| !column.volatile) {
            let json = canonical_json(row.exact(&column.name).map_or("null", Value::json));
            image.set_exact(&column.name, Value::parse(&json)?.into_owned());
        }
        Ok(ComparableRow { key: encode_key(&self.entry, row)?, row: image.to_json() })
    }
}

#[async_trait(?Send)]
impl TargetReader for TopicView {
    fn comparable_row(&self, row: &Row) -> ComparableRow {
        self.image_of(row)
            .unwrap_or_else(|_| ComparableRow { key: String::new(), row: row.to_json() })
    }

    fn writers(&self) -> Vec<TargetWriter> {
        vec![TargetWriter { pipeline: self.entry.pipeline.clone(), scope: String::new() }]
    }

    async fn scan(
        &mut self,
        scratch: &Path,
        on_row: &mut dyn FnMut(ComparableRow) -> Result<()>,
    ) -> Result<()> {
        let on_row = |row: &str| on_row(self.image_of(&Row::parse(row)?)?);
        rows::for_each(&self.cluster, (&self.topic, &self.entry), scratch, on_row)
            .map_err(mark_transient)
    }
}
