//! What one change to either side does to the state and to the joined rows.

use plugin_sdk::{Context, Event, Op, Output, Result, Row, Scan, Shape, State, Value, bail};
use stored_rows::{Matches, Replaced, Side, is_within};

use super::Join;
use super::partners::Partner;
use crate::JoinKind;
use crate::extras::Extras;

pub struct Changes<'c, 'o, 's> {
    pub join: &'c Join,
    pub cause: &'c Event<'c>,
    pub extras: &'c Extras,
    pub out: &'c mut Output<'o>,
    pub state: &'c mut State<'s>,
}

impl<'c> Changes<'c, '_, '_> {
    pub fn left(mut self) -> Result<()> {
        let (cause, side) = (self.cause, self.left_side()?);
        if cause.op == Op::Truncate {
            return self.truncate_left();
        }
        let Replaced { own, other } = side.replaced(self.cause, self.state)?;
        if let Some(other) = side.decode_any(&other)? {
            self.store_left(Some(&other), None)?;
            self.emit_left(Some(other), None)?;
        }
        let (stored, mut new) = (side.decode_any(&own)?, cause.after.clone());
        if let (Some(new), Some(stored)) = (&mut new, &stored) {
            new.fill_from(stored);
        }
        self.store_left(stored.as_ref(), new.as_ref())?;
        self.emit_left(stored.or_else(|| cause.before.clone()), new)
    }

    pub fn right(mut self) -> Result<()> {
        let side = self.right_side()?;
        if self.cause.op == Op::Truncate {
            return self.truncate_right();
        }
        let Replaced { own, other } = side.replaced(self.cause, self.state)?;
        self.replace_right(side.decode_any(&other)?, None)?;
        let (stored, mut new) = (side.decode_any(&own)?, self.cause.after.clone());
        if let Some(new) = &mut new {
            let plan = &self.join.plan;
            let joined_on = |name: &str| plan.right_on.0.iter().any(|column| column.name == name);
            new.retain(|name| joined_on(name) || plan.copied.iter().any(|copied| copied == name));
            new.fill_from(stored.as_ref().unwrap_or(&Row::new()));
        }
        self.replace_right(stored, new)
    }

    fn store_left(&mut self, old: Option<&Row>, new: Option<&Row>) -> Result<()> {
        self.left_side()?.store((b'I', &self.join.plan.left_on), old, new, self.state)
    }

    fn emit_left(&mut self, old: Option<Row>, new: Option<Row>) -> Result<()> {
        let (old_partner, new_partner) = (self.partner(old.as_ref())?, self.partner(new.as_ref())?);
        let was_there = old.is_some();
        self.emit(self.joined(old, &old_partner), self.joined(new, &new_partner), was_there)
    }

    fn partner(&mut self, left: Option<&Row>) -> Result<Partner> {
        let key = left.map(|row| self.join.plan.left_on.key(b'J', row)).transpose()?;
        let Some(key) = key.flatten() else { return Ok(None) };
        self.join.partners.get(key, |key| match self.state.get(key) {
            Some(stored) => self.copied(Some(&self.right_side()?.decode(&stored)?)),
            None => Ok(None),
        })
    }

    fn copied(&self, right: Option<&Row>) -> Result<Partner> {
        let names = || self.join.plan.copied.iter();
        let values =
            |row: &Row| names().map(|name| Ok(row.require(name)?.clone().into_owned())).collect();
        right.map(values).transpose()
    }

    fn replace_right(&mut self, old: Option<Row>, new: Option<Row>) -> Result<()> {
        let (side, on) = (self.right_side()?, &self.join.plan.right_on);
        for (row, keep) in [(&old, false), (&new, true)] {
            let Some(row) = row else { continue };
            for key in on.key(b'J', row)?.into_iter().chain([side.state_key(row)?]) {
                self.join.partners.forget(&key);
                if keep { self.state.put(key, side.encode(row)) } else { self.state.delete(key) }
            }
        }
        let index = |row: &Option<Row>| row.as_ref().map_or(Ok(None), |row| on.key(b'I', row));
        let (old_index, new_index) = (index(&old)?, index(&new)?);
        if old_index != new_index {
            self.rejoin(old_index, old.as_ref(), None)?;
            return self.rejoin(new_index, None, new.as_ref());
        }
        let differs = |name: &String| {
            old.as_ref().and_then(|row| row.exact(name))
                != new.as_ref().and_then(|row| row.exact(name))
        };
        if self.join.plan.copied.iter().any(differs) {
            self.rejoin(new_index, old.as_ref(), new.as_ref())?;
        }
        Ok(())
    }

