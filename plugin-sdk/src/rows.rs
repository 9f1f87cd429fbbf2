//! Defines the trait for plugins that map rows, and derives each output event from the mapped images.

use std::cell::Cell;

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;

use crate::event::key_json;
use crate::shape::NoSuchColumn;
use crate::{
    Event, Level, Op, Output, Row, Setup, Shape, State, TableMap, Traits, Transform, Value, log,
};

/// A plugin that maps each row to a row or to nothing.
///
/// It runs on both images of a change, and the event follows: a row that stops coming out is
/// deleted from the targets, and one that starts to is created. For that to be right, the result
/// must depend on the row and the config alone.
///
/// ```
/// # use plugin_sdk::testing::{Harness, table};
/// # use plugin_sdk::*;
/// #[derive(serde::Deserialize)]
/// struct AtLeast {
///     qty: i64,
/// }
///
/// impl RowTransform for AtLeast {
///     type Config = Self;
///
///     fn new(config: Self, setup: &Setup) -> Result<Self> {
///         setup.require_column("QTY").map(|()| config)
///     }
///
///     fn row<'a>(&mut self, row: Row<'a>, _: &RowContext) -> Result<Option<Row<'a>>> {
///         Ok((row.get::<i64>("QTY")? >= self.qty).then_some(row))
///     }
/// }
///
/// let stock = table("T", &[], &[("QTY", Type::Integer)]);
/// let mut plugin = Harness::new::<Rows<AtLeast>>(r#"{"qty":5}"#, &[stock])?;
/// assert_eq!(plugin.change(r#"u T {"QTY":5} {"QTY":4}"#)?, [r#"d T {"QTY":5}"#]);
/// assert_eq!(plugin.change(r#"u T {"QTY":4} {"QTY":6}"#)?, [r#"c T {"QTY":6}"#]);
/// # Ok::<(), plugin_sdk::Error>(())
/// ```
pub trait RowTransform: Sized + 'static {
    /// The transform's `config` table.
    type Config: DeserializeOwned;

    /// Checks the config. An error here stops the pipeline before any row moves.
    fn new(config: Self::Config, setup: &Setup) -> Result<Self>;

    /// Declares what [`row`](Self::row) does to a table's columns, and sets its name and key.
    /// Called before the table's first row and whenever its shape changes.
    ///
    /// A column that is added without being declared gets a wide type.
    fn shape(&mut self, _shape: &mut Shape) -> Result<()> {
        Ok(())
    }

    /// The row as the targets should hold it, or `None` if they should not.
    fn row<'a>(&mut self, row: Row<'a>, context: &RowContext) -> Result<Option<Row<'a>>>;

    /// Sees a truncate before it goes on, to refuse it or to give it a scope.
    fn truncate(&mut self, _event: &mut Event, _input: &Shape) -> Result<()> {
        Ok(())
    }
}

/// Where a row came from.
pub struct RowContext<'c> {
    event: &'c Event<'c>,
    input: &'c Shape,
    old: bool,
    presumed: &'c Cell<bool>,
}

impl RowContext<'_> {
    /// The row's table, as it came into this plugin.
    pub fn table(&self) -> &Shape {
        self.input
    }

    /// Whether this is the image before the change.
    pub fn is_old(&self) -> bool {
        self.old
    }

    /// Says that an old image is let through for want of the column that would decide. That does no
    /// harm under the table's present key; if a later plugin gives it another, the run stops.
    pub fn presume(&self) {
        self.presumed.set(true);
    }

    /// The event's [`source`](Event::source). A column made from it is
    /// [`volatile`](crate::Column::volatile).
    pub fn source(&self) -> Result<Row<'_>> {
        self.event.source()
    }
}

/// A [`RowTransform`] as a [`Transform`].
pub struct Rows<T> {
    transform: T,
    /// An error says why the table's rows cannot be taken yet.
    tables: TableMap<Result<TableMapping, String>>,
    tables_complete: bool,
}

struct TableMapping {
    input: Shape,
    output: Shape,
    /// The output's key as JSON, where the name or the key changes.
    moved: Option<Value<'static>>,
}

impl<T: RowTransform> Transform for Rows<T> {
    type Config = T::Config;

    fn new(config: T::Config, setup: &Setup) -> Result<Self> {
        let (transform, tables_complete) = (T::new(config, setup)?, setup.tables_complete);
        Ok(Self { transform, tables: TableMap::default(), tables_complete })
    }

    fn traits(&self) -> Traits {
        Traits::default().allows_shards()
    }

