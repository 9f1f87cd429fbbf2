//! Finds where a first run begins, and checks that the server can go on from a stored position.

use anyhow::{Context, Result, bail, ensure};
use cdc_core::RESYNC;
use cdc_mysql_client::text_literal;

use super::{Server, Session, files};
use crate::binlog::DumpRequest;
use crate::gtid::GtidSet;
use crate::position::{BinlogPosition, FileOffset};
use crate::settings::StartMode;

pub fn initial_position(
    start: &StartMode,
    server: &Server,
    session: &mut Session,
) -> Result<BinlogPosition> {
    let executed = if server.is_mariadb { "gtid_binlog_pos" } else { "gtid_executed" };
    let (location, gtids) = match start {
        // The end of the file can be ahead of this set, and then of what a snapshot sees.
        StartMode::Snapshot | StartMode::Latest if server.has_gtids() => {
            (None, Some(session.row::<String>(&format!("SELECT @@GLOBAL.{executed}"))?.parse()?))
        }
        StartMode::Snapshot | StartMode::Latest => (Some(server.end_of_log(session)?), None),
        StartMode::After(set) => (None, Some(set.clone())),
        StartMode::At(location) if server.is_mariadb => {
            let (file, offset) = (text_literal(&location.file), location.offset);
            let set: Option<String> =
                session.row(&format!("SELECT BINLOG_GTID_POS({file}, {offset})"))?;
            (Some(location.clone()), set.map(|set| set.parse()).transpose()?)
        }
        StartMode::At(location) => (Some(location.clone()), None),
    };
    Ok(BinlogPosition { server: server.binlog_server_id(), location, gtids, partial: None })
}

/// Refuses a server that lacks a part of the log from `position` on, or transactions that were
/// already read.
pub fn request(
    position: &BinlogPosition,
    server: &Server,
    session: &mut Session,
) -> Result<DumpRequest> {
    let gtids = position.gtids.as_ref().filter(|_| server.has_gtids());
    if let Some(location) =
        position.location.as_ref().filter(|_| position.server == server.binlog_server_id())
    {
        let files = files(session)?;
        let end = files.iter().find(|end| end.file == location.file);
        let is_beyond = |end: &FileOffset| !end.has_reached(location) && location.has_reached(end);
        ensure!(
            !end.or(files.last()).is_some_and(is_beyond),
            "the position, {location}, lies beyond what the server has logged. If that is not a mistake \
             in `start`, the binlog was reset, or the server has lost transactions; {RESYNC}"
        );
        match (end, gtids) {
            (Some(_), _) => return Ok(DumpRequest::At(location.clone())),
            (None, Some(_)) => {}
            (None, None) => bail!(purged(&location.file, server)),
        }
    }
    let set = gtids.with_context(|| match position.location {
        Some(_) => format!(
            "the position is in the binlog of the server {}, and this is {}. Only GTIDs can be \
             followed from one server to another. Go back to that server, or {RESYNC}",
            position.server,
            server.binlog_server_id()
        ),
        None => "the position is a GTID set, and the server's gtid_mode is not ON".into(),
    })?;
    ensure!(
        set.matches_flavor(server.is_mariadb),
        "the GTID set {set} is not for this kind of server; correct `start` or `url`"
    );
    if !server.is_mariadb {
        check_set(set, server, session)?;
    } else if position.location.is_none() {
        check_domains(set, session)?;
    }
    Ok(DumpRequest::After(set.clone()))
}

fn check_set(set: &GtidSet, server: &Server, session: &mut Session) -> Result<()> {
    let (unknown, missed): (String, String) = session.row(&format!(
        "SELECT GTID_SUBTRACT('{set}', @@GLOBAL.gtid_executed), \
         GTID_SUBTRACT(@@GLOBAL.gtid_purged, '{set}')"
    ))?;
    ensure!(
        unknown.is_empty(),
        "the server lacks the transactions {}, which the position has behind it. If it is a \
         replica, run again once it has them. If it is another database or has lost them, go back \
         to the right one, or {RESYNC}",
        unknown.replace('\n', "")
    );
    ensure!(
        missed.is_empty(),
        purged(&format!("the transactions {}", missed.replace('\n', "")), server)
    );
    Ok(())
}

/// MariaDB silently ignores a domain that it has never had.
fn check_domains(set: &GtidSet, session: &mut Session) -> Result<()> {
    let known: String = session.row("SELECT CONCAT(@@gtid_binlog_state, ',', @@gtid_slave_pos)")?;
    let is_known = |gtid: &str| {
        known.split(',').any(|known| known.split('-').next() == gtid.split('-').next())
    };
    ensure!(
        set.to_string().split_terminator(',').all(is_known),
        "the server lacks a GTID domain of the position, {set}, so it is another database. Go back \
         to the right one, or {RESYNC}"
    );
    Ok(())
}

fn purged(what: &str, server: &Server) -> String {
    format!(
        "the server has purged {what} from its binlog, and the pipeline has not read that far. \
         Have it kept for longer ({}), and {RESYNC}",
        server.extend_retention_statement()
    )
}
