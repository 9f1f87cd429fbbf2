//! Works out which fields an index must gain or change to match a shape.

use anyhow::Result;
use cdc_sink_kit::policy::SchemaChanges;
use plugin_sdk::names::same_but_for_case;
use plugin_sdk::{Column, Shape, Type};
use serde_json::{Map, Value as Json};
use tracing::warn;

use crate::conflicts::{MappingConflicts, types_entry};
use crate::encode::{FieldType, is_temporal};
use crate::index::TargetIndex;
use crate::{compatibility, date_format, mapping};

/// The `made_by` of a dropped column, which is remembered because its field stays in the index.
const DROPPED: &str = "dropped";

#[derive(Default)]
pub struct MappingPlan {
    /// The new mapping of each field that is missing or changes.
    pub fields: Map<String, Json>,
    /// Describes, for the user, each change that needs a rebuild.
    pub rebuild_reasons: Vec<String>,
    /// The old and new name of each renamed field.
    pub renamed: Vec<(String, String)>,
    /// The retyped fields whose stored values belong to a dropped column of the same name.
    pub erased: Vec<String>,
    conflicts: MappingConflicts,
}

pub struct MappingPlanner<'p> {
    pub index: &'p TargetIndex,
    /// The shape that the index was last evolved to, including columns that were dropped before.
    pub previous: Option<&'p Shape>,
    /// Whether the pipeline has written to the index, even if no `previous` shape is recorded.
    pub has_written: bool,
    pub has_other_writers: bool,
    /// The other writers' columns, each named by its field's path.
    pub other_columns: Vec<Column>,
    /// Whether an existing field is changed to the type that `types` names.
    pub applies_types: bool,
}

/// A column, or a member of one, whose field is being planned.
#[derive(Clone, Copy)]
struct PlannedField<'s> {
    path: &'s str,
    column: &'s Column,
    old_column: Option<&'s Column>,
    is_key: bool,
    is_member: bool,
    type_override: Option<&'s str>,
}

