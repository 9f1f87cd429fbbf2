//! One sink's view of a batch.

use std::borrow::Cow;

use anyhow::Result;
use plugin_sdk::{Event, Head, Op, Shape};

use crate::config::Selector;
use crate::event::{Batch, Mark};

/// How much a sink folds and sends at a time.
const PORTION_BYTES: usize = 4 << 20;

pub struct Delivery<'b> {
    batch: &'b Batch,
    tables: &'b Selector,
}

/// A run of events that fits in memory.
pub struct Portion<'b> {
    pieces: Vec<Cow<'b, str>>,
    tables: &'b Selector,
}

impl<'b> Delivery<'b> {
    pub fn new(batch: &'b Batch, tables: &'b Selector) -> Self {
        Self { batch, tables }
    }

    pub fn mark(&self) -> &Mark {
        &self.batch.mark
    }

    /// The shapes of the sink's tables, in order. They can all be applied before any row.
    pub fn shapes(&self) -> impl Iterator<Item = &Shape> {
        self.batch
            .events
            .shapes()
            .iter()
            .filter(|shape| self.tables.takes(&shape.name.schema, &shape.name.table))
    }

    pub fn portions(&self) -> impl Iterator<Item = Result<Portion<'b>>> {
        let (mut pieces, tables) = (self.batch.events.pieces(), self.tables);
        std::iter::from_fn(move || {
            let (mut portion, mut bytes) = (Portion { pieces: Vec::new(), tables }, 0);
            while bytes < PORTION_BYTES {
                match pieces.next() {
                    Some(Err(error)) => return Some(Err(error)),
                    Some(Ok(piece)) => {
                        bytes += piece.len();
                        portion.pieces.push(piece);
                    }
                    None => break,
                }
            }
            (bytes > 0).then_some(Ok(portion))
        })
    }
}

impl Portion<'_> {
    /// The events of the sink's tables, shapes too.
    pub fn lines(&self) -> impl Iterator<Item = Result<(Op, &str)>> {
        let lines = self.pieces.iter().flat_map(|piece| piece.split_terminator('\n'));
        lines.filter_map(|line| match Head::parse(line) {
            Ok(head) => self.tables.takes(&head.schema, &head.table).then_some(Ok((head.op, line))),
            Err(error) => Some(Err(error)),
        })
    }

    /// The row and truncate events of the sink's tables.
    pub fn changes(&self) -> impl Iterator<Item = Result<Event<'_>>> {
        self.lines()
            .filter(|line| !matches!(line, Ok((Op::Shape, _))))
            .map(|line| Event::parse(line?.1))
    }
}
