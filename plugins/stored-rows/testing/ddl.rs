//! Checks a join against a recomputation, under random DDL as a live source sends it. The tables
//! `O` and `L` both begin as `(ID, K, REF, A)`, and the plugin gives `O` the column `X`.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use plugin_sdk::testing::{Harness, table};
use plugin_sdk::{Column, Event, Op, Shape, Type};
use serde_json::{Map, Value, json};

const KINDS: [Type; 5] = [Type::Integer, Type::Decimal, Type::Text, Type::Date, Type::Bytes];
const NAMES: [&str; 3] = ["A", "B", "C"];

pub type Row = Map<String, Value>;

pub struct SourceTable {
    pub shape: Shape,
    pub rows: BTreeMap<u8, Row>,
    /// The column that is called `A`, or that last had the name.
    pub a: Option<String>,
    used_names: BTreeSet<String>,
}

struct Simulation<'r> {
    plugin: Harness,
    random: Rng,
    tables: [SourceTable; 2],
    target: BTreeMap<String, Row>,
    /// The value of `X` for a row of `O`.
    expected: &'r dyn Fn(&Row, &SourceTable) -> Value,
    log: Vec<String>,
}

pub fn shapes() -> [Shape; 2] {
    ["O", "L"].map(|name| {
        table(name, &["ID"], &["ID", "K", "REF", "A"].map(|name| (name, Type::Integer)))
    })
}

/// A number matches its text.
pub fn matches(one: &Value, other: &Value) -> bool {
    !one.is_null() && one.to_string().trim_matches('"') == other.to_string().trim_matches('"')
}

pub fn check(plugin: Harness, seed: u64, expected: &dyn Fn(&Row, &SourceTable) -> Value) {
    let table = |shape| SourceTable {
        shape,
        rows: BTreeMap::new(),
        a: Some("A".into()),
        used_names: ["A".into()].into(),
    };
    let (random, target, log) =
        (Rng::with_seed(seed), BTreeMap::new(), vec![format!("seed {seed}")]);
    let mut run = Simulation { plugin, random, tables: shapes().map(table), target, expected, log };
    for _ in 0..150 {
        let side = run.random.usize(..2);
        match run.random.u8(..4) {
            0 => run.alter(side),
            _ => run.change(side),
        }
        run.compare();
    }
}

