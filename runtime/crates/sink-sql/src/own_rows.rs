//! Statements on all of the pipeline's rows in a table, which leave other writers' rows alone.

use anyhow::{Result, ensure};
use cdc_core::RESYNC;
use cdc_sink_kit::ownership::check_none_unknown;
use plugin_sdk::Row;

use crate::bind::{Binding, Bound};
use crate::writer::{Writer, any_key, list};

/// The rows in each transaction of a truncate that is too large for one.
const CHUNK_ROWS: u64 = 2_000;

impl Writer<'_> {
    /// TRUNCATE would commit, and so part the rows from their position.
    pub async fn truncate(&mut self, scope: &Row<'_>) -> Result<()> {
        let (table, ownership) = (self.table, self.delivery.ownership());
        self.delete_own_rows(scope, "").await?;
        let (condition, values) = self.in_scope(scope)?;
        let count_left = async || self.link.count(&table.name, &condition, values).await;
        ownership.check_truncated(&table.shape.name, count_left).await
    }

    /// Outside a transaction, before the batch that has the truncate. It can be repeated.
    pub async fn truncate_in_chunks(&mut self, scope: &Row<'_>) -> Result<()> {
        while self.delete_own_rows(scope, &format!(" LIMIT {CHUNK_ROWS}")).await? == CHUNK_ROWS
            && !self.has_written_keys()
        {}
        Ok(())
    }

    /// Follows a renamed column where other pipelines still write the old one. Both are quoted.
    pub async fn move_values(&mut self, old: &str, new: &str) -> Result<()> {
        let table = self.table;
        ensure!(
            !self.delivery.ownership().may_lack_keys(&table.shape.name)?,
            "the source has renamed {old} to {new}, and this pipeline cannot tell its rows in {} from \
             other pipelines' to move their values; {RESYNC}",
            table.name
        );
        // Or one with ON UPDATE would get the present time.
        let others = table.columns.iter().filter(|column| column.quoted != new);
        let kept: String = others.map(|column| format!(", {0} = {0}", column.quoted)).collect();
        let action =
            format!("UPDATE {} SET {new} = {old}, {old} = NULL{kept}", table.name.quoted());
        let scope = table.policy.scope.clone().unwrap_or_default();
        self.run_on_own_rows(&action, &scope, &format!(" AND {old} IS NOT NULL")).await.map(drop)
    }

    async fn delete_own_rows(&mut self, scope: &Row<'_>, limit: &str) -> Result<u64> {
        let action = format!("DELETE FROM {}", self.table.name.quoted());
        let count = self.run_on_own_rows(&action, scope, limit).await?;
        self.added_rows -= count.cast_signed();
        self.save_row_count().await.map(|()| count)
    }

    /// Returns the number of rows that it changed.
    async fn run_on_own_rows(
        &mut self,
        action: &str,
        scope: &Row<'_>,
        ending: &str,
    ) -> Result<u64> {
        let (table, key, (condition, values)) =
            (self.table, self.table.key(), self.in_scope(scope)?);
        let ownership = self.delivery.ownership();
        let Some(pages) = ownership.keys_in(self.delivery.batch, &table.shape.name, scope)? else {
            self.check_row_count().await?;
            self.run(format!("{action} WHERE {condition}{ending}"), values, &[]).await?;
            return Ok(self.link.connection.affected_rows());
        };
        let mut count = 0;
        for page in pages {
            // A key that its columns cannot hold is in no row.
            let keys: Vec<_> = page?.iter().flat_map(|row| self.bind(&key, row)).collect();
            if !keys.is_empty() {
                let statement = format!(
                    "{action} WHERE ({}) AND {condition}{ending}",
                    any_key(&key, keys.len())
                );
                self.run(statement, [keys.concat(), values.clone()].concat(), &[]).await?;
                count += self.link.connection.affected_rows();
            }
        }
        Ok(count)
    }

    fn has_written_keys(&self) -> bool {
        self.table.policy.scope.is_none() && !self.table.shape.key.is_empty()
    }

    /// A keyless table's rows are all the pipeline's if there are no more than it has written.
    async fn check_row_count(&mut self) -> Result<()> {
        let table = self.table;
        let Some(entry) = table.counted_in() else { return Ok(()) };
        self.save_row_count().await?;
        let (written, all) =
            (entry.rows(self.link).await?, self.link.count(&table.name, "TRUE", Vec::new()).await?);
        ensure!(
            all <= written || !table.has_other_writers.get(),
            "{} has no key, and other pipelines write to {} too, so its rows there cannot be told from \
             theirs. Give the sink of each pipeline its own `shard`, and a new target",
            table.shape.name,
            table.name
        );
        check_none_unknown(&table.shape.name, &table.name.to_string(), all.saturating_sub(written))
    }

    pub async fn save_row_count(&mut self) -> Result<()> {
        match (self.table.counted_in(), std::mem::take(&mut self.added_rows)) {
            (Some(entry), change) if change != 0 => entry.add_rows(self.link, change).await,
            _ => Ok(()),
        }
    }

    fn in_scope(&self, scope: &Row<'_>) -> Result<(String, Vec<Bound>)> {
        let columns = self.carried(scope);
        ensure!(
            columns.len() == scope.len(),
            "the scope of a truncate, {}, names a column that it lacks",
            scope.to_json()
        );
        let has_value = |column: &&Binding| match column.is_key {
            // This one can use the index, and so locks no other shard's rows.
            true => format!("{} = {}", column.quoted, column.placeholder()),
            false => column.identical(),
        };
        let condition =
            if columns.is_empty() { "TRUE".into() } else { list(&columns, " AND ", has_value) };
        Ok((condition, self.bind(&columns, scope)?))
    }
}
