//! Reads rows by their keys, within the batch's transaction.

use anyhow::{Result, bail};
use cdc_sink_kit::ComparableRow;
use cdc_sink_kit::fold::describe;
use plugin_sdk::Row;

use crate::image;
use crate::writer::{MOST_KEYS, Writer, any_key};

impl Writer<'_> {
    /// Stops where the first rows of a run were not stored as they were given. The catalog hides a
    /// table's triggers from a user who has no TRIGGER privilege.
    pub async fn check_stored(&mut self, rows: &[&Row<'_>]) -> Result<()> {
        let table = self.table;
        if rows.is_empty() || !table.awaits_read_back.get() {
            return Ok(());
        }
        let rows = &rows[..rows.len().min(MOST_KEYS)];
        let stored = self.read(rows).await?;
        for row in rows {
            let given = image::of_row(table, row);
            let fault = match stored.iter().find(|image| image.key == given.key) {
                Some(image) if image.row == given.row => continue,
                Some(image) => {
                    let (given, held) = (Row::parse(&given.row)?, Row::parse(&image.row)?);
                    let altered =
                        given.iter().filter(|(name, value)| held.exact(name) != Some(value));
                    let names: Vec<&str> = altered.map(|(name, _)| name).collect();
                    format!("with another value in {}", names.join(", "))
                }
                None => "under another key".into(),
            };
            bail!(
                "it stores {} {fault}, so a trigger or a column's definition alters rows. Remove that, \
                 and run again; or if it is meant, set allow_triggers = true on the sink",
                describe(&table.shape, row)
            );
        }
        table.awaits_read_back.set(false);
        Ok(())
    }

    /// The place of the first of these keys under which the table has another writer's row.
    pub async fn first_held(&mut self, keys: &[Row<'_>]) -> Result<Option<usize>> {
        let (table, ownership) = (self.table, self.delivery.ownership());
        for held in self.read(&keys.iter().collect::<Vec<_>>()).await? {
            let place = keys.iter().position(|key| image::of_row(table, key).key == held.key);
            // Under some collations the row is found by another spelling of its key.
            if place.is_some()
                || !ownership.has_written(&table.shape.name, &Row::parse(&held.row)?)?
            {
                return Ok(Some(place.unwrap_or(0)));
            }
        }
        Ok(None)
    }

    async fn read(&mut self, rows: &[&Row<'_>]) -> Result<Vec<ComparableRow>> {
        let (table, key) = (self.table, self.table.key());
        let keys: Vec<_> = rows.iter().flat_map(|row| self.bind(&key, row)).collect();
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let query = format!("{} WHERE {}", image::select(table), any_key(&key, keys.len()));
        let found = self.link.execute(&query, keys.concat()).await?;
        Ok(found.into_iter().map(|row| image::of_stored(table, row)).collect())
    }
}
