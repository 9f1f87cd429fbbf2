//! Divides a piece of events among shards, and puts their output back in the order of the input.

use anyhow::{Context, Result};
use cdc_core::event::Spool;
use plugin_sdk::index::{self, IndexedText, Line};

/// Which shard gets a line.
#[derive(Clone, Copy)]
pub enum Placement {
    /// None, as the plugin does not take its table.
    Bypass,
    Anywhere,
    /// The one that gets all lines with this hash of their key.
    ByKey(u64),
}

/// Its runs of lines, which lie apart in the piece, each end with a bookmark.
#[derive(Clone, Default)]
pub struct ShardInput {
    pub lines: IndexedText,
    pub events: u64,
    pub bookmarks: usize,
}

pub struct ShardOutput {
    pub events: Spool,
    pub bookmark_offsets: Vec<usize>,
}

/// The parts of a piece, in order.
pub struct Order<'l>(Vec<Part<'l>>);

enum Part<'l> {
    Bypassed(Line<'l>),
    /// The next run of lines of the shard with this index.
    Run(usize),
}

pub fn split<'l>(lines: &[(Line<'l>, Placement)], count: usize) -> (Vec<ShardInput>, Order<'l>) {
    let taken = lines.iter().filter(|(_, placement)| !matches!(placement, Placement::Bypass));
    let (events, bytes) =
        taken.fold((0, 0), |(events, bytes), (line, _)| (events + 1, bytes + line.text.len() + 2));
    let (mut inputs, mut order, mut placed) = (vec![ShardInput::default(); count], Vec::new(), 0);
    inputs.iter_mut().for_each(|input| input.lines.text.reserve(bytes / count * 9 / 8));
    for (line, placement) in lines.iter().copied() {
        let index = match placement {
            Placement::Bypass => {
                order.push(Part::Bypassed(line));
                continue;
            }
            Placement::Anywhere => placed * count / events,
            Placement::ByKey(hash) => (hash % count as u64) as usize,
        };
        let input = &mut inputs[index];
        if !matches!(order.last(), Some(Part::Run(last)) if *last == index) {
            order.push(Part::Run(index));
            input.end_run();
        }
        input.lines.push(line);
        (input.events, placed) = (input.events + 1, placed + 1);
    }
    inputs.iter_mut().for_each(ShardInput::end_run);
    (inputs, Order(order))
}

impl ShardInput {
    fn end_run(&mut self) {
        if self.events > 0 {
            self.lines.push("".into());
            self.bookmarks += 1;
        }
    }
}

impl Order<'_> {
    /// `outputs` has one for each shard.
    pub fn merge(
        &self,
        outputs: &[ShardOutput],
        mut push: impl FnMut(Line) -> Result<()>,
    ) -> Result<()> {
        let pieces = outputs.iter().map(|output| output.events.indexed_pieces().collect());
        let pieces: Vec<Vec<_>> = pieces.collect::<Result<_>>()?;
        let mut cursors = Vec::from_iter(pieces.iter().zip(outputs).map(|(pieces, output)| {
            let lines = pieces.iter().flat_map(|(text, index)| index::lines(text, index));
            (lines, output.bookmark_offsets.iter(), 0)
        }));
        for part in &self.0 {
            match *part {
                Part::Bypassed(line) => push(line)?,
                Part::Run(index) => {
                    let (lines, ends, offset) = &mut cursors[index];
                    let end = *ends.next().context("a shard has missed a bookmark")?;
                    while *offset < end
                        && let Some(line) = lines.next()
                    {
                        *offset += line.text.len() + 1;
                        push(line)?;
                    }
                }
            }
        }
        Ok(())
    }
}
