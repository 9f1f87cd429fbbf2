//! Runs seeded random queries over random changes, with kills. Each result must then equal the same
//! query on the source. `CDC_TEST_QUERIES` says how many, and `CDC_TEST_SEED` which.
//!
//! MySQL answers about one in a thousand wrongly, most of them with `NOT IN`. So where a result differs
//! from MySQL's, MariaDB decides.

use std::thread;
use std::time::Duration;

use fastrand::Rng;

use super::generator::{Generator, Query};
use super::query_into;
use crate::support::{Mysql, MysqlSource, Release, seed, setting};

const QUERIES_PER_PIPELINE: u64 = 50;
const NAMES: [&str; 4] = ["a", "b", "c", "e"];
const TABLES: &str = "\
    CREATE TABLE a (id INT PRIMARY KEY, k INT, n INT NOT NULL, d DECIMAL(6, 2), t VARCHAR(8), day DATE); \
    CREATE TABLE b (id INT, part INT, k INT, d DECIMAL(4, 1) NOT NULL, t VARCHAR(8), PRIMARY KEY (id, part)); \
    CREATE TABLE c (t VARCHAR(8) PRIMARY KEY, k INT, day DATE NOT NULL); \
    CREATE TABLE e (k INT, t VARCHAR(8))";
/// MySQL's plans that rewrite subqueries have given wrong rows, and its plain one is the reference.
const PLAIN_PLANS: &str = "SET SESSION group_concat_max_len = 1000000, max_sort_length = 100000, \
    optimizer_switch = 'semijoin=off,materialization=off,derived_merge=off,derived_condition_pushdown=off,\
    hash_set_operations=off'";

#[test]
fn random_queries_equal_the_same_on_the_source() {
    let count = setting("CDC_TEST_QUERIES", 150);
    let (source, mut wrong, mut filled) = (MysqlSource::new(Release::Mysql84), Vec::new(), 0);
    source.run(PLAIN_PLANS);
    for seed in (seed(1)..).take(u64::div_ceil(count, QUERIES_PER_PIPELINE) as usize) {
        let mut generator = Generator::new(seed);
        let queries: Vec<Query> = (0..QUERIES_PER_PIPELINE).map(|_| generator.query()).collect();
        source.run(&format!("DROP TABLE IF EXISTS a, b, c, e; {TABLES}"));
        let target = run(&source, &queries, &mut generator.rng);
        for (index, query) in queries.iter().enumerate() {
            let columns: Vec<_> = (0..query.width()).map(|column| format!("c{column}")).collect();
            let found =
                comparable(target.rows(&format!("SELECT {} FROM q{index}", columns.join(", "))));
            let expected = comparable(source.rows(&query.mysql()));
            filled += u64::from(!expected.is_empty());
            if found == expected {
                continue;
            }
            let second_answer = comparable(on_mariadb(&source, query));
            if found == second_answer {
                println!("seed {seed}, query {index}: MariaDB has our answer, and MySQL another");
            } else {
                println!(
                    "seed {seed}: {}\n  {}\n  found {found:?}\n  MySQL {expected:?}\n  MariaDB {second_answer:?}",
                    query.ours(),
                    query.mysql()
                );
                for table in NAMES {
                    println!("  {table}: {:?}", source.rows(&format!("SELECT * FROM {table}")));
                }
                wrong.push((seed, index));
            }
        }
    }
    println!("{filled} of the results have rows");
    assert_eq!(wrong, []);
    assert!(filled > count / 2);
}

fn run(source: &MysqlSource, queries: &[Query], rng: &mut Rng) -> Mysql {
    let target = Mysql::new();
    let transform = |(index, query): (_, &Query)| {
        query_into(&format!("q{index}"), &query.ours(), "copy = true")
    };
    let transforms: String = queries.iter().enumerate().map(transform).collect();
    let job = source.job(&(transforms + &target.sink("tables = [\"q*\"]")));
    change(source, 25, rng);
    job.once().succeeds();
    for _ in 0..2 {
        let mut running = job.spawn(&[]);
        change(source, 10, rng);
        running.until_logged("starts from");
        change(source, 10, rng);
        thread::sleep(Duration::from_millis(rng.u64(..400)));
        running.assert_is_running();
    }
    job.once().succeeds();
    target
}

