//! Keeps the rows of tables in a plugin's state, and runs joins over them.
//!
//! A [`StoredTable`] stores one table's rows, finds them by key or through an index, and follows the
//! table's DDL. A [`Join`] keeps two of them up to date, and a [`JoinOperator`] decides what it emits.

mod history;
mod index;
mod join;
mod table;

use plugin_sdk::names::TablePattern;
use plugin_sdk::{Column, Result, Row, Setup, Shape, bail, ensure};

pub use self::history::ResolvedColumn;
pub use self::index::{IndexScan, JoinColumns};
pub use self::join::{
    Join, JoinConfig, JoinContext, JoinInputs, JoinOperator, LEFT_INDEX, RIGHT_INDEX, Roles,
};
pub use self::table::StoredTable;

/// Reads the pattern under the config's `key`, which may match only one table. Also returns that
/// table, if it is known at start.
pub fn one_table<'s>(
    setup: &'s Setup,
    key: &str,
    text: &str,
) -> Result<(TablePattern, Option<&'s Shape>)> {
    let (pattern, matched) = setup.pattern(text)?;
    if let [a, b, ..] = matched[..] {
        bail!(
            "`{key}` matches both {} and {}; name one, or merge them with rename",
            a.name,
            b.name
        );
    }
    Ok((pattern, matched.first().copied()))
}

/// Refuses an `into` that names one of the input tables.
pub fn check_into_is_free(setup: &Setup, into: &str) -> Result<()> {
    let pattern = TablePattern::parse(into)?;
    let is_taken =
        setup.tables().iter().any(|shape| pattern.matches(&shape.name.schema, &shape.name.table));
    ensure!(!is_taken, "`into` names {into}, which is already a table");
    Ok(())
}

/// Gives the table the name `into`, if the config has one.
pub fn move_into(shape: &mut Shape, into: Option<&str>) {
    if let Some(into) = into {
        (shape.name.table, shape.renamed_from) = (into.to_owned(), None);
    }
}

/// Adds a column, and refuses a name that the table already has.
pub fn add_column(shape: &mut Shape, column: Column) -> Result<()> {
    ensure!(
        shape.find(&column.name)?.is_none(),
        "{} already has a column {}; choose another name, or drop it with rename first",
        shape.name,
        column.name
    );
    shape.columns.push(column);
    Ok(())
}

/// Whether a truncate with this scope removes the row.
pub fn is_in_scope(scope: &Row, row: &Row) -> Result<bool> {
    let mut matches = true;
    for (name, value) in scope.iter() {
        matches &= row.require(name)?.canonical() == value.canonical();
    }
    Ok(matches)
}
