//! What must hold of each parser for any bytes. Property tests and `./dev fuzz` both try it.

use cdc_source_kit::assert_is_json;
use plugin_sdk::{Bytes, Decimal, Event, Head, Moment, Zone};

pub struct Target {
    pub name: &'static str,
    /// One a line, as text or in hexadecimal.
    seeds: &'static str,
    /// It panics on a fault.
    pub run: fn(&[u8]),
}

macro_rules! target {
    ($name:literal, $run:expr) => {
        Target { name: $name, seeds: include_str!(concat!("../fuzz/", $name, ".seeds")), run: $run }
    };
}

pub static TARGETS: [Target; 4] = [
    target!("event", event),
    target!("redo", cdc_source_oracle::fuzz::redo),
    target!("binlog-rows", cdc_source_mysql::fuzz::rows),
    target!("mysql-sql", cdc_source_mysql::fuzz::sql),
];

impl Target {
    pub fn seeds(&self) -> Vec<Vec<u8>> {
        self.seeds.lines().map(|line| hex::decode(line).unwrap_or_else(|_| line.into())).collect()
    }
}

fn event(data: &[u8]) {
    let line = String::from_utf8_lossy(data);
    let head = Head::parse(&line);
    let Ok(event) = Event::parse(&line) else { return };
    assert_is_json(&line);
    let agrees = |head: &Head| {
        (head.op, &head.schema, &head.table) == (event.op, &event.schema, &event.table)
    };
    assert!(head.as_ref().is_ok_and(agrees), "it would be routed as another event: {line}");

    let written = |event: &Event| {
        let mut out = String::new();
        event.write_line(&mut out);
        out
    };
    let once = written(&event);
    assert_eq!(once.matches('\n').count(), 1, "{once}");
    assert_eq!(Event::parse(once.trim_end()).map(|again| written(&again)).ok(), Some(once.clone()));

    drop((event.describe(), event.key(), event.shape(), event.scope(), event.source()));
    for (_, value) in [&event.before, &event.after].into_iter().flatten().flat_map(|row| row.iter())
    {
        drop((value.canonical(), value.get::<Decimal>(), value.get::<Bytes>()));
        drop(
            value
                .get::<Moment>()
                .and_then(|moment| moment.in_zone(Zone::Utc))
                .map(|moment| moment.unix_nanos()),
        );
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(20_000))]

        /// An edit puts a byte, or a part of the seed, in place of up to three bytes.
        #[test]
        fn no_edit_of_a_sound_input_breaks_a_parser(
            seed: Index,
            edits in prop::collection::vec((any::<[Index; 2]>(), 0..4_usize, any::<Option<u8>>()), 0..4),
        ) {
            for target in &TARGETS {
                let mut data = seed.get(&target.seeds()).clone();
                for ([at, from], length, byte) in &edits {
                    let (at, from) = (at.index(data.len()), from.index(data.len()));
                    let new = byte.map_or_else(|| data.iter().skip(from).take(6).copied().collect(), |byte| vec![byte]);
                    data.splice(at..data.len().min(at + length), new);
                }
                (target.run)(&data);
            }
        }
    }
}
