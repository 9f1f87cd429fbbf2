//! Cuts SQL into words, names, strings and marks.

/// A word is in upper case; a quoted name, a string and a placeholder keep their first mark.
pub fn tokens(sql: &str) -> Vec<String> {
    let (mut tokens, mut rest) = (Vec::new(), sql.trim_start());
    let is_word = |own: char| own.is_alphanumeric() || "_$#".contains(own);
    while let Some(first) = rest.chars().next() {
        let run = |is_in: &dyn Fn(char) -> bool| {
            1 + rest[1..].find(|own| !is_in(own)).unwrap_or(rest.len() - 1)
        };
        let length = match first {
            '/' if rest.starts_with("/*") => rest.find("*/").unwrap() + 2,
            '\'' | '"' => {
                let mut end = 0;
                while rest[end..].starts_with(first) {
                    end += rest[end + 1..].find(first).unwrap() + 2;
                }
                end
            }
            '0'..='9' => run(&|own| own.is_ascii_digit() || own == '.'),
            '<' | '>' | '=' | '|' => run(&|own| "<>=|".contains(own)),
            ':' | 'a'..='z' | 'A'..='Z' => run(&is_word),
            _ => first.len_utf8(),
        };
        match first {
            '/' if length > 1 => {}
            '\'' | '"' => tokens.push(rest[..length].into()),
            _ => tokens.push(rest[..length].to_uppercase()),
        }
        rest = rest[length..].trim_start();
    }
    tokens
}

/// A name or a string, less its quotes.
pub fn bare(token: &str) -> String {
    match token.get(..1).filter(|first| matches!(*first, "'" | "\"")) {
        Some(quote) => token[1..token.len() - 1].replace(&quote.repeat(2), quote),
        None => token.into(),
    }
}

/// The parts between the separators that are in no brackets.
pub fn split<'t>(tokens: &'t [&'t str], separator: &str) -> Vec<&'t [&'t str]> {
    let mut depth = 0;
    let parts = tokens.split(|token| {
        depth += i32::from(*token == "(") - i32::from(*token == ")");
        depth == 0 && *token == separator
    });
    parts.collect()
}
