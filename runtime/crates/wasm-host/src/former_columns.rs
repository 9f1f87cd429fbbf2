//! Remembers the columns that each transform has been given in this process.
//!
//! A backfill starts the transforms anew, perhaps after the source has dropped or renamed a column
//! that a config names. That name is no mistake, and a plugin that had kept running would go on.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use cdc_core::event::unite;
use cdc_store::TransformRecord;
use parking_lot::Mutex;
use plugin_sdk::{Shape, TableName};
use sha2::{Digest, Sha256};

/// Stands for a transform and all before it, since an edited chain must fit the tables as they are.
pub type ChainDigest = [u8; 32];

/// Clones refer to the same columns.
#[derive(Clone, Default)]
pub struct FormerColumns(Arc<Mutex<HashMap<ChainDigest, BTreeMap<TableName, Shape>>>>);

pub fn digest_of(upstream: &ChainDigest, record: &TransformRecord) -> ChainDigest {
    let TransformRecord { module_sha256, inputs_sha256, config, .. } = record;
    let parts = [module_sha256, inputs_sha256, config].into_iter();
    parts.fold(Sha256::new_with_prefix(upstream), Sha256::chain_update).finalize().into()
}

impl FormerColumns {
    /// Only for shapes that the leak guard has stored. A restored name no longer stops a plugin
    /// that hides it, so the guard must be able to tell where its values may have gone.
    pub fn remember(&self, transform: ChainDigest, shapes: Vec<Shape>) {
        let mut all = self.0.lock();
        shapes.into_iter().for_each(|shape| unite(all.entry(transform).or_default(), shape));
    }

    /// Adds the columns that the table has had for this transform, and has lost.
    pub fn restore(&self, transform: &ChainDigest, mut shape: Shape) -> Shape {
        if let Some(former) =
            self.0.lock().get(transform).and_then(|tables| tables.get(&shape.name))
        {
            let is_lost =
                |name: &str| shape.exact(name).is_none() && matches!(shape.find(name), Ok(None));
            let lost: Vec<_> =
                former.columns.iter().filter(|column| is_lost(&column.name)).cloned().collect();
            shape.columns.extend(lost);
        }
        shape
    }
}
