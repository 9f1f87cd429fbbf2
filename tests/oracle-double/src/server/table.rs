//! A table, with every version of its rows.

use std::collections::BTreeMap;
use std::sync::Arc;

/// By column id, each value as Oracle prints it; NULL is left out.
pub type Row = BTreeMap<u32, String>;

#[derive(Clone, Copy, PartialEq)]
pub enum Type {
    Number,
    Float,
    Text,
    NationalText,
    Raw,
    Clob,
    Blob,
    Date,
    Timestamp,
    ZonedTimestamp,
    LocalTimestamp,
    YearToMonth,
    DayToSecond,
    Other,
}

#[derive(Clone)]
pub struct Column {
    pub id: u32,
    pub name: String,
    /// As the catalog has it.
    pub data_type: String,
    pub size: (Option<i64>, Option<i64>),
    pub is_unused: bool,
}

#[derive(Clone)]
pub struct Table {
    pub id: u64,
    pub name: String,
    pub is_dropped: bool,
    /// In the order of their segment positions. An `ALTER TABLE` replaces the whole list.
    pub columns: Arc<Vec<Column>>,
    pub key: Vec<u32>,
    pub logs_all_columns: bool,
    /// Of the latest DDL.
    pub altered_at: u64,
    /// By ROWID, each committed version with its SCN.
    pub rows: BTreeMap<u64, Vec<(u64, Option<Row>)>>,
}

impl Column {
    pub fn kind(&self) -> Type {
        match &*self.data_type {
            "NUMBER" => Type::Number,
            "BINARY_FLOAT" | "BINARY_DOUBLE" => Type::Float,
            "VARCHAR2" | "CHAR" => Type::Text,
            "NVARCHAR2" => Type::NationalText,
            "RAW" => Type::Raw,
            "CLOB" => Type::Clob,
            "BLOB" => Type::Blob,
            "DATE" => Type::Date,
            own if own.ends_with("LOCAL TIME ZONE") => Type::LocalTimestamp,
            own if own.ends_with("TIME ZONE") => Type::ZonedTimestamp,
            own if own.starts_with("TIMESTAMP") => Type::Timestamp,
            own if own.starts_with("INTERVAL YEAR") => Type::YearToMonth,
            own if own.starts_with("INTERVAL DAY") => Type::DayToSecond,
            _ => Type::Other,
        }
    }

    pub fn is_lob(&self) -> bool {
        matches!(self.kind(), Type::Clob | Type::Blob)
    }
}

impl Table {
    pub fn visible(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(|column| !column.is_unused)
    }

    pub fn column(&self, name: &str) -> &Column {
        let found = self.visible().find(|column| column.name == name);
        found.unwrap_or_else(|| panic!("{} has no column {name}", self.name))
    }

    pub fn as_of(&self, scn: u64) -> BTreeMap<u64, Row> {
        let at = |versions: &Vec<(u64, Option<Row>)>| {
            versions.iter().rfind(|(own, _)| *own <= scn)?.1.clone()
        };
        self.rows.iter().filter_map(|(id, versions)| Some((*id, at(versions)?))).collect()
    }
}
