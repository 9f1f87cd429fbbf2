//! Says how the instances of one transform are started.

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use cdc_core::config::TableSelector;
use cdc_core::event::Spool;
use plugin_sdk::Shape;
use plugin_sdk::note::NOTE_FILE;

use crate::compiler::CompiledPlugin;
use crate::instance::Instance;
use crate::limits::Limits;
use crate::log::PluginLog;
use crate::output::PluginOutput;
use crate::sandbox::{Sandbox, Setup, Traits};

pub struct InstanceSpec {
    pub plugin: CompiledPlugin,
    pub setup: Setup,
    pub limits: Limits,
    pub tables: TableSelector,
    pub folder: Arc<Path>,
}

impl InstanceSpec {
    /// `note`, if given, replaces the note in the setup.
    pub fn start(
        &self,
        log: Option<PluginLog>,
        inferred: &[Shape],
        note: Option<&str>,
    ) -> Result<(Instance, Traits)> {
        let output =
            PluginOutput::new(Spool::new(self.folder.clone()), inferred, self.limits.memory);
        let mut setup = Cow::Borrowed(&self.setup);
        if let Some(note) = note {
            let files = &mut setup.to_mut().files;
            files.retain(|(name, _)| name != NOTE_FILE);
            files.push((NOTE_FILE.into(), note.into()));
        }
        Instance::start(&self.plugin, Sandbox::new(self.limits, log, output), &setup)
    }
}
