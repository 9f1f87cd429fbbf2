//! A stage is one transform of the chain: its running plugin, its state and its checkpoint record.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cdc_core::config::{OnError, TableSelector};
use cdc_core::event::{Spool, TableShapes};
use cdc_store::{DeadLetters, PluginState, RejectedBy, Store, TransformRecord};
use plugin_sdk::note::NOTE_FILE;
use plugin_sdk::{Declarations, Event, Shape, TableName};
use sha2::{Digest, Sha256};
use tracing::warn;

use crate::former_columns::{ChainDigest, FormerColumns, digest_of};
use crate::key_netting::KeyNetter;
use crate::leaks::StageInput;
use crate::log::PluginLog;
use crate::runner::Runner;
use crate::sandbox::Setup;
use crate::spec::InstanceSpec;
use crate::{Compiler, KnownTables, TransformConfig};

pub struct Stage {
    pub needs_full: Vec<TableName>,
    /// The tables that go into the plugin and that come out of it, as far as is known at start.
    pub input_tables: BTreeSet<TableName>,
    pub output_tables: BTreeSet<TableName>,
    pub input: StageInput,
    pub declarations: Declarations,
    /// The key of each table that comes out.
    pub keys: BTreeMap<TableName, Vec<String>>,
    /// It gives some table other keys.
    pub rekeys: bool,
    pub digest: ChainDigest,
    runner: Runner,
    on_error: OnError,
    key_netter: KeyNetter,
    record: TransformRecord,
}

/// The checkpoint's records of the transforms, as they concern one stage.
pub struct StoredTransforms<'p> {
    records: &'p [TransformRecord],
    /// The transforms before this stage have changed since its state was written.
    upstream_changed: bool,
    upstream_digest: ChainDigest,
}

impl<'p> StoredTransforms<'p> {
    pub fn new(name: &str, upstream: &[Stage], records: &'p [TransformRecord]) -> Self {
        let has_state =
            |record: &TransformRecord| record.name == name && record.fingerprint.is_some();
        let upstream_changed = records.iter().position(has_state).is_some_and(|index| {
            index != upstream.len()
                || !upstream.iter().zip(records).all(|(stage, record)| stage.record.same_as(record))
        });
        let upstream_digest = upstream.last().map(|stage| stage.digest.clone()).unwrap_or_default();
        Self { records, upstream_changed, upstream_digest }
    }
}

