//! A sink for Elasticsearch and OpenSearch. Writes are by id and in order, so a replay converges.

mod actions;
mod bulk;
mod check;
mod claim;
mod client;
mod compatibility;
mod date_format;
mod definition;
mod encode;
mod evolve;
mod id;
mod index;
mod login;
mod mapping;
mod number;
mod own_documents;
mod plan;
mod rebuild;
mod recast;
mod refusal;
mod scroll;
mod view;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use cdc_core::RunContext;
use cdc_core::config::Secret;
use cdc_core::event::Watermark;
use cdc_sink_kit::fold::Compactor;
use cdc_sink_kit::options::Options;
use cdc_sink_kit::{BuiltSink, Delivery, Sink, SinkHistory, Target, TargetReader, TransientError};
use cdc_sink_kit::{SinkConnector, options};
use plugin_sdk::{Shape, TableMap, TableName};
use schemars::JsonSchema;
use serde::Deserialize;

use self::actions::Patches;
use self::bulk::Bulk;
use self::claim::Claim;
use self::client::Client;
use self::definition::Definition;
use self::encode::Misfit;
use self::evolve::{Cause, Fitter};
use self::index::Index;
use self::login::Login;
use self::rebuild::Marker;
use self::view::IndexView;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Keys {
    url: Option<Urls>,
    cloud_id: Option<String>,
    api_key: Option<Secret>,
    user: Option<String>,
    password: Option<Secret>,
    /// It may hold `{schema}` and `{table}`.
    index: Option<String>,
    /// Lets a login go to another machine over plain HTTP.
    #[serde(default)]
    allow_cleartext_password: bool,
    /// Says that an index's ingest pipelines, and what it leaves out of `_source`, are meant.
    #[serde(default)]
    allow_pipelines: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "`url` must be text in quotes, or a list of such")]
enum Urls {
    One(Secret),
    Several(Vec<Secret>),
}

struct Settings {
    /// Of the indices' names.
    template: String,
    options: Options,
    allows_pipelines: bool,
}

struct Elasticsearch {
    client: Client,
    settings: Settings,
    history: Option<SinkHistory>,
    indices: TableMap<Index>,
    folder: Compactor,
    bulk: Bulk,
    patches: Patches,
    /// The sequence of the latest batch that has reached each table.
    last_written: TableMap<u64>,
}

pub const CONNECTOR: SinkConnector = SinkConnector {
    name: "elasticsearch",
    schema: |schema| options::Keys::schema(schema.with::<Keys>()),
    configure: |mut section| {
        let (options, keys) = (options::Keys::take_from(&mut section)?, section.read()?);
        Ok(options.into_config(|options, run| build(keys, options, run)))
    },
};

fn build(
    keys: Keys,
    (options, authorities): (Options, Option<Vec<u8>>),
    run: &RunContext,
) -> Result<BuiltSink> {
    let Keys {
        url,
        cloud_id,
        api_key,
        user,
        password,
        index,
        allow_cleartext_password,
        allow_pipelines,
    } = keys;
    let urls = match url {
        Some(Urls::One(url)) => vec![url],
        Some(Urls::Several(urls)) => urls,
        None => Vec::new(),
    };
    let login = Login {
        urls,
        cloud_id,
        user,
        password,
        api_key,
        authorities,
        allows_cleartext: allow_cleartext_password,
    };
    let client = Client::new(&login, options.timeout, run)?;
    let template = index.unwrap_or_else(|| "{table}".into());
    TableName::check_template(&template).context("`index`")?;
    let (server, naming) = (client.address().to_owned(), template.clone());
    let target_of = move |shape: &Shape| {
        ensure!(
            !shape.key.is_empty(),
            "{} has no key to make document ids from; give it one with the extract-id plugin",
            shape.name
        );
        Ok(Target { server: server.clone(), name: index::name(&naming, &shape.name)? })
    };
    let (history, indices, folder, bulk, patches, last_written) = Default::default();
    let settings = Settings { template, options, allows_pipelines: allow_pipelines };
    let sink =
        Elasticsearch { client, settings, history, indices, folder, bulk, patches, last_written };
    Ok((Box::new(sink), Some(Box::new(target_of))))
}

impl Settings {
    fn check_keeps_documents(&self, index: &Index) -> Result<()> {
        if self.allows_pipelines {
            Ok(())
        } else {
            index.definition.check_keeps_documents(&index.fields)
        }
    }
}

#[async_trait(?Send)]
impl Sink for Elasticsearch {
    async fn check(&mut self, history: Option<&SinkHistory>, shapes: &[Shape]) -> Result<()> {
        self.client.greet().await?;
        for shape in shapes {
            let name = index::name(&self.settings.template, &shape.name)?;
            let checked = check::check(&self.client, &self.settings, history, (&name, shape)).await;
            checked.with_context(|| format!("index {name}"))?;
        }
        Ok(())
    }

    async fn open(&mut self, history: SinkHistory) -> Result<Option<Watermark>> {
        self.client.greet().await?;
        if history.is_shared {
            self.history = Some(history);
            return Ok(None);
        }
        history.takes_over_at.iter().try_for_each(|watermark| history.journal.write(watermark))?;
        let reached = history.journal.read()?;
        self.patches.journalled = reached.as_ref().map_or(0, |watermark| watermark.sequence);
        self.history = Some(history);
        Ok(reached)
    }

