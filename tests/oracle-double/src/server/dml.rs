//! Executes the DML that tests can run, and writes its redo.

use std::collections::{BTreeMap, BTreeSet};

use super::Database;
use super::redo::{Change, RecordBody, RedoRecord};
use super::table::{Column, ColumnType, NOT_STORED, Row, StoredTable};
use crate::tokens::{split, unquote};

/// A longer LOB is written by calls of this many characters.
const INLINE_LOB: usize = 1000;

/// What a statement does to one row.
#[derive(Default)]
struct RowEdit {
    row_id: u64,
    before: Option<Row>,
    after: Option<Row>,
    set: Vec<u32>,
    /// Whether the edit only appends to a LOB, as `DBMS_LOB.WRITEAPPEND` does.
    appends: bool,
}

impl Database {
    pub(super) fn dml(&mut self, session: u32, tokens: &[&str]) -> Result<(), String> {
        let name = unquote(tokens[if tokens[0] == "UPDATE" { 1 } else { 2 }]);
        let new_id = self.next_serial().into();
        let table = self.table(&name).ok_or("no such table")?;
        let mut rows = table.as_of(u64::MAX);
        let (mut locked, mut others) = (BTreeSet::new(), Vec::new());
        for (owner, transaction) in &self.transactions {
            for (_, id, row, _) in transaction.changes.iter().filter(|change| change.0 == table.id)
            {
                if *owner == session {
                    let old = if let Some(row) = row {
                        rows.insert(*id, row.clone())
                    } else {
                        rows.remove(id)
                    };
                    drop(old);
                } else {
                    locked.insert(*id);
                    others.extend(row.clone());
                }
            }
        }
        let edits = edits(table, tokens, &rows, new_id);
        if edits.iter().any(|edit| locked.contains(&edit.row_id)) {
            return Err("the row is locked".into());
        }
        for RowEdit { row_id, after, .. } in &edits {
            rows.remove(row_id);
            rows.extend(after.clone().map(|row| (*row_id, row)));
        }
        let key = |row: &Row| table.key.iter().map(|id| row.get(id).cloned()).collect::<Vec<_>>();
        let keys: BTreeSet<_> = rows.values().map(key).collect();
        let is_contested =
            |row: &Row| edits.iter().flat_map(|edit| &edit.after).any(|new| key(new) == key(row));
        if !table.key.is_empty() && (keys.len() < rows.len() || others.iter().any(is_contested)) {
            return Err("unique constraint violated".into());
        }
        let written: Vec<_> = edits.iter().map(|edit| records(table, edit)).collect();
        let id = table.id;
        for (edit, (mut records, undo)) in edits.into_iter().zip(written) {
            if self.omits_lob_writes && edit.before.is_none() {
                records.truncate(1);
            }
            records.into_iter().for_each(|record| self.log(session, record));
            self.transactions.get_mut(&session).unwrap().changes.push((
                id,
                edit.row_id,
                edit.after,
                undo,
            ));
        }
        Ok(())
    }
}

fn edits(
    table: &StoredTable,
    tokens: &[&str],
    rows: &BTreeMap<u64, Row>,
    new_id: u64,
) -> Vec<RowEdit> {
    let clauses = split(tokens, "WHERE");
    let (mut found, mut limit): (Vec<_>, _) = (rows.iter().collect(), usize::MAX);
    for condition in clauses.get(1).map(|all| split(all, "AND")).unwrap_or_default() {
        match condition {
            ["ROWNUM", "=", "1"] => limit = 1,
            [name, "=", given @ ..] => {
                let column = table.column(&unquote(name));
                found.retain(|(_, row)| row.get(&column.id) == value(column, given, None).as_ref());
            }
            _ => panic!("the double does not know {condition:?}"),
        }
    }
    let found = found.into_iter().take(limit);
    let found = found.map(|(id, row)| RowEdit {
        row_id: *id,
        before: Some(row.clone()),
        ..RowEdit::default()
    });
    match clauses[0] {
        ["INSERT", "INTO", _, "VALUES", "(", values @ .., ")"] => {
            let values = table.visible().zip(split(values, ","));
            let row =
                values.filter_map(|(column, given)| Some((column.id, value(column, given, None)?)));
            vec![RowEdit { row_id: new_id, after: Some(row.collect()), ..RowEdit::default() }]
        }
        ["UPDATE", _, "SET", assignments @ ..] => {
            let assign = |mut edit: RowEdit| {
                let mut row = edit.before.clone().unwrap();
                for assignment in split(assignments, ",") {
                    let column = table.column(&unquote(assignment[0]));
                    let old = row.remove(&column.id);
                    row.remove(&(column.id + NOT_STORED));
                    edit.appends = column.is_lob() && assignment.contains(&"||") && old.is_some();
                    row.extend(value(column, &assignment[2..], old).map(|new| (column.id, new)));
                    edit.set.push(column.id);
                }
                RowEdit { after: Some(row), ..edit }
            };
            found.map(assign).collect()
        }
        ["DELETE", "FROM", _] => found.collect(),
        _ => panic!("the double does not know {tokens:?}"),
    }
}

