//! Holds rows that a source needs to make sense of its log, as of the source's position.

use std::sync::Arc;

use anyhow::Result;
use cdc_core::config::SourceName;
use cdc_core::delta::StateDelta;
use cdc_core::spill::scratch_folder;
use tempfile::TempDir;

use crate::state::Entry;
use crate::store::HOST_STATE_PREFIX;
use crate::{PluginState, Store, Transaction};

const NAME: &str = "row-cache";
/// For the rows that were used last.
const MEMORY_BYTES: usize = 16 << 20;

/// A sorted map. The writes of a batch are stored with that batch, in the backlog's transaction, so
/// a restart finds the map exactly as it was at the position.
///
/// The default is for a run with no backlog. It lives in a temporary folder from its first use.
#[derive(Default)]
pub struct RowCache(Option<OpenCache>);

struct OpenCache {
    state: PluginState,
    store: Store,
    sequence: u64,
    /// Whether the present batch has used it. A view that stayed open would keep merged runs on disk.
    has_begun: bool,
    scratch: Option<TempDir>,
}

impl RowCache {
    pub fn open(store: Store) -> Result<Self> {
        OpenCache::new(store, NAME, None).map(Some).map(Self)
    }

    /// That of one of several sources, in the same store. A new one forgets what an earlier source
    /// of its name has left.
    pub fn of_source(&self, source: &SourceName, is_new: bool) -> Result<Self> {
        let Some(OpenCache { store, .. }) = &self.0 else { return Ok(Self::default()) };
        let name =
            if source.is_empty() { NAME.into() } else { format!("{NAME}/{}", source.as_str()) };
        let opened = OpenCache::new(store.clone(), &name, None)?;
        let (has_rows, mut cache) = (opened.sequence > 0, Self(Some(opened)));
        if is_new && has_rows {
            cache.state()?.clear(&[], None);
        }
        Ok(cache)
    }

    pub fn get(&mut self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.state()?.get(key)
    }

    /// With no value, it removes the key.
    pub fn set(&mut self, key: Vec<u8>, value: Option<Vec<u8>>) -> Result<()> {
        self.state().map(|state| state.set(&key, value.as_deref()))
    }

    /// Removes the keys from `start` up to `end`, which stays.
    pub fn clear(&mut self, start: Vec<u8>, end: Vec<u8>) -> Result<()> {
        self.state().map(|state| state.clear(&start, Some(&end)))
    }

    /// The first entries from `start` up to `end`. Only an empty result says that there are no more.
    pub fn scan(&mut self, start: &[u8], end: &[u8], limit: usize) -> Result<Vec<Entry>> {
        self.state()?.scan(start, Some(end), limit)
    }

    /// The memory that the present batch's writes take.
    pub fn batch_bytes(&self) -> usize {
        self.0.as_ref().map_or(0, |cache| cache.state.batch_bytes())
    }

    /// Gives the writes that the backlog must store with the batch.
    pub fn end_batch(&mut self) -> Result<Option<Arc<StateDelta>>> {
        let Some(cache) = self.0.as_mut().filter(|cache| cache.has_begun) else { return Ok(None) };
        (cache.has_begun, cache.sequence) = (false, cache.sequence + 1);
        cache.state.accept();
        let delta = cache.state.seal(cache.sequence)?;
        cache.state.trim_cache(MEMORY_BYTES);
        match delta {
            Some(delta) if cache.scratch.is_some() => {
                cache.store.write(|transaction| store_in(transaction, &delta)).map(|()| None)
            }
            delta => Ok(delta),
        }
    }

    fn state(&mut self) -> Result<&mut PluginState> {
        let cache = match &mut self.0 {
            Some(cache) => cache,
            none => {
                let scratch = scratch_folder()?;
                none.insert(OpenCache::new(Store::open(scratch.path())?, NAME, Some(scratch))?)
            }
        };
        if !cache.has_begun {
            cache.state.begin()?;
            cache.has_begun = true;
        }
        Ok(&mut cache.state)
    }
}

impl OpenCache {
    fn new(store: Store, name: &str, scratch: Option<TempDir>) -> Result<Self> {
        let mut state = PluginState::for_host(store.clone(), name);
        state.sequence_key = format!("{name}-sequence");
        let sequence = store.get(&state.sequence_key)?.unwrap_or(0);
        Ok(Self { state, store, sequence, has_begun: false, scratch })
    }
}

pub(super) fn store_in(transaction: &Transaction, delta: &StateDelta) -> Result<()> {
    Store::apply_in(transaction, delta)?;
    Store::put_in(
        transaction,
        &format!("{}-sequence", delta.owner.trim_start_matches(HOST_STATE_PREFIX)),
        &delta.sequence,
    )
}
