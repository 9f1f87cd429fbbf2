//! Tests that nothing of a batch is kept before the backlog has stored it.

use crate::support::{Mysql, MysqlSource, Release, transform};

/// Holds the backlog's `count`th write up for long enough that all else could be done, and then kills
/// the run.
fn before_write(count: u32) -> String {
    format!("forwarded:{count}:1000")
}

#[test]
fn a_target_commits_no_batch_that_the_next_run_could_end_elsewhere() {
    let source = MysqlSource::new(Release::Mysql84);
    source.run("CREATE TABLE log (n INT AUTO_INCREMENT PRIMARY KEY)");
    let (job, target) = source.mirror("");
    job.once().succeeds();
    for count in 1..6 {
        let mut run = job.crash_at(&before_write(count), &["job.toml"]);
        while run.is_running() {
            source.run("INSERT log VALUES ()");
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        assert_eq!(run.exit().status, None);
        job.once().succeeds();
        source.assert_equals(&target, &["log"]);
    }
}

#[test]
fn a_row_that_is_copied_again_gets_one_dead_letter() {
    let source = MysqlSource::new(Release::Mysql84);
    source.run("CREATE TABLE t (id INT PRIMARY KEY, n TEXT); INSERT t VALUES (1, 'x'), (2, '2')");
    let compute = transform("compute", r#"columns = { m = "CAST(n AS INT)" }"#);
    for count in 1..4 {
        let target = Mysql::new();
        let job = source.job(&format!("{compute}on_error = \"dead-letter\"\n{}", target.sink("")));
        job.crash_at(&before_write(count), &["job.toml", "--once"]).exit();
        source.run(&format!("UPDATE t SET n = '{count}0' WHERE id = 2"));
        job.once().succeeds();
        let letters = job.call("dead-letters", &["list"]).succeeds().stdout;
        assert_eq!(letters.lines().count(), 1, "{letters}");
    }
}
