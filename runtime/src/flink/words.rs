//! Splits a job into statements, and reads their words. No message repeats a quoted text, which may
//! be a password.

use sqlparser::ast::Expr;
use sqlparser::dialect::Dialect;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer, Whitespace};

use super::{Outcome, Refusal, Remarks, refuse};

/// Expressions are walked by recursion.
const MOST_TOKENS: usize = 20_000;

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
    let mut names = hint.split('\'').skip(1).step_by(4);
    match names.find(|name| *name != "server-id") {
        Some(name) if hint.to_uppercase().contains("OPTIONS") => {
            refuse(line, format!("move the hint's option '{name}' to the table's WITH clause"))
        }
        _ => {
            remarks.note(line, "the hint is needless here");
            Ok(())
        }
    }
}

impl Words {
    fn of(tokens: &[TokenWithSpan]) -> Outcome<Self> {
        let last_line = tokens.last().map_or(1, |own| own.span.start.line);
        let mut words = Self {
            parser: Parser::new(&Flink).with_tokens_with_locations(tokens.into()),
            last_line,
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

    /// Less its catalog and its database.
    pub fn table_name(&mut self) -> Outcome<String> {
        let mut name = self.name()?;
        while self.take_sign(Token::Period) {
            name = self.name()?;
        }
        Ok(name)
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
            Token::SingleQuotedString(_) => "a quoted text".into(),
            Token::Word(word) if word.quote_style == Some('"') => "a quoted text".into(),
            other => format!("`{other}`"),
        }
    }
}
