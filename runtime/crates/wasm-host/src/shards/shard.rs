//! One further instance of a plugin, whose calls change nothing outside it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use cdc_core::event::TableShapes;
use cdc_store::PluginState;
use plugin_sdk::Event;
use plugin_sdk::index::IndexedText;

use super::load::with_cpu_time;
use super::split::{ShardInput, ShardOutput};
use crate::instance::Instance;
use crate::limits::Limits;
use crate::log::PluginLog;
use crate::output::OutputMetadata;
use crate::spec::InstanceSpec;
use crate::state_overlay::{Accesses, StateOverlay};

/// What the shards have from the main instance while they process a piece.
pub struct ShardContext<'c> {
    pub spec: &'c InstanceSpec,
    pub shapes: &'c TableShapes,
    pub metadata: Arc<OutputMetadata>,
    pub state: Option<Arc<PluginState>>,
    pub log: Option<PluginLog>,
    pub limits: Limits,
}

/// It starts with its first events, and again after a failure or a change of the output's shapes.
#[derive(Default)]
pub struct Shard(Option<Instance>);

pub struct Processed {
    pub output: ShardOutput,
    pub accesses: Option<Accesses>,
    pub usage: (u64, Duration),
    pub cpu_time: Duration,
}

impl Shard {
    pub fn process(&mut self, input: ShardInput, context: &ShardContext) -> Result<Processed> {
        let is_current = |instance: &Instance| {
            Arc::ptr_eq(&instance.sandbox().output.metadata, &context.metadata)
        };
        let mut instance = self.0.take().filter(is_current).map_or_else(|| start(context), Ok)?;
        let (overlay, cpu_time) = with_cpu_time(|| call(&mut instance, input, context));
        let accesses = overlay?.map(StateOverlay::into_accesses);
        // Later shards would have to know of it.
        ensure!(is_current(&instance), "it has changed a table's shape");
        let (usage, output) =
            (std::mem::take(&mut instance.usage), &mut instance.sandbox_mut().output);
        let bookmark_offsets = std::mem::take(&mut output.bookmark_offsets);
        let output = ShardOutput { events: output.take(), bookmark_offsets };
        ensure!(
            output.bookmark_offsets.last().copied().unwrap_or(0) == output.events.bytes(),
            "it holds its output back until the end of the call"
        );
        self.0 = Some(instance);
        Ok(Processed { output, accesses, usage, cpu_time })
    }
}

fn start(context: &ShardContext) -> Result<Instance> {
    let ShardContext { spec, shapes, metadata, log, .. } = context;
    let (mut instance, mut input) =
        (spec.start(None, &[], metadata.note.as_deref())?.0, ShardInput::default());
    for shape in
        shapes.iter().filter(|shape| spec.tables.takes(&shape.name.schema, &shape.name.table))
    {
        Event::of_shape(shape)?.write_line(&mut input.lines.text);
    }
    if let Some(overlay) = call(&mut instance, input, context)? {
        ensure!(overlay.changes_nothing()?, "its tables' shapes change its state each time");
    }
    instance.usage = Default::default();
    let sandbox = instance.sandbox_mut();
    ensure!(sandbox.output.metadata.agrees_with(metadata), "a new instance gives other shapes");
    drop(sandbox.output.take());
    (sandbox.output.metadata, sandbox.log) = (metadata.clone(), log.clone());
    Ok(instance)
}

fn call(
    instance: &mut Instance,
    input: ShardInput,
    context: &ShardContext,
) -> Result<Option<StateOverlay>> {
    let sandbox = instance.sandbox_mut();
    sandbox.limits = context.limits;
    sandbox.overlay = context.state.clone().map(StateOverlay::new);
    sandbox.output.bypassed.resize_with(input.bookmarks, IndexedText::default);
    if !input.lines.text.is_empty() {
        instance.process(input.lines, input.events).map_err(|(fault, _)| anyhow!(fault.cause))?;
    }
    Ok(instance.sandbox_mut().overlay.take())
}
