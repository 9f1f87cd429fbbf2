//! Works out from the foreign keys which tables' changes can reach a captured one, and which of
//! their columns must be cached.

use std::collections::{BTreeMap, BTreeSet};

use plugin_sdk::TableName;
use plugin_sdk::names::same_but_for_case;

use crate::schema::{ForeignKey, ReferentialAction, TableDefinition, TableSchema};

type Tables = BTreeSet<TableName>;

/// What happens to a row.
#[derive(Clone, Copy)]
pub enum Effect<'e> {
    Delete,
    /// These columns may change.
    Update(&'e [String]),
    Any,
}

/// A foreign key, as its parent sees it.
pub struct Reference {
    pub child: TableName,
    pub key: ForeignKey,
    /// Which of the child's cached indexes is on the key's columns.
    pub index: usize,
    pub updates: KnownUpdates,
}

/// How much can be worked out of a row that a key updates.
#[derive(Clone, Copy, PartialEq)]
pub enum KnownUpdates {
    Whole,
    /// All but the generated columns that follow from the key's.
    ButGenerated,
    /// The order of two keys' actions matters.
    Nothing,
}

/// What is cached of one table.
pub struct TablePlan {
    /// All columns of a captured table. Of any other, those in its key and in foreign keys.
    pub definition: TableDefinition,
    /// For each cascading foreign key, the positions of its columns in the definition.
    pub indexes: Vec<Vec<usize>>,
    /// The tables that may be missed while this one is not cached whole, at any distance.
    dependents: Tables,
}

#[derive(Default)]
pub struct CascadePlan {
    /// By parent.
    references: BTreeMap<TableName, Vec<Reference>>,
    tables: BTreeMap<TableName, TablePlan>,
}

impl CascadePlan {
    /// A table that is not captured is cached only if its own keys can pass a change on to a child.
    pub fn new<'s>(
        captured: &Tables,
        schema_of: impl Fn(&TableName) -> Option<&'s TableSchema>,
    ) -> Self {
        let (mut plan, mut cached) = (Self::default(), BTreeMap::new());
        let mut pending: Vec<TableName> = captured.iter().cloned().collect();
        while let Some(name) = pending.pop() {
            let Some(schema) = schema_of(&name).filter(|_| !cached.contains_key(&name)) else {
                continue;
            };
            // In this order, a table whose keys are listed in another way keeps its cache.
            let mut keys: Vec<_> = schema.cascading_keys().collect();
            keys.sort_by_key(|key| (&key.parent, &key.columns));
            for (index, key) in keys.iter().copied().enumerate() {
                let parents_keys =
                    schema_of(&key.parent).into_iter().flat_map(TableSchema::cascading_keys);
                if parents_keys
                    .flat_map(effects)
                    .any(|effect| effect_on_child(key, effect).next().is_some())
                {
                    pending.push(key.parent.clone());
                }
                let reference = Reference {
                    child: name.clone(),
                    key: key.clone(),
                    index,
                    updates: known_updates(key, schema),
                };
                plan.references.entry(key.parent.clone()).or_default().push(reference);
            }
            cached.extend((!keys.is_empty()).then_some((name, (schema, keys))));
        }
        for (name, (schema, keys)) in &cached {
            let mut definition = schema.definition.clone();
            let referenced =
                plan.references_to(name).iter().flat_map(|reference| &reference.key.parent_columns);
            let needed: Vec<_> = (keys.iter().flat_map(|key| &key.columns).chain(referenced))
                .chain(&schema.definition.key)
                .collect();
            definition.columns.retain(|column| {
                captured.contains(name)
                    || needed.iter().any(|name| same_but_for_case(name, &column.name))
            });
            let positions = |key: &&ForeignKey| {
                key.columns.iter().filter_map(|name| definition.position(name)).collect()
            };
            let (indexes, own_effects) =
                (keys.iter().map(positions).collect(), keys.iter().copied().flat_map(effects));
            let dependents = own_effects.flat_map(|effect| plan.reached_by(name, effect)).collect();
            plan.tables.insert(name.clone(), TablePlan { definition, indexes, dependents });
        }
        plan.close_dependents();
        plan
    }

    pub fn table(&self, name: &TableName) -> Option<&TablePlan> {
        self.tables.get(name)
    }

    pub fn tables(&self) -> impl Iterator<Item = (&TableName, &TablePlan)> {
        self.tables.iter()
    }

    pub fn parents(&self) -> impl Iterator<Item = &TableName> {
        self.references.keys()
    }

    pub fn references_to(&self, parent: &TableName) -> &[Reference] {
        self.references.get(parent).map_or(&[], Vec::as_slice)
    }

    /// The tables that a change to this one can reach, which may include itself.
    pub fn reached_by(&self, table: &TableName, effect: Effect) -> Tables {
        let (mut seen, mut pending) = (BTreeSet::new(), vec![(table, effect)]);
        while let Some((table, effect)) = pending.pop() {
            for Reference { child, key, index, .. } in self.references_to(table) {
                let is_new = |effect: &Effect| {
                    seen.insert((child, *index, matches!(effect, Effect::Delete)))
                };
                pending.extend(
                    effect_on_child(key, effect).filter(is_new).map(|effect| (child, effect)),
                );
            }
        }
        seen.into_iter().map(|(table, ..)| table.clone()).collect()
    }

    /// Of the tables that are yet to be loaded, those to load next. They depend on no other of them,
    /// or only on each other. The flag says that they do the latter.
    pub fn next_to_load<'t>(
        &self,
        unloaded: &[&'t TableName],
    ) -> Option<(Vec<&'t TableName>, bool)> {
        let depends_on = |table: &TableName, other: &TableName| {
            self.table(other).is_some_and(|other| other.dependents.contains(table))
        };
        let is_first = |table: &&&TableName| {
            unloaded.iter().all(|other| !depends_on(table, other) || depends_on(other, table))
        };
        let first = *unloaded.iter().find(is_first)?;
        let group =
            unloaded.iter().copied().filter(|other| *other == first || depends_on(first, other));
        Some((group.collect(), depends_on(first, first)))
    }

    fn close_dependents(&mut self) {
        for name in self.tables.keys().cloned().collect::<Vec<_>>() {
            let (mut all, mut pending) = (Tables::new(), vec![&name]);
            while let Some(table) = pending.pop() {
                let dependents = self.table(table).into_iter().flat_map(|table| &table.dependents);
                pending.extend(dependents.filter(|dependent| all.insert((*dependent).clone())));
            }
            self.tables.entry(name).and_modify(|table| table.dependents = all);
        }
    }
}

