//! Remembers the columns that each transform has been configured with in this process.
//!
//! A backfill starts the transforms anew, perhaps after the source has dropped or renamed a column
//! that a config names. That name is no mistake, and a plugin that had kept running would go on.

use std::collections::{BTreeMap, HashMap};

use cdc_core::event::unite;
use cdc_store::TransformRecord;
use plugin_sdk::{Shape, TableName};

use crate::TransformConfig;

#[derive(Default)]
pub struct FormerColumns(HashMap<TransformIdentity, BTreeMap<TableName, Shape>>);

/// An edited transform must fit the tables as they are.
#[derive(PartialEq, Eq, Hash)]
struct TransformIdentity {
    module_sha256: String,
    config: String,
    inputs_sha256: String,
}

impl FormerColumns {
    /// Adds to each shape the columns that its table has had for this transform, and has lost.
    pub fn restore(&mut self, record: &TransformRecord, shapes: &mut [Shape]) {
        let TransformRecord { module_sha256, config, inputs_sha256, .. } = record.clone();
        let former =
            self.0.entry(TransformIdentity { module_sha256, config, inputs_sha256 }).or_default();
        for shape in shapes {
            unite(former, shape.clone());
            let all = former.get(&shape.name).map_or(&[][..], |all| &all.columns);
            if all.len() > shape.columns.len() {
                let is_lost = |name: &str| matches!(shape.find(name), Ok(None));
                let lost: Vec<_> =
                    all.iter().filter(|column| is_lost(&column.name)).cloned().collect();
                shape.columns.extend(lost);
            }
        }
    }

    pub fn retain(&mut self, configs: &[TransformConfig]) {
        self.0.retain(|identity, _| configs.iter().any(|config| config.config == identity.config));
    }
}
