//! Splits a job into statements, and reads their words. No message repeats a quoted text, which may
//! be a password.

use sqlparser::ast::Expr;
use sqlparser::dialect::Dialect;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer, Whitespace};

use crate::{Outcome, Refusal, Remarks, refuse};

/// Expressions are walked by recursion.
const MOST_TOKENS: usize = 20_000;
const BEGINNINGS: [&str; 9] =
    ["BEGIN", "CREATE", "DROP", "EXECUTE", "FLINK", "INSERT", "SELECT", "SET", "USE"];

#[derive(Debug)]
struct Flink;

impl Dialect for Flink {
    fn is_identifier_start(&self, c: char) -> bool {
        c.is_alphabetic() || c == '_'
    }

    fn is_identifier_part(&self, c: char) -> bool {
        c.is_alphanumeric() || c == '_' || c == '$'
    }
}

pub struct Words {
    parser: Parser<'static>,
    last_line: u64,
    /// A later line that begins as a statement does.
    next_statement: Option<u64>,
    /// Among options, where a slip of the quotes leaves a part of a password bare.
    pub is_discreet: bool,
}

pub fn statements(text: &str, remarks: &mut Remarks) -> Outcome<Vec<Words>> {
    let text = text.trim_start_matches('\u{feff}');
    let tokens = Tokenizer::new(&Flink, text).tokenize_with_location();
    let tokens = tokens.map_err(|error| Refusal(error.location.line, error.message))?;
    let mut kept = Vec::new();
    for token in tokens {
        match &token.token {
            Token::Whitespace(Whitespace::MultiLineComment(hint)) if hint.starts_with('+') => {
                judge_hint(hint, token.span.start.line, remarks)?
            }
            Token::Whitespace(_) => {}
            _ => kept.push(token),
        }
    }
    let parts = kept.split(|own| own.token == Token::SemiColon).filter(|own| !own.is_empty());
    parts.map(Words::of).collect()
}

fn judge_hint(hint: &str, line: u64, remarks: &mut Remarks) -> Outcome<()> {
    let names = hint.split('=').rev().skip(1);
    if hint.to_uppercase().contains("OPTIONS")
        && !names.map(str::trim_end).all(|own| own.ends_with("'server-id'"))
    {
        return refuse(
            line,
            "an OPTIONS hint cannot be carried over; move its options to the table's WITH clause",
        );
    }
    remarks.note(line, "the hint is needless here");
    Ok(())
}

impl Words {
    fn of(tokens: &[TokenWithSpan]) -> Outcome<Self> {
        let last_line = tokens.last().map_or(1, |own| own.span.start.line);
        let begins_anew = tokens.windows(2).find(|pair| {
            pair[0].span.start.line < pair[1].span.start.line
                && BEGINNINGS.iter().any(|own| pair[1].token.to_string().eq_ignore_ascii_case(own))
        });
        let mut words = Self {
            parser: Parser::new(&Flink).with_tokens_with_locations(tokens.into()),
            last_line,
            next_statement: begins_anew.map(|pair| pair[1].span.start.line),
            is_discreet: false,
        };
        if tokens.len() > MOST_TOKENS {
            return refuse(words.line(), "the statement has more than 20,000 words and signs");
        }
        // The client's prompt, which is pasted along.
        if words.take("FLINK SQL") {
            words.expect_sign(Token::Gt)?;
        }
        Ok(words)
    }

    pub fn line(&self) -> u64 {
        Some(self.parser.peek_token().span.start.line)
            .filter(|own| *own > 0)
            .unwrap_or(self.last_line)
    }

    pub fn peek(&self, ahead: usize) -> Token {
        self.parser.peek_nth_token(ahead).token
    }

    pub fn next(&mut self) -> Token {
        self.parser.next_token().token
    }

    pub fn is_done(&self) -> bool {
        self.peek(0) == Token::EOF
    }

