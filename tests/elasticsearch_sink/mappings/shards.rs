//! Tests pipelines with `shard` that share an index, whose sources are migrated one after the
//! other.

use super::{inserted, table, term};
use crate::support::{Capture, Job, OpenSearch, OracleTable};

fn shard(search: &OpenSearch, region: &str) -> Job {
    let job = Job::new(&search.sink(&format!("shard = {{ region = \"{region}\" }}")));
    job.set_name(region);
    job
}

/// Adds a truncate and a new copy, as a live source does after DDL that changes values.
fn migrate<'c>(
    capture: &'c mut Capture,
    old: &OracleTable,
    new: &OracleTable,
    row: &str,
) -> &'c Capture {
    capture.commit([old.truncate()]).define(new).commit([new.insert(row)])
}

#[test]
fn a_field_holds_both_types_until_the_last_shard_has_the_new_one() {
    for (old, old_value, new, new_value, between, last) in [
        ("VARCHAR2(9)", "007", "NUMBER(9)", "7", "text", "long"),
        ("DATE", "2031-04-05 06:07:08", "NUMBER(9)", "7", "text", "long"),
        ("NUMBER(18)", "9007199254740993", "NUMBER(9,2)", "1.5", "double", "double"),
    ] {
        let (old, new) = (table(&format!("V {old}")), table(&format!("V {new}")));
        let (search, new_row) = (OpenSearch::new(), format!("1|{new_value}"));
        let (eu, us) = (shard(&search, "eu"), shard(&search, "us"));
        let mut of_eu = inserted(&old, &[&format!("1|{old_value}")]);
        let mut of_us = of_eu.clone();
        eu.run(&of_eu).succeeds();
        us.run(&of_us).succeeds();

        eu.run(migrate(&mut of_eu, &old, &new, &new_row)).succeeds();
        us.run(of_us.commit([old.insert(&format!("2|{old_value}"))])).succeeds();
        assert_eq!(search.mapping("t", "V")["type"], between);
        assert_eq!(term(&search, "V.keyword", new_value), "eu_1");
        us.call_on("verify", &of_us).succeeds();

        us.run(migrate(&mut of_us, &old, &new, &new_row)).succeeds();
        assert_eq!(search.mapping("t", "V")["type"], last);
        assert_eq!(term(&search, "V", new_value), "eu_1 us_1");
        eu.call_on("verify", &of_eu).succeeds();
    }
}

#[test]
fn a_key_column_is_renamed_in_one_shard_after_the_other() {
    let (search, old) = (OpenSearch::new(), table("V NUMBER(9)"));
    let new = OracleTable::new("S.T", "NO", "NO NUMBER(9); V NUMBER(9)");
    let rename = || [old.redo(5, "alter table t rename column id to no")];
    let (eu, us) = (shard(&search, "eu"), shard(&search, "us"));
    let (mut of_eu, mut of_us) = (inserted(&old, &["1|0"]), inserted(&old, &["2|0"]));
    eu.run(&of_eu).succeeds();
    us.run(&of_us).succeeds();
    eu.run(of_eu.commit(rename()).define(&new).commit([new.insert("4|0")])).succeeds();
    us.run(of_us.commit([old.insert("8|0")])).succeeds();
    assert_eq!([search.sum("t", "NO"), search.sum("t", "ID")], [5.0, 10.0]);
    us.run(of_us.commit(rename()).define(&new).commit([new.insert("16|0")])).succeeds();
    eu.run(of_eu.commit([new.delete("1|0")])).succeeds();
    assert_eq!([search.sum("t", "NO"), search.sum("t", "ID")], [30.0, 0.0]);
}

#[test]
fn a_shard_notices_that_another_has_made_the_index_again() {
    let (search, table) = (OpenSearch::new(), table("V NUMBER(9)"));
    let (eu, us) = (shard(&search, "eu"), shard(&search, "us"));
    let mut capture = inserted(&table, &["1|1"]);
    eu.run(&capture).succeeds();
    us.run(&capture).succeeds();
    search.call("DELETE", "t", "");
    eu.call_on("resync", &capture).succeeds();

    let report = us.call_on("check", &capture).stops(&["a fault"]).stdout;
    assert!(report.contains("deleted and made again"), "{report}");
    us.run(capture.commit([table.insert("2|2")])).stops(&["deleted and made again", "resync"]);
    us.call_on("resync", &capture).succeeds();
    us.run(capture.commit([table.insert("3|3")])).succeeds();
    assert_eq!(search.sorted("t", "V").len(), 4);
}
