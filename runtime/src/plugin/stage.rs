//! One transform of the chain: which events go to its plugin, and what is kept of it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use plugin_sdk::{Event, Head, Shape, TableName};
use sha2::{Digest, Sha256};

use super::engine::Engine;
use super::instance::{Instance, Setup};
use super::output::Output;
use super::settle::Settler;
use super::{Tables, TransformConfig};
use crate::checkpoint::{Layer, PluginState, Store, TransformRecord};
use crate::config::Selector;
use crate::event::Spool;

pub struct Stage {
    pub tables: Selector,
    pub needs_full: Vec<TableName>,
    instance: Instance,
    settler: Settler,
    record: TransformRecord,
}

impl Stage {
    /// Starts the transform, and turns `tables` into those that come out of it.
    pub fn start(
        engine: &Engine,
        index: usize,
        mut config: TransformConfig,
        tables: &mut Tables,
        earlier: &[TransformRecord],
        store: &Store,
        folder: &Arc<Path>,
    ) -> Result<Self> {
        let names: Vec<&TableName> = tables.shapes.iter().map(|shape| &shape.name).collect();
        config.tables.bind(&names, tables.complete)?;
        let mut record = record_of(&config);
        if let Some(same) =
            earlier.iter().find(|other| other.name == record.name && other.same_as(&record))
        {
            record.inferred.clone_from(&same.inferred);
        }
        let TransformConfig { place, name, .. } = &config;
        let blame = |error: anyhow::Error| place.blame(error.context(format!("transform {name}")));
        let plugin = engine.compile(&config.module).map_err(blame)?;

        let taken = |shape: &&Shape| config.tables.takes(&shape.name.schema, &shape.name.table);
        let setup = Setup {
            config: config.config.clone(),
            files: config.files.clone(),
            tables: spool_of(tables.shapes.iter().filter(taken), folder)?
                .pieces()
                .collect::<Result<_>>()?,
            tables_complete: tables.complete,
        };
        let start = |log_name: Option<&str>, state_name: &str| -> Result<Self> {
            let output = Output::new(Spool::new(folder.clone()), &record.inferred);
            let mut instance = Instance::new(&plugin, log_name, config.limits, output)?;
            let traits = instance.configure(&setup)?;
            instance.sandbox_mut().state =
                traits.stateful.then(|| PluginState::new(store.clone(), state_name));
            let fingerprint = traits.stateful.then_some(traits.fingerprint);
            let record = TransformRecord { fingerprint, ..record.clone() };
            let settler = Settler::new(PluginState::new(store.clone(), &format!("\0keys {index}")));
            let needs_full = traits.needs_full.iter();
            let needs_full =
                needs_full.map(|(schema, table)| TableName::new(schema, table)).collect();
            Ok(Self { tables: config.tables.clone(), needs_full, instance, settler, record })
        };

        // On a trial instance, with empty state that is never stored.
        let output_of = |shapes: &[Shape]| -> Result<Vec<Shape>> {
            let output = start(None, "\0trial")?.run(&spool_of(shapes, folder)?)?;
            let by_name = output.shapes().iter().map(|shape| (&shape.name, shape.clone()));
            Ok(by_name.collect::<BTreeMap<_, _>>().into_values().collect())
        };
        tables.shapes = output_of(&tables.shapes).map_err(blame)?;
        if !tables.opening.is_empty() {
            tables.opening = output_of(&tables.opening).map_err(blame)?;
        }
        tables.complete &= config.stock.is_some();
        start(Some(name), name).map_err(blame)
    }

    /// Returns the output, and the state that it wrote.
    pub fn process(&mut self, sequence: u64, input: &Spool) -> Result<(Spool, Vec<Arc<Layer>>)> {
        self.states().try_for_each(PluginState::begin)?;
        let output = self.run(input).and_then(|output| self.settle(output));
        let output = output.with_context(|| format!("transform {}", self.record.name))?;
        Ok((output, self.states().filter_map(|state| state.seal(sequence)).collect()))
    }

    fn states(&mut self) -> impl Iterator<Item = &mut PluginState> {
        self.instance.sandbox_mut().state.iter_mut().chain([&mut self.settler.taken])
    }

    fn settle(&mut self, mut output: Spool) -> Result<Spool> {
        let rekeyed = &self.instance.sandbox().output.rekeyed;
        if rekeyed.values().next().is_some() {
            self.settler.settle(&mut output, rekeyed)?;
        }
        Ok(output)
    }

    fn run(&mut self, input: &Spool) -> Result<Spool> {
        for piece in input.pieces() {
            let piece = piece?;
            if self.tables.takes_all() {
                self.instance.process(&piece)?;
            } else {
                self.run_selected(&piece)?;
            }
        }
        Ok(self.instance.sandbox_mut().output.events.take())
    }

    /// Gives the plugin its own tables' events in one call, with a bookmark for each run of others.
    fn run_selected(&mut self, piece: &str) -> Result<()> {
        let output = &mut self.instance.sandbox_mut().output;
        let (mut taken, mut others) = (String::new(), String::new());
        for line in piece.split_inclusive('\n') {
            let head = Head::parse(line.trim_end())?;
            if !self.tables.takes(&head.schema, &head.table) {
                others.push_str(line);
                continue;
            }
            if !others.is_empty() {
                output.bypassed.push_back(std::mem::take(&mut others));
                taken.push('\n');
            }
            taken.push_str(line);
        }
        if !taken.is_empty() {
            self.instance.process(&taken)?;
        }
        self.instance.sandbox_mut().output.pass_by(&others)
    }

    pub fn is_stateful(&self) -> bool {
        self.record.fingerprint.is_some()
    }

    pub fn record(&self) -> TransformRecord {
        TransformRecord {
            inferred: self.instance.sandbox().output.inferred(),
            ..self.record.clone()
        }
    }
}

fn record_of(config: &TransformConfig) -> TransformRecord {
    let mut inputs = Sha256::new_with_prefix(&config.tables.text);
    for (name, contents) in &config.files {
        inputs.update(Sha256::digest(name));
        inputs.update(Sha256::digest(contents));
    }
    TransformRecord {
        name: config.name.clone(),
        stock: config.stock.clone(),
        module_sha256: hex::encode(Sha256::digest(&config.module)),
        config: config.config.clone(),
        inputs_sha256: hex::encode(inputs.finalize()),
        fingerprint: None,
        inferred: Vec::new(),
    }
}

fn spool_of<'s>(shapes: impl IntoIterator<Item = &'s Shape>, folder: &Arc<Path>) -> Result<Spool> {
    let mut spool = Spool::new(folder.clone());
    for shape in shapes {
        spool.push_shape(&Event::of_shape(shape)?)?;
    }
    Ok(spool)
}
