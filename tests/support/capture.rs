//! Builds Oracle captures for `--replay`, with rows in the forms that LogMiner gives.

use serde_json::{Value, json};

/// An Oracle table that makes redo for its rows. A row is written as `7|kettle|NULL|_`, where `_`
/// is a column that the redo leaves out.
#[derive(Clone)]
pub struct OracleTable {
    pub owner: String,
    pub name: String,
    pub definition: Value,
    /// Names and types.
    columns: Vec<(String, String)>,
}

#[derive(Clone)]
pub struct Redo(pub Value);

#[derive(Clone, Default)]
pub struct Capture {
    pub text: String,
    scn: u64,
    transactions: u32,
}

impl OracleTable {
    /// For example, `OracleTable::new("SHOP.T", "ID", "ID NUMBER(9); NAME VARCHAR2(20)")`. Key
    /// columns are separated by `; ` too.
    pub fn new(name: &str, key: &str, columns: &str) -> Self {
        let (owner, name) = name.split_once('.').unwrap();
        let columns: Vec<(String, String)> = (columns.split("; "))
            .map(|column| column.split_once(' ').unwrap())
            .map(|(name, kind)| (name.into(), kind.into()))
            .collect();
        let definition = json!({
            "OWNER": owner,
            "TABLE_NAME": name,
            "OBJECT_ID": 70_000 + name.bytes().map(u32::from).sum::<u32>(),
            "PRIMARY_KEY": key.split_terminator("; ").collect::<Vec<_>>(),
            "COLUMNS": columns.iter().map(|(name, kind)| define(name, kind)).collect::<Vec<_>>(),
        });
        Self { owner: owner.into(), name: name.into(), definition, columns }
    }

    pub fn insert(&self, row: &str) -> Redo {
        let (names, values): (Vec<_>, Vec<_>) = self.literals(row).into_iter().unzip();
        let (names, values) = (names.join(","), values.join(","));
        self.redo(1, &format!("insert into {}({names}) values ({values});", self.quoted()))
    }

    pub fn update(&self, before: &str, after: &str) -> Redo {
        let (old, new) = (self.literals(before), self.literals(after));
        let mut changed: Vec<_> = new.iter().filter(|pair| !old.contains(pair)).collect();
        changed.extend(new.last().filter(|_| changed.is_empty()));
        let sets: Vec<_> =
            changed.iter().map(|(name, value)| format!("{name} = {value}")).collect();
        let (table, sets, condition) = (self.quoted(), sets.join(", "), self.condition(before));
        self.redo(3, &format!("update {table} set {sets} where {condition};"))
    }

    pub fn delete(&self, row: &str) -> Redo {
        self.redo(2, &format!("delete from {} where {};", self.quoted(), self.condition(row)))
    }

    pub fn truncate(&self) -> Redo {
        self.redo(5, &format!("truncate table {};", self.quoted()))
    }

    /// Builds a redo row for this table with any `OPERATION_CODE`.
    pub fn redo(&self, operation: u16, sql: &str) -> Redo {
        Redo(json!({
            "OPERATION_CODE": operation,
            "SEG_OWNER": self.owner,
            "TABLE_NAME": self.name,
            "DATA_OBJ#": self.definition["OBJECT_ID"],
            "SQL_REDO": sql,
        }))
    }

    pub fn quoted(&self) -> String {
        format!("\"{}\".\"{}\"", self.owner, self.name)
    }

    pub fn condition(&self, row: &str) -> String {
        let term = |(name, value): (String, String)| match &*value {
            "NULL" => format!("{name} IS NULL"),
            _ => format!("{name} = {value}"),
        };
        self.literals(row).into_iter().map(term).collect::<Vec<_>>().join(" and ")
    }

    fn literals(&self, row: &str) -> Vec<(String, String)> {
        assert_eq!(row.split('|').count(), self.columns.len(), "{row}");
        let given = self.columns.iter().zip(row.split('|')).filter(|(_, value)| *value != "_");
        given.map(|((name, kind), value)| (format!("\"{name}\""), literal(kind, value))).collect()
    }
}

