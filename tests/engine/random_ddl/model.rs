//! Models orders joined to their product and their lines, whose other columns are added and
//! dropped.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::json;
use serde_json::value::RawValue;

use super::types::{ColumnType, TypeFamily};
use crate::support::{Job, Mysql, MysqlSource, OpenSearch, Release, assert_same_rows, transform};

/// Each table's columns begin with its letter.
pub const TABLES: [&str; 3] = ["orders", "products", "lines"];

pub struct JoinModel {
    pub source: MysqlSource,
    mysql: Mysql,
    search: OpenSearch,
    job: Job,
    /// By table and name, the columns that are compared.
    pub columns: BTreeMap<(&'static str, String), &'static ColumnType>,
    pub rng: Rng,
    /// The statements since the last run, which are shown if the test fails.
    statements: Vec<String>,
}

type Document = BTreeMap<String, Box<RawValue>>;

impl JoinModel {
    /// Each table has a column of each of these types, and the join takes those of the products.
    pub fn new(types: &[&'static ColumnType], seed: u64) -> Self {
        let (source, mysql, search) =
            (MysqlSource::new(Release::Mysql84), Mysql::new(), OpenSearch::new());
        source.run(
            "SET sql_mode = ''; CREATE TABLE products (id INT PRIMARY KEY); INSERT products VALUES (1), (2); \
             CREATE TABLE orders (id INT PRIMARY KEY, product INT NOT NULL); INSERT orders VALUES (1, 1), (2, 2), (3, 9); \
             CREATE TABLE `lines` (id INT PRIMARY KEY, `order` INT NOT NULL); INSERT `lines` VALUES (1, 1), (2, 1), (3, 2)",
        );
        let joined: Vec<String> =
            (0..types.len()).map(|index| format!("p{index} = \"p{index}\"")).collect();
        let join = format!(
            r#"table = "orders", with = "products", on = {{ product = "id" }}, columns = {{ {} }}"#,
            joined.join(", ")
        );
        let nest = r#"table = "orders", with = "lines", on = { id = "order" }, as = "lines""#;
        let sinks = mysql.sink("tables = [\"orders\"]") + &search.sink("tables = [\"orders\"]");
        let job = source.job(&(transform("enrich", &join) + &transform("nest", nest) + &sinks));
        let (columns, statements) = Default::default();
        let mut model =
            Self { source, mysql, search, job, columns, rng: Rng::with_seed(seed), statements };
        for table in TABLES {
            let columns = types.iter().enumerate().map(|(index, kind)| (name(table, index), *kind));
            model.add(table, columns.collect());
        }
        model.change_rows();
        model.run_and_compare();
        model
    }

    pub fn execute(&mut self, statement: &str) {
        assert!(self.try_execute(statement), "{statement}");
    }

    pub fn try_execute(&mut self, statement: &str) -> bool {
        let is_done = self.source.try_run(statement).is_ok();
        self.statements.extend(is_done.then(|| statement.to_owned()));
        is_done
    }

    pub fn alter(&mut self, table: &str, clauses: impl IntoIterator<Item = String>) {
        let clauses: Vec<String> = clauses.into_iter().collect();
        if !clauses.is_empty() {
            self.execute(&format!("ALTER TABLE `{table}` {}", clauses.join(", ")));
        }
    }

    pub fn add(&mut self, table: &'static str, columns: Vec<(String, &'static ColumnType)>) {
        self.alter(table, columns.iter().map(|(name, kind)| format!("ADD {name} {}", kind.sql)));
        self.columns.extend(columns.into_iter().map(|(name, kind)| ((table, name), kind)));
    }

    pub fn drop_columns(&mut self, table: &'static str, names: &[String]) {
        self.alter(table, names.iter().map(|name| format!("DROP {name}")));
        names.iter().for_each(|name| _ = self.columns.remove(&(table, name.clone())));
    }

    /// Renames the columns in one statement, each from the first name to the second.
    pub fn rename(&mut self, table: &'static str, pairs: &[(String, String)]) {
        self.alter(table, pairs.iter().map(|(old, new)| format!("RENAME COLUMN {old} TO {new}")));
        let moved: Vec<_> = pairs
            .iter()
            .map(|(old, new)| {
                ((table, new.clone()), self.columns.remove(&(table, old.clone())).unwrap())
            })
            .collect();
        self.columns.extend(moved);
    }

    /// Values that the server cannot convert at all are made NULL first.
    pub fn modify(&mut self, table: &'static str, name: &str, kind: &'static ColumnType) {
        let statement = format!("ALTER TABLE `{table}` MODIFY {name} {}", kind.sql);
        if !self.try_execute(&statement) {
            self.execute(&format!("UPDATE `{table}` SET {name} = NULL; {statement}"));
        }
        self.columns.insert((table, name.into()), kind);
    }

    pub fn value_of(&mut self, kind: &ColumnType) -> &'static str {
        self.rng.choice(kind.values.iter().copied().chain(["NULL"]).collect::<Vec<_>>()).unwrap()
    }

