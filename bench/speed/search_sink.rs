//! Measures documents from a file through a plugin into OpenSearch, against bulk requests that are
//! built beforehand.

use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ureq::Agent;

use crate::checksum::RowChecksum;
use crate::orders::{EventFile, Mix, Order, RENAME, SOURCE, changes};
use crate::process::{folder, fresh_command, measure, median, required_env};
use crate::report::Report;

const INDEX: &str = "sink_benchmark";
const DOCUMENTS_PER_BULK: usize = 5000;

struct SearchIndex {
    agent: Agent,
    server: String,
}

pub fn run(count: u64, report: &mut Report) -> Result<()> {
    let (folder, server) = (folder()?, required_env("CDC_TEST_ELASTICSEARCH")?);
    EventFile::create(&folder.path().join("events.jsonl"))?
        .end_with(changes(count, Mix::Inserts))?;
    let sink = format!("[[sink]]\ntype = 'elasticsearch'\nurl = '{server}'\nindex = '{INDEX}'\n");
    let index = SearchIndex { agent: Agent::config_builder().proxy(None).build().into(), server };
    let ours = || {
        Ok(measure(&mut fresh_command(folder.path(), &[SOURCE, RENAME, &sink].concat())?)?.seconds)
    };

    let document = |order: Order| order.to_string().replace("CUSTOMER_NAME", "CUSTOMER");
    let action =
        |order: Order| format!("{{\"index\":{{\"_id\":\"{}\"}}}}\n{}\n", order.id, document(order));
    let actions: Vec<String> =
        changes(count, Mix::Inserts).flat_map(|change| change.after).map(action).collect();
    let bulks: Vec<String> = actions.chunks(DOCUMENTS_PER_BULK).map(<[String]>::concat).collect();
    let expected =
        RowChecksum::of_changes(changes(count, Mix::Inserts), |order| Some(document(order)))?;

    // These warm the server up. The bulks go to an index with the mapping that the sink has made.
    index.delete()?;
    ours()?;
    index.checksum()?.require(expected, "our")?;
    let definition = index.get("_mapping")?[INDEX].to_string();
    let theirs = |senders| index.create(&definition).and_then(|()| index.send(&bulks, senders));
    theirs(2)?;
    index.checksum()?.require(expected, "the bulks'")?;
    if report.has_peers {
        let mut times = [vec![], vec![], vec![]];
        for _ in 0..report.repeats() {
            times[0].push(index.delete().and_then(|()| ours())?);
            times[1].push(theirs(1)?);
            times[2].push(theirs(2)?);
        }
        let [ours, one, two] = times.map(|times| count as f64 / median(times));
        let figures = format!("{ours:.0}/s, and {one:.0}/s");
        report.add("Documents into OpenSearch, beside ready bulks", (ours / one, 0.9), &figures);
        report.add(
            "The same, beside two senders at once",
            (ours / two, 0.9),
            &format!("{two:.0}/s"),
        );
    }
    index.delete()
}

impl SearchIndex {
    fn url(&self, path: &str) -> String {
        format!("{}/{INDEX}/{path}", self.server)
    }

    fn get(&self, path: &str) -> Result<Value> {
        Ok(serde_json::from_reader(
            self.agent.get(self.url(path)).call()?.into_body().into_reader(),
        )?)
    }

    fn post(&self, url: &str, body: &str) -> Result<Value> {
        let answer = self.agent.post(url).content_type("application/json").send(body)?;
        Ok(serde_json::from_slice(&answer.into_body().read_to_vec()?)?)
    }

    fn delete(&self) -> Result<()> {
        Ok(self.agent.delete(self.url("?ignore_unavailable=true")).call().map(drop)?)
    }

    fn create(&self, definition: &str) -> Result<()> {
        self.delete()?;
        Ok(self
            .agent
            .put(self.url(""))
            .content_type("application/json")
            .send(definition)
            .map(drop)?)
    }

    /// Returns the seconds that it took.
    fn send(&self, bulks: &[String], senders: usize) -> Result<f64> {
        let (began, url) = (Instant::now(), self.url("_bulk?filter_path=errors"));
        let send = |bulk: &String| {
            ensure!(self.post(&url, bulk)?["errors"] == false, "a bulk has failed");
            Ok(())
        };
        thread::scope(|scope| {
            let share = |first| {
                scope.spawn(move || bulks.iter().skip(first).step_by(senders).try_for_each(send))
            };
            let senders: Vec<_> = (0..senders).map(share).collect();
            senders
                .into_iter()
                .try_for_each(|sender| sender.join().ok().context("a sender crashed")?)
        })?;
        Ok(began.elapsed().as_secs_f64())
    }

    fn checksum(&self) -> Result<RowChecksum> {
        self.get("_refresh")?;
        let (mut checksum, mut query) =
            (RowChecksum::default(), json!({"size": 10_000, "sort": ["_doc"]}));
        let mut url = self.url("_search?scroll=1m");
        loop {
            let page = self.post(&url, &query.to_string())?;
            let hits = page["hits"]["hits"].as_array().context("no hits")?;
            hits.iter().try_for_each(|hit| checksum.add(1, &hit["_source"].to_string()))?;
            if hits.is_empty() {
                return Ok(checksum);
            }
            url = format!("{}/_search/scroll", self.server);
            query = json!({"scroll": "1m", "scroll_id": page["_scroll_id"]});
        }
    }
}
