//! Deletes or updates all of the pipeline's rows in a table, and leaves other writers' rows alone.

use anyhow::{Result, ensure};
use cdc_core::RESYNC;
use cdc_sink_kit::ownership::check_no_unknown_rows;
use plugin_sdk::Row;

use crate::catalog::count_rows;
use crate::dialect::Dialect;
use crate::mapping::ColumnMapping;
use crate::sql::{self, key_equals, key_in};
use crate::writer::TableWriter;

/// The rows in each transaction of a truncate that is too large for one.
const TRUNCATE_CHUNK_ROWS: u64 = 2_000;

impl<D: Dialect> TableWriter<'_, D> {
    /// Uses DELETE, as TRUNCATE may commit, which would separate the rows from their position.
    pub async fn truncate(&mut self, scope: &Row<'_>) -> Result<()> {
        let (table, ownership) = (self.table, self.delivery.ownership());
        self.delete_own_rows(scope, None).await?;
        let (condition, values) = self.scope_condition(scope)?;
        let count_left =
            async || count_rows(self.connection, &table.name, &condition, values).await;
        ownership.check_truncated(&table.shape.name, count_left).await
    }

    /// Runs outside a transaction, before the batch that has the truncate. It is safe to repeat.
    pub async fn truncate_in_chunks(&mut self, scope: &Row<'_>) -> Result<()> {
        while self.delete_own_rows(scope, Some(TRUNCATE_CHUNK_ROWS)).await? == TRUNCATE_CHUNK_ROWS
            && !self.is_owned_by_key()
        {}
        Ok(())
    }

    /// Follows the renaming of a column that other pipelines still write. Both names are quoted.
    pub async fn move_values(&mut self, old: &str, new: &str) -> Result<()> {
        let table = self.table;
        ensure!(
            !self.delivery.ownership().may_lack_keys(&table.shape.name)?,
            "the source has renamed {old} to {new}, and this pipeline cannot tell its rows in {} from \
             other pipelines' to move their values; {RESYNC}",
            table.name
        );
        // The other columns are set to themselves, or one with ON UPDATE would get the current time.
        let others = table.columns.iter().filter(|column| column.quoted != new);
        let kept: String = others.map(|column| format!(", {0} = {0}", column.quoted)).collect();
        let update = format!("UPDATE {} SET {new} = {old}, {old} = NULL{kept}", table.quoted);
        let scope = table.policy.owned_scope.clone().unwrap_or_default();
        let has_value = |condition| format!("{condition} AND {old} IS NOT NULL");
        self.execute_on_own_rows(&update, &scope, has_value).await.map(drop)
    }

    async fn delete_own_rows(&mut self, scope: &Row<'_>, limit: Option<u64>) -> Result<u64> {
        let table = self.table;
        let delete = format!("DELETE FROM {}", table.quoted);
        let limited = |condition: String| match limit {
            Some(rows) => table.limited(&condition, rows),
            None => condition,
        };
        let count = self.execute_on_own_rows(&delete, scope, limited).await?;
        self.row_count_delta -= count.cast_signed();
        self.save_row_count().await.map(|()| count)
    }

    /// Gives `action` a `WHERE` clause, which `narrow` can restrict further, and returns the number
    /// of affected rows.
    async fn execute_on_own_rows(
        &mut self,
        action: &str,
        scope: &Row<'_>,
        narrow: impl Fn(String) -> String,
    ) -> Result<u64> {
        let (table, key) = (self.table, self.table.key());
        let (in_scope, values) = self.scope_condition(scope)?;
        let ownership = self.delivery.ownership();
        let Some(pages) =
            ownership.keys_to_truncate(self.delivery.batch, &table.shape.name, scope)?
        else {
            self.check_row_count().await?;
            return self.execute(format!("{action} WHERE {}", narrow(in_scope)), values, &[]).await;
        };
        let mut count = 0;
        for page in pages {
            // A key that the columns cannot hold is in no row, so it is skipped.
            let keys: Vec<_> = page?.iter().flat_map(|row| self.encode(&key, row)).collect();
            if !keys.is_empty() {
                let condition = narrow(format!("({}) AND {in_scope}", key_in(&key, keys.len())));
                let values = [keys.concat(), values.clone()].concat();
                count += self.execute(format!("{action} WHERE {condition}"), values, &[]).await?;
            }
        }
        Ok(count)
    }

    /// Whether the pipeline knows its rows by the keys that it has written.
    fn is_owned_by_key(&self) -> bool {
        self.table.policy.owned_scope.is_none() && !self.table.shape.key.is_empty()
    }

    /// A keyless table's rows are all the pipeline's if there are no more than it has written.
    async fn check_row_count(&mut self) -> Result<()> {
        let table = self.table;
        let Some(counter) = table.row_counter() else { return Ok(()) };
        self.save_row_count().await?;
        let written = counter.row_count(self.connection).await?;
        let all = count_rows(self.connection, &table.name, "TRUE", Vec::new()).await?;
        ensure!(
            all <= written || !table.has_other_writers.get(),
            "{} has no key, and other pipelines write to {} too, so its rows there cannot be told from \
             theirs. Give the sink of each pipeline its own `shard`, and a new target",
            table.shape.name,
            table.name
        );
        check_no_unknown_rows(
            &table.shape.name,
            &table.name.to_string(),
            all.saturating_sub(written),
        )
    }

    pub async fn save_row_count(&mut self) -> Result<()> {
        match (self.table.row_counter(), std::mem::take(&mut self.row_count_delta)) {
            (Some(counter), delta) if delta != 0 => {
                counter.add_to_row_count(self.connection, delta).await
            }
            _ => Ok(()),
        }
    }

    fn scope_condition(&self, scope: &Row<'_>) -> Result<(String, Vec<D::Value>)> {
        let columns = self.columns_in(scope);
        ensure!(
            columns.len() == scope.len(),
            "the scope of a truncate, {}, names a column that it lacks",
            scope.to_json()
        );
        let has_value = |column: &&ColumnMapping<D>| match column.is_key {
            // This form can use the index, and so locks no other shard's rows.
            true => key_equals(&[*column]),
            false => column.sql.identical.clone(),
        };
        let condition = if columns.is_empty() {
            "TRUE".into()
        } else {
            sql::join(&columns, " AND ", has_value)
        };
        Ok((condition, self.encode(&columns, scope)?))
    }
}
