//! Builds seeded random graphs of foreign keys, and changes their rows through a first copy and
//! SIGKILLs. After each run of changes, every captured table must equal its target.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use fastrand::Rng;

use crate::support::{Mysql, MysqlSource, Release, on_releases, seed, setting};

const TABLES: usize = 7;
const KEYS: u32 = 14;
const COLLATIONS: [&str; 4] =
    ["utf8mb4_general_ci", "utf8mb4_unicode_ci", "latin1_german2_ci", "utf8mb4_czech_ci"];
const ACTIONS: [&str; 5] = ["CASCADE", "CASCADE", "CASCADE", "SET NULL", "RESTRICT"];

/// A column's type is that of its collation, or else INT.
type Kind = Option<&'static str>;

struct Table {
    name: String,
    /// The first `key_length` are the key. A table with no key has no children.
    columns: Vec<Kind>,
    key_length: usize,
}

fn value(kind: Kind, rng: &mut Rng) -> String {
    let number = rng.u32(..KEYS);
    match kind {
        None => number.to_string(),
        // Each collation takes some of these as equal.
        Some(_) => format!(
            "'{}{}{}'",
            ["ae", "AE", "ä", "a", "ch"][rng.usize(..5)],
            number / 3,
            ["", " "][rng.usize(..2)]
        ),
    }
}

fn create_graph(source: &MysqlSource, rng: &mut Rng) -> Vec<Table> {
    let kind =
        |rng: &mut Rng| (rng.u8(..3) == 0).then(|| COLLATIONS[rng.usize(..COLLATIONS.len())]);
    let table = |number| {
        let key_length = if number == TABLES - 1 { 0 } else { [1, 1, 2][rng.usize(..3)] };
        Table {
            name: format!("t{number}"),
            columns: (0..key_length).map(|_| kind(rng)).collect(),
            key_length,
        }
    };
    let (mut tables, mut keys): (Vec<_>, Vec<_>) = ((0..TABLES).map(table).collect(), Vec::new());
    let list = |range: std::ops::Range<usize>| {
        range.map(|at| format!("c{at}")).collect::<Vec<_>>().join(", ")
    };
    for child in 1..TABLES {
        for number in 0..rng.usize(1..3) {
            // Mostly an earlier table, and else any, which makes self-references and cycles.
            let candidates = if rng.u8(..4) == 0 { TABLES - 1 } else { child };
            let parent = rng.usize(..candidates);
            let kinds = tables[parent].columns[..tables[parent].key_length].to_vec();
            let (table, length) = (&mut tables[child], kinds.len());
            // A key that begins with the parent's passes its updates on.
            let is_in_key =
                number == 0 && parent < child && table.key_length > 0 && rng.u8(..3) == 0;
            let start = if is_in_key { 0 } else { table.columns.len() };
            table.columns.splice(start..start, kinds);
            table.key_length += if is_in_key { length } else { 0 };
            let mut action =
                || if is_in_key { "CASCADE" } else { ACTIONS[rng.usize(..ACTIONS.len())] };
            keys.push((child, start..start + length, parent, action(), action()));
        }
    }
    for Table { name, columns, key_length } in &tables {
        let column = |(at, kind): (usize, &Kind)| match kind {
            Some(collation) => format!("c{at} VARCHAR(9) COLLATE {collation}"),
            None => format!("c{at} INT"),
        };
        let mut parts: Vec<_> =
            columns.iter().enumerate().map(column).chain(["n INT".into()]).collect();
        parts.extend((*key_length > 0).then(|| format!("PRIMARY KEY ({})", list(0..*key_length))));
        source.run(&format!("CREATE TABLE {name} ({})", parts.join(", ")));
    }
    for (child, columns, parent, on_delete, on_update) in keys {
        let referenced = list(0..columns.len());
        let statement = format!(
            "ALTER TABLE t{child} ADD FOREIGN KEY ({}) REFERENCES t{parent} ({referenced}) ON DELETE {on_delete} ON UPDATE {on_update}",
            list(columns)
        );
        // A parent's key may have grown since.
        println!("{statement}: {:?}", source.try_run(&statement));
    }
    tables
}

