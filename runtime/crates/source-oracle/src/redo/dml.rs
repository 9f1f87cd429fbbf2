//! Parses the redo text of an INSERT, an UPDATE or a DELETE.

use anyhow::{Result, bail};

use super::scanner::Scanner;
use super::{Literal, Pairs};

/// Bounds the search for where an unescaped string ends.
const MAX_READINGS: usize = 10_000;

#[derive(Debug, Default, PartialEq)]
pub struct Dml<'a> {
    /// The inserted values, or those after `set`.
    pub assigned: Pairs<'a>,
    /// The values after `where`.
    pub conditions: Pairs<'a>,
    /// The text can be read in several ways, and the values on which those differ are unknown.
    pub is_ambiguous: bool,
}

pub const AMBIGUOUS: &str =
    "Oracle left an apostrophe unescaped, and the redo text can be read in more than one way";

/// Oracle fails to double the apostrophes in short values of some columns, the `unescaped` ones.
/// Of such a statement, only what every reading agrees on is known.
pub fn parse<'a>(sql: &'a str, unescaped: &dyn Fn(&str) -> bool) -> Result<Dml<'a>> {
    let fault = match Parser::new(sql, &|_| false, &[]).statement() {
        Ok(dml) => return Ok(dml),
        Err(fault) => fault,
    };
    let (mut readings, mut untried) = (Vec::<Dml>::new(), vec![Vec::new()]);
    for _ in 0..MAX_READINGS {
        let Some(choices) = untried.pop() else {
            // A value that swallows the whole `where` leaves no row to change.
            if readings.iter().any(|dml| !dml.conditions.is_empty()) {
                readings.retain(|dml| !dml.conditions.is_empty());
            }
            return readings.into_iter().reduce(Dml::agreed_with).ok_or(fault);
        };
        let mut parser = Parser::new(sql, unescaped, &choices);
        match (parser.statement(), parser.undecided) {
            (Ok(dml), _) => readings.push(dml),
            (Err(_), count) => {
                untried.extend((0..count).map(|choice| [&choices[..], &[choice]].concat()))
            }
        }
    }
    bail!(AMBIGUOUS)
}

impl Dml<'_> {
    fn agreed_with(mut self, other: Self) -> Self {
        self.conditions.retain(|pair| other.conditions.contains(pair));
        for pair in self.assigned.iter_mut().filter(|pair| !other.assigned.contains(pair)) {
            pair.1 = Literal::Unknown;
        }
        for (name, _) in other.assigned {
            if self.assigned.iter().all(|(known, _)| *known != name) {
                self.assigned.push((name, Literal::Unknown));
            }
        }
        Self { is_ambiguous: true, ..self }
    }
}

struct Parser<'a, 'c> {
    scanner: Scanner<'a>,
    unescaped: &'c dyn Fn(&str) -> bool,
    /// For each unescaped value to come, which of its possible ends to take.
    choices: &'c [usize],
    /// The number of possible ends of the value at which the choices ran out.
    undecided: usize,
}

impl<'a, 'c> Parser<'a, 'c> {
    fn new(sql: &'a str, unescaped: &'c dyn Fn(&str) -> bool, choices: &'c [usize]) -> Self {
        Self { scanner: Scanner::new(sql), unescaped, choices, undecided: 0 }
    }

