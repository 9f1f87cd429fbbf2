//! Tests that the snapshot and the binlog give the same JSON for every type, and that a target gets
//! the same value.

mod samples;

use std::collections::BTreeMap;

use fastrand::Rng;
use serde::Deserialize;
use serde_json::value::RawValue;

use self::samples::document;
use crate::support::{Job, Mysql, MysqlSource, Release, assert_same_rows, on_releases, seed};

const RANDOM_ROWS: usize = 200;
const JSON_SINK: &str = "[[sink]]\ntype = \"print\"\n";
/// This mode accepts invalid dates, such as 31 February.
const LENIENT_DATES: &str = "SET sql_mode = 'STRICT_ALL_TABLES,ALLOW_INVALID_DATES'";

/// Each column's exact JSON.
type Row = BTreeMap<String, String>;

fn images(stdout: &str, wanted: &str) -> Vec<(Row, Row)> {
    #[derive(Deserialize)]
    struct Event<'e> {
        op: &'e str,
        #[serde(borrow)]
        before: Option<BTreeMap<String, &'e RawValue>>,
        after: Option<BTreeMap<String, &'e RawValue>>,
    }
    let row = |image: Option<BTreeMap<String, &RawValue>>| {
        image.into_iter().flatten().map(|(name, value)| (name, value.get().into())).collect()
    };
    let events = stdout.lines().map(|line| serde_json::from_str::<Event>(line).unwrap());
    events
        .filter(|event| event.op == wanted)
        .map(|event| (row(event.before), row(event.after)))
        .collect()
}

fn afters(stdout: &str, op: &str) -> Vec<Row> {
    images(stdout, op).into_iter().map(|(_, after)| after).collect()
}

fn snapshot(source: &MysqlSource) -> Vec<Row> {
    afters(&source.job(JSON_SINK).once().succeeds().stdout, "r")
}

fn watch(source: &MysqlSource) -> Job {
    let job = source.job(&format!("start = \"latest\"\n{JSON_SINK}"));
    job.once().succeeds();
    job
}

#[track_caller]
fn assert_same(copied: &[Row], logged: &[Row]) {
    assert_eq!(copied.len(), logged.len());
    for (copied, logged) in copied.iter().zip(logged) {
        assert!(copied.keys().eq(logged.keys()));
        for (name, value) in copied {
            assert_eq!(&logged[name], value, "{name}, in the binlog and in the snapshot");
        }
    }
}

fn every_type_is_the_same_either_way(release: Release) {
    let source = MysqlSource::with(release, &["--default-time-zone=+08:00"]);
    let (samples, mut rng) = (samples::all(release), Rng::with_seed(seed(1)));
    let columns =
        samples.iter().enumerate().map(|(n, sample)| format!("c{n} {} NULL", sample.declared));
    let columns = columns.collect::<Vec<_>>().join(", ");
    source.run(&format!(
        "{LENIENT_DATES}; CREATE TABLE t (id INT PRIMARY KEY, {columns}) CHARSET utf8mb4"
    ));
    let (watcher, (follower, followed)) = (watch(&source), source.mirror(""));
    for id in 0..RANDOM_ROWS {
        let values = samples.iter().map(|sample| match sample.edges.get(id) {
            Some((sql, _)) => sql.clone(),
            None if rng.u8(..10) == 0 => "NULL".into(),
            None => (sample.random)(&mut rng),
        });
        source.run(&format!("INSERT t VALUES ({id}, {})", values.collect::<Vec<_>>().join(", ")));
    }

    let copied = snapshot(&source);
    assert_eq!(copied.len(), RANDOM_ROWS);
    assert_same(&copied, &afters(&watcher.once().succeeds().stdout, "c"));
    follower.once().succeeds();
    let (_, filled) = source.mirror("");
    for (number, sample) in samples.iter().enumerate() {
        let name = format!("c{number}");
        for ((sql, json), row) in sample.edges.iter().zip(&copied) {
            assert_eq!(&row[&name], json, "{} {sql}", sample.declared);
        }
        let query = format!("SELECT id, {} FROM t", sample.compared.replace("{}", &name));
        for target in [&followed, &filled] {
            assert_same_rows(&sample.declared, source.rows(&query), target.rows(&query));
        }
    }

    assert!(follower.call("verify", &[]).succeeds().stdout.contains("200 rows; none differs"));

    source.run("UPDATE t SET id = id + 1000 ORDER BY id; DELETE FROM t ORDER BY id");
    let printed = watcher.once().succeeds().stdout;
    let (before, after): (Vec<_>, Vec<_>) = images(&printed, "u").into_iter().unzip();
    assert_same(&copied, &before);
    assert_same(&after, &images(&printed, "d").into_iter().map(|pair| pair.0).collect::<Vec<_>>());
}
on_releases!(every_type_is_the_same_either_way: Mysql80, Mysql84, Mysql9, Mariadb, Default57, Default84, DefaultMariadb);

