//! Validates what a plugin emits, and merges it with the events that bypassed the plugin.
//!
//! Every later stage relies on the result: each event is well formed, and is described by the latest
//! shape of its table.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use cdc_core::event::{MAX_EVENT_BYTES, Spool, TableShapes, check_size, widen};
use plugin_sdk::edits::{Edit, EditReader, Layout, LineBuffer};
use plugin_sdk::index::{IndexedText, Line};
use plugin_sdk::marks::STATE_OUTDATED;
use plugin_sdk::note::note_in;
use plugin_sdk::{Column, Declarations, Event, Head, Hiding, Op, Row, Shape, TableMap, compact};

use crate::limits::raise_limit_hint;
use crate::row_template::{EndingCache, RowTemplate};

pub struct PluginOutput {
    events: Spool,
    /// The lines that each bookmark still to come stands for.
    pub bypassed: VecDeque<IndexedText>,
    /// For each bookmark since the last [`take`](Self::take), the bytes of the events before it.
    pub bookmark_offsets: Vec<usize>,
    /// Copied on write, so that keeping a copy for a rollback is cheap.
    pub metadata: Arc<OutputMetadata>,
    /// What the plugin has declared while it was configured.
    pub hiding: Hiding,
    pub declarations: Declarations,
    /// The plugin has said that its state must be built anew.
    pub is_state_outdated: bool,
    /// Shapes never go to disk, so they count against the plugin's memory.
    shape_limit: ByteSize,
    shape_bytes: usize,
    /// How many shapes it has taken.
    shape_count: u64,
    endings: EndingCache,
}

/// What the host has learnt from the plugin's output so far.
#[derive(Clone, Default)]
pub struct OutputMetadata {
    /// The tables that the plugin has given other keys.
    pub rekeyed: TableMap<()>,
    /// The latest note that the plugin has set in this run.
    pub note: Option<String>,
    tables: TableMap<OutputTable>,
    /// The tables whose events bypass the plugin.
    bypassing: TableMap<()>,
}

#[derive(Clone)]
struct OutputTable {
    shape: Shape,
    /// None for a shape from the checkpoint, which has not been emitted in this run.
    template: Option<Arc<RowTemplate>>,
}

/// An event of one piece whose layout later ones have.
struct Example<'e> {
    line: &'e str,
    /// Its table's template if it has matched that, and the count of shapes at that time.
    template: Option<(Arc<RowTemplate>, u64)>,
    /// Read from the line if there is no such template.
    layout: Option<Layout>,
}

impl OutputMetadata {
    /// Whether `other` has each of its tables, with the same declared columns.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let declared = |table: &OutputTable| {
            let mut shape = TableShapes::without_ddl_marks(&table.shape);
            shape.columns.retain(|column| !column.inferred);
            shape
        };
        self.tables.values().all(|table| {
            let name = &table.shape.name;
            other.tables.get(&name.schema, &name.table).map(declared) == Some(declared(table))
        })
    }
}

impl PluginOutput {
    pub fn new(events: Spool, inferred: &[Shape], shape_limit: ByteSize) -> Self {
        let (bypassed, metadata, hiding, declarations, endings) = Default::default();
        let mut output = Self {
            events,
            bypassed,
            bookmark_offsets: Vec::new(),
            metadata,
            hiding,
            declarations,
            is_state_outdated: false,
            shape_limit,
            shape_bytes: 0,
            shape_count: 0,
            endings,
        };
        output.restore_inferred(inferred);
        output
    }

    /// Restores the shapes that [`Self::inferred`] returned earlier.
    pub fn restore_inferred(&mut self, inferred: &[Shape]) {
        for shape in inferred {
            self.metadata_mut()
                .tables
                .insert(&shape.name, OutputTable { shape: shape.clone(), template: None });
        }
    }

    /// Removes and returns the events so far.
    pub fn take(&mut self) -> Spool {
        self.shape_bytes = 0;
        self.bookmark_offsets.clear();
        self.events.take()
    }

    pub fn metadata_mut(&mut self) -> &mut OutputMetadata {
        Arc::make_mut(&mut self.metadata)
    }

    /// The shapes that have undeclared columns.
    pub fn inferred(&self) -> Vec<Shape> {
        let shapes = self.metadata.tables.values().map(|table| &table.shape);
        shapes.filter(|shape| shape.columns.iter().any(|column| column.inferred)).cloned().collect()
    }

