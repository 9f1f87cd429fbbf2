//! Connects to MySQL, quotes its names and classifies its errors, for both the source and the sink.

pub mod catalog;
mod tls;

use std::collections::HashMap;
use std::io;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Error, Result};
use cdc_core::config::Secret;
use cdc_core::retry::retry_briefly;
use futures_util::future::poll_immediate;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, DriverError, Opts, OptsBuilder};

/// The sink keeps its position in this table, which the source never captures.
pub const POSITION_TABLE: &str = "_cdc_run_position";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const ACCESS_DENIED: u16 = 1045;
const USER_LIMIT_REACHED: [u16; 2] = [1203, 1226];
/// The server counts a connection for a moment after it was closed.
const USER_LIMIT_PAUSES: [Duration; 10] = [Duration::from_millis(50); 10];
const KEEPALIVE: Duration = Duration::from_secs(30);

/// Builds the driver's options from the settings `url`, `user` and `password`. With `ca_pem`,
/// TLS is required and only those authorities are trusted. Call it once for each source or sink.
pub fn connect_options(
    url: &Secret,
    (user, password): (Option<&str>, Option<&Secret>),
    ca_pem: Option<Vec<u8>>,
) -> Result<Opts> {
    let url = url.url(&["mysql"])?;
    let parsed = Opts::from_url(url.as_str()).context("`url` is not a MySQL URL")?;
    let login = tls::configure(&url, &parsed, ca_pem)
        .user(user.or(parsed.user()))
        .pass(password.map(Secret::reveal).or(parsed.pass()));
    Ok(login.into())
}

/// `role` is "source" or "sink", for the error message.
pub async fn connect(options: OptsBuilder, role: &str) -> Result<Conn> {
    let options: Opts = options
        // The database may not exist yet.
        .db_name(None::<String>)
        // Otherwise the driver would switch to whichever local server has the same socket path.
        .prefer_socket(false)
        .tcp_keepalive(Some(KEEPALIVE))
        .into();
    let log_in = async || with_timeout(CONNECT_TIMEOUT, tls::connect(&options)).await;
    retry_briefly(USER_LIMIT_PAUSES.into_iter(), is_over_user_limit, log_in).await.map_err(|error| {
        let remedy = match (&error, tls::remedy(&error)) {
            (mysql_async::Error::Server(cause), _) if cause.code == ACCESS_DENIED => format!(
                "the {role}'s password is wrong, or its user may not log in from this host or needs TLS"
            ),
            _ if is_over_user_limit(&error) => format!(
                "the {role}'s user is allowed no further connection, so raise its limit with ALTER USER"
            ),
            (_, Some(remedy)) => remedy.into(),
            (_, None) => format!("check that it runs, and the {role}'s `url`"),
        };
        Error::new(error)
            .context(format!("cannot connect to MySQL at {}; {remedy}", address(&options)))
    })
}

fn is_over_user_limit(error: &mysql_async::Error) -> bool {
    matches!(error, mysql_async::Error::Server(cause) if USER_LIMIT_REACHED.contains(&cause.code))
}

/// Fails as a broken connection would if `work` takes longer than `limit`.
pub async fn with_timeout<T>(
    limit: Duration,
    work: impl Future<Output = mysql_async::Result<T>>,
) -> mysql_async::Result<T> {
    // Most rows have arrived already, and need no timer.
    let mut work = pin!(work);
    if let Some(outcome) = poll_immediate(&mut work).await {
        return outcome;
    }
    let timed_out = |_| io::Error::new(io::ErrorKind::TimedOut, "it does not answer");
    tokio::time::timeout(limit, work).await.map_err(timed_out)?
}

/// Identifies a server, whatever address it is reached by.
pub async fn server_identity(connection: &mut Conn) -> mysql_async::Result<String> {
    let names = ["hostname", "port", "server_id", "datadir"];
    let list = names.join("', '");
    let query = format!("SHOW VARIABLES WHERE Variable_name IN ('server_uuid', '{list}')");
    let mut values: HashMap<String, String> = connection.query(query).await?.into_iter().collect();
    let uuid = values.remove("server_uuid");
    Ok(uuid.unwrap_or_else(|| names.map(|name| values.remove(name).unwrap_or_default()).join(":")))
}

pub fn quote_identifier(identifier: &str) -> String {
    format!("`{}`", identifier.replace('`', "``"))
}

/// A string literal that means the same under any `sql_mode` and character set.
pub fn text_literal(text: &str) -> String {
    format!("_utf8mb4 x'{}'", hex::encode(text))
}

pub fn address(server: &Opts) -> String {
    format!("{}:{}", server.ip_or_hostname(), server.tcp_port())
}

/// The server's error code, if the error came from the server.
pub fn error_code(error: &Error) -> Option<u16> {
    match error.downcast_ref()? {
        mysql_async::Error::Server(cause) => Some(cause.code),
        _ => None,
    }
}

/// Whether the statement was undone so that another session could go on: a deadlock, or one of
/// TiDB's write conflicts and schema changes.
pub fn is_conflict(error: &Error) -> bool {
    matches!(error_code(error), Some(1213 | 8002 | 8005 | 8022 | 8028 | 9007))
}

/// Whether a new connection and some waiting may cure the error.
pub fn is_transient(error: &Error) -> bool {
    match error_code(error) {
        // Lock wait timeout; the catalog cannot show a table during someone's DDL on it.
        Some(1205 | 1684) => true,
        // Too many connections; shutting down; killed; closed as idle.
        Some(1040 | 1053 | 1317 | 1927 | 3169 | 4031) => true,
        // Read-only, or a Galera node that is not ready, as in a failover; a full disk.
        Some(1290 | 1792 | 1836 | 1047 | 1021 | 1114) => true,
        // TiDB's other nodes are away or busy, so that it lacks the schema, a timestamp or the data.
        Some(8027 | 8120 | 9001..=9005 | 9008 | 9010 | 9012 | 9013) => true,
        // TiDB: another session has locked the table; a prepared statement's table has changed.
        Some(8020 | 8113) => true,
        Some(_) => is_conflict(error),
        None => matches!(
            error.downcast_ref(),
            Some(
                mysql_async::Error::Io(_)
                    | mysql_async::Error::Driver(DriverError::ConnectionClosed)
            )
        ),
    }
}
