//! Notices a column that was dropped and added again, which Debezium's schemas do not say.

use std::collections::BTreeMap;

use plugin_sdk::Shape;

/// Goes by the source's times, since repeats and dumps of several partitions bring older schemas
/// back. Schemas that have no time count in the order in which they come.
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
    /// Takes a schema's columns, and marks as `stale` those whose name has come back.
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
