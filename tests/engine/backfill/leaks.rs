//! Tests that what an edit hides is gone from the old targets, and never reaches a new one.

use super::{JOIN, People, add, on, people_source};
use crate::support::{Mysql, PRINT, transform};

#[test]
fn a_sink_that_comes_with_a_mask_gets_no_value_from_a_joins_old_state() {
    let (source, target) = (people_source(), Mysql::new());
    let join = transform("enrich", JOIN);
    let job = source.job(&(join.clone() + &target.sink("")));
    job.once().succeeds();
    let mask = on("towns", "mask", r#"hash = ["label"], key = "k""#);
    job.write("job.toml", job.pipeline().replace(&join, &(mask + &join)) + PRINT);
    for age in [18, 19] {
        source.run(&format!("UPDATE people SET age = {age} WHERE id = 1"));
        let printed = match age {
            18 => job.crash_at("backfill-ready", &["job.toml", "--once"]).wait().stdout,
            _ => job.once().succeeds().stdout,
        };
        assert!(!printed.contains("oslo"), "{printed}");
    }
    source.run("UPDATE people SET age = 20 WHERE id = 1");
    assert!(job.once().succeeds().stdout.contains("age=20"));
    assert_eq!(target.rows("SELECT DISTINCT LENGTH(label) FROM people"), ["64"]);
}

#[test]
fn a_sink_that_comes_back_loses_the_column_that_was_dropped_meanwhile() {
    let second = Mysql::new();
    let sink = second.sink("name = \"second\"");
    let People { source: _source, target: _target, job, run } = People::start(&sink);
    drop(run);
    job.write(
        "job.toml",
        job.pipeline().replace(&sink, &on("people", "rename", r#"drop = ["age"]"#)),
    );
    job.once().succeeds();
    add(&job, &sink);
    job.once().succeeds();
    assert_eq!(second.rows("SELECT id, age FROM people"), ["1|NULL", "2|NULL", "3|NULL"]);
}

#[test]
fn a_shard_that_leaves_the_source_leaves_the_merged_table() {
    let (source, target) = (people_source(), Mysql::new());
    source.run("CREATE TABLE a (id INT PRIMARY KEY); CREATE TABLE b LIKE a; INSERT a VALUES (1); INSERT b VALUES (2)");
    let merge = transform("rename", r#"table = "merged", keys_disjoint = true"#)
        + "tables = [\"a\", \"b*\"]\n";
    let job = source.job(&(merge + &target.sink("")));
    job.once().succeeds();
    assert_eq!(target.rows("SELECT id FROM merged"), ["1", "2"]);
    job.edit(r#""shop.*""#, r#""shop.*", "!shop.b""#);
    job.once().succeeds();
    assert_eq!(target.rows("SELECT id FROM merged"), ["1"]);
}
