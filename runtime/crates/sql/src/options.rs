//! A WITH clause. Each option is either read, known to be needless, or refused.

use sqlparser::tokenizer::Token;

use crate::words::Words;
use crate::{Outcome, Remarks, refuse};

#[derive(Clone, Default)]
pub struct Options {
    line: u64,
    left: Vec<Given>,
}

#[derive(Clone)]
pub struct Given {
    pub name: String,
    pub value: String,
    pub line: u64,
}

impl Options {
    pub fn parse(words: &mut Words, remarks: &mut Remarks) -> Outcome<Self> {
        let mut options = Self { line: words.line(), left: Vec::new() };
        words.is_discreet = true;
        words.list(|words| {
            let (line, name) = (words.line(), words.text()?.trim().to_owned());
            words.expect_sign(Token::Eq)?;
            if options.take(&name).is_some() {
                remarks.note(line, format!("'{name}' is repeated; the last counts"));
            }
            options.left.push(Given { name, value: words.text()?, line });
            Ok(())
        })?;
        words.is_discreet = false;
        Ok(options)
    }

    pub fn inherit(&mut self, other: &Self) {
        let is_new = |given: &&Given| self.left.iter().all(|own| own.name != given.name);
        let new: Vec<Given> = other.left.iter().filter(is_new).cloned().collect();
        self.left.extend(new);
        self.line = self.line.max(other.line);
    }

    pub fn take(&mut self, name: &str) -> Option<Given> {
        self.left.extract_if(.., |own| own.name.eq_ignore_ascii_case(name)).next()
    }

    /// Those whose names begin so, less that beginning.
    pub fn take_all(&mut self, beginning: &str) -> Vec<Given> {
        let taken = self.left.extract_if(.., |own| own.name.starts_with(beginning));
        taken.map(|own| Given { name: own.name[beginning.len()..].into(), ..own }).collect()
    }

    pub fn value(&mut self, name: &str) -> Option<String> {
        self.take(name).map(|own| own.value.trim().into())
    }

    pub fn require(&mut self, name: &str) -> Outcome<Given> {
        let mut given = self.take(name).filter(|own| !own.value.trim().is_empty());
        given.iter_mut().for_each(|own| own.value = own.value.trim().into());
        given.map_or_else(|| refuse(self.line, format!("the option '{name}' is missing")), Ok)
    }

    /// `needless` has names, of which those that end in `*` stand for all that begin so, and
    /// `name=value` for what is needless only with that value.
    pub fn finish(self, needless: &[&str], remarks: &mut Remarks) -> Outcome<()> {
        for Given { name, value, line } in self.left {
            let (own, pair) =
                (name.to_lowercase(), format!("{name}={}", value.trim()).to_lowercase());
            let covers = |pattern: &&str| match pattern.strip_suffix('*') {
                Some(beginning) => own.starts_with(beginning),
                None => *pattern == own || *pattern == pair,
            };
            if !needless.iter().any(covers) {
                return refuse(
                    line,
                    format!(
                        "the option '{name}' cannot be carried over; take it out if the job can do without"
                    ),
                );
            }
            remarks.note(line, format!("'{name}' is needless here"));
        }
        Ok(())
    }
}
