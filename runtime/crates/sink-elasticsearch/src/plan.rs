//! Decides which fields an index needs for a shape, and which of its own it cannot keep.

use anyhow::Result;
use cdc_sink_kit::policy::SchemaChanges;
use plugin_sdk::names::same_but_for_case;
use plugin_sdk::{Column, Shape, Type};
use serde_json::{Map, Value as Json};
use tracing::warn;

use crate::encode::{Field, is_temporal};
use crate::index::Index;
use crate::refusal::{Refusals, types_entry};
use crate::{compatibility, date_format, mapping};

/// Marks, as its `made_by`, a column that is remembered only for its field.
const DROPPED: &str = "dropped";

#[derive(Default)]
pub struct Plan {
    /// The new mapping of each field that is missing or changes.
    pub fields: Map<String, Json>,
    /// What only a rebuild can do, in words.
    pub retyped: Vec<String>,
    /// The fields whose values move, each with its new name.
    pub renamed: Vec<(String, String)>,
    /// The retyped fields whose stored values are those of a column that was dropped.
    pub erased: Vec<String>,
    refusals: Refusals,
}

pub struct Planner<'p> {
    pub index: &'p Index,
    /// What the index was last made to fit, with the columns that were dropped before.
    pub earlier: Option<&'p Shape>,
    /// The pipeline has written to the index, though perhaps no `earlier` says how.
    pub has_written: bool,
    pub has_other_writers: bool,
    /// Those writers' columns, each named by its field's path.
    pub other_columns: Vec<Column>,
    /// Whether a field gets the type that `types` names, where it has another.
    pub applies_types: bool,
}

/// A column or a member.
#[derive(Clone, Copy)]
struct Subject<'s> {
    path: &'s str,
    column: &'s Column,
    was: Option<&'s Column>,
    is_key: bool,
    is_member: bool,
    chosen: Option<&'s str>,
}

