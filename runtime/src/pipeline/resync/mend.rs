//! Puts a shadow's state in the live one's place, and then brings the targets to its mirror.
//!
//! The new checkpoint names the mirror until that is done, so after a crash the next run goes on.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use plugin_sdk::{Event, Op, TableName};
use tokio::runtime::Runtime;
use tracing::info;

use super::compare::{Difference, Subject};
use super::mirror::{self, ASKED, Extent, Mirror, TAIL, Table};
use super::shadow::Shadow;
use crate::checkpoint::{Checkpoint, DeadLetters, SharedLetters, SinkRecord, Store};
use crate::event::{Batch, Mark, Permit, Spool};
use crate::monitor::Status;
use crate::pipeline::control::Held;
use crate::pipeline::resume::Standing;
use crate::pipeline::router::Router;
use crate::pipeline::{Parts, history};
use crate::plugin::Tables;
use crate::sink::{self, Delivery, History, Recipient, Route, Sink};
use crate::{RESYNC, crash};

/// Begins the name of a mirror's folder in the state folder.
const ROWS: &str = "rows-";
/// Of the rows in one transaction.
const BATCH_BYTES: usize = 16 << 20;

/// Gives the store that is now the live one.
pub fn switch(shadow: Shadow, live: &Held, folder: &Path) -> Result<Store> {
    let mut checkpoint = shadow.store.checkpoint()?.unwrap_or_default();
    let mark = checkpoint.mark.as_mut().context("the source has given nothing")?;
    if let Ok(old) = &live.store
        && let Ok(standing) = Standing::read(old)
    {
        // So that no copy of the old state can be taken for a later one.
        mark.sequence = mark.sequence.max(standing.horizon()) + 1;
        shadow.store.inherit_shapes(old)?;
    }
    let rows = format!("{ROWS}{}", uuid::Uuid::new_v4());
    shadow.mirror().seal()?;
    fs::rename(shadow.mirror().folder(), folder.join(&rows))?;
    checkpoint.unmended = Some(rows);
    shadow.store.save(&checkpoint, &[])?;

    // The old letters go only once what replaces them is sure to be written.
    let old_count = DeadLetters::rewrite(folder, Some(shadow.store.folder()), |_, _| true)?;
    crash::point("resync-ready");
    let store = shadow.store.clone().move_to(folder)?;
    Status::remove_from(folder);
    crash::point("resync-switched");
    let mut seen = HashSet::new();
    DeadLetters::rewrite(folder, None, |index, own| {
        (index >= old_count || !shadow.redoes(own)) && seen.insert(own.digest())
    })?;
    Ok(store)
}

/// Does nothing unless the checkpoint names a mirror.
pub fn finish(
    store: &Store,
    (parts, mode): (impl FnOnce() -> Result<Parts>, &'static str),
    runtime: &Runtime,
) -> Result<()> {
    let Some(mut checkpoint) = store.checkpoint()? else { return Ok(()) };
    let Some((rows, mark)) = checkpoint.unmended.take().zip(checkpoint.mark.clone()) else {
        return Ok(());
    };
    let folder = store.folder().join(rows);
    ensure!(
        folder.exists(),
        "{} is gone, with the rows of an unfinished resync; {RESYNC}",
        folder.display()
    );
    info!("bringing the targets into line");
    let (mirror, Parts { name, sinks, .. }) = (Mirror::open(&folder, None)?, parts()?);
    let shapes: Vec<_> = mirror.tables.values().map(|own| own.shape.clone()).collect();
    let (routes, sinks): (_, Vec<_>) = sinks.into_iter().unzip();
    let tables = Tables { shapes, opening: Vec::new(), complete: false };
    let mut router = Router::new(routes, &tables, &Checkpoint::default())?;
    router.admit(&tables.shapes)?;

    let letters = SharedLetters::open(store.folder(), mark.sequence)?;
    let (mut mark, mut records) = (mark, Vec::new());
    for (route, mut sink) in router.routes().iter().zip(sinks).filter(|(own, _)| own.has_targets())
    {
        let own = history(&name, mode, route, &checkpoint, store);
        let history = History { record: SinkRecord::default(), adopts: Some(mark.clone()), ..own };
        sink::persist(&route.name, || runtime.block_on(sink.open(history.clone())))?;
        let to = Recipient::new(route, letters.clone());
        let mut mender =
            Mender { mirror: &mirror, route, sink: &mut *sink, to, mark: &mut mark, runtime };
        let tables = || mirror.tables.values().filter(|own| route.keeps(&own.shape.name));
        mender.send_tail(tables())?;
        tables().filter(|own| own.extent != Extent::Tail).try_for_each(|own| mender.mend(own))?;
        let targets = router.seen.targets.get(&route.name).cloned().unwrap_or_default();
        records.push((route.name.clone(), SinkRecord { stored: sink.stored(), targets }));
    }
    checkpoint
        .stale
        .retain(|name| mirror.tables.get(name).is_some_and(|own| own.extent != Extent::Whole));
    (checkpoint.mark, checkpoint.sinks) = (Some(mark), records.into_iter().collect());
    crash::point("resync-mended");
    store.save(&checkpoint, &[])?;
    for entry in fs::read_dir(store.folder())?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(ROWS) {
            drop(fs::remove_dir_all(entry.path()));
        }
    }
    Ok(())
}

