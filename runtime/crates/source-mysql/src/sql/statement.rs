//! Classifies a logged statement by what it does to tables.

use plugin_sdk::TableName;

use super::{Token, Tokens, alter, tokenize};
use crate::schema::evolve::Alteration;

const STRICT_MODES: u64 = 0b11 << 21;
/// Unless it was recognized before, a statement that begins so is about an account, a routine, a
/// view or the like.
const NO_TABLE_CHANGE_PREFIXES: [&str; 14] = [
    "CREATE",
    "ALTER",
    "DROP",
    "RENAME USER",
    "GRANT",
    "REVOKE",
    "SET PASSWORD",
    "SET DEFAULT ROLE",
    "ANALYZE",
    "OPTIMIZE",
    "FLUSH",
    "INSTALL",
    "UNINSTALL",
    "RELEASE SAVEPOINT",
];

/// The session that ran a statement.
#[derive(Clone, Copy)]
pub struct StatementContext<'c> {
    pub schema: &'c str,
    pub sql_mode: u64,
    /// The server takes a table's name in any letter case.
    pub ignores_case: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Statement {
    NoTableChange,
    Create {
        table: TableName,
        /// The table is new, and each of its rows will come as an event.
        logs_all_rows: bool,
        /// IF NOT EXISTS, which is logged even where it did nothing.
        may_exist: bool,
        /// What follows the name.
        body: Vec<Token>,
    },
    Alter {
        table: TableName,
        alteration: Alteration,
        /// An online schema change tool may lose rows or values through this statement.
        is_unsafe_online: bool,
        clauses: Vec<Token>,
        new_name: Option<TableName>,
        /// The table that it exchanges rows with.
        exchanged_with: Option<TableName>,
    },
    /// An online schema change tool puts a trigger on the table, to keep its copy up to date.
    OnlineChangeTrigger(TableName),
    /// The pairs are in order, so two tables can swap names.
    Rename(Vec<(TableName, TableName)>),
    Truncate(TableName),
    /// A truncate that may have been of a temporary table of this name.
    MayTruncate(TableName),
    /// It drops the rows that a table which is not transactional has lost.
    Repair(Vec<TableName>),
    Drop(Vec<TableName>),
    /// Creates or alters a database.
    DefineSchema {
        schema: String,
        is_new: bool,
        options: Vec<Token>,
    },
    DropSchema(String),
    /// Changes to rows, logged as the statement that made them; or anything unknown.
    Write {
        /// Set where the statement plainly writes to one table.
        table: Option<TableName>,
        /// Every schema that it may write to.
        schemas: Vec<String>,
    },
}

impl Statement {
    pub fn parse(sql: &str, context: StatementContext) -> Self {
        let tokens = tokenize(sql, context.sql_mode);
        let mut tokens = Tokens(tokens.strip_suffix(&[Token::Symbol(';')]).unwrap_or(&tokens));
        // MariaDB.
        if tokens.consume("SET STATEMENT") {
            tokens = tokens.after("FOR").unwrap_or(tokens);
        }
        context.parse_ddl(tokens).unwrap_or_else(|| context.parse_write(tokens))
    }

    /// The tables that it names.
    pub fn tables(&self) -> Vec<&TableName> {
        match self {
            Self::Create { table, .. } | Self::Truncate(table) | Self::MayTruncate(table) => {
                vec![table]
            }
            Self::Alter { table, new_name, exchanged_with, .. } => {
                [table].into_iter().chain(new_name).chain(exchanged_with).collect()
            }
            Self::Rename(pairs) => pairs.iter().flat_map(|(old, new)| [old, new]).collect(),
            Self::Repair(tables) | Self::Drop(tables) => tables.iter().collect(),
            Self::Write { table, .. } => table.iter().collect(),
            Self::NoTableChange
            | Self::OnlineChangeTrigger(_)
            | Self::DefineSchema { .. }
            | Self::DropSchema(_) => Vec::new(),
        }
    }
}

/// Normalizes a table's name, so that each table has one spelling.
pub fn table_name(schema: &str, table: &str, ignores_case: bool) -> TableName {
    match ignores_case {
        true => TableName::new(&schema.to_lowercase(), &table.to_lowercase()),
        false => TableName::new(schema, table),
    }
}

