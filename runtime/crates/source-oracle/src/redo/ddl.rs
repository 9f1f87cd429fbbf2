//! Works out what a DDL statement does to a table's rows. The text is as the user typed it, and may
//! hold secrets, so none of it goes into a message.

use super::scanner::Scanner;

#[derive(Debug, PartialEq)]
pub enum Ddl {
    Truncate,
    /// Rows come or go with no redo.
    MovesRows,
    Alters(Vec<Alteration>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Alteration {
    /// A new column that existing rows get a value in.
    AddWithValues(String),
    RenameColumn {
        from: String,
        to: String,
    },
    /// Columns that are dropped or set unused. The list may hold other words too.
    RemoveColumns {
        names: Vec<String>,
        moves_others: bool,
    },
    RenameTable(String),
    DropTable,
}

#[derive(PartialEq)]
pub(super) enum Token {
    /// In upper case.
    Word(String),
    Quoted(String),
    Mark(char),
}

pub fn classify(sql: &str) -> Ddl {
    let tokens = tokens(sql);
    let words: Vec<&str> = tokens.iter().map(Token::word).collect();
    let name = |index: usize| tokens.get(index).map(Token::name).unwrap_or_default();
    let alteration = match words[..] {
        ["TRUNCATE", "TABLE" | "CLUSTER", ..] => return Ddl::Truncate,
        ["DROP", "TABLE", ..] => Alteration::DropTable,
        ["RENAME", _, "TO", ..] => Alteration::RenameTable(name(3)),
        ["ALTER", "TABLE", ..] => {
            let start = if words.get(2..4) == Some(&["IF", "EXISTS"]) { 5 } else { 3 };
            let start =
                if tokens.get(start) == Some(&Token::Mark('.')) { start + 2 } else { start };
            match *words.get(start..).unwrap_or_default() {
                [
                    "DROP" | "TRUNCATE" | "EXCHANGE",
                    "PARTITION" | "SUBPARTITION" | "PARTITIONS" | "SUBPARTITIONS",
                    ..,
                ] => {
                    return Ddl::MovesRows;
                }
                ["RENAME", "COLUMN", ..] => {
                    Alteration::RenameColumn { from: name(start + 2), to: name(start + 4) }
                }
                ["RENAME", "TO", ..] => Alteration::RenameTable(name(start + 2)),
                ["DROP", "COLUMN" | "UNUSED" | "", ..] | ["SET", "UNUSED", ..] => {
                    let names = (start + 1..tokens.len()).map(name).filter(|name| !name.is_empty());
                    let moves_others = words[start..].contains(&"DROP");
                    Alteration::RemoveColumns { names: names.collect(), moves_others }
                }
                ref clauses if clauses.windows(2).any(|pair| pair == ["INCLUDING", "ROWS"]) => {
                    return Ddl::MovesRows;
                }
                _ => {
                    return Ddl::Alters(added_with_values(tokens.get(start..).unwrap_or_default()));
                }
            }
        }
        _ => return Ddl::Alters(Vec::new()),
    };
    Ddl::Alters(vec![alteration])
}

/// Whether the statement keeps every row, but retires the object ids of some partitions.
pub fn regroups_partitions(sql: &str) -> bool {
    tokens(sql).windows(2).any(|pair| {
        matches!(pair[0].word(), "SPLIT" | "MERGE" | "COALESCE")
            && pair[1].word().contains("PARTITION")
    })
}

/// Whether the statement empties other tables than the one that it names.
pub fn truncates_others(sql: &str) -> bool {
    let tokens = tokens(sql);
    let words: Vec<&str> = tokens.iter().map(Token::word).collect();
    matches!(words[..], ["TRUNCATE", kind, ..] if kind == "CLUSTER" || words.contains(&"CASCADE"))
}

/// A constraint that `ALTER TABLE` puts into force.
#[derive(Debug, PartialEq)]
pub enum EnforcedConstraint {
    PrimaryKey,
    Named(String),
}

pub fn enforced_constraint(sql: &str) -> Option<EnforcedConstraint> {
    let tokens = tokens(sql);
    let words: Vec<&str> = tokens.iter().map(Token::word).collect();
    let has = |word: &str| words.contains(&word);
    if words.first() != Some(&"ALTER") || has("SUPPLEMENTAL") {
        return None;
    }
    if (has("ADD") || has("ENABLE")) && words.windows(2).any(|pair| pair == ["PRIMARY", "KEY"]) {
        return Some(EnforcedConstraint::PrimaryKey);
    }
    let name = tokens.get(words.iter().position(|word| *word == "CONSTRAINT")? + 1)?.name();
    has("ENABLE").then_some(EnforcedConstraint::Named(name))
}

/// Whether the statement may let later loads of a table write no redo. An index does not count.
pub fn mentions_nologging(sql: &str) -> bool {
    let tokens = tokens(sql);
    let mut words = tokens.iter().map(Token::word).take_while(|word| *word != "INDEX");
    words.any(|word| matches!(word, "NOLOGGING" | "FILESYSTEM_LIKE_LOGGING"))
}

/// The schema, if it is given, and the table that trades its rows with a partition.
pub fn exchanged_table(sql: &str) -> Option<(Option<String>, String)> {
    let tokens = tokens(sql);
    let mut rest = &tokens[tokens.iter().position(|token| token.word() == "EXCHANGE")?..];
    rest = &rest[rest
        .windows(2)
        .position(|pair| (pair[0].word(), pair[1].word()) == ("WITH", "TABLE"))?..];
    match rest {
        [_, _, schema, Token::Mark('.'), table, ..] => Some((Some(schema.name()), table.name())),
        _ => Some((None, rest.get(2)?.name())),
    }
}

/// Finds `ADD name … DEFAULT x` and `ADD (name … DEFAULT x, …)`, and identity columns. The catalog
/// ignores a name that is not a new column's.
fn added_with_values(clauses: &[Token]) -> Vec<Alteration> {
    let (mut found, mut column, mut depth) = (Vec::new(), None, 0_usize);
    for (index, token) in clauses.iter().enumerate() {
        let next = |ahead: usize| clauses.get(index + ahead);
        let list_opens = index > 0 && clauses[index - 1].word() == "ADD";
        match token {
            Token::Mark('(') if list_opens => (column, depth) = (next(1), 0),
            Token::Mark('(') => depth += 1,
            Token::Mark(')') => depth = depth.saturating_sub(1),
            Token::Mark(',') if depth == 0 => column = next(1),
            _ if token.word() == "ADD" => column = next(1),
            _ if token.word() == "MODIFY" => column = None,
            _ if token.word() == "IDENTITY"
                || (token.word() == "DEFAULT" && next(1).map(Token::word) != Some("NULL")) =>
            {
                found.extend(column.take().map(|column| Alteration::AddWithValues(column.name())));
            }
            _ => {}
        }
    }
    found
}

pub(super) fn tokens(sql: &str) -> Vec<Token> {
    let (mut scanner, mut tokens) = (Scanner::new(sql), Vec::new());
    while let Some(first) = scanner.rest().chars().next() {
        tokens.push(match (first, scanner.word()) {
            ('"', _) => Token::Quoted(scanner.quoted_name().unwrap_or_default().into()),
            ('\'', _) => Token::Quoted(scanner.string().unwrap_or_default().into()),
            (mark, "") => {
                scanner.advance(mark.len_utf8());
                Token::Mark(mark)
            }
            (_, word) => Token::Word(word.to_uppercase()),
        });
    }
    tokens
}

impl Token {
    /// Empty for all but a word.
    pub(super) fn word(&self) -> &str {
        if let Self::Word(word) = self { word } else { "" }
    }

    pub(super) fn name(&self) -> String {
        if let Self::Quoted(name) = self { name } else { self.word() }.to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::Alteration::*;
    use super::*;

    #[test]
    fn statements_are_read_as_users_type_them() {
        let alters = |alteration| Ddl::Alters(vec![alteration]);
        let nothing = || Ddl::Alters(Vec::new());
        for (sql, expected) in [
            ("/* night job */ Truncate\n TABLE \"S\".\"T\" drop storage", Ddl::Truncate),
            ("-- old\nalter table s.t truncate partition p1", Ddl::MovesRows),
            ("ALTER TABLE t EXCHANGE PARTITION p WITH TABLE u", Ddl::MovesRows),
            (
                "alter table t add partition p9 values (default)",
                alters(AddWithValues("PARTITION".into())),
            ),
            (
                "alter table t rename column a to \"b\"",
                alters(RenameColumn { from: "A".into(), to: "b".into() }),
            ),
            ("rename t to u", alters(RenameTable("U".into()))),
            (
                "alter table t drop (a, b)",
                alters(RemoveColumns { names: vec!["A".into(), "B".into()], moves_others: true }),
            ),
            (
                "alter table t add (a number(9,2), b number(9,2) default 0, c date default null)",
                alters(AddWithValues("B".into())),
            ),
            ("alter table t modify (a default 1)", nothing()),
            ("comment on table t is 'truncate table t'", nothing()),
            ("alter table", nothing()),
        ] {
            assert_eq!(classify(sql), expected, "{sql}");
        }
    }

    #[test]
    fn an_index_without_redo_leaves_its_table_logged() {
        assert!(mentions_nologging("alter table t move nologging"));
        assert!(mentions_nologging("alter table t modify lob (c) (filesystem_like_logging)"));
        assert!(!mentions_nologging("create unique index i on t (a) nologging"));
        assert!(!mentions_nologging("alter table t add unique (a) using index nologging"));
    }
}
