//! Gives a plugin its events, and after a fault finds the one that caused it.

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Error, Result, anyhow};
use cdc_core::config::TableSelector;
use cdc_core::event::{Spool, TableShapes};
use plugin_sdk::note::NOTE_FILE;
use plugin_sdk::{Event, Head, Op, Shape, TableMap, compact};

use crate::instance::{Fault, Instance};
use crate::limits::Limits;
use crate::log::Log;
use crate::output::{Known, Output};
use crate::sandbox::{Sandbox, Setup, Traits, TransformPre};

/// All that it takes to start an instance.
pub struct Blueprint {
    pub plugin: TransformPre<Sandbox>,
    pub setup: Setup,
    pub limits: Limits,
    pub tables: TableSelector,
    pub folder: Arc<Path>,
}

pub struct Runner {
    pub blueprint: Arc<Blueprint>,
    pub instance: Instance,
    /// What a new instance must be told before it can take this one's place.
    shapes: TableShapes,
    /// Whether the plugin takes each table.
    takes: TableMap<bool>,
}

/// Takes a failing row event and the cause.
pub type SetAside<'a> = dyn FnMut(&str, &str) -> Result<()> + 'a;

impl Blueprint {
    /// `note` takes the place of the setup's.
    fn start(
        &self,
        log: Option<Log>,
        inferred: &[Shape],
        note: Option<&str>,
    ) -> Result<(Instance, Traits)> {
        let output = Output::new(Spool::new(self.folder.clone()), inferred, self.limits.memory);
        let mut setup = Cow::Borrowed(&self.setup);
        if let Some(note) = note {
            let files = &mut setup.to_mut().files;
            files.retain(|(name, _)| name != NOTE_FILE);
            files.push((NOTE_FILE.into(), note.into()));
        }
        Instance::start(&self.plugin, Sandbox::new(self.limits, log, output), &setup)
    }
}

impl Runner {
    pub fn start(
        blueprint: Arc<Blueprint>,
        log: Option<Log>,
        inferred: &[Shape],
    ) -> Result<(Self, Traits)> {
        let (instance, traits) = blueprint.start(log, inferred, None)?;
        Ok((
            Self {
                blueprint,
                instance,
                shapes: TableShapes::default(),
                takes: TableMap::default(),
            },
            traits,
        ))
    }

    /// After an error the runner must not be used again.
    pub fn run(&mut self, input: &Spool) -> Result<Spool> {
        self.run_after(&input.another(), input)
    }

    /// The same for a part of a batch, whose `earlier` parts it has had.
    pub fn run_after(&mut self, earlier: &Spool, input: &Spool) -> Result<Spool> {
        for (index, piece) in input.pieces().enumerate() {
            match self.feed(&piece?) {
                Ok(()) => {}
                Err(fault) if fault.line.is_some() || fault.is_hosts => {
                    return Err(anyhow!(fault.cause));
                }
                Err(fault) => return Err(self.locate(earlier, input, index, &fault)),
            }
        }
        input.shapes().iter().for_each(|shape| self.shapes.note(shape));
        Ok(self.output().take())
    }

    /// As [`Self::run`], but a failing row event is set aside. Only for a plugin with no state.
    pub fn sift(&mut self, input: &Spool, set_aside: &mut SetAside) -> Result<Spool> {
        let mut output = Spool::new(self.blueprint.folder.clone());
        let has_shapes = !input.shapes().is_empty();
        for piece in input.pieces() {
            let piece = piece?;
            if self.attempt(&piece, has_shapes, &mut output)?.is_none() {
                continue;
            }
            let mut is_worn = false;
            for line in piece.split_inclusive('\n') {
                let mut cause = self.attempt(line, has_shapes, &mut output)?;
                // The fault may be of the instance, which earlier events have worn out.
                if cause.is_some() && is_worn {
                    cause = self.attempt(line, has_shapes, &mut output)?;
                }
                is_worn = cause.is_none();
                let Some(cause) = cause else { continue };
                if matches!(Head::parse(line.trim_end())?.op, Op::Shape | Op::Truncate) {
                    return Err(anyhow!("{cause} (a shape or a truncate is never set aside)"));
                }
                set_aside(line.trim_end(), &cause)?;
            }
        }
        Ok(output)
    }

    /// Adds the lines' output to `output`; or, if they fail, says why and goes back to before them.
    fn attempt(
        &mut self,
        lines: &str,
        has_shapes: bool,
        output: &mut Spool,
    ) -> Result<Option<String>> {
        let known = self.output().known.clone();
        let Err(mut fault) = self.feed(lines) else {
            output.append(&self.output().take())?;
            for line in lines.split_terminator('\n').filter(|_| has_shapes) {
                if Head::parse(line)?.op == Op::Shape {
                    self.shapes.note(&Event::parse(line)?.shape()?);
                }
            }
            return Ok(None);
        };
        anyhow::ensure!(!fault.is_hosts, fault.cause);
        if fault.line.is_none() {
            fault = name_event(Fault { line: Some(0), ..fault }, lines);
        }
        self.replace_instance(known)?;
        Ok(Some(fault.cause))
    }

