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
mod plan;

use plugin_sdk::names::TablePattern;
use plugin_sdk::{Context, Event, Op, Output, Result, Setup, Shape, State, Traits, bail, ensure};

use self::changes::Changes;
use self::plan::Plan;
use crate::extras::Extras;
use crate::side::Side;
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
}

impl Join {
    pub fn new(config: &Config, with: &str, setup: &Setup) -> Result<Self> {
        ensure!(!config.on.is_empty(), "a join needs `on`, such as {{ PRODUCT_ID = \"ID\" }}");
        let kind = config.join.unwrap_or(JoinKind::Left);
        let useful = !config.columns.is_empty() || kind == JoinKind::Inner;
        ensure!(useful, "a left join needs `columns`, such as {{ PRODUCT_NAME = \"NAME\" }}");
        let table = config.table.as_deref().unwrap_or_default();
        let ((_, lefts), (pattern, rights)) = (setup.pattern(table)?, setup.pattern(with)?);
        if let [a, b, ..] = rights[..] {
            bail!(
                "`with` matches both {} and {}; name one, or merge them with rename",
                a.name,
                b.name
            );
        }
        let to_itself = !lefts.is_empty() && lefts == rights;
        ensure!(!to_itself || config.into.is_some(), "a table joined to itself needs `into`");

        // In the order of the state's keys, which must not depend on how the names are typed.
        let mut on: Vec<_> = config.on.clone().into_iter().collect();
        on.sort_by_key(|(left, _)| left.to_lowercase());
        let mut copied: Vec<String> =
            config.columns.values().map(|name| name.to_lowercase()).collect();
        copied.sort();
        let fingerprint =
            serde_json::json!([1, table, with, on, copied]).to_string().to_lowercase();
        let tables = lefts.iter().chain(&rights).map(|shape| shape.name.clone());
        Ok(Self {
            with: pattern,
            on,
            columns: config.columns.clone().into_iter().collect(),
            kind,
            into: config.into.clone(),
            traits: tables.fold(Traits::stateful(fingerprint), Traits::needs_full),
            expected_right: rights.first().map(|shape| (*shape).clone()),
            left: None,
            right: None,
            plan: Plan::default(),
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
            open(&mut self.left, b'L', &event, state)?;
            self.plan = Plan::new(self, extras)?;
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
        if event.op == Op::Shape {
            open(&mut self.right, b'R', event, state)?;
            let plan = Plan::new(self, extras)?;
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

fn open(side: &mut Option<Side>, tag: u8, event: &Event, state: &mut State) -> Result<()> {
    let shape = event.shape()?;
    let name = &shape.name;
    ensure!(
        !shape.key.is_empty(),
        "{name} has no key, which a join needs; give it one with extract-id"
    );
    if let Some(other) = side.as_ref().map(|side| &side.shape.name).filter(|other| *other != name) {
        bail!("one side of the join matches both {other} and {name}; merge them with rename");
    }
    *side = Some(Side::open(tag, shape, state)?);
    Ok(())
}
