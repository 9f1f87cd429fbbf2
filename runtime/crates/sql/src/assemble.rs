//! Puts a job's source, each query's transforms and the sinks into the draft.

use std::rc::Rc;

use crate::draft::{Draft, Keys, Passwords, list, setting, text};
use crate::query::Input;
use crate::script::Script;
use crate::sink::Sink;
use crate::source::{SNAPSHOT, Source};
use crate::steps::Steps;
use crate::{Outcome, Remarks, refuse};

pub fn draft(script: &Script, passwords: Passwords, remarks: &mut Remarks) -> Outcome<Draft> {
    let inputs: Vec<&Input> = script.queries.iter().flat_map(|own| &own.inputs).collect();
    let sources = inputs.iter().map(|own| Source::of(&own.table, remarks));
    let (sources, mut draft) = (sources.collect::<Outcome<Vec<_>>>()?, Draft::new(passwords));
    add_source(&inputs, &sources, &mut draft)?;

    let (mut later, mut sinks) = (&sources[..], Vec::new());
    for (index, query) in script.queries.iter().enumerate() {
        let (mut sink, mut line) = (Sink::printing(), query.line);
        if let Some((table, _)) = &query.sink {
            let zone = query.zone.as_ref().or(later[0].zone.as_ref());
            (sink, line) = (Sink::of(table, zone, &mut draft, remarks)?, table.line);
            let mut earlier = script.queries[..index].iter().flat_map(|own| &own.sink);
            if sink.keeps_rows && earlier.any(|(own, _)| Rc::ptr_eq(own, table)) {
                let remedy = "import the job with another table in its place, and then merge the two with the rename plugin";
                return refuse(
                    query.line,
                    format!("a second INSERT into {} cannot be carried over; {remedy}", table.name),
                );
            }
        }
        let steps = Steps::new(query, index + 1, sink.keeps_rows, remarks)?;
        sink.keys.set("name", text(&steps.name)).set("tables", list([text(&steps.result())]));
        steps.write(later, &mut draft);
        later = &later[query.inputs.len()..];
        sinks.push((line, sink.keys));
    }
    sinks.iter().for_each(|(line, keys)| draft.add(*line, "[[sink]]", keys));
    Ok(draft)
}

fn add_source(inputs: &[&Input], sources: &[Source], draft: &mut Draft) -> Outcome<()> {
    let (first, line) = (&sources[0], inputs[0].table.line);
    let mut patterns: Vec<&str> = Vec::new();
    for (Input { table, join, .. }, source) in inputs.iter().zip(sources) {
        let differs = |what: &str| {
            let (name, other) = (&table.name, &inputs[0].table.name);
            refuse(
                table.line,
                format!(
                    "{name} has another {what} than {other}, and a pipeline has one; make them alike, or part the job"
                ),
            )
        };
        if source.server != first.server {
            return differs("server or login");
        }
        // A joined table is read whole under any start.
        if source.start != first.start && (join.is_none() || source.start != SNAPSHOT) {
            return differs("scan.startup.mode");
        }
        if !patterns.contains(&&*source.pattern) {
            patterns.push(&source.pattern);
        }
    }
    let mut keys: Keys = first.server.keys.clone();
    first.server.login.write(first.server.variable, &mut keys, draft);
    keys.set("tables", list(patterns.into_iter().map(setting))).set("start", &first.start);
    draft.add(line, "[source]", &keys);
    Ok(())
}
