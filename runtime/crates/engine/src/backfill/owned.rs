//! Decides which of a target's extra rows this pipeline has written, and so may remove.

use anyhow::{Context, Result, ensure};
use cdc_sink_kit::ownership::{KeyList, TargetWriter, WrittenKeys};
use cdc_sink_kit::{Route, Sink, TargetReader, TransientError};
use cdc_store::Store;
use plugin_sdk::Shape;

use super::compare::Comparison;
use super::expected::TableSnapshot;
use crate::executor::Executor;

/// The pipeline that a target is compared for.
pub struct Owner<'o> {
    pub pipeline: &'o str,
    /// Has the keys that it has written. None where the state folder is lost.
    pub store: Option<&'o Store>,
    /// With `--take-over`, the pipelines that are no longer used.
    pub take_over: Option<&'o [String]>,
    /// Workers keep none, and remove only the keys that their topics name.
    pub keeps_keys: bool,
}

pub enum Owned {
    /// Every row in the sink's scope.
    All,
    /// The rows that have these keys. Each list comes with a view that spells them as the target does.
    Written(Vec<(WrittenKeys, KeyList, Box<dyn TargetReader>)>),
}

impl Owner<'_> {
    pub fn comparison<'s>(
        &self,
        table: &'s TableSnapshot,
        (route, sink): (&'s Route, &dyn Sink),
        executor: &Executor,
    ) -> Result<Comparison<'s>> {
        let (policy, shape) = (&route.policy, &table.shape);
        let reader = executor.block_on(sink.reader(&policy.target_shape(shape)?))?;
        let others = reader.iter().flat_map(|reader| self.other_writers(&**reader));
        let others: Vec<String> = others.map(|writer| writer.pipeline).collect();
        check_topic_is_unshared(route, shape, &others)?;
        let is_sole_owner = others.is_empty() && (self.take_over.is_some() || !self.keeps_keys);
        let owns_all = |reader: &dyn TargetReader| {
            is_sole_owner
                || policy.owned_scope.is_some()
                || route.is_changelog
                || reader.has_only_rows_of(self.pipeline)
        };
        let owned = match reader.as_deref().is_none_or(owns_all) {
            true => Owned::All,
            false => self.written(route, sink, shape, executor)?,
        };
        Ok(Comparison { table, policy, reader, owned, others })
    }

    /// Refuses a target in which repair would remove the rows of a pipeline that is still used.
    pub fn check_writers(
        &self,
        route: &Route,
        shape: &Shape,
        reader: &dyn TargetReader,
    ) -> Result<()> {
        let (others, target) = (self.other_writers(reader), target_name(route, shape)?);
        let is_shareable = self.take_over.is_none() || route.policy.owned_scope.is_some();
        let names: Vec<String> = others.iter().map(|writer| writer.pipeline.clone()).collect();
        check_topic_is_unshared(route, shape, &names)?;
        if route.is_changelog && self.take_over.is_none() {
            let checkpoint = self.store.map(Store::checkpoint).transpose()?.flatten();
            let record = checkpoint.as_ref().and_then(|saved| saved.sinks.get(&route.name));
            ensure!(
                record.is_some_and(|record| record.targets.contains(&target)),
                "the topic {target} was written with another state folder. If that is another \
                 pipeline's, such as another shard's, set another `topic`. If it was this one's, run \
                 this again with --take-over, which deletes each row that the source does not have"
            );
        }
        let (names, policy) = (names.join(","), &route.policy);
        ensure!(
            is_shareable || others.is_empty(),
            "the pipeline {names} writes to {target} too, and --take-over would remove its rows. If \
             it is no longer used, say so with --take-over={names}"
        );
        TargetWriter::new(self.pipeline, policy).check_no_overlap(&others, &target)
    }

    fn other_writers(&self, reader: &dyn TargetReader) -> Vec<TargetWriter> {
        let replaced = self.take_over.unwrap_or_default();
        let mut others = reader.writers();
        others.retain(|other| other.is_other_than(self.pipeline, replaced));
        others
    }

    fn written(
        &self,
        route: &Route,
        sink: &dyn Sink,
        shape: &Shape,
        executor: &Executor,
    ) -> Result<Owned> {
        let (target, mut lists) = (target_name(route, shape)?, Vec::new());
        let found = self.store.map(|store| WrittenKeys::find(store, &route.name, &target));
        let Some(keys) = found.transpose()?.flatten() else { return Ok(Owned::Written(lists)) };
        let (current, mut reordered) = (&keys.record.current, keys.record.current.shape.clone());
        // An index's ids follow the order of the key's columns, and may have been rebuilt.
        reordered.key.sort_by_key(|name| shape.key.iter().position(|part| part == name));
        let reordered = (reordered != current.shape).then_some((current, reordered));
        let as_written =
            keys.record.former.iter().chain([current]).map(|list| (list, list.shape.clone()));
        for (list, mut key_shape) in as_written.chain(reordered) {
            key_shape.name = shape.name.clone();
            match executor.block_on(sink.reader(&key_shape)) {
                Ok(reader) => {
                    lists.extend(reader.map(|reader| (keys.clone(), list.clone(), reader)))
                }
                // The target no longer has that key, so no row can be found by it.
                Err(error) if list.shape.key != shape.key && !error.is::<TransientError>() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Owned::Written(lists))
    }
}

impl Owned {
    /// Gives each written key as the target's images have it.
    pub fn each_key(&self, mut visit: impl FnMut(&str) -> Result<()>) -> Result<()> {
        let Self::Written(lists) = self else { return Ok(()) };
        for (keys, list, reader) in lists {
            for page in keys.pages(list) {
                page?.iter().try_for_each(|key| visit(&reader.comparable_row(key).key))?;
            }
        }
        Ok(())
    }
}

/// No keys are kept for a topic, so all its rows are taken for the pipeline's.
fn check_topic_is_unshared(route: &Route, shape: &Shape, others: &[String]) -> Result<()> {
    ensure!(
        others.is_empty() || !route.is_changelog,
        "the pipeline {} writes to the target of {} too, and its rows would count as extra. Give \
         each its own, or if that pipeline is no more, delete the target",
        others.join(", "),
        shape.name
    );
    Ok(())
}

pub fn target_name(route: &Route, shape: &Shape) -> Result<String> {
    Ok(route.target_of.as_ref().context("the sink has no targets")?(shape)?.name)
}
