//! Defines the trait for plugins that see whole events, and the output that they write to.

use anyhow::Result;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::edits::EditWriter;
use crate::host::Host;
use crate::names::TablePattern;
use crate::note::NOTE_LINE;
use crate::{Declarations, Event, Setup, State, TableName, Value};

/// A plugin that sees whole events.
///
/// What it may assume:
/// - Events come in commit order, one at a time, and a table's shape (its columns and key) comes
///   before its rows, on every start and whenever it changes.
/// - Around a snapshot a change may repeat: `r`, `c` and `u` are upserts, `d` may name an unknown
///   row, and a row in [`State`] is to be trusted over `before`.
///
/// What it owes:
/// - The same output for the same events and state, because a crash replays them. Fields of
///   `self` are lost in a crash, so they may hold config, shapes and caches, and no more.
/// - Every event that should go on is given to `out`, shapes and truncates too.
///
/// ```
/// # use plugin_sdk::testing::{Harness, table};
/// # use plugin_sdk::*;
/// /// Numbers each table's new rows.
/// struct Count;
///
/// impl Transform for Count {
///     type Config = NoConfig;
///
///     fn new(_: NoConfig, _: &Setup) -> Result<Self> {
///         Ok(Count)
///     }
///
///     fn traits(&self) -> Traits {
///         Traits::stateful("a count for each table")
///     }
///
///     fn event(&mut self, mut event: Event, out: &mut Output, state: &mut State) -> Result<()> {
///         let key = event.table_name().to_string();
///         if let (Op::Create, Some(row)) = (event.op, &mut event.after) {
///             let stored = state.get(key.as_bytes()).and_then(|bytes| bytes.try_into().ok());
///             let count = stored.map_or(0, u64::from_be_bytes) + 1;
///             state.put(key, count.to_be_bytes());
///             row.set("NUMBER", count);
///         }
///         out.emit(&event);
///         Ok(())
///     }
/// }
///
/// let mut plugin = Harness::new::<Count>("{}", &[table("T", &["ID"], &[("ID", Type::Integer)])])?;
/// plugin.change(r#"c T {"ID":7}"#)?;
/// plugin.restart()?;
/// assert_eq!(plugin.change(r#"c T {"ID":8}"#)?, [r#"c T {"ID":8,"NUMBER":2}"#]);
/// # Ok::<(), plugin_sdk::Error>(())
/// ```
pub trait Transform: Sized + 'static {
    /// The transform's `config` table.
    type Config: DeserializeOwned;

    /// Checks the config. An error here stops the pipeline before any row moves.
    fn new(config: Self::Config, setup: &Setup) -> Result<Self>;

    /// What the host must know of the plugin's state. By default it has none.
    fn traits(&self) -> Traits {
        Traits::default()
    }

    /// Handles one event. An error stops the pipeline, or makes the event a dead letter; what was
    /// emitted or stored for it does not count.
    fn event(&mut self, event: Event, out: &mut Output, state: &mut State) -> Result<()>;

    /// Follows each source transaction of which the plugin has had an event, if its traits
    /// [ask for that](Traits::follows_transactions). `last` is the latest such event, to
    /// [derive](Event::derive) the output from. The snapshot rows of one batch count as one transaction.
    ///
    /// ```
    /// # use plugin_sdk::testing::{Harness, table};
    /// # use plugin_sdk::*;
    /// /// Logs how many rows each transaction has changed.
    /// struct Sizes(Shape);
    ///
    /// impl Transform for Sizes {
    ///     type Config = NoConfig;
    ///
    ///     fn new(_: NoConfig, _: &Setup) -> Result<Self> {
    ///         Ok(Sizes(table("SIZES", &[], &[("ROWS", Type::Integer)])))
    ///     }
    ///
    ///     fn traits(&self) -> Traits {
    ///         Traits::stateful("1").follows_transactions()
    ///     }
    ///
    ///     fn event(&mut self, event: Event, out: &mut Output, state: &mut State) -> Result<()> {
    ///         if event.op == Op::Shape {
    ///             out.emit(&Event::of_shape(&self.0)?);
    ///             return Ok(());
    ///         }
    ///         let count = state.get_pending(b"rows").and_then(|bytes| bytes.try_into().ok());
    ///         state.put_pending("rows", (count.map_or(0, u64::from_be_bytes) + 1).to_be_bytes());
    ///         Ok(())
    ///     }
    ///
    ///     fn end_of_transaction(&mut self, last: &Event, out: &mut Output, state: &mut State) -> Result<()> {
    ///         if let Some(count) = state.get_pending(b"rows").and_then(|bytes| bytes.try_into().ok()) {
    ///             let mut row = Row::new();
    ///             row.set("ROWS", u64::from_be_bytes(count));
    ///             last.derive(&self.0, None, Some(row)).iter().for_each(|event| out.emit(event));
    ///         }
    ///         Ok(())
    ///     }
    /// }
    ///
    /// let mut plugin = Harness::new::<Sizes>("{}", &[table("T", &["ID"], &[("ID", Type::Integer)])])?;
    /// plugin.begin(&[r#"c T {"ID":1}"#, r#"c T {"ID":2}"#])?;
    /// plugin.restart()?;
    /// assert_eq!(plugin.transaction(&[r#"d T {"ID":1}"#])?, [r#"c SIZES {"ROWS":3}"#]);
    /// # Ok::<(), plugin_sdk::Error>(())
    /// ```
    fn end_of_transaction(
        &mut self,
        _last: &Event,
        _out: &mut Output,
        _state: &mut State,
    ) -> Result<()> {
        Ok(())
    }

    /// The host hands over many events in one call. This follows the last of them, which may lie
    /// within a transaction. An error undoes all of those events.
    fn end_of_call(&mut self, _out: &mut Output, _state: &mut State) -> Result<()> {
        Ok(())
    }
}