impl Stage {
    /// Starts the transform, and turns `tables` into those that come out of it.
    pub fn start(
        compiler: &mut Compiler,
        index: usize,
        config: &TransformConfig,
        tables: &mut KnownTables,
        StoredTransforms { records, upstream_changed, upstream_digest }: StoredTransforms,
        store: &Store,
    ) -> Result<Self> {
        let (inputs, mut selector) = (tables.names(), config.tables.clone());
        selector.bind(&inputs.iter().collect::<Vec<_>>(), tables.complete)?;
        let (takes, passing): (BTreeSet<_>, _) =
            inputs.into_iter().partition(|name| selector.takes(&name.schema, &name.table));
        let mut record = record_of(config)?;
        let unchanged = record.unchanged_in(records);
        if let Some(TransformRecord { inferred, note, .. }) = unchanged {
            (record.inferred, record.note) = (inferred.clone(), note.clone());
        }

        let TransformConfig { location, name, limits, .. } = config;
        let locate =
            |error: anyhow::Error| location.locate(error.context(format!("transform {name}")));
        let plugin = compiler.compile(&config.module, limits).map_err(locate)?;
        let folder = Arc::<Path>::from(store.folder());
        let digest = digest_of(&upstream_digest, &record);
        let taken = tables.shapes.iter().filter(|shape| takes.contains(&shape.name));
        let lines = shape_lines(taken, (&compiler.former_columns, &digest), upstream_changed)?;
        let files = config.files.iter().map(|(name, file)| (name.clone(), file.bytes.to_vec()));
        let note = record.note.clone().map(|note| (NOTE_FILE.into(), note.into()));
        let setup = Setup {
            config: config.config.clone(),
            files: files.chain(note).collect(),
            tables: lines,
            tables_complete: tables.complete,
        };
        let input_shapes: TableShapes = tables.shapes.iter().collect();
        let spec =
            Arc::new(InstanceSpec { plugin, setup, limits: *limits, tables: selector, folder });

        // A trial on empty state finds mistakes in the config. If nothing has been edited, it may
        // instead fail on DDL that the stored state has already applied, so the trial is repeated
        // on that state. Neither trial's writes are stored.
        let may_depend_on_state =
            !upstream_changed && unchanged.is_some_and(|record| record.fingerprint.is_some());
        let try_shapes = |shapes: &[Shape]| {
            let with = |state| trial_run(&spec, shapes, &record.inferred, state, None);
            match with(PluginState::for_host(store.clone(), "trial")) {
                Err(_) if may_depend_on_state => with(PluginState::new(store.clone(), name)),
                outputs => outputs,
            }
        };
        let (trial, shapes) = try_shapes(&tables.shapes).map_err(locate)?;
        let rekeys = !trial.instance.sandbox().output.metadata.rekeyed.is_empty();
        drop(trial);
        tables.shapes = shapes;
        if !tables.initial_shapes.is_empty() {
            tables.initial_shapes = try_shapes(&tables.initial_shapes).map_err(locate)?.1;
        }
        tables.complete &= config.stock.is_some();

        let log = Some(PluginLog::new(name, limits.log_rate));
        let (mut runner, traits) = Runner::start(spec, log, &record.inferred).map_err(locate)?;
        runner.instance.sandbox_mut().state =
            traits.stateful.then(|| PluginState::new(store.clone(), name));
        record.fingerprint = traits.stateful.then_some(traits.fingerprint);
        if traits.stateful && config.on_error == OnError::DeadLetter {
            let location = location.of("on_error");
            warn!(
                "{location}: {name} keeps state, which must miss no event, so a fault in it stops the run"
            );
        }
        let input = StageInput {
            transform: name.clone(),
            location: location.clone(),
            selector: runner.spec.tables.clone(),
            hiding: runner.instance.sandbox().output.hiding.clone(),
            tables: input_shapes.clone(),
            expected: input_shapes,
            unchecked: Vec::new(),
        };
        let needs_full = traits.needs_full.iter();
        Ok(Self {
            needs_full: needs_full.map(|(schema, table)| TableName::new(schema, table)).collect(),
            output_tables: &tables.names() - &passing,
            input_tables: takes,
            keys: tables
                .shapes
                .iter()
                .map(|shape| (shape.name.clone(), shape.key.clone()))
                .collect(),
            rekeys,
            digest,
            input,
            declarations: runner.instance.sandbox().output.declarations.clone(),
            runner,
            on_error: if traits.stateful { OnError::Stop } else { config.on_error },
            key_netter: KeyNetter::new(PluginState::for_host(
                store.clone(),
                &format!("keys {index}"),
            )),
            record,
        })
    }

    /// The shapes that these would become, given the stored state, which is left as it is.
    pub fn check_shapes(&self, shapes: &[Shape], store: &Store) -> Result<Vec<Shape>> {
        let TransformRecord { name, inferred, .. } = &self.record;
        let (spec, state) = (&self.runner.spec, PluginState::new(store.clone(), name));
        output_shapes(
            spec,
            shapes,
            inferred,
            state,
            Some(PluginLog::new(name, spec.limits.log_rate)),
        )
        .with_context(|| format!("transform {name}"))
    }

    /// Like [`Self::check_shapes`], with empty state and no log.
    pub fn try_shapes(&self, shapes: &[Shape], store: &Store) -> Result<Vec<Shape>> {
        let state = PluginState::for_host(store.clone(), "trial");
        output_shapes(&self.runner.spec, shapes, &self.record.inferred, state, None)
    }