    async fn write(&mut self, delivery: &Delivery) -> Result<u64> {
        self.bulk.claim = delivery.assignment().cloned();
        for shape in delivery.shapes()? {
            let name = index::name(&self.settings.template, &shape.name)?;
            let was_filled = self.history()?.record.targets.contains(&name)
                || delivery.group_has_filled(&name)
                || self.index(&shape.name).is_ok();
            self.track(&name, &shape, delivery).await.with_context(|| format!("index {name}"))?;
            self.fit(&name, &shape, was_filled, Cause::Shape).await?;
            self.folder.note(&shape);
        }
        self.check_new_keys(delivery).await?;
        let mut changes = 0;
        for portion in delivery.portions() {
            let attempt = async |lines: &[&str]| {
                let folded = self.folder.fold(delivery.events(lines))?;
                for (table, steps) in &folded.tables {
                    self.journal(steps, delivery.watermark())?;
                    let write = async |sink: &mut Self| {
                        sink.check_later_writers(table, delivery).await?;
                        sink.apply(table, steps, delivery).await
                    };
                    self.write_to(table, write).await?;
                }
                Ok(folded.changes)
            };
            changes += delivery.write_or_dead_letter(&portion?.changes()?, attempt).await?;
        }
        // Last, so that the index is never empty in between.
        for extra_rows in delivery.extra_rows() {
            let (table, images) = extra_rows?;
            self.write_to(table, async |sink| sink.remove(table, &images).await).await?;
        }
        match self.patches.unmet.values().next() {
            Some((_, fault)) if delivery.watermark().sequence >= self.patches.journalled => {
                bail!("{fault}")
            }
            _ => Ok(changes),
        }
    }

    async fn view(&self, shape: &Shape) -> Result<Option<Box<dyn TargetReader>>> {
        let Settings { template, options, .. } = &self.settings;
        let name = index::name(template, &shape.name)?;
        let Some(definition) = Definition::read(&self.client, &name).await? else {
            return Ok(None);
        };
        let index = Index::new(&name, definition, shape, options)?;
        Ok(Some(Box::new(IndexView::new(self.client.clone(), index))))
    }

    async fn repaired(&mut self, table: &TableName) -> Result<()> {
        self.refit_if_changed(table).await?;
        let (index, claim) = (self.index(table)?, Claim::new(&self.client, self.history()?));
        let shards = index.definition.history(&self.client).await?;
        claim.write(index, &shards, true).await.map(drop)
    }
}

impl Elasticsearch {
    fn history(&self) -> Result<&SinkHistory> {
        self.history.as_ref().context("the sink was not opened")
    }

    fn index(&self, table: &TableName) -> Result<&Index> {
        let index = self.indices.get(&table.schema, &table.table);
        index.with_context(|| format!("{table} came before its shape"))
    }

    async fn fit(
        &mut self,
        name: &str,
        shape: &Shape,
        was_filled: bool,
        cause: Cause<'_>,
    ) -> Result<()> {
        let known = self.index(&shape.name).ok().map(|index| &index.definition);
        let fitter = Fitter {
            client: &self.client,
            settings: &self.settings,
            history: self.history()?,
            known,
        };
        let index = fitter.prepare(name, shape, was_filled, cause).await;
        self.indices.insert(&shape.name, index.with_context(|| format!("index {name}"))?);
        Ok(())
    }

    async fn refit(&mut self, table: &TableName, cause: Cause<'_>) -> Result<()> {
        let index = self.index(table)?;
        let (name, shape) = (index.name.clone(), index.shape.clone());
        self.fit(&name, &shape, true, cause).await
    }

    /// It stops where the index has been deleted, since a write would quietly create a new one.
    async fn refit_if_changed(&mut self, table: &TableName) -> Result<()> {
        let index = self.index(table)?;
        if Definition::read(&self.client, &index.name).await?.as_ref() == Some(&index.definition) {
            return Ok(());
        }
        self.refit(table, Cause::Index).await
    }

    /// Has `write` write to the table's index as that is now. It is called again after a field was
    /// widened for one of its values, and where another writer's rebuild may have missed its writes,
    /// or that writer's claim has overwritten this one's.
    async fn write_to(
        &mut self,
        table: &TableName,
        mut write: impl AsyncFnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        loop {
            self.refit_if_changed(table).await?;
            let outcome = match write(self).await {
                Err(error) if error.is::<TransientError>() => return Err(error),
                outcome => outcome,
            };
            let (index, claim) = (self.index(table)?, Claim::new(&self.client, self.history()?));
            let is_settled = |now: Definition| {
                now.is_same_index(&index.definition)
                    && Marker::of(&now).is_none()
                    && claim.has_written(&now)
            };
            if !Definition::read(&self.client, &index.name).await?.is_some_and(is_settled) {
                continue;
            }
            match outcome.as_ref().err().and_then(|error| error.downcast_ref::<Misfit>()) {
                Some(misfit) => self.refit(table, Cause::Value(misfit)).await?,
                None => return outcome,
            }
        }
    }
}
