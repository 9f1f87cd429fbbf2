//! Reads and advances the sink's row in the position table, which says what the target holds.

use anyhow::{Context, Result, bail, ensure};
use cdc_core::RESYNC;
use cdc_core::event::BatchEnd;
use cdc_sink_kit::SinkStartState;

use crate::catalog::{self, TargetName};
use crate::dialect::Scalar::{self, Text, Unsigned};
use crate::dialect::{Dialect, POSITION_FORMAT, Sql};
use crate::sql::on_position_table;

const KEY_CONDITION: &str = "`pipeline` = ? AND `mode` = ? AND `sink` = ?";

pub struct StoredPosition {
    pub table: TargetName,
    /// The parameters of `KEY_CONDITION`.
    key: [String; 3],
    lineage: String,
    sequence: u64,
}

impl StoredPosition {
    pub fn new(schema: &str, table: &str) -> Self {
        let table = TargetName { schema: schema.into(), table: table.into() };
        Self { table, key: Default::default(), lineage: String::new(), sequence: 0 }
    }

    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    /// Whether the target already holds the batch that ends at `batch_end`.
    pub fn covers(&self, batch_end: &BatchEnd) -> bool {
        self.sequence >= batch_end.sequence
    }

    /// Returns the stored batch end, after checking that it belongs to the state folder's history.
    pub async fn verify(
        &mut self,
        connection: &mut impl Dialect,
        start_state: &SinkStartState,
    ) -> Result<Option<BatchEnd>> {
        let exists;
        (self.table, exists) = catalog::locate(connection, &self.table).await?;
        self.key =
            [start_state.pipeline.clone(), start_state.mode.into(), start_state.sink.clone()];
        self.lineage.clone_from(&start_state.lineage);
        let stored = if exists { self.read(connection).await? } else { None };
        let stored = stored
            .filter(|(_, batch_end)| batch_end.sequence > 0 && start_state.takes_over_at.is_none());
        let table = &self.table;
        ensure!(
            stored.as_ref().is_none_or(|(lineage, _)| *lineage == self.lineage),
            "{table} says that {} was last run from another state folder, so the target has rows \
             that this one knows nothing of. Bring that folder back, give this pipeline another \
             `name`, or {RESYNC}",
            start_state.pipeline
        );
        let batch_end = stored.map(|(_, batch_end)| batch_end);
        self.sequence = batch_end.as_ref().map_or(0, |batch_end| batch_end.sequence);
        ensure!(
            self.sequence >= start_state.record.stored,
            "{table} is behind the checkpoint, so the target has lost rows: it was emptied, restored \
             from a backup, or is another server. Go back to the right target, or {RESYNC}"
        );
        Ok(batch_end)
    }

    pub async fn create_table<D: Dialect>(&mut self, connection: &mut D) -> Result<()> {
        let exists;
        (self.table, exists) = catalog::locate(connection, &self.table).await?;
        if !exists {
            let definition = D::sql(Sql::PositionTableDefinition);
            catalog::create_table(connection, &self.table, &definition).await?;
            // The server may keep a new schema's name in lower case.
            (self.table, _) = catalog::locate(connection, &self.table).await?;
        }
        Ok(())
    }

    /// Verifies the sink's row, and creates it if it is missing.
    pub async fn open<D: Dialect>(
        &mut self,
        connection: &mut D,
        start_state: &SinkStartState,
    ) -> Result<Option<BatchEnd>> {
        if let Some(batch_end) = self.verify(connection, start_state).await? {
            return Ok(Some(batch_end));
        }
        self.create_table(connection).await?;
        let table = &self.table.quoted::<D>();
        let mut values = [&self.key()[..], &[Text(&self.lineage)]].concat();
        if let Some(batch_end) = &start_state.takes_over_at {
            let position = batch_end.position.to_string();
            values.extend([Unsigned(batch_end.sequence), Text(&position)]);
            connection.query(&D::sql(Sql::ReplacePosition { table }), &values).await?;
            self.mark_committed(batch_end);
        } else {
            connection.query(&D::sql(Sql::InitializePosition { table }), &values).await?;
        }
        Ok(None)
    }

    /// Begins the batch's transaction by advancing the position, which locks out any other writer.
    /// Returns false if the target has the batch already, as when the reply to a COMMIT was lost.
    pub async fn begin<D: Dialect>(
        &mut self,
        connection: &mut D,
        batch_end: &BatchEnd,
    ) -> Result<bool> {
        connection.query("BEGIN", &[]).await?;
        let template = format!(
            "UPDATE {{table}} SET `sequence` = ?, `position` = ? WHERE `lineage` = ? AND `sequence` = ? AND {KEY_CONDITION}"
        );
        let position = batch_end.position.to_string();
        let new = [Unsigned(batch_end.sequence), Text(&position)];
        let values =
            [&new[..], &[Text(&self.lineage), Unsigned(self.sequence)], &self.key()].concat();
        let statement = on_position_table::<D>(&self.table, &template);
        if connection.query(&statement, &values).await?.affected_rows == 1 {
            return Ok(true);
        }
        connection.query("ROLLBACK", &[]).await?;
        match self.read(connection).await? {
            Some((lineage, stored)) if lineage == self.lineage && stored == *batch_end => {
                self.mark_committed(batch_end)
            }
            _ => bail!(self.changed_error()),
        }
        Ok(false)
    }

    /// Begins a repair's transaction, which locks the position and leaves it as it is.
    pub async fn begin_repair<D: Dialect>(&self, connection: &mut D) -> Result<()> {
        connection.query("BEGIN", &[]).await?;
        let stored = self.read(connection).await?;
        ensure!(
            stored.is_some_and(
                |(lineage, end)| lineage == self.lineage && end.sequence == self.sequence
            ),
            self.changed_error()
        );
        Ok(())
    }

    fn changed_error(&self) -> String {
        format!(
            "the position in {} has changed under this run: another process runs the same pipeline, \
             or the server has lost commits. Stop the other one and run again, or {RESYNC}",
            self.table
        )
    }

    pub fn mark_committed(&mut self, batch_end: &BatchEnd) {
        self.sequence = batch_end.sequence;
    }

    /// Returns the row's lineage and batch end. FOR UPDATE makes it wait for a COMMIT that a lost
    /// connection left in progress.
    async fn read<D: Dialect>(&self, connection: &mut D) -> Result<Option<(String, BatchEnd)>> {
        let table = &self.table;
        let template = format!(
            "SELECT `format`, `lineage`, `sequence`, `position` FROM {{table}} WHERE {KEY_CONDITION} FOR UPDATE"
        );
        let output =
            connection.query(&on_position_table::<D>(table, &template), &self.key()).await?;
        let Some(row) = output.rows.first() else { return Ok(None) };
        let damaged =
            || format!("the position in {table} is damaged; delete its row, and {RESYNC}");
        let [format, lineage, sequence, position] = &row[..] else { bail!(damaged()) };
        let format: u32 = format.parse().with_context(damaged)?;
        let sequence = sequence.parse().with_context(damaged)?;
        ensure!(
            format <= POSITION_FORMAT,
            "{table} has format {format}, from a newer cdc-run; run that release"
        );
        let position = serde_json::from_str(position).with_context(damaged)?;
        Ok(Some((lineage.clone(), BatchEnd { sequence, position })))
    }

    fn key(&self) -> [Scalar<'_>; 3] {
        self.key.each_ref().map(|part| Text(part))
    }
}