impl MappingPlanner<'_> {
    pub fn plan(&self) -> Result<MappingPlan> {
        let (TargetIndex { shape, fields, mappings, options, .. }, mut plan) =
            (self.index, MappingPlan::default());
        let previous_column = |name: &str| find(&self.previous?.columns, name);
        for (column, path) in shape.columns.iter().zip(fields).filter(|(column, _)| !column.untyped)
        {
            let (mut old_column, mut existing) =
                (previous_column(&column.name), mappings.get(path));
            let old_name = column.renamed_from.as_deref();
            let old_name = old_name.filter(|_| {
                old_column.is_none_or(|old_column| old_column.renamed_from != column.renamed_from)
            });
            let is_old = |field: &String| {
                old_name.is_some_and(|old| same_but_for_case(old, field)) && !fields.contains(field)
            };
            if let Some((old, old_mapping)) = mappings.iter().find(|(field, _)| is_old(field)) {
                plan.renamed.push((old.clone(), path.clone()));
                // The old field's mapping moves too, unless the user has mapped the new name.
                if existing.is_none() || old_column.is_some() {
                    (old_column, existing) = (previous_column(old), Some(old_mapping));
                }
            }
            let (is_key, type_override) = (
                shape.key.contains(&column.name),
                options.type_override(&shape.name, &column.name),
            );
            let planned =
                PlannedField { path, column, old_column, is_key, is_member: false, type_override };
            let required = self.required_mapping(planned, existing, &mut plan);
            match mappings.get(path) {
                Some(present) if *present == required => continue,
                Some(present) if Some(present) != existing => {
                    plan.rebuild_reasons.push(describe_retype(path, &required))
                }
                _ => {}
            }
            let reuses_dropped_name = old_column.is_some_and(|old_column| {
                old_column.made_by.as_deref() == Some(DROPPED)
                    && !old_column.inferred
                    && old_column.kind != column.kind
            });
            let has_only_current_rows =
                !self.has_other_writers && !options.policy.keeps_deleted_rows();
            let has_other_type = existing
                .is_some_and(|existing| mapping::type_of(existing) != mapping::type_of(&required));
            if reuses_dropped_name
                && has_other_type
                && has_only_current_rows
                && type_override.is_none()
                && !column.inferred
            {
                plan.erased.push(path.clone());
            }
            plan.fields.insert(path.clone(), required);
        }
        plan.conflicts.check()?;
        Ok(plan)
    }

    /// The mapping that the field must have.
    fn required_mapping(
        &self,
        planned: PlannedField,
        existing: Option<&Json>,
        plan: &mut MappingPlan,
    ) -> Json {
        let PlannedField { path, column, is_key, type_override, .. } = planned;
        let default_mapping = mapping::field(column, is_key, type_override);
        let Some(existing) = existing else { return default_mapping };
        let has_other_type = type_override.is_some_and(|kind| kind != mapping::type_of(existing));
        let required = if mapping::has_members(existing)
            && default_mapping.get("properties").is_some()
        {
            let mut object = self.plan_members(planned, existing, plan);
            if !has_other_type || !self.applies_types {
                return object;
            }
            object["type"] = default_mapping["type"].clone();
            object
        } else if has_other_type && self.applies_types {
            default_mapping
        } else if type_override.is_some()
            || !self.must_retype(planned, existing, &mut plan.conflicts)
        {
            return existing.clone();
        } else if is_temporal(column.kind) && matches!(FieldType::of(existing), FieldType::Date(_))
        {
            // The stored documents, and the user's queries, have the old format.
            date_format::with_fallback(existing)
        } else {
            self.mapping_for_all_writers(planned, default_mapping, existing)
        };
        if required != *existing {
            plan.rebuild_reasons.push(describe_retype(path, &required));
        }
        required
    }

    /// A migration reaches one shard after another. Until it has reached the last, the field must
    /// hold both types.
    fn mapping_for_all_writers(
        &self,
        planned: PlannedField,
        default_mapping: Json,
        existing: &Json,
    ) -> Json {
        let others = || self.other_columns.iter().filter(|other| other.name == planned.path);
        let holds_others = |field: &Json| others().all(|other| compatibility::holds(field, other));
        if holds_others(&default_mapping) {
            return default_mapping;
        }
        [existing.clone(), mapping::double_with_keyword()]
            .into_iter()
            .find(|field| holds_others(field) && compatibility::holds(field, planned.column))
            .unwrap_or_else(mapping::text)
    }

    fn plan_members(&self, parent: PlannedField, existing: &Json, plan: &mut MappingPlan) -> Json {
        let (mut object, members) = (existing.clone(), mapping::flatten(existing));
        for column in parent.column.members.iter().filter(|member| !member.untyped) {
            let path = &format!("{}.{}", parent.path, column.name);
            let old_column =
                parent.old_column.and_then(|old_column| find(&old_column.members, &column.name));
            let existing = members.get(&column.name);
            let planned = PlannedField {
                path,
                column,
                old_column,
                is_key: false,
                is_member: true,
                type_override: None,
            };
            let required = self.required_mapping(planned, existing, plan);
            // Stored documents have this member, and adding a mapping would not index them.
            if existing.is_none() && old_column.is_some() {
                if !self.may_upgrade() {
                    continue;
                }
                plan.rebuild_reasons.push(describe_retype(path, &required));
            }
            mapping::set(&mut object, &column.name, required);
        }
        object
    }

    /// Whether the field must change to its column's type. A field that may not change and cannot
    /// hold the column is added to `conflicts`.
    fn must_retype(
        &self,
        planned: PlannedField,
        existing: &Json,
        conflicts: &mut MappingConflicts,
    ) -> bool {
        let PlannedField { path, column, old_column, is_key, is_member, .. } = planned;
        let (shape, incompatibility) =
            (&self.index.shape, compatibility::incompatibility(existing, column));
        let default_mapping = mapping::field(column, is_key, None);
        let declared = |column: &Column| {
            (column.kind, column.precision, column.scale, column.members.is_empty())
        };
        if let Some(old_column) =
            old_column.filter(|old_column| declared(old_column) != declared(column))
        {
            // An inferred type is only a guess from one value.
            if column.inferred {
                return incompatibility.is_some();
            }
            let is_created_by_sink = [
                mapping::field(old_column, is_key, None),
                mapping::double_with_keyword(),
                mapping::padded_digits(),
            ]
            .contains(existing);
            let suits = compatibility::fits_new_type(existing, old_column, column);
            return !suits || (is_created_by_sink && !self.has_other_writers);
        }
        match incompatibility {
            Some(_) if self.previous.is_none() && self.has_written => true,
            Some(incompatibility) => {
                let (name, kind) = (&column.name, mapping::type_of(existing));
                let cause =
                    format!("the {kind} field {path} {incompatibility} {name} of {}", shape.name);
                match is_member {
                    true => conflicts.add_member(cause),
                    false => conflicts.add_column(
                        cause,
                        shape,
                        name,
                        kind,
                        mapping::type_of(&default_mapping),
                    ),
                }
                false
            }
            None if self.is_from_first_release()
                && was_keyword(column, is_key)
                && *existing == mapping::plain("keyword") =>
            {
                let upgrades = self.may_upgrade() && self.has_default_text_fields();
                if !upgrades {
                    warn!(
                        "{path} of {} is a keyword, so its numbers sort as text. To have the index \
                         rebuilt, set types = {{ {} }} on the sink",
                        self.index.name,
                        types_entry(shape, &column.name, mapping::type_of(&default_mapping))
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
        let TargetIndex { options, definition, .. } = self.index;
        self.is_from_first_release()
            && options.policy.schema_changes == SchemaChanges::Evolve
            && definition.has_complete_source()
    }

    /// Whether all text fields are as the sink would create them. If not, the user mapped the index
    /// and may have chosen its keywords on purpose.
    fn has_default_text_fields(&self) -> bool {
        let TargetIndex { shape, fields, mappings, options, .. } = self.index;
        shape.columns.iter().zip(fields).filter(|(column, _)| column.kind == Type::Text).all(
            |(column, path)| {
                let default_mapping =
                    mapping::field(column, false, options.type_override(&shape.name, &column.name));
                mappings.get(path).is_none_or(|existing| *existing == default_mapping)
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

fn describe_retype(path: &str, mapping: &Json) -> String {
    format!("map {path} as {mapping}")
}

fn find<'c>(columns: &'c [Column], name: &str) -> Option<&'c Column> {
    let exact = columns.iter().find(|column| column.name == name);
    let found =
        exact.or_else(|| columns.iter().find(|column| same_but_for_case(&column.name, name)));
    found.filter(|column| !column.untyped)
}

/// Returns `columns`, followed by those of `previous` that were dropped, whose fields stay in the
/// index.
pub fn with_dropped(columns: &[Column], previous: &[Column]) -> Vec<Column> {
    let mut all = columns.to_vec();
    for column in &mut all {
        match find(previous, &column.name) {
            Some(old_column) if column.untyped => *column = old_column.clone(),
            Some(old_column) if !column.members.is_empty() => {
                column.members = with_dropped(&column.members, &old_column.members)
            }
            _ => {}
        }
    }
    let is_gone = |old_column: &&Column| {
        !columns.iter().any(|column| same_but_for_case(&column.name, &old_column.name))
    };
    for old_column in previous.iter().filter(is_gone) {
        let mut dropped = old_column.copy_as(&old_column.name);
        dropped.made_by = Some(DROPPED.into());
        all.push(dropped);
    }
    all
}
