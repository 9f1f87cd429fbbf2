//! Tests that state from an earlier release opens whole, and that state which does not fit is
//! refused with a remedy.

use std::fs::{self, File};
use std::io::Read;
use std::process::Command;
use std::thread;
use std::time::Duration;

use flate2::read::GzDecoder;

use crate::support::{
    Job, Mysql, MysqlSource, Release, Running, ShopPipeline, USER, in_repository,
};

const STATE: &str = ".cdc/job/live/state.redb";

/// Lays out a folder of `tests/stored`, whose files never change, and its target.
fn restore(fixture: &str, mode: &str, server: &MysqlSource) -> Job {
    let stored = |name: &str| in_repository("tests/stored").join(fixture).join(name);
    let job = Job::from_file(fs::read(stored("job.toml")).unwrap())
        .set("URL", &server.server.url("root"));
    let folder = format!(".cdc/job/{mode}");
    fs::create_dir_all(job.path(&format!("{folder}/state.runs"))).unwrap();
    for name in ["state.redb", "targets.redb"] {
        let (Ok(file), mut bytes) = (File::open(stored(&format!("{name}.gz"))), Vec::new()) else {
            continue;
        };
        GzDecoder::new(file).read_to_end(&mut bytes).unwrap();
        job.write(&format!("{folder}/{name}"), bytes);
    }
    for run in fs::read_dir(stored("state.runs")).into_iter().flatten().map(Result::unwrap) {
        fs::copy(run.path(), job.path(&folder).join("state.runs").join(run.file_name())).unwrap();
    }
    for (name, to) in [("dead-letters.jsonl", &*folder), ("capture.jsonl", ".")] {
        fs::read(stored(name))
            .into_iter()
            .for_each(|bytes| job.write(&format!("{to}/{name}"), bytes));
    }
    let target = fs::read_to_string(stored("target.sql")).unwrap();
    server.run(&format!(
        "SET sql_log_bin = 0; CREATE DATABASE copy; USE copy; {target} SET sql_log_bin = 1"
    ));
    job
}

/// Restores a fixture, with a source that has the transactions which its state has read.
fn restore_live(fixture: &str) -> (MysqlSource, Job) {
    let source = MysqlSource::new(Release::Mysql84);
    source.run("RESET BINARY LOGS AND GTIDS");
    let transactions = in_repository("tests/stored").join(fixture).join("source.sql");
    source.run(&fs::read_to_string(transactions).unwrap());
    let job = restore(fixture, "live", &source);
    (source, job)
}

