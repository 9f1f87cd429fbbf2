//! The batches since the checkpoint, for a source that could not give the same ones again.
//!
//! Each is stored before it is sent, together with the source's notes as of its end. After a crash
//! they are sent again as they were, so a sink that is ahead has each whole or not at all.

use std::collections::BTreeMap;

use anyhow::Result;
use plugin_sdk::TableName;
use redb::{ReadableTable, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};

use super::Store;
use crate::event::{Batch, Mark};

/// By sequence, a `Stored` as JSON.
pub(super) const BATCHES: TableDefinition<u64, &str> = TableDefinition::new("backlog");
/// By sequence and number, runs of JSON Lines.
pub(super) const PIECES: TableDefinition<(u64, u32), &str> = TableDefinition::new("backlog-events");
pub(super) const NOTES: TableDefinition<&str, &str> = TableDefinition::new("source-notes");

/// What a source must remember beside its position, such as its tables' layouts.
pub type Notes = BTreeMap<String, String>;

#[derive(Serialize, Deserialize)]
pub struct Stored {
    pub mark: Mark,
    pub silent: bool,
    #[serde(default)]
    pub split: bool,
    /// The tables whose shapes are in it.
    pub shaped: Vec<TableName>,
}

pub struct Backlog(pub Store);

impl Backlog {
    pub fn append(&self, batch: &Batch, notes: &Notes) -> Result<()> {
        let Batch { mark, events, silent, split, .. } = batch;
        let shaped = events.shapes().iter().map(|shape| shape.name.clone()).collect();
        let stored = serde_json::to_string(&Stored {
            mark: mark.clone(),
            silent: *silent,
            split: *split,
            shaped,
        })?;
        self.0.write(|transaction| {
            transaction.open_table(BATCHES)?.insert(mark.sequence, &*stored)?;
            let mut pieces = transaction.open_table(PIECES)?;
            for (number, piece) in (0..).zip(events.pieces()) {
                pieces.insert((mark.sequence, number), &*piece?)?;
            }
            let mut table = transaction.open_table(NOTES)?;
            for (key, value) in notes {
                table.insert(&**key, &**value)?;
            }
            Ok(())
        })
    }

    pub fn batches(&self) -> Result<Vec<Stored>> {
        let Some(table) = self.0.table(BATCHES)? else { return Ok(Vec::new()) };
        table.iter()?.map(|entry| Ok(serde_json::from_str(entry?.1.value())?)).collect()
    }

    pub fn read(&self, sequence: u64, mut take: impl FnMut(&str) -> Result<()>) -> Result<()> {
        let Some(table) = self.0.table(PIECES)? else { return Ok(()) };
        let mut pieces = table.range((sequence, 0)..=(sequence, u32::MAX))?;
        pieces.try_for_each(|entry| entry?.1.value().split_terminator('\n').try_for_each(&mut take))
    }

    pub fn notes(&self) -> Result<Notes> {
        let Some(table) = self.0.table(NOTES)? else { return Ok(Notes::new()) };
        let entries = table.iter()?.map(|entry| {
            let (key, value) = entry?;
            Ok((key.value().to_owned(), value.value().to_owned()))
        });
        entries.collect()
    }
}

/// Removes the batches that a checkpoint covers.
pub(super) fn trim(transaction: &WriteTransaction, sequence: u64) -> Result<()> {
    transaction.open_table(BATCHES)?.retain_in(..=sequence, |_, _| false)?;
    Ok(transaction.open_table(PIECES)?.retain_in(..=(sequence, u32::MAX), |_, _| false)?)
}
