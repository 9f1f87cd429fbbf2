//! A sink for MySQL, MariaDB and TiDB. Each batch is one transaction, with its position in it.

mod alter;
mod bind;
mod create;
mod evolve;
mod fence;
mod image;
mod json;
mod layout;
mod link;
mod own_rows;
mod position;
mod prepare;
mod read_back;
mod registry;
mod retype;
mod table;
mod view;
mod watchdog;
mod writer;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use cdc_core::RunContext;
use cdc_core::config::Secret;
use cdc_core::event::Watermark;
use cdc_core::retry::FIRST_DELAY;
use cdc_mysql_client as mysql_client;
use cdc_mysql_client::POSITION_TABLE;
use cdc_sink_kit::fold::{Compacted, Compactor};
use cdc_sink_kit::options::Options;
use cdc_sink_kit::{BuiltSink, Delivery, Sink, SinkHistory, Target, TargetReader, TransientError};
use cdc_sink_kit::{SinkConnector, options};
use futures_util::future::join;
use mysql_async::Opts;
use mysql_async::prelude::Queryable;
use plugin_sdk::{Op, Row, Shape, TableMap, TableName, Value};
use schemars::JsonSchema;
use serde::Deserialize;
use tracing::warn;

use self::fence::Fence;
use self::link::{Link, Name};
use self::position::Position;
use self::prepare::Preparer;
use self::registry::Registry;
use self::table::Table;
use self::view::TableView;
use self::writer::Writer;

/// Holds the position table where the settings name no single database.
const OWN_DATABASE: &str = "cdc_run";
/// So many changes of a large batch go first, and the rest are folded while the server works.
const LEAD: usize = 1024;
/// How often a deadlock over the position table is outlasted at the start.
const OPENING_TRIES: u32 = 6;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Keys {
    /// `mysql://user:password@host:3306/database`
    url: Secret,
    user: Option<String>,
    password: Option<Secret>,
    /// It may hold `{schema}` and `{table}`, as may `table`.
    database: Option<String>,
    table: Option<String>,
    #[serde(default)]
    allow_rounding: bool,
    /// Accepts tables whose triggers may alter the rows that they are given.
    #[serde(default)]
    allow_triggers: bool,
}

/// How source tables and values become the target's.
#[derive(Clone)]
struct Settings {
    database: String,
    table: String,
    allow_rounding: bool,
    allow_triggers: bool,
    options: Options,
}

struct Mysql {
    run: RunContext,
    server: Opts,
    settings: Settings,
    link: Option<Link>,
    position: Position,
    history: Option<SinkHistory>,
    /// Doubles each time that it runs out, as behind a proxy a busy session cannot be seen.
    patience: Duration,
    tables: TableMap<Table>,
    folder: Compactor,
    /// The batch at hand was too large for one transaction, so its truncates go first.
    truncates_first: bool,
}

pub const CONNECTOR: SinkConnector = SinkConnector {
    name: "mysql",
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
    let Keys { url, user, password, database, table, allow_rounding, allow_triggers } = keys;
    let server = mysql_client::login(&url, (user.as_deref(), password.as_ref()), authorities)?;
    let in_url = server.db_name().filter(|name| !name.is_empty());
    let fixed = in_url.or(database.as_deref().filter(|name| !name.contains('{')));
    let position = Position::new(fixed.unwrap_or(OWN_DATABASE));
    let database = database.as_deref().or(in_url).unwrap_or("{schema}").to_owned();
    let table = table.unwrap_or_else(|| "{table}".into());
    TableName::check_template(&database).context("`database`")?;
    TableName::check_template(&table).context("`table`")?;
    options.types().try_for_each(create::check_type)?;

    let settings = Settings { database, table, allow_rounding, allow_triggers, options };
    let (naming, address) = (settings.clone(), mysql_client::address(&server));
    let target_of = move |shape: &Shape| {
        let name = naming.target(&naming.options.policy.shape(shape)?.name);
        let reserved = name.table.eq_ignore_ascii_case(POSITION_TABLE);
        ensure!(!reserved, "{} would land in {name}, which holds the position", shape.name);
        Ok(Target { server: address.clone(), name: name.to_string() })
    };
    let (patience, (link, history, tables, folder, truncates_first)) =
        (settings.timeout(), Default::default());
    let sink = Mysql {
        run: run.clone(),
        server,
        settings,
        link,
        position,
        history,
        patience,
        tables,
        folder,
        truncates_first,
    };
    Ok((Box::new(sink), Some(Box::new(target_of))))
}

