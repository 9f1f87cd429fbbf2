//! Finds rows by the columns of a join. An entry's key is a tag, the join key and the row's own
//! key in the state; it has no value.

use std::collections::VecDeque;

use plugin_sdk::{Column, Moment, Result, Row, Scan, Shape, State, Type, ensure};

/// How many rows are read at a time, since each may hold LOBs.
const ROWS_AT_ONCE: usize = 16;

#[derive(Default)]
pub struct JoinColumns(pub Vec<Column>);

impl JoinColumns {
    /// None while the table is not known.
    pub fn of<'n>(shape: Option<&Shape>, names: impl Iterator<Item = &'n String>) -> Result<Self> {
        let Some(shape) = shape else { return Ok(Self::default()) };
        names.map(|name| shape.stable_column(name).cloned()).collect::<Result<_>>().map(Self)
    }

    pub fn check_comparable(&self, other: &Self) -> Result<()> {
        for (a, b) in self.0.iter().zip(&other.0) {
            ensure!(
                a.kind == b.kind || (a.kind.is_numeric() && b.kind.is_numeric()),
                "`on` pairs {} ({:?}) with {} ({:?}), whose values cannot be compared",
                a.name,
                a.kind,
                b.name,
                b.kind
            );
        }
        Ok(())
    }

    /// The row's join key after `tag`, or `None` if a part is NULL, which matches nothing.
    pub fn key(&self, tag: u8, row: &Row) -> Result<Option<Vec<u8>>> {
        let mut key = new_key(tag);
        for column in &self.0 {
            let value = row.require(&column.name)?;
            if value.is_null() {
                return Ok(None);
            }
            let text = match column.kind {
                Type::Timestamp => value.get::<Moment>()?.unix_nanos().to_string().into(),
                _ => value.canonical(),
            };
            push_part(&mut key, if column.padded { text.trim_end_matches(' ') } else { &text });
        }
        Ok(Some(key))
    }
}

/// With room for most.
pub fn new_key(tag: u8) -> Vec<u8> {
    let mut key = Vec::with_capacity(48);
    key.push(tag);
    key
}

/// Appends one part of a key. No UTF-8 holds the byte that ends it.
pub fn push_part(key: &mut Vec<u8>, part: &str) {
    key.extend_from_slice(part.as_bytes());
    key.push(0xFF);
}

/// A walk over the stored rows that have one join key.
pub struct Matches {
    scan: Scan,
    prefix_bytes: usize,
    keys: VecDeque<Vec<u8>>,
    rows: VecDeque<Vec<u8>>,
}

impl Matches {
    pub fn of(join_key: &[u8]) -> Self {
        let (keys, rows) = Default::default();
        Self { scan: Scan::prefix(join_key), prefix_bytes: join_key.len(), keys, rows }
    }

    pub fn next(&mut self, state: &mut State) -> Option<Vec<u8>> {
        while self.rows.is_empty() {
            if self.keys.is_empty() {
                let page = state.next_page(&mut self.scan)?.into_iter();
                self.keys.extend(page.map(|(mut key, _)| key.split_off(self.prefix_bytes)));
            }
            let keys: Vec<Vec<u8>> = self.keys.drain(..self.keys.len().min(ROWS_AT_ONCE)).collect();
            self.rows.extend(state.get_many(&keys).into_iter().flatten());
        }
        self.rows.pop_front()
    }
}
