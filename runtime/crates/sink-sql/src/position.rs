//! The row that says which batches the target holds.

use anyhow::{Context, Result, bail, ensure};
use cdc_core::RESYNC;
use cdc_core::event::Watermark;
use cdc_mysql_client::POSITION_TABLE;
use cdc_sink_kit::SinkHistory;
use mysql_async::Value;
use mysql_async::prelude::Queryable;

use crate::link::{Link, Name};

pub const FORMAT: u32 = 1;
const DEFINITION: &str = "`pipeline` VARCHAR(200) COLLATE utf8mb4_bin NOT NULL, \
    `mode` VARCHAR(16) NOT NULL, `sink` VARCHAR(200) COLLATE utf8mb4_bin NOT NULL, \
    `format` INT UNSIGNED NOT NULL, `lineage` VARCHAR(64) NOT NULL, \
    `sequence` BIGINT UNSIGNED NOT NULL, `position` LONGTEXT NOT NULL, \
    PRIMARY KEY (`pipeline`, `mode`, `sink`)";
const OWN_ROW: &str = "`pipeline` = ? AND `mode` = ? AND `sink` = ?";

pub struct Position {
    pub table: Name,
    key: Vec<Value>,
    lineage: String,
    sequence: u64,
}

impl Position {
    pub fn new(database: &str) -> Self {
        let table = Name { database: database.into(), table: POSITION_TABLE.into() };
        Self { table, key: Vec::new(), lineage: String::new(), sequence: 0 }
    }

    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    pub fn covers(&self, watermark: &Watermark) -> bool {
        self.sequence >= watermark.sequence
    }

    /// Returns the stored mark, once it is known to belong to the state folder's history.
    pub async fn verify(
        &mut self,
        link: &mut Link,
        history: &SinkHistory,
    ) -> Result<Option<Watermark>> {
        let exists;
        (self.table, exists) = link.locate(&self.table).await?;
        self.key = vec![
            history.pipeline.as_str().into(),
            history.mode.into(),
            history.sink.as_str().into(),
        ];
        self.lineage.clone_from(&history.lineage);
        let stored = if exists { self.read(link).await? } else { None };
        let stored = stored
            .filter(|(_, watermark)| watermark.sequence > 0 && history.takes_over_at.is_none());
        let table = &self.table;
        ensure!(
            stored.as_ref().is_none_or(|(lineage, _)| *lineage == self.lineage),
            "{table} says that {} was last run from another state folder, so the target has rows \
             that this one knows nothing of. Bring that folder back, give this pipeline another \
             `name`, or {RESYNC}",
            history.pipeline
        );
        let watermark = stored.map(|(_, watermark)| watermark);
        self.sequence = watermark.as_ref().map_or(0, |watermark| watermark.sequence);
        ensure!(
            self.sequence >= history.record.stored,
            "{table} is behind the checkpoint, so the target has lost rows: it was emptied, restored \
             from a backup, or is another server. Go back to the right target, or {RESYNC}"
        );
        Ok(watermark)
    }

    pub async fn create_table(&mut self, link: &mut Link) -> Result<()> {
        let exists;
        (self.table, exists) = link.locate(&self.table).await?;
        if !exists {
            link.create(&self.table, DEFINITION).await?;
            // The server may keep a new database's name in lower case.
            (self.table, _) = link.locate(&self.table).await?;
        }
        Ok(())
    }

    /// Verifies, and makes sure that the pipeline has its row.
    pub async fn open(
        &mut self,
        link: &mut Link,
        history: &SinkHistory,
    ) -> Result<Option<Watermark>> {
        let watermark = self.verify(link, history).await?;
        if watermark.is_none() {
            self.create_table(link).await?;
            let table = &self.table;
            if let Some(watermark) = &history.takes_over_at {
                let statement =
                    format!("REPLACE INTO {} VALUES (?, ?, ?, {FORMAT}, ?, ?, ?)", table.quoted());
                let values = [
                    self.lineage.as_str().into(),
                    watermark.sequence.into(),
                    watermark.position.to_string().into(),
                ];
                link.connection.exec_drop(statement, [&self.key[..], &values].concat()).await?;
                self.committed(watermark);
                return Ok(None);
            }
            let statement = format!(
                "INSERT INTO {} (`pipeline`, `mode`, `sink`, `format`, `lineage`, `sequence`, `position`) \
                 VALUES (?, ?, ?, {FORMAT}, ?, 0, 'null') \
                 ON DUPLICATE KEY UPDATE `lineage` = IF(`sequence` = 0, VALUES(`lineage`), `lineage`)",
                table.quoted()
            );
            link.connection
                .exec_drop(statement, [&self.key[..], &[self.lineage.as_str().into()]].concat())
                .await?;
        }
        Ok(watermark)
    }

    /// Begins the batch's transaction by moving the position, which locks out any other writer.
    /// Returns false where the batch is there already, as when the answer to a COMMIT was lost.
    pub async fn begin(&mut self, link: &mut Link, watermark: &Watermark) -> Result<bool> {
        link.connection.query_drop("BEGIN").await?;
        let statement = format!(
            "UPDATE {} SET `sequence` = ?, `position` = ? WHERE `lineage` = ? AND `sequence` = ? AND {OWN_ROW}",
            self.table.quoted()
        );
        let values: [Value; 4] = [
            watermark.sequence.into(),
            watermark.position.to_string().into(),
            self.lineage.as_str().into(),
            self.sequence.into(),
        ];
        link.connection.exec_drop(statement, [&values[..], &self.key].concat()).await?;
        if link.connection.affected_rows() == 1 {
            return Ok(true);
        }
        link.connection.query_drop("ROLLBACK").await?;
        match self.read(link).await? {
            Some((lineage, stored)) if lineage == self.lineage && stored == *watermark => {
                self.committed(watermark)
            }
            _ => bail!(
                "the position in {} has changed under this run: another process runs the same \
                 pipeline, or the server has lost commits. Stop the other one and run again, or {RESYNC}",
                self.table
            ),
        }
        Ok(false)
    }

    pub fn committed(&mut self, watermark: &Watermark) {
        self.sequence = watermark.sequence;
    }

    /// The lock makes it wait for a COMMIT that a lost connection left under way.
    async fn read(&self, link: &mut Link) -> Result<Option<(String, Watermark)>> {
        let table = &self.table;
        let query = format!(
            "SELECT `format`, `lineage`, `sequence`, `position` FROM {} WHERE {OWN_ROW} FOR UPDATE",
            table.quoted()
        );
        let row: Option<mysql_async::Row> =
            link.connection.exec_first(query, self.key.clone()).await?;
        let Some(row) = row else { return Ok(None) };
        let damaged =
            || format!("the position in {table} is damaged; delete its row, and {RESYNC}");
        let (format, lineage, sequence, position): (u32, String, u64, String) =
            mysql_async::from_row_opt(row).with_context(damaged)?;
        ensure!(
            format <= FORMAT,
            "{table} has format {format}, from a newer cdc-run; run that release"
        );
        let position = serde_json::from_str(&position).with_context(damaged)?;
        Ok(Some((lineage, Watermark { sequence, position })))
    }
}
