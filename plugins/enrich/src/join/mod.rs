//! A join that stays right when either side changes.
//!
//! The state holds, by the first byte of its keys:
//!
//! | Key                     | Value                                 |
//! |-------------------------|---------------------------------------|
//! | `L` left key            | the left row                          |
//! | `I` join key, `L` …     | nothing: finds the left rows of a key |
//! | `R` right key           | the right row's needed columns        |
//! | `J` join key            | the same, as the left side seeks it   |
//! | `H` side                | that side's column history            |
//! | `C`                     | where the values sent were copied from |

mod changes;
mod partners;
mod plan;

use plugin_sdk::names::TablePattern;
use plugin_sdk::{Context, Event, Op, Output, Result, Setup, Shape, State, Traits, ensure};
use stored_rows::{Side, SideConfig, check_stays, one_table};

use self::changes::Changes;
use self::partners::Partners;
use self::plan::{Copied, Plan};
use crate::extras::Extras;
use crate::{Config, JoinKind};

const SENT: &[u8] = b"C";

pub struct Join {
    table: TablePattern,
    with: TablePattern,
    left_config: SideConfig,
    right_config: SideConfig,
    /// Pairs of a new column and the right column that it copies.
    columns: Vec<(String, String)>,
    kind: JoinKind,
    into: Option<String>,
    traits: Traits,
    /// The right table as it was known at start, for left rows that come before its shape.
    expected_right: Option<Shape>,
    left: Option<Side>,
    right: Option<Side>,
    plan: Plan,
    partners: Partners,
}

impl Join {
    pub fn new(config: &Config, with: &str, setup: &Setup) -> Result<Self> {
        let kind = config.join.unwrap_or(JoinKind::Left);
        let table =
            config.table.as_deref().context("a join needs `table`, whose rows get the columns")?;
        let ((left_pattern, left), (pattern, right)) =
            (one_table(setup, "table", table)?, one_table(setup, "with", with)?);
        let to_itself = left.is_some() && left == right;
        ensure!(!to_itself || config.into.is_some(), "a table joined to itself needs `into`");

        // In the order of the state's keys, which must not depend on how the names are typed.
        let mut on: Vec<_> = config.on.clone().into_iter().collect();
        on.sort_by_key(|(left, _)| left.to_lowercase());
        let mut copied: Vec<String> =
            config.columns.values().map(|name| name.to_lowercase()).collect();
        copied.sort();
        let fingerprint =
            serde_json::json!([1, table, with, on, copied]).to_string().to_lowercase();
        let tables = left.into_iter().chain(right).map(|shape| shape.name.clone());
        let ((left_on, right_on), upstream_changed) =
            (on.into_iter().unzip(), setup.upstream_changed());
        let columns = config.columns.values().cloned().collect();
        let traits =
            Traits::stateful(fingerprint).partitioned_by_key(&left_pattern).broadcast(&pattern);
        Ok(Self {
            table: left_pattern,
            with: pattern,
            left_config: SideConfig {
                tag: b'L',
                on: left_on,
                columns: Vec::new(),
                is_partial: false,
                upstream_changed,
            },
            right_config: SideConfig {
                tag: b'R',
                on: right_on,
                columns,
                is_partial: true,
                upstream_changed,
            },
            columns: config.columns.clone().into_iter().collect(),
            kind,
            into: config.into.clone(),
            traits: tables.fold(traits, Traits::needs_full),
            expected_right: right.cloned(),
            left: None,
            right: None,
            plan: Plan::default(),
            partners: Partners::default(),
        })
    }

    pub fn traits(&self) -> Traits {
        self.traits.clone()
    }

    pub fn reads(&self, event: &Event) -> bool {
        self.with.matches(&event.schema, &event.table)
    }

    pub fn check_tables_stay(&self, shape: &Event) -> Result<()> {
        [&self.table, &self.with].into_iter().try_for_each(|pattern| check_stays(pattern, shape))
    }

    pub fn check_fits(&self) -> Result<()> {
        self.left.iter().chain(&self.right).try_for_each(Side::check_fits)
    }

    pub fn left_event(
        &mut self,
        event: Event,
        extras: &Extras,
        out: &mut Output,
        state: &mut State,
    ) -> Result<()> {
        match event.op {
            Op::Shape => {
                Side::reopen(&mut self.left, &self.left_config, &event, state)?;
                let is_new = self.left.as_ref().is_some_and(|side| side.is_new);
                self.plan = Plan::new(self, extras, is_new, state)?;
                self.emit_shape(out)?;
            }
            Op::Truncate => {
                Changes { join: self, cause: &event, extras, out, state }.truncate_left()?;
                self.left.iter_mut().try_for_each(|side| side.note_truncate(&event))?;
            }
            _ => {
                self.check_fits()?;
                return Changes { join: self, cause: &event, extras, out, state }.left();
            }
        }
        self.follow_copied(&event, extras, out, state)
    }

    pub fn right_event(
        &mut self,
        event: &Event,
        extras: &Extras,
        out: &mut Output,
        state: &mut State,
    ) -> Result<()> {
        match event.op {
            Op::Shape => {
                Side::reopen(&mut self.right, &self.right_config, event, state)?;
                let is_new = self.right.as_ref().is_some_and(|side| side.is_new);
                let plan = Plan::new(self, extras, is_new, state)?;
                if std::mem::replace(&mut self.plan, plan).output != self.plan.output {
                    self.emit_shape(out)?;
                }
            }
            Op::Truncate => {
                let sent = sent(state)?;
                let sent = sent.as_ref().unwrap_or(&self.plan.copied);
                Changes { join: self, cause: event, extras, out, state }.truncate_right(sent)?;
                self.right.iter_mut().try_for_each(|side| side.note_truncate(event))?;
            }
            _ => {
                self.check_fits()?;
                return Changes { join: self, cause: event, extras, out, state }.right();
            }
        }
        self.partners.forget_all();
        self.follow_copied(event, extras, out, state)
    }

    /// After DDL on the right table, rewrites every joined row that now has other values.
    fn follow_copied(
        &mut self,
        cause: &Event,
        extras: &Extras,
        out: &mut Output,
        state: &mut State,
    ) -> Result<()> {
        let (Some(left), Some(right), copied) = (&self.left, &mut self.right, &self.plan.copied)
        else {
            return Ok(());
        };
        let sent = sent(state)?.filter(|sent| copied.differs_from(sent, right));
        if sent.is_some() {
            // Only the columns that the join needs are stored.
            let reason =
                format!("one of `columns` now stands for another column of {}", right.shape.name);
            right.reject_if(state, reason, |row| copied.values(Some(row)).is_err())?;
        }
        if !left.fits() || !right.fits() {
            return Ok(());
        }
        state.put(SENT, serde_json::to_vec(copied)?);
        let Some(sent) = sent else { return Ok(()) };
        Changes { join: self, cause, extras, out, state }.rejoin_all(&sent, Some(&self.plan.copied))
    }

    fn emit_shape(&mut self, out: &mut Output) -> Result<()> {
        let shape = self.plan.output.as_mut().context("the join has no left table")?;
        out.emit(&Event::of_shape(shape)?);
        self.left
            .iter_mut()
            .map(|side| &mut side.shape)
            .chain([shape])
            .for_each(Shape::clear_ddl_marks);
        Ok(())
    }
}

fn sent(state: &mut State) -> Result<Option<Copied>> {
    Ok(state.get(SENT).map(|json| serde_json::from_slice(&json)).transpose()?)
}