impl Simulation<'_> {
    fn change(&mut self, side: usize) {
        let id = self.random.u8(..6);
        let columns = self.tables[side].shape.columns.clone();
        let row: Row =
            columns.iter().map(|column| (column.name.clone(), self.value(column, id))).collect();
        let table = &mut self.tables[side];
        let line = match table.rows.insert(id, row.clone()) {
            None => event("c", &table.shape, None, Some(&row)),
            Some(old) if self.random.u8(..4) == 0 => {
                table.rows.remove(&id);
                event("d", &table.shape, Some(&old), None)
            }
            Some(old) => event("u", &table.shape, Some(&old), Some(&row)),
        };
        self.send(&line);
    }

    fn value(&mut self, column: &Column, id: u8) -> Value {
        let number = match &*column.name {
            "ID" => id,
            "K" => 9 - id,
            _ if self.random.u8(..6) == 0 => return Value::Null,
            _ => self.random.u8(..4),
        };
        match column.kind {
            Type::Text => json!(number.to_string()),
            Type::Date => json!(format!("2024-01-1{number}")),
            Type::Bytes => json!(format!("AAA{number}")),
            _ => json!(number),
        }
    }

    fn alter(&mut self, side: usize) {
        let (name, other) = (NAMES[self.random.usize(..3)], NAMES[self.random.usize(..3)]);
        let has = |name| self.tables[side].shape.exact(name).is_some();
        let kind = KINDS[self.random.usize(..KINDS.len())];
        let join_kind = [Type::Integer, Type::Text][self.random.usize(..2)];
        match (self.random.u8(..8), has(name), has(other)) {
            (0, ..) => {
                let key = [&["ID"][..], &["K"], &["K", "ID"], &[]][self.random.usize(..4)];
                self.ddl(side, true, |table| {
                    table.shape.key = key.iter().map(|name| (*name).into()).collect()
                });
            }
            (1, ..) => self.replace_column(side, "REF", join_kind),
            (2, ..) => self.retype(side, "REF", join_kind),
            (_, false, _) => {
                self.add(side, name, kind);
                if self.random.bool() {
                    self.fill(side, name);
                    self.copy(side);
                }
            }
            (3, ..) => self.replace_column(side, name, kind),
            (4, ..) => self.retype(side, name, kind),
            (5 | 6, _, false) => self.rename(side, name, other),
            (5, ..) if !self.tables[side].used_names.contains("D") => {
                self.ddl(side, false, |table| {
                    table.drop(name);
                    table.add("D", kind);
                })
            }
            _ => self.ddl(side, false, |table| table.drop(name)),
        }
    }

    fn add(&mut self, side: usize, name: &str, kind: Type) {
        let copies = self.tables[side].used_names.contains(name) && self.random.bool();
        self.ddl(side, copies, |table| table.add(name, kind));
    }

    fn rename(&mut self, side: usize, from: &str, to: &str) {
        let copies = self.tables[side].used_names.contains(to) || to == "REF";
        self.ddl(side, copies, |table| table.rename(from, to, !copies));
    }

    /// Replaces a column as a migration does: it adds a new one, fills it, drops the old and renames.
    fn replace_column(&mut self, side: usize, name: &str, kind: Type) {
        self.add(side, "NEW", kind);
        self.fill(side, "NEW");
        self.copy(side);
        self.ddl(side, false, |table| table.drop(name));
        self.rename(side, "NEW", name);
    }

    fn retype(&mut self, side: usize, name: &str, kind: Type) {
        let truncate = event("t", &self.tables[side].shape, None, None);
        let mut columns = self.tables[side].shape.columns.iter_mut();
        columns.find(|column| column.name == name).unwrap().kind = kind;
        self.fill(side, name);
        self.send_shape(side, Some(truncate));
    }

    /// Gives the column new values, and sends no events for them.
    fn fill(&mut self, side: usize, name: &str) {
        let column = self.tables[side].shape.exact(name).unwrap().clone();
        for id in Vec::from_iter(self.tables[side].rows.keys().copied()) {
            let value = self.value(&column, id);
            self.tables[side].rows.get_mut(&id).unwrap().insert(name.into(), value);
        }
    }

    fn ddl(&mut self, side: usize, copies: bool, alter: impl FnOnce(&mut SourceTable)) {
        let truncate = copies.then(|| event("t", &self.tables[side].shape, None, None));
        alter(&mut self.tables[side]);
        self.send_shape(side, truncate);
    }

    /// The truncate comes before the shape, or just after it.
    fn send_shape(&mut self, side: usize, truncate: Option<String>) {
        let mut lines = String::new();
        Event::of_shape(&self.tables[side].shape).unwrap().write_line(&mut lines);
        match &truncate {
            Some(truncate) if self.random.bool() => self.send(truncate),
            Some(_) => lines += &event("t", &self.tables[side].shape, None, None),
            None => {}
        }
        self.send(&lines);
        self.tables[side].shape.clear_ddl_marks();
        self.plugin.reshape(&self.tables[side].shape).unwrap();
        if self.random.bool() {
            self.plugin.restart().unwrap();
        }
        if truncate.is_some() {
            self.copy(side);
        }
    }

    fn copy(&mut self, side: usize) {
        let SourceTable { shape, rows, .. } = &self.tables[side];
        // A table with no key is never copied over its rows.
        let truncate = shape.key.is_empty().then(|| event("t", shape, None, None));
        let lines = rows.values().map(|row| event("r", shape, None, Some(row)));
        self.send(&truncate.into_iter().chain(lines).collect::<String>());
    }

    /// Applies the output as a sink would, but forgets a column that is dropped.
    fn send(&mut self, lines: &str) {
        self.log.push(lines.into());
        let output = self
            .plugin
            .process(lines)
            .unwrap_or_else(|error| panic!("{error:#}\n{}", self.log.join("")));
        for event in
            output.iter().map(|line| Event::parse(line).unwrap()).filter(|event| event.table == "O")
        {
            let image = |row: &Option<plugin_sdk::Row>| {
                row.as_ref().map(|row| row.to_serde::<Row>().unwrap())
            };
            if event.op == Op::Truncate {
                self.target.clear();
            } else if event.op == Op::Shape {
                let columns = event.shape().unwrap().columns;
                for row in self.target.values_mut() {
                    let value = |column: &Column| {
                        row.get(column.renamed_from.as_ref().unwrap_or(&column.name)).cloned()
                    };
                    *row = columns
                        .iter()
                        .map(|column| (column.name.clone(), value(column).unwrap_or_default()))
                        .collect();
                }
            }
            image(&event.before).and_then(|row| self.target.remove(&row["ID"].to_string()));
            self.target.extend(image(&event.after).map(|row| (row["ID"].to_string(), row)));
        }
    }

    fn compare(&self) {
        let joined = self.tables[0].rows.iter().map(|(id, row)| {
            let mut joined = row.clone();
            joined.insert("X".into(), (self.expected)(row, &self.tables[1]));
            (id.to_string(), joined)
        });
        assert_eq!(self.target, joined.collect(), "{}", self.log.join(""));
    }
}

impl SourceTable {
    fn add(&mut self, name: &str, kind: Type) {
        self.shape.columns.push(Column::new(name, kind));
        self.rows.values_mut().for_each(|row| _ = row.insert(name.into(), Value::Null));
        self.take_name(name);
    }

    fn drop(&mut self, name: &str) {
        self.shape.drop_column(name).unwrap();
        self.rows.values_mut().for_each(|row| _ = row.remove(name));
        self.a.take_if(|a| a == name);
    }

    fn rename(&mut self, from: &str, to: &str, is_announced: bool) {
        let column = self.shape.columns.iter_mut().find(|column| column.name == from).unwrap();
        (column.name, column.renamed_from) = (to.into(), is_announced.then(|| from.into()));
        for row in self.rows.values_mut() {
            let value = row.remove(from).unwrap();
            row.insert(to.into(), value);
        }
        if self.a.as_deref() == Some(from) {
            self.a = is_announced.then(|| to.into());
        }
        self.take_name(to);
    }

    fn take_name(&mut self, name: &str) {
        self.used_names.insert(name.into());
        if name == "A" {
            self.a = Some(name.into());
        }
    }
}

fn event(op: &str, shape: &Shape, before: Option<&Row>, after: Option<&Row>) -> String {
    let (table, key) = (&shape.name.table, &shape.key);
    let event = json!({"op": op, "schema": "TEST", "table": table, "key": key, "before": before, "after": after});
    format!("{event}\n")
}