    /// In each table one row gets new values, and one is deleted and inserted again.
    pub fn change_rows(&mut self) {
        for table in TABLES {
            let id = self.rng.u8(1..=2);
            let row = if table == "products" {
                format!("(id) VALUES ({id})")
            } else {
                let parent = if table == "orders" { "product" } else { "`order`" };
                format!("(id, {parent}) VALUES ({id}, {})", self.rng.u8(1..=2))
            };
            self.execute(&format!("DELETE FROM `{table}` WHERE id = {id}; INSERT `{table}` {row}"));
            for id in [id, self.rng.u8(1..=3)] {
                let sets: Vec<String> = self
                    .of(table)
                    .iter()
                    .map(|(name, kind)| format!("{name} = {}", self.value_of(kind)))
                    .collect();
                if !sets.is_empty() {
                    self.execute(&format!(
                        "UPDATE `{table}` SET {} WHERE id = {id}",
                        sets.join(", ")
                    ));
                }
            }
        }
    }

    pub fn of(&self, table: &str) -> Vec<(String, &'static ColumnType)> {
        let columns = self.columns.iter().filter(|((of, _), _)| *of == table);
        columns.map(|((_, name), kind)| (name.clone(), *kind)).collect()
    }

    /// Runs the pipeline, and compares the targets with the same join in the source's SQL.
    pub fn run_and_compare(&mut self) {
        println!("{};\n-- run", std::mem::take(&mut self.statements).join(";\n"));
        self.job.once().succeeds();
        let is_joined = |(name, _): &(String, _)| !name.ends_with("_new");
        let columns: Vec<_> = self
            .of("orders")
            .into_iter()
            .chain(self.of("products").into_iter().filter(is_joined))
            .collect();
        let from = "orders LEFT JOIN products ON products.id = product";
        let expected = cells(&self.source, "orders.id", from, &columns);
        assert_same_rows(
            "the table",
            expected.clone(),
            cells(&self.mysql, "id", "orders", &columns),
        );
        let documents: Vec<Document> =
            self.search.sources("orders").iter().map(|text| parse(text)).collect();
        assert_same_rows("the index", expected, cells_of(&documents, &columns, false));

        let line_columns = self.of("lines");
        let expected = cells(&self.source, "id", "`lines`", &line_columns);
        let in_table = self.mysql.rows("SELECT `lines` FROM orders");
        let in_index =
            documents.iter().map(|document| document["lines"].get().to_owned()).collect();
        for (target, arrays) in [("the table's lines", in_table), ("the index's lines", in_index)] {
            let lines: Vec<Document> =
                arrays.iter().flat_map(|array| parse::<Vec<Document>>(array)).collect();
            assert_same_rows(target, expected.clone(), cells_of(&lines, &line_columns, true));
            assert!(
                lines.iter().all(|line| line.len() == line_columns.len() + 2),
                "{target} have dropped columns"
            );
        }

        for (name, bound) in
            columns.iter().filter_map(|(name, kind)| Some((name, kind.family.bound()?)))
        {
            // A conversion can give a day that is in no calendar, and a YEAR would take 50 for 2050.
            let condition = if bound.contains('-') {
                format!("{name} > '{bound}' AND MONTH({name}) * DAY({name}) > 0")
            } else {
                format!("{name} + 0 > {bound}")
            };
            let expected =
                self.source.rows(&format!("SELECT orders.id FROM {from} WHERE {condition}"));
            let found = self.search.find("orders", json!({ "range": { name: { "gt": bound } } }));
            let ids = found.iter().map(|id| id.split('_').next().unwrap().to_owned()).collect();
            assert_same_rows(&format!("a search of {name}"), expected, ids);
        }
    }
}

pub fn name(table: &str, index: usize) -> String {
    format!("{}{index}", &table[..1])
}

/// Lists each cell with its row's id, its column and its value, and also each row's id alone.
fn cells(server: &Mysql, id: &str, from: &str, columns: &[(String, &ColumnType)]) -> Vec<String> {
    let quoted = |(name, kind): &(String, &ColumnType)| {
        format!(", CAST({} AS CHAR)", kind.family.select(name))
    };
    let query = format!(
        "SELECT JSON_ARRAY({id}{}) FROM {from}",
        columns.iter().map(quoted).collect::<String>()
    );
    let mut cells = Vec::new();
    for row in server.rows(&query) {
        let row: Vec<serde_json::Value> = parse(&row);
        let values = columns.iter().zip(&row[1..]);
        cells
            .extend(values.map(|((name, kind), value)| {
                cell(&row[0].to_string(), name, kind, value.as_str())
            }));
        cells.push(row[0].to_string());
    }
    cells
}

/// An event has a JSON column's text in a string, and so has an array of lines.
fn cells_of(
    documents: &[Document],
    columns: &[(String, &ColumnType)],
    has_json_as_text: bool,
) -> Vec<String> {
    let mut cells = Vec::new();
    for document in documents {
        let id = document["id"].get();
        for (name, kind) in columns {
            let json = document.get(name).map(|value| value.get()).filter(|json| *json != "null");
            let is_number =
                matches!(kind.family, TypeFamily::Exact | TypeFamily::Float | TypeFamily::Double);
            // A number that has become a string, or the reverse, then differs.
            let text = json.map(|json| {
                match is_number || (kind.family == TypeFamily::Json && !has_json_as_text) {
                    true => json.to_owned(),
                    false => {
                        serde_json::from_str(json).unwrap_or_else(|_| format!("no string: {json}"))
                    }
                }
            });
            cells.push(cell(id, name, kind, text.as_deref()));
        }
        cells.push(id.into());
    }
    cells
}

fn cell(id: &str, name: &str, kind: &ColumnType, text: Option<&str>) -> String {
    format!("{id} {name} {}: {:?}", kind.sql, text.map(|text| kind.family.normalize(text)))
}

fn parse<T: serde::de::DeserializeOwned>(json: &str) -> T {
    serde_json::from_str(json).unwrap()
}
