//! Tells a server that is busy, as with a long ALTER TABLE, from a connection that has died silently.

use std::time::Duration;

use anyhow::Error;
use cdc_mysql_client as mysql_client;
use cdc_mysql_client::within;
use cdc_sink_kit::TransientError;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Opts, OptsBuilder};
use xxhash_rust::xxh3::xxh3_128;

use crate::link::Link;

pub const SILENCE: Duration = Duration::from_secs(30);

/// Returns only once the server is away, or has had nothing to do for `session` in a whole `period`.
/// A statement that takes that long is `held_up`, with its state as the server words it.
pub async fn watch(
    server: &Opts,
    (session, period): (u64, Duration),
    mut held_up: impl FnMut(&str),
) -> Error {
    let query = format!(
        "SELECT IF(TIME < {seconds}, NULL, STATE) FROM information_schema.PROCESSLIST \
         WHERE ID = {session} AND (COMMAND <> 'Sleep' OR TIME < {seconds})",
        seconds = period.as_secs().max(1)
    );
    let mut is_busy = async || {
        let options = OptsBuilder::from_opts(server.clone());
        let mut connection = mysql_client::connect(options, "sink").await?;
        let found = within(period, connection.query_first::<Option<String>, _>(&query)).await?;
        found.iter().flatten().for_each(|state| held_up(state));
        drop(within(period, connection.disconnect()).await);
        anyhow::Ok(found.is_some())
    };
    loop {
        tokio::time::sleep(period).await;
        // A server that refuses a second connection has answered.
        if !is_busy().await.unwrap_or_else(|error| mysql_client::code(&error).is_some()) {
            let address = mysql_client::address(server);
            return TransientError(format!("{address} has not answered for {period:?}")).into();
        }
    }
}

/// Ends the `writer`'s earlier session. If the server has not seen that go, it keeps its locks for
/// hours. A server with no named locks must be left to that.
pub async fn succeed(link: &mut Link, writer: &str) {
    let Link { connection, is_tidb, .. } = link;
    let lock = lock_of(writer);
    let work = async {
        let holder = connection.query_first(format!("SELECT IS_USED_LOCK({lock})")).await?;
        // TiDB says 1 for any other session.
        if let Some(Some::<u64>(holder)) = holder.filter(|_| !*is_tidb) {
            drop(connection.query_drop(format!("KILL {holder}")).await);
        }
        connection.query_drop(format!("DO GET_LOCK({lock}, 5)")).await
    };
    drop(within(SILENCE, work).await);
}

/// Says whether no other session is any of these writers.
pub async fn try_locks(connection: &mut Conn, writers: &[String]) -> bool {
    let locks: Vec<_> =
        writers.iter().map(|own| format!("GET_LOCK({}, 0)", lock_of(own))).collect();
    let has_all = connection.query_first(format!("SELECT 0 NOT IN ({})", locks.join(", "))).await;
    !matches!(has_all, Ok(Some(Some(false))))
}

pub async fn release_locks(connection: &mut Conn) {
    drop(connection.query_drop("DO RELEASE_ALL_LOCKS()").await);
}

pub fn lock_of(writer: &str) -> String {
    format!("'cdc-run {:x}'", xxh3_128(writer.as_bytes()))
}
