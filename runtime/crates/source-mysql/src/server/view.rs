//! Opens a consistent view of the tables with no lock, and says where in the binlog it lies.
//!
//! A transaction is in the binlog before it is visible, and transactions become visible in the
//! binlog's order. MariaDB gives a view's exact location. MySQL says only how many transactions are
//! between the two steps, so a few of the latest stay in doubt.

use anyhow::{Context, Result, bail};
use mysql_async::Row;

use super::{Server, Session, field, location_in};
use crate::place::Location;

const BEGIN: &str = "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY";
/// A transaction owns its GTID, or counts as anonymous, from being logged until it is visible.
const IN_FLIGHT: &str = "SELECT @@GLOBAL.gtid_owned AS owned; \
    SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'";

pub struct Bounds {
    /// The view has all up to here, except perhaps the last `in_flight` transactions.
    pub low: Location,
    pub in_flight: usize,
    /// It has nothing beyond this.
    pub high: Location,
}

impl Bounds {
    pub fn is_exact(&self) -> bool {
        self.in_flight == 0 && self.low == self.high
    }
}

/// The view lasts until the session commits or opens another.
pub fn open(server: &Server, session: &mut Session) -> Result<Bounds> {
    if server.is_mariadb {
        let values: Vec<(String, String)> =
            session.rows(&format!("{BEGIN}; SHOW STATUS LIKE 'Binlog_snapshot_%'"))?;
        let [(_, file), (_, offset)] = &values[..] else { bail!("a view has no location") };
        let low = Location::new(file, offset.parse()?);
        return Ok(Bounds { high: low.clone(), low, in_flight: 0 });
    }
    let status = server.show_status();
    let mut results = session.results(&format!("{status}; {IN_FLIGHT}; {BEGIN}; {status}"))?;
    results.retain(|rows| !rows.is_empty());
    let [low, owned, anonymous, high] = &results[..] else { bail!("a view has no location") };
    let in_flight =
        first::<String>(owned, "owned")?.matches('#').count() + first::<usize>(anonymous, "Value")?;
    Ok(Bounds { low: location_in(low)?, in_flight, high: location_in(high)? })
}

fn first<T: mysql_async::prelude::FromValue>(rows: &[Row], name: &str) -> Result<T> {
    field(rows.first().context("a result is empty")?, name)
}
