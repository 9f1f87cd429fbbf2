//! Applies the changes that a session with `PARTIAL_JSON` logs in place of a new document.

use anyhow::{Context, Result, bail};

use super::bytes::ByteReader;
use super::json::{JsonNode, JsonStyle};

const REPLACE: u8 = 0;
const INSERT: u8 = 1;
const REMOVE: u8 = 2;
const ABSENT: &str = "there is nothing there";

enum PathStep {
    Key(String),
    Index(usize),
    BeforeLast(usize),
}

pub fn write(before: &[u8], diffs: &[u8], out: &mut String) -> Result<()> {
    let (mut document, mut diffs) = (JsonNode::parse(before), ByteReader(diffs));
    while let Ok(operation) = diffs.byte() {
        let path = str::from_utf8(diffs.packed_bytes()?)?;
        let value =
            (operation != REMOVE).then(|| diffs.packed_bytes().map(JsonNode::parse)).transpose()?;
        let applied =
            parse_path(path).and_then(|steps| apply(&mut document, operation, &steps, value));
        applied.with_context(|| format!("a partial update of its JSON at {path} does not fit"))?;
    }
    document.write_as_string(JsonStyle::Mysql8, out)
}

fn apply<'n>(
    root: &mut JsonNode<'n>,
    operation: u8,
    steps: &[PathStep],
    value: Option<JsonNode<'n>>,
) -> Result<()> {
    let (last, path) = match steps.split_last() {
        Some((last, path)) if operation != REPLACE => (Some(last), path),
        _ => (None, steps),
    };
    let node = path.iter().try_fold(root, |node, step| step.descend(node))?;
    node.expand()?;
    match (operation, last, node, value) {
        (REPLACE, None, node, Some(value)) => *node = value,
        (INSERT, Some(PathStep::Key(key)), JsonNode::Object(members), Some(value)) => {
            match members.binary_search_by_key(&(key.len(), key), |(name, _)| (name.len(), name)) {
                Ok(index) => members[index].1 = value,
                Err(index) => members.insert(index, (key.clone(), value)),
            }
        }
        (INSERT, Some(step), JsonNode::Array(items), Some(value)) => {
            items.insert(step.index(items.len()).unwrap_or(0).min(items.len()), value);
        }
        (REMOVE, Some(PathStep::Key(key)), JsonNode::Object(members), None) => {
            members.remove(members.iter().position(|(name, _)| name == key).context(ABSENT)?);
        }
        (REMOVE, Some(step), JsonNode::Array(items), None) => {
            items.remove(
                step.index(items.len()).filter(|index| *index < items.len()).context(ABSENT)?,
            );
        }
        _ => bail!("operation {operation} cannot be done there"),
    }
    Ok(())
}

impl PathStep {
    fn index(&self, length: usize) -> Option<usize> {
        match self {
            Self::Key(_) => None,
            Self::Index(index) => Some(*index),
            Self::BeforeLast(count) => length.checked_sub(1)?.checked_sub(*count),
        }
    }

    fn descend<'a, 'n>(&self, node: &'a mut JsonNode<'n>) -> Result<&'a mut JsonNode<'n>> {
        node.expand()?;
        let found = match (self, node) {
            (Self::Key(key), JsonNode::Object(members)) => {
                members.iter_mut().find(|(name, _)| name == key).map(|(_, value)| value)
            }
            (_, JsonNode::Array(items)) => {
                self.index(items.len()).and_then(|index| items.get_mut(index))
            }
            // Anything else counts as an array of itself.
            (_, other) => (self.index(1) == Some(0)).then_some(other),
        };
        found.context(ABSENT)
    }
}

/// From a path such as `$.a."b c"[2][last-1]`.
fn parse_path(path: &str) -> Result<Vec<PathStep>> {
    let (mut rest, mut steps) = (path.strip_prefix('$').context("it is no path")?, Vec::new());
    while !rest.is_empty() {
        let (step, after) = match rest.strip_prefix('.') {
            Some(quoted) if quoted.starts_with('"') => {
                let mut texts = serde_json::Deserializer::from_str(quoted).into_iter();
                let key = texts.next().context("it is no path")??;
                (PathStep::Key(key), &quoted[texts.byte_offset()..])
            }
            Some(plain) => {
                let (key, after) = plain.split_at(plain.find(['.', '[']).unwrap_or(plain.len()));
                (PathStep::Key(key.into()), after)
            }
            None => {
                let inside = rest.strip_prefix('[').and_then(|inside| inside.split_once(']'));
                let (index, after) = inside.context("it is no path")?;
                let step = match index.strip_prefix("last") {
                    Some("") => PathStep::BeforeLast(0),
                    Some(count) => {
                        PathStep::BeforeLast(count.trim_start_matches(['-', ' ']).parse()?)
                    }
                    None => PathStep::Index(index.parse()?),
                };
                (step, after)
            }
        };
        steps.push(step);
        rest = after;
    }
    Ok(steps)
}