fn a_key_of_any_type_is_copied_once_and_deleted(release: Release) {
    let (source, mut rng) = (MysqlSource::new(release), Rng::with_seed(seed(2)));
    source.run(LENIENT_DATES);
    let (mut samples, mut counts) = (samples::all(release), Vec::new());
    samples.retain(|sample| sample.can_be_key);
    for (number, sample) in samples.iter().enumerate() {
        let edges = sample.edges.iter().map(|(sql, _)| sql.clone());
        let values = edges.chain((0..8).map(|_| (sample.random)(&mut rng)));
        let rows = values.map(|key| format!("({key}, 1), ({key}, 2), ({key}, 3)"));
        source.run(&format!(
            "CREATE TABLE t{number} (k {} NOT NULL, n INT, PRIMARY KEY (k, n)) CHARSET utf8mb4; REPLACE t{number} VALUES {}",
            sample.declared,
            rows.collect::<Vec<_>>().join(", ")
        ));
        counts.push(source.number(&format!("SELECT COUNT(*) FROM t{number}")).unwrap());
    }
    let target = Mysql::new();
    let job = source.job(&format!("chunk_rows = 2\n{}{}", target.sink(""), crate::support::PRINT));
    let printed = job.once().succeeds().stdout;
    let mut left = Vec::new();
    let count = |number| target.number(&format!("SELECT COUNT(*) FROM t{number}"));
    for (number, (sample, right)) in samples.iter().zip(counts).enumerate() {
        let sent = printed.matches(&format!("+I t{number} ")).count() as u64;
        assert_eq!((sent, count(number)), (right, Some(right)), "{}", sample.declared);
        source.run(&format!("DELETE FROM t{number} WHERE n < 3"));
        left.push(right / 3);
    }
    job.once().succeeds();
    assert!((0..samples.len()).map(count).eq(left.into_iter().map(Some)));
    source.run("SET sql_log_bin = 0");
    (0..samples.len()).for_each(|number| source.run(&format!("DELETE FROM t{number}")));
    job.call("resync", &[]).succeeds();
    for (number, sample) in samples.iter().enumerate() {
        assert_eq!(count(number), Some(0), "{}", sample.declared);
    }
}
on_releases!(a_key_of_any_type_is_copied_once_and_deleted: Mysql84, Mariadb; Default57);

fn every_character_of_every_set_is_read_as_the_server_reads_it(release: Release) {
    let source = MysqlSource::new(release);
    let mut sets = source.rows("SELECT CHARACTER_SET_NAME FROM information_schema.CHARACTER_SETS");
    sets.retain(|name| name != "binary");
    assert!(sets.len() >= 39);
    let list =
        |each: &dyn Fn(&String) -> String| sets.iter().map(each).collect::<Vec<_>>().join(", ");
    let columns = list(&|set| format!("{set} MEDIUMTEXT CHARSET {set}"));
    source.run(&format!("SET sql_mode = ''; CREATE TABLE t (id INT PRIMARY KEY, {columns})"));
    let watcher = watch(&source);
    let values = list(&|set| match &**set {
        // The server stores some characters as this byte, and then has no character for it.
        "tis620" => "REPLACE(CAST(CONVERT(@text USING tis620) AS BINARY), x'FF', '')".into(),
        _ => "@text".into(),
    });
    let all: Vec<char> = ('\0'..='\u{ffff}').chain(('\u{10000}'..=char::MAX).step_by(97)).collect();
    for (id, text) in all.chunks(4096).enumerate() {
        let text = hex::encode(String::from_iter(text));
        source.run(&format!("SET @text = _utf8mb4 x'{text}'; INSERT t VALUES ({id}, {values})"));
    }
    let copied = snapshot(&source);
    assert_same(&copied, &afters(&watcher.once().succeeds().stdout, "c"));
    for set in &sets {
        let right = source.rows(&format!("SELECT CONVERT({set} USING utf8mb4) FROM t ORDER BY id"));
        let found = copied.iter().map(|row| serde_json::from_str::<String>(&row[set]).unwrap());
        assert!(found.eq(right), "{set}");
    }
}
on_releases!(every_character_of_every_set_is_read_as_the_server_reads_it: Mysql84, Mariadb, Default57);

#[test]
fn bytes_that_are_no_character_stop_the_run() {
    let source = MysqlSource::new(Release::Mysql84);
    source.run("CREATE TABLE t (id INT PRIMARY KEY, v VARCHAR(9) CHARSET cp1250)");
    let watcher = watch(&source);
    source.run("INSERT t VALUES (1, x'6181')");
    for job in [watcher, source.job(JSON_SINK)] {
        job.once().stops(&["shop.t", "column v", "cp1250 has no character for the bytes at 0x81"]);
    }
}

