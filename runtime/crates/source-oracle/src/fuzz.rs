//! The fuzz target parses any text as redo, and converts each value in it to every type.

use cdc_source_kit::assert_is_json;

use crate::column::OracleType;
use crate::column::OracleType::*;
use crate::redo::{Literal, ddl, declare, dml, lob};
use crate::{raw, value};

const TYPES: [OracleType; 16] = [
    Number,
    BinaryFloat,
    BinaryDouble,
    Text,
    NationalText,
    Raw,
    Clob,
    Blob,
    Xml,
    Datetime,
    ZonedTimestamp,
    LocalTimestamp,
    YearToMonth,
    DayToSecond,
    Boolean,
    Other,
];

pub fn redo(data: &[u8]) {
    let sql = &*String::from_utf8_lossy(data);
    drop((ddl::classify(sql), ddl::regroups_partitions(sql), ddl::exchanged_table(sql)));
    let _ =
        (ddl::truncates_others(sql), ddl::mentions_nologging(sql), ddl::enforced_constraint(sql));
    drop((declare::declared(sql), lob::calls(sql), lob::document_locator(sql)));
    drop((lob::long_string_statement(sql), lob::long_string_piece(sql), lob::xml_piece(sql)));
    let Ok(dml) = dml::parse(sql, &|column| column == "LONG") else { return };
    let [charset, national_charset, time_zone] =
        ["AL32UTF8", "AL16UTF16", "+08:00"].map(Into::into);
    let storage = raw::StorageFormat { charset, national_charset, time_zone };
    for (_, literal) in dml.assigned.iter().chain(&dml.conditions) {
        for kind in TYPES {
            let mut json = [String::new(), String::new()];
            if value::write(kind, literal, &mut json[0]).is_ok() {
                assert_is_json(&json[0]);
            }
            if matches!(literal, Literal::Bytes(bytes) if raw::write(kind, bytes, &storage, &mut json[1]).is_ok())
            {
                assert_is_json(&json[1]);
            }
        }
    }
}
