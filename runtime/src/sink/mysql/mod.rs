//! A sink for MySQL, MariaDB and TiDB. Each batch is one transaction, with its position in it.

mod bind;
mod create;
mod evolve;
mod json;
mod layout;
mod link;
mod position;
mod table;
mod writer;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use mysql_async::Opts;
use mysql_async::prelude::Queryable;
use plugin_sdk::{Shape, TableMap, TableName};
use serde::Deserialize;

use self::link::{Link, Name};
use self::position::Position;
use self::table::Table;
use self::writer::Writer;
use super::fold::Folder;
use super::options::Options;
use super::{Built, Delivery, History, Sink, Target};
use crate::START_OVER;
use crate::checkpoint::SinkRecord;
use crate::config::Secret;
use crate::event::Mark;
use crate::mysql_client::{self, POSITION_TABLE};

/// Holds the position table where the settings name no single database.
const OWN_DATABASE: &str = "cdc_run";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Keys {
    url: Secret,
    user: Option<String>,
    password: Option<Secret>,
    database: Option<String>,
    table: Option<String>,
    #[serde(default)]
    allow_rounding: bool,
}

/// How source tables and values become the target's.
#[derive(Clone)]
struct Settings {
    database: String,
    table: String,
    allow_rounding: bool,
    options: Options,
}

struct Mysql {
    server: Opts,
    settings: Settings,
    link: Option<Link>,
    position: Position,
    record: SinkRecord,
    tables: TableMap<Table>,
    folder: Folder,
}

pub fn build(keys: Keys, options: Options) -> Result<Built> {
    let Keys { url, user, password, database, table, allow_rounding } = keys;
    let server = mysql_client::login(&url, user.as_deref(), password.as_ref())?;
    let in_url = server.db_name().filter(|name| !name.is_empty());
    let fixed = in_url.or(database.as_deref().filter(|name| !name.contains('{')));
    let position = Position::new(fixed.unwrap_or(OWN_DATABASE));
    let database = database.as_deref().or(in_url).unwrap_or("{schema}").to_owned();
    let table = table.unwrap_or_else(|| "{table}".into());
    TableName::check_template(&database).context("`database`")?;
    TableName::check_template(&table).context("`table`")?;
    options.types().try_for_each(create::check_type)?;

    let settings = Settings { database, table, allow_rounding, options };
    let (naming, address) = (settings.clone(), mysql_client::address(&server));
    let target_of = move |shape: &Shape| {
        let name = naming.target(&shape.name);
        let reserved = name.table.eq_ignore_ascii_case(POSITION_TABLE);
        ensure!(!reserved, "{} would land in {name}, which holds the position", shape.name);
        Ok(Target { server: address.clone(), name: name.to_string() })
    };
    let (record, tables, folder) = Default::default();
    let sink = Mysql { server, settings, link: None, position, record, tables, folder };
    Ok((Box::new(sink), Some(Box::new(target_of))))
}

impl Settings {
    fn target(&self, source: &TableName) -> Name {
        let spelt =
            TableName::new(&self.options.spell(&source.schema), &self.options.spell(&source.table));
        Name { database: spelt.fill(&self.database), table: spelt.fill(&self.table) }
    }
}

#[async_trait(?Send)]
impl Sink for Mysql {
    async fn check(&mut self, history: Option<&History>) -> Result<()> {
        let mut link = Link::connect(&self.server).await?;
        if let Some(history) = history {
            self.position.verify(&mut link, history).await?;
        }
        Ok(())
    }

    async fn server(&mut self) -> Result<Option<String>> {
        let mut link = Link::connect(&self.server).await?;
        Ok(Some(mysql_client::identity(&mut link.connection).await?))
    }

    async fn open(&mut self, history: History) -> Result<Option<Mark>> {
        let link = self.link.insert(Link::connect(&self.server).await?);
        let mark = self.position.open(link, &history).await?;
        self.record = history.record;
        Ok(mark)
    }

    async fn write(&mut self, delivery: &Delivery) -> Result<u64> {
        // After a fault the connection is dropped, which rolls the transaction back.
        let mut link = match self.link.take() {
            Some(link) => link,
            None => Link::connect(&self.server).await.map_err(link::judge)?,
        };
        let changes = self.write_through(&mut link, delivery).await.map_err(link::judge)?;
        self.link = Some(link);
        Ok(changes)
    }

    fn stored(&self) -> u64 {
        self.position.sequence()
    }
}

impl Mysql {
    async fn write_through(&mut self, link: &mut Link, delivery: &Delivery<'_>) -> Result<u64> {
        let mark = delivery.mark();
        // DDL commits by itself, so it all comes first.
        for shape in delivery.shapes() {
            let table = self.prepare(link, shape, self.position.covers(mark)).await?;
            self.tables.insert(&shape.name, table);
        }
        self.folder.begin(delivery);
        let (mut changes, mut begun) = (0, false);
        for portion in delivery.portions() {
            let portion = portion?;
            let folded = self.folder.fold(&portion)?;
            if folded.changes > 0 && !begun && !self.position.covers(mark) {
                begun = self.position.begin(link, mark).await?;
            }
            if !begun {
                continue;
            }
            changes += folded.changes;
            for (name, steps) in &folded.tables {
                let table = self.tables.get(&name.schema, &name.table);
                let table = table.with_context(|| format!("{name} came before its shape"))?;
                let written = Writer { link, table }.apply(steps).await;
                written.with_context(|| format!("cannot write to {}", table.name))?;
            }
        }
        if begun {
            link.connection.query_drop("COMMIT").await?;
            self.position.committed(mark);
        }
        Ok(changes)
    }

    /// Makes the target fit `shape`. Where the batch is `covered`, an earlier run has written it.
    async fn prepare(&self, link: &mut Link, shape: &Shape, covered: bool) -> Result<Table> {
        let wanted = self.settings.target(&shape.name);
        let (name, exists) = link.locate(&wanted).await?;
        if !exists {
            let known = self.tables.get(&shape.name.schema, &shape.name.table).is_some();
            ensure!(
                !covered && !known && !self.record.targets.contains(&wanted.to_string()),
                "{wanted} is gone, and with it the rows written so far. Put it back, or {START_OVER}"
            );
            if let Some(old) = &shape.renamed_from {
                let old = self.settings.target(&TableName::new(&shape.name.schema, old));
                anyhow::bail!(
                    "the source renamed a table to {}. Do the same in the target, and run again: \
                     RENAME TABLE {} TO {}",
                    shape.name,
                    old.quoted(),
                    name.quoted()
                );
            }
            link.create(
                &name,
                &create::definition(shape, &self.settings.options, link.key_collation)?,
            )
            .await?;
        }
        let layout = layout::Layout::read(link, &name).await?;
        if exists && !covered {
            evolve::check_not_stale(link, &name, &layout, shape).await?;
        }
        let layout = evolve::fit(link, &name, layout, shape, &self.settings.options).await?;
        Table::new(name, shape, &layout, &self.settings)
    }
}