impl Settings {
    fn timeout(&self) -> Duration {
        self.options.timeout.unwrap_or(watchdog::SILENCE)
    }

    fn target(&self, source: &TableName) -> Name {
        let spelt =
            TableName::new(&self.options.spell(&source.schema), &self.options.spell(&source.table));
        Name { database: spelt.fill(&self.database), table: spelt.fill(&self.table) }
    }
}

#[async_trait(?Send)]
impl Sink for Mysql {
    async fn check(&mut self, history: Option<&SinkHistory>, shapes: &[Shape]) -> Result<()> {
        let check = async {
            let mut link = Link::connect(&self.server).await?;
            if let Some(history) = history {
                self.position.verify(&mut link, history).await?;
            }
            prepare::check(&mut link, &self.settings, history, shapes).await
        };
        check.await.map_err(link::judge)
    }

    async fn server(&mut self) -> Result<Option<String>> {
        let mut link = Link::connect(&self.server).await.map_err(link::judge)?;
        Ok(Some(mysql_client::identity(&mut link.connection).await?))
    }

    async fn open(&mut self, history: SinkHistory) -> Result<Option<Watermark>> {
        self.history = Some(history.clone());
        let mut link = self.connect().await?;
        let mut tries = 1;
        let watermark = loop {
            let opened = match history.is_shared {
                true => self.position.create_table(&mut link).await.map(|()| None),
                false => self.position.open(&mut link, &history).await,
            };
            // Runs that start together clash over the position table, and a first run waits for no sink.
            if tries == OPENING_TRIES || !opened.as_ref().is_err_and(mysql_client::has_given_way) {
                break opened.map_err(link::judge)?;
            }
            tokio::time::sleep(FIRST_DELAY * tries).await;
            tries += 1;
        };
        self.link = Some(link);
        Ok(watermark)
    }

    async fn write(&mut self, delivery: &Delivery) -> Result<u64> {
        let mut link = self.take_link().await?;
        let (server, session, patience) = (self.server.clone(), link.session, self.patience);
        let (observer, peer) = (self.run.observer.clone(), format!("sink {}", delivery.sink()));
        let mut was_held_up = false;
        let held_up = |state: &str| {
            warn!(
                "sink {}: a statement has taken over {patience:?}, and is at \"{state}\"; \
                 SHOW PROCESSLIST on the target has it as {session}",
                delivery.sink()
            );
            was_held_up = true;
            observer.waiting_for(&peer, true);
        };
        let outcome = tokio::select! {
            outcome = self.write_through(&mut link, delivery) => outcome,
            silence = watchdog::watch(&server, (session, patience), held_up) => {
                self.patience = patience.saturating_mul(2);
                return Err(silence);
            }
        };
        let changes = outcome.map_err(|error| self.judge(error))?;
        self.truncates_first = false;
        if was_held_up {
            observer.waiting_for(&peer, false);
        }
        (self.link, self.patience) = (Some(link), self.settings.timeout());
        Ok(changes)
    }

    async fn view(&self, shape: &Shape) -> Result<Option<Box<dyn TargetReader>>> {
        let open = async {
            let mut link = Link::connect(&self.server).await?;
            let (name, true) = link.locate(&self.settings.target(&shape.name)).await? else {
                return Ok(None);
            };
            let view: Box<dyn TargetReader> =
                Box::new(TableView::open(link, name, shape, &self.settings).await?);
            Ok(Some(view))
        };
        open.await.map_err(link::judge)
    }

