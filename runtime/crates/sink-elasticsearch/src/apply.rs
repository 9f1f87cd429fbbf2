//! Turns a table's folded changes into writes of documents.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use cdc_core::RESYNC;
use cdc_core::event::Watermark;
use cdc_sink_kit::fold::{Action, Actions, Step, describe, missing_row};
use cdc_sink_kit::{ComparableRow, Delivery, RowRejected};
use plugin_sdk::{Row, TableName};

use crate::bulk::{Bulk, Write};
use crate::client::Client;
use crate::index::Index;
use crate::{Elasticsearch, id, own_documents};

/// How many stored documents are read at a time. They hold LOBs.
const READ_AT_ONCE: usize = 64;

/// An update that carries part of a row needs the stored document. In a replay that may have been
/// deleted by a later change, which is no fault as long as that change comes again.
#[derive(Default)]
pub struct Patches {
    seen: bool,
    /// The sequence of the last batch that may have deleted documents after a patch.
    pub journalled: u64,
    /// Patches that found no document, by table and id, with the message that each is owed.
    pub unmet: BTreeMap<(TableName, String), (Row<'static>, RowRejected)>,
}

impl Elasticsearch {
    /// Deletes documents by their ids, or marks them as deleted.
    pub(super) async fn remove(&self, table: &TableName, images: &[ComparableRow]) -> Result<()> {
        let (Self { client, bulk, .. }, index) = (self, self.index(table)?);
        let marks = &index.options.policy.marks;
        let mut row = Row::new();
        for (name, mark) in marks.iter() {
            row.set_exact(&index.shape.column(name)?.name, mark.borrowed());
        }
        for chunk in images.chunks(if marks.is_empty() { usize::MAX } else { READ_AT_ONCE }) {
            let ids: Vec<&str> = chunk.iter().map(|own| &*own.key).collect();
            let stored = if marks.is_empty() {
                vec![None; ids.len()]
            } else {
                index.read(client, ids.clone()).await?
            };
            let write = |(id, stored): (&str, Option<String>)| {
                let document = stored.map(|own| index.document(&row, Some(&own))).transpose()?;
                Ok(Write::new(id.into(), document, &row))
            };
            bulk.send(
                client,
                index,
                ids.into_iter().zip(stored).map(write).collect::<Result<_>>()?,
            )
            .await?;
        }
        Ok(())
    }

    /// Notes the batch before it removes a document that a replayed patch could look for.
    pub(super) fn journal(&mut self, steps: &[Step], watermark: &Watermark) -> Result<()> {
        let has = |wanted: fn(&Action) -> bool| {
            steps
                .iter()
                .any(|step| matches!(step, Step::Keyed(actions) if actions.values().any(wanted)))
        };
        self.patches.seen |= has(|action| matches!(action, Action::Patch(_)));
        let removes = || {
            has(|action| matches!(action, Action::Delete(_)))
                || steps.iter().any(|step| matches!(step, Step::Truncate(_)))
        };
        if let Some(history) = &self.history
            && self.patches.seen
            && watermark.sequence > self.patches.journalled
            && removes()
        {
            history.journal.write(watermark)?;
            self.patches.journalled = watermark.sequence;
        }
        Ok(())
    }

    pub(super) async fn apply(
        &mut self,
        table: &TableName,
        steps: &[Step<'_>],
        delivery: &Delivery<'_>,
    ) -> Result<()> {
        let Self { client, indices, bulk, patches, .. } = self;
        let index = indices
            .get(&table.schema, &table.table)
            .with_context(|| format!("{table} came before its shape"))?;
        for step in steps {
            match step {
                Step::Keyed(actions) => {
                    write_actions(client, index, bulk, patches, actions).await?
                }
                Step::Truncate(scope) => {
                    own_documents::truncate((client, bulk), index, scope, delivery).await?;
                    let in_scope = |row: &Row| {
                        scope.iter().all(|(name, value)| row.exact(name) == Some(value))
                    };
                    patches.unmet.retain(|(own, _), (row, _)| own != table || !in_scope(row));
                }
                // Copying the old document could not be repeated after a crash.
                Step::Move { after, .. } => bail!(RowRejected(format!(
                    "{} has a new key, and its update does not carry {}. Drop that column with the \
                     rename plugin, or {RESYNC}",
                    describe(&index.shape, after),
                    index.shape.first_absent(after).map_or("every column", |column| &column.name)
                ))),
                Step::Append(_) | Step::Replace { .. } => bail!("{table} has no key"),
            }
        }
        Ok(())
    }
}

async fn write_actions(
    client: &Client,
    index: &Index,
    bulk: &Bulk,
    patches: &mut Patches,
    actions: &Actions<'_>,
) -> Result<()> {
    let (mut writes, mut partial, shape) = (Vec::new(), Vec::new(), &index.shape);
    for action in actions.values() {
        let (id, row) = (id::of(&shape.key, action.row())?, action.row());
        if matches!(action, Action::Patch(_)) {
            partial.push((id, row));
            continue;
        }
        if !patches.unmet.is_empty() {
            patches.unmet.remove(&(shape.name.clone(), id.clone()));
        }
        let document =
            matches!(action, Action::Put(_)).then(|| index.document(row, None)).transpose()?;
        writes.push(Write::new(id, document, row));
    }
    bulk.send(client, index, writes).await?;

    // The update API would merge nested objects, where a field must be replaced whole.
    for chunk in partial.chunks(READ_AT_ONCE) {
        let stored = index.read(client, chunk.iter().map(|(id, _)| id.as_str()).collect()).await?;
        let mut writes = Vec::new();
        for ((id, row), stored) in chunk.iter().zip(stored) {
            match stored {
                Some(stored) => {
                    let document = index.document(row, Some(&stored))?;
                    writes.push(Write::new(id.clone(), Some(document), row))
                }
                None if index.options.policy.has_marked(row) => {}
                None => {
                    let unmet = ((*row).clone().into_owned(), missing_row(shape, row));
                    patches.unmet.insert((shape.name.clone(), id.clone()), unmet);
                }
            }
        }
        bulk.send(client, index, writes).await?;
    }
    Ok(())
}
