//! A `[[transform]]` section.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use plugin_sdk::names::suggest;
use serde::Deserialize;

use crate::config::{Place, Section, Selector};

const STOCK: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/stock.rs"));
const MAX_FILE: ByteSize = ByteSize::mib(128);

pub struct TransformConfig {
    pub place: Place,
    /// Names the transform in messages, and its state in the checkpoint.
    pub name: String,
    pub stock: Option<String>,
    pub module: Cow<'static, [u8]>,
    pub tables: Selector,
    /// A JSON object.
    pub config: String,
    pub files: Vec<(String, Vec<u8>)>,
    pub limits: Limits,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    plugin: String,
    name: Option<String>,
    #[serde(default)]
    files: BTreeMap<String, PathBuf>,
    #[serde(default)]
    limits: Limits,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    /// The default has room for several copies of the largest event.
    pub memory: ByteSize,
    /// How long the plugin may run without handing over output.
    #[serde(with = "jiff::fmt::serde::unsigned_duration::friendly::compact::required")]
    pub deadline: Duration,
    /// What one call may emit. It spools to disk, which an endless plugin would fill.
    pub output: ByteSize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            memory: ByteSize::mib(256),
            deadline: Duration::from_secs(10),
            output: ByteSize::gib(16),
        }
    }
}

impl TransformConfig {
    /// Reads the section, and the files that it names relative to `folder`.
    pub fn read(mut section: Section, folder: &Path) -> Result<Self> {
        section.expand_variables(|_| true)?;
        let place = section.place().clone();
        let tables = Selector::take_from(&mut section)?;
        let config = section.take_json("config")?.unwrap_or_else(|| "{}".into());
        let Keys { plugin, name, files, limits } = section.read()?;

        let stock = (!plugin.to_lowercase().ends_with(".wasm")).then(|| plugin.clone());
        let module = match &stock {
            Some(name) => stock_module(name).map(Cow::Borrowed),
            None => read_file(&folder.join(&plugin)).map(Cow::Owned),
        };
        let module = module.with_context(|| place.of("plugin"))?;
        let read = |(name, path): (String, PathBuf)| {
            let contents = read_file(&folder.join(path)).with_context(|| place.of(&name))?;
            Ok((name, contents))
        };
        let files = files.into_iter().map(read).collect::<Result<_>>()?;
        let stem = || Path::new(&plugin).file_stem().unwrap_or_default().to_string_lossy().into();
        Ok(Self {
            name: name.unwrap_or_else(stem),
            place,
            stock,
            module,
            tables,
            config,
            files,
            limits,
        })
    }
}

fn stock_module(name: &str) -> Result<&'static [u8]> {
    let module = STOCK.iter().find(|(own, _)| *own == name).map(|(_, module)| *module);
    module.ok_or_else(|| {
        let hint = suggest(name, STOCK.iter().map(|(own, _)| own));
        anyhow!("`{name}` is neither a path ending in .wasm nor a stock plugin{hint}")
    })
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    let mut contents = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE.as_u64() + 1).read_to_end(&mut contents))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        contents.len() as u64 <= MAX_FILE.as_u64(),
        "{} is larger than {MAX_FILE}",
        path.display()
    );
    Ok(contents)
}