    async fn set_own_rows(&mut self, table: &TableName, count: u64) -> Result<()> {
        let table = self.table(table)?;
        let Some(entry) = table.counted_in().cloned() else { return Ok(()) };
        let mut link = self.take_link().await?;
        entry.set_rows(&mut link, count).await.map_err(link::judge)?;
        self.link = Some(link);
        Ok(())
    }

    fn stored(&self) -> u64 {
        self.position.sequence()
    }
}

impl Mysql {
    fn history(&self) -> Result<&SinkHistory> {
        self.history.as_ref().context("the sink was not opened")
    }

    fn table(&self, name: &TableName) -> Result<&Table> {
        let table = self.tables.get(&name.schema, &name.table);
        table.with_context(|| format!("{name} came before its shape"))
    }

    /// After a fault it is dropped, which rolls the transaction back.
    async fn take_link(&mut self) -> Result<Link> {
        match self.link.take() {
            Some(link) => Ok(link),
            None => self.connect().await,
        }
    }

    /// Has a batch that is too large for one transaction tried once more, with its truncates first.
    fn judge(&mut self, error: anyhow::Error) -> anyhow::Error {
        // TiDB's limits on a transaction and on a query's memory, a full binlog cache, and group
        // replication's limit.
        if !matches!(mysql_client::code(&error), Some(8004 | 8001 | 8175 | 1197 | 3100)) {
            return link::judge(error);
        }
        let cause = link::judge(error);
        match std::mem::replace(&mut self.truncates_first, true) {
            false => TransientError(format!("{cause:#}; any truncate is now done in parts")).into(),
            true => cause.context(
                "a batch of up to 16 MiB does not fit in one of the server's transactions. Raise the \
                 limit that it names, and run again",
            ),
        }
    }

    async fn connect(&self) -> Result<Link> {
        let SinkHistory { lineage, sink, .. } = self.history()?;
        let mut link = Link::connect(&self.server).await.map_err(link::judge)?;
        watchdog::succeed(&mut link, &format!("{lineage} {sink}")).await;
        Ok(link)
    }

