//! Works out which source tables each output table and each transform's state depend on.

use std::collections::{BTreeMap, BTreeSet};

use cdc_store::Store;
use plugin_sdk::{Shape, TableName};

use crate::Chain;

type Sources = BTreeSet<TableName>;

pub struct TableDependencies {
    pub outputs: BTreeMap<TableName, Sources>,
    /// By transform.
    pub states: BTreeMap<String, Sources>,
}

impl Chain {
    /// In doubt, a table counts as a dependency. `shapes` are the source's.
    pub fn dependencies(
        &self,
        mut shapes: Vec<Shape>,
        store: &Store,
    ) -> anyhow::Result<TableDependencies> {
        let itself = |shape: &Shape| (shape.name.clone(), Sources::from([shape.name.clone()]));
        let mut dependencies = TableDependencies {
            outputs: shapes.iter().map(itself).collect(),
            states: BTreeMap::new(),
        };
        for stage in &self.stages {
            let (taken, passing) = std::mem::take(&mut dependencies.outputs)
                .into_iter()
                .partition(|(name, _)| stage.input_tables.contains(name));
            let taken: BTreeMap<_, Sources> = taken;
            let all: Sources = taken.values().flatten().cloned().collect();
            dependencies.outputs = passing;
            dependencies
                .states
                .extend(stage.fingerprint().map(|_| (stage.name().into(), all.clone())));
            // A custom plugin may send any row to any table.
            let is_per_table = stage.fingerprint().is_none() && stage.record().stock.is_some();
            for shape in
                shapes.iter().filter(|shape| is_per_table && taken.contains_key(&shape.name))
            {
                for output in
                    stage.try_shapes(std::slice::from_ref(shape), store).unwrap_or_default()
                {
                    dependencies
                        .outputs
                        .entry(output.name)
                        .or_default()
                        .extend(taken[&shape.name].clone());
                }
            }
            for output in &stage.output_tables {
                dependencies.outputs.entry(output.clone()).or_insert_with(|| all.clone());
            }
            shapes = stage.try_shapes(&shapes, store)?;
        }
        Ok(dependencies)
    }
}

impl TableDependencies {
    /// Adds to `sources` all that share an output or a state with one of them.
    pub fn add_related(&self, sources: &mut Sources) {
        let groups = || self.outputs.values().chain(self.states.values());
        while let Some(group) =
            groups().find(|group| !group.is_disjoint(sources) && !group.is_subset(sources))
        {
            sources.extend(group.iter().cloned());
        }
    }
}
