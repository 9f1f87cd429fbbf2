//! Receives events from a binlog dump connection, verifies their checksums and tracks their
//! offsets.

use std::time::Duration;
use std::{fmt, io};

use anyhow::{Context, Error, Result, anyhow, ensure};
use cdc_core::RESYNC;
use cdc_mysql_client as mysql_client;
use cdc_mysql_client::with_timeout;
use futures_util::{FutureExt, StreamExt};
use mysql_async::binlog::events::{Event, TransactionPayloadEvent};
use mysql_async::binlog::{BinlogChecksumAlg, EventType};
use mysql_async::{BinlogStream, BinlogStreamRequest};
use uuid::Uuid;

use super::bytes::ByteReader;
use crate::gtid::GtidSet;
use crate::position::FileOffset;
use crate::server::{InterruptibleRuntime, Server, Session};

const HEARTBEAT: Duration = Duration::from_secs(1);
const CANNOT_SEND: u16 = 1236;
/// The CRC-32 of any bytes that end in their own CRC-32.
const CRC_RESIDUE: u32 = 0x2144_df1c;

pub enum DumpRequest {
    At(FileOffset),
    After(GtidSet),
}

impl fmt::Display for DumpRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::At(location) => write!(f, "from {location}"),
            Self::After(set) => write!(f, "after the GTID set \"{set}\""),
        }
    }
}

pub struct BinlogDump {
    stream: BinlogStream,
    runtime: InterruptibleRuntime,
    timeout: Duration,
    /// The end of the latest event.
    pub location: FileOffset,
    /// The requested offset, until it is reached.
    requested: Option<FileOffset>,
    /// The bytes that are yet to come out of a compressed transaction.
    payload_left: u64,
}

impl BinlogDump {
    pub fn open(mut session: Session, server: &Server, request: &DumpRequest) -> Result<Self> {
        let timeout = session.timeout;
        let period = HEARTBEAT.min(timeout / 3).as_nanos();
        session.run(&format!(
            "SET @master_heartbeat_period = {period}, @source_heartbeat_period = {period}, \
             @mariadb_slave_capability = 4"
        ))?;
        // The server ends any other connection that has the same id.
        let dump = BinlogStreamRequest::new(Uuid::new_v4().as_fields().0 | 1 << 31);
        let (dump, requested) = match request {
            DumpRequest::At(location) => {
                // The protocol has 32 bits for it.
                let offset = u32::try_from(location.offset).map_or(FileOffset::START, u64::from);
                (dump.with_filename(location.file.as_bytes()).with_pos(offset), Some(location))
            }
            DumpRequest::After(set) if server.is_mariadb => {
                session.run(&format!("SET @slave_connect_state = '{set}'"))?;
                (dump, None)
            }
            DumpRequest::After(set) => (dump.with_gtid().with_gtid_set(set.sids()?), None),
        };
        let (stream, runtime) = session.into_binlog(dump)?;
        let (location, requested) = (FileOffset::default(), requested.cloned());
        Ok(Self { stream, runtime, timeout, location, requested, payload_left: 0 })
    }

