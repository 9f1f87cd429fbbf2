//! Plays seeded random DDL and rows. A run that lags behind all of it, on a server that logs no column
//! names, must give the same changes as a reference, or copy the table again.
//!
//! The reference is a second server with full metadata. MySQL 5.7 has none, so there it is a run
//! that has read the catalog after each statement.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::{MysqlSource, Release, on_releases, seed};

const TABLES: usize = 60;
const ROUNDS: usize = 4;
const JSON_SINK: &str = "allow_time_zones = [\"*\"]\n[[sink]]\ntype = \"print\"\n";
const PLAIN_TYPES: [&str; 34] = [
    "TINYINT",
    "BOOL",
    "SMALLINT UNSIGNED",
    "MEDIUMINT(5) ZEROFILL",
    "INTEGER",
    "INT UNSIGNED",
    "INT8 UNSIGNED",
    "BIGINT SIGNED",
    "DECIMAL",
    "NUMERIC(9,3)",
    "DEC(4) UNSIGNED",
    "FLOAT",
    "FLOAT(30)",
    "FLOAT(7,2)",
    "REAL",
    "DOUBLE PRECISION",
    "BIT",
    "BIT(11)",
    "YEAR",
    "DATE",
    "TIME(2)",
    "DATETIME",
    "DATETIME(6)",
    "TIMESTAMP(3) NULL",
    "BINARY(3)",
    "VARBINARY(300)",
    "BLOB",
    "BLOB(200)",
    "LONG VARBINARY",
    "JSON",
    "NCHAR(4)",
    "NATIONAL VARCHAR(90)",
    "CHAR(3) BYTE",
    "CHAR(5) ASCII",
];
const TEXT_TYPES: [&str; 11] = [
    "CHAR",
    "CHAR(70)",
    "VARCHAR(9)",
    "CHARACTER VARYING(100)",
    "TINYTEXT",
    "TEXT",
    "TEXT(100)",
    "LONG",
    "ENUM('a', 'é ', 'c''d')",
    r#"ENUM("x,y", 'b\\', 'a')"#,
    "SET('r', 'w', 'x')",
];
const CHARSETS: [&str; 6] = [
    "CHARSET latin1",
    "CHARACTER SET utf8",
    "CHARSET utf8mb4 COLLATE utf8mb4_bin",
    "CHARACTER SET 'gbk'",
    "COLLATE cp1250_general_ci",
    "CHARSET utf8mb4",
];
const ATTRIBUTES: [&str; 5] =
    ["NOT NULL", "NULL", "DEFAULT NULL", "COMMENT 'not null, first'", "/* UNSIGNED */"];

fn pick<'p>(all: &[&'p str], rng: &mut Rng) -> &'p str {
    all[rng.usize(..all.len())]
}

fn column_type(rng: &mut Rng) -> String {
    let kind = match rng.u8(..8) {
        0..4 => pick(&PLAIN_TYPES, rng).into(),
        4..6 => pick(&TEXT_TYPES, rng).into(),
        6 => format!("{} {}", pick(&TEXT_TYPES, rng), pick(&CHARSETS, rng)),
        _ => format!("{} BINARY", pick(&TEXT_TYPES, rng)),
    };
    format!("{kind} {}", if rng.bool() { pick(&ATTRIBUTES, rng) } else { "" })
}

