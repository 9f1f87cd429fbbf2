//! Wraps an asynchronous connection in blocking calls, which a shutdown interrupts.

use std::time::Duration;

use anyhow::{Context, Error, Result};
use cdc_core::Shutdown;
use cdc_mysql_client as mysql_client;
use cdc_mysql_client::with_timeout;
use mysql_async::prelude::{FromRow, Queryable};
use mysql_async::{BinlogStream, BinlogStreamRequest, Conn, OptsBuilder, Row};
use tokio::runtime::{Builder, Runtime};

use crate::settings::ConnectionSettings;

/// An update holds two images, so it can be larger than the server lets a client send.
const PACKET_BYTES: usize = 1 << 30;
/// A chunk may need a sort before its first row.
const ROW_TIMEOUT: Duration = Duration::from_secs(600);
/// Whatever the server's defaults, no result is cut short or padded, and slow sinks end no session.
const SETUP: [&str; 3] = [
    "SET NAMES utf8mb4",
    "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ",
    "SET time_zone = '+00:00', sql_mode = 'ALLOW_INVALID_DATES', autocommit = 1, \
     completion_type = 0, sql_select_limit = 18446744073709551615, sql_big_selects = 1, \
     sql_quote_show_create = 1, max_sort_length = 16384, lock_wait_timeout = 2, \
     net_write_timeout = 86400, wait_timeout = 86400 \
     /*!50708 , max_execution_time = 0 */ \
     /*!80003 , information_schema_stats_expiry = 0 */ \
     /*!80030 , show_gipk_in_create_table_and_information_schema = 1 */ \
     /*M!100500 , max_statement_time = 0 */",
];

/// Runs one connection's futures on the calling thread.
pub struct InterruptibleRuntime {
    pub tokio: Runtime,
    pub shutdown: Shutdown,
}

impl InterruptibleRuntime {
    /// Gives up at a shutdown, after which the connection is of no more use.
    pub fn block_on<T, E: Into<Error>>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T> {
        self.tokio.block_on(self.shutdown.interruptible(work))?.map_err(Into::into)
    }
}

pub struct Session {
    connection: Conn,
    runtime: InterruptibleRuntime,
    pub timeout: Duration,
    /// The server's.
    pub identity: String,
}

impl Session {
    pub fn open(login: &ConnectionSettings, shutdown: &Shutdown) -> Result<Self> {
        let tokio = Builder::new_current_thread().enable_all().build()?;
        let runtime = InterruptibleRuntime { tokio, shutdown: shutdown.clone() };
        let options = OptsBuilder::from_opts(login.options.clone())
            .max_allowed_packet(Some(PACKET_BYTES))
            .stmt_cache_size(2)
            .setup(SETUP.into());
        let mut connection = runtime.block_on(mysql_client::connect(options, "source"))?;
        let identity = mysql_client::server_identity(&mut connection);
        let identity = runtime.block_on(with_timeout(login.timeout, identity))?;
        Ok(Self { connection, runtime, timeout: login.timeout, identity })
    }

    pub fn run(&mut self, sql: &str) -> Result<()> {
        self.results(sql).map(drop)
    }

    pub fn rows<T: FromRow>(&mut self, sql: &str) -> Result<Vec<T>> {
        let rows = self.results(sql)?.into_iter().flatten().map(mysql_async::from_row_opt);
        rows.collect::<Result<_, _>>()
            .with_context(|| format!("the answer to {sql} has an unexpected form"))
    }

    pub fn row<T: FromRow>(&mut self, sql: &str) -> Result<T> {
        self.rows(sql)?.into_iter().next().with_context(|| format!("{sql} gives no row"))
    }

    /// No DDL can change a table that `read` has read until it returns.
    pub fn in_transaction<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.run("START TRANSACTION READ ONLY")?;
        let outcome = read(self);
        self.run("COMMIT; SET NAMES utf8mb4").and(outcome)
    }

    /// The rows of each of several statements, which go to the server as one.
    pub fn results(&mut self, sql: &str) -> Result<Vec<Vec<Row>>> {
        let read = async {
            let (mut answer, mut results) = (self.connection.query_iter(sql).await?, Vec::new());
            while !answer.is_empty() {
                results.push(answer.collect().await?);
            }
            // A later statement's error would be left for the next query.
            answer.drop_result().await.map(|()| results)
        };
        self.runtime.block_on(with_timeout(self.timeout, read))
    }

    /// Uses the binary protocol, where floats keep all their digits.
    pub fn each_row(&mut self, sql: &str, mut take: impl FnMut(Row) -> Result<()>) -> Result<()> {
        let timeout = self.timeout.max(ROW_TIMEOUT);
        self.runtime.block_on(async {
            let mut rows = with_timeout(timeout, self.connection.exec_iter(sql, ())).await?;
            while let Some(row) = with_timeout(timeout, rows.next()).await? {
                take(row)?;
            }
            anyhow::Ok(())
        })
    }

    /// DDL waits for an open read view, and the application waits behind the DDL. So until the view
    /// ends, the server is to hang up on a reader that a stalled sink holds back.
    pub fn shorten_timeouts(&mut self) -> Result<()> {
        self.run("SET net_write_timeout = 10, wait_timeout = 10")
    }

    pub fn end_view(&mut self) -> Result<()> {
        self.run("COMMIT; SET NAMES utf8mb4; SET net_write_timeout = 86400, wait_timeout = 86400")
    }

    pub fn into_binlog(
        self,
        request: BinlogStreamRequest,
    ) -> Result<(BinlogStream, InterruptibleRuntime)> {
        let stream = with_timeout(self.timeout, self.connection.get_binlog_stream(request));
        Ok((self.runtime.block_on(stream)?, self.runtime))
    }
}

/// A column of a result whose columns differ between servers.
pub fn field<T: mysql_async::prelude::FromValue>(row: &Row, name: &str) -> Result<T> {
    row.get_opt(name).and_then(Result::ok).with_context(|| format!("the server gives no {name}"))
}
