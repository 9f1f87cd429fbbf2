//! What `cdc-run check` finds of a MySQL source. Each fix that it prints is run.

use crate::support::{Job, PRINT, Release, Source, USER, on_releases};

/// Runs the statements that a check prints, until it passes. Gives all that was printed.
fn mend(source: &Source, job: &Job) -> String {
    let mut all = String::new();
    for _ in 0..5 {
        let outcome = job.check();
        all += &outcome.stdout;
        if outcome.status == Some(0) {
            return all;
        }
        let fixes =
            outcome.stdout.lines().filter(|line| line.starts_with("    ") && line.contains(';'));
        fixes.for_each(|fix| source.run(fix));
    }
    panic!("the fixes have not helped: {all}");
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

fn the_printed_fixes_make_a_server_fit(release: Release) {
    let unfit = [
        "--binlog-format=MIXED",
        "--binlog-row-image=MINIMAL",
        "--binlog-row-metadata=MINIMAL",
        "--sync-binlog=0",
        "--binlog-expire-logs-seconds=3600",
    ];
    let source = Source::with(release, &unfit);
    source.run(
        "CREATE TABLE p (id INT PRIMARY KEY, secret INT) ENGINE = InnoDB; CREATE TABLE m (id INT) ENGINE = MyISAM; \
         CREATE TABLE `c c` (p INT, CONSTRAINT `f``k` FOREIGN KEY (p) REFERENCES p (id) ON DELETE CASCADE); \
         CREATE USER weak; GRANT SELECT (id) ON p TO weak; GRANT SELECT ON `c c` TO weak; GRANT SELECT ON m TO weak",
    );
    let job = source.job(PRINT);
    job.once().stops(&["binlog_row_image is MINIMAL"]);
    job.edit(USER, "weak");
    let printed = mend(&source, &job);
    assert_has(
        &printed,
        &[
            "FAULT    binlog_format is MIXED",
            "FAULT    binlog_row_metadata is MINIMAL",
            "FAULT    the user may not read the binlog",
            "FAULT    the user may not read all of shop.p",
            "FAULT    shop.m is a MyISAM table",
            "warning  sync_binlog is not 1",
            "warning  the binlog is kept for 1.0 hours",
            "ok       the binlog can be read",
        ],
    );
    assert!(!job.check().stdout.contains("warning"));
    job.once().succeeds();
    let session = source.another_session();
    session.run("INSERT p VALUES (1, 2); INSERT `c c` VALUES (1)");
    assert!(session.try_run("INSERT `c c` VALUES (2)").is_err(), "the foreign key has stayed");
    job.once().prints(&["+I p  id=1  secret=2", "+I c c  p=1"]);
}
on_releases!(the_printed_fixes_make_a_server_fit);

const FAMILY: &str = "CREATE TABLE p (id INT PRIMARY KEY); CREATE TABLE c (id INT PRIMARY KEY, p INT); \
    INSERT p VALUES (1), (2); INSERT c VALUES (1, 1), (2, 2)";
const CASCADE: &str =
    "ALTER TABLE c ADD CONSTRAINT fk FOREIGN KEY (p) REFERENCES p (id) ON DELETE CASCADE";

fn a_cascade_that_is_not_logged_stops_the_run(release: Release) {
    let source = Source::new(release);
    source.run(FAMILY);
    let (job, target) = source.mirror("");
    let mut run = job.spawn(&[]);
    source.run("INSERT p VALUES (3)");
    run.until("it runs", |_| target.number("SELECT COUNT(*) FROM p") == Some(3));
    source.run(&format!("{CASCADE}; DELETE FROM p WHERE id = 1"));
    let remedy = ["the foreign key fk cascades", "allow_cascades = [\"shop.c\"]"];
    run.exit().stops(&remedy);
    job.once().stops(&remedy);
    source.job(PRINT).once().stops(&remedy);

    let allowed = source.job(&format!("{}\n{PRINT}", remedy[1]));
    assert_has(&allowed.once().succeeds().stderr, &["the targets will miss it"]);
    mend(&source, &job);
    job.once().succeeds();
    source.assert_equals(&target, &["p", "c"]);
}
on_releases!(a_cascade_that_is_not_logged_stops_the_run: Mysql80, Mysql84, Mariadb);

#[test]
fn a_cascade_that_is_logged_is_followed() {
    let source = Source::new(Release::Mysql9);
    source.run(&format!("{FAMILY}; {CASCADE}"));
    let (job, target) = source.mirror("");
    source.run("DELETE FROM p WHERE id = 1");
    job.once().succeeds();
    assert_eq!(target.rows("SELECT * FROM c"), ["2|2"]);
}

#[test]
fn a_binlog_that_is_off_or_leaves_changes_out_is_refused() {
    let mut source = Source::with(Release::Mariadb, &["--binlog-ignore-db=other"]);
    source.run(
        "CREATE TABLE v (n INT) WITH SYSTEM VERSIONING; CREATE TABLE z (t TEXT COMPRESSED); \
         CHANGE MASTER TO MASTER_HOST = '127.0.0.1'",
    );
    let job = source.job(PRINT);
    let faults = [
        "binlog-ignore-db = other",
        "does not log what it applies",
        "shop.v is system-versioned",
        "compressed columns",
    ];
    assert_has(&job.check().stdout, &faults);
    source.restart("TERM", &["--skip-log-bin", "--skip-slave-start"]);
    job.once().stops(&["keeps no binlog", "log_bin = binlog"]);
}

#[test]
fn a_slip_in_the_pipeline_is_named() {
    let source = Source::new(Release::Mysql84);
    source.run("CREATE TABLE orders (id INT PRIMARY KEY)");
    for (start, cause) in [
        ("\"lastest\"", "`start` is"),
        ("\"\"", "it is empty"),
        ("{ file = \"binlog.000001\" }", "`start` is"),
        ("{ file = \"binlog.000001\", position = 0 }", "first position is 4"),
        ("\"aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa:5-1\"", "`start` is"),
    ] {
        source.job(&format!("start = {start}\n{PRINT}")).once().refuses(&["job.toml:5", cause]);
    }
    source
        .job(&format!("start = \"0-1-5\"\n{PRINT}"))
        .once()
        .stops(&["not for this kind of server"]);
    source.job(PRINT).spawn(&["--replay", "job.toml"]).wait().refuses(&["--replay"]);

    let job = source.job(PRINT);
    job.edit("shop.*", "shop.ordres");
    job.once().refuses(&["shop.ordres", "shop.orders"]);
    job.edit("s3cret", "wr0ng");
    assert!(!job.once().stops(&["Access denied"]).stderr.contains("wr0ng"));
}

#[test]
fn a_target_on_the_source_server_must_lie_outside_what_is_captured() {
    let source = Source::new(Release::Mysql84);
    source.run("CREATE TABLE t (id INT PRIMARY KEY); INSERT t VALUES (1)");
    let url = source.server.url("root").replace("127.0.0.1", "localhost");
    let job = source.job(&format!(
        "[[sink]]\ntype = \"mysql\"\nurl = \"{url}/shop\"\ntable = \"copy_{{table}}\""
    ));
    let outcome = job.once();
    assert_ne!(outcome.status, Some(0));
    assert_has(&outcome.stderr, &["shop.copy_t", "captures"]);

    job.edit("\"shop.*\"", "\"shop.*\", \"!shop.copy_*\"");
    job.once().succeeds();
    source.run("INSERT t VALUES (2)");
    job.once().succeeds();
    assert_eq!(source.rows("SELECT * FROM copy_t"), ["1", "2"]);

    // The position's own changes do not keep the pipeline busy.
    let run = job.spawn(&[]);
    wait_for_quiet(&source);
    run.stop().succeeds();
}

fn wait_for_quiet(source: &Source) {
    crate::support::wait_until("the binlog rests", || {
        let end = source.end_of_log();
        source.run("DO SLEEP(4)");
        source.end_of_log() == end
    });
}
