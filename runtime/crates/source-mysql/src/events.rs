//! Writes change events as JSON: the envelope around the row images.

use std::fmt::Write;

use anyhow::Result;
use cdc_core::event::check_size;
use plugin_sdk::Value;

use crate::gtid::Gtid;
use crate::position::FileOffset;
use crate::schema::TableNameJson;

pub struct EventWriter {
    /// `,"source":{"connector":…,"name":…`
    source_json: String,
    /// What follows the table's name, to the end of the event.
    tail: String,
    line: String,
}

/// What the next events come from.
#[derive(Clone, Copy)]
pub enum EventOrigin<'c> {
    Transaction { name: &'c str, gtid: Option<&'c Gtid>, millis: u64 },
    Snapshot { millis: i64 },
}

impl EventWriter {
    pub fn new(pipeline: &str) -> Self {
        let name = Value::from(pipeline);
        let source_json = format!(r#","source":{{"connector":"mysql","name":{}"#, name.json());
        Self { source_json, tail: String::new(), line: String::new() }
    }

    pub fn set_origin(&mut self, origin: EventOrigin, location: &FileOffset) -> Result<()> {
        let (name, has_gtid, millis) = match origin {
            EventOrigin::Transaction { name, gtid, millis } => {
                (Some(name), gtid.is_some(), millis.into())
            }
            EventOrigin::Snapshot { millis } => (None, false, i128::from(millis)),
        };
        let (is_snapshot, name) = (name.is_none(), Value::from(name));
        let (name, gtid) = (name.json(), if has_gtid { name.json() } else { "null" });
        let file = Value::from(location.file.as_str());
        let (file, offset) = (file.json(), location.offset);
        self.tail.clear();
        Ok(write!(
            self.tail,
            r#","txId":{name},"gtid":{gtid},"file":{file},"pos":{offset},"snapshot":"{is_snapshot}","ts_ms":{millis}}},"ts_ms":{millis}}}"#
        )?)
    }

    /// `images` appends `,"before":…,"after":…`.
    pub fn change(
        &mut self,
        op: &str,
        names: &TableNameJson,
        images: impl FnOnce(&mut String) -> Result<()>,
    ) -> Result<&str> {
        self.line.clear();
        self.line.extend(["{\"op\":\"", op, "\"", &names.routing_json]);
        images(&mut self.line)?;
        self.line.extend([&*self.source_json, &names.source_json, &self.tail]);
        check_size(&self.line)?;
        Ok(&self.line)
    }

    pub fn snapshot_row(&mut self, names: &TableNameJson, row: &str) -> Result<&str> {
        self.change("r", names, |line| {
            line.extend([r#","before":null,"after":"#, row]);
            Ok(())
        })
    }

    /// A truncate that precedes a snapshot is marked as a part of that snapshot.
    pub fn truncate(&mut self, names: &TableNameJson, precedes_copy: bool) -> Result<&str> {
        const FLAG: &str = r#""snapshot":"false""#;
        self.change("t", names, |line| Ok(line.write_str(r#","before":null,"after":null"#)?))?;
        if let Some(start) = self.line.rfind(FLAG).filter(|_| precedes_copy) {
            self.line.replace_range(start..start + FLAG.len(), r#""snapshot":"true""#);
        }
        Ok(&self.line)
    }
}
