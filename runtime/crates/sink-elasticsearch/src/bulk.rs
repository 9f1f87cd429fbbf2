//! Sends bulk requests, and resends their items until each has succeeded or failed for good.

use std::cell::Cell;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use cdc_core::event::{Assignment, Fenced};
use cdc_core::retry::{FIRST_DELAY, MAX_DELAY, backoff};
use cdc_sink_kit::compaction::describe_row;
use cdc_sink_kit::{RowRejected, TransientError};
use futures_util::future::join_all;
use plugin_sdk::{Row, Value};
use reqwest::Method;
use serde::Deserialize;
use tracing::warn;

use crate::client;
use crate::client::Client;
use crate::index::TargetIndex;
use crate::scroll::Hit;

const MAX_REQUEST_BYTES: usize = 5 << 20;
/// A shard indexes each request on one thread, so several requests run in parallel.
const MAX_PARALLEL_REQUESTS: usize = 4;
/// Fewer writes than this are not worth a separate request.
const MIN_WRITES_PER_REQUEST: usize = 1000;
/// A worker's document version has its assignment's epoch in the high bits, and a request counter
/// in this many low bits.
const COUNTER_BITS: u32 = 32;

pub struct DocumentWrite<'r> {
    pub id: String,
    /// `None` deletes the document.
    pub document: Option<String>,
    pub row: &'r Row<'r>,
    /// Set when a rebuild copies a stored document, which keeps its version and routing.
    pub original: Option<&'r Hit>,
}

impl<'r> DocumentWrite<'r> {
    pub fn new(id: String, document: Option<String>, row: &'r Row<'r>) -> Self {
        Self { id, document, row, original: None }
    }
}

pub struct BulkWriter {
    /// The external document version. It grows with each request, so that a request which timed out
    /// cannot overwrite a later one.
    version: Cell<u64>,
    /// The request size limit. It shrinks to what the server, or a proxy in front of it, accepts.
    request_bytes: Cell<usize>,
    /// The current batch's assignment, if this is one of several workers.
    pub assignment: Option<Arc<Assignment>>,
}

#[derive(Deserialize)]
struct BulkResponse {
    items: Vec<BulkItem>,
}

#[derive(Deserialize)]
struct BulkItem {
    #[serde(alias = "delete")]
    index: ItemResult,
}

#[derive(Deserialize)]
struct ItemResult {
    status: u16,
    error: Option<serde_json::Value>,
}

impl Default for BulkWriter {
    fn default() -> Self {
        Self { version: 0.into(), request_bytes: MAX_REQUEST_BYTES.into(), assignment: None }
    }
}

impl BulkWriter {
    /// The ids must be distinct, because the writes are applied in any order.
    pub async fn send(
        &self,
        client: &Client,
        index: &TargetIndex,
        writes: Vec<DocumentWrite<'_>>,
    ) -> Result<()> {
        let requests = (writes.len() / MIN_WRITES_PER_REQUEST).clamp(1, MAX_PARALLEL_REQUESTS);
        let chunks = writes.chunks(writes.len().div_ceil(requests).max(1));
        // Wait for all requests even if one fails, so that none is in flight when the batch is
        // retried.
        join_all(chunks.map(|chunk| self.send_with_retries(client, index, chunk)))
            .await
            .into_iter()
            .collect()
    }

