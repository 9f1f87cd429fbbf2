//! Starts threads that can call plugins.

use anyhow::Result;
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::THREAD_STACK_BYTES;

pub fn start_pool(name: &'static str, threads: usize) -> Result<ThreadPool> {
    let builder = ThreadPoolBuilder::new().num_threads(threads).stack_size(THREAD_STACK_BYTES);
    Ok(builder.thread_name(move |index| format!("{name} {}", index + 1)).build()?)
}
