//! Gathers a plugin's output, with each event in the shortest form that says it.

use super::{EXAMPLE, LINES, NEW_VALUE, UNCHANGED};
use crate::bytes::Part::{Fixed, Text};
use crate::bytes::{append_all, same};
use crate::host::Host;
use crate::index::{Line, pack};
use crate::{Event, Op, Row, TableMap};

/// Output is handed over in pieces of about this size, so that any amount fits in memory.
const PIECE_BYTES: usize = 256 << 10;
/// About what a word of the edits stands for.
const WORD_BYTES: usize = 16;

#[derive(Default)]
pub(crate) struct EditWriter {
    /// Whole lines may be added to it directly.
    pub text: String,
    edits: Vec<u32>,
    /// How much of the text the edits account for.
    covered: usize,
    input: Option<InputLine>,
    examples: TableMap<Example>,
    example_count: u32,
    /// Counts the pieces that were handed over.
    piece: u64,
}

/// Where the line that is being processed, and its parts, lie in memory. The input does not change
/// during a call, so whatever lies there is that part.
struct InputLine {
    number: u32,
    op: Op,
    line: Span,
    images: [Option<Span>; 2],
    rest: Span,
}

/// An address and a length.
#[derive(Clone, Copy, PartialEq)]
struct Span(usize, usize);

/// The form of the latest event of a table that was written out in full.
#[derive(Default)]
struct Example {
    key: String,
    names: Vec<String>,
    /// The piece that it is in, and its number there.
    place: Option<(u64, u32)>,
}

impl Span {
    #[inline(always)]
    fn of(text: &str) -> Self {
        Self(text.as_ptr().addr(), text.len())
    }
}

impl EditWriter {
    /// `event` is what `line` says, and the events that follow come from it.
    #[inline]
    pub fn set_input(&mut self, number: u32, line: Line, event: &Event) {
        self.input = line.has_record().then(|| InputLine {
            number,
            op: event.op,
            line: Span::of(line.text),
            images: [&event.before, &event.after]
                .map(|image| image.as_ref()?.unchanged_json().map(Span::of)),
            rest: Span::of(event.rest()),
        });
    }

    pub fn clear_input(&mut self) {
        self.input = None;
    }

    pub fn push(&mut self, event: &Event) {
        if self.push_edit(event).is_none() {
            event.write_line(&mut self.text);
        }
    }

    /// Leaves all as it was if the event needs a line of its own.
    #[inline(always)]
    fn push_edit(&mut self, event: &Event) -> Option<()> {
        let Self { text, edits, covered, input, examples, example_count, piece } = self;
        let input = input.as_ref().filter(|input| input.rest == Span::of(event.rest()))?;
        let (first, second) = match (event.op, &event.before, &event.after) {
            (Op::Read | Op::Create, None, Some(row)) | (Op::Delete, Some(row), None) => (row, None),
            (Op::Update, Some(before), Some(after)) => (before, Some(after)),
            _ => return None,
        };
        let mut begin_edit = |first_word: u32, second_word: u32| {
            if text.len() > *covered {
                edits.extend([LINES.into(), (text.len() - *covered) as u32]);
            }
            edits.extend([first_word, second_word]);
        };
        if input.is_same(event) {
            begin_edit(UNCHANGED.into(), input.number);
            *covered = text.len();
            return Some(());
        }
        let example = examples.get_or_insert(&event.schema, &event.table, Example::default);
        let has_names = |row: &Row| row.has_names(example.names.iter().map(String::as_str));
        let fits = same(&example.key, event.key_json())
            && has_names(first)
            && second.is_none_or(has_names);
        match example.place.filter(|(its_piece, _)| fits && its_piece == piece) {
            Some((_, number)) => {
                begin_edit(number << 8 | u32::from(event.op.letter()), input.number);
                input.push_values(first, edits, text);
                second.into_iter().for_each(|row| input.push_values(row, edits, text));
            }
            None => {
                let names = || first.iter().map(|(name, _)| name);
                (!first.is_empty() && second.is_none_or(|row| row.has_names(names())))
                    .then_some(())?;
                begin_edit(EXAMPLE.into(), 0);
                let start = text.len();
                event.write_line(text);
                *edits.last_mut()? = (text.len() - start) as u32;
                if !fits {
                    example.set(event.key_json(), names());
                }
                example.place = Some((*piece, *example_count));
                *example_count += 1;
            }
        }
        *covered = text.len();
        Some(())
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.text.len() + self.edits.len() * WORD_BYTES >= PIECE_BYTES
    }

    pub fn flush(&mut self, host: &dyn Host) {
        if !self.text.is_empty() || !self.edits.is_empty() {
            host.emit(&self.text, &self.edits);
        }
        self.discard();
    }

    pub fn discard(&mut self) {
        self.text.clear();
        self.edits.clear();
        (self.covered, self.example_count, self.piece) = (0, 0, self.piece + 1);
    }
}

impl InputLine {
    #[inline(always)]
    fn is_same(&self, event: &Event) -> bool {
        let is_same = |image: &Option<Row>, span: Option<Span>| match image {
            Some(row) => row.unchanged_json().is_some_and(|json| Some(Span::of(json)) == span),
            None => span.is_none(),
        };
        event.op == self.op
            && is_same(&event.after, self.images[1])
            && is_same(&event.before, self.images[0])
            && event.has_routing_of_line(self.line.0)
    }

    #[inline(never)]
    fn push_values(&self, row: &Row, edits: &mut Vec<u32>, text: &mut String) {
        let Span(address, length) = self.line;
        edits.extend(row.iter().map(|(_, value)| {
            let json = value.json();
            match json.as_ptr().addr().wrapping_sub(address) {
                start if start < length => pack(start, start + json.len()),
                _ => {
                    append_all(text, [Text(json), Fixed(",")]);
                    NEW_VALUE
                }
            }
        }));
    }
}

impl Example {
    #[cold]
    fn set<'n>(&mut self, key: &str, names: impl ExactSizeIterator<Item = &'n str>) {
        key.clone_into(&mut self.key);
        self.names.resize_with(names.len(), String::new);
        names.zip(&mut self.names).for_each(|(name, kept)| name.clone_into(kept));
    }
}
