//! `cdc-run plugin new`. The crate gets its own copy of the SDK, so it needs no checkout.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use cdc_core::stdout;
use clap::Args;
use toml::{Table, Value};

const SDK: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/sdk.rs"));
const PLACEHOLDER: &str = "plugin-name";
const TEMPLATE: [(&str, &str); 7] = [
    ("Cargo.toml", include_str!("../../template/manifest.toml")),
    // The versions that this release was tested with. Cargo drops those that it does not need.
    ("Cargo.lock", include_str!("../../../Cargo.lock")),
    (".cargo/config.toml", include_str!("../../template/cargo-config.toml")),
    (".gitignore", "/target\n/*.wasm\n"),
    ("src/lib.rs", include_str!("../../template/src/lib.rs")),
    ("src/tests.rs", include_str!("../../template/src/tests.rs")),
    ("events.jsonl", include_str!("../../template/events.jsonl")),
];

#[derive(Args)]
pub struct Arguments {
    /// The folder to make; its last part names the plugin
    name: PathBuf,
}

pub fn run(Arguments { name: folder }: &Arguments) -> Result<()> {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let is_plain =
        name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '-' || letter == '_');
    ensure!(
        is_plain && name.starts_with(|letter: char| letter.is_ascii_alphabetic()),
        "{name:?} cannot name a crate; begin with a letter, and use letters, digits, - and _"
    );
    let is_taken =
        ["plugin_sdk", "serde", "std", "core", "test"].contains(&&*name.replace('-', "_"));
    ensure!(!is_taken, "a crate that the plugin needs is called {name}; choose another name");
    let is_free =
        fs::read_dir(folder).map_or(!folder.exists(), |mut entries| entries.next().is_none());
    ensure!(is_free, "{} is already there; choose another name", folder.display());

    let write = |path: &str, text: &str| {
        let path = folder.join(path);
        fs::create_dir_all(path.parent().unwrap_or(folder))
            .and_then(|()| fs::write(&path, text))
            .with_context(|| format!("cannot write {}", path.display()))
    };
    TEMPLATE.iter().try_for_each(|(path, text)| write(path, &text.replace(PLACEHOLDER, &name)))?;
    SDK.iter().try_for_each(|(path, text)| write(&format!("plugin-sdk/{path}"), text))?;
    write("plugin-sdk/Cargo.toml", &sdk_manifest()?)?;
    write("plugin-sdk/LICENSE", include_str!("../../../LICENSE"))?;
    let folder = folder.display();
    stdout::write(&format!(
        "Made {folder}. Edit its src/lib.rs, and then:\n\n  cd {folder}\n  cargo test\n  \
         cdc-run plugin build\n  cdc-run plugin test {name}.wasm events.jsonl\n"
    ))
}

/// The SDK's manifest, with what it inherits from the workspace filled in.
fn sdk_manifest() -> Result<String> {
    let mut manifest: Table = include_str!("../../../plugin-sdk/Cargo.toml").parse()?;
    let root: Table = include_str!("../../../Cargo.toml").parse()?;
    manifest.retain(|key, _| !matches!(key, "dev-dependencies" | "lints"));
    for (section, entries) in manifest.iter_mut() {
        for (key, value) in entries.as_table_mut().into_iter().flatten() {
            if value.get("workspace") == Some(&Value::Boolean(true)) {
                let shared =
                    root.get("workspace").and_then(|workspace| workspace.get(section)?.get(key));
                *value = shared.with_context(|| format!("the workspace has no {key}"))?.clone();
            }
        }
    }
    Ok(manifest.to_string())
}
