//! Finds quotes that are out of place.

use plugin_sdk::{Result, bail};

/// The CSV reader accepts any quote: it would keep a stray one as text, or take later lines for one field.
pub fn check(text: &str, delimiter: char, first_line: u64) -> Result<()> {
    enum State {
        Start,
        Blanks,
        Plain,
        Quoted(u64),
        Quote(u64),
        Closed,
    }
    const REMEDY: &str = "put the whole field in quotes, and write \"\" for a quote within it";
    let (mut state, mut line) = (State::Start, first_line);
    for character in text.chars() {
        state = match (state, character) {
            (State::Quoted(opened_on), '"') => State::Quote(opened_on),
            (State::Quoted(opened_on), _) | (State::Quote(opened_on), '"') => {
                State::Quoted(opened_on)
            }
            _ if character == delimiter || character == '\n' || character == '\r' => State::Start,
            (State::Start, '"') => State::Quoted(line),
            (State::Blanks, '"') => bail!("line {line} has a blank before a quote; take it out"),
            (State::Start | State::Blanks, ' ' | '\t') => State::Blanks,
            (State::Quote(_) | State::Closed, ' ' | '\t') => State::Closed,
            (State::Quote(_) | State::Closed, _) => {
                bail!("line {line} has text after a closing quote; {REMEDY}")
            }
            _ => State::Plain,
        };
        line += u64::from(character == '\n');
    }
    if let State::Quoted(opened_on) = state {
        bail!("line {opened_on} opens a quote that never closes; {REMEDY}");
    }
    Ok(())
}
