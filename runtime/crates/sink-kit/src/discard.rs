//! Implements the `discard` sink, which counts changes and stores nothing.

use anyhow::Result;
use async_trait::async_trait;
use plugin_sdk::Op;
use serde::Deserialize;

use crate::{Delivery, Sink, SinkConfig, SinkConnector};

pub const CONNECTOR: SinkConnector = SinkConnector {
    name: "discard",
    schema: |schema| schema,
    configure: |section| {
        let sink: Discard = section.read()?;
        Ok(SinkConfig::new(|_| Ok((Box::new(sink), None))))
    },
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Discard {}

#[async_trait(?Send)]
impl Sink for Discard {
    async fn write(&mut self, delivery: &Delivery) -> Result<u64> {
        let mut changes = 0;
        for chunk in delivery.chunks() {
            for line in chunk?.lines() {
                changes += u64::from(line?.0 != Op::Shape);
            }
            // Lets a shutdown interrupt a large batch.
            tokio::task::yield_now().await;
        }
        Ok(changes)
    }
}
