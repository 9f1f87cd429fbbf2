//! Parses the columns that an `ALTER TABLE` adds or modifies, as far as its text describes them.

use super::ddl::{Token, tokens};

#[derive(Debug, PartialEq)]
pub struct DeclaredColumn {
    pub name: String,
    pub is_new: bool,
    /// As the catalog names it; `None` where the text gives none of Oracle's own types.
    pub data_type: Option<String>,
    /// The numbers after the type.
    pub size: (Option<u32>, Option<i32>),
    pub is_virtual: bool,
    pub has_default: bool,
}

/// The result may include a word that is not a column's name. Such an item has no type.
pub fn declared(sql: &str) -> Vec<DeclaredColumn> {
    let tokens = tokens(sql);
    let (mut found, mut rest) = (Vec::new(), &tokens[..]);
    let is_verb = |token: &Token| matches!(token.word(), "ADD" | "MODIFY");
    if !matches!(rest, [alter, table, ..] if alter.word() == "ALTER" && table.word() == "TABLE") {
        return found;
    }
    while let Some(verb) = rest.iter().position(is_verb) {
        let is_new = rest[verb].word() == "ADD";
        rest = &rest[verb + 1..];
        let clause = &rest[..rest.iter().position(is_verb).unwrap_or(rest.len())];
        let mut depth = 0;
        let ends_item = |token: &Token| {
            depth += i32::from(*token == Token::Mark('(')) - i32::from(*token == Token::Mark(')'));
            depth < 0 || (depth == 0 && *token == Token::Mark(','))
        };
        let items = clause.strip_prefix(&[Token::Mark('(')]).unwrap_or(clause).split(ends_item);
        found.extend(items.filter_map(|item| column(item, is_new)));
    }
    found
}

fn column(item: &[Token], is_new: bool) -> Option<DeclaredColumn> {
    let (name, rest) = item.split_first()?;
    let words: Vec<&str> = rest.iter().map(Token::word).collect();
    let size = size(rest);
    let has = |word: &str| words.contains(&word);
    let fraction = size.0.unwrap_or(6);
    let (data_type, size) = match words[..] {
        _ if matches!(name.word(), "CONSTRAINT" | "PARTITION" | "SUBPARTITION") => return None,
        ["INTEGER" | "INT" | "SMALLINT", ..] => ("NUMBER".into(), (None, Some(0))),
        ["DECIMAL" | "DEC" | "NUMERIC", ..] => ("NUMBER".into(), (size.0, size.1.or(Some(0)))),
        ["REAL" | "DOUBLE", ..] => ("FLOAT".into(), size),
        ["VARCHAR", ..] | ["CHAR" | "CHARACTER", "VARYING", ..] => ("VARCHAR2".into(), size),
        ["CHAR" | "CHARACTER", ..] => ("CHAR".into(), (size.0.or(Some(1)), None)),
        ["LONG", "RAW", ..] => ("LONG RAW".into(), size),
        ["TIMESTAMP", ..] => {
            let zone = words.iter().take(6).position(|word| *word == "WITH");
            let zone = match zone.map(|with| words.get(with + 1)) {
                None => "",
                Some(Some(&"LOCAL")) => " WITH LOCAL TIME ZONE",
                Some(_) => " WITH TIME ZONE",
            };
            (format!("TIMESTAMP({fraction}){zone}"), (None, None))
        }
        ["INTERVAL", unit @ ("YEAR" | "DAY"), ..] => (format!("INTERVAL {unit}"), (None, None)),
        [
            name @ ("NUMBER" | "FLOAT" | "BINARY_FLOAT" | "BINARY_DOUBLE" | "VARCHAR2"
            | "NVARCHAR2" | "NCHAR" | "RAW" | "LONG" | "DATE" | "CLOB" | "NCLOB" | "BLOB"
            | "XMLTYPE"),
            ..,
        ] => (name.into(), size),
        _ => (String::new(), size),
    };
    let is_expression = |pair: &[Token]| pair[0].word() == "AS" && pair[1] == Token::Mark('(');
    Some(DeclaredColumn {
        name: name.name(),
        is_new,
        data_type: (!data_type.is_empty()).then_some(data_type),
        size,
        is_virtual: rest.windows(2).any(is_expression),
        has_default: has("DEFAULT") || has("IDENTITY"),
    })
}

/// Reads `(9)`, `(9 CHAR)`, `(*, 2)` or `(5, -2)` just behind a type's name.
fn size(declaration: &[Token]) -> (Option<u32>, Option<i32>) {
    let words = 1 + usize::from(declaration.get(1).is_some_and(|next| next.word() == "VARYING"));
    let list = declaration.get(words..).and_then(|rest| rest.strip_prefix(&[Token::Mark('(')]));
    let list = list.unwrap_or_default().iter().take_while(|token| **token != Token::Mark(')'));
    let text: String = list
        .map(|token| if let Token::Mark(mark) = token { mark.to_string() } else { token.name() })
        .collect();
    let (first, second) = text.split_once(',').unwrap_or((&text, ""));
    (first.trim_end_matches(char::is_alphabetic).parse().ok(), second.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_are_found_however_the_statement_is_typed() {
        let found = |sql: &str| -> Vec<String> {
            let typed = declared(sql).into_iter().filter_map(|column| {
                let verb = if column.is_new { '+' } else { '~' };
                Some(format!("{verb}{} {} {:?}", column.name, column.data_type?, column.size))
            });
            typed.collect()
        };
        assert_eq!(
            found(
                "alter table t add (a number(5,-2) default f(1, 2), \"add\" varchar(9 char), \
                 constraint c check (a > 0)) modify b timestamp(3) with local time zone"
            ),
            [
                "+A NUMBER (Some(5), Some(-2))",
                "+add VARCHAR2 (Some(9), None)",
                "~B TIMESTAMP(3) WITH LOCAL TIME ZONE (None, None)"
            ]
        );
        assert_eq!(found("ALTER TABLE t ADD n INT"), ["+N NUMBER (None, Some(0))"]);
        assert!(found("alter table t add supplemental log data (all) columns").is_empty());
        assert!(found("comment on table t is 'add a date'").is_empty());
    }
}
