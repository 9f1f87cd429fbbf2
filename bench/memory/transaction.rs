//! Measures the peak memory of `cdc-run` while one transaction goes from the Oracle double through
//! a filter into a `discard` sink.

use std::fs;
use std::os::unix::fs::symlink;

use anyhow::{Error, Result, ensure};
use oracle_double::{Database, Flavor, PASSWORD, Server, USER};

use super::compare_with_a_tenth;
use crate::process::{ResourceUsage, command, measure};

const ROWS_PER_LOG: u64 = 500_000;
const TABLE: [&str; 2] = [
    "CREATE TABLE T (ID NUMBER(12) PRIMARY KEY, NAME VARCHAR2(60), PRICE NUMBER(9,2))",
    "ALTER TABLE T ADD SUPPLEMENTAL LOG DATA (ALL) COLUMNS",
];

/// An operation code, and the redo for one row.
type RowRedo = fn(u64) -> (u16, String);

fn insert(id: u64) -> (u16, String) {
    (
        1,
        format!(
            r#"insert into "SHOP"."T"("ID","NAME","PRICE") values ('{id}','customer {id:040}','29.71')"#
        ),
    )
}

/// Each row takes the key of the next, which is the most work that a transaction can make.
fn renumber(id: u64) -> (u16, String) {
    let row = format!(r#""ID" = '{id}' and "NAME" = 'customer {id:040}' and "PRICE" = '29.71'"#);
    (3, format!(r#"update "SHOP"."T" set "ID" = '{}' where {row}"#, id + 1))
}

pub fn run(rows: u64) -> Result<()> {
    compare_with_a_tenth("INSERT", rows, |rows| peak(insert, rows))?;
    compare_with_a_tenth("UPDATE … SET ID = ID + 1", rows, |rows| peak(renumber, rows))
}

fn peak(redo: RowRedo, rows: u64) -> Result<f64> {
    let mut database = Database::new(Flavor::NonCdb, 1);
    TABLE.into_iter().try_for_each(|statement| database.run(0, statement)).map_err(Error::msg)?;
    let start = database.scn;
    for id in 1..=rows {
        let (operation, text) = redo(id);
        database.write_redo(0, "T", operation, text);
        if id % ROWS_PER_LOG == 0 {
            database.switch_log(0);
        }
    }
    database.run(0, "COMMIT").map_err(Error::msg)?;
    let (server, folder) = (Server::start(database), tempfile::tempdir()?);
    symlink(oracle_double::library(), folder.path().join("libclntsh.so"))?;
    let pipeline = format!(
        "[source]\ntype = 'oracle'\nconnect = '{}'\nuser = '{USER}'\npassword = '{PASSWORD}'\n\
         tables = ['shop.t']\nstart = {{ scn = {start} }}\n\
         [[transform]]\nplugin = 'filter'\nconfig = {{ where = 'PRICE > 10' }}\n[[sink]]\ntype = 'discard'\n",
        server.connect()
    );
    fs::write(folder.path().join("job.toml"), pipeline)?;
    let ResourceUsage { megabytes, log, .. } =
        measure(command(folder.path(), &["--once"]).env("LD_LIBRARY_PATH", folder.path()))?;
    // Renumbering also frees the lowest key.
    let took = |count: u64| log.contains(&format!("took {count} changes"));
    ensure!(took(rows) || took(rows + 1), "not all rows were delivered:\n{log}");
    Ok(megabytes)
}