    /// Like [`Self::try_shapes`] for one table. Outputs that get another key are marked `rekeyed`.
    pub fn try_table(&self, shape: &Shape, store: &Store) -> Result<Vec<Shape>> {
        let (shapes, state) =
            (std::slice::from_ref(shape), PluginState::for_host(store.clone(), "trial"));
        let (mut runner, mut outputs) =
            trial_run(&self.runner.spec, shapes, &self.record.inferred, state, None)?;
        let rekeyed = &runner.instance.sandbox_mut().output.metadata.rekeyed;
        for shape in &mut outputs {
            shape.rekeyed = rekeyed.get(&shape.name.schema, &shape.name.table).is_some();
        }
        Ok(outputs)
    }

    /// Empties the plugin's state, and restarts the plugin to drop its caches.
    pub fn clear_state(&mut self) -> Result<()> {
        let Some(state) = &mut self.runner.instance.sandbox_mut().state else { return Ok(()) };
        state.clear(&[], None);
        state.accept();
        state.begin()?;
        let metadata = self.runner.instance.sandbox().output.metadata.clone();
        self.runner.replace_instance(metadata)
    }

    /// Before the first batch, takes over the same transform's inferred shapes and note from
    /// another chain.
    pub fn inherit(&mut self, earlier: &[TransformRecord]) -> Result<()> {
        let Some(TransformRecord { inferred, note, .. }) = self.record.unchanged_in(earlier) else {
            return Ok(());
        };
        let output = &mut self.runner.instance.sandbox_mut().output;
        output.restore_inferred(inferred);
        if *note == self.record.note {
            return Ok(());
        }
        output.metadata_mut().note.clone_from(note);
        let metadata = output.metadata.clone();
        self.runner.replace_instance(metadata)
    }

    pub fn process(
        &mut self,
        (sequence, is_split): (u64, bool),
        input: &Spool,
        dead_letters: &mut DeadLetters,
    ) -> Result<Spool> {
        self.states().try_for_each(PluginState::begin)?;
        self.input.add_shapes(input.shapes());
        let output = match self.on_error {
            OnError::Stop => self.runner.run(input).and_then(|mut output| {
                output.absorb(self.runner.end_batch(is_split)?).map(|()| output)
            }),
            OnError::DeadLetter => self.runner.run_with_dead_letters(input, &mut |event, cause| {
                dead_letters.add(
                    sequence,
                    RejectedBy::Transform(self.record.name.clone()),
                    event,
                    cause,
                )
            }),
        };
        let output = output.and_then(|output| self.net_keys(output));
        output.with_context(|| format!("transform {}", self.record.name))
    }

    /// Like `process`, for a transform with no dead letters. `send` gets output as soon as it is ready.
    pub fn process_parts(
        &mut self,
        (parts, is_split): (impl Iterator<Item = Spool>, bool),
        mut send: impl FnMut(Spool),
    ) -> Result<()> {
        let process = || {
            self.states().try_for_each(PluginState::begin)?;
            let [mut earlier, mut held] =
                [(); 2].map(|()| Spool::new(self.runner.spec.folder.clone()));
            for part in parts {
                self.input.add_shapes(part.shapes());
                let output = self.runner.run_after(&earlier, &part)?;
                // Only a stateful plugin needs the earlier parts to reproduce a failure.
                if self.fingerprint().is_some() {
                    earlier.absorb(part)?;
                }
                // Changes to rekeyed tables are netted, which needs whole transactions.
                match self.runner.instance.sandbox().output.metadata.rekeyed.is_empty() {
                    true => send(output),
                    false => held.absorb(output)?,
                }
            }
            held.absorb(self.runner.end_batch(is_split)?)?;
            self.net_keys(held).map(|netted| netted.into_parts().into_iter().for_each(send))
        };
        process().with_context(|| format!("transform {}", self.record.name))
    }

    /// Whether the latest batch's output would differ if the batch had ended elsewhere.
    pub fn depends_on_batch_end(&self) -> bool {
        self.runner.has_ended_within_snapshot
    }

    pub fn take_usage(&mut self) -> (u64, Duration) {
        std::mem::take(&mut self.runner.instance.usage)
    }