/// All that a key can do to its own table.
fn effects(key: &ForeignKey) -> impl Iterator<Item = Effect<'_>> {
    effect_on_child(key, Effect::Any)
}

fn effect_on_child<'k>(
    key: &'k ForeignKey,
    on_parent: Effect,
) -> impl Iterator<Item = Effect<'k>> + use<'k> {
    let (is_deleted, is_updated) = match on_parent {
        Effect::Delete => (true, false),
        Effect::Update(columns) => (false, overlap(columns, &key.parent_columns)),
        Effect::Any => (true, true),
    };
    let of_delete = key.on_delete.filter(|_| is_deleted).map(|action| match action {
        ReferentialAction::Cascade => Effect::Delete,
        ReferentialAction::SetNull => Effect::Update(&key.columns),
    });
    of_delete
        .into_iter()
        .chain(key.on_update.filter(|_| is_updated).map(|_| Effect::Update(&key.columns)))
}

fn known_updates(key: &ForeignKey, schema: &TableSchema) -> KnownUpdates {
    let sets_null = [key.on_delete, key.on_update].contains(&Some(ReferentialAction::SetNull));
    let sharers = schema.cascading_keys().filter(|other| overlap(&other.columns, &key.columns));
    if sets_null && sharers.count() > 1 {
        KnownUpdates::Nothing
    } else if schema.generated.values().any(|inputs| overlap(inputs, &key.columns)) {
        // The server allows that only for a virtual column, which is in no key.
        KnownUpdates::ButGenerated
    } else {
        KnownUpdates::Whole
    }
}

pub fn overlap(these: &[String], those: &[String]) -> bool {
    these.iter().any(|name| those.iter().any(|other| same_but_for_case(name, other)))
}
