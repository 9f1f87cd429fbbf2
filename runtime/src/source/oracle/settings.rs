//! The `[source]` section for Oracle.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::SignedDuration;
use serde::Deserialize;

use crate::config::{Secret, Section, Selector};

/// One fetch may have to scan a whole window of logs before it finds a row.
const TIMEOUT: Duration = Duration::from_secs(600);
/// Seconds of work, so that a chunk is done long before its undo is gone.
const CHUNK_ROWS: u32 = 100_000;
const COPY_CONNECTIONS: u8 = 4;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    connect: Option<String>,
    pdb: Option<String>,
    user: Option<String>,
    password: Option<Secret>,
    start: Option<Start>,
    timeout: Option<SignedDuration>,
    chunk_rows: Option<u32>,
    copy_connections: Option<u8>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Start {
    Snapshot,
    Latest,
    Scn(u64),
}

pub struct Settings {
    pub login: Login,
    pub tables: Selector,
    pub start: Start,
    pub chunk_rows: u32,
    pub copy_connections: usize,
}

#[derive(Clone)]
pub struct Login {
    pub connect: String,
    pub pdb: Option<String>,
    pub user: String,
    pub password: Secret,
    /// For one round trip.
    pub timeout: Duration,
}

impl Settings {
    pub fn read(mut section: Section) -> Result<Self> {
        let place = section.place().clone();
        section.expand_variables(|_| true)?;
        let (tables, keys) = read_keys(section)?;
        let missing = |key: &str| {
            format!(
                "{place}: the source has no `{key}`. To read a capture instead, use --replay FILE"
            )
        };
        let given = |text: Option<String>| {
            text.map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
        };
        let connect = given(keys.connect).with_context(|| missing("connect"))?;
        // As a JDBC job has it.
        let connect = connect.strip_prefix("jdbc:oracle:thin:@").unwrap_or(&connect).to_owned();
        // Messages name the address. A descriptor may hold an @ in a certificate's name.
        ensure!(
            connect.starts_with('(') || !connect.contains('@'),
            "{}: `connect` is host:port/service; give `user` and `password` as keys of their own",
            place.of("connect")
        );
        let timeout = keys.timeout.map_or(Ok(TIMEOUT), Duration::try_from).unwrap_or_default();
        ensure!(
            (1..=86_400_000).contains(&timeout.as_millis()),
            "{}: `timeout` must be from 1ms to 24h",
            place.of("timeout")
        );
        let chunk_rows = keys.chunk_rows.unwrap_or(CHUNK_ROWS);
        ensure!(chunk_rows > 0, "{}: `chunk_rows` must be 1 or more", place.of("chunk_rows"));
        let connections = keys.copy_connections.unwrap_or(COPY_CONNECTIONS);
        ensure!(
            (1..=32).contains(&connections),
            "{}: `copy_connections` must be from 1 to 32",
            place.of("copy_connections")
        );
        let login = Login {
            connect,
            pdb: given(keys.pdb).map(|name| name.to_uppercase()),
            user: given(keys.user).with_context(|| missing("user"))?,
            password: (keys.password.filter(|password| !password.reveal().is_empty()))
                .with_context(|| missing("password"))?,
            timeout,
        };
        let start = keys.start.unwrap_or(Start::Snapshot);
        Ok(Self { login, tables, start, chunk_rows, copy_connections: connections.into() })
    }

    /// For a replay, which checks the other keys and does not need them.
    pub fn read_tables(mut section: Section) -> Result<Selector> {
        section.expand_variables(|key| key == "tables")?;
        Ok(read_keys(section)?.0)
    }
}

fn read_keys(mut section: Section) -> Result<(Selector, Keys)> {
    let place = section.place().clone();
    let (tables, keys) = (Selector::take_from(&mut section)?, section.read()?);
    ensure!(
        !tables.takes_all(),
        "{place}: the source has no `tables`; for all of a schema, write [\"shop.*\"]"
    );
    Ok((tables, keys))
}
