//! Shares a slow plugin's rows among further instances, its shards, which run on as many cores.
//!
//! What the shards give counts only if it is what the main instance would have given. After a fault, a
//! new shape or a conflict in the state, all of it is dropped, and the main instance gets the events.

mod load;
mod placement;
mod shard;
mod split;

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use cdc_core::event::TableShapes;
use plugin_sdk::Declarations;
use plugin_sdk::names::TablePattern;
use rayon_core::ThreadPool;
use tracing::{debug, info};

use self::load::Load;
pub use self::load::with_cpu_time;
use self::placement::Placer;
use self::shard::{Processed, Shard, ShardContext};
use self::split::{Order, ShardInput, split};
use crate::instance::Instance;
use crate::limits::Limits;
use crate::sandbox::{Sandbox, Traits};
use crate::spec::InstanceSpec;
use crate::state_overlay::Accesses;
use crate::thread_pool::start_pool;

/// A shard's output waits in memory until it is merged.
const MAX_OUTPUT: ByteSize = ByteSize::mib(16);

pub struct Shards {
    spec: Arc<InstanceSpec>,
    pub load: Load,
    placer: Placer,
    shards: Vec<Shard>,
    /// For all shards but the first, which runs on the caller's thread.
    threads: Option<ThreadPool>,
    /// The greatest count that the log has told of.
    logged_count: usize,
}

impl Shards {
    /// None if the plugin needs all its events in one instance.
    pub fn new(
        spec: &Arc<InstanceSpec>,
        traits: &Traits,
        declared: &Declarations,
    ) -> Result<Option<Self>> {
        let (is_safe, fixed_count) =
            (declared.shards && !declared.transactions, spec.limits.instances);
        // A plugin that has not said so may remember earlier rows, so only the user can vouch for it.
        if !is_safe && fixed_count.is_none_or(|count| count == 1) {
            return Ok(None);
        }
        ensure!(
            is_safe || !traits.stateful,
            "its state needs all rows in one instance, so take out limits.instances"
        );
        let broadcast = declared.broadcast.iter().map(|pattern| TablePattern::parse(pattern));
        let placer = Placer::new(traits.stateful.then(|| broadcast.collect()).transpose()?);
        let (spec, load) = (spec.clone(), Load::new(fixed_count));
        Ok(Some(Self { spec, load, placer, shards: Vec::new(), threads: None, logged_count: 1 }))
    }

    /// Must precede any event for the main instance that can make a cache stale, as a shape does.
    pub fn stop(&mut self) {
        self.shards.clear();
        self.placer.forget_tables();
    }

    /// Gives the main instance the output and the writes of a piece that has no shape. If it returns
    /// false, it has given nothing.
    pub fn try_process(
        &mut self,
        piece: (&str, &[u32]),
        main: &mut Instance,
        shapes: &TableShapes,
    ) -> Result<bool> {
        // Each may grow to twice the main one's size, and together they stay within the limit.
        let room = self.spec.limits.memory.as_u64() / 2 / main.sandbox().memory_used.max(1);
        let wanted = self.load.wanted_count().min(room.try_into()?);
        let count = wanted.min(self.load.useful_count(piece.0.len()));
        if wanted < 2 || (count < 2 && self.shards.is_empty()) {
            self.shards.clear();
            return Ok(false);
        }
        let Some(lines) = self.placer.place(piece, &self.spec, shapes)? else {
            self.stop();
            return Ok(false);
        };
        if count < 2 {
            return Ok(false);
        }
        self.shards.resize_with(self.shards.len().clamp(count, wanted), Shard::default);
        let (inputs, order) = split(&lines, count);
        let outcome = self.process(inputs, main, shapes)?;
        self.load.record_outcome(outcome.is_err());
        let name = main.sandbox().log.as_ref().map_or("", |log| &log.name);
        match outcome {
            Ok(processed) => {
                if count > self.logged_count {
                    info!("transform {name} shares its rows among {count} instances");
                    self.logged_count = count;
                }
                self.load.record(piece.0.len(), processed.iter().map(|shard| shard.cpu_time).sum());
                commit(processed, &order, main).map(|()| true)
            }
            Err(cause) => {
                debug!("transform {name} goes on with one instance for a while: {cause:#}");
                self.stop();
                Ok(false)
            }
        }
    }

    /// The inner error is a failure of the shards alone.
    fn process(
        &mut self,
        inputs: Vec<ShardInput>,
        main: &mut Instance,
        shapes: &TableShapes,
    ) -> Result<Result<Vec<Processed>>> {
        let threads = match &self.threads {
            Some(threads) => threads,
            None => self.threads.insert(start_pool("shard", self.load.max_count() - 1)?),
        };
        let main = main.sandbox_mut();
        let context = ShardContext {
            spec: &self.spec,
            shapes,
            metadata: main.output.metadata.clone(),
            state: main.state.take().map(Arc::new),
            log: main.log.clone(),
            limits: share_of(self.spec.limits, self.shards.len()),
        };
        let mut outcomes = Vec::from_iter(inputs.iter().map(|_| None));
        threads.in_place_scope(|scope| {
            let (context, work) = (&context, self.shards.iter_mut().zip(inputs).zip(&mut outcomes));
            let mut jobs = work.map(|((shard, input), outcome)| {
                move || *outcome = Some(shard.process(input, context))
            });
            let first = jobs.next();
            jobs.for_each(|job| scope.spawn(|_| job()));
            first.into_iter().for_each(|job| job());
        });
        let take_back = |state| Arc::into_inner(state).context("a shard has kept the state");
        main.state = context.state.map(take_back).transpose()?;
        let processed = outcomes.into_iter().flatten().collect::<Result<Vec<_>>>();
        Ok(processed.and_then(|processed| check_writes(&processed, main).map(|()| processed)))
    }
}

/// Together the shards stay within the plugin's limits.
fn share_of(limits: Limits, count: usize) -> Limits {
    let share = |size: ByteSize| ByteSize(size.as_u64() / count as u64);
    Limits { memory: share(limits.memory), output: share(limits.output).min(MAX_OUTPUT), ..limits }
}

fn check_writes(processed: &[Processed], main: &Sandbox) -> Result<()> {
    let Some(state) = &main.state else { return Ok(()) };
    let accesses = processed.iter().flat_map(|shard| &shard.accesses);
    let bytes = state.batch_bytes() + accesses.clone().map(Accesses::most_bytes).sum::<usize>();
    // Only the main instance can name the event that passes the limit.
    ensure!(bytes as u64 <= main.limits.state_writes.as_u64(), "it is near limits.state_writes");
    ensure!(!Accesses::conflict(accesses), "rows with different keys use the same state");
    Ok(())
}

fn commit(processed: Vec<Processed>, order: &Order, main: &mut Instance) -> Result<()> {
    let mut outputs = Vec::new();
    for Processed { output, accesses, usage: (events, time), .. } in processed {
        main.usage = (main.usage.0 + events, main.usage.1 + time);
        if let Some(accesses) = accesses {
            main.sandbox_mut()
                .write_state(accesses.writes())
                .map_err(|error| anyhow!("{error:#}"))?;
        }
        outputs.push(output);
    }
    let output = &mut main.sandbox_mut().output;
    output.reserve(outputs.iter().map(|shard| shard.events.bytes()).sum());
    order.merge(&outputs, |line| output.push_validated(line))
}