    pub fn uses_dead_letters(&self) -> bool {
        self.on_error == OnError::DeadLetter
    }

    pub fn states(&mut self) -> impl Iterator<Item = &mut PluginState> {
        self.runner
            .instance
            .sandbox_mut()
            .state
            .iter_mut()
            .chain([&mut self.key_netter.key_holders])
    }

    fn net_keys(&mut self, mut output: Spool) -> Result<Spool> {
        let rekeyed = &self.runner.instance.sandbox().output.metadata.rekeyed;
        if !rekeyed.is_empty() {
            self.key_netter.net_keys(&mut output, rekeyed)?;
        }
        Ok(output)
    }

    pub fn name(&self) -> &str {
        &self.record.name
    }

    pub fn tables(&self) -> &TableSelector {
        &self.runner.spec.tables
    }

    pub fn fingerprint(&self) -> Option<&str> {
        self.record.fingerprint.as_deref()
    }

    /// Whether the two would give the same output.
    pub fn same_as(&self, other: &Self) -> bool {
        let has_same_state = self.record.fingerprint == other.record.fingerprint
            && (self.fingerprint().is_none() || self.name() == other.name());
        has_same_state && self.record.same_as(&other.record)
    }

    pub fn is_stock(&self) -> bool {
        self.record.stock.is_some()
    }

    pub fn record(&self) -> TransformRecord {
        let output = &self.runner.instance.sandbox().output;
        let note = output.metadata.note.clone().or_else(|| self.record.note.clone());
        TransformRecord { inferred: output.inferred(), note, ..self.record.clone() }
    }
}

fn shape_lines<'s>(
    shapes: impl Iterator<Item = &'s Shape>,
    (former_columns, transform): (&FormerColumns, &ChainDigest),
    upstream_changed: bool,
) -> Result<String> {
    let mut lines = String::new();
    for mut shape in shapes.cloned() {
        let lost = former_columns.restore(transform, &mut shape);
        let mut event = Event::of_shape(&shape)?;
        lost.iter().try_for_each(|lost| event.set_lost_columns(lost))?;
        if upstream_changed {
            event.set_changed_upstream();
        }
        event.write_line(&mut lines);
    }
    Ok(lines)
}

/// Runs shapes through a throwaway instance.
fn output_shapes(
    spec: &Arc<InstanceSpec>,
    shapes: &[Shape],
    inferred: &[Shape],
    state: PluginState,
    log: Option<PluginLog>,
) -> Result<Vec<Shape>> {
    Ok(trial_run(spec, shapes, inferred, state, log)?.1)
}

fn trial_run(
    spec: &Arc<InstanceSpec>,
    shapes: &[Shape],
    inferred: &[Shape],
    mut state: PluginState,
    log: Option<PluginLog>,
) -> Result<(Runner, Vec<Shape>)> {
    let (mut runner, traits) = Runner::start(spec.clone(), None, inferred)?;
    state.begin()?;
    let sandbox = runner.instance.sandbox_mut();
    (sandbox.state, sandbox.log) = (traits.stateful.then_some(state), log);
    let output = runner.run(&Spool::of_shapes(shapes, &spec.folder)?)?;
    let by_name = output.shapes().iter().map(|shape| (&shape.name, shape.clone()));
    Ok((runner, by_name.collect::<BTreeMap<_, _>>().into_values().collect()))
}

fn record_of(config: &TransformConfig) -> Result<TransformRecord> {
    let mut inputs = Sha256::new_with_prefix(&config.tables.text);
    for (name, contents) in &config.files {
        inputs.update(Sha256::digest(name));
        inputs.update(hex::decode(&contents.sha256)?);
    }
    Ok(TransformRecord {
        name: config.name.clone(),
        stock: config.stock.clone(),
        module_sha256: config.module.sha256.clone(),
        config: config.config.clone(),
        inputs_sha256: hex::encode(inputs.finalize()),
        fingerprint: None,
        inferred: Vec::new(),
        note: None,
    })
}
