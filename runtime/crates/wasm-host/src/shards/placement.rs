//! Says for each event which shard may have it.

use anyhow::Result;
use cdc_core::event::TableShapes;
use plugin_sdk::index::{self, Line};
use plugin_sdk::names::TablePattern;
use plugin_sdk::{Event, Head, Op, TableMap, TableName};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::split::Placement;
use crate::spec::InstanceSpec;

pub struct Placer {
    /// Present if the plugin keeps state: the tables whose rows it may cache.
    broadcast: Option<Vec<TablePattern>>,
    roles: TableMap<Role>,
}

enum Role {
    Fixed(Placement),
    /// With the names of the key's columns.
    ByKey(Vec<String>),
    /// Only the main instance may have its events.
    Broadcast,
}

impl Placer {
    pub fn new(broadcast: Option<Vec<TablePattern>>) -> Self {
        Self { broadcast, roles: TableMap::default() }
    }

    /// Must follow any new shape.
    pub fn forget_tables(&mut self) {
        self.roles = TableMap::default();
    }

    /// None if the main instance must have the piece.
    pub fn place<'l>(
        &mut self,
        (lines, records): (&'l str, &'l [u32]),
        spec: &InstanceSpec,
        shapes: &TableShapes,
    ) -> Result<Option<Vec<(Line<'l>, Placement)>>> {
        let mut placed = Vec::new();
        for line in index::lines(lines, records) {
            let Head { op, schema, table, .. } = line.head()?;
            let role = self.roles.get_or_insert(&schema, &table, || match &self.broadcast {
                _ if !spec.tables.takes(&schema, &table) => Role::Fixed(Placement::Bypass),
                None => Role::Fixed(Placement::Anywhere),
                Some(patterns)
                    if patterns.iter().any(|pattern| pattern.matches(&schema, &table)) =>
                {
                    Role::Broadcast
                }
                Some(_) => {
                    let shape = shapes.get(&TableName::new(&schema, &table));
                    Role::ByKey(shape.map(|shape| shape.key.clone()).unwrap_or_default())
                }
            });
            let placement = match role {
                Role::Fixed(Placement::Bypass) => Placement::Bypass,
                Role::Broadcast => return Ok(None),
                _ if op == Op::Truncate => return Ok(None),
                Role::Fixed(placement) => *placement,
                Role::ByKey(key) => Placement::ByKey(hash_of_key(line, key)?),
            };
            placed.push((line, placement));
        }
        Ok(Some(placed))
    }
}

/// It only makes conflicts in the state rare. No result depends on it.
fn hash_of_key(line: Line, key: &[String]) -> Result<u64> {
    let event = Event::parse_checked(line.text)?;
    let row = event.before.as_ref().or(event.after.as_ref());
    let values = key.iter().filter_map(|name| row?.exact(name));
    Ok(values.fold(0, |hash, value| xxh3_64_with_seed(value.json().as_bytes(), hash)))
}
