//! Writes a row as JSON. What a plugin has left alone is copied as it came.

use std::ops::Range;

use super::Row;
use crate::bytes::Part::{Fixed, Text};
use crate::bytes::{append, append_all, is_plain};
use crate::scan::write_string;

impl Row<'_> {
    /// The row as a JSON object.
    pub fn to_json(&self) -> String {
        let lengths =
            self.iter().map(|(name, value)| name.len() + value.json().len() + r#","":"#.len());
        let mut json = String::with_capacity(lengths.sum::<usize>() + 2);
        self.write(&mut json);
        json
    }

    /// Appends the row to `out` as a JSON object.
    #[inline]
    pub fn write(&self, out: &mut String) {
        if self.is_unchanged {
            return append(out, self.json);
        }
        self.write_changed(out);
    }

    /// Appends just the values, as a JSON array. In [`State`](crate::State) that takes half the room.
    pub fn write_values(&self, out: &mut String) {
        out.push('[');
        for (_, value) in &self.fields {
            append_all(out, [Text(value.json()), Fixed(",")]);
        }
        if !self.fields.is_empty() {
            out.pop();
        }
        out.push(']');
    }

    /// Members that are still adjacent in `json` are copied at once.
    fn write_changed(&self, out: &mut String) {
        out.push('{');
        let mut run = 0..0;
        for (name, value) in &self.fields {
            let member = self.range_of(name, value.json());
            if let Some(member) =
                member.as_ref().filter(|range| range.start == run.end + 1 && run.end > 0)
            {
                run.end = member.end;
                continue;
            }
            if run.end > 0 {
                append_all(out, [Text(&self.json[run]), Fixed(",")]);
            }
            run = member.unwrap_or(0..0);
            if run.end == 0 && is_plain(name) {
                append_all(
                    out,
                    [Fixed("\""), Text(name), Fixed("\":"), Text(value.json()), Fixed(",")],
                );
            } else if run.end == 0 {
                write_string(name, out);
                out.extend([":", value.json(), ","]);
            }
        }
        if run.end > 0 {
            append(out, &self.json[run]);
        } else if !self.fields.is_empty() {
            out.pop();
        }
        out.push('}');
    }

    /// The range of this member in `json`, if its name and value still point into that.
    #[inline(always)]
    fn range_of(&self, name: &str, value: &str) -> Option<Range<usize>> {
        let offset = |part: &str| part.as_ptr().addr().wrapping_sub(self.json.as_ptr().addr());
        let start = offset(name).wrapping_sub(1);
        let is_member = self.json.as_bytes().get(start) == Some(&b'"')
            && offset(value) == start + name.len() + r#""":"#.len();
        let end = offset(value).wrapping_add(value.len());
        (is_member && end < self.json.len()).then_some(start..end)
    }
}