fn define(name: &str, kind: &str) -> Value {
    let sized = kind.strip_suffix(')').filter(|_| !kind.starts_with(['T', 'I']));
    let Some((kind, sizes)) = sized.and_then(|kind| kind.split_once('(')) else {
        return json!({ "COLUMN_NAME": name, "DATA_TYPE": kind });
    };
    let mut sizes = sizes.split(',').map(|size| size.parse::<i32>().unwrap());
    let (first, scale) = (sizes.next(), sizes.next().unwrap_or(0));
    match kind {
        "NUMBER" => json!({
            "COLUMN_NAME": name, "DATA_TYPE": kind, "DATA_PRECISION": first, "DATA_SCALE": scale
        }),
        _ => json!({ "COLUMN_NAME": name, "DATA_TYPE": kind, "DATA_LENGTH": first }),
    }
}

fn literal(kind: &str, value: &str) -> String {
    let text = format!("'{}'", value.replace('\'', "''"));
    match kind.split(['(', ' ']).next().unwrap() {
        _ if value == "NULL" || value.starts_with("EMPTY_") => value.into(),
        "DATE" => format!("TO_DATE(' {value}', 'SYYYY-MM-DD HH24:MI:SS')"),
        "TIMESTAMP" if kind.ends_with("ZONE") => format!("TO_TIMESTAMP_TZ(' {value}')"),
        "TIMESTAMP" => format!("TO_TIMESTAMP(' {value}')"),
        "INTERVAL" if kind.contains("YEAR") => format!("TO_YMINTERVAL({text})"),
        "INTERVAL" => format!("TO_DSINTERVAL({text})"),
        "RAW" | "BLOB" => format!("HEXTORAW({text})"),
        _ => text,
    }
}

impl Redo {
    pub fn with(mut self, column: &str, value: impl Into<Value>) -> Self {
        self.0[column] = value.into();
        self
    }

    /// Gives the row a real ROWID instead of the placeholder.
    pub fn at(self, slot: u32) -> Self {
        self.with("ROW_ID", format!("AAAR0qAAHB{slot:08}"))
    }

    /// Marks the row as one that undoes an earlier change.
    pub fn undoing(self) -> Self {
        self.with("ROLLBACK", 1)
    }
}

impl Capture {
    pub fn of(tables: &[&OracleTable]) -> Self {
        let mut capture = Self::default();
        for table in tables {
            capture.define(table);
        }
        capture
    }

    pub fn define(&mut self, table: &OracleTable) -> &mut Self {
        self.line(&json!({ "TABLE": table.definition }).to_string())
    }

    /// Adds a snapshot row; `values` is a JSON object.
    pub fn snapshot(&mut self, table: &OracleTable, values: &str) -> &mut Self {
        let (owner, name, scn) = (json!(table.owner), json!(table.name), self.scn);
        self.line(&format!(
            r#"{{"ROW":{{"OWNER":{owner},"TABLE_NAME":{name},"SCN":{scn},"VALUES":{values}}}}}"#
        ))
    }

    /// Adds one whole transaction with these rows.
    pub fn commit(&mut self, rows: impl IntoIterator<Item = Redo>) -> &mut Self {
        let xid = self.begin();
        for row in rows {
            self.add(&xid, row);
        }
        self.end(&xid, true)
    }

    pub fn begin(&mut self) -> String {
        self.transactions += 1;
        let xid = format!("{:08X}00100000", self.transactions);
        self.add(&xid, Redo(json!({ "OPERATION_CODE": 6 })));
        xid
    }

    pub fn end(&mut self, xid: &str, commits: bool) -> &mut Self {
        self.add(xid, Redo(json!({ "OPERATION_CODE": if commits { 7 } else { 36 } })))
    }

    pub fn add(&mut self, xid: &str, Redo(redo): Redo) -> &mut Self {
        self.scn += 1;
        let mut row = json!({
            "SCN": self.scn,
            "TIMESTAMP": "2026-03-02 09:00:00",
            "XID": xid,
            "ROW_ID": "AAAAAAAAAAAAAAAAAA",
            "RS_ID": format!(" 0x000001.{:08x}.0010 ", self.scn),
        });
        row.as_object_mut().unwrap().extend(redo.as_object().unwrap().clone());
        self.line(&row.to_string())
    }

    pub fn line(&mut self, line: &str) -> &mut Self {
        self.text.extend([line, "\n"]);
        self
    }
}