/// Its dead letters and its position table have the released formats.
#[test]
fn a_state_of_the_unreleased_format_1_is_refused_and_a_resync_replaces_it() {
    let mysql = MysqlSource::new(Release::Mysql84);
    let job = restore("1-replay", "replay", &mysql);
    assert!(
        job.call("dead-letters", &["list"]).succeeds().stdout.contains(r#""transform":"compute""#)
    );
    job.spawn(&["--replay", "capture.jsonl"]).wait().stops(&["format 1", "cdc-run resync"]);
    job.call("resync", &["--replay", "capture.jsonl", "--take-over"]).succeeds();
    assert_eq!(
        mysql.rows("SELECT ORDER_ID, NAME FROM ORDERS"),
        ["10001|burr grinder", "10002|kettle", "10005|burr grinder"]
    );
}

/// The row 1 is in the join's state, as an array, and the row 2 only in the compressed backlog.
#[test]
fn each_format_goes_on_with_its_packed_backlog_and_rows() {
    for fixture in ["2-live", "3-live"] {
        let (source, job) = restore_live(fixture);
        assert_eq!(source.rows("SELECT * FROM copy.t"), ["1|7|pot"]);
        source.run("UPDATE shop.p SET name = 'urn'");
        job.once().succeeds();
        assert_eq!(source.rows("SELECT * FROM copy.t"), ["1|7|urn", "2|7|urn"]);
    }
}

#[test]
fn the_migration_from_format_2_survives_a_full_disk_and_kills_and_frees_the_old_room() {
    const ENTRIES: u32 = 200_000;
    let (source, job) = restore_live("2-live");
    // Keys that the join never reads, so that there is much to migrate.
    let database = redb::Database::open(job.path(STATE)).unwrap();
    let transaction = database.begin_write().unwrap();
    let mut table =
        transaction.open_table(redb::TableDefinition::<&[u8], &[u8]>::new("state/enrich")).unwrap();
    for number in 0..ENTRIES {
        table
            .insert(format!("Z{number:06}").as_bytes(), format!("{number:>100}").as_bytes())
            .unwrap();
    }
    drop(table);
    transaction.commit().unwrap();
    drop(database);
    let old_bytes = fs::metadata(job.path(STATE)).unwrap().len();

    let mut limited = Command::new("prlimit");
    limited.args(["--fsize=1000000", env!("CARGO_BIN_EXE_cdc-run"), "job.toml", "--once"]);
    limited.current_dir(job.path(".")).env("URL", source.server.url("root"));
    Running::of(&mut limited).wait().stops(&["the state in", "its disk has room"]);
    for step in 0..25 {
        let _killed = job.spawn(&["--once"]);
        thread::sleep(Duration::from_millis(10 + step * step));
    }

    source.run("UPDATE shop.p SET name = 'urn'");
    job.once().succeeds();
    assert_eq!(source.rows("SELECT * FROM copy.t"), ["1|7|urn", "2|7|urn"]);
    assert!(fs::metadata(job.path(STATE)).unwrap().len() < old_bytes / 4);
    let store = cdc_store::Store::open(&job.path(".cdc/job/live")).unwrap();
    let state = store.map("state/enrich").unwrap();
    for number in 0..ENTRIES {
        let value = state.get(format!("Z{number:06}").as_bytes()).unwrap();
        assert_eq!(value.unwrap(), format!("{number:>100}"));
    }
}

#[test]
fn a_damaged_file_of_a_joins_state_is_refused_and_a_resync_cures_it() {
    let shop = ShopPipeline::new(MysqlSource::new(Release::Mysql84), Mysql::new(), (6000, 60));
    shop.job.once().succeeds();
    let files = fs::read_dir(shop.job.path(".cdc/job/live/state.runs")).unwrap();
    let path = files.map(|file| file.unwrap().path()).next().unwrap();
    let mut bytes = fs::read(&path).unwrap();
    bytes[5000] ^= 1;
    fs::write(&path, bytes).unwrap();
    shop.source.run("DELETE FROM orders ORDER BY id DESC LIMIT 1");
    shop.job.once().stops(&["is damaged", "cdc-run resync"]);
    shop.job.call("resync", &["--take-over"]).succeeds();
    shop.job.once().succeeds();
    shop.assert_is_right();
    assert!(!path.exists());
}

#[test]
fn a_folder_with_no_written_keys_removes_no_row_until_the_sink_is_exclusive() {
    let (source, job) = restore_live("2-live");
    source.run("TRUNCATE shop.t");
    job.once().stops(&["no record of writing 1 of the rows", "exclusive = true"]);
    job.edit("[[sink]]", "[[sink]]\nexclusive = true");
    job.once().succeeds();
    assert_eq!(source.number("SELECT COUNT(*) FROM copy.t"), Some(0));
}

#[test]
fn a_folder_with_no_written_keys_is_resynced_beside_another_pipeline_once_its_log_is_gone() {
    let (source, job) = restore_live("2-live");
    source.run(
        "INSERT copy._cdc_run_position VALUES ('other', 'target', 'copy.t', 1, '', 0, '0'); \
         INSERT copy.t VALUES (9, 9, 'theirs'); UPDATE shop.p SET name = 'urn'",
    );
    source.purge();
    job.call("resync", &[]).succeeds();
    assert_eq!(source.rows("SELECT * FROM copy.t"), ["1|7|urn", "2|7|urn", "9|9|theirs"]);
}

/// The pipeline has written the rows `a` and `b`, and two with no key. `other` has written `c`.
#[test]
fn the_written_keys_and_the_list_of_writers_still_say_which_rows_are_the_pipelines() {
    let (source, job) = restore_live("2-owned");
    let report = job.call("verify", &[]).succeeds().stdout;
    assert!(report.contains("none differs; 1 more are left to other"), "{report}");
    source.run("UPDATE shop.t SET v = 5; TRUNCATE shop.bare");
    job.once().succeeds();
    assert_eq!(source.rows("SELECT name, v FROM copy.t"), ["a|5", "b\"é|5", "c|3"]);
    assert_eq!(source.number("SELECT COUNT(*) FROM copy.bare"), Some(0));
    source.run("TRUNCATE shop.t");
    job.once().succeeds();
    assert_eq!(source.rows("SELECT name FROM copy.t"), ["c"]);
}

#[test]
fn a_state_file_that_is_cut_anywhere_causes_no_panic() {
    let shop = ShopPipeline::small();
    let state = fs::read(shop.job.path(STATE)).unwrap();
    let pages = state.len() / 4096;
    for kept in (1..pages).step_by(pages / 30 + 1) {
        shop.job.write(STATE, &state[..kept * 4096]);
        let outcome = shop.job.once();
        // The file's last pages may be unused.
        if kept == 1 || outcome.status != Some(0) {
            outcome.stops(&["is damaged", "cdc-run resync"]);
        }
    }
    shop.assert_is_right();
}

#[test]
fn a_state_folder_or_a_target_that_does_not_fit_is_refused_and_a_resync_cures_it() {
    type Damage = fn(&ShopPipeline);
    fn corrupt(shop: &ShopPipeline, change: impl Fn(&mut Vec<u8>)) {
        let mut state = fs::read(shop.job.path(STATE)).unwrap();
        change(&mut state);
        shop.job.write(STATE, state);
    }
    fn flip_a_stored_name(state: &mut [u8]) {
        let places: Vec<_> =
            (0..state.len()).filter(|at| state[*at..].starts_with(b"\"p1\"")).collect();
        places.into_iter().for_each(|at| state[at + 1] = b'q');
    }
    let damages: [(Damage, &str); 7] = [
        (|shop| corrupt(shop, |state| flip_a_stored_name(state)), "is damaged"),
        (|shop| corrupt(shop, |state| state.truncate(8192)), "is damaged"),
        (|shop| corrupt(shop, |state| state[..4096].fill(7)), "is damaged"),
        (|shop| corrupt(shop, Vec::clear), "another state folder"),
        (|shop| fs::remove_dir_all(shop.job.path(".cdc")).unwrap(), "another state folder"),
        (
            |shop| {
                let old = fs::read(shop.job.path(STATE)).unwrap();
                shop.source.run("INSERT visits VALUES (1, 1)");
                shop.job.once().succeeds();
                shop.job.write(STATE, old);
            },
            "an old copy",
        ),
        (
            |shop| {
                let tables = ["visits", "_cdc_run_position"];
                tables.iter().for_each(|table| {
                    shop.mysql.run(&format!(
                        "CREATE TABLE backup{table} LIKE {table}; INSERT backup{table} TABLE {table}"
                    ))
                });
                shop.source.run("INSERT visits VALUES (1, 1)");
                shop.job.once().succeeds();
                tables.iter().for_each(|table| {
                    shop.mysql
                        .run(&format!("DROP TABLE {table}; RENAME TABLE backup{table} TO {table}"))
                });
            },
            "restored from a backup",
        ),
    ];
    let shop = ShopPipeline::small();
    for (damage, cause) in damages {
        damage(&shop);
        shop.source.run("DELETE FROM orders ORDER BY id DESC LIMIT 1");
        shop.job.once().stops(&[cause, "cdc-run resync"]);
        // The keys that were written may be lost with the state.
        shop.job.call("resync", &["--take-over"]).succeeds();
        shop.job.once().succeeds();
        shop.assert_is_right();
    }

    let other = ShopPipeline::new(MysqlSource::new(Release::Mysql84), Mysql::new(), (15, 2)).source;
    shop.job.edit(&shop.source.server.url(USER), &other.server.url(USER));
    shop.job.once().stops(&["another database", "cdc-run resync"]);
    shop.job.call("resync", &[]).succeeds();
    ShopPipeline { source: other, ..shop }.assert_is_right();
}

#[test]
fn a_newer_format_is_left_alone_even_by_a_resync() {
    let shop = ShopPipeline::small();
    let database = redb::Database::open(shop.job.path(".cdc/job/live/state.redb")).unwrap();
    let transaction = database.begin_write().unwrap();
    transaction
        .open_table(redb::TableDefinition::<&str, &str>::new("meta"))
        .unwrap()
        .insert("format", "4")
        .unwrap();
    transaction.commit().unwrap();
    drop(database);
    for outcome in [shop.job.once(), shop.job.call("resync", &[])] {
        outcome.stops(&["format 4, from a newer cdc-run; run that release"]);
    }
}
