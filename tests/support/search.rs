//! Gives a test private indices on the real OpenSearch server.

use std::collections::BTreeMap;
use std::sync::Mutex;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use ureq::Agent;
use ureq::http::Request;

use super::{Job, required_env, unique_name};

pub struct OpenSearch {
    pub url: String,
    /// The prefix of each of the test's indices.
    pub prefix: String,
    /// The URLs of the test's templates, which are deleted with it.
    templates: Mutex<Vec<String>>,
}

/// Returns the status and the body.
pub fn request(method: &str, url: &str, body: &str) -> Result<(u16, String), ureq::Error> {
    let agent: Agent =
        Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
    let request = Request::builder().method(method).uri(url);
    let mut answer = match body {
        "" => agent.run(request.body(())?),
        _ => agent.run(request.header("content-type", "application/json").body(body)?),
    }?;
    Ok((answer.status().as_u16(), answer.body_mut().with_config().limit(1 << 30).read_to_string()?))
}

impl OpenSearch {
    pub fn new() -> Self {
        Self {
            url: required_env("CDC_TEST_ELASTICSEARCH"),
            prefix: unique_name() + "_",
            templates: Mutex::default(),
        }
    }

    /// A sink into these indices, with more keys.
    pub fn sink(&self, keys: &str) -> String {
        let Self { url, prefix, .. } = self;
        format!(
            "[[sink]]\ntype = \"elasticsearch\"\nurl = \"{url}\"\nindex = \"{prefix}{{table}}\"\n{keys}\n"
        )
    }

    pub fn job(&self) -> Job {
        Job::new(&self.sink(""))
    }

    /// Sends a request; `path` begins with the name of an index, without the prefix.
    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: &str) -> Value {
        serde_json::from_str(&self.text(method, path, body)).unwrap()
    }

    /// The ids of the documents that match, in order.
    pub fn find(&self, index: &str, query: Value) -> Vec<String> {
        self.search(index, &query).into_keys().collect()
    }

    /// The ids of all documents, sorted by a field.
    pub fn sorted(&self, index: &str, field: &str) -> Vec<String> {
        let found = self.query(index, json!({ "sort": field, "size": 10_000 }));
        let hits = found["hits"]["hits"].as_array().unwrap().iter();
        hits.map(|hit| hit["_id"].as_str().unwrap().into()).collect()
    }

    pub fn sum(&self, index: &str, field: &str) -> f64 {
        let found = self.query(index, json!({ "aggs": { "all": { "sum": { "field": field } } } }));
        found["aggregations"]["all"]["value"].as_f64().unwrap()
    }

    /// The aliases, mappings and settings of the index that has this name or alias.
    pub fn definition(&self, index: &str) -> Value {
        self.call("GET", index, "").as_object().unwrap().values().next().unwrap().clone()
    }

    /// A field's mapping, by a name that may have dots.
    pub fn mapping(&self, index: &str, field: &str) -> Value {
        let mappings = self.definition(index)["mappings"].take();
        field.split('.').fold(mappings, |mut parent, name| parent["properties"][name].take())
    }

    /// How many indices the test has, with the copies that rebuilds have made.
    pub fn count_indices(&self) -> usize {
        let (_, text) =
            request("GET", &format!("{}/*{}*/_alias", self.url, self.prefix), "").unwrap();
        serde_json::from_str::<BTreeMap<String, Value>>(&text).unwrap().len()
    }

    /// `kind` is `_template` or `_index_template`. It applies to all of the test's indices.
    pub fn put_template(&self, kind: &str, mut template: Value) {
        template["index_patterns"] = json!([format!("{}*", self.prefix)]);
        let url = format!("{}/{kind}/{}", self.url, self.prefix);
        let (status, text) = request("PUT", &url, &template.to_string()).unwrap();
        assert_eq!(status, 200, "{text}");
        self.templates.lock().unwrap().push(url);
    }

    fn query(&self, index: &str, body: Value) -> Value {
        self.call("POST", &format!("{index}/_refresh"), "");
        self.call("POST", &format!("{index}/_search"), &body.to_string())
    }

    /// Every document's exact text, by id.
    pub fn documents(&self, index: &str) -> BTreeMap<String, String> {
        self.search(index, &json!({ "match_all": {} }))
    }

    pub fn sources(&self, index: &str) -> Vec<String> {
        self.documents(index).into_values().collect()
    }

    fn search(&self, index: &str, query: &Value) -> BTreeMap<String, String> {
        #[derive(Deserialize)]
        struct Hits<T> {
            hits: T,
        }
        #[derive(Deserialize)]
        struct Hit {
            _id: String,
            _source: Box<RawValue>,
            sort: Value,
        }
        self.call("POST", &format!("{index}/_refresh"), "");
        let (mut found, mut body) =
            (BTreeMap::new(), json!({ "query": query, "size": 10_000, "sort": "_id" }));
        loop {
            let text = self.text("POST", &format!("{index}/_search"), &body.to_string());
            let page = serde_json::from_str::<Hits<Hits<Vec<Hit>>>>(&text).unwrap().hits.hits;
            let Some(last) = page.last() else { return found };
            body["search_after"] = last.sort.clone();
            found.extend(page.into_iter().map(|hit| (hit._id, hit._source.get().to_owned())));
        }
    }

    #[track_caller]
    fn text(&self, method: &str, path: &str, body: &str) -> String {
        let (status, text) =
            request(method, &format!("{}/{}{path}", self.url, self.prefix), body).unwrap();
        assert!(status < 300, "{method} {path}: {text}");
        text
    }
}

impl Drop for OpenSearch {
    fn drop(&mut self) {
        drop(request("DELETE", &format!("{}/*{}*", self.url, self.prefix), ""));
        self.templates
            .get_mut()
            .into_iter()
            .flatten()
            .for_each(|url| drop(request("DELETE", url, "")));
    }
}
