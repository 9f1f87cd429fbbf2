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

mod changes;
mod partners;
mod plan;

use plugin_sdk::names::TablePattern;
use plugin_sdk::{Context, Event, Op, Output, Result, Setup, Shape, State, Traits, ensure};
use stored_rows::{Side, one_table};

use self::changes::Changes;
use self::partners::Partners;
use self::plan::Plan;
use crate::extras::Extras;
use crate::{Config, JoinKind};

pub struct Join {
    with: TablePattern,
    /// Pairs of a left and a right column.
    on: Vec<(String, String)>,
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
        let ((_, left), (pattern, right)) =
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
        Ok(Self {
            with: pattern,
            on,
            columns: config.columns.clone().into_iter().collect(),
            kind,
            into: config.into.clone(),
            traits: tables.fold(Traits::stateful(fingerprint), Traits::needs_full),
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

    pub fn left_event(
        &mut self,
        event: Event,
        extras: &Extras,
        out: &mut Output,
        state: &mut State,
    ) -> Result<()> {
        if event.op == Op::Shape {
            Side::reopen(&mut self.left, b'L', &event, state)?;
            self.plan = Plan::new(self, extras)?;
            self.left
                .iter_mut()
                .try_for_each(|side| side.check_made_alike(&self.plan.left_on, state))?;
            return self.emit_shape(out);
        }
        Changes { join: self, cause: &event, extras, out, state }.left()
    }

    pub fn right_event(
        &mut self,
        event: &Event,
        extras: &Extras,
        out: &mut Output,
        state: &mut State,
    ) -> Result<()> {
        if matches!(event.op, Op::Shape | Op::Truncate) {
            self.partners.forget_all();
        }
        if event.op == Op::Shape {
            Side::reopen(&mut self.right, b'R', event, state)?;
            let plan = Plan::new(self, extras)?;
            self.right
                .iter_mut()
                .try_for_each(|side| side.check_made_alike(&plan.right_on, state))?;
            let earlier = std::mem::replace(&mut self.plan, plan);
            return if earlier.output == self.plan.output { Ok(()) } else { self.emit_shape(out) };
        }
        Changes { join: self, cause: event, extras, out, state }.right()
    }

    fn emit_shape(&self, out: &mut Output) -> Result<()> {
        let shape = self.plan.output.as_ref().context("the join has no left table")?;
        out.emit(&Event::of_shape(shape)?);
        Ok(())
    }
}