/// Runs the query over a copy of the source's rows.
fn on_mariadb(source: &MysqlSource, query: &Query) -> Vec<String> {
    let copy = MysqlSource::new(Release::Mariadb);
    copy.run(TABLES);
    let literal = |value| if value == "NULL" { "NULL".into() } else { format!("'{value}'") };
    for table in NAMES {
        for row in source.rows(&format!("SELECT * FROM {table}")) {
            let values: Vec<String> =
                row.split('|').map(|value| literal(value.to_owned())).collect();
            copy.run(&format!("INSERT {table} VALUES ({})", values.join(", ")));
        }
    }
    copy.rows(&query.mysql())
}

fn change(source: &MysqlSource, transactions: usize, rng: &mut Rng) {
    for _ in 0..transactions {
        if rng.u8(..80) == 0 {
            source.run(&format!("TRUNCATE {}", rng.choice(NAMES).unwrap()));
        }
        let statements: Vec<_> = (0..rng.usize(1..8)).map(|_| statement(rng)).collect();
        source.run(&format!("BEGIN; {}; COMMIT", statements.join("; ")));
    }
}

fn statement(rng: &mut Rng) -> String {
    let [id, other, part, n] = [26, 26, 3, 4].map(|bound| rng.u8(..bound));
    let k = rng.choice(["NULL", "0", "1", "1", "1", "2", "3", "4"]).unwrap();
    let d = rng.choice(["0", "1", "1.5", "-2.5", "2", "33.3"]).unwrap();
    let [t, u] = [(); 2].map(|()| {
        rng.choice(["'us'", "'US'", "'de'", "'De'", "'café'", "'Cafe'", "''", "'u'", "'zz'"])
            .unwrap()
    });
    let day = format!("'2026-0{}-{}'", rng.u8(1..4), rng.choice(["01", "28"]).unwrap());
    let [maybe_d, maybe_t, maybe_day] =
        [d, t, &day].map(|value| if rng.u8(..6) == 0 { "NULL" } else { value });
    match rng.u8(..20) {
        0..5 => format!("REPLACE a VALUES ({id}, {k}, {n}, {maybe_d}, {maybe_t}, {maybe_day})"),
        5..8 => format!("REPLACE b VALUES ({}, {part}, {k}, {d}, {maybe_t})", id % 7),
        8 => format!("REPLACE c VALUES ({t}, {k}, {day})"),
        9 | 10 => format!("INSERT e VALUES ({k}, {maybe_t})"),
        11 => format!("UPDATE a SET k = {k}, d = d + 1 WHERE id % 7 = {n}"),
        12 => format!("UPDATE IGNORE a SET id = {other}, t = {maybe_t} WHERE id = {id}"),
        13 => format!("UPDATE IGNORE b SET part = {part}, k = {k} WHERE id = {n}"),
        14 => format!("UPDATE IGNORE c SET t = {u} WHERE t = {t}"),
        15 => format!("UPDATE e SET k = {k} WHERE t = {t} LIMIT 2"),
        16 => format!("DELETE FROM a WHERE id IN ({id}, {other})"),
        17 => format!("DELETE FROM b WHERE id = {}", id % 9),
        18 => format!("DELETE FROM c WHERE t = {t}"),
        _ => format!("DELETE FROM e WHERE k <=> {k} LIMIT 3"),
    }
}

/// MySQL shows any spelling of a group's text, and a number with its column's zeros.
fn comparable(rows: Vec<String>) -> Vec<String> {
    let value = |value: &str| match value.contains('.') {
        true => value.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => value.to_lowercase().replace('é', "e"),
    };
    let mut rows: Vec<_> =
        rows.iter().map(|row| row.split('|').map(value).collect::<Vec<_>>().join("|")).collect();
    rows.sort();
    rows
}