    /// Unless `waits`, this gives only an event that has arrived.
    pub fn next(&mut self, waits: bool) -> Result<Option<Event>> {
        while let Some(event) = self.receive(waits).map_err(with_remedy)? {
            let is_early = self
                .requested
                .as_ref()
                .is_some_and(|requested| !self.location.has_reached(requested));
            self.track_offset(&event)?;
            let is_format = event.header().event_type() == Ok(EventType::FORMAT_DESCRIPTION_EVENT);
            if let Some(requested) = self.requested.as_ref().filter(|_| is_format) {
                ensure!(
                    [0, self.location.created].contains(&requested.created),
                    "{} is not the file that the position is in: the binlog was reset, or the \
                     server was restored from a backup; {RESYNC}",
                    requested.file
                );
            }
            if !is_early {
                self.requested = None;
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    fn receive(&mut self, waits: bool) -> Result<Option<Event>> {
        let Self { stream, runtime, timeout, .. } = self;
        // An event that has arrived is the common case, which needs no wait for the shutdown.
        runtime.shutdown.check()?;
        let mut ready = runtime
            .tokio
            .block_on(async {
                let ready = stream.next().now_or_never();
                if ready.is_some() || waits {
                    return ready;
                }
                // That lets the runtime look at the socket.
                tokio::task::yield_now().await;
                stream.next().now_or_never()
            })
            .map(Option::transpose)
            .transpose()?;
        if ready.is_none() && waits {
            ready = Some(
                runtime.block_on(with_timeout(*timeout, stream.next().map(Option::transpose)))?,
            );
        }
        let ended = || mysql_async::Error::from(io::Error::other("the server ended the binlog"));
        Ok(ready.map(|event| event.ok_or_else(ended)).transpose()?)
    }

    fn track_offset(&mut self, event: &Event) -> Result<()> {
        let header = event.header();
        if self.payload_left > 0 {
            self.payload_left = self.payload_left.saturating_sub(header.event_size().into());
            return Ok(());
        }
        let checksum = || event.calc_checksum(BinlogChecksumAlg::BINLOG_CHECKSUM_ALG_CRC32);
        if header.event_type() == Ok(EventType::FORMAT_DESCRIPTION_EVENT) {
            self.location.created = header.timestamp();
        } else if let Some(stored) = event.checksum() {
            ensure!(
                stored == checksum().to_le_bytes(),
                "the event at {} fails its checksum. Run again; if it stays so, the server's file \
                 is damaged, and you must {RESYNC}",
                self.location
            );
        }
        match header.event_type() {
            Ok(EventType::ROTATE_EVENT) => {
                // Before the format event the driver strips no checksum, and MariaDB sends one.
                let kept =
                    event.data().len().saturating_sub(4 * usize::from(checksum() == CRC_RESIDUE));
                let mut data = ByteReader(&event.data()[..kept]);
                let offset = data.little_endian(8)?;
                self.location = FileOffset::new(str::from_utf8(data.0)?, offset);
                return Ok(());
            }
            Ok(EventType::HEARTBEAT_EVENT) if event.data() != self.location.file.as_bytes() => {
                return Ok(());
            }
            // The driver would silently skip a payload that it cannot read.
            Ok(EventType::TRANSACTION_PAYLOAD_EVENT) => {
                let payload: TransactionPayloadEvent =
                    event.read_event().context("a compressed transaction cannot be read")?;
                self.payload_left = match payload.uncompressed_size() {
                    0 => payload.payload_size(),
                    size => size,
                };
            }
            _ => {}
        }
        self.location.offset = advance(self.location.offset, header.log_pos());
        Ok(())
    }
}

/// An event has only the low 32 bits of its end, and 0 or an earlier one if it is in no file.
fn advance(offset: u64, end: u32) -> u64 {
    match end.wrapping_sub(offset as u32) {
        ahead if end == 0 || ahead >= 1 << 31 => offset,
        ahead => offset + u64::from(ahead),
    }
}

fn with_remedy(error: Error) -> Error {
    if mysql_client::error_code(&error) != Some(CANNOT_SEND) {
        return error;
    }
    let cause = error.root_cause().to_string();
    let remedy = match cause.contains("GTID_MODE") {
        true => "Its gtid_mode has changed since. Until the pipeline has caught up, set that to \
                 ON_PERMISSIVE in place of ON, or to OFF_PERMISSIVE in place of OFF"
            .into(),
        false => format!(
            "If `start` and `url` are right, it has purged or lost that part. Raise \
             binlog_expire_logs_seconds, and {RESYNC}"
        ),
    };
    anyhow!("the server cannot send its binlog from the position on ({cause}). {remedy}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offsets_go_on_past_four_gibibytes_and_never_back() {
        assert_eq!(advance((1 << 32) - 10, 90), (1 << 32) + 90);
        assert_eq!(advance((1 << 32) + 90, 200), (1 << 32) + 200);
        assert_eq!((advance(500, 0), advance(500, 126)), (500, 500));
    }
}
