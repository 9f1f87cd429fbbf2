//! Blocks of bytes in one unnamed file, which reuses the room of those that are dropped.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;

const PAGE_BYTES: usize = 32 << 10;

/// Clones share the file, so that the number of their users is not bound by open files.
#[derive(Clone)]
pub struct SpillFile {
    pub folder: Arc<Path>,
    pages: Arc<Mutex<Pages>>,
}

#[derive(Default)]
struct Pages {
    file: Option<Arc<File>>,
    count: u64,
    free: Vec<u64>,
}

/// Stored bytes. It gives its pages back when it is dropped.
pub struct Block {
    spill: SpillFile,
    file: Arc<File>,
    pages: Vec<u64>,
    length: usize,
}

impl SpillFile {
    pub fn new(folder: Arc<Path>) -> Self {
        Self { folder, pages: Arc::default() }
    }

    pub fn store(&self, bytes: &[u8]) -> Result<Block> {
        let failed = || format!("cannot spill to {}", self.folder.display());
        let block = self.allocate(bytes.len()).with_context(failed)?;
        for (page, part) in block.pages.iter().zip(bytes.chunks(PAGE_BYTES)) {
            block.file.write_all_at(part, page * PAGE_BYTES as u64).with_context(failed)?;
        }
        Ok(block)
    }

    fn allocate(&self, length: usize) -> Result<Block> {
        let Pages { file, count, free } = &mut *self.pages.lock();
        let file = match file {
            Some(file) => file,
            none => none.insert(Arc::new(tempfile::tempfile_in(&self.folder)?)),
        };
        let mut take = || free.pop().unwrap_or_else(|| std::mem::replace(count, *count + 1));
        let pages = (0..length.div_ceil(PAGE_BYTES)).map(|_| take()).collect();
        Ok(Block { spill: self.clone(), file: file.clone(), pages, length })
    }
}

impl Block {
    pub fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.length];
        for (page, part) in self.pages.iter().zip(bytes.chunks_mut(PAGE_BYTES)) {
            let read = self.file.read_exact_at(part, page * PAGE_BYTES as u64);
            read.context("cannot read spilled data")?;
        }
        Ok(bytes)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut pages = self.spill.pages.lock();
        pages.free.append(&mut self.pages);
        if pages.free.len() as u64 == pages.count {
            *pages = Pages::default();
        }
    }
}
