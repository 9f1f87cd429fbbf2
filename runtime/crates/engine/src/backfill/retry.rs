//! Narrows a backfill to the keys of the dead letters, where those are known.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use cdc_store::DeadLetters;
use plugin_sdk::{Event, Op, Row, Shape};
use tracing::warn;

use super::Generation;
use super::expected;
use super::expected::Extent;

/// `folder` has the letters.
pub fn narrow(generation: &Generation, folder: &Path) -> Result<()> {
    let transforms = generation.store.checkpoint()?.unwrap_or_default().transforms;
    let joins = transforms.iter().any(|transform| transform.fingerprint.is_some());
    let mut expected = generation.expected.lock();
    let shapes: Vec<Shape> = expected.tables.values().map(|table| table.shape.clone()).collect();
    let mut unknown_keys = BTreeSet::new();
    DeadLetters::read(folder, |_, letter| {
        if !generation.expected.scope.redoes(letter) {
            return Ok(());
        }
        let event = letter.event()?;
        for shape in
            shapes.iter().filter(|shape| !letter.is_from_sink() || shape.name == event.table_name())
        {
            for row in [&event.before, &event.after].into_iter().flatten() {
                let key = if letter.is_from_sink() {
                    Some(row.clone())
                } else {
                    key_in(shape, &event, row).filter(|_| !joins)
                };
                match key {
                    Some(key) => expected.request_key(&expected::event(
                        Op::Create,
                        &shape.name,
                        &key.to_json(),
                    ))?,
                    None => _ = unknown_keys.insert(&shape.name),
                }
            }
        }
        Ok(())
    })?;
    for (name, table) in &mut expected.tables {
        match unknown_keys.contains(name) {
            true => warn!(
                "it is not known which rows of {name} the dead letters are about, so all are repaired"
            ),
            false => table.extent = Extent::Asked,
        }
    }
    expected.save()
}

/// The row's key in a table behind further transforms, if that has kept it.
fn key_in<'r>(shape: &Shape, event: &Event, row: &'r Row) -> Option<Row<'r>> {
    let (event_key, mut key) = (event.key(), Row::new());
    for (name, event_column) in shape.key.iter().zip(&event_key) {
        shape
            .find(event_column)
            .ok()?
            .filter(|column| column.name == *name && column.made_by.is_none())?;
        key.set_exact(name, row.exact(event_column)?.borrowed());
    }
    (!event_key.is_empty() && event_key.len() == shape.key.len()).then_some(key)
}
