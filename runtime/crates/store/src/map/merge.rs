//! Reads several layers of writes as one.

use std::ops::ControlFlow;

use anyhow::Result;

use super::Write;
use super::ranges::{End, KeyRanges, is_before};

/// Goes through one layer's writes in the order of their keys.
pub trait Cursor {
    /// None at the end.
    fn current(&self) -> Option<Write<'_>>;

    fn advance(&mut self) -> Result<()>;

    /// Moves to the first write whose key is not below this one.
    fn seek(&mut self, key: &[u8]) -> Result<()>;
}

pub struct Layer<'l> {
    pub cursor: Box<dyn Cursor + 'l>,
    /// What it clears in the older layers.
    pub cleared: &'l KeyRanges,
}

/// Gives the newest write of each key before `end`, in order. The layers come newest first.
pub fn merge(
    mut layers: Vec<Layer>,
    end: End,
    mut visit: impl FnMut(Write) -> Result<ControlFlow<()>>,
) -> Result<()> {
    let mut clearing: Vec<_> = layers.iter().map(|layer| layer.cleared).enumerate().collect();
    clearing.retain(|(_, ranges)| !ranges.is_empty());
    let mut queue = Vec::with_capacity(layers.len());
    (0..layers.len()).for_each(|depth| enqueue(&mut queue, &layers, depth));
    while let Some(depth) = queue.pop() {
        let Some((key, value)) =
            layers[depth].cursor.current().filter(|(key, _)| is_before(key, end))
        else {
            break;
        };
        let mut newer = clearing.iter().take_while(|(other, _)| *other < depth);
        match newer.find_map(|(_, ranges)| ranges.end_around(key)) {
            Some(None) => continue,
            Some(Some(range_end)) => layers[depth].cursor.seek(range_end)?,
            None if visit((key, value))?.is_break() => break,
            None => {
                while let Some(older) =
                    queue.pop_if(|older| key_of(&layers, *older) == key_of(&layers, depth))
                {
                    layers[older].cursor.advance()?;
                    enqueue(&mut queue, &layers, older);
                }
                layers[depth].cursor.advance()?;
            }
        }
        enqueue(&mut queue, &layers, depth);
    }
    Ok(())
}

fn key_of<'l>(layers: &'l [Layer], depth: usize) -> Option<&'l [u8]> {
    layers[depth].cursor.current().map(|(key, _)| key)
}

/// The queue ends with the least key's newest layer. Keys tend to come in series from one layer, so
/// the search begins there.
fn enqueue(queue: &mut Vec<usize>, layers: &[Layer], depth: usize) {
    if let key @ Some(_) = key_of(layers, depth) {
        let later = queue.iter().rposition(|other| (key_of(layers, *other), *other) > (key, depth));
        queue.insert(later.map_or(0, |later| later + 1), depth);
    }
}
