//! What a new definition means for the rows that the targets hold. DDL logs no row events.

use std::collections::{BTreeMap, BTreeSet};

use plugin_sdk::names::same_but_for_case;
use plugin_sdk::{Shape, TableName};
use serde::{Deserialize, Serialize};

use super::{Column, Definition, Form, Kind};

/// What one ALTER TABLE says of columns. Part of a table's stored note.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Alteration {
    /// These two go by the names from before the statement.
    pub dropped: Vec<String>,
    pub changed: Vec<Change>,
    pub added: Vec<Addition>,
    /// CONVERT TO CHARACTER SET, which changes every column.
    pub converts: bool,
    pub sets_default: bool,
    /// Rows have come or gone.
    pub replaces_rows: bool,
    /// It would fail, sooner than cut a value to fit.
    pub is_strict: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub from: String,
    pub to: String,
    pub retypes: bool,
    /// It computes or rounds values in a way that no definition shows.
    pub rewrites: bool,
    /// A lenient statement may then make values 0, though the type looks the same.
    pub may_clip: bool,
    /// AUTO_INCREMENT, which numbers the rows that had 0.
    pub counts: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Addition {
    pub name: String,
    /// The rows have got something other than NULL.
    pub has_values: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Eq, Ord)]
pub enum Effect {
    None,
    /// The same rows have new columns with values, which a copy on top of them brings.
    Fill,
    /// Values have changed, so rows may have left a filter or a key. They must go first.
    Replace,
}

pub struct Verdict {
    pub effect: Effect,
    /// Each renamed column's old name, by its new one.
    renamed: BTreeMap<String, String>,
    /// The same for those that took a name which another column had had.
    moved: BTreeMap<String, String>,
    /// Those that may hold values which a copy of the old definition would refuse, though their
    /// shapes are alike.
    retyped: BTreeSet<String>,
}

impl Verdict {
    /// The table's shape, with what the DDL did to its columns.
    pub fn shape(&self, name: &TableName, new: &Definition) -> Shape {
        let mut shape = new.shape(name);
        for column in &mut shape.columns {
            column.renamed_from = self.renamed.get(&column.name).cloned();
            column.moved_from = self.moved.get(&column.name).cloned();
            column.retyped = self.retyped.contains(&column.name);
        }
        shape
    }
}

/// Where a column of the new definition comes from.
#[derive(Default)]
struct Origin {
    /// None for one that was added.
    name: Option<String>,
    has_values: bool,
    retypings: usize,
    is_lenient: bool,
    rewrites: bool,
    counts: bool,
}

/// `gone` are the lower-case names of the columns that the targets have, and `old` has not.
pub fn judge(
    old: &Definition,
    new: &Definition,
    alterations: &[Alteration],
    gone: &BTreeSet<String>,
) -> Verdict {
    let find = |name: &str| old.columns.iter().find(|own| same_but_for_case(&own.name, name));
    let (mut effect, mut renamed, mut key) = (Effect::None, BTreeMap::new(), BTreeSet::new());
    let (mut moved, mut retyped) = (BTreeMap::new(), BTreeSet::new());
    for column in &new.columns {
        let origin = trace(&column.name, alterations);
        let earlier = origin.name.as_deref().and_then(find);
        let keeps_name = earlier.is_some_and(|own| same_but_for_case(&own.name, &column.name));
        let is_taken = find(&column.name).is_some() || gone.contains(&column.name.to_lowercase());
        let is_empty = origin.name.is_none() && column.nullable && !origin.has_values;
        effect = effect.max(match earlier {
            _ if is_taken && !keeps_name => Effect::Replace,
            Some(earlier) if origin.keeps_values(earlier, column, old) => Effect::None,
            Some(_) => Effect::Replace,
            None if is_empty && !origin.rewrites && origin.retypings == 0 => Effect::None,
            None => Effect::Fill,
        });
        if let Some(earlier) = earlier.filter(|earlier| earlier.name != column.name) {
            let list = if is_taken { &mut moved } else { &mut renamed };
            list.insert(column.name.clone(), earlier.name.clone());
        }
        let is_widened =
            |earlier: &Column| origin.retypings > 0 && takes_other_values(earlier, column);
        if (is_taken && !keeps_name) || earlier.is_some_and(is_widened) {
            retyped.insert(column.name.clone());
        }
        if new.key.contains(&column.name) {
            key.insert(earlier.map(|earlier| &earlier.name));
        }
    }
    if key != old.key.iter().map(Some).collect() || (new.key.is_empty() && effect == Effect::Fill) {
        effect = Effect::Replace;
    }
    Verdict { effect, renamed, moved, retyped }
}

/// Leaves aside the sizes, which a shape shows.
fn takes_other_values(old: &Column, new: &Column) -> bool {
    use Kind::*;
    match (&old.kind, &new.kind) {
        (Integer { unsigned, .. }, Integer { unsigned: now, .. }) => unsigned != now,
        (Text { form, .. }, Text { form: now, .. })
        | (Bytes { form, .. }, Bytes { form: now, .. }) => {
            form != now || old.kind.charset() != new.kind.charset()
        }
        (Enum { .. } | Set { .. }, _) => old.kind != new.kind || old.labels != new.labels,
        (old, new) => std::mem::discriminant(old) != std::mem::discriminant(new),
    }
}

