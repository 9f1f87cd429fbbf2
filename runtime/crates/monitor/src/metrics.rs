//! The status in Prometheus's text format.

use crate::status::{Phase, Status};

type Labels = Vec<(&'static str, String)>;

struct Page<'s> {
    pipeline: &'s str,
    text: String,
}

pub fn render(status: &Status) -> String {
    let mut page = Page { pipeline: &status.pipeline, text: String::new() };
    let plain = |value: Option<f64>| value.map(|own| (Labels::new(), own));
    let count = |value: u64| plain(Some(value as f64));
    let truth = |is: bool| f64::from(u8::from(is));

    page.add(
        "build_info",
        "The release.",
        [(vec![("version", env!("CARGO_PKG_VERSION").into())], 1.0)],
    );
    let phase =
        |own: Phase| (vec![("phase", own.words().replace(' ', "_"))], truth(own == status.phase));
    page.add("phase", "1 for the phase that the run is in.", Phase::RUNNING.map(phase));
    page.add(
        "lag_seconds",
        "The age of the oldest change that some target lacks.",
        plain(status.lag_seconds),
    );
    page.add(
        "log_headroom_seconds",
        "Until the source may delete a log that is needed.",
        plain(status.headroom_seconds),
    );
    let open = status.oldest_transaction.as_ref().zip(status.updated_at);
    let age = open.map_or(0, |(own, now)| now.duration_since(own.seen_at).as_secs());
    page.add(
        "oldest_transaction_seconds",
        "How long the oldest open one has been known.",
        plain(Some(age as f64)),
    );
    page.add(
        "progress_ratio",
        "How far a snapshot or a catch-up has got.",
        plain(status.progress.map(|own| own.done)),
    );
    page.add(
        "source_changes_total",
        "Changes and snapshot rows that were read.",
        count(status.changes_read),
    );
    page.add(
        "source_up",
        "0 while the source is waited for.",
        plain(Some(truth(!status.waits_for.contains(cdc_core::observer::SOURCE)))),
    );

    page.add(
        "source_partitions",
        "The partitions that a worker has.",
        plain(status.partitions.as_ref().map(|own| own.len() as f64)),
    );
    page.add(
        "source_unread_messages",
        "The messages in those that it has yet to read.",
        plain(status.unread_messages.map(|own| own as f64)),
    );

    let transforms = || {
        let labels = |step: usize, name: &String| {
            vec![("step", step.to_string()), ("transform", name.clone())]
        };
        (1..).zip(&status.transforms).map(move |(step, own)| (labels(step, &own.name), own))
    };
    let version = transforms()
        .map(|(labels, own)| ([labels, vec![("version", own.version.clone())]].concat(), 1.0));
    page.add("transform_info", "A stock plugin's name, or a file's SHA-256.", version);
    page.add(
        "transform_events_total",
        "Events that a plugin took.",
        transforms().map(|(labels, own)| (labels, own.events as f64)),
    );
    page.add(
        "transform_seconds_total",
        "The time that they took.",
        transforms().map(|(labels, own)| (labels, own.seconds)),
    );
    page.add("swaps_total", "Changes of the transforms that were taken up.", count(status.swaps));
    page.add("refused_swaps_total", "Those that were refused.", count(status.refused_swaps));

    let sinks = || status.sinks.iter().map(|own| (vec![("sink", own.name.clone())], own));
    page.add(
        "sink_changes_total",
        "Changes that a sink has made durable.",
        sinks().map(|(labels, own)| (labels, own.changes as f64)),
    );
    let is_up = |name: &str| truth(!status.waits_for.contains(&format!("sink {name}")));
    page.add(
        "sink_up",
        "0 while a sink is waited for.",
        sinks().map(|(labels, own)| (labels, is_up(&own.name))),
    );
    page.add("dead_letters", "Events that are set aside.", count(status.dead_letters));
    page.add(
        "stale_tables",
        "Tables with rows from earlier transforms.",
        count(status.stale_tables.len() as u64),
    );
    page.add(
        "frozen_tables",
        "Tables that are gone from the source, and whose targets keep their rows.",
        count(status.frozen_tables.len() as u64),
    );
    page.add(
        "unreadable_tables",
        "Tables that are left out, as the user may not read them.",
        count(status.unreadable_tables.len() as u64),
    );
    page.text
}

impl Page<'_> {
    fn add(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, f64)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.text += &format!("# HELP cdc_run_{name} {help}\n# TYPE cdc_run_{name} {kind}\n");
        for (labels, value) in series {
            let all = [("pipeline", self.pipeline)]
                .into_iter()
                .chain(labels.iter().map(|(name, own)| (*name, &**own)));
            let all: Vec<String> =
                all.map(|(name, own)| format!("{name}=\"{}\"", escape(own))).collect();
            self.text += &format!("cdc_run_{name}{{{}}} {value}\n", all.join(","));
        }
    }
}

fn escape(label: &str) -> String {
    label.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
}
