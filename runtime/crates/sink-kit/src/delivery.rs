//! One sink's view of a batch.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use cdc_core::config::{OnError, TableSelector};
use cdc_core::event::{Assignment, Batch, Spool, Watermark, target_digest};
use cdc_store::{RejectedBy, SharedDeadLetters, Store};
use plugin_sdk::{Event, Head, Op, Shape, TableMap, TableName, compact};

use crate::ownership::Ownership;
use crate::policy::Policy;
use crate::{ComparableRow, Route, RowRejected};

/// How much a sink folds and sends at a time.
const PORTION_BYTES: usize = 4 << 20;

/// What of its route a sink's thread needs.
#[derive(Clone)]
pub struct SinkContext {
    pub name: String,
    tables: TableSelector,
    policy: Policy,
    letters: SharedDeadLetters,
    pub ownership: Arc<Ownership>,
}

pub struct Delivery<'b> {
    pub batch: &'b Arc<Batch>,
    to: &'b SinkContext,
    /// Rows that the target must not have, as [`ComparableRow`]s in JSON Lines.
    extra_rows: Option<(&'b TableName, &'b Spool)>,
    /// So that another try writes no second letter.
    set_aside: RefCell<HashSet<String>>,
}

/// A run of events that fits in memory.
pub struct Portion<'b> {
    pieces: Vec<Cow<'b, str>>,
    tables: &'b TableSelector,
}

impl SinkContext {
    pub fn new(route: &Route, letters: SharedDeadLetters, store: &Store) -> Self {
        let Route { name, tables, policy, .. } = route;
        let ownership = Arc::new(Ownership::new(name, policy, store));
        Self {
            name: name.clone(),
            tables: tables.clone(),
            policy: policy.clone(),
            letters,
            ownership,
        }
    }
}

impl<'b> Delivery<'b> {
    pub fn new(
        batch: &'b Arc<Batch>,
        to: &'b SinkContext,
        extra_rows: Option<(&'b TableName, &'b Spool)>,
    ) -> Self {
        Self { batch, to, extra_rows, set_aside: RefCell::default() }
    }

    pub fn sink(&self) -> &str {
        &self.to.name
    }

    pub fn ownership(&self) -> &'b Ownership {
        &self.to.ownership
    }

    /// Once the sink has written it. Its keys are recorded when the ownership next settles.
    pub fn finish(self) {
        self.to.ownership.note_written(self.batch.clone(), self.set_aside.into_inner());
    }

    /// How many of its events the sink has set aside.
    pub fn dead_letters(&self) -> u64 {
        self.set_aside.borrow().len() as u64
    }

    pub fn watermark(&self) -> &Watermark {
        &self.batch.watermark
    }

    pub fn assignment(&self) -> Option<&'b Arc<Assignment>> {
        self.batch.worker_scope.assignment.as_ref()
    }

    /// Whether some worker has written to this target of the sink's.
    pub fn group_has_filled(&self, target: &str) -> bool {
        self.assignment()
            .is_some_and(|own| own.filled.contains(&target_digest(&self.to.name, target)))
    }

    /// The shapes of the sink's tables, in order. They can all be applied before any row.
    pub fn shapes(&self) -> Result<Vec<Shape>> {
        let own = self.batch.events.shapes().iter().filter(|shape| self.to.tables.has(&shape.name));
        own.map(|shape| self.to.policy.shape(shape)).collect()
    }

    /// In runs that fit in memory.
    pub fn extra_rows(&self) -> impl Iterator<Item = Result<(&TableName, Vec<ComparableRow>)>> {
        let pieces = self
            .extra_rows
            .iter()
            .flat_map(|(table, all)| all.pieces().map(move |own| (*table, own)));
        pieces.map(|(table, piece)| {
            let piece = piece?;
            let images = piece.split_terminator('\n').map(serde_json::from_str);
            Ok((table, images.collect::<Result<_, _>>()?))
        })
    }

    pub fn portions(&self) -> impl Iterator<Item = Result<Portion<'b>>> {
        let (mut pieces, tables) = (self.batch.events.pieces(), &self.to.tables);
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

    /// The changes of these lines, as the sink's policy leaves them.
    pub fn events<'l>(&self, lines: &[&'l str]) -> impl Iterator<Item = Result<Event<'l>>> {
        let apply =
            |line: &&'l str| Event::parse_checked(line).and_then(|own| self.to.policy.apply(own));
        lines.iter().filter_map(move |line| apply(line).transpose())
    }

    pub fn sets_aside(&self) -> bool {
        self.to.policy.on_error == OnError::DeadLetter
    }

    /// Has `write` take the lines. With dead letters, a run that it [`RowRejected`] is halved and taken
    /// again, down to the event at fault, whose letter is durable when this returns.
    pub async fn write_or_dead_letter(
        &self,
        lines: &[&str],
        mut write: impl AsyncFnMut(&[&str]) -> Result<u64>,
    ) -> Result<u64> {
        let (mut waiting, mut changes, mut refused) = (vec![lines], 0, Vec::new());
        while let Some(part) = waiting.pop() {
            match (write(part).await, part) {
                (Ok(count), _) => changes += count,
                (Err(error), _) if !self.sets_aside() || !error.is::<RowRejected>() => {
                    return Err(error);
                }
                (Err(error), [line]) if Head::parse(line)?.op != Op::Truncate => {
                    refused.push((*line, format!("{error:#}")))
                }
                (Err(error), [] | [_]) => return Err(error),
                (Err(_), _) => waiting.extend([&part[part.len() / 2..], &part[..part.len() / 2]]),
            }
        }
        refused.retain(|(line, _)| self.set_aside.borrow_mut().insert((*line).into()));
        if !refused.is_empty() {
            let mut letters = self.to.letters.lock();
            for (line, cause) in refused {
                letters.add(
                    self.watermark().sequence,
                    RejectedBy::Sink(self.to.name.clone()),
                    line,
                    &cause,
                )?;
            }
            letters.commit()?;
        }
        Ok(changes)
    }
}

impl Portion<'_> {
    /// The events of the sink's tables, shapes too.
    pub fn lines(&self) -> impl Iterator<Item = Result<(Op, &str)>> {
        let (lines, mut takes) =
            (self.pieces.iter().flat_map(|own| compact::lines(own)), TableMap::default());
        lines.filter_map(move |line| match Head::parse(line) {
            Ok(Head { op, schema, table, .. }) => {
                let is_taken =
                    takes.get_or_insert(&schema, &table, || self.tables.takes(&schema, &table));
                is_taken.then_some(Ok((op, line)))
            }
            Err(error) => Some(Err(error)),
        })
    }

    /// The row and truncate events of the sink's tables.
    pub fn changes(&self) -> Result<Vec<&str>> {
        let changes = self.lines().filter(|line| !matches!(line, Ok((Op::Shape, _))));
        changes.map(|line| Ok(line?.1)).collect()
    }
}
