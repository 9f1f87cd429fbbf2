//! The right rows that left rows have lately joined, so that few need be asked of the host.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use foldhash::HashMap;
use plugin_sdk::{Result, Value};

const MEMORY_BYTES: usize = 8 << 20;
/// About what an entry, or a value, takes beside its bytes.
const OVERHEAD_BYTES: usize = 48;

/// The values that a right row gives; none where there is no such row.
pub type Partner = Option<Rc<[Value<'static>]>>;

#[derive(Default)]
pub struct Partners {
    /// By the key in the state.
    known: RefCell<HashMap<Vec<u8>, Partner>>,
    bytes: Cell<usize>,
}

impl Partners {
    pub fn get(
        &self,
        key: Vec<u8>,
        read: impl FnOnce(&[u8]) -> Result<Partner>,
    ) -> Result<Partner> {
        if let Some(partner) = self.known.borrow().get(&key) {
            return Ok(partner.clone());
        }
        let partner = read(&key)?;
        let lengths = partner.iter().flat_map(|own| own.iter()).map(|value| value.json().len());
        let bytes: usize = lengths.chain([key.len()]).map(|own| own + OVERHEAD_BYTES).sum();
        if self.bytes.get() + bytes > MEMORY_BYTES {
            self.forget_all();
        }
        self.bytes.set(self.bytes.get() + bytes);
        self.known.borrow_mut().insert(key, partner.clone());
        Ok(partner)
    }

    pub fn forget(&self, key: &[u8]) {
        self.known.borrow_mut().remove(key);
    }

    pub fn forget_all(&self) {
        self.known.take();
        self.bytes.set(0);
    }
}
