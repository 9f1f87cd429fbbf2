//! Assembles the pipeline from a job: the source, each query's transforms, and the sinks.

use std::rc::Rc;

use crate::builder::{
    PasswordStyle, PipelineBuilder, TomlSection, toml_array, toml_literal, toml_string,
};
use crate::query::QueryInput;
use crate::script::Script;
use crate::sink::SinkSection;
use crate::source::{SNAPSHOT, SourceTable};
use crate::transforms::QueryTransforms;
use crate::{Notes, SqlResult, fail_at};

pub fn build_pipeline(
    script: &Script,
    password_style: PasswordStyle,
    notes: &mut Notes,
) -> SqlResult<PipelineBuilder> {
    let inputs: Vec<&QueryInput> = script.queries.iter().flat_map(|query| &query.inputs).collect();
    let sources = inputs.iter().map(|input| SourceTable::of(&input.table, notes));
    let (sources, mut builder) =
        (sources.collect::<SqlResult<Vec<_>>>()?, PipelineBuilder::new(password_style));
    add_source(&inputs, &sources, &mut builder)?;

    let (mut remaining_sources, mut sinks) = (&sources[..], Vec::new());
    for (index, query) in script.queries.iter().enumerate() {
        let (mut sink, mut line) = (SinkSection::printing(), query.line);
        if let Some((table, _)) = &query.sink {
            let zone = query.zone.as_ref().or(remaining_sources[0].zone.as_ref());
            (sink, line) = (SinkSection::of(table, zone, &mut builder, notes)?, table.line);
            let mut earlier = script.queries[..index].iter().flat_map(|query| &query.sink);
            if sink.stores_rows && earlier.any(|(earlier_sink, _)| Rc::ptr_eq(earlier_sink, table))
            {
                let remedy = "import the job with another table in its place, and then merge the two with the rename plugin";
                return fail_at(
                    query.line,
                    format!("a second INSERT into {} cannot be carried over; {remedy}", table.name),
                );
            }
        }
        let transforms = QueryTransforms::new(query, index + 1, sink.stores_rows, notes)?;
        sink.section
            .set("name", toml_literal(&transforms.name))
            .set("tables", toml_array([toml_literal(&transforms.result_pattern())]));
        transforms.write(remaining_sources, &mut builder);
        remaining_sources = &remaining_sources[query.inputs.len()..];
        sinks.push((line, sink.section));
    }
    sinks.iter().for_each(|(line, section)| builder.add(*line, "[[sink]]", section));
    Ok(builder)
}

fn add_source(
    inputs: &[&QueryInput],
    sources: &[SourceTable],
    builder: &mut PipelineBuilder,
) -> SqlResult<()> {
    let (first, line) = (&sources[0], inputs[0].table.line);
    let mut patterns: Vec<&str> = Vec::new();
    for (QueryInput { table, join, .. }, source) in inputs.iter().zip(sources) {
        let differs = |what: &str| {
            let (name, other) = (&table.name, &inputs[0].table.name);
            fail_at(
                table.line,
                format!(
                    "{name} has another {what} than {other}, and a pipeline has one; make them alike, or split the job"
                ),
            )
        };
        if source.server != first.server {
            return differs("server or login");
        }
        // A joined table is always snapshotted, whatever the pipeline's start is.
        if source.start != first.start && (join.is_none() || source.start != SNAPSHOT) {
            return differs("scan.startup.mode");
        }
        if !patterns.contains(&&*source.pattern) {
            patterns.push(&source.pattern);
        }
    }
    let mut section: TomlSection = first.server.section.clone();
    first.server.credentials.write(first.server.variable, &mut section, builder);
    section
        .set("tables", toml_array(patterns.into_iter().map(toml_string)))
        .set("start", &first.start);
    builder.add(line, "[source]", &section);
    Ok(())
}
