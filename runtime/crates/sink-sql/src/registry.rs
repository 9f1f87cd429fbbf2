//! Which pipelines write to each table. The position table has a row for each pair, with the
//! mode `target`, the table as `sink`, and the writer's scope as `lineage`. For a keyless table,
//! `position` counts the rows that the pipeline has in it.

use std::collections::HashMap;

use anyhow::Result;
use cdc_mysql_client as mysql_client;
use cdc_mysql_client::POSITION_TABLE;
use cdc_sink_kit::ownership::TargetWriter;
use mysql_async::Value;
use mysql_async::prelude::Queryable;

use crate::link::{Link, Name};
use crate::position::FORMAT;

const OWN_ROW: &str = "`mode` = 'target' AND `pipeline` = ? AND `sink` = ?";

/// The entries of every position table that the user can read, since pipelines that share a
/// table may name different databases in their URLs.
#[derive(Default)]
pub struct Registry(HashMap<String, Vec<Registered>>);

pub struct Registered {
    pub entry: Entry,
    pub writer: TargetWriter,
    pub rows: u64,
}

/// Names one row of a position table.
#[derive(Clone, PartialEq)]
pub struct Entry {
    table: Name,
    pipeline: String,
    target: String,
}

impl Registry {
    pub async fn read(link: &mut Link) -> Result<Self> {
        let listing = format!(
            "SELECT TABLE_SCHEMA FROM information_schema.TABLES WHERE TABLE_NAME = '{POSITION_TABLE}'"
        );
        let mut registry = Self::default();
        for database in link.connection.query(listing).await? {
            match registry.add(link, &Name { database, table: POSITION_TABLE.into() }, "").await {
                Err(error) if is_out_of_reach(&error) => {}
                outcome => outcome?,
            }
        }
        Ok(registry)
    }

    /// The other pipelines' entries in one position table, which is cheap enough for each batch.
    pub async fn read_others(link: &mut Link, table: &Name, pipeline: &str) -> Result<Self> {
        let mut registry = Self::default();
        registry.add(link, table, pipeline).await.map(|()| registry)
    }

    pub fn of(&self, target: &Name) -> impl Iterator<Item = &Registered> + Clone + use<'_> {
        self.0.get(&target.to_string()).into_iter().flatten()
    }

    async fn add(&mut self, link: &mut Link, table: &Name, left_out: &str) -> Result<()> {
        let query = format!(
            "SELECT `pipeline`, `sink`, `lineage`, CAST(`position` AS UNSIGNED) FROM {} \
             WHERE `mode` = 'target' AND `pipeline` <> ?",
            table.quoted()
        );
        let rows: Vec<(String, String, String, u64)> =
            link.connection.exec(query, (left_out,)).await?;
        for (pipeline, target, scope, rows) in rows {
            self.0.entry(target.clone()).or_default().push(Registered {
                entry: Entry { table: table.clone(), pipeline: pipeline.clone(), target },
                writer: TargetWriter { pipeline, scope },
                rows,
            });
        }
        Ok(())
    }
}

/// Whether a position table has just been dropped, or is another user's.
pub fn is_out_of_reach(error: &anyhow::Error) -> bool {
    matches!(mysql_client::code(error), Some(1044 | 1049 | 1142 | 1143 | 1146))
}

impl Entry {
    pub fn new(position_table: &Name, pipeline: &str, target: &Name) -> Self {
        Self {
            table: position_table.clone(),
            pipeline: pipeline.into(),
            target: target.to_string(),
        }
    }

    pub async fn write(&self, link: &mut Link, scope: &str, rows: u64) -> Result<()> {
        let statement = format!(
            "REPLACE INTO {} (`pipeline`, `sink`, `mode`, `format`, `lineage`, `sequence`, `position`) \
             VALUES (?, ?, 'target', {FORMAT}, ?, 0, ?)",
            self.table.quoted()
        );
        let values = (&self.pipeline, &self.target, scope, rows.to_string());
        Ok(link.connection.exec_drop(statement, values).await?)
    }

    pub async fn delete(&self, link: &mut Link) -> Result<()> {
        let statement = format!("DELETE FROM {} WHERE {OWN_ROW}", self.table.quoted());
        Ok(link.connection.exec_drop(statement, self.key()).await?)
    }

    pub async fn rows(&self, link: &mut Link) -> Result<u64> {
        let query = format!(
            "SELECT CAST(`position` AS UNSIGNED) FROM {} WHERE {OWN_ROW}",
            self.table.quoted()
        );
        Ok(link.connection.exec_first(query, self.key()).await?.unwrap_or(0))
    }

    pub async fn set_rows(&self, link: &mut Link, count: u64) -> Result<()> {
        self.update(link, "?", count.to_string().into()).await
    }

    /// Deletes of rows that were never counted cannot take it below 0.
    pub async fn add_rows(&self, link: &mut Link, change: i64) -> Result<()> {
        let sum = "GREATEST(0, CAST(`position` AS SIGNED) + CAST(? AS SIGNED))";
        self.update(link, sum, change.into()).await
    }

    async fn update(&self, link: &mut Link, count: &str, parameter: Value) -> Result<()> {
        let statement =
            format!("UPDATE {} SET `position` = {count} WHERE {OWN_ROW}", self.table.quoted());
        Ok(link.connection.exec_drop(statement, [vec![parameter], self.key()].concat()).await?)
    }

    fn key(&self) -> Vec<Value> {
        vec![self.pipeline.as_str().into(), self.target.as_str().into()]
    }
}
