//! The DDL that tests can run.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Database;
use super::redo::{Body, Record};
use super::table::{Column, Table};
use crate::tokens::{bare, split};

impl Database {
    pub(super) fn ddl(&mut self, session: u32, sql: &str, tokens: &[&str]) -> Result<(), String> {
        let name = bare(tokens[2]);
        let mut table = match tokens {
            ["CREATE", "TABLE", _, "(", items @ .., ")"] => self.create(&name, items),
            _ => self.table(&name).unwrap_or_else(|| panic!("there is no {name}")).clone(),
        };
        let is_busy =
            self.transactions.values().flat_map(|own| &own.changes).any(|own| own.0 == table.id);
        if is_busy || self.transactions.contains_key(&session) {
            return Err("resource busy".into());
        }
        let mut columns = table.columns.to_vec();
        let position =
            |name: &str| table.columns.iter().position(|own| own.name == bare(name)).unwrap();
        match (tokens[0], &tokens[3..]) {
            ("CREATE", _) => {}
            ("TRUNCATE", []) => table.rows.clear(),
            ("DROP", []) => table.is_dropped = true,
            ("ALTER", ["ADD", "SUPPLEMENTAL", ..]) => table.logs_all_columns = true,
            ("ALTER", ["ADD", "(", items @ .., ")"]) => {
                columns.extend(split(items, ",").into_iter().map(|item| self.column(item)));
            }
            ("ALTER", ["DROP", "COLUMN", name]) => {
                columns.remove(position(name));
                columns.retain(|column| !column.is_unused);
            }
            ("ALTER", ["SET", "UNUSED", "(", name, ")"]) => {
                let column = &mut columns[position(name)];
                (column.name, column.is_unused) =
                    (format!("SYS_C{:05}_26010100:00:00$", column.id), true);
            }
            ("ALTER", ["RENAME", "COLUMN", old, "TO", new]) => {
                columns[position(old)].name = bare(new)
            }
            // Only its redo is modelled.
            ("ALTER", ["EXCHANGE", "PARTITION", ..]) => {}
            ("ALTER", ["RENAME", "TO", new]) => table.name = bare(new),
            _ => panic!("the double does not know {sql}"),
        }
        // A new list is a new version, under which older redo no longer decodes.
        if !columns.iter().map(|own| &own.name).eq(table.columns.iter().map(|own| &own.name)) {
            table.columns = Arc::new(columns);
        }
        let body = Body::Ddl(name, sql.into());
        self.log(
            session,
            Record { operation: 5, table: Some(table.id), body, ..Record::default() },
        );
        self.commit(session);
        self.write_log_buffers();
        self.tables.insert(table.id, Table { altered_at: self.scn, ..table });
        Ok(())
    }

    fn create(&mut self, name: &str, items: &[&str]) -> Table {
        let (mut columns, mut key) = (Vec::<Column>::new(), Vec::new());
        for item in split(items, ",") {
            if let ["PRIMARY", "KEY", "(", names @ .., ")"] = item {
                let id = |name: &[&str]| {
                    columns.iter().find(|own| own.name == bare(name[0])).unwrap().id
                };
                key = split(names, ",").into_iter().map(id).collect();
                continue;
            }
            let declaration = item.strip_suffix(&["PRIMARY", "KEY"]);
            columns.push(self.column(declaration.unwrap_or(item)));
            key.extend(declaration.and(columns.last()).map(|column| column.id));
        }
        Table {
            id: 70_000 + u64::from(self.next_serial()),
            name: name.into(),
            is_dropped: false,
            columns: Arc::new(columns),
            key,
            logs_all_columns: false,
            altered_at: 0,
            rows: BTreeMap::new(),
        }
    }

    fn column(&mut self, item: &[&str]) -> Column {
        let (data_type, size) = match item[1..] {
            ["TIMESTAMP" | "INTERVAL", ..] => {
                (item[1..].join(" ").replace(" ( ", "(").replace(" )", ")"), (None, None))
            }
            [name] => (name.into(), (None, None)),
            [name, "(", size, ")"] => {
                (name.into(), (size.parse().ok(), (name == "NUMBER").then_some(0)))
            }
            [name, "(", size, ",", scale, ")"] => {
                (name.into(), (size.parse().ok(), scale.parse().ok()))
            }
            _ => panic!("the double does not know the column {item:?}"),
        };
        Column { id: self.next_serial(), name: bare(item[0]), data_type, size, is_unused: false }
    }
}