    /// Whether these bare words, parted by blanks, come next.
    pub fn sees(&self, phrase: &str) -> bool {
        phrase.split(' ').enumerate().all(|(ahead, wanted)| {
            matches!(self.peek(ahead), Token::Word(own)
                if own.quote_style.is_none() && own.value.eq_ignore_ascii_case(wanted))
        })
    }

    pub fn take(&mut self, phrase: &str) -> bool {
        let is_next = self.sees(phrase);
        phrase.split(' ').filter(|_| is_next).for_each(|_| drop(self.next()));
        is_next
    }

    pub fn expect(&mut self, phrase: &str) -> Outcome<()> {
        if self.take(phrase) { Ok(()) } else { self.unexpected(phrase) }
    }

    pub fn take_sign(&mut self, sign: Token) -> bool {
        self.parser.consume_token(&sign)
    }

    pub fn expect_sign(&mut self, sign: Token) -> Outcome<()> {
        if self.parser.consume_token(&sign) {
            Ok(())
        } else {
            self.unexpected(&format!("`{sign}`"))
        }
    }

    pub fn name(&mut self) -> Outcome<String> {
        let Token::Word(word) = self.peek(0) else { return self.unexpected("a name") };
        self.next();
        Ok(word.value)
    }

    /// Its database, which is `current` unless one is named, and its own name.
    pub fn table_name(&mut self, current: &str) -> Outcome<(String, String)> {
        let mut names = (current.into(), self.name()?);
        while self.take_sign(Token::Period) {
            names = (names.1, self.name()?);
        }
        Ok(names)
    }

    /// For a statement that is not read word by word, and so could run on into the next.
    pub fn check_ends(&self) -> Outcome<()> {
        match self.next_statement {
            Some(line) => refuse(line, "a `;` is missing before this line"),
            None => Ok(()),
        }
    }

    pub fn text(&mut self) -> Outcome<String> {
        let Token::SingleQuotedString(text) = self.peek(0) else {
            return refuse(self.line(), "expected text in single quotes");
        };
        self.next();
        Ok(text)
    }

    /// Items in brackets. The last may have a comma too.
    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Outcome<T>) -> Outcome<Vec<T>> {
        self.expect_sign(Token::LParen)?;
        let mut items = Vec::new();
        while !self.take_sign(Token::RParen) {
            items.push(item(self)?);
            if !self.take_sign(Token::Comma) && self.peek(0) != Token::RParen {
                return self.unexpected("`,` or `)`");
            }
        }
        Ok(items)
    }

    /// Passes over the rest of a list's item.
    pub fn skip_item(&mut self) {
        let mut depth = 0;
        loop {
            match self.peek(0) {
                Token::EOF => return,
                Token::Comma | Token::RParen if depth == 0 => return,
                Token::LParen | Token::LBracket => depth += 1,
                Token::RParen | Token::RBracket => depth -= 1,
                _ => {}
            }
            self.next();
        }
    }

    pub fn expression(&mut self) -> Outcome<Expr> {
        let line = self.line();
        self.parser.parse_expr().map_err(|error| match error {
            ParserError::RecursionLimitExceeded => {
                Refusal(line, "the expression nests too deep".into())
            }
            ParserError::ParserError(cause) | ParserError::TokenizerError(cause) => {
                Refusal(line, format!("the expression cannot be read: {cause}"))
            }
        })
    }

    pub fn unexpected<T>(&self, wanted: &str) -> Outcome<T> {
        refuse(self.line(), format!("expected {wanted}, and found {}", self.shown(0)))
    }

    pub fn shown(&self, ahead: usize) -> String {
        match self.peek(ahead) {
            Token::EOF => "the statement's end".into(),
            _ if self.is_discreet => "something else".into(),
            Token::SingleQuotedString(_) => "a quoted text".into(),
            Token::Word(word) if word.quote_style == Some('"') => "a quoted text".into(),
            other => format!("`{other}`"),
        }
    }
}