fn clause(columns: &[String], rng: &mut Rng) -> String {
    let mut existing = || {
        let name = &columns[rng.usize(..columns.len())];
        [format!("`{name}`"), format!("`{}`", name.to_uppercase())][rng.usize(..2)].clone()
    };
    let (old, other) = (existing(), existing());
    let (new, kind) = (format!("c{}", rng.u8(..30)), column_type(rng));
    let place = [String::new(), String::new(), "FIRST".into(), format!("AFTER {other}")]
        [rng.usize(..4)]
    .clone();
    match rng.u8(..40) {
        0..8 => format!("ADD COLUMN {new} {kind} {place}"),
        8 => format!("ADD ({new} {kind}, `d {new}` INT DEFAULT -1)"),
        9 => format!("ADD {new} TIMESTAMP DEFAULT CURRENT_TIMESTAMP ON UPDATE NOW() {place}"),
        10 => format!("ADD {new} INT AS (LENGTH({old})) {place}"),
        11..15 => format!("DROP {old}"),
        15..21 => format!("MODIFY {old} {kind} {place}"),
        21..26 => format!("CHANGE COLUMN {old} {new} {kind} {place}"),
        26..28 => format!("RENAME COLUMN {old} TO {new}"),
        28 => format!("CHANGE {old} {other} {kind}, CHANGE {other} {old} {kind}"),
        29..31 => format!("DEFAULT {}", pick(&CHARSETS, rng)),
        31..33 => format!("CONVERT TO {}", pick(&CHARSETS, rng)),
        33 => format!("DROP PRIMARY KEY, ADD CONSTRAINT PRIMARY KEY ({old}, {other} DESC)"),
        34 => format!("ADD UNIQUE KEY i{new} ({old})"),
        35 => format!("ADD INDEX ({old}), ENGINE = InnoDB"),
        36 => format!("ALTER {old} SET DEFAULT 1"),
        37 => format!("ADD IF NOT EXISTS {new} {kind}, DROP COLUMN IF EXISTS c1"),
        38 => "DROP PRIMARY KEY".into(),
        _ => "COMMENT = 'charset latin1', ALGORITHM = COPY".into(),
    }
}

fn statements(table: &str, columns: &[String], rng: &mut Rng) -> Vec<String> {
    let clauses: Vec<_> = (0..[1, 1, 2, 3][rng.usize(..4)]).map(|_| clause(columns, rng)).collect();
    let clauses = clauses.join(", ");
    match rng.u8(..20) {
        0 => vec![
            format!("CREATE TABLE _{table}_gho LIKE {table}"),
            format!("ALTER TABLE _{table}_gho {clauses}"),
            format!("RENAME TABLE {table} TO _{table}_del, _{table}_gho TO {table}"),
        ],
        1 => vec![
            format!("ALTER DATABASE {}", pick(&CHARSETS, rng)),
            format!(
                "CREATE TABLE _{table}_gho (id SERIAL, c1 {}, c2 {}, PRIMARY KEY (id))",
                column_type(rng),
                column_type(rng)
            ),
            format!("RENAME TABLE {table} TO _{table}_del, _{table}_gho TO {table}"),
        ],
        _ => vec![format!("ALTER TABLE shop.{table} {clauses}")],
    }
}

/// Each column that takes a value, with one that shows a wrong sign, character set or label.
fn values(source: &MysqlSource, table: &str) -> Vec<(String, &'static str)> {
    let columns = source.rows(&format!(
        "SELECT COLUMN_NAME, DATA_TYPE FROM information_schema.COLUMNS WHERE TABLE_SCHEMA = 'shop' \
         AND TABLE_NAME = '{table}' AND EXTRA NOT LIKE '%VIRTUAL%' ORDER BY ORDINAL_POSITION"
    ));
    let value = |kind: &str| match kind {
        "enum" | "set" => "2",
        "json" | "longtext" => "'[1]'",
        "date" | "datetime" | "timestamp" | "time" => "'2020-01-02 03:04:05.678'",
        "year" => "2020",
        _ if ["char", "text", "binary", "blob"].iter().any(|end| kind.ends_with(end)) => "'é'",
        _ => "18446744073709551615",
    };
    columns
        .iter()
        .filter_map(|column| column.split_once('|'))
        .map(|(name, kind)| (name.into(), value(kind)))
        .collect()
}

/// By table, its changes, and the rows that were copied since its last truncate.
fn events(printed: &str) -> BTreeMap<String, (Vec<Value>, Option<Vec<Value>>)> {
    let mut all = BTreeMap::<_, (Vec<_>, Option<Vec<_>>)>::new();
    for event in printed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let (changes, copied) = all.entry(event["table"].as_str().unwrap().to_owned()).or_default();
        match event["op"].as_str().unwrap() {
            "c" | "u" | "d" => {
                changes.push(json!([event["op"], event["key"], event["before"], event["after"]]))
            }
            "r" => copied.get_or_insert_default().push(event["after"].clone()),
            "t" => *copied = Some(Vec::new()),
            _ => {}
        }
    }
    all
}