    fn event(&mut self, mut event: Event, out: &mut Output, _: &mut State) -> Result<()> {
        if event.op == Op::Shape {
            return self.shape(event, out);
        }
        let table = self.tables.get(&event.schema, &event.table);
        let table = table.context("the table's shape did not come before its rows")?;
        let table = table.as_ref().map_err(|why| anyhow!("{why}"))?;
        if event.op == Op::Truncate {
            table.rename_scope(&mut event)?;
            self.transform.truncate(&mut event, &table.input)?;
        } else if !table.map_images(&mut self.transform, &mut event)? {
            return Ok(());
        }
        let mut event: Event = event;
        if let Some(key) = &table.moved {
            event.move_as(&table.output, key);
        }
        out.emit(&event);
        Ok(())
    }
}

impl<T: RowTransform> Rows<T> {
    /// The transform within.
    pub fn get_mut(&mut self) -> &mut T {
        &mut self.transform
    }

    fn shape(&mut self, mut event: Event, out: &mut Output) -> Result<()> {
        let input = event.shape()?;
        let (name, mut output) = (input.name.clone(), input.clone());
        let table = match self.transform.shape(&mut output) {
            // An earlier plugin may add the column undeclared; a new shape then precedes the row.
            Err(error) if error.is::<NoSuchColumn>() && !self.tables_complete => {
                log(Level::Warn, &format!("{error:#} (unless an earlier plugin adds it)"));
                Err(format!("{error:#}"))
            }
            outcome => {
                outcome?;
                event.set_shape(&output)?;
                out.emit(&event);
                let moved = input.name != output.name || input.key != output.key;
                let moved = moved.then(|| key_json(&output.key));
                Ok(TableMapping { input, output, moved })
            }
        };
        self.tables.insert(&name, table);
        Ok(())
    }
}

impl TableMapping {
    /// Maps the event's images, and returns whether any is left.
    fn map_images(&self, transform: &mut impl RowTransform, event: &mut Event) -> Result<bool> {
        let (mut before, after) = (event.before.take(), event.after.take());
        let is_update = event.op == Op::Update;
        let absent_columns = after
            .as_ref()
            .filter(|_| is_update)
            .map_or_else(Vec::new, |row| self.absent_columns(row));
        // With no old image, all that is known is that the targets may hold a row with this key.
        let old_unknown = is_update && before.is_none();
        if old_unknown {
            before.clone_from(&after);
        }
        let presumed = &Cell::new(false);
        let mut map = |image, old| match image {
            Some(row) => {
                transform.row(row, &RowContext { event, input: &self.input, old, presumed })
            }
            None => Ok(None),
        };
        let (before, mut after) = (map(before, true)?, map(after, false)?);
        match (&before, &mut after) {
            (None, None) if old_unknown => bail!(
                "the update has no old image, so the row that it drops cannot be taken out of the \
                 targets; have the source log whole rows"
            ),
            (Some(before), Some(after)) if absent_columns.is_empty() => {
                self.null_missing_columns(before, after)
            }
            (None, Some(after)) if !absent_columns.is_empty() => {
                self.require_full_row(after, &absent_columns)?
            }
            _ => {}
        }
        let Some(op) = event.op_between(before.is_some(), after.is_some()) else {
            return Ok(false);
        };
        (event.op, event.before, event.after) = (op, before, after);
        if presumed.get() {
            event.set_presumed();
        }
        Ok(true)
    }

    fn absent_columns(&self, row: &Row) -> Vec<&str> {
        if self.input.first_absent(row).is_none() {
            return Vec::new();
        }
        let declared = self.input.columns.iter().filter(|column| !column.inferred);
        declared.map(|column| &*column.name).filter(|name| row.exact(name).is_none()).collect()
    }

    /// A column that the plugin adds to some rows only must not keep its old value in the targets.
    fn null_missing_columns(&self, before: &Row, after: &mut Row) {
        if after.has_names(before.iter().map(|(name, _)| name)) {
            return;
        }
        for (name, _) in before.iter() {
            if after.exact(name).is_none() {
                after.set_exact(name, Value::NULL);
            }
        }
    }

    fn require_full_row(&self, created: &Row, absent_columns: &[&str]) -> Result<()> {
        let mut lost =
            self.output.columns.iter().filter(|c| absent_columns.contains(&c.input_name()));
        match lost.find(|column| created.exact(&column.name).is_none()) {
            None => Ok(()),
            Some(column) => bail!(
                "the update makes the row appear in the targets, but does not carry column {}. \
                 Have the source log whole rows, or drop the column with rename before this \
                 transform",
                column.input_name()
            ),
        }
    }

    fn rename_scope(&self, event: &mut Event) -> Result<()> {
        let Some(scope) = event.scope()? else { return Ok(()) };
        let mut renamed = Row::new();
        for (name, value) in scope.iter() {
            let column = self.output.columns.iter().find(|column| column.input_name() == name);
            let column = column.with_context(|| {
                format!("only rows with {name}={value} were truncated; keep that column")
            })?;
            renamed.set_exact(&column.name, value.clone().into_owned());
        }
        event.set_scope(&renamed);
        Ok(())
    }
}
