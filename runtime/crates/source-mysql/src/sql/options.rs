//! Parses the options of a table or a database.

use super::Tokens;
use crate::server::Server;

pub const CHARSET_KEYWORDS: [&str; 3] = ["CHARACTER SET", "CHAR SET", "CHARSET"];

/// The value of an option that is named by one of `keywords`.
pub fn value<'t>(options: Tokens<'t>, keywords: &[&str]) -> Option<&'t str> {
    let mut rest = keywords.iter().find_map(|keyword| options.after(keyword))?;
    rest.consume("=");
    rest.name_or_text()
}

/// The collation that the options choose, or else `inherited`. None if it is not known.
pub fn collation(options: Tokens, inherited: Option<&str>, server: &Server) -> Option<String> {
    match (value(options, &CHARSET_KEYWORDS), value(options, &["COLLATE"])) {
        (None, None) => inherited.map(Into::into),
        (charset, collation) => server.resolve_collation(charset, collation),
    }
}
