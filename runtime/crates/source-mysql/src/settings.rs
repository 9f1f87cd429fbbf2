//! The `[source]` section for MySQL.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use cdc_core::config::{ConfigLocation, Secret, Section, TableSelector};
use cdc_mysql_client as mysql_client;
use cdc_mysql_client::POSITION_TABLE;
use cdc_source_kit::keys::{read_timeout, require_tables};
use cdc_source_kit::snapshot::Limits;
use jiff::SignedDuration;
use mysql_async::Opts;
use plugin_sdk::TableName;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::gtid::GtidSet;
use crate::place::Location;

const TIMEOUT: Duration = Duration::from_secs(30);
const SERVER_SCHEMAS: [&str; 4] = ["information_schema", "mysql", "performance_schema", "sys"];
const STARTS: &str = "`start` is \"snapshot\", \"latest\", { gtid = \"…\" } or \
    { file = \"binlog.000003\", position = 157 }";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Keys {
    /// `mysql://user:password@host:3306`
    url: Secret,
    user: Option<String>,
    password: Option<Secret>,
    ca_file: Option<PathBuf>,
    /// `"snapshot"`, `"latest"`, a GTID set, or a file and a position.
    #[schemars(with = "Option<serde_json::Value>")]
    start: Option<toml::Value>,
    /// How long the server may be silent, such as `"30s"`.
    #[schemars(with = "Option<String>")]
    timeout: Option<SignedDuration>,
    chunk_rows: Option<u32>,
    copy_connections: Option<u8>,
    #[serde(default)]
    allow_cascades: Vec<String>,
    #[serde(default)]
    allow_statements: Vec<String>,
    /// Tables whose virtual columns may depend on the time zone.
    #[serde(default)]
    allow_time_zones: Vec<String>,
    /// Tables that pt-online-schema-change and LHM copy whole, so that they need no new snapshot.
    #[serde(default)]
    trust_online_changes: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StartKeys {
    #[serde(alias = "gtids", alias = "gtid_set")]
    gtid: Option<String>,
    file: Option<String>,
    #[serde(alias = "pos")]
    position: Option<u32>,
}

pub enum Start {
    Snapshot,
    Latest,
    After(GtidSet),
    At(Location),
}

#[derive(Clone)]
pub struct Login {
    pub options: Opts,
    /// How long the server may be silent.
    pub timeout: Duration,
}

pub struct Settings {
    pub login: Login,
    pub tables: TableSelector,
    pub start: Start,
    pub copy: Limits,
    pub allow_cascades: Allowance,
    pub allow_statements: Allowance,
    pub allow_time_zones: Allowance,
    pub trust_online_changes: Allowance,
}

/// Table patterns, of which there may be none.
pub struct Allowance(Option<TableSelector>);

impl Settings {
    pub fn read(mut section: Section) -> Result<Self> {
        let place = section.location().clone();
        section.expand_variables(|_| true)?;
        let tables = TableSelector::take_from(&mut section)?;
        let keys: Keys = section.read()?;
        require_tables(&tables, &place)?;
        let authorities = keys.ca_file.map(|path| place.read_authorities(&path)).transpose();
        let who = (keys.user.as_deref(), keys.password.as_ref());
        let options = authorities.and_then(|own| mysql_client::login(&keys.url, who, own));
        let options = options.map_err(|error| place.locate(error))?;
        let start = keys.start.map_or(Ok(Start::Snapshot), read_start);
        Ok(Self {
            login: Login { options, timeout: read_timeout(keys.timeout, TIMEOUT, &place)? },
            tables,
            start: start.with_context(|| format!("{}: {STARTS}", place.of("start")))?,
            copy: Limits::new(keys.chunk_rows, keys.copy_connections, &place)?,
            allow_cascades: Allowance::new(&keys.allow_cascades, &place)?,
            allow_statements: Allowance::new(&keys.allow_statements, &place)?,
            allow_time_zones: Allowance::new(&keys.allow_time_zones, &place)?,
            trust_online_changes: Allowance::new(&keys.trust_online_changes, &place)?,
        })
    }
}

pub fn can_be_captured(name: &TableName) -> bool {
    !SERVER_SCHEMAS.contains(&&*name.schema) && !name.table.eq_ignore_ascii_case(POSITION_TABLE)
}

impl Allowance {
    fn new(patterns: &[String], place: &ConfigLocation) -> Result<Self> {
        let patterns: Vec<&str> = patterns.iter().map(String::as_str).collect();
        (!patterns.is_empty()).then(|| TableSelector::new(&patterns, place)).transpose().map(Self)
    }

    pub fn takes(&self, schema: &str, table: &str) -> bool {
        self.0.as_ref().is_some_and(|selector| selector.takes(schema, table))
    }
}

fn read_start(value: toml::Value) -> Result<Start> {
    let keys = match value.as_str().map(str::trim) {
        Some("snapshot") => return Ok(Start::Snapshot),
        Some("latest") => return Ok(Start::Latest),
        // Most likely a variable that is not set, where the empty set would mean the whole log.
        Some("") => bail!("it is empty"),
        Some(text) => return text.parse().map(Start::After),
        None => value.try_into().map_err(|error| anyhow::anyhow!("{}", error.message()))?,
    };
    match keys {
        StartKeys { gtid: Some(set), file: None, position: None } => set.parse().map(Start::After),
        StartKeys { gtid: None, file: Some(file), position: Some(offset) } => {
            ensure!(u64::from(offset) >= Location::START, "a file's first position is 4");
            Ok(Start::At(Location::new(file.trim(), offset.into())))
        }
        _ => bail!("it has other keys"),
    }
}
