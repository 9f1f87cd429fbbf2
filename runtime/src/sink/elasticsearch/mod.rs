//! A sink for Elasticsearch and OpenSearch. Writes are by id and in order, so a replay converges.

mod bulk;
mod client;
mod id;
mod index;
mod mapping;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use indexmap::IndexMap;
use plugin_sdk::{Row, Shape, TableMap, TableName};
use serde::Deserialize;

use self::bulk::{Bulk, Write};
use self::client::Client;
use self::index::Index;
use super::fold::{Action, Folder, Step, describe, missing_row};
use super::options::Options;
use super::{Built, Delivery, History, Sink, Target};
use crate::START_OVER;
use crate::config::Secret;
use crate::event::Mark;

/// How many stored documents are read at a time. They hold LOBs.
const READ_AT_ONCE: usize = 64;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Keys {
    url: Secret,
    user: Option<String>,
    password: Option<Secret>,
    index: Option<String>,
}

struct Elasticsearch {
    client: Client,
    template: String,
    options: Options,
    history: Option<History>,
    indices: TableMap<Index>,
    folder: Folder,
    bulk: Bulk,
    patches: Patches,
}

/// An update that carries part of a row needs the stored document. In a replay that may have been
/// deleted by a later change, which is no fault as long as that change comes again.
#[derive(Default)]
struct Patches {
    seen: bool,
    /// The sequence of the last batch that may have deleted documents after a patch.
    journalled: u64,
    /// Patches that found no document, by table and id, with the message that each is owed.
    unmet: BTreeMap<(TableName, String), (Row<'static>, String)>,
}

pub fn build(keys: Keys, options: Options) -> Result<Built> {
    let client = Client::new(&keys.url, keys.user, keys.password.as_ref())?;
    let template = keys.index.unwrap_or_else(|| "{table}".into());
    TableName::check_template(&template).context("`index`")?;
    let (server, naming) = (client.address.clone(), template.clone());
    let target_of = move |shape: &Shape| {
        ensure!(
            !shape.key.is_empty(),
            "{} has no key to make document ids from; give it one with the extract-id plugin",
            shape.name
        );
        Ok(Target { server: server.clone(), name: index::name(&naming, &shape.name)? })
    };
    let (history, indices, folder, bulk, patches) = Default::default();
    let sink = Elasticsearch { client, template, options, history, indices, folder, bulk, patches };
    Ok((Box::new(sink), Some(Box::new(target_of))))
}

#[async_trait(?Send)]
impl Sink for Elasticsearch {
    async fn check(&mut self, _history: Option<&History>) -> Result<()> {
        self.client.greet().await
    }

    async fn open(&mut self, history: History) -> Result<Option<Mark>> {
        self.client.greet().await?;
        let reached = history.journal.read()?;
        self.patches.journalled = reached.as_ref().map_or(0, |mark| mark.sequence);
        self.history = Some(history);
        Ok(reached)
    }

    async fn write(&mut self, delivery: &Delivery) -> Result<u64> {
        let history = self.history.as_ref().context("the sink was not opened")?;
        for shape in delivery.shapes() {
            let name = index::name(&self.template, &shape.name)?;
            let was_filled = history.record.targets.contains(&name)
                || self.indices.get(&shape.name.schema, &shape.name.table).is_some();
            let index =
                Index::prepare(&self.client, name, shape, &self.options, history, was_filled);
            self.indices.insert(&shape.name, index.await?);
        }
        self.folder.begin(delivery);
        let mut changes = 0;
        for portion in delivery.portions() {
            let portion = portion?;
            let folded = self.folder.fold(&portion)?;
            for (table, steps) in &folded.tables {
                self.journal(steps, delivery.mark())?;
                self.apply(table, steps).await?;
            }
            changes += folded.changes;
        }
        match self.patches.unmet.values().next() {
            Some((_, fault)) if delivery.mark().sequence >= self.patches.journalled => {
                bail!("{fault}")
            }
            _ => Ok(changes),
        }
    }
}

impl Elasticsearch {
    /// Notes the batch before it removes a document that a replayed patch could look for.
    fn journal(&mut self, steps: &[Step], mark: &Mark) -> Result<()> {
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
            && mark.sequence > self.patches.journalled
            && removes()
        {
            history.journal.write(mark)?;
            self.patches.journalled = mark.sequence;
        }
        Ok(())
    }

    async fn apply(&mut self, table: &TableName, steps: &[Step<'_>]) -> Result<()> {
        let Self { client, indices, bulk, patches, .. } = self;
        let index = indices
            .get(&table.schema, &table.table)
            .with_context(|| format!("{table} came before its shape"))?;
        index.require(client).await?;
        for step in steps {
            match step {
                Step::Keyed(actions) => {
                    write_actions(client, index, bulk, patches, actions).await?
                }
                Step::Truncate(scope) => {
                    index.clear(client, scope).await?;
                    let in_scope = |row: &Row| {
                        scope.iter().all(|(name, value)| row.exact(name) == Some(value))
                    };
                    patches.unmet.retain(|(own, _), (row, _)| own != table || !in_scope(row));
                }
                // Copying the old document could not be repeated after a crash.
                Step::Move { after, .. } => bail!(
                    "{} has a new key, and its update does not carry {}. Drop that column with the \
                     rename plugin, or {START_OVER}",
                    describe(&index.shape, after),
                    index.shape.first_absent(after).map_or("every column", |column| &column.name)
                ),
                Step::Append(_) | Step::Replace { .. } => bail!("{table} has no key"),
            }
        }
        Ok(())
    }
}

async fn write_actions(
    client: &Client,
    index: &Index,
    bulk: &mut Bulk,
    patches: &mut Patches,
    actions: &IndexMap<String, Action<'_>>,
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
        writes.push(Write { id, document, row });
    }
    bulk.send(client, index, writes).await?;

    // The update API would merge nested objects, where a field must be replaced whole.
    for chunk in partial.chunks(READ_AT_ONCE) {
        let stored = index.read(client, chunk.iter().map(|(id, _)| id.as_str()).collect()).await?;
        let mut writes = Vec::new();
        for ((id, row), stored) in chunk.iter().zip(stored) {
            match stored {
                Some(stored) => writes.push(Write {
                    id: id.clone(),
                    document: Some(index.document(row, Some(&stored))?),
                    row,
                }),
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