fn a_lagging_run_gives_the_right_changes_or_copies_again(release: Release) {
    let (source, mut rng) = (MysqlSource::new(release), Rng::with_seed(seed(release as u64)));
    let twin =
        (!release.is_57()).then(|| MysqlSource::with(release, &["--binlog-row-metadata=FULL"]));
    let try_run = |sql: &str| {
        let has_run = source.try_run(sql).is_ok();
        twin.iter().for_each(|twin| assert_eq!(twin.try_run(sql).is_ok(), has_run, "{sql}"));
        has_run
    };
    let mut tables: BTreeMap<String, Vec<String>> =
        (0..TABLES).map(|number| (format!("t{number}"), Vec::new())).collect();
    try_run("SET sql_mode = '', timestamp = 1700000000");
    for table in tables.keys() {
        assert!(try_run(&format!(
            "CREATE TABLE {table} (id INT PRIMARY KEY, c1 VARCHAR(9), c2 INT UNSIGNED)"
        )));
    }
    let (job, reference) = (source.job(JSON_SINK), twin.as_ref().unwrap_or(&source).job(JSON_SINK));
    job.once().succeeds();
    let mut right = reference.once().succeeds().stdout;
    let count = |condition: String| {
        source.number(&format!("SELECT COUNT(*) FROM information_schema.COLUMNS WHERE TABLE_SCHEMA = 'shop' AND {condition}"))
    };
    let mut keyless = BTreeSet::new();
    for _ in 0..ROUNDS {
        for (table, history) in &mut tables {
            let columns: Vec<_> =
                values(&source, table).into_iter().map(|(name, _)| name).collect();
            // MariaDB damages such a label when it converts it.
            let may_convert = !release.is_mariadb()
                || count(format!("TABLE_NAME = '{table}' AND COLUMN_TYPE LIKE '%c''''d%'"))
                    == Some(0);
            history.extend((0..50).find_map(|_| {
                let all = statements(table, &columns, &mut rng);
                let has_run = (may_convert || !all.concat().contains("CONVERT"))
                    && all.iter().all(|statement| try_run(statement));
                try_run(&format!("DROP TABLE IF EXISTS _{table}_gho, _{table}_del"));
                has_run.then(|| all.join("; "))
            }));
            if count(format!("TABLE_NAME = '{table}' AND COLUMN_KEY = 'PRI'")) == Some(0) {
                keyless.insert(table.clone());
            }
        }
        right.extend(twin.is_none().then(|| reference.once().succeeds().stdout));
        for table in tables.keys() {
            let (names, values): (Vec<_>, Vec<_>) = values(&source, table).into_iter().unzip();
            let insert = format!(
                "INSERT IGNORE {table} (`{}`) VALUES ({})",
                names.join("`, `"),
                values.join(", ")
            );
            assert!(try_run(&format!("{insert}; DELETE FROM {table}")), "{insert}");
        }
        right.extend(twin.is_none().then(|| reference.once().succeeds().stdout));
    }
    let right = events(&(right + &reference.once().succeeds().stdout));
    let outcome = job.once().succeeds();
    let (found, mut recopied, mut compared) = (events(&outcome.stdout), 0, 0);
    for (table, history) in &tables {
        let ((expected, _), (changes, copied)) = (&right[table], &found[table]);
        let mut rest = expected.iter();
        for change in changes {
            assert!(
                rest.any(|right| right == change),
                "{table} has {change} for one of {expected:?} after {history:#?}"
            );
        }
        if changes.len() < expected.len() {
            assert_eq!(copied, &Some(Vec::new()), "{table} lacks changes after {history:#?}");
            println!(
                "{table} gives {} of {} changes after {history:#?}",
                changes.len(),
                expected.len()
            );
            // The changes of a table that has lost its key wait for its copy, whatever the metadata.
            recopied += usize::from(!keyless.contains(table));
        }
        compared += changes.len();
    }
    let statements = (TABLES - keyless.len()) * ROUNDS;
    println!(
        "{release:?}: {recopied} of {statements} statements needed a new copy; {compared} changes were compared"
    );
    assert!(recopied * 10 < statements && compared > statements, "{}", outcome.stderr);
}
on_releases!(a_lagging_run_gives_the_right_changes_or_copies_again: Default57, Default84, DefaultMariadb);
