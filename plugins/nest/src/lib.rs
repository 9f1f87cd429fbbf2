//! Keeps one table's rows, the lines, as an array in those of another, the parents.
//!
//! The state holds, by the first byte of its keys:
//!
//! | Key                 | Value                                    |
//! |---------------------|------------------------------------------|
//! | `P` parent's key    | the parent                               |
//! | `I` join key, `P` … | nothing: finds the parents of a key      |
//! | `L` line's key      | the line                                 |
//! | `J` join key, `L` … | nothing: finds the lines of a key        |
//! | `H` side            | that side's column history               |
//! | `A`                 | the layout of the arrays that went out   |

mod array;
mod changes;

use std::collections::BTreeMap;

use plugin_sdk::names::TablePattern;
use plugin_sdk::{
    Column, Event, Op, Output, Result, Setup, Shape, State, Traits, Transform, Type, ensure,
};
use serde::Deserialize;
use stored_rows::{JoinColumns, Side, check_is_free, declare, move_into, one_table};

use crate::array::Layout;
use crate::changes::Changes;

const PARENTS: u8 = b'P';
const PARENTS_BY_JOIN: u8 = b'I';
const LINES: u8 = b'L';
const LINES_BY_JOIN: u8 = b'J';

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    table: String,
    with: String,
    on: BTreeMap<String, String>,
    r#as: String,
    columns: Option<Vec<String>>,
    #[serde(default)]
    order_by: Vec<String>,
    into: Option<String>,
}

struct Nest {
    config: Config,
    table: TablePattern,
    with: TablePattern,
    /// Pairs of a parent's and a line's column.
    on: Vec<(String, String)>,
    traits: Traits,
    /// The lines' table as it was known at start, for a parent's shape that comes before its own.
    expected_lines: Option<Shape>,
    parents: Option<Side>,
    lines: Option<Side>,
    parent_on: JoinColumns,
    line_on: JoinColumns,
    layout: Layout,
    output: Option<Shape>,
}

impl Transform for Nest {
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self> {
        ensure!(!config.on.is_empty(), "`on` is empty; write {{ ID = \"ORDER_ID\" }}");
        ensure!(config.columns.as_ref().is_none_or(|own| !own.is_empty()), "`columns` is empty");
        let (table, parents) = one_table(setup, "table", &config.table)?;
        let (with, lines) = one_table(setup, "with", &config.with)?;
        config.into.iter().try_for_each(|into| check_is_free(setup, into))?;
        let in_itself = parents.is_some() && parents == lines;
        ensure!(!in_itself || config.into.is_some(), "a table nested in itself needs `into`");

        // In the order of the state's keys, which must not depend on how the names are typed.
        let mut on: Vec<_> = config.on.clone().into_iter().collect();
        on.sort_by_key(|(parent, _)| parent.to_lowercase());
        let fingerprint = serde_json::json!(["nest", 1, config.table, config.with, on]).to_string();
        let needed = parents.into_iter().chain(lines).map(|shape| shape.name.clone());
        let traits = needed.fold(Traits::stateful(fingerprint.to_lowercase()), Traits::needs_full);
        let expected_lines = lines.cloned();
        let (parents, lines, parent_on, line_on, layout, output) = Default::default();
        Ok(Self {
            config,
            table,
            with,
            on,
            traits,
            expected_lines,
            parents,
            lines,
            parent_on,
            line_on,
            layout,
            output,
        })
    }

    fn traits(&self) -> Traits {
        self.traits.clone()
    }

    fn event(&mut self, event: Event, out: &mut Output, state: &mut State) -> Result<()> {
        let is_parent = self.table.matches(&event.schema, &event.table);
        let is_line = self.with.matches(&event.schema, &event.table);
        if !is_parent || self.config.into.is_some() {
            out.emit(&event);
        }
        if event.op == Op::Shape && (is_parent || is_line) {
            if is_parent {
                Side::reopen(&mut self.parents, PARENTS, &event, state)?;
            }
            if is_line {
                Side::reopen(&mut self.lines, LINES, &event, state)?;
            }
            let earlier = self.output.take();
            self.plan()?;
            for (side, on) in
                [(&mut self.parents, &self.parent_on), (&mut self.lines, &self.line_on)]
            {
                side.iter_mut().try_for_each(|side| side.check_made_alike(on, state))?;
            }
            if let Some(shape) = &self.output
                && (is_parent || self.output != earlier)
            {
                out.emit(&Event::of_shape(shape)?);
            }
            return Changes { nest: self, cause: &event, out, state }.follow_layout();
        }
        let mut changes = Changes { nest: self, cause: &event, out, state };
        if is_line {
            changes.line()?;
        }
        if is_parent {
            changes.parent()?;
        }
        Ok(())
    }
}

impl Nest {
    /// Resolves the config against the two tables' present shapes.
    fn plan(&mut self) -> Result<()> {
        let parents = self.parents.as_ref().map(|side| &side.shape);
        let lines = self.lines.as_ref().map(|side| &side.shape).or(self.expected_lines.as_ref());
        self.parent_on = JoinColumns::of(parents, self.on.iter().map(|(parent, _)| parent))?;
        self.line_on = JoinColumns::of(lines, self.on.iter().map(|(_, line)| line))?;
        self.parent_on.check_comparable(&self.line_on)?;
        if let Some(lines) = lines {
            self.layout =
                Layout::new(lines, self.lines.as_ref().map_or(0, Side::version), &self.config)?;
        }
        let Some(mut output) = parents.cloned() else { return Ok(()) };
        let mut array = Column::new(&self.config.r#as, Type::Json);
        array.members = self.layout.columns.iter().map(|own| own.copy_as(&own.name)).collect();
        move_into(&mut output, self.config.into.as_deref());
        declare(&mut output, array)?;
        self.output = Some(output);
        Ok(())
    }
}

plugin_sdk::export!(Nest);
plugin_sdk::quick_allocator!();

#[cfg(test)]
mod tests;
