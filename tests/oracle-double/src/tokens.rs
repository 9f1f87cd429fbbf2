//! Splits SQL into words, quoted names, strings and punctuation.

/// Words are upper-cased. Quoted names and strings keep their quotes, and placeholders their colon.
pub fn tokens(sql: &str) -> Vec<String> {
    let (mut tokens, mut rest) = (Vec::new(), sql.trim_start());
    let is_word = |letter: char| letter.is_alphanumeric() || "_$#".contains(letter);
    while let Some(first) = rest.chars().next() {
        let run_length = |is_in: &dyn Fn(char) -> bool| {
            1 + rest[1..].find(|letter| !is_in(letter)).unwrap_or(rest.len() - 1)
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
            '0'..='9' => run_length(&|letter| letter.is_ascii_digit() || letter == '.'),
            '<' | '>' | '=' | '|' => run_length(&|letter| "<>=|".contains(letter)),
            ':' | 'a'..='z' | 'A'..='Z' => run_length(&is_word),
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

/// Removes the quotes from a name or a string.
pub fn unquote(token: &str) -> String {
    match token.get(..1).filter(|first| matches!(*first, "'" | "\"")) {
        Some(quote) => token[1..token.len() - 1].replace(&quote.repeat(2), quote),
        None => token.into(),
    }
}

/// Splits at each separator that is outside parentheses.
pub fn split<'t>(tokens: &'t [&'t str], separator: &str) -> Vec<&'t [&'t str]> {
    let mut depth = 0;
    let parts = tokens.split(|token| {
        depth += i32::from(*token == "(") - i32::from(*token == ")");
        depth == 0 && *token == separator
    });
    parts.collect()
}
