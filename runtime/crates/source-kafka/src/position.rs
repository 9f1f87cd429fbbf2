//! Defines the position that a worker stores in its checkpoint, and describes it for the status.

use std::collections::{BTreeMap, BTreeSet};

use cdc_core::event::Position;
use serde::{Deserialize, Serialize};

/// The stored form of a position.
#[derive(Serialize, Deserialize)]
pub struct KafkaPosition {
    /// Only a run that is in no group resumes from these.
    pub offsets: BTreeMap<String, BTreeMap<i32, i64>>,
    #[serde(rename = "past")]
    pub group_history: GroupHistory,
}

/// What a worker's state folder remembers about its group, in case the broker forgets it.
#[derive(Clone, Serialize, Deserialize)]
pub struct GroupHistory {
    pub group: String,
    /// The topics for which the worker has committed offsets.
    pub claimed: BTreeSet<String>,
}

pub fn describe(position: &Position) -> Option<String> {
    let KafkaPosition { offsets, .. } = KafkaPosition::deserialize(position).ok()?;
    let of_topic = |(topic, all): (String, BTreeMap<i32, i64>)| {
        let all: Vec<String> =
            all.iter().map(|(number, offset)| format!("{number}:{offset}")).collect();
        format!("{topic} {}", all.join(" "))
    };
    let topics: Vec<String> = offsets.into_iter().map(of_topic).collect();
    Some(if topics.is_empty() { "no partition".into() } else { topics.join("; ") })
}
