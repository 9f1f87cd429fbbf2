//! Bulk requests, sent until every item is settled.

use std::cell::Cell;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use cdc_core::event::{Assignment, Fenced};
use cdc_core::retry::{FIRST_DELAY, MAX_DELAY, backoff};
use cdc_sink_kit::fold::describe;
use cdc_sink_kit::{RowRejected, TransientError};
use futures_util::future::join_all;
use plugin_sdk::{Row, Value};
use reqwest::Method;
use serde::Deserialize;
use tracing::warn;

use crate::client;
use crate::client::Client;
use crate::index::Index;
use crate::scroll::Hit;

const REQUEST_BYTES: usize = 5 << 20;
/// A shard indexes each request on one thread.
const REQUESTS_AT_ONCE: usize = 4;
/// Fewer are not worth a request of their own.
const LEAST_WRITES: usize = 1000;
/// A worker's version is its claim's epoch, above so many bits that count its requests.
const COUNT_BITS: u32 = 32;

pub struct Write<'r> {
    pub id: String,
    /// None deletes.
    pub document: Option<String>,
    pub row: &'r Row<'r>,
    /// For a copy of a stored document, which keeps its version and routing.
    pub original: Option<&'r Hit>,
}

impl<'r> Write<'r> {
    pub fn new(id: String, document: Option<String>, row: &'r Row<'r>) -> Self {
        Self { id, document, row, original: None }
    }
}

pub struct Bulk {
    /// Grows with each request, so that one which timed out cannot land on top of a later one.
    version: Cell<u64>,
    /// Shrinks to what the server, or a proxy before it, accepts.
    request_bytes: Cell<usize>,
    /// That of the batch at hand.
    pub claim: Option<Arc<Assignment>>,
}

#[derive(Deserialize)]
struct Items {
    items: Vec<Item>,
}

#[derive(Deserialize)]
struct Item {
    #[serde(alias = "delete")]
    index: Outcome,
}

#[derive(Deserialize)]
struct Outcome {
    status: u16,
    error: Option<serde_json::Value>,
}

impl Default for Bulk {
    fn default() -> Self {
        Self { version: 0.into(), request_bytes: REQUEST_BYTES.into(), claim: None }
    }
}

impl Bulk {
    /// The ids must differ, since the writes land in any order.
    pub async fn send(&self, client: &Client, index: &Index, writes: Vec<Write<'_>>) -> Result<()> {
        let requests = (writes.len() / LEAST_WRITES).clamp(1, REQUESTS_AT_ONCE);
        let shares = writes.chunks(writes.len().div_ceil(requests).max(1));
        // Each is seen to its end, so that none is under way when the batch is tried again.
        join_all(shares.map(|share| self.settle(client, index, share))).await.into_iter().collect()
    }

    async fn settle(&self, client: &Client, index: &Index, writes: &[Write<'_>]) -> Result<()> {
        let mut writes: Vec<&Write> = writes.iter().collect();
        let path = format!("{}/_bulk?filter_path=items.*.status,items.*.error", index.path);
        let mut delays = backoff(FIRST_DELAY, MAX_DELAY);
        while let Some(first) = writes.first() {
            let (body, count) = self.body(&writes, self.next_version()?);
            let answer = client.send(Method::POST, &path, Some(&body)).await?;
            if answer.status == 413 {
                ensure!(
                    count > 1,
                    RowRejected(format!(
                        "{} has {} bytes, more than the server takes; raise http.max_content_length, or a proxy's limit",
                        describe(&index.shape, first.row),
                        body.len()
                    ))
                );
                self.request_bytes.update(|bytes| bytes.min(body.len() / 2));
                continue;
            }
            let Items { items } =
                answer.read().with_context(|| format!("cannot write to {}", index.name))?;
            client.run.crash_points.reach("bulk-sent");
            ensure!(
                items.len() == count,
                "the server answered for {} of {count} documents",
                items.len()
            );
            let (mut again, mut busy) = (Vec::new(), None);
            for (write, Item { index: outcome }) in writes.drain(..count).zip(items) {
                let settled =
                    matches!((outcome.status, &write.document), (200 | 201, _) | (404, None));
                if settled && outcome.error.is_none() {
                    continue;
                }
                let reason = client::reason(&outcome.error.unwrap_or_default());
                match stored_version(&reason) {
                    // Two copies have one id, which the count of them will show.
                    _ if outcome.status == 409 && write.original.is_some() => continue,
                    Some(version) if outcome.status == 409 && self.is_of_later_claim(version) => {
                        bail!(Fenced)
                    }
                    // The clock has gone back since that was written.
                    Some(version) if outcome.status == 409 => {
                        self.version.update(|own| own.max(version))
                    }
                    _ if client::passes(outcome.status, &reason) => busy = Some(reason),
                    _ if client::is_denial(&reason) => bail!(
                        "{} takes no documents: {reason:.500}. {}",
                        index.name,
                        client::GRANT_PRIVILEGES
                    ),
                    _ if outcome.status != 400 => bail!(
                        "{} takes no documents: {} {reason:.500}. Mend that, and run again",
                        index.name,
                        outcome.status
                    ),
                    _ => bail!(RowRejected(format!(
                        "{} refused {} with {}: {reason:.500}. Mend the index's mapping, or the value in a \
                         plugin, and run again",
                        index.name,
                        describe(&index.shape, write.row),
                        outcome.status
                    ))),
                }
                again.push(write);
            }
            if let Some(reason) = busy {
                let pause = delays.next().unwrap_or(MAX_DELAY);
                warn!(
                    "{} put off {} documents ({reason:.200}); trying again in {pause:?}",
                    index.name,
                    again.len()
                );
                tokio::time::sleep(pause).await;
            }
            writes.splice(..0, again);
        }
        Ok(())
    }

    fn next_version(&self) -> Result<u64> {
        let least = match &self.claim {
            Some(claim) => u64::from(claim.epoch) << COUNT_BITS,
            None => SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64),
        };
        self.version.update(|last| least.max(last.saturating_add(1)));
        // Its count has run out, and it needs a new epoch.
        ensure!(!self.is_of_later_claim(self.version.get()), Fenced);
        // The server may have forgotten a later owner's deletes.
        ensure!(
            self.claim.as_ref().is_none_or(|claim| claim.lease.is_fresh()),
            TransientError("the group has not lately confirmed this worker's partitions".into())
        );
        Ok(self.version.get())
    }

    fn is_of_later_claim(&self, version: u64) -> bool {
        self.claim.as_ref().is_some_and(|claim| version >> COUNT_BITS > claim.epoch.into())
    }

    /// A request for the first writes, and how many they are.
    fn body(&self, writes: &[&Write], version: u64) -> (String, usize) {
        let versioned =
            |version| format!(",\"version\":{version},\"version_type\":\"external_gte\"}}}}\n");
        let usual_end = versioned(version);
        let mut body = String::new();
        for (count, Write { id, document, original, .. }) in writes.iter().enumerate() {
            let start = body.len();
            body += if document.is_some() { r#"{"index":{"_id":"# } else { r#"{"delete":{"_id":"# };
            Value::write_text(id, &mut body);
            if let Some(routing) = original.and_then(|hit| hit.routing.as_ref()) {
                body += r#","routing":"#;
                Value::write_text(routing, &mut body);
            }
            match original {
                Some(hit) => body += &versioned(hit.version),
                None => body += &usual_end,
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

/// Reads "…: version conflict, current version [7] is higher than the one provided [5]".
fn stored_version(reason: &str) -> Option<u64> {
    reason.rsplit_once("current version [")?.1.split_once(']')?.0.parse().ok()
}
