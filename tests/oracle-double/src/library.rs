//! Finds this crate's shared library in cargo's target folder.

use std::path::PathBuf;
use std::{env, fs};

const NAME: &str = "liboracle_double.so";

/// The shared library that was built for the running test or benchmark.
pub fn library() -> PathBuf {
    let program = env::current_exe().unwrap();
    let beside = program.with_file_name(NAME);
    if beside.exists() {
        return beside;
    }
    // A newer cargo gives each build of each package a folder: build/PACKAGE/HASH/out.
    let builds = program.ancestors().nth(4).unwrap().join("oracle-double");
    fs::read_dir(&builds)
        .into_iter()
        .flatten()
        .map(|build| build.unwrap().path().join("out").join(NAME))
        .filter(|library| library.exists())
        .max_by_key(|library| library.metadata().unwrap().modified().unwrap())
        .unwrap_or_else(|| {
            panic!("no {NAME} beside {} or in {}", program.display(), builds.display())
        })
}
