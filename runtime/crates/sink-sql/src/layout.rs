//! What the server says of an existing table.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use cdc_mysql_client::quote;
use mysql_async::Row;
use mysql_async::prelude::Queryable;
use plugin_sdk::names::same_but_for_case;

use crate::link::{Link, Name};

pub const PRIMARY: &str = "PRIMARY";

pub struct Layout {
    pub columns: Vec<TargetColumn>,
    /// By name, the unique indexes' parts: a column's name, or none for a prefix or an expression.
    pub unique: BTreeMap<String, Vec<Option<String>>>,
    /// Whether a new column holds any character, with no character set of its own.
    pub is_unicode: bool,
}

pub struct TargetColumn {
    pub name: String,
    /// As in `decimal(10,5) unsigned`.
    pub declared: String,
    pub collation: Option<String>,
    pub generated: bool,
    pub nullable: bool,
    /// An insert that leaves it out fails.
    pub is_required: bool,
}

impl Layout {
    pub async fn read(link: &mut Link, name: &Name) -> Result<Self> {
        let query = "SELECT ENGINE, TABLE_COLLATION FROM information_schema.TABLES WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ?";
        let (engine, collation): (Option<String>, Option<String>) = link
            .connection
            .exec_first(query, (&name.database, &name.table))
            .await?
            .unwrap_or_default();
        ensure!(
            matches!(engine.as_deref(), Some("InnoDB" | "ROCKSDB")),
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
            let nullable = field(&row, "Null")?.as_deref() == Some("YES");
            // DEFAULT_GENERATED is an ordinary column whose default is an expression.
            let generated = extra.split(' ').any(|word| word == "GENERATED");
            let has_default = field(&row, "Default")?.is_some() || extra.contains("auto_increment");
            columns.push(TargetColumn {
                name: field(&row, "Field")?.unwrap_or_default(),
                declared: field(&row, "Type")?.unwrap_or_default(),
                collation: field(&row, "Collation")?,
                nullable,
                generated,
                is_required: !nullable && !generated && !has_default,
            });
        }

        let mut unique = BTreeMap::<_, Vec<_>>::new();
        for row in
            link.connection.query::<Row, _>(format!("SHOW INDEX FROM {}", name.quoted())).await?
        {
            if field(&row, "Non_unique")?.as_deref() == Some("0") {
                let whole = field(&row, "Sub_part")?.is_none();
                unique
                    .entry(field(&row, "Key_name")?.unwrap_or_default())
                    .or_default()
                    .push(field(&row, "Column_name")?.filter(|_| whole));
            }
        }
        Ok(Self { columns, unique, is_unicode: is_unicode(collation.as_deref()) })
    }

    /// The name of a unique index on exactly these columns, the primary key before any other.
    pub fn index_on(&self, key: &[String]) -> Option<&str> {
        let is_on_key = |(_, parts): &(&String, &Vec<Option<String>>)| {
            let has =
                |name: &String| parts.iter().flatten().any(|part| same_but_for_case(part, name));
            parts.len() == key.len() && key.iter().all(has)
        };
        let mut indexes = self.unique.get_key_value(PRIMARY).into_iter().chain(&self.unique);
        indexes.find(is_on_key).map(|(name, _)| name.as_str())
    }

    pub fn column(&self, name: &str) -> Option<&TargetColumn> {
        self.columns.iter().find(|column| same_but_for_case(&column.name, name))
    }
}

pub fn is_unicode(collation: Option<&str>) -> bool {
    collation.is_none_or(|collation| collation.starts_with("utf8mb4"))
}

/// Refuses a table with triggers, which may alter its rows or another target's.
pub async fn check_no_triggers(link: &mut Link, name: &Name) -> Result<()> {
    let query = "SELECT TRIGGER_NAME FROM information_schema.TRIGGERS \
                 WHERE EVENT_OBJECT_SCHEMA = ? AND EVENT_OBJECT_TABLE = ? ORDER BY 1";
    let triggers: Vec<String> = link.connection.exec(query, (&name.database, &name.table)).await?;
    let drop =
        |trigger: &String| format!("DROP TRIGGER {}.{}", quote(&name.database), quote(trigger));
    ensure!(
        triggers.is_empty(),
        "{name} has triggers, which could alter the rows that it is given: {}. If that is meant, set \
         allow_triggers = true on the sink. Otherwise run {}",
        triggers.join(", "),
        triggers.iter().map(drop).collect::<Vec<_>>().join("; ")
    );
    Ok(())
}

fn field(row: &Row, name: &str) -> Result<Option<String>> {
    row.get_opt(name)
        .and_then(Result::ok)
        .with_context(|| format!("the server's description of a table has no {name}"))
}