    /// Rewrites the joined row of every left row under `index`.
    fn rejoin(
        &mut self,
        index: Option<Vec<u8>>,
        old: Option<&Row>,
        new: Option<&Row>,
    ) -> Result<()> {
        let Some(mut matches) = index.as_deref().map(Matches::of) else { return Ok(()) };
        let mut partners = None;
        while let Some(stored) = matches.next(self.state) {
            // Not before, as a right row that lacks a column is no fault until it has a match.
            let (old, new) = match &partners {
                Some(both) => both,
                None => &*partners.insert((self.copied(old)?, self.copied(new)?)),
            };
            let left = Some(self.left_side()?.decode(&stored)?);
            self.emit(self.joined(left.clone(), old), self.joined(left, new), true)?;
        }
        Ok(())
    }

    fn truncate_left(&mut self) -> Result<()> {
        let index = (b'I', &self.join.plan.left_on);
        self.left_side()?.truncate(index, self.cause.scope()?.as_ref(), self.state)?;
        let mut truncate = self.cause.clone();
        truncate.move_to(self.output()?);
        self.out.emit(&truncate);
        Ok(())
    }

    fn truncate_right(&mut self) -> Result<()> {
        let (side, on, cause) = (self.right_side()?, &self.join.plan.right_on, self.cause);
        let (scope, mut scan) = (cause.scope()?, Scan::prefix(&side.prefix()));
        while let Some(page) = self.state.next_page(&mut scan) {
            for (_, stored) in &page {
                let row = side.decode(stored)?;
                match &scope {
                    // Each removal on its own would wait in the host's memory.
                    None => self.rejoin(on.key(b'I', &row)?, Some(&row), None)?,
                    Some(scope) if is_within(scope, &row)? => {
                        self.replace_right(Some(row), None)?
                    }
                    Some(_) => {}
                }
            }
        }
        if scope.is_none() {
            self.state.clear(&side.prefix());
            self.state.clear(b"J");
        }
        Ok(())
    }

    fn joined<'r>(&self, left: Option<Row<'r>>, right: &'r Partner) -> Option<Row<'r>>
    where
        'c: 'r,
    {
        let mut row = left.filter(|_| right.is_some() || self.join.kind == JoinKind::Left)?;
        for (index, (name, _)) in self.join.columns.iter().enumerate() {
            let value = right.as_ref().and_then(|values| values.get(index));
            row.set_borrowed(name, value.map_or(Value::NULL, Value::borrowed));
        }
        Some(row)
    }

    /// `was_there` says that the left row is not new, so that `after` may lack columns that it has.
    fn emit(&mut self, before: Option<Row>, after: Option<Row>, was_there: bool) -> Result<()> {
        if let (None, Some(after), true) = (&before, &after, was_there)
            && let Some(column) = self.left_side()?.shape.first_absent(after)
        {
            bail!(
                "a row enters the join, but the log never gave its column {}. Drop the column \
                 with rename before this transform",
                column.name
            );
        }
        if let Some(mut event) = self.cause.derive(self.output()?, before, after) {
            self.extras.add_constants(&mut event);
            self.out.emit(&event);
        }
        Ok(())
    }

    fn left_side(&self) -> Result<&'c Side> {
        self.join.left.as_ref().context("the shape of `table` did not come before its rows")
    }

    fn right_side(&self) -> Result<&'c Side> {
        self.join.right.as_ref().context("the shape of `with` did not come before its rows")
    }

    fn output(&self) -> Result<&'c Shape> {
        self.join.plan.output.as_ref().context("the shape of `table` did not come before its rows")
    }
}
