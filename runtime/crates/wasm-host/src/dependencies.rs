//! Which of the source's tables each output table and each transform's state is made from.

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
    /// It errs towards more. `shapes` are the source's.
    pub fn dependencies(
        &self,
        mut shapes: Vec<Shape>,
        store: &Store,
    ) -> anyhow::Result<TableDependencies> {
        let own = |shape: &Shape| (shape.name.clone(), Sources::from([shape.name.clone()]));
        let mut feeds = TableDependencies {
            outputs: shapes.iter().map(own).collect(),
            states: BTreeMap::new(),
        };
        for stage in &self.stages {
            let (taken, passing) = std::mem::take(&mut feeds.outputs)
                .into_iter()
                .partition(|(name, _)| stage.takes.contains(name));
            let taken: BTreeMap<_, Sources> = taken;
            let all: Sources = taken.values().flatten().cloned().collect();
            feeds.outputs = passing;
            feeds.states.extend(stage.fingerprint().map(|_| (stage.name().into(), all.clone())));
            // A plugin of the user's may send any row to any table.
            let keeps_apart = stage.fingerprint().is_none() && stage.record().stock.is_some();
            for shape in shapes.iter().filter(|own| keeps_apart && taken.contains_key(&own.name)) {
                for given in
                    stage.try_shapes(std::slice::from_ref(shape), store).unwrap_or_default()
                {
                    feeds.outputs.entry(given.name).or_default().extend(taken[&shape.name].clone());
                }
            }
            for given in &stage.gives {
                feeds.outputs.entry(given.clone()).or_insert_with(|| all.clone());
            }
            shapes = stage.try_shapes(&shapes, store)?;
        }
        Ok(feeds)
    }
}

impl TableDependencies {
    /// Adds to `sources` all that share an output or a state with one of them.
    pub fn close(&self, sources: &mut Sources) {
        let groups = || self.outputs.values().chain(self.states.values());
        while let Some(group) =
            groups().find(|own| !own.is_disjoint(sources) && !own.is_subset(sources))
        {
            sources.extend(group.iter().cloned());
        }
    }
}
