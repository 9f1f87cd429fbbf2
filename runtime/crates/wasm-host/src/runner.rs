//! Feeds events to a plugin, and after a failure restarts it and finds the event that caused it.

use std::sync::Arc;

use anyhow::{Error, Result, anyhow, bail};
use cdc_core::event::{Spool, TableShapes};
use plugin_sdk::index::{self, IndexedText, Line};
use plugin_sdk::marks::{END_OF_TRANSACTION, Transactions};
use plugin_sdk::{Event, Head, Op, Shape, TableMap};

use crate::instance::{CallError, Instance};
use crate::log::PluginLog;
use crate::output::{OutputMetadata, PluginOutput};
use crate::sandbox::Traits;
use crate::shards::{Shards, with_cpu_time};
use crate::spec::InstanceSpec;

pub struct Runner {
    pub spec: Arc<InstanceSpec>,
    pub instance: Instance,
    /// The latest input shapes, which a replacement instance is given first.
    shapes: TableShapes,
    /// Whether the plugin takes each table.
    takes: TableMap<bool>,
    /// Present if the plugin follows transactions: where they stand now, and stood before the batch.
    transactions: Option<[Transactions; 2]>,
    pub has_ended_within_snapshot: bool,
    shards: Option<Shards>,
}

/// A plugin has failed on a shape that its state cannot follow.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StateOutdated(String);

/// Receives a failing row event and the cause.
pub type DeadLetterFn<'a> = dyn FnMut(&str, &str) -> Result<()> + 'a;

impl Runner {
    pub fn start(
        spec: Arc<InstanceSpec>,
        log: Option<PluginLog>,
        inferred: &[Shape],
    ) -> Result<(Self, Traits)> {
        let (instance, traits) = spec.start(log, inferred, None)?;
        let follows = traits.stateful && instance.sandbox().output.declarations.transactions;
        let (shapes, takes, has_ended_within_snapshot) = Default::default();
        let transactions = follows.then(Default::default);
        let shards = Shards::new(&spec, &traits, &instance.sandbox().output.declarations)?;
        Ok((
            Self { spec, instance, shapes, takes, transactions, has_ended_within_snapshot, shards },
            traits,
        ))
    }

    /// After an error the runner must not be used again.
    pub fn run(&mut self, input: &Spool) -> Result<Spool> {
        self.run_after(&input.another(), input)
    }

    /// Like [`Self::run`] for a part of a batch. The plugin has already had the `earlier` parts.
    pub fn run_after(&mut self, earlier: &Spool, input: &Spool) -> Result<Spool> {
        for (index, piece) in input.indexed_pieces().enumerate() {
            let (lines, records) = piece?;
            match self.feed_piece((&lines, records), !input.shapes().is_empty()) {
                Ok(()) => {}
                Err(fault) if self.output().is_state_outdated => bail!(StateOutdated(fault.cause)),
                Err(fault) if fault.line.is_some() || fault.is_host_error => {
                    return Err(anyhow!(fault.cause));
                }
                Err(fault) => return Err(self.find_failing_event(earlier, input, index, &fault)),
            }
        }
        input.shapes().iter().for_each(|shape| self.shapes.insert(shape));
        Ok(self.output().take())
    }

    /// Returns what the plugin emits when it is told that the batch is over.
    pub fn end_batch(&mut self, is_split: bool) -> Result<Spool> {
        if let Some([now, before]) = &mut self.transactions {
            self.has_ended_within_snapshot = !is_split && now.is_within_snapshot();
            let mark = now.end_batch(is_split);
            before.clone_from(now);
            if let Some(mark) = mark {
                let input = IndexedText { text: format!("{mark}\n"), index: Vec::new() };
                self.instance.process(input, 0).map_err(|(fault, _)| anyhow!(fault.cause))?;
            }
        }
        Ok(self.output().take())
    }

