//! Reads `binlog-do-db` and `binlog-ignore-db`, with which a server leaves databases out of its binlog.

use anyhow::Result;
use mysql_async::Row;

use super::{Server, field};

#[derive(Default)]
pub struct BinlogFilter {
    /// The names, with commas between them, here and below.
    only: String,
    ignored: String,
}

impl BinlogFilter {
    /// `status` is the answer to [`Server::binlog_status_query`].
    pub fn of(status: &Row) -> Result<Self> {
        Ok(Self {
            only: field(status, "Binlog_Do_DB")?,
            ignored: field(status, "Binlog_Ignore_DB")?,
        })
    }

    /// Such a server does not log DDL from a session whose default database it leaves out.
    pub fn is_set(&self) -> bool {
        !self.only.is_empty() || !self.ignored.is_empty()
    }

    /// Whether the binlog has the rows of this database.
    pub fn passes(&self, schema: &str, server: &Server) -> bool {
        let has = |list: &str| list.split(',').any(|name| server.table(name, "").schema == schema);
        if self.only.is_empty() { !has(&self.ignored) } else { has(&self.only) }
    }

    /// The change of settings that lets a database through.
    pub fn remedy(&self, schema: &str) -> String {
        match self.only.is_empty() {
            true => format!("# Take out: binlog-ignore-db = {schema}"),
            false => format!("binlog-do-db = {schema}"),
        }
    }
}
