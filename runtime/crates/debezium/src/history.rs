//! Detects a column that was dropped and added again, which Debezium's schemas do not show.

use std::collections::BTreeMap;

use plugin_sdk::Shape;

/// Orders schemas by the source's timestamps, because repeated messages and dumps of several
/// partitions bring older schemas back. Schemas without a timestamp count in order of arrival.
#[derive(Default)]
pub struct ColumnHistory {
    /// The time of the newest schema.
    latest: Option<i64>,
    columns: BTreeMap<String, Presence>,
}

#[derive(Clone, Copy, PartialEq)]
enum Presence {
    Present,
    DroppedAt(Option<i64>),
}

impl ColumnHistory {
    /// Records a schema's columns, and marks each one that reuses a dropped column's name as
    /// `stale`.
    pub fn mark_reused(&mut self, shape: &mut Shape, time: Option<i64>) {
        let is_after =
            |earlier: Option<i64>| time.zip(earlier).is_none_or(|(now, then)| now > then);
        for column in &mut shape.columns {
            let presence = self.columns.entry(column.name.clone()).or_insert(Presence::Present);
            if matches!(*presence, Presence::DroppedAt(dropped) if is_after(dropped)) {
                (column.stale, *presence) = (true, Presence::Present);
            }
        }
        if !is_after(self.latest) {
            return;
        }
        self.latest = time;
        for (name, presence) in &mut self.columns {
            if *presence == Presence::Present && shape.exact(name).is_none() {
                *presence = Presence::DroppedAt(time);
            }
        }
    }
}
