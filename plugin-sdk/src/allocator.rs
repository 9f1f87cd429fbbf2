//! Keeps freed small blocks in lists by size, because a plugin allocates the same few for each event.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr;

const STEP: usize = 16;
const LARGEST: usize = 1024;
/// At most this many blocks of one size are kept, so that a burst does not hold memory for good.
const MAX_FREE_BLOCKS: usize = 1024;

/// Use it through [`quick_allocator!`](crate::quick_allocator).
pub struct Allocator([FreeList; LARGEST / STEP]);

/// The first block, which holds the address of the next, and their number.
struct FreeList(Cell<*mut u8>, Cell<usize>);

// SAFETY: this module is compiled only for WebAssembly with no threads.
unsafe impl Sync for Allocator {}

impl Allocator {
    #[allow(clippy::new_without_default, reason = "a static needs a const function")]
    pub const fn new() -> Self {
        Self([const { FreeList(Cell::new(ptr::null_mut()), Cell::new(0)) }; LARGEST / STEP])
    }

    /// The list for a layout, and the layout of its blocks.
    #[inline(always)]
    fn list(&self, layout: Layout) -> Option<(&FreeList, Layout)> {
        let index = layout.size().wrapping_sub(1) / STEP;
        let list = self.0.get(index).filter(|_| layout.align() <= 8)?;
        Some((list, Layout::from_size_align((index + 1) * STEP, 8).ok()?))
    }
}

// SAFETY: a listed block came from `System` with its list's layout, which fits all that the list
// stands for, and is given out once.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: no size is zero, and a free block begins with the address of the next.
        unsafe {
            match self.list(layout) {
                Some((FreeList(first, count), _)) if !first.get().is_null() => {
                    count.set(count.get() - 1);
                    first.replace(first.get().cast::<*mut u8>().read())
                }
                list => System.alloc(list.map_or(layout, |(_, block_layout)| block_layout)),
            }
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller has given the block up, and it is large and aligned enough for an address.
        unsafe {
            match self.list(layout) {
                Some((FreeList(first, count), _)) if count.get() < MAX_FREE_BLOCKS => {
                    count.set(count.get() + 1);
                    block.cast::<*mut u8>().write(first.replace(block));
                }
                list => {
                    System.dealloc(block, list.map_or(layout, |(_, block_layout)| block_layout))
                }
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller vouches for the block and the size; the new block is another one.
        unsafe {
            let wanted = Layout::from_size_align_unchecked(size, layout.align());
            if self.list(layout).is_none() && self.list(wanted).is_none() {
                return System.realloc(block, layout, size);
            }
            let new = self.alloc(wanted);
            if !new.is_null() {
                ptr::copy_nonoverlapping(block, new, layout.size().min(size));
                self.dealloc(block, layout);
            }
            new
        }
    }
}
