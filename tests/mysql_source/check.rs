//! Tests what `cdc-run check` reports for a MySQL source, and runs each fix that it prints.

use crate::support::status::status_when;
use crate::support::{Job, MysqlSource, PRINT, Release, USER, on_releases};

/// Runs the statements that a check prints, until it passes. Returns all that was printed.
fn apply_fixes(source: &MysqlSource, job: &Job) -> String {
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
    let retention =
        if release.is_57() { "--expire-logs-days=1" } else { "--binlog-expire-logs-seconds=86400" };
    let unfit =
        ["--binlog-format=MIXED", "--binlog-row-image=MINIMAL", "--sync-binlog=0", retention];
    let source = MysqlSource::with(release, &unfit);
    source.run(
        "CREATE TABLE p (id INT PRIMARY KEY, secret INT); CREATE TABLE q LIKE p; \
         CREATE TABLE m (id INT) ENGINE = MEMORY; CREATE TABLE n LIKE m; \
         CREATE DATABASE other; CREATE TABLE other.`p p` (id INT PRIMARY KEY); INSERT other.`p p` VALUES (1); \
         CREATE TABLE `c c` (p INT, FOREIGN KEY (p) REFERENCES other.`p p` (id) ON DELETE CASCADE); \
         CREATE USER weak; GRANT SELECT (id) ON p TO weak; GRANT SELECT (id) ON q TO weak; \
         GRANT SELECT ON `c c` TO weak; GRANT SELECT ON m TO weak; GRANT SELECT ON n TO weak",
    );
    let job = source.job(PRINT);
    job.once().stops(&["binlog_row_image is MINIMAL"]);
    job.edit(USER, "weak");
    let mut faults = vec![
        "FAULT    binlog_format is MIXED",
        "FAULT    binlog_row_image is MINIMAL",
        "FAULT    the user may not read the binlog",
        "FAULT    the user may not read all of shop.p, shop.q.",
        "so shop.m (MEMORY), shop.n (MEMORY) cannot be followed",
    ];
    faults.extend(
        (release != Release::Mysql9)
            .then_some("FAULT    changes to other.p p cascade to captured tables"),
    );
    let first = job.check().stdout;
    assert_has(&first, &faults);
    assert_eq!(first.matches("FAULT").count(), faults.len(), "{first}");
    let printed = apply_fixes(&source, &job);
    assert_has(
        &printed,
        &[
            "warning  sync_binlog is not 1",
            "warning  the binlog is kept for 24.0 hours",
            "ok       the binlog can be read",
        ],
    );
    job.edit("tables", "accept_warnings = ['gtid_mode']\ntables");
    let printed = job.check().stdout;
    assert!(!printed.contains("warning  "), "{printed}");
    job.once().succeeds();
    source
        .another_session()
        .run("INSERT p VALUES (1, 2); INSERT `c c` VALUES (1); DELETE FROM other.`p p`");
    job.once().prints(&["+I p  id=1  secret=2", "+I c c  p=1", "-D c c  p=1"]);
}
on_releases!(the_printed_fixes_make_a_server_fit);

#[test]
fn a_warning_that_is_accepted_is_not_given_again() {
    let source = MysqlSource::with(Release::Default84, &["--sync-binlog=0"]);
    source.run("CREATE TABLE t (id INT PRIMARY KEY)");
    let job = source.job(&format!("#\n{PRINT}"));
    assert_has(
        &job.once().succeeds().stderr,
        &["\"gtid_mode\" to the source's `accept_warnings`", "sync_binlog is not 1"],
    );
    // It opens the source several times.
    let log = job.call("resync", &[]).succeeds().stderr;
    assert_eq!(log.matches("sync_binlog is not 1").count(), 1, "{log}");
    job.edit("#", "accept_warnings = ['gtid_mode']");
    for printed in [job.once().succeeds().stderr, job.check().succeeds().stdout] {
        assert!(!printed.contains("gtid_mode") && printed.contains("sync_binlog"), "{printed}");
    }
    job.edit("'gtid_mode'", "'gtids'");
    job.once().refuses(&["gtids", "gtid_mode"]);
}

#[test]
fn a_binlog_that_is_off_or_leaves_changes_out_is_refused() {
    let mut source = MysqlSource::with(Release::Mariadb, &["--binlog-ignore-db=shop"]);
    source.run(
        "CREATE TABLE v (n INT) WITH SYSTEM VERSIONING; CREATE TABLE z (t TEXT COMPRESSED); \
         CHANGE MASTER TO MASTER_HOST = '127.0.0.1'",
    );
    let job = source.job(PRINT);
    let faults = [
        "Take out: binlog-ignore-db = shop",
        "does not log what it applies",
        r#"logs its history as rows; add "!shop.v""#,
        "compressed columns",
    ];
    assert_has(&job.check().stdout, &faults);
    source.restart("TERM", &["--skip-log-bin", "--skip-slave-start"]);
    job.once().stops(&["keeps no binlog", "log_bin = binlog"]);
}