    /// Like [`Self::run`], but a failing row event becomes a dead letter. The plugin must be stateless.
    pub fn run_with_dead_letters(
        &mut self,
        input: &Spool,
        dead_letter: &mut DeadLetterFn,
    ) -> Result<Spool> {
        let mut output = Spool::new(self.spec.folder.clone());
        let has_shapes = !input.shapes().is_empty();
        for piece in input.pieces() {
            let piece = piece?;
            let feed_whole =
                |runner: &mut Self, piece: &str| runner.feed_piece((piece, &[]), has_shapes);
            if self.try_lines((&piece, feed_whole), has_shapes, &mut output)?.is_none() {
                continue;
            }
            let mut is_reused = false;
            for line in piece.split_inclusive('\n') {
                let mut cause = self.try_lines((line, Self::feed), has_shapes, &mut output)?;
                // Earlier events may be to blame, as when they leak memory, so retry on a new instance.
                if cause.is_some() && is_reused {
                    cause = self.try_lines((line, Self::feed), has_shapes, &mut output)?;
                }
                is_reused = cause.is_none();
                let Some(cause) = cause else { continue };
                if matches!(Head::parse(line.trim_end())?.op, Op::Shape | Op::Truncate) {
                    return Err(anyhow!("{cause} (a shape or a truncate is never set aside)"));
                }
                dead_letter(line.trim_end(), &cause)?;
            }
        }
        Ok(output)
    }

    /// Adds the lines' output to `output`. If they fail, rolls back and returns the cause.
    fn try_lines(
        &mut self,
        (lines, feed): (&str, impl FnOnce(&mut Self, &str) -> Result<(), CallError>),
        has_shapes: bool,
        output: &mut Spool,
    ) -> Result<Option<String>> {
        let metadata = self.output().metadata.clone();
        let Err(mut fault) = feed(self, lines) else {
            output.append(&self.output().take())?;
            for line in lines.split_terminator('\n').filter(|_| has_shapes) {
                if Head::parse(line)?.op == Op::Shape {
                    self.shapes.insert(&Event::parse(line)?.shape()?);
                }
            }
            return Ok(None);
        };
        anyhow::ensure!(!fault.is_host_error, fault.cause);
        if fault.line.is_none() {
            fault = with_event_context(CallError { line: Some(0), ..fault }, lines);
        }
        self.replace_instance(metadata)?;
        Ok(Some(fault.cause))
    }

    /// Continues with a new instance, which keeps the log and starts from `metadata`.
    pub fn replace_instance(&mut self, metadata: Arc<OutputMetadata>) -> Result<()> {
        let log = self.instance.sandbox_mut().log.take();
        self.restart(metadata.note.as_deref())?;
        (self.instance.sandbox_mut().log, self.output().metadata) = (log, metadata);
        Ok(())
    }

    /// Replaces the instance, with the state as it was before the batch.
    fn restart(&mut self, note: Option<&str>) -> Result<()> {
        // Start it before taking the state, so that an error cannot lose earlier batches' writes.
        let mut instance = self.spec.start(None, &[], note)?.0;
        let mut state = self.instance.sandbox_mut().state.take();
        state.iter_mut().for_each(|state| state.undo_batch());
        (instance.sandbox_mut().state, instance.usage) = (state, self.instance.usage);
        self.instance = instance;
        self.shards.iter_mut().for_each(Shards::stop);
        self.transactions.iter_mut().for_each(|[now, before]| now.clone_from(before));
        for piece in Spool::of_shapes(self.shapes.iter(), &self.spec.folder)?.pieces() {
            self.feed(&piece?).map_err(|fault| anyhow!(fault.cause))?;
        }
        drop(self.output().take());
        Ok(())
    }