impl Planner<'_> {
    pub fn plan(&self) -> Result<Plan> {
        let (Index { shape, fields, mappings, options, .. }, mut plan) =
            (self.index, Plan::default());
        let earlier = |name: &str| find(&self.earlier?.columns, name);
        for (column, path) in shape.columns.iter().zip(fields).filter(|(column, _)| !column.untyped)
        {
            let (mut was, mut held) = (earlier(&column.name), mappings.get(path));
            let old_name = column.renamed_from.as_deref();
            let old_name =
                old_name.filter(|_| was.is_none_or(|was| was.renamed_from != column.renamed_from));
            let is_old = |field: &String| {
                old_name.is_some_and(|old| same_but_for_case(old, field)) && !fields.contains(field)
            };
            if let Some((old, old_mapping)) = mappings.iter().find(|(field, _)| is_old(field)) {
                plan.renamed.push((old.clone(), path.clone()));
                // The mapping comes along, unless the user has made one for the new name.
                if held.is_none() || was.is_some() {
                    (was, held) = (earlier(old), Some(old_mapping));
                }
            }
            let (is_key, chosen) =
                (shape.key.contains(&column.name), options.type_of(&shape.name, &column.name));
            let subject = Subject { path, column, was, is_key, is_member: false, chosen };
            let needed = self.fit(subject, held, &mut plan);
            match mappings.get(path) {
                Some(present) if *present == needed => continue,
                Some(present) if Some(present) != held => {
                    plan.retyped.push(retyping(path, &needed))
                }
                _ => {}
            }
            let has_old_name = was.is_some_and(|was| {
                was.made_by.as_deref() == Some(DROPPED) && !was.inferred && was.kind != column.kind
            });
            let are_values_own = !self.has_other_writers && !options.policy.keeps_rows();
            let has_other_type =
                held.is_some_and(|held| mapping::type_of(held) != mapping::type_of(&needed));
            if has_old_name
                && has_other_type
                && are_values_own
                && chosen.is_none()
                && !column.inferred
            {
                plan.erased.push(path.clone());
            }
            plan.fields.insert(path.clone(), needed);
        }
        plan.refusals.check()?;
        Ok(plan)
    }

    /// The mapping that the field must have.
    fn fit(&self, subject: Subject, held: Option<&Json>, plan: &mut Plan) -> Json {
        let Subject { path, column, is_key, chosen, .. } = subject;
        let fresh = mapping::field(column, is_key, chosen);
        let Some(held) = held else { return fresh };
        let has_other_type = chosen.is_some_and(|kind| kind != mapping::type_of(held));
        let needed = if mapping::has_members(held) && fresh.get("properties").is_some() {
            let mut object = self.fit_members(subject, held, plan);
            if !has_other_type || !self.applies_types {
                return object;
            }
            object["type"] = fresh["type"].clone();
            object
        } else if has_other_type && self.applies_types {
            fresh
        } else if chosen.is_some() || !self.must_follow(subject, held, &mut plan.refusals) {
            return held.clone();
        } else if is_temporal(column.kind) && matches!(Field::of(held), Field::Date(_)) {
            // The stored documents, and the user's queries, have the old format.
            date_format::with_fallback(held)
        } else {
            self.for_all_writers(subject, fresh, held)
        };
        if needed != *held {
            plan.retyped.push(retyping(path, &needed));
        }
        needed
    }

    /// A migration reaches one shard after the other. Until the last, the field holds both types.
    fn for_all_writers(&self, subject: Subject, fresh: Json, held: &Json) -> Json {
        let others = || self.other_columns.iter().filter(|other| other.name == subject.path);
        let holds_others = |field: &Json| others().all(|other| compatibility::holds(field, other));
        if holds_others(&fresh) {
            return fresh;
        }
        [held.clone(), mapping::double_with_keyword()]
            .into_iter()
            .find(|field| holds_others(field) && compatibility::holds(field, subject.column))
            .unwrap_or_else(mapping::text)
    }

    fn fit_members(&self, parent: Subject, held: &Json, plan: &mut Plan) -> Json {
        let (mut object, members) = (held.clone(), mapping::flatten(held));
        for column in parent.column.members.iter().filter(|member| !member.untyped) {
            let path = &format!("{}.{}", parent.path, column.name);
            let was = parent.was.and_then(|was| find(&was.members, &column.name));
            let held = members.get(&column.name);
            let subject =
                Subject { path, column, was, is_key: false, is_member: true, chosen: None };
            let needed = self.fit(subject, held, plan);
            // Stored documents have it, and a new mapping alone would not index them.
            if held.is_none() && was.is_some() {
                if !self.may_upgrade() {
                    continue;
                }
                plan.retyped.push(retyping(path, &needed));
            }
            mapping::set(&mut object, &column.name, needed);
        }
        object
    }

    /// Whether the field must take its column's type. One that may not, and cannot stay, is refused.
    fn must_follow(&self, subject: Subject, held: &Json, refusals: &mut Refusals) -> bool {
        let Subject { path, column, was, is_key, is_member, .. } = subject;
        let (shape, fault) = (&self.index.shape, compatibility::fault(held, column));
        let fresh = mapping::field(column, is_key, None);
        let declared = |column: &Column| {
            (column.kind, column.precision, column.scale, column.members.is_empty())
        };
        if let Some(was) = was.filter(|was| declared(was) != declared(column)) {
            // Such a type is only a guess from one value.
            if column.inferred {
                return fault.is_some();
            }
            let is_sinks_own = [
                mapping::field(was, is_key, None),
                mapping::double_with_keyword(),
                mapping::padded_digits(),
            ]
            .contains(held);
            let suits = compatibility::suits_new_type(held, was, column);
            return !suits || (is_sinks_own && !self.has_other_writers);
        }
        match fault {
            Some(_) if self.earlier.is_none() && self.has_written => true,
            Some(fault) => {
                let (name, kind) = (&column.name, mapping::type_of(held));
                let cause = format!("the {kind} field {path} {fault} {name} of {}", shape.name);
                match is_member {
                    true => refusals.add_member(cause),
                    false => {
                        refusals.add_column(cause, shape, name, kind, mapping::type_of(&fresh))
                    }
                }
                false
            }
            None if self.is_from_first_release()
                && was_keyword(column, is_key)
                && *held == mapping::plain("keyword") =>
            {
                let upgrades = self.may_upgrade() && self.has_only_own_text_fields();
                if !upgrades {
                    warn!(
                        "{path} of {} is a keyword, so its numbers sort as text. To have the index \
                         rebuilt, set types = {{ {} }} on the sink",
                        self.index.name,
                        types_entry(shape, &column.name, mapping::type_of(&fresh))
                    );
                }
                upgrades
            }
            None => false,
        }
    }

    fn is_from_first_release(&self) -> bool {
        let definition = &self.index.definition;
        definition.has_writers() && definition.meta().get("histories").is_none()
    }

    /// Whether the index may be rebuilt though its table has not changed.
    fn may_upgrade(&self) -> bool {
        let Index { options, definition, .. } = self.index;
        self.is_from_first_release()
            && options.policy.schema_changes == SchemaChanges::Evolve
            && definition.keeps_whole_source()
    }

    /// If not, the user has mapped the index, and may have meant its keywords.
    fn has_only_own_text_fields(&self) -> bool {
        let Index { shape, fields, mappings, options, .. } = self.index;
        shape.columns.iter().zip(fields).filter(|(column, _)| column.kind == Type::Text).all(
            |(column, path)| {
                let fresh =
                    mapping::field(column, false, options.type_of(&shape.name, &column.name));
                mappings.get(path).is_none_or(|held| *held == fresh)
            },
        )
    }
}

/// Whether version 0.1 gave the column a keyword field.
fn was_keyword(column: &Column, is_key: bool) -> bool {
    match column.precision {
        None => column.kind == Type::Decimal && is_key,
        Some(_) if mapping::is_whole(column) => mapping::is_unbounded(column),
        Some(digits) => column.kind == Type::Decimal && digits > mapping::DOUBLE_DIGITS,
    }
}

fn retyping(path: &str, mapping: &Json) -> String {
    format!("map {path} as {mapping}")
}

fn find<'c>(columns: &'c [Column], name: &str) -> Option<&'c Column> {
    let exact = columns.iter().find(|column| column.name == name);
    let found =
        exact.or_else(|| columns.iter().find(|column| same_but_for_case(&column.name, name)));
    found.filter(|column| !column.untyped)
}

/// The columns, and after them those of `earlier` that are gone, whose fields stay in the index.
pub fn with_dropped(columns: &[Column], earlier: &[Column]) -> Vec<Column> {
    let mut all = columns.to_vec();
    for column in &mut all {
        match find(earlier, &column.name) {
            Some(was) if column.untyped => *column = was.clone(),
            Some(was) if !column.members.is_empty() => {
                column.members = with_dropped(&column.members, &was.members)
            }
            _ => {}
        }
    }
    let is_gone =
        |was: &&Column| !columns.iter().any(|column| same_but_for_case(&column.name, &was.name));
    for was in earlier.iter().filter(is_gone) {
        let mut dropped = was.copy_as(&was.name);
        dropped.made_by = Some(DROPPED.into());
        all.push(dropped);
    }
    all
}