    /// `count` gets the size of the output as it is made, and may refuse more.
    pub fn push_emitted(
        &mut self,
        mut edits: EditReader,
        mut count: impl FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let (mut examples, mut buffer) = (Vec::<Example>::new(), LineBuffer::default());
        while let Some(edit) = edits.next_edit()? {
            match edit {
                Edit::Lines(lines) => {
                    count(lines.len())?;
                    compact::lines(lines).try_for_each(|line| self.push_line(line).map(drop))?;
                }
                Edit::Example(line) => {
                    count(line.len())?;
                    examples.push(Example {
                        line,
                        template: self.push_example(line)?,
                        layout: None,
                    });
                }
                Edit::Unchanged(line) => {
                    count(line.text.len())?;
                    self.push_valid(
                        line,
                        self.template_of(line).is_some_and(|template| template.matches(line)),
                    )?;
                }
                Edit::Change(change) => {
                    let example = examples
                        .get_mut(change.example)
                        .context("it emitted an edit with no example")?;
                    if let Some((template, _)) =
                        example.template.as_ref().filter(|(_, count)| *count == self.shape_count)
                    {
                        let line = edits.write(
                            &change,
                            (&template.layout, MAX_EVENT_BYTES),
                            &mut buffer,
                        )?;
                        count(line.text.len())?;
                        self.push_valid(line, template.matches_own(line))?;
                        continue;
                    }
                    let layout = example
                        .layout
                        .take()
                        .map_or_else(|| Layout::of_example(example.line), Ok)?;
                    let line = edits.write(
                        &change,
                        (example.layout.insert(layout), MAX_EVENT_BYTES),
                        &mut buffer,
                    )?;
                    count(line.text.len())?;
                    example.template = self.push_example(line.text)?;
                }
            }
        }
        Ok(())
    }

    /// Makes room for about so many bytes of output.
    pub fn reserve(&mut self, bytes: usize) {
        self.events.reserve(bytes);
    }

    /// For an event that is no shape, and has been validated under the same [`metadata`](Self::metadata).
    pub fn push_validated(&mut self, line: Line) -> Result<()> {
        self.events.push_indexed(line)
    }

    fn push_example(&mut self, line: &str) -> Result<Option<(Arc<RowTemplate>, u64)>> {
        let has_matched = self.push_line(line)?;
        let template = self.template_of(line.into()).filter(|_| has_matched);
        Ok(template.map(|template| (template.clone(), self.shape_count)))
    }

    /// For a well-formed change of a row.
    #[inline]
    fn push_valid(&mut self, line: Line, matches_template: bool) -> Result<()> {
        match matches_template && line.has_record() {
            true => self.events.push_indexed(line),
            false => self.push_line(line.text).map(drop),
        }
    }

    /// Takes any line. Returns whether it is an event that has matched its table's template.
    fn push_line(&mut self, line: &str) -> Result<bool> {
        if line.is_empty() {
            let lines = self.bypassed.pop_front().context("it emitted an empty line of its own")?;
            self.bookmark_offsets.push(self.events.bytes());
            return self.push_bypassed(&lines).map(|()| false);
        }
        check_size(line).context("what it emitted is too large")?;
        let ending = self.template_of(line.into()).and_then(|template| template.ending(line));
        if ending.is_some_and(|ending| self.endings.is_valid(ending)) {
            return self.events.push_line(line).map(|()| true);
        }
        if let Some(hiding) = Hiding::parse(line) {
            self.hiding = hiding.context("it emitted a malformed list of hidden columns")?;
        } else if let Some(declarations) = Declarations::parse(line) {
            self.declarations = declarations.context("it emitted a malformed declaration")?;
        } else if line == STATE_OUTDATED {
            self.is_state_outdated = true;
        } else if let Some(note) = note_in(line) {
            self.metadata_mut().note = Some(note.context("it emitted a malformed note")?);
        } else {
            self.push_event(Event::parse(line).context("it emitted a malformed event")?)?;
        }
        Ok(false)
    }

    #[inline]
    fn template_of(&self, line: Line) -> Option<&Arc<RowTemplate>> {
        let Head { schema, table, .. } = line.head().ok()?;
        self.metadata.tables.get(&schema, &table)?.template.as_ref()
    }

