//! Any number of events as JSON Lines: in memory up to a point, and on disk beyond it.

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use plugin_sdk::index::{IndexedText, Line};
use plugin_sdk::{Event, Head, Op, Shape, compact};

use crate::spill::{Block, SpillFile};

/// A piece is one call to a plugin.
const PIECE_BYTES: usize = 256 << 10;
const MEMORY_BYTES: usize = 16 << 20;

pub struct Spool {
    folder: Arc<Path>,
    in_memory: Vec<IndexedText>,
    on_disk: Vec<Block>,
    file: Option<SpillFile>,
    open_piece: IndexedText,
    bytes: usize,
    shapes: Vec<Shape>,
}

impl Spool {
    /// `folder` takes what does not fit in memory.
    pub fn new(folder: Arc<Path>) -> Self {
        let (in_memory, open_piece, shapes) = Default::default();
        Self { folder, in_memory, on_disk: Vec::new(), file: None, open_piece, bytes: 0, shapes }
    }

    pub fn of_shapes<'s>(
        shapes: impl IntoIterator<Item = &'s Shape>,
        folder: &Arc<Path>,
    ) -> Result<Self> {
        let mut spool = Self::new(folder.clone());
        shapes.into_iter().try_for_each(|shape| spool.push_shape(&Event::of_shape(shape)?))?;
        Ok(spool)
    }

    pub fn append(&mut self, other: &Self) -> Result<()> {
        self.shapes.extend_from_slice(&other.shapes);
        for piece in other.pieces() {
            compact::lines(&piece?).try_for_each(|line| self.push_line(line))?;
        }
        Ok(())
    }

    /// As `append`, but whole pieces move over.
    pub fn absorb(&mut self, mut other: Self) -> Result<()> {
        if !other.on_disk.is_empty() {
            return self.append(&other);
        }
        self.shapes.append(&mut other.shapes);
        for piece in other
            .in_memory
            .into_iter()
            .chain([other.open_piece])
            .filter(|piece| !piece.text.is_empty())
        {
            if !self.open_piece.text.is_empty() {
                self.close_piece()?;
            }
            self.bytes += piece.text.len();
            self.open_piece = piece;
        }
        Ok(())
    }

    /// A spool for each piece, or just one where there are shapes or pieces on disk.
    pub fn into_parts(mut self) -> Vec<Self> {
        if !self.shapes.is_empty() || !self.on_disk.is_empty() {
            return vec![self];
        }
        let mut pieces = std::mem::take(&mut self.in_memory);
        pieces.push(std::mem::take(&mut self.open_piece));
        let part = |open_piece: IndexedText| Self {
            bytes: open_piece.text.len(),
            open_piece,
            ..self.another()
        };
        pieces.into_iter().map(part).collect()
    }

    /// An empty one in the same folder.
    pub fn another(&self) -> Self {
        Self::new(self.folder.clone())
    }

    /// Hands over the contents, and leaves an empty spool.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, self.another())
    }

    /// Leaves only the shape events.
    pub fn drop_changes(&mut self) -> Result<()> {
        *self = Self::of_shapes(&self.shapes, &self.folder)?;
        Ok(())
    }

    /// Leaves only the events of the tables that `keeps` accepts, given a schema and a name.
    pub fn retain_tables(&mut self, keeps: impl Fn(&str, &str) -> bool) -> Result<()> {
        let all = self.take();
        for piece in all.pieces() {
            for line in compact::lines(&piece?) {
                match Head::parse(line)? {
                    head if !keeps(&head.schema, &head.table) => {}
                    Head { op: Op::Shape, .. } => self.push_shape(&Event::parse(line)?)?,
                    _ => self.push_line(line)?,
                }
            }
        }
        Ok(())
    }

    /// Makes room for so many more bytes, as far as they go into the present piece.
    pub fn reserve(&mut self, bytes: usize) {
        let IndexedText { text, .. } = &mut self.open_piece;
        text.reserve(bytes.min(PIECE_BYTES.saturating_sub(text.len())));
    }

    /// Adds a shape event.
    pub fn push_shape(&mut self, event: &Event) -> Result<()> {
        self.shapes.push(event.shape()?);
        let mut line = String::new();
        event.write_line(&mut line);
        self.push_line(line.trim_end())
    }

    /// Adds an event with no line feed. A shape needs [`push_shape`](Self::push_shape).
    pub fn push_line(&mut self, line: &str) -> Result<()> {
        self.push_indexed(line.into())
    }

    /// Like [`push_line`](Self::push_line). The line keeps its record, unless it goes to disk.
    #[inline]
    pub fn push_indexed(&mut self, line: Line) -> Result<()> {
        let IndexedText { text, index } = &self.open_piece;
        if text.len() + line.text.len() >= PIECE_BYTES && !text.is_empty() {
            let words = index.len();
            self.close_piece()?;
            self.open_piece.text.reserve_exact(PIECE_BYTES);
            self.open_piece.index.reserve(words + words / 8);
        }
        self.open_piece.push(line);
        self.bytes += line.text.len() + 1;
        Ok(())
    }

    fn close_piece(&mut self) -> Result<()> {
        let mut piece = std::mem::take(&mut self.open_piece);
        if self.bytes <= MEMORY_BYTES {
            if piece.text.len() < piece.text.capacity() / 2 {
                piece.text.shrink_to_fit();
            }
            self.in_memory.push(piece);
            return Ok(());
        }
        let file = self.file.get_or_insert_with(|| SpillFile::new(self.folder.clone()));
        self.on_disk.push(file.store(piece.text.as_bytes())?);
        Ok(())
    }

    /// The events in order, as runs of whole lines. They can be read any number of times.
    pub fn pieces(&self) -> impl Iterator<Item = Result<Cow<'_, str>>> + Send {
        self.indexed_pieces().map(|piece| Ok(piece?.0))
    }

    /// Like [`pieces`](Self::pieces), each with the index of some of its lines.
    pub fn indexed_pieces(&self) -> impl Iterator<Item = Result<(Cow<'_, str>, &[u32])>> + Send {
        fn held(piece: &IndexedText) -> Result<(Cow<'_, str>, &[u32])> {
            Ok((Cow::Borrowed(&piece.text), &piece.index))
        }
        let stored = self
            .on_disk
            .iter()
            .map(|block| Ok((String::from_utf8(block.read()?)?.into(), &[][..])));
        let open = Some(&self.open_piece).filter(|piece| !piece.text.is_empty());
        self.in_memory.iter().map(held).chain(stored).chain(open.map(held))
    }

    /// What the shape events say, in order.
    pub fn shapes(&self) -> &[Shape] {
        &self.shapes
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_past_the_memory_limit_come_back_in_order() {
        let mut spool = Spool::new(std::env::temp_dir().into());
        let line = |number: usize| format!("{number:0>1000}");
        (0..20_000).for_each(|number| spool.push_line(&line(number)).unwrap());
        assert!(!spool.on_disk.is_empty());
        let text: String = spool.pieces().map(Result::unwrap).collect();
        assert!(text.lines().eq((0..20_000).map(line)));
    }
}
