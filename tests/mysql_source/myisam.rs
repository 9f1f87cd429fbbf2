//! Tests that tables which have no transactions and no read views are copied and followed.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use fastrand::Rng;

use crate::support::{Mysql, MysqlSource, PRINT, Release, on_releases, seed};

fn they_are_copied_under_writes_and_kills(release: Release) {
    let (source, target) = (MysqlSource::new(release), Mysql::new());
    let rows = (0..5_000).map(|id| format!("({id}, 0)")).collect::<Vec<_>>().join(", ");
    source.run(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT) ENGINE = MyISAM; INSERT t VALUES {rows}; \
         CREATE TABLE bare (n INT) ENGINE = MyISAM; INSERT bare VALUES (1), (1); \
         CREATE TABLE films (id INT PRIMARY KEY); \
         CREATE TRIGGER copies AFTER INSERT ON films FOR EACH ROW INSERT bare VALUES (NEW.id)"
    ));
    let (job, is_over) =
        (source.job(&format!("chunk_rows = 250\n{}", target.sink(""))), AtomicBool::new(false));
    let (url, mut rng) = (source.server.url("root") + "/shop", Rng::with_seed(seed(1)));
    thread::scope(|scope| {
        scope.spawn(|| {
            let session = Mysql::connect(&url).unwrap();
            while !is_over.load(Relaxed) {
                let (id, other) = (rng.u32(..6_000), rng.u32(..6_000));
                // A statement that fails or is rolled back keeps what it has done to such a table.
                drop(session.try_run(&match rng.u8(..40) {
                    0 => format!("BEGIN; INSERT IGNORE films VALUES ({id}); ROLLBACK"),
                    1..10 => format!("INSERT t VALUES ({id}, 1), ({other}, 1)"),
                    10..20 => format!("UPDATE t SET n = n + 1 WHERE id BETWEEN {id} AND {id} + 50"),
                    20..30 => format!("UPDATE t SET id = {other} WHERE id = {id}"),
                    _ => format!("DELETE FROM t WHERE id = {id}"),
                }));
                session.run("DO SLEEP(0.003)");
            }
        });
        let outcomes = [3, 5]
            .map(|count| job.crash_at(&format!("mysql-committed:{count}"), &["job.toml"]).exit());
        let last = job.once();
        is_over.store(true, Relaxed);
        outcomes.iter().for_each(|outcome| assert_eq!(outcome.status, None, "{}", outcome.stderr));
        last.succeeds();
    });
    job.once().succeeds();
    source.assert_equals(&target, &["t", "bare", "films"]);
}
on_releases!(they_are_copied_under_writes_and_kills: Default57, Default84, DefaultMariadb);

#[test]
fn a_large_one_with_no_key_is_refused_as_its_copy_would_hold_back_its_writers() {
    let source = MysqlSource::new(Release::DefaultMariadb);
    source.run("CREATE TABLE log (n INT) ENGINE = Aria SELECT seq n FROM (SELECT 1 seq) s");
    (0..17).for_each(|_| source.run("INSERT log SELECT * FROM log"));
    source.job(PRINT).once().stops(&[
        "holds back its writers",
        "Give shop.log a key",
        "ENGINE = InnoDB",
    ]);
    let job = source.watch();
    source.run("INSERT log VALUES (7)");
    job.once().prints(&["+I log  n=7"]);
}