struct Mender<'m> {
    mirror: &'m Mirror,
    route: &'m Route,
    sink: &'m mut dyn Sink,
    to: Recipient,
    /// Of the latest batch.
    mark: &'m mut Mark,
    runtime: &'m Runtime,
}

impl Mender<'_> {
    /// Behind the shapes. Of a table that is compared, only a sink that keeps rows needs more than
    /// what the source has now.
    fn send_tail<'t>(&mut self, tables: impl Iterator<Item = &'t Table>) -> Result<()> {
        let mut events =
            Spool::of_shapes(tables.map(|own| &own.shape), &self.mirror.folder().into())?;
        let keeps_rows = self.route.policy.keeps_rows();
        self.mirror.events(TAIL, |table, line| {
            let is_needed = table.extent == Extent::Tail || (keeps_rows && table.has_plain_tail);
            if is_needed { events.push_line(line) } else { Ok(()) }
        })?;
        self.write(events, None)
    }

    fn mend(&mut self, table: &Table) -> Result<()> {
        let Self { mirror, route, runtime, .. } = *self;
        let (name, scratch) = (&table.shape.name, mirror.folder().into());
        let (differences, clears_way) = sink::persist(&route.name, || {
            let view = runtime.block_on(self.sink.view(&route.policy.shape(&table.shape)?))?;
            let mut subject = Subject { mirror, table, policy: &route.policy, view };
            let mut differences = subject.compare(mirror.folder(), runtime)?;
            if table.extent == Extent::Asked {
                differences.pick(true, |take| {
                    [ASKED, TAIL].into_iter().try_for_each(|list| {
                        mirror.events(list, |own, line| match own.shape.name == *name {
                            true => subject.keys(&Event::parse(line)?, take),
                            false => Ok(()),
                        })
                    })
                })?;
            }
            Ok((differences, subject.view.is_some_and(|own| own.must_clear_way())))
        })?;
        let (mut strays, mut extra, mut clears) = (Spool::new(scratch), 0, false);
        let mut rows = strays.take();
        differences.each(|difference| {
            extra += u64::from(matches!(difference, Difference::Extra(_)));
            clears |= clears_way && matches!(difference, Difference::Different(..));
            match difference {
                Difference::Different(..) if !clears_way => Ok(()),
                Difference::Extra(held) | Difference::Different(_, held) => {
                    strays.push_line(&serde_json::to_string(&held)?)
                }
                Difference::Missing(_) => Ok(()),
            }
        })?;
        // They go with the first rows that come, so the target is never empty in between.
        let mut strays = Some((name, strays));
        differences.each(|difference| {
            let (Difference::Missing(row) | Difference::Different(row, _)) = difference else {
                return Ok(());
            };
            rows.push_line(&mirror::event(Op::Create, name, &mirror.row(table, &row)?))?;
            if rows.bytes() >= BATCH_BYTES && !clears {
                self.write(rows.take(), strays.take())
            } else {
                Ok(())
            }
        })?;
        self.write(rows, strays)?;
        if table.extent == Extent::Whole {
            sink::persist(&route.name, || runtime.block_on(self.sink.mended(name)))?;
        }
        info!(
            "sink {}: in {name}, rows written: {}; removed: {extra}",
            route.name,
            differences.count - extra
        );
        Ok(())
    }

    fn write(&mut self, events: Spool, strays: Option<(&TableName, Spool)>) -> Result<()> {
        self.mark.sequence += 1;
        let batch = Batch {
            notes: Default::default(),
            mark: self.mark.clone(),
            events,
            silent: false,
            split: false,
            share: Default::default(),
            permit: Permit::default(),
        };
        let delivery =
            Delivery::new(&batch, &self.to, strays.as_ref().map(|(name, own)| (*name, own)));
        sink::persist(&self.route.name, || self.runtime.block_on(self.sink.write(&delivery)))?;
        crash::point("resync-written");
        Ok(())
    }
}
