//! The statements that apply one table's folded changes.

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use cdc_core::RESYNC;
use cdc_core::config::OnError;
use cdc_sink_kit::fold::{Action, Step, describe, first_missing_column, missing_row};
use cdc_sink_kit::{Delivery, RowRejected};
use futures_util::future::join;
use indexmap::map::Values;
use mysql_async::Value as Parameter;
use plugin_sdk::{Row, Value};

use crate::bind::{Binding, Bound};
use crate::link::Link;
use crate::table::Table;

/// Well below the protocol's 65,535; longer statements are no faster.
const MOST_PARAMETERS: usize = 16_384;
/// With many more, the optimiser gives up on the index.
pub const MOST_KEYS: usize = 512;
const STATEMENT_BYTES: usize = 4 << 20;
/// A parameter's type and length.
const PARAMETER_BYTES: usize = 12;

pub struct Writer<'w> {
    pub link: &'w mut Link,
    pub table: &'w Table,
    pub delivery: &'w Delivery<'w>,
    /// In a keyless table, the rows that have come, less those that have gone, since they were
    /// last counted.
    pub added_rows: i64,
}

impl<'w> Writer<'w> {
    pub fn new(link: &'w mut Link, table: &'w Table, delivery: &'w Delivery<'w>) -> Self {
        Self { link, table, delivery, added_rows: 0 }
    }

