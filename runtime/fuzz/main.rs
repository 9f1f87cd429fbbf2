//! The libFuzzer program of `./dev fuzz`. `CDC_FUZZ` names the target, and its corpus is the
//! working folder.
#![no_main]
#![expect(clippy::unwrap_used, reason = "a panic is how a fuzzer is told of a fault")]

use std::sync::LazyLock;

use cdc_run::fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("CDC_FUZZ").unwrap();
    TARGETS.iter().find(|target| target.name == name).unwrap()
});

libfuzzer_sys::fuzz_target!(
    init: for (number, seed) in TARGET.seeds().iter().enumerate() {
        std::fs::write(format!("seed-{number}"), seed).unwrap();
    },
    |data: &[u8]| (TARGET.run)(data)
);