    fn statement(&mut self) -> Result<Dml<'a>> {
        let mut dml = Dml::default();
        if self.scanner.take_word("insert") {
            self.scanner.require_word("into")?;
            self.scanner.table()?;
            dml.assigned = self.inserted()?;
        } else if self.scanner.take_word("update") {
            self.scanner.table()?;
            self.scanner.require_word("set")?;
            dml.assigned = self.assignments()?;
            dml.conditions = self.conditions()?;
        } else {
            self.scanner.require_word("delete").and_then(|()| self.scanner.require_word("from"))?;
            self.scanner.table()?;
            dml.conditions = self.conditions()?;
        }
        self.scanner.end().map(|()| dml)
    }

    fn inserted(&mut self) -> Result<Pairs<'a>> {
        let mut pairs = Vec::with_capacity(16);
        self.scanner.require("(")?;
        while pairs.is_empty() || self.scanner.take(",") {
            pairs.push((self.scanner.column()?, Literal::Unknown));
        }
        self.scanner.require(")").and_then(|()| self.scanner.require_word("values"))?;
        for (index, (name, value)) in pairs.iter_mut().enumerate() {
            self.scanner.require(if index == 0 { "(" } else { "," })?;
            *value = self.value(name)?;
        }
        self.scanner.require(")").map(|()| pairs)
    }

    fn assignments(&mut self) -> Result<Pairs<'a>> {
        let mut pairs = Vec::new();
        while pairs.is_empty() || self.scanner.take(",") {
            let name = self.scanner.column()?;
            self.scanner.require("=")?;
            pairs.push((name, self.value(name)?));
        }
        Ok(pairs)
    }

    fn conditions(&mut self) -> Result<Pairs<'a>> {
        let mut pairs = Vec::new();
        let mut more = self.scanner.take_word("where");
        while more {
            let name = self.scanner.condition_column()?;
            let value = if self.scanner.is_null()? {
                Literal::Null
            } else {
                self.value(name.unwrap_or_default())?
            };
            pairs.extend(name.map(|name| (name, value)));
            more = self.scanner.take_word("and");
        }
        Ok(pairs)
    }

    fn value(&mut self, column: &str) -> Result<Literal<'a>> {
        let Some(text) =
            self.scanner.rest().strip_prefix('\'').filter(|_| (self.unescaped)(column))
        else {
            return self.scanner.literal();
        };
        let follows = |rest: &str| {
            rest.is_empty()
                || [",", ")", ";", " where ", " and "].iter().any(|next| rest.starts_with(next))
        };
        let mut ends =
            text.match_indices('\'').map(|(end, _)| end).filter(|end| follows(&text[end + 1..]));
        let Some((choice, later)) = self.choices.split_first() else {
            self.undecided = ends.count();
            bail!("undecided");
        };
        self.choices = later;
        let end = ends.nth(*choice).ok_or_else(|| self.scanner.expected("the end of a string"))?;
        // Beside an unescaped value there may be one that is escaped as it should be.
        if !text[..end].replace("''", "").contains('\'') {
            return self.scanner.literal();
        }
        self.scanner.advance(end + 2);
        Ok(Literal::Text(text[..end].into()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn texts(sql: &str) -> Result<Vec<String>> {
        let Dml { assigned, conditions, .. } = parse(sql, &|name| name.starts_with("LONG"))?;
        let show = |(name, value): (&str, Literal)| match value {
            Literal::Text(text) => format!("{name}={text}"),
            other => format!("{name}:{other:?}"),
        };
        Ok(assigned.into_iter().chain(conditions).map(show).collect())
    }

    #[test]
    fn a_surrogate_pair_may_be_cut_between_calls() {
        let sql = r#"update "S"."T" a set a."N" = UNISTR('a||\D83D') || UNISTR('\DE00\\') || 'b' where "K"  IS NULL"#;
        assert_eq!(texts(sql).unwrap(), ["N=a||😀\\b", "K:Null"]);
    }

    #[test]
    fn a_lone_apostrophe_leaves_unknown_what_its_readings_differ_on() {
        let update = r#"update "S"."T" set "LONG" = 'l'a', "B" = 'it''s' where "K" = '1' and "LONG" = 'd'or'"#;
        assert_eq!(texts(update).unwrap(), ["LONG:Unknown", "B:Unknown", "K=1", "LONG=d'or"]);
        assert_eq!(
            texts(r#"insert into "S"."T"("LONG","B") values ('l'a','it''s')"#).unwrap(),
            ["LONG=l'a", "B=it's"]
        );
        assert_eq!(
            texts(r#"insert into "S"."T"("K","LONG","LONG2") values ('1','a'b','c','d')"#).unwrap(),
            ["K=1", "LONG:Unknown", "LONG2:Unknown"]
        );
        assert!(texts(r#"insert into "S"."T"("B") values ('l'a')"#).is_err());
    }

    proptest! {
        #[test]
        fn any_text_stays_text(text in "(.|\n|'|,| and |NULL|\\)|\\|\\||/\\*|--)*") {
            let quoted = text.replace('\'', "''");
            let sql = format!(r#"update "S"."T" set "A" = '{quoted}' where "B" = '{quoted}' and ROWID = 'x';"#);
            prop_assert_eq!(texts(&sql).unwrap(), [format!("A={text}"), format!("B={text}")]);
            for (end, _) in sql.char_indices() {
                drop(texts(&sql[..end]));
            }
        }
    }
}
