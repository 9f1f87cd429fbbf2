//! Turns a Flink SQL job into the pipeline file that gives the same rows.
//!
//! Each query gets its own tables: `select` gives a source's rows their declared types, `enrich`
//! joins them, `filter` has the WHERE clause, and another `select` makes the sink's columns. A
//! state folder knows these transforms by their names, so a job must always get the same ones.

mod command;
mod connector;
mod draft;
mod expression;
mod functions;
mod join;
mod options;
mod output;
mod plan;
mod query;
mod script;
mod sink;
mod source;
mod spelling;
mod steps;
mod table;
mod types;
mod words;

use std::fmt::Display;
use std::path::Path;

use anyhow::{Error, Result, anyhow};
use cdc_core::config::{PipelineText, read_plain_text};

pub use self::command::{Import, import};
use self::draft::{Passwords, marked_line};
use self::script::Script;

struct Translation {
    pub pipeline: String,
    pub notes: Vec<String>,
    /// Those that stand for its passwords.
    pub variables: Vec<String>,
}

/// Where refusals and notes point.
struct Remarks<'p> {
    path: &'p Path,
    notes: Vec<(u64, String)>,
}

/// What cannot be carried over, and its line.
struct Refusal(u64, String);

type Outcome<T> = Result<T, Refusal>;

pub fn is_job(path: &Path) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case("sql"))
}

/// The pipeline that is equal to a job, and notes for the user on what differs.
pub fn read_job(path: &Path) -> Result<(PipelineText, Vec<String>)> {
    let Translation { pipeline, notes, .. } =
        translate(path, &read_plain_text(path)?, Passwords::Inline)?;
    let starts = [0].into_iter().chain(pipeline.match_indices('\n').map(|(offset, _)| offset + 1));
    let lines = starts.filter_map(|start| Some((start, marked_line(&pipeline[start..])?)));
    let source_lines = Some(lines.collect());
    Ok((PipelineText { path: path.into(), toml: pipeline, source_lines }, notes))
}

fn translate(path: &Path, text: &str, passwords: Passwords) -> Result<Translation> {
    let mut remarks = Remarks { path, notes: Vec::new() };
    let draft = Script::parse(text, &mut remarks)
        .and_then(|script| plan::draft(&script, passwords, &mut remarks))
        .map_err(|refusal| remarks.explain(refusal))?;
    remarks.notes.sort();
    remarks.notes.dedup();
    let notes =
        remarks.notes.iter().map(|(line, note)| format!("{}:{line}: {note}", path.display()));
    Ok(Translation { notes: notes.collect(), pipeline: draft.text(), variables: draft.variables() })
}

impl Remarks<'_> {
    fn note(&mut self, line: u64, text: impl Display) {
        self.notes.push((line, text.to_string()));
    }

    fn explain(&self, Refusal(line, cause): Refusal) -> Error {
        anyhow!("{}:{line}: {cause}", self.path.display())
    }
}

fn refuse<T>(line: u64, cause: impl Display) -> Outcome<T> {
    Err(Refusal(line, cause.to_string()))
}

/// The item that `name` means: in any letter case, an exact spelling first.
fn named<'i, T>(name: &str, items: &'i [T], name_of: impl Fn(&T) -> &str) -> Option<&'i T> {
    let index = plugin_sdk::names::find(name, items.iter().map(name_of));
    index.ok().flatten().map(|index| &items[index])
}
