//! Loads the example pipelines in `pipelines`, and their sample capture.

use std::fs;

use super::{Capture, Job, Mysql, OpenSearch, in_repository};

pub fn example(name: &str) -> Job {
    Job::from_file(fs::read(in_repository(&format!("pipelines/{name}.toml"))).unwrap())
}

/// The orders example, pointed at the test's targets.
pub fn orders(mysql: &Mysql, search: &OpenSearch) -> Job {
    into_both(example("orders"), mysql, search)
}

pub fn into_both(job: Job, mysql: &Mysql, search: &OpenSearch) -> Job {
    let job = job.set("MYSQL_URL", &mysql.url).set("ELASTICSEARCH_URL", &search.url);
    let kind = "type = \"elasticsearch\"\n";
    job.edit(kind, &format!("{kind}index = \"{}{{table}}\"\n", search.prefix));
    job
}

pub fn sample() -> Capture {
    let text = fs::read_to_string(in_repository("pipelines/captures/orders.jsonl")).unwrap();
    Capture::default().line(text.trim_end()).clone()
}