/// A function such as `TO_DATE` must be given its value as Oracle prints it.
fn value(column: &Column, given: &[&str], old: Option<String>) -> Option<String> {
    let text = match given {
        ["NULL"] => return None,
        ["EMPTY_CLOB" | "EMPTY_BLOB", "(", ")"] => return Some(String::new()),
        ["RPAD", "(", text, ",", length, ",", filler, ")"] => unquote(text)
            .chars()
            .chain(unquote(filler).chars().cycle())
            .take(length.parse().unwrap())
            .collect(),
        [_, "(", text, ")"] | [text] => unquote(text),
        ["-", number] => format!("-{number}"),
        [_, "||", text] => old.unwrap_or_default() + &unquote(text),
        [_, sign @ ("+" | "-"), number] => (old?.parse::<i64>().unwrap()
            + format!("{sign}{number}").parse::<i64>().unwrap())
        .to_string(),
        _ => panic!("the double does not know the value {given:?}"),
    };
    let width = column.size.0.filter(|_| column.data_type == "CHAR").unwrap_or(0) as usize;
    (!text.is_empty()).then(|| format!("{text:width$}"))
}

/// The edit's redo, and the record that would undo it.
fn records(table: &StoredTable, edit: &RowEdit) -> (Vec<RedoRecord>, RedoRecord) {
    let (before, after) =
        (edit.before.clone().unwrap_or_default(), edit.after.clone().unwrap_or_default());
    let is_logged = |column: &&Column| {
        !column.is_lob()
            && !column.is_extended()
            && (table.logs_all_columns || edit.after.is_none() || edit.set.contains(&column.id))
    };
    let logged: Vec<u32> = table.visible().filter(is_logged).map(|column| column.id).collect();
    let record = |operation: u16,
                  has_id: bool,
                  set: Vec<u32>,
                  before: &Row,
                  after: &Row,
                  lob_call| {
        let (columns, logged) = (table.columns.clone(), logged.clone());
        let change =
            Change { columns, set, logged, before: before.clone(), after: after.clone(), lob_call };
        let (table, row_id) = (Some(table.id), has_id.then_some(edit.row_id));
        RedoRecord {
            operation,
            table,
            row_id,
            body: RecordBody::Change(change.into()),
            ..RedoRecord::default()
        }
    };
    let lobs = table.visible().filter(|column| {
        column.is_lob() && (edit.before.is_none() || edit.set.contains(&column.id))
    });
    let is_large = |column: &&Column| {
        edit.appends || after.get(&column.id).is_some_and(|text| text.len() > INLINE_LOB)
    };
    let (large, small): (Vec<&Column>, Vec<&Column>) = lobs.partition(is_large);
    let small: Vec<u32> = small.iter().map(|column| column.id).collect();
    let (mut records, undo) = match (&edit.before, &edit.after) {
        (None, _) => {
            let mut first = after.clone();
            first.extend(
                table
                    .visible()
                    .filter(|column| column.is_lob())
                    .map(|column| (column.id, String::new())),
            );
            let insert =
                record(1, large.len() + small.len() == 0, Vec::new(), &before, &first, None);
            let fill = (!small.is_empty()).then(|| record(3, true, small, &after, &after, None));
            (
                [insert].into_iter().chain(fill).collect(),
                record(2, true, Vec::new(), &after, &before, None),
            )
        }
        (_, None) => (
            vec![record(2, true, Vec::new(), &before, &after, None)],
            record(1, true, Vec::new(), &after, &before, None),
        ),
        _ => {
            let mut set = edit.set.clone();
            set.retain(|id| large.iter().all(|column| column.id != *id));
            // A small LOB is emptied and then filled (debezium/debezium, pull request 7472).
            let empty =
                (set == small && set.len() == 1 && after.contains_key(&set[0])).then(|| {
                    let emptied =
                        after.clone().into_iter().chain([(set[0], String::new())]).collect();
                    record(3, false, set.clone(), &before, &emptied, None)
                });
            let update = (!set.is_empty()).then(|| record(3, true, set, &before, &after, None));
            (
                empty.into_iter().chain(update).collect(),
                record(3, true, edit.set.clone(), &after, &before, None),
            )
        }
    };
    for column in large {
        let kept =
            before.get(&column.id).filter(|_| edit.appends).map_or(0, |old| old.chars().count());
        let mut calls = lob_writes(column, &after[&column.id], kept);
        if before.contains_key(&column.id) && !edit.appends {
            calls.push(format!(
                "dbms_lob.trim(loc, {});",
                after[&column.id].chars().count() / unit(column)
            ));
        } else if edit.before.is_some() && !edit.appends {
            let emptied = after.clone().into_iter().chain([(column.id, String::new())]).collect();
            records.push(record(3, false, vec![column.id], &after, &emptied, None));
        }
        for call in calls {
            let operation = if call.starts_with("dbms_lob.trim") { 11 } else { 10 };
            records.push(record(
                operation,
                false,
                Vec::new(),
                &after,
                &after,
                Some((column.id, call)),
            ));
        }
    }
    (records, RedoRecord { is_undo: true, ..undo })
}

/// Characters per unit of a LOB's length: two for a BLOB, which is held as hex digits.
fn unit(column: &Column) -> usize {
    1 + usize::from(column.kind() == ColumnType::Blob)
}

fn lob_writes(column: &Column, value: &str, kept: usize) -> Vec<String> {
    let characters: Vec<char> = value.chars().skip(kept).collect();
    let write = |(index, piece): (usize, &[char])| {
        let text = String::from_iter(piece).replace('\'', "''");
        let data = if column.kind() == ColumnType::Blob {
            format!("HEXTORAW('{text}')")
        } else {
            format!("'{text}'")
        };
        let (length, offset) =
            (piece.len() / unit(column), 1 + (kept + index * INLINE_LOB) / unit(column));
        format!("buf := {data};\n  dbms_lob.write(loc, {length}, {offset}, buf);")
    };
    characters.chunks(INLINE_LOB).enumerate().map(write).collect()
}