fn change(tables: &[Table], rng: &mut Rng) -> String {
    let Table { name, columns, .. } = &tables[rng.usize(..tables.len())];
    let (at, other) = (rng.usize(..columns.len()), rng.usize(..columns.len()));
    let condition = format!("WHERE c{at} = {} LIMIT 2", value(columns[at], rng));
    let mut rows = |count: usize| {
        let row = |_| {
            format!(
                "({}, 0)",
                columns.iter().map(|kind| value(*kind, rng)).collect::<Vec<_>>().join(", ")
            )
        };
        (0..count).map(row).collect::<Vec<_>>().join(", ")
    };
    let (many, one) = (rows(6), rows(1));
    match rng.u8(..20) {
        // With no checks every row goes in, and some are orphans.
        0..8 => format!("SET foreign_key_checks = 0; INSERT IGNORE {name} VALUES {many}"),
        8 => format!("SET foreign_key_checks = 0; DELETE FROM {name} {condition}"),
        9 => format!("REPLACE {name} VALUES {one}"),
        10..13 => format!("DELETE FROM {name} {condition}"),
        13 => format!("UPDATE {name} SET n = n + 1 {condition}"),
        _ => format!("UPDATE {name} SET c{other} = {} {condition}", value(columns[other], rng)),
    }
}

fn write(session: &Mysql, tables: &[Table], rng: &mut Rng) {
    session.run("BEGIN");
    for _ in 0..rng.usize(1..5) {
        drop(session.try_run(&format!("SET foreign_key_checks = 1; {}", change(tables, rng))));
    }
    session.run(if rng.u8(..20) == 0 { "ROLLBACK" } else { "COMMIT" });
}

fn every_target_equals_its_source(release: Release) {
    let source = MysqlSource::new(release);
    let graphs = setting("CDC_TEST_GRAPHS", 3);
    for graph in 0..graphs {
        let (mut rng, target) = (Rng::with_seed(seed(release as u64) * 1000 + graph), Mysql::new());
        source
            .run("SET foreign_key_checks = 0; DROP DATABASE shop; CREATE DATABASE shop; USE shop");
        let tables = create_graph(&source, &mut rng);
        (0..150).for_each(|_| write(&source, &tables, &mut rng));
        let captured: Vec<_> = tables
            .iter()
            .map(|table| &*table.name)
            .filter(|name| *name == "t5" || rng.u8(..4) > 0)
            .collect();
        let job = source.job(&format!("chunk_rows = 7\n{}", target.sink("")));
        job.edit("shop.*", &format!("shop.{}", captured.join("\", \"shop.")));
        let mut log = String::new();
        for _ in 0..3 {
            let (is_over, url, mut writes) =
                (AtomicBool::new(false), source.server.url("root") + "/shop", rng.fork());
            let outcomes = thread::scope(|scope| {
                scope.spawn(|| {
                    let session = Mysql::connect(&url).unwrap();
                    while !is_over.load(Relaxed) {
                        write(&session, &tables, &mut writes);
                        session.run("DO SLEEP(0.004)");
                    }
                });
                let points = ["read", "backlogged", "mysql-committed"];
                let outcomes = points.map(|point| {
                    job.crash_at(&format!("{point}:{}", rng.u8(2..25)), &["job.toml"]).exit()
                });
                is_over.store(true, Relaxed);
                outcomes
            });
            for outcome in outcomes {
                assert_eq!(outcome.status, None, "{}", outcome.stderr);
                log += &outcome.stderr;
            }
            log += &job.once().succeeds().stderr;
            println!("graph {graph} captures {captured:?}");
            source.assert_equals(&target, &captured);
        }
        // A new copy would hide a cascade that was missed.
        assert!(!log.contains("with no events"), "{log}");
    }
}
on_releases!(every_target_equals_its_source: Default84, DefaultMariadb; Default57, Mysql84);