#[test]
fn a_slip_in_the_pipeline_is_named() {
    let source = MysqlSource::new(Release::Mysql84);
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
    source.job(PRINT).spawn(&["--replay", "job.toml"]).wait().stops(&["no capture", "--replay"]);

    let job = source.job(PRINT);
    job.edit("shop.*", "shop.ordres");
    job.once().refuses(&["shop.ordres", "shop.orders"]);
    job.edit("s3cret", "wr0ng");
    assert!(!job.once().stops(&["Access denied"]).stderr.contains("wr0ng"));
}

#[test]
fn a_target_on_the_source_server_must_lie_outside_what_is_captured() {
    let source = MysqlSource::new(Release::Mysql84);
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

    // The sink's writes of its position must not keep the pipeline busy.
    let run = job.spawn(&[]);
    wait_for_quiet(&source);
    run.stop().succeeds();
}

fn wait_for_quiet(source: &MysqlSource) {
    crate::support::wait_until("the binlog rests", || {
        let end = source.end_of_log();
        source.run("DO SLEEP(4)");
        source.end_of_log() == end
    });
}

#[test]
fn on_rds_the_binlog_is_kept_by_a_setting_of_its_own_and_the_fixes_are_those_that_work_there() {
    let folder = tempfile::tempdir().unwrap();
    let base = folder.path().join("rdsdbbin/mysql");
    std::fs::create_dir_all(&base).unwrap();
    let source = MysqlSource::with(Release::Mysql84, &[&format!("--basedir={}", base.display())]);
    source.run(
        "CREATE TABLE t (id INT PRIMARY KEY); SET GLOBAL binlog_row_image = MINIMAL; \
         CREATE TABLE mysql.rds_configuration SELECT 'binlog retention hours' name, CAST(NULL AS CHAR(9)) value; \
         CREATE PROCEDURE mysql.rds_show_configuration() SELECT name, value, '' description FROM mysql.rds_configuration; \
         CREATE PROCEDURE mysql.rds_set_configuration(setting TEXT, hours INT) \
         UPDATE mysql.rds_configuration SET value = hours WHERE BINARY name = BINARY setting",
    );
    let job = source.job(PRINT);
    let printed = job.check().stdout;
    assert_has(&printed, &["parameter group:\n           binlog_row_image = FULL"]);
    assert!(!printed.contains("SET PERSIST"));
    source.run("SET GLOBAL binlog_row_image = FULL");
    for warning in ["cannot tell how long the binlog is kept", "may be purged at any moment"] {
        let printed = job.check().succeeds().stdout;
        let fix = printed.lines().skip_while(|line| !line.contains(warning)).nth(1);
        source.run(fix.unwrap_or_else(|| panic!("no {warning:?} in:\n{printed}")));
    }
    assert_has(&job.check().succeeds().stdout, &["the binlog is kept for 7 days"]);
    let mut run = job.spawn(&[]);
    let status = status_when(&job, &mut run, |status| status["headroom_seconds"].is_number());
    assert!(status["headroom_seconds"].as_f64().unwrap() <= 7.0 * 86_400.0);
}

#[test]
fn a_new_table_that_the_user_may_not_read_stops_the_run_and_a_hidden_one_shows_in_the_status() {
    let source = MysqlSource::new(Release::Mysql84);
    source.run(
        "CREATE TABLE t (n INT); CREATE TABLE hidden (n INT); CREATE USER weak; \
         GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO weak; GRANT SELECT ON t TO weak",
    );
    let job = source.job(PRINT);
    job.edit(USER, "weak");
    job.once().prints(&[]);
    source.run("CREATE TABLE later (n INT); INSERT later VALUES (2); CREATE TABLE scratch (n INT)");
    job.once().stops(&["may not read all of shop.later", "GRANT SELECT ON `shop`.`later`"]);
    source.run("GRANT SELECT ON later TO weak");
    let printed = job.once().stops(&["Add \"!shop.scratch\" to `tables`"]).stdout;
    job.edit("\"shop.*\"", "\"shop.*\", \"!shop.scratch\"");
    source.run("INSERT hidden VALUES (1)");
    assert!((printed + &job.once().succeeds().stdout).ends_with("+I later  n=2\n"));
    assert_has(&job.call("status", &[]).stdout, &["shop.hidden, which the user may not read"]);
}

fn a_virtual_column_that_depends_on_the_time_zone_is_refused(release: Release) {
    let source = MysqlSource::new(release);
    source.run(
        "CREATE TABLE t (id INT PRIMARY KEY, at TIMESTAMP NULL, live INT AS (IF(at IS NULL, 1, NULL)), \
         twice INT AS (id * 2))",
    );
    let job = source.job(&format!("#\n{PRINT}"));
    job.once().prints(&[]);
    source.run("ALTER TABLE t ADD day DATE AS (DATE(at))");
    job.once().stops(&["depends on the session's time zone", "shop.t.day", "allow_time_zones"]);
    job.edit("#", "allow_time_zones = ['shop.t']");
    job.once().succeeds();
}
on_releases!(a_virtual_column_that_depends_on_the_time_zone_is_refused: Mysql84, Mariadb);