    async fn write_through(&mut self, link: &mut Link, delivery: &Delivery<'_>) -> Result<u64> {
        let (watermark, table) = (delivery.watermark(), self.position.table.clone());
        let sink = &self.history()?.sink;
        let fence = delivery.assignment().map(|assignment| Fence::new(&table, sink, assignment));
        if let Some(fence) = &fence {
            fence.enter(link).await?;
        }
        // DDL commits by itself, so it all comes first.
        let (shapes, is_covered) = (delivery.shapes()?, self.position.covers(watermark));
        let registry =
            if shapes.is_empty() { Registry::default() } else { Registry::read(link).await? };
        for shape in shapes {
            let preparer = Preparer {
                settings: &self.settings,
                history: self.history()?,
                position_table: &table,
                registry: &registry,
                delivery,
                is_covered,
                is_known: self.tables.get(&shape.name.schema, &shape.name.table).is_some(),
            };
            let prepare = async |link: &mut Link| preparer.prepare(link, &shape).await;
            let table = match &fence {
                Some(fence) => fence.in_turn(link, prepare).await?,
                None => prepare(link).await?,
            };
            self.tables.insert(&shape.name, table);
            self.folder.note(&shape);
            self.run.crash_points.reach("mysql-prepared");
        }
        if !is_covered {
            self.find_later_writers(link, delivery).await?;
            let first_held = async |name: &TableName, keys: &[Row<'static>]| {
                Writer::new(link, self.table(name)?, delivery).first_held(keys).await
            };
            delivery.ownership().check_new_keys(delivery.batch, first_held).await?;
            if self.truncates_first {
                self.truncate_in_chunks(link, delivery).await?;
            }
        }
        let (mut changes, mut begun) = (0, false);
        let mut write = async |lines: &[&str]| {
            if !lines.is_empty() && !begun && !self.position.covers(watermark) {
                begun = match &fence {
                    Some(fence) => fence.begin(link).await.map(|()| true)?,
                    None => self.position.begin(link, watermark).await?,
                };
            }
            if begun {
                let attempt = async |part: &[&str]| self.attempt(link, delivery, part).await;
                changes += delivery.write_or_dead_letter(lines, attempt).await?;
            }
            anyhow::Ok(())
        };
        // First, as they may hold unique values that other rows need.
        for extra_rows in delivery.extra_rows() {
            let (name, images) = extra_rows?;
            let (schema, table) = (Value::from(&*name.schema), Value::from(&*name.table));
            let head = format!(r#"{{"op":"d","schema":{},"table":{}"#, schema.json(), table.json());
            let lines: Vec<_> =
                images.iter().map(|own| format!(r#"{head},"before":{}}}"#, own.row)).collect();
            write(&lines.iter().map(String::as_str).collect::<Vec<_>>()).await?;
        }
        for portion in delivery.portions() {
            write(&portion?.changes()?).await?;
        }
        if begun {
            self.run.crash_points.reach("mysql-written");
            link.connection.query_drop("COMMIT").await?;
            self.run.crash_points.reach("mysql-committed");
        }
        match &fence {
            Some(fence) => fence.leave(link).await,
            None if begun => self.position.committed(watermark),
            None => {}
        }
        Ok(changes)
    }

    /// Another pipeline may have begun to write to a table since this one prepared it.
    async fn find_later_writers(&self, link: &mut Link, delivery: &Delivery<'_>) -> Result<()> {
        let history = self.history()?;
        if history.is_shared || self.settings.options.policy.scope.is_some() {
            return Ok(());
        }
        let registry = Registry::read_others(link, &self.position.table, &history.pipeline).await?;
        for table in self.tables.values().filter(|table| !table.has_other_writers.get()) {
            let others = prepare::other_writers(&registry, &table.name, history);
            if !others.is_empty() {
                delivery.ownership().note_others(&table.shape.name, &others, delivery.batch)?;
                table.has_other_writers.set(true);
            }
        }
        Ok(())
    }

    async fn truncate_in_chunks(&self, link: &mut Link, delivery: &Delivery<'_>) -> Result<()> {
        for portion in delivery.portions() {
            for event in delivery.events(&portion?.changes()?) {
                let event = event?;
                if event.op == Op::Truncate {
                    let mut writer = Writer::new(link, self.table(&event.table_name())?, delivery);
                    writer.truncate_in_chunks(&event.scope()?.unwrap_or_default()).await?;
                }
            }
        }
        Ok(())
    }

    /// With dead letters, it writes all of the lines or none.
    async fn attempt(
        &self,
        link: &mut Link,
        delivery: &Delivery<'_>,
        lines: &[&str],
    ) -> Result<u64> {
        let fold = |lines| self.folder.fold(delivery.events(lines));
        // Rows that trade unique values must be folded together.
        let may_split = lines.len() > 2 * LEAD && !self.tables.values().any(|own| own.can_clash);
        if may_split && !delivery.sets_aside() {
            let (lead, rest) = lines.split_at(LEAD);
            let (changes, rest) =
                join(self.apply(link, delivery, fold(lead)?), async { fold(rest) }).await;
            return Ok(changes? + self.apply(link, delivery, rest?).await?);
        }
        let folded = fold(lines)?;
        if !delivery.sets_aside() {
            return self.apply(link, delivery, folded).await;
        }
        link.connection.query_drop("SAVEPOINT attempt").await?;
        let outcome = self.apply(link, delivery, folded).await;
        if outcome.as_ref().is_err_and(|error| error.is::<cdc_sink_kit::RowRejected>()) {
            link.connection.query_drop("ROLLBACK TO SAVEPOINT attempt").await?;
        }
        outcome
    }

    async fn apply(
        &self,
        link: &mut Link,
        delivery: &Delivery<'_>,
        folded: Compacted<'_>,
    ) -> Result<u64> {
        for (name, steps) in &folded.tables {
            let table = self.table(name)?;
            let written = Writer::new(link, table, delivery).apply(steps).await;
            written.with_context(|| format!("cannot write to {}", table.name))?;
        }
        Ok(folded.changes)
    }
}
