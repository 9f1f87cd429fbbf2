//! Opens a consistent read view of the tables with no lock, and says where in the binlog it lies.
//!
//! A transaction is in the binlog before it is visible, and transactions become visible in the
//! binlog's order. MariaDB gives a view's exact offset. MySQL says only how many transactions are
//! between the two steps, so the view may or may not have a few of the latest.

use anyhow::{Context, Result, bail};
use mysql_async::Row;

use super::{Server, Session, field, location_in};
use crate::position::FileOffset;

const BEGIN: &str = "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY";
/// A transaction owns its GTID, or counts as anonymous, from being logged until it is visible.
const IN_FLIGHT: &str = "SELECT @@GLOBAL.gtid_owned AS owned; \
    SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'";

pub struct ViewBounds {
    /// The view has all up to here, except perhaps the last `in_flight` transactions.
    pub low: FileOffset,
    pub in_flight: usize,
    /// The view has nothing beyond this.
    pub high: FileOffset,
}

impl ViewBounds {
    pub fn is_exact(&self) -> bool {
        self.in_flight == 0 && self.low == self.high
    }
}

/// The view lasts until the session commits or opens another.
pub fn open(server: &Server, session: &mut Session) -> Result<ViewBounds> {
    if server.is_mariadb {
        let values: Vec<(String, String)> =
            session.rows(&format!("{BEGIN}; SHOW STATUS LIKE 'Binlog_snapshot_%'"))?;
        let [(_, file), (_, offset)] = &values[..] else { bail!("a view has no location") };
        let low = FileOffset::new(file, offset.parse()?);
        return Ok(ViewBounds { high: low.clone(), low, in_flight: 0 });
    }
    let status = server.binlog_status_query();
    let mut results = session.results(&format!("{status}; {IN_FLIGHT}; {BEGIN}; {status}"))?;
    results.retain(|rows| !rows.is_empty());
    let [low, owned, anonymous, high] = &results[..] else { bail!("a view has no location") };
    let in_flight =
        first::<String>(owned, "owned")?.matches('#').count() + first::<usize>(anonymous, "Value")?;
    Ok(ViewBounds { low: location_in(low)?, in_flight, high: location_in(high)? })
}

fn first<T: mysql_async::prelude::FromValue>(rows: &[Row], name: &str) -> Result<T> {
    field(rows.first().context("a result is empty")?, name)
}
