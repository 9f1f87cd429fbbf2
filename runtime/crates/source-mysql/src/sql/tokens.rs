//! Splits SQL into tokens. The server has accepted the text, so nothing is validated.

const ANSI_QUOTES: u64 = 1 << 2;
const NO_BACKSLASH_ESCAPES: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    /// A keyword, a number, or a name with no quotes.
    Word(String),
    Name(String),
    Text(String),
    Symbol(char),
}

impl Token {
    pub fn is(&self, keyword: &str) -> bool {
        match self {
            Self::Word(word) => word.eq_ignore_ascii_case(keyword),
            Self::Symbol(symbol) => keyword.chars().eq([*symbol]),
            Self::Name(_) | Self::Text(_) => false,
        }
    }
}

pub fn tokenize(sql: &str, sql_mode: u64) -> Vec<Token> {
    let is_word = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '$') || !c.is_ascii();
    let (mut tokens, mut rest, mut is_versioned) = (Vec::new(), sql, false);
    while let Some(first) = rest.chars().next() {
        let dashes =
            rest.strip_prefix("--").is_some_and(|after| after.bytes().next() <= Some(b' '));
        // The server turns a versioned comment that it did not run into a plain one.
        if let Some(inside) = rest.strip_prefix("/*!").or(rest.strip_prefix("/*M!")) {
            (rest, is_versioned) = (inside.trim_start_matches(|c: char| c.is_ascii_digit()), true);
        } else if let Some(after) = rest.strip_prefix("*/").filter(|_| is_versioned) {
            (rest, is_versioned) = (after, false);
        } else if let Some(inside) = rest.strip_prefix("/*") {
            rest = inside.split_once("*/").unwrap_or_default().1;
        } else if first == '#' || dashes {
            rest = rest.split_once('\n').unwrap_or_default().1;
        } else if is_word(first) {
            let word;
            (word, rest) = rest.split_at(rest.find(|c| !is_word(c)).unwrap_or(rest.len()));
            tokens.push(Token::Word(word.into()));
        } else if matches!(first, '`' | '"' | '\'') {
            let is_name = first == '`' || (first == '"' && sql_mode & ANSI_QUOTES != 0);
            let text = unquote(&mut rest, !is_name && sql_mode & NO_BACKSLASH_ESCAPES == 0);
            tokens.push(if is_name { Token::Name(text) } else { Token::Text(text) });
        } else {
            tokens.extend((first > ' ').then_some(Token::Symbol(first)));
            rest = &rest[1..];
        }
    }
    tokens
}

fn unquote(rest: &mut &str, has_escapes: bool) -> String {
    let (mut characters, mut text) = (rest.chars(), String::new());
    let mark = characters.next();
    while let Some(character) = characters.next() {
        let is_mark = Some(character) == mark;
        text.extend(match character {
            _ if is_mark && characters.clone().next() == mark => characters.next(),
            _ if is_mark => break,
            // These two keep their backslash, for LIKE.
            '\\' if characters.as_str().starts_with(['%', '_']) => Some(character),
            '\\' if has_escapes => characters.next().map(|escaped| match escaped {
                '0' => '\0',
                'b' => '\x08',
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                'Z' => '\x1a',
                other => other,
            }),
            _ => Some(character),
        });
    }
    *rest = characters.as_str();
    text
}

/// A cursor over the tokens that are yet to be read.
#[derive(Clone, Copy)]
pub struct Tokens<'t>(pub &'t [Token]);

impl<'t> Tokens<'t> {
    /// Consumes the keywords and symbols of `phrase`, if they come next.
    pub fn consume(&mut self, phrase: &str) -> bool {
        let mut rest = self.0;
        let matches = |word| rest.split_off_first().is_some_and(|token| token.is(word));
        phrase.split(' ').all(matches).then(|| self.0 = rest).is_some()
    }

    pub fn consume_any(&mut self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.consume(phrase))
    }

    pub fn starts_with_any(mut self, phrases: &[&str]) -> bool {
        self.consume_any(phrases)
    }

    /// What follows `phrase`, which is sought outside brackets.
    pub fn after(mut self, phrase: &str) -> Option<Self> {
        while !self.consume(phrase) {
            self.skip()?;
        }
        Some(self)
    }

    pub fn has_any(self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.after(phrase).is_some())
    }

    pub fn name(&mut self) -> Option<&'t str> {
        let (Token::Word(name) | Token::Name(name)) = self.0.first()? else { return None };
        self.0 = &self.0[1..];
        Some(name)
    }

    /// A name, which may also be in quotes.
    pub fn name_or_text(&mut self) -> Option<&'t str> {
        let Token::Text(text) = self.0.first()? else { return self.name() };
        self.0 = &self.0[1..];
        Some(text)
    }

    /// What comes before `phrase`, which is sought outside brackets; or else all.
    pub fn before(self, phrase: &str) -> Self {
        let cut = self.after(phrase).map_or(0, |rest| rest.0.len() + phrase.split(' ').count());
        Self(&self.0[..self.0.len() - cut])
    }

    /// Consumes a token, or brackets with all that is between them.
    pub fn skip(&mut self) -> Option<()> {
        self.bracketed().map(drop).or_else(|| self.0.split_off_first().map(drop))
    }

    /// What is between the brackets that come next.
    pub fn bracketed(&mut self) -> Option<Self> {
        self.0.first().filter(|token| token.is("("))?;
        let mut depth = 0;
        let closes = |token: &Token| {
            depth += i64::from(token.is("(")) - i64::from(token.is(")"));
            depth == 0
        };
        let end = self.0.iter().position(closes).unwrap_or(self.0.len());
        let inside = &self.0[1..end];
        self.0 = self.0.get(end + 1..).unwrap_or_default();
        Some(Self(inside))
    }

    /// The parts between the commas that are outside brackets.
    pub fn items(self) -> impl Iterator<Item = Self> {
        let mut rest = Some(self);
        std::iter::from_fn(move || {
            let all = rest?;
            rest = all.after(",");
            Some(Self(&all.0[..all.0.len() - rest.map_or(0, |rest| rest.0.len() + 1)]))
        })
    }
}
