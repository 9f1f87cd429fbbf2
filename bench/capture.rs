//! Builds the lines of an Oracle capture for `--replay`.

use serde_json::json;

pub const REPLAYED_SOURCE: &str = "[source]\ntype = 'oracle'\ntables = ['*.*']\n";

/// A capture's line for a table with the key `ID`. Columns whose names end in ID are numbers.
pub fn table(name: &str, columns: &[&str]) -> String {
    let kind = |name: &str| if name.ends_with("ID") { "NUMBER" } else { "VARCHAR2" };
    let columns: Vec<_> =
        columns.iter().map(|name| json!({"COLUMN_NAME": name, "DATA_TYPE": kind(name)})).collect();
    json!({"TABLE": {"OWNER": "S", "TABLE_NAME": name, "PRIMARY_KEY": ["ID"], "COLUMNS": columns}})
        .to_string()
}

/// A capture's line for a row; `members` are JSON.
pub fn row(table: &str, members: std::fmt::Arguments) -> String {
    format!(r#"{{"ROW":{{"OWNER":"S","TABLE_NAME":"{table}","SCN":1,"VALUES":{{{members}}}}}}}"#)
}
