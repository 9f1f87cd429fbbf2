//! Compiles plugins, and keeps the clock that their deadlines need.

use std::borrow::Cow;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use wasmtime::component::{Component, HasSelf, Linker};
use wasmtime::{Cache, CacheConfig, Config, Module};
use wit_component::ComponentEncoder;

use super::instance::{Sandbox, Transform, TransformPre};

/// How often a running plugin looks at its deadline.
const TICK: Duration = Duration::from_millis(100);
const WASM_MAGIC: &[u8] = b"\0asm";
const CORE_MODULE_VERSION: &[u8] = &[1, 0, 0, 0];

pub struct Engine {
    linker: Linker<Sandbox>,
}

impl Engine {
    pub fn new() -> Result<Self> {
        let mut config = Config::new();
        config.epoch_interruption(true).relaxed_simd_deterministic(true);
        // Where the user's cache folder cannot be written, starting only takes longer.
        config.cache(Cache::new(CacheConfig::new()).ok());
        let engine = wasmtime::Engine::new(&config)?;
        let clock = engine.weak();
        thread::Builder::new().name("deadlines".into()).spawn(move || {
            while clock.upgrade().inspect(wasmtime::Engine::increment_epoch).is_some() {
                thread::sleep(TICK);
            }
        })?;
        let mut linker = Linker::new(&engine);
        Transform::add_to_linker::<_, HasSelf<_>>(&mut linker, |sandbox| sandbox)?;
        Ok(Self { linker })
    }

    /// Takes a component, or a core module as `cargo build` leaves it.
    pub fn compile(&self, wasm: &[u8]) -> Result<TransformPre<Sandbox>> {
        ensure!(wasm.starts_with(WASM_MAGIC), "the file is not WebAssembly");
        let link = || -> Result<_> {
            let component = if wasm[WASM_MAGIC.len()..].starts_with(CORE_MODULE_VERSION) {
                // The encoder panics on a module that is cut short.
                Module::validate(self.linker.engine(), wasm)?;
                Cow::Owned(ComponentEncoder::default().module(wasm)?.encode()?)
            } else {
                Cow::Borrowed(wasm)
            };
            let component = Component::new(self.linker.engine(), component)?;
            Ok(TransformPre::new(self.linker.instantiate_pre(&component)?)?)
        };
        link().context(
            "the file is not a plugin that this release can load; build a cdylib that calls \
             plugin_sdk::export! or export_rows!, for wasm32-unknown-unknown",
        )
    }
}