    /// A trap does not say which event caused it, so this runs the batch again, and feeds the piece
    /// with the index `failed` one line at a time.
    fn find_failing_event(
        &mut self,
        earlier: &Spool,
        input: &Spool,
        failed: usize,
        fault: &CallError,
    ) -> Error {
        let mut search = || -> Result<String> {
            let metadata = self.output().metadata.clone();
            self.restart(metadata.note.as_deref())?;
            let mut pieces = input.pieces();
            for piece in earlier.pieces().chain(pieces.by_ref().take(failed)) {
                self.feed(&piece?).map_err(|fault| anyhow!(fault.cause))?;
                drop(self.output().take());
            }
            let piece = pieces.next().transpose()?.unwrap_or_default();
            for line in piece.split_inclusive('\n') {
                match self.feed(line) {
                    Ok(()) => drop(self.output().take()),
                    Err(fault) if fault.line.is_some() => return Ok(fault.cause),
                    Err(fault) => {
                        return Ok(
                            with_event_context(CallError { line: Some(0), ..fault }, line).cause
                        );
                    }
                }
            }
            let (count, last) = (piece.lines().count(), piece.lines().last().unwrap_or_default());
            let last = describe(&Event::parse(last)?);
            Ok(format!("{count} events up to {last}, none of which fails alone: {}", fault.cause))
        };
        Error::msg(search().unwrap_or_else(|_| fault.cause.clone()))
    }

    /// Like [`Self::feed_indexed`], through the shards where they can take the piece. `is_among_shapes`
    /// says that [`Self::shapes`] may be outdated.
    fn feed_piece(
        &mut self,
        (lines, index): (&str, &[u32]),
        is_among_shapes: bool,
    ) -> Result<(), CallError> {
        let Some(shards) = self.shards.as_mut().filter(|_| !is_among_shapes) else {
            self.shards.iter_mut().for_each(Shards::stop);
            return self.feed_indexed(lines, index);
        };
        if shards.try_process((lines, index), &mut self.instance, &self.shapes)? {
            return Ok(());
        }
        let (fed, time) = with_cpu_time(|| self.feed_indexed(lines, index));
        self.shards.iter_mut().for_each(|shards| shards.load.record(lines.len(), time));
        fed
    }

    fn feed(&mut self, lines: &str) -> Result<(), CallError> {
        self.feed_indexed(lines, &[])
    }

    /// Gives the plugin its own tables' events in one call, with a bookmark for each run of others.
    /// The error has a line only if its cause names the event.
    fn feed_indexed(&mut self, lines: &str, index: &[u32]) -> Result<(), CallError> {
        let Self { spec, instance, takes, transactions, .. } = self;
        let mut is_taken = |line: Line| {
            let Head { schema, table, .. } = line.head()?;
            anyhow::Ok(*takes.get_or_insert(&schema, &table, || spec.tables.takes(&schema, &table)))
        };
        let (text, words) = (String::with_capacity(lines.len()), Vec::with_capacity(index.len()));
        let (mut taken, mut others, mut count) =
            (IndexedText { text, index: words }, IndexedText::default(), 0);
        for line in index::lines(lines, index) {
            let is_taken = spec.tables.takes_all() || is_taken(line)?;
            if transactions.as_mut().is_some_and(|[now, _]| now.ends_before(line, is_taken)) {
                taken.push(END_OF_TRANSACTION.into());
            }
            if !is_taken {
                others.push(line);
                continue;
            }
            if !others.text.is_empty() {
                instance.sandbox_mut().output.bypassed.push_back(std::mem::take(&mut others));
                taken.push("".into());
            }
            taken.push(line);
            count += 1;
        }
        if !taken.text.is_empty() {
            instance
                .process(taken, count)
                .map_err(|(fault, lines)| with_event_context(fault, &lines))?;
        }
        Ok(self.output().push_bypassed(&others)?)
    }

    fn output(&mut self) -> &mut PluginOutput {
        &mut self.instance.sandbox_mut().output
    }
}

fn with_event_context(fault: CallError, lines: &str) -> CallError {
    let line = fault.line.and_then(|line| lines.lines().nth(line as usize));
    match line.and_then(|line| Event::parse(line).ok()) {
        // The SDK names the transaction's last event.
        None if line == Some(END_OF_TRANSACTION) => fault,
        Some(event) => {
            CallError { cause: format!("{}: {}", describe(&event), fault.cause), ..fault }
        }
        None => CallError { line: None, ..fault },
    }
}

fn describe(event: &Event) -> String {
    match event.op {
        Op::Truncate => format!("the truncate of {}", event.describe()),
        _ => event.describe(),
    }
}