/// The config of a plugin that takes none.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NoConfig {}

/// The error for a shape that the plugin's state cannot follow. The text says why. Where it can, the
/// host then builds the state anew with a backfill. Otherwise the run stops, and asks for a resync.
#[derive(Debug)]
pub struct StateOutdated(pub String);

impl std::fmt::Display for StateOutdated {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}; {}", self.0, crate::RESYNC)
    }
}

impl std::error::Error for StateOutdated {}

/// What a plugin says of its state.
#[derive(Clone, Debug, Default)]
pub struct Traits {
    pub(crate) fingerprint: Option<String>,
    pub(crate) needs_full: Vec<TableName>,
    pub(crate) declarations: Declarations,
}

impl Traits {
    /// The plugin keeps state. `fingerprint` names all that the stored state depends on (the
    /// layout's version, parts of the config), so that the host can refuse state that is wrong.
    pub fn stateful(fingerprint: impl Into<String>) -> Self {
        Self { fingerprint: Some(fingerprint.into()), ..Self::default() }
    }

    /// The state is right only if it has seen every row of this table.
    #[must_use]
    pub fn needs_full(mut self, table: TableName) -> Self {
        self.needs_full.push(table);
        self
    }

    /// The plugin stores rows of these tables, and its output for one row depends on no other row,
    /// except those of [`broadcast`](Self::broadcast) tables. So several workers can share the
    /// tables, each with the keys of its own partitions.
    ///
    /// A stateful plugin that declares neither this nor `broadcast` is refused on workers. One that
    /// declares either must name every table whose rows it stores.
    #[must_use]
    pub fn partitioned_by_key(mut self, tables: &TablePattern) -> Self {
        self.declarations.by_key.push(tables.text.clone());
        self
    }

    /// The plugin stores rows of these tables, and every worker needs all of them, as with the
    /// table that a join looks up. See [`partitioned_by_key`](Self::partitioned_by_key).
    #[must_use]
    pub fn broadcast(mut self, tables: &TablePattern) -> Self {
        self.declarations.broadcast.push(tables.text.clone());
        self
    }

    /// Several instances of the plugin may share its rows, so that it can use more cores. Every
    /// [`RowTransform`](crate::RowTransform) allows that.
    ///
    /// Each instance begins as after a restart, with the latest shapes, the note and the state, and then
    /// sees only some of the rows. So [`Transform::event`] must emit all that its event gives, and no cache
    /// in `self` may go stale through a row's change, unless that row is of a [`broadcast`](Self::broadcast)
    /// table of a stateful plugin.
    ///
    /// The instances use one state, each for the rows of some keys. Where rows with different keys write the
    /// same entry, or a row needs a scan, the host gives them all to one instance. It has no effect with
    /// [`follows_transactions`](Self::follows_transactions).
    #[must_use]
    pub fn allows_shards(mut self) -> Self {
        self.declarations.shards = true;
        self
    }

    /// The plugin reads these tables, and no others. Unless the transform has `tables`, the others
    /// then pass it by, so they cost less, and a backfill of the plugin's state leaves them alone.
    #[must_use]
    pub fn reads(mut self, tables: &TablePattern) -> Self {
        self.declarations.reads.push(tables.text.clone());
        self
    }

    /// [`Transform::end_of_transaction`] is called, and [`State::put_pending`] can be used. The plugin
    /// must be stateful, and leave the state's keys that begin with the byte 255 to the SDK.
    #[must_use]
    pub fn follows_transactions(mut self) -> Self {
        self.declarations.transactions = true;
        self
    }

    /// Follows the transform's name, so that several with this plugin need no `name` each. The state is
    /// stored under both.
    #[must_use]
    pub fn labelled(mut self, label: impl Into<String>) -> Self {
        self.declarations.label = label.into();
        self
    }

    /// What `cdc-run explain` shows for the transform: its steps, and what each stores.
    #[must_use]
    pub fn explained(mut self, text: impl Into<String>) -> Self {
        self.declarations.explanation = text.into();
        self
    }

    /// The fingerprint of a stateful plugin.
    pub fn fingerprint(&self) -> Option<&str> {
        self.fingerprint.as_deref()
    }
}

/// Where a plugin's events go. One input may give any number of them.
pub struct Output<'h> {
    pub(crate) host: &'h dyn Host,
    pub(crate) writer: &'h mut EditWriter,
}

impl Output<'_> {
    /// Sends `event` on.
    pub fn emit(&mut self, event: &Event) {
        self.writer.push(event);
        if self.writer.is_full() {
            self.writer.flush(self.host);
        }
    }

    /// Replaces the plugin's [note](Setup::note), which is checkpointed with the events. It is for
    /// what a plugin with no state must remember of DDL, so set it only while handling a shape event.
    pub fn set_note(&mut self, note: &str) {
        self.writer.text.extend([NOTE_LINE, Value::from(note).json(), "}\n"]);
    }
}
