//! Finds the line that names the columns, below any title, and the delimiter.

use plugin_sdk::names::same_but_for_case;
use plugin_sdk::{Result, ensure};

use super::reader;
use crate::Config;

const USUAL_DELIMITERS: [char; 4] = [',', ';', '\t', '|'];
/// How many lines are searched for the header.
const MAX_HEADER_LINES: usize = 100;

pub struct Header<'t> {
    /// The file from the header on.
    pub text: &'t str,
    pub line: u64,
    pub delimiter: char,
}

impl<'t> Header<'t> {
    /// The header is the first line that has the most of the config's columns.
    pub fn find(text: &'t str, config: &Config) -> Result<Self> {
        let declared = text.split(['\r', '\n']).next().and_then(declared_delimiter);
        let given = config.delimiter.or(declared);
        ensure!(
            given.is_none_or(|delimiter| delimiter.is_ascii()),
            "`delimiter` must be an ASCII character"
        );
        let delimiters = given.as_ref().map_or(&USUAL_DELIMITERS[..], std::slice::from_ref);

        let (mut rest, mut line, mut best) = (text, 1, None);
        for (index, content) in
            text.split_inclusive(['\r', '\n']).take(MAX_HEADER_LINES).enumerate()
        {
            if !content.trim().is_empty() && (index > 0 || declared.is_none()) {
                for &delimiter in delimiters {
                    let header = Self { text: rest, line, delimiter };
                    let found = header.count_columns(config);
                    if best.as_ref().is_none_or(|(most, _)| found > *most) {
                        best = Some((found, header));
                    }
                }
            }
            (rest, line) = (&rest[content.len()..], line + u64::from(content.ends_with('\n')));
        }
        Ok(best.map_or(Self { text: "", line, delimiter: ',' }, |(_, header)| header))
    }

    fn count_columns(&self, config: &Config) -> usize {
        let mut reader = reader(self.text, self.delimiter);
        let Ok(fields) = reader.headers() else { return 0 };
        config
            .file_columns()
            .filter(|name| fields.iter().any(|field| same_but_for_case(field, name)))
            .count()
    }
}

/// Reads a first line such as Excel's `sep=;`.
fn declared_delimiter(line: &str) -> Option<char> {
    let (word, rest) = line.trim_start_matches('"').split_once('=')?;
    rest.chars().next().filter(|_| word.eq_ignore_ascii_case("sep"))
}