impl StatementContext<'_> {
    fn schema_name(self, schema: &str) -> String {
        table_name(schema, "", self.ignores_case).schema
    }

    pub(super) fn is_strict(self) -> bool {
        self.sql_mode & STRICT_MODES != 0
    }

    pub fn table(self, tokens: &mut Tokens) -> Option<TableName> {
        tokens.consume(".");
        let first = tokens.name()?;
        let (schema, table) =
            if tokens.consume(".") { (first, tokens.name()?) } else { (self.schema, first) };
        // MariaDB.
        if tokens.consume("WAIT") {
            tokens.name();
        }
        tokens.consume("NOWAIT");
        Some(table_name(schema, table, self.ignores_case))
    }

    fn parse_ddl(self, mut tokens: Tokens) -> Option<Statement> {
        let whole = tokens;
        if tokens.consume("TRUNCATE") {
            tokens.consume("TABLE");
            return self.table(&mut tokens).map(Statement::Truncate);
        }
        if tokens.consume_any(&["RENAME TABLE", "RENAME TABLES"]) {
            tokens.consume("IF EXISTS");
            let pair = |mut item: Tokens| {
                let from = self.table(&mut item).filter(|_| item.consume("TO"))?;
                Some((from, self.table(&mut item)?))
            };
            return tokens.items().map(pair).collect::<Option<_>>().map(Statement::Rename);
        }
        if tokens.consume_any(&["DROP TABLE", "DROP TABLES"]) {
            tokens.consume("IF EXISTS");
            let tables = tokens.items().map(|mut item| self.table(&mut item));
            return tables.collect::<Option<_>>().map(Statement::Drop);
        }
        if tokens.consume("REPAIR") {
            let tables = tokens
                .after("TABLE")
                .or(tokens.after("TABLES"))
                .into_iter()
                .flat_map(Tokens::items);
            return tables
                .map(|mut item| self.table(&mut item))
                .collect::<Option<_>>()
                .map(Statement::Repair);
        }
        let is_new = tokens.consume_any(&["CREATE DATABASE", "CREATE SCHEMA"]);
        if is_new || tokens.consume_any(&["ALTER DATABASE", "ALTER SCHEMA"]) {
            tokens.consume("IF NOT EXISTS");
            let options = [
                "DEFAULT",
                "CHARACTER SET",
                "CHAR SET",
                "CHARSET",
                "COLLATE",
                "ENCRYPTION",
                "READ ONLY",
            ];
            let name = if !is_new && tokens.starts_with_any(&options) {
                self.schema
            } else {
                tokens.name()?
            };
            return Some(Statement::DefineSchema {
                schema: self.schema_name(name),
                is_new,
                options: tokens.0.into(),
            });
        }
        let replaces = ["CREATE OR REPLACE DATABASE", "CREATE OR REPLACE SCHEMA"];
        if tokens.consume_any(&["DROP DATABASE", "DROP SCHEMA"]) || tokens.consume_any(&replaces) {
            tokens.consume("IF EXISTS");
            return Some(Statement::DropSchema(self.schema_name(tokens.name()?)));
        }
        if tokens.consume_any(&["CREATE TABLE", "CREATE OR REPLACE TABLE"]) {
            let may_exist = tokens.consume("IF NOT EXISTS");
            let table = self.table(&mut tokens)?;
            let selects = tokens.0.iter().any(|token| token.is("SELECT"));
            let logs_all_rows = !may_exist && !selects;
            return Some(Statement::Create {
                table,
                logs_all_rows,
                may_exist,
                body: tokens.0.into(),
            });
        }
        if tokens.consume("ALTER") {
            let (_, ignores) = (tokens.consume("ONLINE"), tokens.consume("IGNORE"));
            if tokens.consume("TABLE") {
                tokens.consume("IF EXISTS");
                return alter::parse(self.table(&mut tokens)?, tokens, ignores, self);
            }
        }
        if let Some(mut trigger) =
            whole.after("TRIGGER").filter(|_| whole.starts_with_any(&["CREATE"]))
        {
            let name = self.table(&mut trigger).map(|trigger| trigger.table).unwrap_or_default();
            if name.starts_with("pt_osc_") || name.starts_with("lhmt_") {
                return self.table(&mut trigger.after("ON")?).map(Statement::OnlineChangeTrigger);
            }
        }
        // A unique index can be the table's key.
        let unique = ["CREATE UNIQUE INDEX", "CREATE OR REPLACE UNIQUE INDEX", "DROP INDEX"];
        if tokens.consume_any(&unique) {
            let mut rest = tokens.after("ON")?;
            let (table, is_unique) = (self.table(&mut rest)?, whole.has_any(&["UNIQUE"]));
            let keywords = tokenize(if is_unique { "ADD UNIQUE" } else { "DROP INDEX" }, 0);
            let parts = if is_unique { rest.0 } else { &[] };
            return Some(Statement::Alter {
                table,
                alteration: Alteration::default(),
                is_unsafe_online: is_unique,
                clauses: [&keywords, tokens.before("ON").0, parts].concat(),
                new_name: None,
                exchanged_with: None,
            });
        }
        (whole.0.is_empty() || whole.starts_with_any(&NO_TABLE_CHANGE_PREFIXES))
            .then_some(Statement::NoTableChange)
    }

    fn parse_write(self, tokens: Tokens) -> Statement {
        if let Some(table) = self.single_written_table(tokens) {
            return Statement::Write { schemas: vec![table.schema.clone()], table: Some(table) };
        }
        let qualifiers = tokens.0.windows(2).filter(|pair| pair[1].is("."));
        let named = qualifiers.filter_map(|pair| Tokens(pair).name());
        Statement::Write {
            table: None,
            schemas: named.chain([self.schema]).map(|schema| self.schema_name(schema)).collect(),
        }
    }

    fn single_written_table(self, mut tokens: Tokens) -> Option<TableName> {
        if tokens.consume_any(&["LOAD DATA", "LOAD XML"]) {
            return self.table(&mut tokens.after("INTO TABLE")?);
        }
        let inserts = tokens.consume_any(&["INSERT", "REPLACE"]);
        let deletes = !inserts && tokens.consume("DELETE");
        (inserts || deletes || tokens.consume("UPDATE")).then_some(())?;
        while tokens.consume_any(&["LOW_PRIORITY", "HIGH_PRIORITY", "DELAYED", "IGNORE"]) {}
        (tokens.consume_any(&["INTO", "FROM"]) || !deletes).then_some(())?;
        let table = self.table(&mut tokens)?;
        let is_alone = tokens.0.is_empty() || tokens.starts_with_any(&["SET", "WHERE", "LIMIT"]);
        (inserts || is_alone).then_some(table)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse(sql: &str) -> Statement {
        Statement::parse(sql, StatementContext { schema: "db", sql_mode: 0, ignores_case: false })
    }

    fn table(name: &str) -> TableName {
        TableName::new("db", name)
    }

    #[test]
    fn comments_and_quotes_hide_nothing() {
        for sql in [
            "/* app */ truncate `a``b`",
            "-- x\n# y\nTRUNCATE TABLE db . `a``b`;",
            "/*!50001 TRUNCATE */ /*M!100100 TABLE */ `db`.`a``b`",
            "SET STATEMENT max_statement_time=1 FOR TRUNCATE `a``b` WAIT 5",
        ] {
            assert_eq!(parse(sql), Statement::Truncate(table("a`b")), "{sql}");
        }
        let ansi = StatementContext { schema: "db", sql_mode: 4, ignores_case: false };
        assert_eq!(Statement::parse(r#"TRUNCATE "a\""#, ansi), Statement::Truncate(table("a\\")));
        assert_eq!(parse("DROP TABLE 1a,表 /* generated */"), {
            Statement::Drop(vec![table("1a"), table("表")])
        });
    }

    #[test]
    fn only_known_statements_are_harmless() {
        for sql in [
            "CREATE DEFINER=`a`@`%` TRIGGER x AFTER INSERT ON t FOR EACH ROW DELETE FROM u",
            "DROP /*!40005 TEMPORARY */ TABLE IF EXISTS t",
            "CREATE INDEX i ON t (a)",
            "GRANT ALL ON *.* TO x",
            "# Dummy event",
        ] {
            assert_eq!(parse(sql), Statement::NoTableChange, "{sql}");
        }
        for sql in
            ["SELECT `other`.`f`(1)", "UPDATE t, other.u SET a = 1", "DELETE t FROM t, other.u"]
        {
            let schemas = vec!["other".into(), "db".into()];
            assert_eq!(parse(sql), Statement::Write { table: None, schemas }, "{sql}");
        }
        for sql in ["INSERT IGNORE t SELECT * FROM x.y", "DELETE FROM t", "UPDATE t SET a = x.y"] {
            let written = Statement::Write { table: Some(table("t")), schemas: vec!["db".into()] };
            assert_eq!(parse(sql), written, "{sql}");
        }
    }

    proptest! {
        #[test]
        fn no_text_panics(sql in r#"(ALTER TABLE t |RENAME TABLE )?(ADD |CHANGE |[(),.`'"\\é*/!#-]|a ){0,24}"#) {
            parse(&sql);
        }
    }
}
