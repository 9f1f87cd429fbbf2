//! Keeps out a worker that has lost a partition. The position table has a row for each, with the
//! epoch of its latest claim, and every transaction begins by writing those of its own.

use anyhow::{Result, ensure};
use cdc_core::event::{Assignment, Fenced};
use cdc_mysql_client as mysql_client;
use cdc_sink_kit::TransientError;
use mysql_async::Value;
use mysql_async::prelude::Queryable;
use xxhash_rust::xxh3::xxh3_128;

use crate::link::{Link, Name};
use crate::position::FORMAT;
use crate::watchdog;

const MODE: &str = "partition";
const NULL_IS_REFUSED: u16 = 1048;

pub struct Fence<'f> {
    table: &'f Name,
    assignment: &'f Assignment,
    /// For each partition, what its row has as `sink`, and as `position` for people.
    rows: Vec<(String, String)>,
}

impl<'f> Fence<'f> {
    pub fn new(table: &'f Name, sink: &str, assignment: &'f Assignment) -> Self {
        let row = |(topic, number): &(String, i32)| {
            let text = serde_json::json!({"sink": sink, "topic": topic, "partition": number});
            let digest = xxh3_128(format!("{sink}\n{topic}\n{number}").as_bytes());
            (format!("{digest:032x}"), text.to_string())
        };
        Self { table, assignment, rows: assignment.partitions.iter().map(row).collect() }
    }

    /// Ends the session of an earlier owner that is paused within a batch, and so holds locks.
    pub async fn enter(&self, link: &mut Link) -> Result<()> {
        let name =
            |(row, _): &(String, _)| format!("{} {} {row}", self.table, self.assignment.group);
        let names: Vec<String> = self.rows.iter().map(name).collect();
        if watchdog::try_locks(&mut link.connection, &names).await {
            return Ok(());
        }
        let query = format!(
            "SELECT 1 FROM {} WHERE `pipeline` = ? AND `mode` = '{MODE}' AND `sequence` > ? AND `sink` IN ({})",
            self.table.quoted(),
            vec!["?"; self.rows.len()].join(",")
        );
        let mut values = vec![Value::from(&self.assignment.group), self.assignment.epoch.into()];
        values.extend(self.rows.iter().map(|(row, _)| row.into()));
        if link.connection.exec_first::<u8, _, _>(query, values).await?.is_some() {
            return Err(Fenced.into());
        }
        for name in &names {
            watchdog::succeed(link, name).await;
        }
        Ok(())
    }

    /// Lets one worker at a time look at a table and alter it, or one could undo another's widening.
    pub async fn in_turn<T>(
        &self,
        link: &mut Link,
        work: impl AsyncFnOnce(&mut Link) -> Result<T>,
    ) -> Result<T> {
        let lock = watchdog::lock_of(&format!("{} {}", self.table, self.assignment.group));
        let has_turn = link.connection.query_first(format!("SELECT GET_LOCK({lock}, 10)")).await?;
        ensure!(
            has_turn == Some(Some(true)),
            TransientError("another worker is altering a table".into())
        );
        let outcome = work(link).await?;
        link.connection.query_drop(format!("DO RELEASE_LOCK({lock})")).await?;
        Ok(outcome)
    }

    pub async fn begin(&self, link: &mut Link) -> Result<()> {
        let Assignment { group, epoch, .. } = self.assignment;
        // A NULL fails the statement, which saves reading the rows back.
        let statement = format!(
            "INSERT INTO {} (`pipeline`, `mode`, `sink`, `format`, `lineage`, `sequence`, `position`) VALUES {} \
             ON DUPLICATE KEY UPDATE `sequence` = IF(`sequence` > VALUES(`sequence`), NULL, VALUES(`sequence`))",
            self.table.quoted(),
            vec![format!("(?, '{MODE}', ?, {FORMAT}, '', ?, ?)"); self.rows.len()].join(",")
        );
        let values = |(row, text): &(String, String)| -> [Value; 4] {
            [group.into(), row.into(), epoch.into(), text.into()]
        };
        link.connection.query_drop("BEGIN").await?;
        let values: Vec<Value> = self.rows.iter().flat_map(values).collect();
        link.connection.exec_drop(statement, values).await.map_err(|error| {
            let error = error.into();
            if mysql_client::code(&error) == Some(NULL_IS_REFUSED) { Fenced.into() } else { error }
        })
    }

    pub async fn leave(&self, link: &mut Link) {
        watchdog::release_locks(&mut link.connection).await;
    }
}
