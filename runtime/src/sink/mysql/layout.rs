//! What the server says of an existing table.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use mysql_async::Row;
use mysql_async::prelude::Queryable;
use plugin_sdk::names::same_but_for_case;

use super::link::{Link, Name};

pub struct Layout {
    pub columns: Vec<TargetColumn>,
    /// The unique indexes' parts: a column's name, or none for a prefix or an expression.
    pub unique: Vec<Vec<Option<String>>>,
}

pub struct TargetColumn {
    pub name: String,
    /// As in `decimal(10,5) unsigned`.
    pub declared: String,
    pub collation: Option<String>,
    pub generated: bool,
    pub nullable: bool,
}

impl Layout {
    pub async fn read(link: &mut Link, name: &Name) -> Result<Self> {
        let query = "SELECT ENGINE FROM information_schema.TABLES WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ?";
        let engine: Option<Option<String>> =
            link.connection.exec_first(query, (&name.database, &name.table)).await?;
        ensure!(
            matches!(engine.flatten().as_deref(), Some("InnoDB" | "ROCKSDB")),
            "{name} is a view or has no transactions, so a crash could repeat or lose its rows. \
             Name a table, or run ALTER TABLE {} ENGINE=InnoDB",
            name.quoted()
        );

        let mut columns = Vec::new();
        for row in link
            .connection
            .query::<Row, _>(format!("SHOW FULL COLUMNS FROM {}", name.quoted()))
            .await?
        {
            let extra = field(&row, "Extra")?.unwrap_or_default();
            columns.push(TargetColumn {
                name: field(&row, "Field")?.unwrap_or_default(),
                declared: field(&row, "Type")?.unwrap_or_default(),
                collation: field(&row, "Collation")?,
                nullable: field(&row, "Null")?.as_deref() == Some("YES"),
                // DEFAULT_GENERATED is an ordinary column whose default is an expression.
                generated: extra.split(' ').any(|word| word == "GENERATED"),
            });
        }

        let mut unique = BTreeMap::<_, Vec<_>>::new();
        for row in
            link.connection.query::<Row, _>(format!("SHOW INDEX FROM {}", name.quoted())).await?
        {
            if field(&row, "Non_unique")?.as_deref() == Some("0") {
                let whole = field(&row, "Sub_part")?.is_none();
                unique
                    .entry(field(&row, "Key_name")?)
                    .or_default()
                    .push(field(&row, "Column_name")?.filter(|_| whole));
            }
        }
        Ok(Self { columns, unique: unique.into_values().collect() })
    }

    pub fn column(&self, name: &str) -> Option<&TargetColumn> {
        self.columns.iter().find(|column| same_but_for_case(&column.name, name))
    }
}

fn field(row: &Row, name: &str) -> Result<Option<String>> {
    row.get_opt(name)
        .and_then(Result::ok)
        .with_context(|| format!("the server's description of a table has no {name}"))
}
