//! Puts an XML document or a string of more than 4,000 bytes together from its pieces.

use anyhow::{Result, bail};

use crate::lob::check_size;
use crate::raw::{StorageFormat, Unreadable};
use crate::redo::Literal;
use crate::table::Field;
use crate::value;

#[derive(Default)]
pub struct Document {
    bytes: Vec<u8>,
    /// Some pieces came as hex digits, which the client has not converted to UTF-8.
    has_hex: bool,
    has_unknown: bool,
}

impl Document {
    pub fn extend(&mut self, piece: Literal) -> Result<()> {
        self.has_hex |= matches!(piece, Literal::Bytes(_));
        match piece {
            Literal::Text(text) => self.bytes.extend(text.as_bytes()),
            Literal::Bytes(bytes) => self.bytes.extend(bytes),
            Literal::Null => *self = Self::default(),
            Literal::Empty => {}
            Literal::Unknown => self.has_unknown = true,
        }
        check_size(self.bytes.len())
    }

    pub fn write_json(
        self,
        field: &Field,
        storage: &StorageFormat,
        out: &mut String,
    ) -> Result<()> {
        if self.has_unknown {
            bail!(Unreadable("a piece of an XML document or a long string".into()));
        }
        if self.has_hex && !field.is_binary() {
            storage.check_is_utf8(&self.bytes)?;
        }
        let literal = match self.bytes {
            bytes if bytes.is_empty() => Literal::Null,
            bytes if field.is_binary() => Literal::Bytes(bytes),
            bytes => Literal::Text(String::from_utf8(bytes)?.into()),
        };
        value::write(field.kind, &literal, out)
    }
}
