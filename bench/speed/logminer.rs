//! Measures decoding LogMiner rows into typed events on one core, against Debezium's parser of the
//! redo text alone.

use std::fs::{self, File};
use std::hint::black_box;

use anyhow::Result;
use serde_json::json;

use crate::checksum::RowChecksum;
use crate::java::{self, DEBEZIUM, PeerFigures};
use crate::orders::{Change, Mix, Order, changes};
use crate::process::{folder, median};
use crate::report::Report;

/// The two sides take turns, because a shared machine's speed drifts.
const ROUNDS: usize = 3;
/// In each round, as many as the peer makes.
const PASSES: usize = 9;
const CHANGES_PER_TRANSACTION: usize = 10;
const TYPES: [(&str, &str); 6] = [
    ("ORDER_ID", "NUMBER"),
    ("ORDER_DATE", "DATE"),
    ("CUSTOMER_NAME", "VARCHAR2"),
    ("PRICE", "NUMBER"),
    ("PRODUCT_ID", "NUMBER"),
    ("ORDER_STATUS", "VARCHAR2"),
];

pub fn run(count: u64, report: &mut Report) -> Result<()> {
    let folder = folder()?;
    let (folder, statements) =
        (folder.path(), changes(count, Mix::Random).map(redo).collect::<Vec<_>>());
    let expected =
        RowChecksum::of_changes(changes(count, Mix::Random), |order| Some(order.to_string()))?;
    let (capture, mut events) = (capture(&statements), String::new());
    cdc_source_oracle::time_decoding(&capture, folder, &mut |event| events.extend([event, "\n"]))?;
    RowChecksum::default().with_events(events.as_bytes())?.require(expected, "our")?;
    if !report.has_peers {
        return Ok(());
    }
    fs::write(
        folder.join("redo.sql"),
        statements.into_iter().map(|(_, sql)| sql + "\n").collect::<String>(),
    )?;
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let mut discard = |event: &str| _ = black_box(event);
        for _ in 0..PASSES {
            let time = cdc_source_oracle::time_decoding(&capture, folder, &mut discard)?;
            ours.push(time.as_secs_f64());
        }
        let debezium = PeerFigures::of(&mut java::command(DEBEZIUM, "DebeziumParser", folder)?)?;
        theirs.extend(debezium.all("seconds")?);
    }
    RowChecksum::default()
        .with_events(File::open(folder.join("result.jsonl"))?)?
        .require(expected, "Debezium's")?;
    let [rate, theirs] = [ours, theirs].map(|seconds| count as f64 / median(seconds));
    let figures = format!("{rate:.0}/s, and Debezium {theirs:.0}/s");
    report.add("LogMiner rows to events, beside Debezium's parser", (rate / theirs, 2.0), &figures);
    Ok(())
}

fn capture(statements: &[(u16, String)]) -> String {
    let columns = TYPES.map(|(name, kind)| json!({"COLUMN_NAME": name, "DATA_TYPE": kind}));
    let table = json!({"OWNER": "SHOP", "TABLE_NAME": "ORDERS", "PRIMARY_KEY": ["ORDER_ID"], "COLUMNS": columns});
    let (mut capture, mut scn) = (format!("{}\n", json!({"TABLE": table})), 46_495_572_789_u64);
    for (number, transaction) in statements.chunks(CHANGES_PER_TRANSACTION).enumerate() {
        let (start, commit) = ([(6, String::new())], [(7, String::new())]);
        for (operation, sql) in start.iter().chain(transaction).chain(&commit) {
            scn += 1;
            let row = json!({
                "SCN": scn, "TIMESTAMP": "2026-07-30 15:22:00", "OPERATION_CODE": operation,
                "XID": format!("0A00{:02X}00{number:08X}", number % 32), "SEG_OWNER": "SHOP",
                "TABLE_NAME": "ORDERS", "ROW_ID": format!("AAAR3sAAE{:09}", scn % 1_000_000_000),
                "SQL_REDO": sql,
            });
            capture += &format!("{row}\n");
        }
    }
    capture
}

/// The operation's code, and the text with all columns logged.
fn redo(Change { before, after }: Change) -> (u16, String) {
    let pairs = |order: Order| {
        order.fields().map(|(name, text, _)| match name {
            "ORDER_DATE" => {
                (name, format!("TO_DATE('{}', 'YYYY-MM-DD HH24:MI:SS')", text.replace('T', " ")))
            }
            _ => (name, format!("'{text}'")),
        })
    };
    let equal = |(name, value): &(&str, String)| format!("\"{name}\" = {value}");
    let all = |pairs: [_; 6]| pairs.each_ref().map(equal).join(" and ");
    match (before.map(pairs), after.map(pairs)) {
        (Some(before), Some(after)) => {
            let changed: Vec<_> =
                after.iter().filter(|pair| !before.contains(pair)).map(equal).collect();
            (
                3,
                format!(
                    r#"update "SHOP"."ORDERS" set {} where {};"#,
                    changed.join(", "),
                    all(before)
                ),
            )
        }
        (Some(before), None) => {
            (2, format!(r#"delete from "SHOP"."ORDERS" where {};"#, all(before)))
        }
        (None, after) => {
            let (names, values): (Vec<_>, Vec<_>) = after.into_iter().flatten().unzip();
            let (names, values) = (names.join("\",\""), values.join(","));
            (1, format!(r#"insert into "SHOP"."ORDERS"("{names}") values ({values});"#))
        }
    }
}