/// As [`judge`], for a table whose earlier definition was never seen.
pub fn judge_unseen(new: &Definition, alterations: &[Alteration]) -> Verdict {
    let earlier = |name: &String| trace(name, alterations).name;
    let column = |own: &Column| Some(Column { name: earlier(&own.name)?, ..own.clone() });
    let (columns, key) =
        (new.columns.iter().filter_map(column), new.key.iter().filter_map(earlier));
    let old = Definition { columns: columns.collect(), key: key.collect(), counter: None };
    let gone = alterations.iter().flat_map(|own| &own.dropped).map(|name| name.to_lowercase());
    let mut verdict = judge(&old, new, alterations, &gone.collect());
    if new.columns.iter().any(|own| trace(&own.name, alterations).retypings > 0) {
        verdict.effect = Effect::Replace;
    }
    verdict
}

/// Whether some value now has other digits as text, which a generated column may show.
pub fn respells(old: &Definition, new: &Definition) -> bool {
    let is_other = |own: &Column| old.column(&own.name).is_some_and(|old| old.kind != own.kind);
    let has_fraction = |own: &&Column| {
        use Kind::*;
        matches!(own.kind, Decimal { .. } | Time { .. } | Datetime { .. } | Timestamp { .. })
    };
    new.columns.iter().filter(has_fraction).any(is_other)
}

fn trace(name: &str, alterations: &[Alteration]) -> Origin {
    let mut origin = Origin { name: Some(name.to_owned()), ..Origin::default() };
    for alteration in alterations.iter().rev() {
        let Some(name) = origin.name.clone() else { break };
        let is_it = |other: &String| same_but_for_case(other, &name);
        let change = alteration.changed.iter().find(|change| is_it(&change.to));
        if alteration.converts || change.is_some_and(|change| change.retypes) {
            origin.retypings += 1;
            origin.is_lenient |= !alteration.is_strict;
        }
        let was_vacated = alteration.dropped.iter().any(is_it)
            || alteration.changed.iter().any(|change| is_it(&change.from));
        if let Some(change) = change {
            origin.name = Some(change.from.clone());
            origin.rewrites |= change.may_clip && !alteration.is_strict;
            (origin.rewrites, origin.counts) =
                (origin.rewrites || change.rewrites, origin.counts || change.counts);
        } else if let Some(addition) = alteration.added.iter().find(|own| is_it(&own.name)) {
            (origin.name, origin.has_values) = (None, addition.has_values);
        } else if was_vacated {
            (origin.name, origin.has_values) = (None, true);
        }
    }
    origin
}

impl Origin {
    fn keeps_values(&self, old: &Column, new: &Column, table: &Definition) -> bool {
        let is_strict = self.retypings == 1 && !self.is_lenient;
        // A TIMESTAMP gets the present time for NULL, even so.
        let keeps_nulls = new.nullable
            || !old.nullable
            || (is_strict && !matches!(new.kind, Kind::Timestamp { .. }));
        let keeps_labels = self.retypings == 0 || new.labels.starts_with(&old.labels);
        let renumbers = self.counts && table.counter.as_ref() != Some(&old.name);
        // Of two changes, the type between them is not known.
        self.retypings <= 1
            && !self.rewrites
            && !renumbers
            && keeps_nulls
            && keeps_labels
            && holds(&old.kind, &new.kind, is_strict)
    }
}

/// Whether every value of `old` has the same JSON in `new`, unless a strict statement has failed.
fn holds(old: &Kind, new: &Kind, is_strict: bool) -> bool {
    use Kind::*;
    let converts = |from: &str, to: &str| from == to || to == "utf8mb4";
    match (old, new) {
        _ if old == new => true,
        (Integer { bytes, unsigned }, Integer { bytes: wider, unsigned: to_unsigned }) => {
            is_strict || (wider > bytes && unsigned >= to_unsigned)
        }
        (Decimal { precision, scale }, Decimal { precision: digits, scale: finer }) => {
            let whole = |precision: &u8, scale: &u8| precision.saturating_sub(*scale);
            finer >= scale && (is_strict || whole(digits, finer) >= whole(precision, scale))
        }
        (Bit { bits: size }, Bit { bits: wider })
        | (Time { fraction: size }, Time { fraction: wider })
        | (Datetime { fraction: size }, Datetime { fraction: wider })
        | (Timestamp { fraction: size }, Timestamp { fraction: wider }) => wider >= size,
        (Text { charset, form, length }, Text { charset: to, form: to_form, length: longer }) => {
            let grows = *to_form == Form::Large && (form != to_form || charset != to);
            converts(charset, to)
                && (*to_form != Form::Fixed || form == to_form)
                && *longer >= length.saturating_mul(if grows { 4 } else { 1 })
        }
        (Bytes { length, .. }, Bytes { form, length: longer }) => {
            *form != Form::Fixed && longer >= length
        }
        (Enum { charset }, Enum { charset: to }) | (Set { charset }, Set { charset: to }) => {
            converts(charset, to)
        }
        _ => false,
    }
}
