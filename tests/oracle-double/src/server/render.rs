//! Renders `SQL_REDO` as LogMiner does with the online catalog.

use std::sync::Arc;

use super::database::SCHEMA;
use super::redo::{Change, RedoRecord};
use super::table::{Column, ColumnType, NOT_STORED, Row, StoredTable};
use crate::number;

/// Every time is printed as this in a session that lacks the formats which a source must set.
pub const DEFAULT_FORMAT: &str = "09-MAR-24";

/// Redo from before an `ALTER TABLE` or a `DROP TABLE` has no names, and its values are bytes.
pub fn is_mismatched(table: &StoredTable, change: &Change) -> bool {
    table.is_dropped || !Arc::ptr_eq(&table.columns, &change.columns)
}

pub fn statement(
    record: &RedoRecord,
    table: &StoredTable,
    change: &Change,
    has_formats: bool,
) -> String {
    let is_raw = is_mismatched(table, change);
    let target = match table.is_dropped {
        true => format!("\"UNKNOWN\".\"OBJ# {}\"", table.id),
        false => format!("\"{SCHEMA}\".\"{}\"", table.name),
    };
    let pairs = |row: &Row, wanted: &dyn Fn(&Column) -> bool| -> Vec<(String, Option<String>)> {
        let pair = |(position, column): (u32, &Column)| {
            let name =
                if is_raw { format!("\"COL {position}\"") } else { format!("\"{}\"", column.name) };
            let value =
                row.get(&column.id).filter(|_| !row.contains_key(&(column.id + NOT_STORED)));
            (
                name,
                value.map(|text| {
                    if is_raw { raw(column, text) } else { literal(column, text, has_formats) }
                }),
            )
        };
        (1..)
            .zip(change.columns.iter())
            .filter(|(_, column)| !column.is_hidden() && wanted(column))
            .map(pair)
            .collect()
    };
    let condition = || {
        let terms = pairs(&change.before, &|column| change.logged.contains(&column.id)).into_iter();
        let terms = terms.map(|(name, value)| {
            value.map_or(format!("{name} IS NULL"), |value| format!("{name} = {value}"))
        });
        terms.collect::<Vec<_>>().join(" and ")
    };
    let or_null = |value: Option<String>| value.unwrap_or("NULL".into());
    match (record.operation, &change.lob_call) {
        (_, Some((id, call))) => {
            let column = change.columns.iter().find(|column| column.id == *id).unwrap();
            let suffix = if column.kind() == ColumnType::Blob { "_b" } else { "_c" };
            let call = call.replacen("buf :=", &format!("buf{suffix} :="), 1);
            let call = call
                .replace("(loc,", &format!("(loc{suffix},"))
                .replace(", buf);", &format!(", buf{suffix});"));
            format!(
                "DECLARE \n loc_c CLOB; \n buf_c VARCHAR2(6174); \n loc_b BLOB; \n buf_b RAW(6174); \nBEGIN\n \
                 select \"{}\" into loc{suffix} from {target} where {} for update;\n\n {call}\nEND;",
                column.name,
                condition()
            )
        }
        (1, _) => {
            let (names, values): (Vec<_>, Vec<_>) =
                pairs(&change.after, &|_| true).into_iter().unzip();
            let values: Vec<String> = values.into_iter().map(or_null).collect();
            format!("insert into {target}({}) values ({})", names.join(","), values.join(","))
        }
        (2, _) if record.is_undo => format!("delete from {target}"),
        (2, _) => format!("delete from {target} where {}", condition()),
        _ => {
            let set = pairs(&change.after, &|column| change.set.contains(&column.id)).into_iter();
            let set: Vec<String> =
                set.map(|(name, value)| format!("{name} = {}", or_null(value))).collect();
            let condition =
                if record.is_undo { String::new() } else { format!(" where {}", condition()) };
            format!("update {target} set {}{condition}", set.join(", "))
        }
    }
}

fn literal(column: &Column, value: &str, has_formats: bool) -> String {
    let time = if has_formats { value } else { DEFAULT_FORMAT };
    match column.kind() {
        ColumnType::Clob if value.is_empty() => "EMPTY_CLOB()".into(),
        ColumnType::Blob if value.is_empty() => "EMPTY_BLOB()".into(),
        ColumnType::Number if value.trim_start_matches('-').starts_with("0.") => {
            format!("'{}'", value.replacen('0', "", 1))
        }
        // Its apostrophes are not doubled (debezium/debezium, pull requests 6056 and 6545).
        ColumnType::Text if column.is_extended() => format!("'{value}'"),
        ColumnType::Number | ColumnType::Float | ColumnType::Text | ColumnType::Clob => {
            format!("'{}'", value.replace('\'', "''"))
        }
        ColumnType::NationalText => {
            format!(
                "UNISTR('{}')",
                value.encode_utf16().map(|unit| format!("\\{unit:04X}")).collect::<String>()
            )
        }
        ColumnType::Raw | ColumnType::Blob => format!("HEXTORAW('{value}')"),
        ColumnType::Date => format!("TO_DATE('{time}', 'SYYYY-MM-DD HH24:MI:SS')"),
        ColumnType::Timestamp => format!("TO_TIMESTAMP('{time}')"),
        ColumnType::ZonedTimestamp => format!("TO_TIMESTAMP_TZ('{time}')"),
        ColumnType::LocalTimestamp => {
            format!("TO_TIMESTAMP_TZ('{}')", time.trim_end_matches(" +00:00"))
        }
        ColumnType::YearToMonth => format!("TO_YMINTERVAL('{value}')"),
        ColumnType::DayToSecond => format!("TO_DSINTERVAL('{value}')"),
        ColumnType::Other => "Unsupported Type".into(),
    }
}

fn raw(column: &Column, value: &str) -> String {
    let bytes = match column.kind() {
        ColumnType::Number => number::encode(value),
        ColumnType::Text | ColumnType::Clob => value.into(),
        ColumnType::Date => {
            let parts: Vec<u16> =
                value.trim().split(['-', ' ', ':']).map(|part| part.parse().unwrap()).collect();
            let [year, month, day, hour, minute, second] = parts[..] else {
                panic!("{value} is no date")
            };
            [year / 100 + 100, year % 100 + 100, month, day, hour + 1, minute + 1, second + 1]
                .map(|part| part as u8)
                .into()
        }
        _ => panic!("the double has no internal form for {}", column.data_type),
    };
    format!("HEXTORAW('{}')", hex::encode(bytes))
}