    pub fn push_bypassed(&mut self, lines: &IndexedText) -> Result<()> {
        for line in lines.lines() {
            if line.head()?.op == Op::Shape {
                let event = Event::parse(line.text)?;
                self.metadata_mut().bypassing.insert(&event.table_name(), ());
                self.check_name_is_free(&event)?;
                self.events.push_shape(&event)?;
            } else {
                self.events.push_indexed(line)?;
            }
        }
        Ok(())
    }

    fn push_event(&mut self, event: Event) -> Result<()> {
        let known = self.metadata.tables.get(&event.schema, &event.table);
        if event.op == Op::Shape {
            let mut shape = event.shape().context("it emitted a malformed shape")?;
            for column in known.iter().flat_map(|table| &table.shape.columns) {
                if column.inferred && shape.exact(&column.name).is_none() {
                    shape.columns.push(column.clone());
                }
            }
            if std::mem::take(&mut shape.rekeyed) {
                self.metadata_mut().rekeyed.insert(&shape.name, ());
            }
            return self.push_shape(shape, event);
        }
        let images = || [&event.before, &event.after].into_iter().flatten();
        let fits = |table: &&OutputTable| {
            table.template.is_some() && images().all(|row| describes(&table.shape, row))
        };
        let table = match known.filter(fits) {
            Some(table) => table,
            None => {
                let shape = infer(known.map(|table| &table.shape), &event)?;
                self.push_shape(shape.clone(), Event::of_shape(&shape)?)?;
                return self.push_event(event);
            }
        };
        let key = &table.shape.key;
        let same_key = event.key().iter().eq(key);
        ensure!(same_key, "it emitted {} with another key than its shape has", event.describe());
        if let Some(name) = key.iter().find(|name| images().any(|row| row.exact(name).is_none())) {
            anyhow::bail!("it emitted {} without its key column {name}", event.describe());
        }
        // Rewrite it, as later stages assume that an event which begins compact is so throughout.
        let mut line = String::new();
        event.write_line(&mut line);
        self.events.push_line(line.trim_end())
    }

    fn push_shape(&mut self, shape: Shape, mut event: Event) -> Result<()> {
        event.set_shape(&shape)?;
        self.shape_count += 1;
        self.shape_bytes += size_of::<Shape>() + shape.columns.len() * size_of::<Column>();
        self.metadata_mut().tables.insert(
            &event.table_name(),
            OutputTable { template: Some(Arc::new(RowTemplate::new(&shape))), shape },
        );
        self.check_name_is_free(&event)?;
        let earlier = self.events.bytes();
        self.events.push_shape(&event)?;
        self.shape_bytes += self.events.bytes() - earlier;
        ensure!(
            self.shape_bytes as u64 <= self.shape_limit.as_u64(),
            "it emitted more than {} of table shapes for one batch; {}",
            self.shape_limit,
            raise_limit_hint("memory")
        );
        Ok(())
    }

    fn check_name_is_free(&self, event: &Event) -> Result<()> {
        let emitted = self
            .metadata
            .tables
            .get(&event.schema, &event.table)
            .is_some_and(|table| table.template.is_some());
        ensure!(
            !emitted || self.metadata.bypassing.get(&event.schema, &event.table).is_none(),
            "it emits the table {}, and another table of that name passes it by; to merge them, \
             give both to one rename",
            event.table_name()
        );
        Ok(())
    }
}

fn describes(shape: &Shape, row: &Row) -> bool {
    row.iter().enumerate().all(|(index, (name, value))| {
        let aligned = shape.columns.get(index).filter(|column| column.name == name);
        aligned
            .or_else(|| shape.exact(name))
            .is_some_and(|column| !column.untyped || value.is_null())
    })
}

/// The table's shape, with a wide column for each that the event has and the plugin did not declare.
fn infer(known: Option<&Shape>, event: &Event) -> Result<Shape> {
    ensure!(
        known.is_some() || event.op != Op::Truncate,
        "it emitted a truncate of {} before the table's shape",
        event.table_name()
    );
    let key = || event.key().into_iter().map(Into::into).collect();
    let mut shape =
        known.cloned().unwrap_or_else(|| Shape::new(event.table_name(), key(), Vec::new()));
    event.before.iter().chain(&event.after).try_for_each(|row| shape.check_width(row.len()))?;
    widen(&mut shape, event, true);
    Ok(shape)
}
