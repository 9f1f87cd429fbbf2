//! Turns the rows that a shared source sends again into ordinary changes.
//!
//! After a gap in a topic, the source gives only each key's present row. A worker then overwrites or
//! deletes whatever its targets have. Here every earlier row is known, as the read began at the start.

use std::path::Path;

use anyhow::{Context, Result};
use cdc_core::event::{Batch, ResentKeys, Spool, TableShapes};
use cdc_core::spill::SpillMap;
use indexmap::IndexMap;
use plugin_sdk::{Event, Op, Row, Shape};

pub struct SentRows {
    shapes: TableShapes,
    /// Each row's latest JSON by its table and key; empty for a deleted row.
    rows: SpillMap,
}

impl SentRows {
    pub fn new(folder: &Path) -> Self {
        Self { shapes: TableShapes::default(), rows: SpillMap::new(folder) }
    }

    pub fn rewrite(&mut self, batch: &mut Batch) -> Result<()> {
        let (events, resent) = (batch.events.take(), batch.worker_scope.resent_keys.take());
        let mut unseen = IndexMap::new();
        if let Some(ResentKeys { table, keys }) = &resent {
            let shape = self.shapes.get(table).context("rows came before their shape")?;
            for values in keys {
                let mut key = Row::new();
                (shape.key.iter().zip(values))
                    .for_each(|(name, value)| key.set_exact(name, value.borrowed()));
                unseen.insert(row_id(shape, &key)?, key.into_owned());
            }
        }
        for piece in events.pieces() {
            for line in piece?.lines() {
                let event = Event::parse(line)?;
                if event.op == Op::Shape {
                    self.shapes.insert(&event.shape()?);
                    batch.events.push_shape(&event)?;
                } else {
                    self.follow(event, &mut unseen, &mut batch.events)?;
                }
            }
        }
        let Some(shape) = resent.and_then(|resent| self.shapes.get(&resent.table)) else {
            return Ok(());
        };
        let cause = Event::of_shape(shape)?;
        for (id, key) in unseen {
            if let Some(delete) = cause.derive(shape, self.earlier(shape, &id, &key)?, None) {
                push(&delete, &mut batch.events)?;
                self.rows.put(id, "")?;
            }
        }
        Ok(())
    }

    /// Remembers the change's row. One that was sent before, and is resent, goes out as an update.
    fn follow(
        &mut self,
        mut event: Event,
        unseen: &mut IndexMap<String, Row<'static>>,
        output: &mut Spool,
    ) -> Result<()> {
        let shape = self.shapes.get(&event.table_name()).context("a row came before its shape")?;
        let Some(mut row) = event.after.clone() else {
            let deleted = event.before.as_ref().map(|row| row_id(shape, row)).transpose()?;
            deleted.map(|id| self.rows.put(id, "")).transpose()?;
            return push(&event, output);
        };
        let id = row_id(shape, &row)?;
        let is_resent = unseen.swap_remove(&id).is_some();
        if (is_resent || shape.first_absent(&row).is_some())
            && let Some(earlier) = self.earlier(shape, &id, &row)?
        {
            row.fill_from(&earlier);
            if is_resent && row.to_json() == earlier.to_json() {
                return Ok(());
            } else if is_resent {
                (event.op, event.before) = (Op::Update, Some(earlier));
            }
        }
        self.rows.put(id, row.to_json())?;
        push(&event, output)
    }

    /// The row as it was last sent, less the columns that have gone. `key` has its key's columns.
    fn earlier(&self, shape: &Shape, id: &str, key: &Row) -> Result<Option<Row<'static>>> {
        let Some(json) = self.rows.get(id)?.filter(|json| !json.is_empty()) else {
            return Ok(None);
        };
        let mut row = Row::parse(str::from_utf8(&json)?)?.into_owned();
        row.retain(|name| shape.exact(name).is_some());
        // A key's column may have been renamed since.
        for name in &shape.key {
            row.set_exact(name, key.require(name)?.clone().into_owned());
        }
        Ok(Some(row))
    }
}

fn row_id(shape: &Shape, row: &Row) -> Result<String> {
    Ok(format!("{}\0{}\0{}", shape.name.schema, shape.name.table, shape.key_of(row)?))
}

fn push(event: &Event, output: &mut Spool) -> Result<()> {
    let mut line = String::new();
    event.write_line(&mut line);
    output.push_line(line.trim_end())
}
