//! Tests `cdc-run plan`.

use super::{JOIN, People, on};
use crate::support::{Mysql, transform};

#[test]
fn it_shows_what_an_edited_copy_would_do_beside_the_running_pipeline_and_writes_nothing() {
    let People { source: _source, target, job, mut run } =
        People::start(&on("people", "filter", r#"where = "age < 40""#));
    let (second, position) = (Mysql::new(), "SELECT * FROM people, towns");
    let (pipeline, before) = (job.pipeline(), target.rows(position));
    let plan = |edited: &str| {
        job.write("edited.toml", edited);
        job.command(&["plan", "edited.toml", "--from", "job.toml"]).wait()
    };
    plan(&pipeline).prints(&["no table would be read again, and no row would change"]);

    let upper = on("people", "compute", r#"columns.name = "UPPER(name)""#);
    let edited =
        pipeline.replace("age < 40", "age > 20").replace("[[sink]]", &format!("{upper}[[sink]]"));
    let database = &target.database;
    plan(&edited).prints(&[
        "reads: shop.people",
        "the edit applies to new changes at once",
        &format!("sink main: {database}.people: 1 added, 1 changed, 1 deleted"),
        "  + id=3",
        "  ~ id=2  name=\"BOB\"",
        "  - id=1",
    ]);

    let more = transform("enrich", JOIN)
        + &on("people", "extract-id", r#"columns = ["name"]"#)
        + &second.sink("");
    let printed = plan(&pipeline.replace("[[sink]]", &format!("{more}[[sink]]"))).succeeds().stdout;
    for line in [
        "the present transforms run on",
        ".towns (new): 2 added, 0 changed, 0 deleted",
        ".people is replaced with a table of 2 rows, with the key (name)",
    ] {
        assert!(printed.contains(line), "{printed}");
    }
    assert_eq!((target.rows(position), second.rows("SHOW TABLES").len()), (before, 0));
    assert!(!run.log().contains("backfill"));

    let log = run.until_backfilled(|| job.write("job.toml", &edited));
    assert!(log.contains("rows written: 2; removed: 1"), "{log}");
}

#[test]
fn it_lists_five_rows_of_each_kind_and_counts_the_others() {
    let mut people = People::start("");
    people.add_many(9);
    let filter = on("people", "filter", "where = 'age <> 40'");
    people.job.write("edited.toml", people.job.pipeline() + "\n" + &filter);
    let printed =
        people.job.command(&["plan", "edited.toml", "--from", "job.toml"]).wait().succeeds().stdout;
    assert_eq!(printed.lines().filter(|line| line.starts_with("  - id=")).count(), 5, "{printed}");
    assert!(
        printed.contains("0 changed, 9 deleted") && printed.contains("\n  and 4 more\n"),
        "{printed}"
    );
}