    /// Goes on with a new instance, whose output follows what is `known`.
    pub fn replace_instance(&mut self, known: Arc<Known>) -> Result<()> {
        let log = self.instance.sandbox_mut().log.take();
        self.restart(known.note.as_deref())?;
        (self.instance.sandbox_mut().log, self.output().known) = (log, known);
        Ok(())
    }

    /// Puts a new instance in this one's place, with the state as it was before the batch.
    fn restart(&mut self, note: Option<&str>) -> Result<()> {
        // First, so that no fault can lose the state of the earlier batches.
        let mut instance = self.blueprint.start(None, &[], note)?.0;
        let mut state = self.instance.sandbox_mut().state.take();
        state.iter_mut().for_each(|state| state.undo_batch());
        (instance.sandbox_mut().state, instance.usage) = (state, self.instance.usage);
        self.instance = instance;
        for piece in Spool::of_shapes(self.shapes.iter(), &self.blueprint.folder)?.pieces() {
            self.feed(&piece?).map_err(|fault| anyhow!(fault.cause))?;
        }
        drop(self.output().take());
        Ok(())
    }

    /// A trap does not say which event was at hand, so the batch runs again, and the piece that
    /// `failed` a line at a time.
    fn locate(&mut self, earlier: &Spool, input: &Spool, failed: usize, fault: &Fault) -> Error {
        let mut search = || -> Result<String> {
            let known = self.output().known.clone();
            self.restart(known.note.as_deref())?;
            let mut pieces = input.pieces();
            for piece in earlier.pieces().chain(pieces.by_ref().take(failed)) {
                self.feed(&piece?).map_err(|fault| anyhow!(fault.cause))?;
                drop(self.output().take());
            }
            let piece = pieces.next().transpose()?.unwrap_or_default();
            for line in piece.split_inclusive('\n') {
                match self.feed(line) {
                    Ok(()) => drop(self.output().take()),
                    Err(own) if own.line.is_some() => return Ok(own.cause),
                    Err(own) => return Ok(name_event(Fault { line: Some(0), ..own }, line).cause),
                }
            }
            let (count, last) = (piece.lines().count(), piece.lines().last().unwrap_or_default());
            let last = describe(&Event::parse(last)?);
            Ok(format!("{count} events up to {last}, none of which fails alone: {}", fault.cause))
        };
        Error::msg(search().unwrap_or_else(|_| fault.cause.clone()))
    }

    /// Gives the plugin its own tables' events in one call, with a bookmark for each run of others.
    /// A fault has a line only if its cause names the event.
    fn feed(&mut self, lines: &str) -> Result<(), Fault> {
        let Self { blueprint, instance, takes, .. } = self;
        let mut is_taken = |line: &str| {
            let Head { schema, table, .. } = Head::parse(line)?;
            anyhow::Ok(
                *takes.get_or_insert(&schema, &table, || blueprint.tables.takes(&schema, &table)),
            )
        };
        if blueprint.tables.takes_all()
            || compact::lines(lines).all(|own| matches!(is_taken(own), Ok(true)))
        {
            return instance.process(lines).map_err(|fault| name_event(fault, lines));
        }
        let (mut taken, mut others) = (String::with_capacity(lines.len()), String::new());
        for line in compact::lines(lines) {
            if !is_taken(line)? {
                others.extend([line, "\n"]);
                continue;
            }
            if !others.is_empty() {
                instance.sandbox_mut().output.bypassed.push_back(std::mem::take(&mut others));
                taken.push('\n');
            }
            taken.extend([line, "\n"]);
        }
        if !taken.is_empty() {
            instance.process(&taken).map_err(|fault| name_event(fault, &taken))?;
        }
        Ok(self.output().pass_by(&others)?)
    }

    fn output(&mut self) -> &mut Output {
        &mut self.instance.sandbox_mut().output
    }
}

fn name_event(fault: Fault, lines: &str) -> Fault {
    let line = fault.line.and_then(|line| lines.lines().nth(line as usize));
    match line.and_then(|line| Event::parse(line).ok()) {
        Some(event) => Fault { cause: format!("{}: {}", describe(&event), fault.cause), ..fault },
        None => Fault { line: None, ..fault },
    }
}

fn describe(event: &Event) -> String {
    match event.op {
        Op::Truncate => format!("the truncate of {}", event.describe()),
        _ => event.describe(),
    }
}