    pub async fn apply(&mut self, steps: &[Step<'_>]) -> Result<()> {
        for step in steps {
            match step {
                Step::Keyed(actions) if self.table.can_clash => {
                    self.rewrite(actions.values()).await?
                }
                Step::Keyed(actions) => self.upsert(actions.values()).await?,
                Step::Move { before, after } => self.change_key(before, after).await?,
                Step::Truncate(scope) => self.truncate(scope).await?,
                Step::Append(rows) => self.insert(&rows.iter().collect::<Vec<_>>(), "").await?,
                Step::Replace { before, after } => self.replace(before, after.as_ref()).await?,
            }
        }
        self.save_row_count().await
    }

    async fn upsert(&mut self, actions: Values<'_, String, Action<'_>>) -> Result<()> {
        let (mut puts, mut deletes) = (Vec::new(), Vec::new());
        for action in actions {
            match action {
                Action::Put(row) => puts.push(row),
                Action::Delete(row) => deletes.push(row),
                Action::Patch(row) => self.patch(row, row).await?,
            }
        }
        self.delete(&deletes).await?;
        let sets =
            list(&self.table.columns, ", ", |column| format!("{0} = VALUES({0})", column.quoted));
        self.insert(&puts, &format!(" ON DUPLICATE KEY UPDATE {sets}")).await?;
        self.check_stored(&puts).await
    }

    /// For a table with a second unique index, where an upsert could overwrite another key's row,
    /// and where rows may trade values: all old rows go first.
    async fn rewrite(&mut self, actions: Values<'_, String, Action<'_>>) -> Result<()> {
        let (table, key) = (self.table, self.table.key());
        let (mut whole, mut merged) = (Vec::new(), Vec::new());
        for action in actions.clone().filter(|action| !matches!(action, Action::Delete(_))) {
            let (row, is_patch) = (action.row(), matches!(action, Action::Patch(_)));
            let (sent, absent): (Vec<_>, Vec<_>) = table
                .columns
                .iter()
                .partition(|column| !is_patch || row.exact(&column.source.name).is_some());
            let kept: Vec<&String> =
                absent.iter().map(|column| &column.quoted).chain(&table.unsent).collect();
            let mut old = None;
            if !kept.is_empty() || is_patch {
                let kept = list(kept.iter().copied().chain([&"1".to_owned()]), ", ", String::clone);
                let query = format!(
                    "SELECT {kept} FROM {} WHERE {} FOR UPDATE",
                    table.name.quoted(),
                    equal(&key)
                );
                old = self.link.execute(&query, self.bind(&key, row)?).await?.pop();
            }
            match old {
                None if is_patch && table.policy.has_marked(row) => {}
                None if is_patch => bail!(missing_row(&table.shape, row)),
                None => whole.push(row),
                Some(old) => {
                    let mut values = self.bind(&sent, row)?;
                    values.extend(old.unwrap().into_iter().take(kept.len()).map(Bound::from));
                    merged.push((
                        row,
                        list(
                            sent.iter().map(|column| &column.quoted).chain(kept),
                            ", ",
                            String::clone,
                        ),
                        values,
                    ));
                }
            }
        }
        self.delete(&actions.clone().map(Action::row).collect::<Vec<_>>()).await?;
        for (row, names, values) in merged {
            let places = vec!["?"; values.len()].join(", ");
            self.run(
                format!("INSERT INTO {} ({names}) VALUES ({places})", table.name.quoted()),
                values,
                &[row],
            )
            .await?;
        }
        self.insert(&whole, "").await?;
        let puts = actions.filter(|action| matches!(action, Action::Put(_)));
        self.check_stored(&puts.map(Action::row).collect::<Vec<_>>()).await
    }

    /// Where the change repeats what a snapshot held, the row is already under its new key.
    async fn change_key(&mut self, before: &Row<'_>, after: &Row<'_>) -> Result<()> {
        let key = self.table.key();
        let query = format!("SELECT 1 FROM {} WHERE {}", self.table.name.quoted(), equal(&key));
        let found = self.link.execute(&query, self.bind(&key, after)?).await?;
        if found.is_empty() || self.bind(&key, before)? == self.bind(&key, after)? {
            return self.patch(before, after).await;
        }
        self.delete(&[before]).await?;
        self.patch(after, after).await
    }

    async fn patch(&mut self, before: &Row<'_>, after: &Row<'_>) -> Result<()> {
        let key = self.table.key();
        let found = self.update(after, &equal(&key), self.bind(&key, before)?).await?;
        ensure!(
            found || self.table.policy.has_marked(after),
            missing_row(&self.table.shape, after)
        );
        Ok(())
    }

    /// Changes or removes one of the rows that are like `before`, in a table with no key.
    async fn replace(&mut self, before: &Row<'_>, after: Option<&Row<'_>>) -> Result<()> {
        let (table, shape) = (self.table.name.quoted(), &self.table.shape);
        let mut telling = self.carried(before);
        telling.retain(|column| !column.source.volatile);
        let (condition, values) = (identical(&telling), self.bind(&telling, before)?);
        if let Some(absent) = first_missing_column(shape, before) {
            let query = format!("SELECT 1 FROM {table} WHERE {condition} LIMIT 2 FOR UPDATE");
            let matches = self.link.execute(&query, values.clone()).await?;
            ensure!(
                matches.len() < 2,
                "{} has no key, its change does not carry {}, and several rows are alike in all else. \
                 Give the table a key, or drop that column with the rename plugin; then {RESYNC}",
                describe(shape, before),
                absent.name
            );
        }
        let Some(after) = after else {
            self.run(format!("DELETE FROM {table} WHERE {condition} LIMIT 1"), values, &[before])
                .await?;
            self.added_rows -= self.link.connection.affected_rows().cast_signed();
            return Ok(());
        };
        if !self.update(after, &condition, values).await? {
            ensure!(shape.first_absent(after).is_none(), missing_row(shape, after));
            self.insert(&[after], "").await?;
        }
        Ok(())
    }

    /// Returns whether there was a row to update.
    async fn update(
        &mut self,
        row: &Row<'_>,
        condition: &str,
        compared: Vec<Bound>,
    ) -> Result<bool> {
        // An undeclared column that the row lacks is NULL, where a declared one is unchanged.
        let columns = self.table.columns.iter();
        let sent: Vec<_> = columns
            .filter(|own| own.source.inferred || row.exact(&own.source.name).is_some())
            .collect();
        let sets = list(&sent, ", ", |column| format!("{} = ?", column.quoted));
        let statement =
            format!("UPDATE {} SET {sets} WHERE {condition} LIMIT 1", self.table.name.quoted());
        self.run(statement, [self.bind(&sent, row)?, compared].concat(), &[row]).await?;
        Ok(self.link.connection.affected_rows() > 0)
    }

    async fn insert(&mut self, rows: &[&Row<'_>], ending: &str) -> Result<()> {
        let (table, columns) =
            (self.table.name.quoted(), self.table.columns.iter().collect::<Vec<_>>());
        let names = list(&columns, ", ", |column| column.quoted.clone());
        let places = format!("({})", vec!["?"; columns.len()].join(","));
        let statement = |count| {
            format!(
                "INSERT INTO {table} ({names}) VALUES {}{ending}",
                vec![&*places; count].join(",")
            )
        };
        self.added_rows += rows.len() as i64;
        self.run_in_chunks(rows, &columns, MOST_PARAMETERS / columns.len().max(1), statement).await
    }

    async fn delete(&mut self, rows: &[&Row<'_>]) -> Result<()> {
        let (table, key) = (self.table.name.quoted(), self.table.key());
        let statement = |count| format!("DELETE FROM {table} WHERE {}", any_key(&key, count));
        self.run_in_chunks(rows, &key, MOST_KEYS, statement).await
    }

    /// Chunks are powers of two, so that few statements need preparing.
    async fn run_in_chunks(
        &mut self,
        mut rows: &[&Row<'_>],
        columns: &[&Binding],
        most: usize,
        statement: impl Fn(usize) -> String,
    ) -> Result<()> {
        let budget = STATEMENT_BYTES.min(self.link.packet_bytes / 2);
        let (table, width, most) = (self.table, columns.len().max(1), most.max(1));
        // Binds rows until there are values for the next chunk.
        let fill = |rows: &[&Row], values: &mut Vec<Bound>| {
            let count = rows.len().min(most).checked_ilog2().map_or(0, |power| 1 << power);
            let mut unbound = rows.iter().take(count).skip(values.len() / width);
            unbound.try_for_each(|row| bind_onto(table, columns, row, values)).map(|()| count)
        };
        let mut values = Vec::new();
        let mut count = fill(rows, &mut values)?;
        while count > 0 {
            while count > 1 && size(&values[..count * columns.len()]) > budget {
                count /= 2;
            }
            let later = values.split_off(count * columns.len());
            let chunk = std::mem::replace(&mut values, later);
            // The next chunk is bound while the server works on this one.
            let (outcome, next) = join(self.run(statement(count), chunk, &rows[..count]), async {
                fill(&rows[count..], &mut values)
            })
            .await;
            // The server does not always say which row it means. For a dead letter, halving finds it.
            let is_refused = outcome.as_ref().is_err_and(Error::is::<RowRejected>);
            if is_refused && count > 1 && self.table.policy.on_error == OnError::Stop {
                for row in &rows[..count] {
                    self.run(statement(1), self.bind(columns, row)?, &[row]).await?;
                }
            }
            outcome?;
            (rows, count) = (&rows[count..], next?);
        }
        Ok(())
    }

    pub async fn run(
        &mut self,
        statement: String,
        values: Vec<Bound>,
        rows: &[&Row<'_>],
    ) -> Result<()> {
        let (bytes, limit) = (size(&values) + 64, self.link.packet_bytes);
        // The server would only hang up, and the batch be tried again for ever.
        if let Some(row) = rows.first().filter(|_| bytes > limit) {
            let row = describe(&self.table.shape, row);
            bail!(RowRejected(format!(
                "{row} has {bytes} bytes, and the server's max_allowed_packet is {limit}; raise that"
            )));
        }
        self.link
            .execute(&statement, values)
            .await
            .map(drop)
            .map_err(|error| self.locate(error, rows))
    }

    /// Adds the row, and what to do.
    fn locate(&self, error: mysql_async::Error, rows: &[&Row]) -> Error {
        let mysql_async::Error::Server(fault) = &error else { return error.into() };
        let row = rows.first().filter(|_| rows.len() == 1);
        let row = row.map_or_else(
            || format!("a row of {}", self.table.shape.name),
            |row| describe(&self.table.shape, row),
        );
        let remedy = match fault.code {
            1062 => " clashes with another row; remove that row or the unique index, and run again",
            1048 | 1264 | 1265 | 1292 | 1366 | 1406 | 1416 | 1690 | 3140 | 3157 | 3819 | 3988
            | 4025 => " does not fit; alter the column, and run again",
            8025 => " is over TiDB's txn-entry-size-limit; raise that, and run again",
            1526 => " has no partition; add one, and run again",
            1644 => " is refused by a trigger",
            1364 => return anyhow!("{}; give that column a default, and run again", fault.message),
            _ => return Error::from(error).context(format!("{row} was not written")),
        };
        RowRejected(format!("{row}{remedy}: {fault}")).into()
    }

    pub fn carried(&self, row: &Row) -> Vec<&'w Binding> {
        self.table
            .columns
            .iter()
            .filter(|column| row.exact(&column.source.name).is_some())
            .collect()
    }

    pub fn bind(&self, columns: &[&Binding], row: &Row) -> Result<Vec<Bound>> {
        let mut values = Vec::new();
        bind_onto(self.table, columns, row, &mut values).map(|()| values)
    }
}

/// A column that the row does not carry is NULL.
fn bind_onto(
    table: &Table,
    columns: &[&Binding],
    row: &Row,
    values: &mut Vec<Bound>,
) -> Result<()> {
    let mut fields = row.iter();
    let bind = |column: &&Binding| {
        let name = &column.source.name;
        let in_order = fields.next().filter(|(own, _)| own == name).map(|(_, value)| value);
        let value = in_order.or_else(|| row.exact(name)).unwrap_or(&Value::NULL);
        column.bind(value).map(|bound| values.push(bound))
    };
    columns
        .iter()
        .try_for_each(bind)
        .with_context(|| describe(&table.shape, row))
        .map_err(RowRejected::wrap)
}

pub fn list<T>(
    items: impl IntoIterator<Item = T>,
    separator: &str,
    show: impl Fn(T) -> String,
) -> String {
    items.into_iter().map(show).collect::<Vec<_>>().join(separator)
}

/// The condition that a row has one of so many keys.
pub fn any_key(key: &[&Binding], count: usize) -> String {
    match key {
        [only] => format!("{} IN ({})", only.quoted, vec![only.placeholder(); count].join(",")),
        _ => format!("({})", vec![equal(key); count].join(") OR (")),
    }
}

fn equal(key: &[&Binding]) -> String {
    list(key, " AND ", |column| format!("{} = {}", column.quoted, column.placeholder()))
}

fn identical(columns: &[&Binding]) -> String {
    if columns.is_empty() {
        "TRUE".into()
    } else {
        list(columns, " AND ", |column| column.identical())
    }
}

fn size(values: &[Bound]) -> usize {
    let content =
        |value: &Parameter| if let Parameter::Bytes(bytes) = value { bytes.len() } else { 0 };
    values.iter().map(|own| content(&own.parameter) + own.corrections.len() + PARAMETER_BYTES).sum()
}
