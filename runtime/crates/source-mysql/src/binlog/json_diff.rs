//! Applies the changes that a session with `PARTIAL_JSON` logs in place of a new document.

use anyhow::{Context, Result, bail};

use super::bytes::Bytes;
use super::json::Node;

const REPLACE: u8 = 0;
const INSERT: u8 = 1;
const REMOVE: u8 = 2;
const ABSENT: &str = "there is nothing there";

enum Step {
    Key(String),
    Index(usize),
    BeforeLast(usize),
}

pub fn write(before: &[u8], diffs: &[u8], out: &mut String) -> Result<()> {
    let (mut document, mut diffs) = (Node::parse(before), Bytes(diffs));
    while let Ok(operation) = diffs.byte() {
        let path = str::from_utf8(diffs.counted()?)?;
        let value = (operation != REMOVE).then(|| diffs.counted().map(Node::parse)).transpose()?;
        let applied = steps(path).and_then(|steps| apply(&mut document, operation, &steps, value));
        applied.with_context(|| format!("a partial update of its JSON at {path} does not fit"))?;
    }
    document.write_as_string(out)
}

fn apply<'n>(
    root: &mut Node<'n>,
    operation: u8,
    steps: &[Step],
    value: Option<Node<'n>>,
) -> Result<()> {
    let (last, path) = match steps.split_last() {
        Some((last, path)) if operation != REPLACE => (Some(last), path),
        _ => (None, steps),
    };
    let node = path.iter().try_fold(root, |node, step| step.follow(node))?;
    node.open()?;
    match (operation, last, node, value) {
        (REPLACE, None, node, Some(value)) => *node = value,
        (INSERT, Some(Step::Key(key)), Node::Object(members), Some(value)) => {
            match members.binary_search_by_key(&(key.len(), key), |(own, _)| (own.len(), own)) {
                Ok(index) => members[index].1 = value,
                Err(index) => members.insert(index, (key.clone(), value)),
            }
        }
        (INSERT, Some(step), Node::Array(items), Some(value)) => {
            items.insert(step.index(items.len()).unwrap_or(0).min(items.len()), value);
        }
        (REMOVE, Some(Step::Key(key)), Node::Object(members), None) => {
            members.remove(members.iter().position(|(own, _)| own == key).context(ABSENT)?);
        }
        (REMOVE, Some(step), Node::Array(items), None) => {
            items.remove(step.index(items.len()).filter(|own| *own < items.len()).context(ABSENT)?);
        }
        _ => bail!("operation {operation} cannot be done there"),
    }
    Ok(())
}

impl Step {
    fn index(&self, length: usize) -> Option<usize> {
        match self {
            Self::Key(_) => None,
            Self::Index(index) => Some(*index),
            Self::BeforeLast(count) => length.checked_sub(1)?.checked_sub(*count),
        }
    }

    fn follow<'a, 'n>(&self, node: &'a mut Node<'n>) -> Result<&'a mut Node<'n>> {
        node.open()?;
        let found = match (self, node) {
            (Self::Key(key), Node::Object(members)) => {
                members.iter_mut().find(|(own, _)| own == key).map(|(_, value)| value)
            }
            (_, Node::Array(items)) => self.index(items.len()).and_then(|own| items.get_mut(own)),
            // Anything else counts as an array of itself.
            (_, other) => (self.index(1) == Some(0)).then_some(other),
        };
        found.context(ABSENT)
    }
}

/// From a path such as `$.a."b c"[2][last-1]`.
fn steps(path: &str) -> Result<Vec<Step>> {
    let (mut rest, mut steps) = (path.strip_prefix('$').context("it is no path")?, Vec::new());
    while !rest.is_empty() {
        let (step, after) = match rest.strip_prefix('.') {
            Some(quoted) if quoted.starts_with('"') => {
                let mut texts = serde_json::Deserializer::from_str(quoted).into_iter();
                let key = texts.next().context("it is no path")??;
                (Step::Key(key), &quoted[texts.byte_offset()..])
            }
            Some(plain) => {
                let (key, after) = plain.split_at(plain.find(['.', '[']).unwrap_or(plain.len()));
                (Step::Key(key.into()), after)
            }
            None => {
                let inside = rest.strip_prefix('[').and_then(|own| own.split_once(']'));
                let (index, after) = inside.context("it is no path")?;
                let step = match index.strip_prefix("last") {
                    Some("") => Step::BeforeLast(0),
                    Some(count) => Step::BeforeLast(count.trim_start_matches(['-', ' ']).parse()?),
                    None => Step::Index(index.parse()?),
                };
                (step, after)
            }
        };
        steps.push(step);
        rest = after;
    }
    Ok(steps)
}
