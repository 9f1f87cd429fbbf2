//! Opens sessions on real MySQL servers, usually in a private database on the shared server.

use std::cell::RefCell;

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Opts, OptsBuilder, Row, Value};
use tokio::runtime::{Builder, Runtime};

use super::{Job, MysqlServer, Release, required_env, unique_name};

pub struct Mysql {
    /// The database that was created for this session and is dropped with it, or else empty.
    pub database: String,
    pub url: String,
    connection: RefCell<Conn>,
    runtime: Runtime,
    /// The private server, or `None` on the shared one.
    pub server: Option<MysqlServer>,
}

impl Mysql {
    pub fn new() -> Self {
        Self::at(&required_env("CDC_TEST_MYSQL"))
    }

    pub fn on(release: Release) -> Self {
        if release == Release::Mysql84 {
            Self::new()
        } else {
            Self::of(MysqlServer::start(release, &[]))
        }
    }

    pub fn of(server: MysqlServer) -> Self {
        let mut mysql = Self::at(&server.url("root"));
        mysql.server = Some(server);
        mysql
    }

    /// Stops the private server with `KILL` or `TERM`, and starts it again after `meanwhile`.
    pub fn restart(&mut self, signal: &str, meanwhile: impl FnOnce()) {
        let server = self.server.as_mut().unwrap();
        server.stop(signal);
        meanwhile();
        server.start_again(&[]);
        let mut again = Self::connect(&self.url).unwrap();
        std::mem::swap(&mut self.connection, &mut again.connection);
        std::mem::swap(&mut self.runtime, &mut again.runtime);
    }

    fn at(server: &str) -> Self {
        let mut mysql = Self::connect(server).unwrap();
        mysql.database = unique_name();
        mysql.url = format!("{}/{}", mysql.url, mysql.database);
        mysql.run(&format!("CREATE DATABASE {0}; USE {0}", mysql.database));
        mysql
    }

    pub fn connect(url: &str) -> mysql_async::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let options = OptsBuilder::from_opts(Opts::from_url(url)?)
            .prefer_socket(false)
            .max_allowed_packet(Some(1 << 30))
            .setup(vec!["SET time_zone = '+00:00'"]);
        let connection = RefCell::new(runtime.block_on(Conn::new(options))?);
        Ok(Self { url: url.into(), database: String::new(), connection, runtime, server: None })
    }

    /// A sink into this database, with more keys.
    pub fn sink(&self, keys: &str) -> String {
        format!("[[sink]]\ntype = \"mysql\"\nurl = \"{}\"\n{keys}\n", self.url)
    }

    pub fn job(&self) -> Job {
        Job::new(&self.sink(""))
    }

    #[track_caller]
    pub fn run(&self, statements: &str) {
        self.try_run(statements).unwrap();
    }

    pub fn try_run(&self, statements: &str) -> mysql_async::Result<()> {
        self.runtime.block_on(self.connection.borrow_mut().query_drop(statements))
    }

    /// Returns each row as `7|kettle|NULL`.
    #[track_caller]
    pub fn rows(&self, query: &str) -> Vec<String> {
        self.try_rows(query).unwrap()
    }

    /// Returns the query's first value, or `None` if it fails, as it does before its table exists.
    pub fn number(&self, query: &str) -> Option<u64> {
        self.try_rows(query).ok()?.first()?.parse().ok()
    }

    /// Lists a table's columns as `name type`, without the widths that MariaDB and MySQL 5.7 show.
    pub fn columns(&self, table: &str) -> Vec<String> {
        self.rows(&format!(
            "SELECT CONCAT(COLUMN_NAME, ' ', IF(DATA_TYPE IN ('int', 'bigint'), \
                 CONCAT(DATA_TYPE, IF(COLUMN_TYPE LIKE '%unsigned', ' unsigned', '')), COLUMN_TYPE)) \
             FROM information_schema.COLUMNS \
             WHERE TABLE_SCHEMA = DATABASE() AND TABLE_NAME = '{table}' ORDER BY ORDINAL_POSITION"
        ))
    }

    fn try_rows(&self, query: &str) -> mysql_async::Result<Vec<String>> {
        let rows: Vec<Row> = self.runtime.block_on(self.connection.borrow_mut().query(query))?;
        let text = |value| match value {
            Value::Bytes(bytes) => String::from_utf8(bytes).unwrap(),
            _ => "NULL".to_owned(),
        };
        let line = |row: Row| row.unwrap().into_iter().map(text).collect::<Vec<_>>().join("|");
        Ok(rows.into_iter().map(line).collect())
    }
}

impl Drop for Mysql {
    fn drop(&mut self) {
        if !self.database.is_empty() && self.server.is_none() {
            drop(self.try_run(&format!("DROP DATABASE {}", self.database)));
        }
    }
}
