//! A sink that only counts.

use anyhow::Result;
use async_trait::async_trait;
use plugin_sdk::Op;
use serde::Deserialize;

use super::{Delivery, Sink};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Discard {}

#[async_trait(?Send)]
impl Sink for Discard {
    async fn write(&mut self, delivery: &Delivery) -> Result<u64> {
        let mut changes = 0;
        for portion in delivery.portions() {
            for line in portion?.lines() {
                changes += u64::from(line?.0 != Op::Shape);
            }
        }
        Ok(changes)
    }
}