    async fn send_with_retries(
        &self,
        client: &Client,
        index: &TargetIndex,
        writes: &[DocumentWrite<'_>],
    ) -> Result<()> {
        let mut writes: Vec<&DocumentWrite> = writes.iter().collect();
        let path = format!("{}/_bulk?filter_path=items.*.status,items.*.error", index.path);
        // `Retry` would block the thread, and with it the other requests.
        let mut delays = backoff(FIRST_DELAY, MAX_DELAY);
        while let Some(first) = writes.first() {
            let (body, count) = self.body(&writes, self.next_version()?);
            let response = client.send(Method::POST, &path, Some(&body)).await?;
            if response.status == 413 {
                ensure!(
                    count > 1,
                    RowRejected(format!(
                        "{} has {} bytes, more than the server takes; raise http.max_content_length, or a proxy's limit",
                        describe_row(&index.shape, first.row),
                        body.len()
                    ))
                );
                self.request_bytes.update(|bytes| bytes.min(body.len() / 2));
                continue;
            }
            let BulkResponse { items } =
                response.read().with_context(|| format!("cannot write to {}", index.name))?;
            client.run.crash_points.reach("bulk-sent");
            ensure!(
                items.len() == count,
                "the server answered for {} of {count} documents",
                items.len()
            );
            let (mut to_resend, mut busy_reason) = (Vec::new(), None);
            for (write, BulkItem { index: result }) in writes.drain(..count).zip(items) {
                let succeeded =
                    matches!((result.status, &write.document), (200 | 201, _) | (404, None));
                if succeeded && result.error.is_none() {
                    continue;
                }
                let reason = client::reason(&result.error.unwrap_or_default());
                match stored_version(&reason) {
                    // Two copied documents have the same id. The rebuild notices that when it
                    // counts them.
                    _ if result.status == 409 && write.original.is_some() => continue,
                    Some(version) if result.status == 409 && self.is_from_later_epoch(version) => {
                        bail!(Fenced)
                    }
                    // The clock has gone back since the stored document was written.
                    Some(version) if result.status == 409 => {
                        self.version.update(|last| last.max(version))
                    }
                    _ if client::is_transient(result.status, &reason) => busy_reason = Some(reason),
                    _ if client::is_access_denied(&reason) => bail!(
                        "{} takes no documents: {reason:.500}. {}",
                        index.name,
                        client::GRANT_PRIVILEGES
                    ),
                    _ if result.status != 400 => bail!(
                        "{} takes no documents: {} {reason:.500}. Fix that, and run again",
                        index.name,
                        result.status
                    ),
                    _ => bail!(RowRejected(format!(
                        "{} refused {} with {}: {reason:.500}. Fix the index's mapping, or the value in a \
                         plugin, and run again",
                        index.name,
                        describe_row(&index.shape, write.row),
                        result.status
                    ))),
                }
                to_resend.push(write);
            }
            if let Some(reason) = busy_reason {
                let delay = delays.next().unwrap_or(MAX_DELAY);
                warn!(
                    "{} put off {} documents ({reason:.200}); trying again in {delay:?}",
                    index.name,
                    to_resend.len()
                );
                tokio::time::sleep(delay).await;
            }
            writes.splice(..0, to_resend);
        }
        Ok(())
    }

    fn next_version(&self) -> Result<u64> {
        let minimum = match &self.assignment {
            Some(assignment) => u64::from(assignment.epoch) << COUNTER_BITS,
            None => SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64),
        };
        self.version.update(|last| minimum.max(last.saturating_add(1)));
        // The request counter has overflowed, so the worker needs a new epoch.
        ensure!(!self.is_from_later_epoch(self.version.get()), Fenced);
        // After a long pause the server may have forgotten a later owner's deletes, and so would
        // not reject this worker's writes.
        ensure!(
            self.assignment.as_ref().is_none_or(|assignment| assignment.lease.is_fresh()),
            TransientError("the group has not lately confirmed this worker's partitions".into())
        );
        Ok(self.version.get())
    }

    fn is_from_later_epoch(&self, version: u64) -> bool {
        self.assignment
            .as_ref()
            .is_some_and(|assignment| version >> COUNTER_BITS > assignment.epoch.into())
    }

    /// Builds a request from as many of the first writes as fit. Returns it and their number.
    fn body(&self, writes: &[&DocumentWrite], version: u64) -> (String, usize) {
        let version_suffix =
            |version| format!(",\"version\":{version},\"version_type\":\"external_gte\"}}}}\n");
        let default_suffix = version_suffix(version);
        let mut body = String::new();
        for (count, DocumentWrite { id, document, original, .. }) in writes.iter().enumerate() {
            let start = body.len();
            body += if document.is_some() { r#"{"index":{"_id":"# } else { r#"{"delete":{"_id":"# };
            Value::write_text(id, &mut body);
            if let Some(routing) = original.and_then(|hit| hit.routing.as_ref()) {
                body += r#","routing":"#;
                Value::write_text(routing, &mut body);
            }
            match original {
                Some(hit) => body += &version_suffix(hit.version),
                None => body += &default_suffix,
            }
            body.extend(document.iter().flat_map(|document| [document, "\n"]));
            if body.len() > self.request_bytes.get() && count > 0 {
                body.truncate(start);
                return (body, count);
            }
        }
        (body, writes.len())
    }
}

/// Parses "…: version conflict, current version [7] is higher than the one provided [5]".
fn stored_version(reason: &str) -> Option<u64> {
    reason.rsplit_once("current version [")?.1.split_once(']')?.0.parse().ok()
}
