//! `cdc-run plugin build`.

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use cdc_core::{config, stdout};
use cdc_engine::Failure;
use cdc_wasm_host::{Compiler, Limits, PluginFile, is_module_path};
use clap::Args;
use serde::Deserialize;

const TARGET: &str = "wasm32-unknown-unknown";

#[derive(Args)]
pub struct Arguments {
    /// The crate's folder
    #[arg(default_value = ".")]
    folder: PathBuf,
}

#[derive(Deserialize)]
struct Manifest {
    package: Package,
}

#[derive(Deserialize)]
struct Package {
    name: String,
}

/// One of Cargo's messages.
#[derive(Deserialize)]
struct Artifact {
    filenames: Vec<String>,
}

pub fn run(Arguments { folder }: &Arguments) -> Result<(), Failure> {
    let name = package_name(folder).map_err(Failure::Config)?;
    build(folder, &name).map_err(Failure::Run)
}

fn package_name(folder: &Path) -> Result<String> {
    let path = folder.join("Cargo.toml");
    let manifest = config::read_small_text(&path).map_err(|error| {
        anyhow!("{error:#}; name a plugin's folder, or make one with `cdc-run plugin new`")
    })?;
    let manifest: Manifest =
        toml::from_str(&manifest).with_context(|| path.display().to_string())?;
    Ok(manifest.package.name)
}

fn build(folder: &Path, name: &str) -> Result<()> {
    let mut rustc = Command::new("rustc");
    let answer =
        rustc.args(["--print", "target-libdir", "--target", TARGET]).current_dir(folder).output();
    let answer = answer.context("cannot run rustc; install Rust, from https://rustup.rs")?;
    ensure!(
        Path::new(str::from_utf8(&answer.stdout)?.trim()).is_dir(),
        "this Rust has no {TARGET} target; run `rustup target add {TARGET}`"
    );
    let built = Command::new("cargo")
        .args(["build", "--release", "--lib", "--target", TARGET])
        .arg("--message-format=json-render-diagnostics")
        .current_dir(folder)
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo")?;
    ensure!(built.status.success(), "{name} did not compile");
    let messages = str::from_utf8(&built.stdout)?.lines();
    let artifacts = messages.filter_map(|line| serde_json::from_str::<Artifact>(line).ok());
    let path = artifacts.flat_map(|artifact| artifact.filenames).rfind(|path| is_module_path(path));
    let path = path.context("Cargo made no .wasm; under [lib], set crate-type = [\"cdylib\"]")?;
    let module = PluginFile::of_module(Path::new(&path), &Limits::default())?;
    Compiler::default().check(&module).with_context(|| name.to_owned())?;

    // In one step, as a running pipeline may be watching.
    let output = folder.join(format!("{name}.wasm"));
    let place = || -> Result<()> {
        let readable = Permissions::from_mode(0o666);
        let mut file = tempfile::Builder::new().permissions(readable).tempfile_in(folder)?;
        file.write_all(&module.bytes)?;
        Ok(file.into_temp_path().persist(&output)?)
    };
    place().with_context(|| format!("cannot write {}", output.display()))?;
    stdout::write(&format!("{}  {}\n", module.sha256, output.display()))
}