fn json_keeps_the_sql_values_in_it(release: Release) {
    let (source, mut rng) = (MysqlSource::new(release), Rng::with_seed(seed(3)));
    source.run("CREATE TABLE t (id SERIAL PRIMARY KEY, v JSON)");
    let watcher = watch(&source);
    let values = [
        "JSON_OBJECT('due', CAST(12.50 AS DECIMAL(6,2)))",
        "JSON_ARRAY(-0.000000000000000000000000000001, 123456789012345678901234567890.5, 0.0)",
        "JSON_ARRAY(DATE '2031-04-05', TIME '-700:00:00.5', TIMESTAMP '2031-04-05 06:07:08.09')",
        "JSON_ARRAY(x'CAFE', b'101', REPEAT(x'FF', 57), REPEAT(x'FF', 200), x'')",
        "JSON_ARRAY(1e15, 1e14, 123456789012345678e0, 1e-15, 1e-16, 1.5e-7, -0e0, 1e21, 1.2345678901234567e-5)",
        "JSON_OBJECT('long', REPEAT('x', 70000), 'n', 70000, 'u', 4000000000, 'a', JSON_ARRAY(-1))",
        "CONCAT(REPEAT('[', 100), REPEAT(']', 100))",
    ];
    for value in
        values.into_iter().map(String::from).chain((0..2000).map(|_| document(&mut rng, 1)))
    {
        source.run(&format!("INSERT t (v) VALUES ({value})"));
    }
    let logged = afters(&watcher.once().succeeds().stdout, "c");
    assert_same(&snapshot(&source), &logged);
    assert_eq!(logged[0]["v"], r#""{\"due\": 12.50}""#);
}
on_releases!(json_keeps_the_sql_values_in_it: Mysql80, Mysql84, Mysql9, Default57);

#[test]
fn a_target_gets_every_digit_of_the_numbers_in_json() {
    let source = MysqlSource::new(Release::Mysql84);
    source.run(
        r#"CREATE TABLE t (`?` INT PRIMARY KEY, v JSON); CREATE TABLE bare (`?` INT, v JSON);
        INSERT t VALUES (1, JSON_OBJECT('a"?', JSON_ARRAY(1, -2.3040035479418267e-150), '', 123456789012345678901234567890.5)),
            (2, CAST(4.207185062927416e190 AS JSON)), (3, '["1e5", 18446744073709551615]');
        INSERT bare SELECT * FROM t"#,
    );
    let (job, target) = source.mirror("");
    source.assert_equals(&target, &["t", "bare"]);
    source.run("DELETE FROM bare WHERE `?` = 2; UPDATE bare SET `?` = 4 WHERE `?` = 1");
    job.once().succeeds();
    source.assert_equals(&target, &["bare"]);

    let target = Mysql::new();
    target.run("CREATE TABLE t (v JSON)");
    source.run("DROP TABLE t; CREATE TABLE t SELECT CONCAT('[0.', REPEAT('3', 31), ']') v");
    source.job(&target.sink("")).once().stops(&["it would be rounded"]);
}

fn columns_that_a_query_does_not_show_or_store_are_the_same_either_way(release: Release) {
    let source = MysqlSource::new(release);
    let hidden = match release {
        Release::Mariadb | Release::DefaultMariadb => "UNIQUE (body)",
        _ => "INDEX ((a + 1)), INDEX ((CAST(tags AS UNSIGNED ARRAY)))",
    };
    source.run(&format!(
        "CREATE TABLE t (a INT, b INT, secret INT INVISIBLE DEFAULT 7, twice INT AS (a * 2) VIRTUAL, \
         thrice INT AS (a * 3) STORED, body TEXT, tags JSON, PRIMARY KEY (b, a), {hidden})"
    ));
    let watcher = watch(&source);
    source.run("INSERT t (a, b, body, tags) VALUES (1, 2, 'x', '[1]'), (3, 4, NULL, NULL)");
    let (copied, printed) = (snapshot(&source), watcher.once().succeeds().stdout);
    assert_same(&copied, &afters(&printed, "c"));
    assert_eq!(Vec::from_iter(copied[0].values()), ["1", "2", "\"x\"", "7", "\"[1]\"", "3", "2"]);
    assert_eq!(printed.matches(r#""key":["b","a"]"#).count(), printed.lines().count());

    source.run("UPDATE t SET a = a + 10 ORDER BY b");
    let (before, after): (Vec<_>, Vec<_>) =
        images(&watcher.once().succeeds().stdout, "u").into_iter().unzip();
    assert_same(&copied, &before);
    assert_same(&snapshot(&source), &after);
}
on_releases!(columns_that_a_query_does_not_show_or_store_are_the_same_either_way: Mysql80, Mysql84, Mysql9, Mariadb, Default84, DefaultMariadb);
